//! Runs a recording with no graph: one operation after another, with the host driving conditionals.
//!
//! Every function here is unsafe for one reason: the stream must have claimed the memory named.

use std::ops::Range;

use super::condition::word;
use super::decide::{self, Action};
use crate::Result;
use crate::driver::{Form, Stream, lock};
use crate::record::{Command, Loop, Recording};

pub(super) unsafe fn run(
    recording: &Recording,
    range: Range<usize>,
    stream: &mut Stream,
) -> Result<()> {
    // SAFETY: passed on.
    (recording.siblings(range)).try_for_each(|index| unsafe { run_one(recording, index, stream) })
}

pub(super) unsafe fn run_one(
    recording: &Recording,
    index: usize,
    stream: &mut Stream,
) -> Result<()> {
    // SAFETY: each operation touches only what it declared, which the caller has claimed.
    unsafe {
        match recording.command(index) {
            Command::Work(work) => work.run(stream),
            Command::Upload { to, offset, bytes } => {
                stream.upload_bytes(to, &recording.uploads[offset..][..bytes])
            }
            Command::Captured(captured) => match &mut *lock(&captured.alone) {
                Some(instance) => instance.launch(stream),
                none => none.insert(captured.graph.instantiate()?).launch(stream),
            },
            Command::Conditional(Form::While, control) => {
                let mut go = goes_on(stream, Action::Enter, control)?;
                while go {
                    (recording.bodies(index)).try_for_each(|body| run(recording, body, stream))?;
                    go = read_word(stream, control, word::GO)? != 0;
                }
                Ok(())
            }
            Command::Conditional(form, control) => {
                let body = recording
                    .bodies(index)
                    .nth(case(form, read_word(stream, control, 0)?));
                body.map_or(Ok(()), |body| run(recording, body, stream))
            }
            Command::Repeat(control) => count(stream, Action::Repeat, control),
            Command::Body => Ok(()),
        }
    }
}

/// The body that a selector's value picks.
pub(super) fn case(form: Form, selector: u32) -> usize {
    match form {
        Form::Switch => selector as usize,
        Form::If | Form::While => usize::from(selector == 0),
    }
}

/// Enters a loop or ends a trip, and returns whether there is another.
pub(super) unsafe fn goes_on(stream: &mut Stream, action: Action, control: Loop) -> Result<bool> {
    // SAFETY: passed on.
    unsafe {
        count(stream, action, control)?;
        Ok(read_word(stream, control, word::GO)? != 0)
    }
}

unsafe fn count(stream: &Stream, action: Action, control: Loop) -> Result<()> {
    // SAFETY: passed on.
    decide::with_launch(stream.device(), None, (action, control), |work| unsafe {
        work.run(stream)
    })
}

unsafe fn read_word(stream: &mut Stream, control: Loop, index: usize) -> Result<u32> {
    // SAFETY: passed on.
    Ok(unsafe { stream.download(control.state + 4 * index as u64, 1) }?[0])
}
