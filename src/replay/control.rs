//! Loops and branches: conditional nodes when recorded, and driven by the host when eager.

use std::cell::Cell;
use std::iter;
use std::panic::{self, AssertUnwindSafe};

use super::carried::Carried;
use super::condition::{Condition, word};
use super::decide::{self, Action};
use super::eager;
use super::queue::{Mode, Owner, Queue};
use super::slots::Slots;
use crate::driver::{Form, Reach, Span, Usage, View};
use crate::record::{Access, Loop, Recording};
use crate::{Error, Result};

const MAX_CASES: usize = 4096;
const STEADY_TRIES: usize = 8;

/// One trip of a loop, which must write the loop's flag.
pub(super) struct Trip<'a> {
    flag: u64,
    written: Cell<bool>,
    outer: Option<&'a Trip<'a>>,
}

impl<'a> Trip<'a> {
    fn enclosing(innermost: Option<&'a Self>) -> impl Iterator<Item = &'a Self> {
        iter::successors(innermost, |trip| trip.outer)
    }

    pub(super) fn note_write(&'a self, span: Span<'_>) {
        (Self::enclosing(Some(self))
            .filter(|trip| (span.address..span.end()).contains(&trip.flag)))
        .for_each(|trip| trip.written.set(true));
    }

    /// For work that may write any flag, unseen.
    pub(super) fn excuse(innermost: Option<&'a Self>) {
        Self::enclosing(innermost).for_each(|trip| trip.written.set(true));
    }
}

impl Queue<'_> {
    /// Runs `body` while a condition's flag is not 0, at most `max_trips` times. The flag is tested
    /// before each trip, and [`Condition::outcome`] tells how the loop ended.
    ///
    /// Recorded, the whole loop is one WHILE node and the host takes no part. `body` may swap
    /// carried buffers: afterwards each handle holds what it would have eagerly.
    ///
    /// # Errors
    /// [`Error::ControlFlow`] if `body` never writes the flag. If it does what a graph cannot, such
    /// as a host read, a Replayer drives the loop from the host and counts that, and a frozen graph
    /// gives [`Error::NotRecordable`].
    ///
    /// ```no_run
    /// # use cuda_replay::{Buffer, Condition, Queue, Result};
    /// # fn decode(q: &mut Queue, state: &mut Buffer<f32>, more: &mut Condition) -> Result<()> { Ok(()) }
    /// # fn run(q: &mut Queue, mut carried: (Buffer<f32>, Condition)) -> Result<()> {
    /// q.repeat_while(128, &mut carried, |c| &mut c.1, |q, (state, more)| decode(q, state, more))?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "CU_GRAPH_COND_TYPE_WHILE")]
    pub fn repeat_while<C: Carried + ?Sized>(
        &mut self,
        max_trips: u32,
        carried: &mut C,
        condition: impl FnOnce(&mut C) -> &mut Condition,
        body: impl Fn(&mut Queue<'_>, &mut C) -> Result<()>,
    ) -> Result<()> {
        let words = condition(carried).words.allocation.clone();
        let words = Span::whole(&words);
        if Trip::enclosing(self.trip).any(|trip| trip.flag == words.address) {
            return Err(malformed("a loop uses the condition of a loop around it"));
        }
        let state = LoopState { words, max_trips };
        let trip = |q: &mut Queue<'_>, carried: &mut C| q.run_trip(state, |q| body(q, carried));
        self.record_or_drive(
            carried,
            |q, carried, home| q.record_steady_loop(state, carried, home, &trip),
            |q, carried| {
                let mut action = Action::Enter;
                loop {
                    state.claim(q)?;
                    // SAFETY: the condition's words are claimed.
                    if !unsafe { eager::goes_on(q.stream, action, state.control()) }? {
                        return Ok(());
                    }
                    trip(q, carried)?;
                    action = Action::Repeat;
                }
            },
        )
    }

    /// Runs `body` if the one element that `flag` picks is not 0.
    #[doc(alias = "CU_GRAPH_COND_TYPE_IF")]
    pub fn run_if<C: Carried + ?Sized>(
        &mut self,
        flag: impl FnOnce(&C) -> View<'_, u32>,
        carried: &mut C,
        body: impl Fn(&mut Queue<'_>, &mut C) -> Result<()>,
    ) -> Result<()> {
        self.branch((Form::If, 1), flag, carried, |q, carried, _| {
            body(q, carried)
        })
    }

    /// Runs `then` if the one element that `flag` picks is not 0, and `otherwise` if it is.
    /// Recording it needs a driver for CUDA 12.8.
    pub fn run_if_else<C: Carried + ?Sized>(
        &mut self,
        flag: impl FnOnce(&C) -> View<'_, u32>,
        carried: &mut C,
        then: impl Fn(&mut Queue<'_>, &mut C) -> Result<()>,
        otherwise: impl Fn(&mut Queue<'_>, &mut C) -> Result<()>,
    ) -> Result<()> {
        if self.is_recording() {
            self.device().require("an IF/ELSE node", 12080)?;
        }
        self.branch(
            (Form::If, 2),
            flag,
            carried,
            |q, carried, case| match case {
                0 => then(q, carried),
                _ => otherwise(q, carried),
            },
        )
    }

    /// Runs `body` for the case that `index` picks, or not at all if that is `cases` or more.
    /// There may be up to 4,096 cases. Recording it needs a driver for CUDA 12.8.
    #[doc(alias = "CU_GRAPH_COND_TYPE_SWITCH")]
    pub fn switch<C: Carried + ?Sized>(
        &mut self,
        index: impl FnOnce(&C) -> View<'_, u32>,
        carried: &mut C,
        cases: usize,
        body: impl Fn(&mut Queue<'_>, &mut C, usize) -> Result<()>,
    ) -> Result<()> {
        if !(1..=MAX_CASES).contains(&cases) {
            return Err(malformed(&format!(
                "a switch has 1 to {MAX_CASES} cases, not {cases}"
            )));
        }
        if self.is_recording() {
            self.device().require("a SWITCH node", 12080)?;
        }
        self.branch((Form::Switch, cases), index, carried, body)
    }

    fn branch<C: Carried + ?Sized>(
        &mut self,
        (form, cases): (Form, usize),
        selector: impl FnOnce(&C) -> View<'_, u32>,
        carried: &mut C,
        body: impl Fn(&mut Queue<'_>, &mut C, usize) -> Result<()>,
    ) -> Result<()> {
        let Span {
            allocation,
            address,
            bytes,
        } = selector(carried).span;
        if bytes != size_of::<u32>() {
            return Err(malformed(&format!(
                "a selector has 1 element, not {}",
                bytes / 4
            )));
        }
        let owner = allocation.cloned();
        let selector = Span {
            allocation: owner.as_ref(),
            address,
            bytes,
        };
        self.record_or_drive(
            carried,
            |q, carried, home| {
                q.record_branch(form, selector, cases, |q, case| {
                    body(q, carried, case)?;
                    home.settle(q, carried)
                })
            },
            |q, carried| {
                let case = eager::case(form, q.read(View::<u32>::new(selector))?[0]);
                if case < cases {
                    body(&mut q.reborrow(), carried, case)
                } else {
                    Ok(())
                }
            },
        )
    }

    /// Records a conditional if it can. If not, a Replayer takes it back and lets the host drive,
    /// which also gives a body's own error at the moment that eager work would.
    fn record_or_drive<C: Carried + ?Sized>(
        &mut self,
        carried: &mut C,
        record: impl FnOnce(&mut Queue<'_>, &mut C, &Slots) -> Result<()>,
        drive: impl FnOnce(&mut Queue<'_>, &mut C) -> Result<()>,
    ) -> Result<()> {
        if !self.is_recording() {
            // A body that does not run this time may be the one that writes an outer flag.
            Trip::excuse(self.trip);
            return drive(self, carried);
        }
        let (home, checkpoint) = (Slots::of(carried), self.recording().checkpoint());
        let mut refusal = None;
        let recorded = panic::catch_unwind(AssertUnwindSafe(|| {
            let mut inner = self.reborrow();
            if let Some(recorder) = &mut inner.recorder {
                (recorder.refusal, recorder.in_body) = (Some(&mut refusal), true);
            }
            record(&mut inner, carried, &home)
        }));
        if matches!((&recorded, &refusal), (Ok(Ok(())), None)) {
            return Ok(());
        }
        self.recording().rewind(&checkpoint);
        let restored = home.restore(carried).map(drop);
        drop(home);
        let error = recorded
            .unwrap_or_else(|panic| panic::resume_unwind(panic))
            .err();
        restored?;
        match (error, refusal, self.mode()) {
            (
                Some(
                    error @ (Error::ControlFlow { .. }
                    | Error::DriverTooOld { .. }
                    | Error::Mismatch { .. }),
                ),
                ..,
            ) => Err(error),
            (error, refusal, Mode::Step | Mode::Checked) => {
                let reason = refusal
                    .or(error.map(|error| error.to_string()))
                    .unwrap_or_default();
                if let Some(Owner::Replayer(session)) = self.recorder.as_mut().map(|r| &mut r.owner)
                {
                    session.count_host_loop(&reason);
                }
                let cause = format!("a body that the host drives, because of {reason}");
                self.between_segments(&cause, |q| drive(q, carried))
            }
            (_, Some(reason), _) => Err(self.refuse(&reason)),
            (error, None, _) => error.map_or(Ok(()), Err),
        }
    }

    fn run_trip(
        &mut self,
        state: LoopState<'_>,
        body: impl FnOnce(&mut Queue<'_>) -> Result<()>,
    ) -> Result<()> {
        let trip = Trip {
            flag: state.words.address,
            written: Cell::new(false),
            outer: self.trip,
        };
        let mut inner = self.reborrow();
        inner.trip = Some(&trip);
        body(&mut inner)?;
        if !trip.written.get() {
            return Err(malformed(
                "the loop's body is empty, or never writes its condition's flag",
            ));
        }
        Ok(())
    }

    /// `Fn` keeps a body from changing host state, but not from reading a `Cell` or a clock. So the
    /// outermost loop must record the same twice running. A free on another thread can move a
    /// temporary in between, hence the further tries.
    fn record_steady_loop<C: Carried + ?Sized>(
        &mut self,
        state: LoopState<'_>,
        carried: &mut C,
        home: &Slots,
        trip: &impl Fn(&mut Queue<'_>, &mut C) -> Result<()>,
    ) -> Result<()> {
        let owner = self.recorder.as_ref().map(|recorder| &recorder.owner);
        let checked_outside = self.trip.is_some() || matches!(owner, Some(Owner::Frozen(_)));
        let (checkpoint, mut last) = (self.recording().checkpoint(), None);
        for _ in 0..STEADY_TRIES {
            self.recording().rewind(&checkpoint);
            self.record_loop(state, carried, home, trip)?;
            let digest = self.recording().digest_since(&checkpoint);
            if checked_outside || digest.is_none() || digest == last {
                return Ok(());
            }
            last = digest;
        }
        Err(malformed(
            "the loop's body depends on host state that changes; keep that on the device",
        ))
    }

    /// A body that swaps buffers is recorded twice, so that a pair of trips needs no copy.
    fn record_loop<C: Carried + ?Sized>(
        &mut self,
        state: LoopState<'_>,
        carried: &mut C,
        home: &Slots,
        trip: &impl Fn(&mut Queue<'_>, &mut C) -> Result<()>,
    ) -> Result<()> {
        state.claim(self)?;
        let node = self
            .recording()
            .open_conditional(Form::While, state.control());
        state.declare(self.recording());
        let body = self.recording().open_body();
        trip(self, carried)?;
        let after_one = Slots::of(carried);
        let swaps = !after_one.is(home) && after_one.is_arrangement_of(home);
        let finish_trip = |q: &mut Queue<'_>, carried: &mut C| {
            home.settle(q, carried)?;
            q.record_end_of_trip(state);
            Ok(())
        };
        if swaps {
            self.record_end_of_trip(state);
            self.record_branch(Form::If, state.word(word::GO), 1, |q, _| {
                trip(q, carried)?;
                finish_trip(q, carried)
            })?;
        } else {
            finish_trip(self, carried)?;
        }
        self.recording().close(body);
        self.recording().close(node);
        if !swaps {
            return Ok(());
        }
        after_one.restore(carried)?;
        self.record_branch(Form::If, state.word(word::ODD), 1, |q, _| {
            home.settle(q, carried)
        })
    }

    fn record_end_of_trip(&mut self, state: LoopState<'_>) {
        let waits = decide::waits(self.device());
        self.recording().repeat(state.control(), waits);
        state.declare(self.recording());
    }

    fn record_branch(
        &mut self,
        form: Form,
        selector: Span<'_>,
        cases: usize,
        mut body: impl FnMut(&mut Queue<'_>, usize) -> Result<()>,
    ) -> Result<()> {
        self.claim(selector, Usage::Read, Reach::OwnDevice)?;
        let (state, max_trips) = (selector.address, 0);
        let node = self
            .recording()
            .open_conditional(form, Loop { state, max_trips });
        self.recording().declare(Access::new(selector, Usage::Read));
        for case in 0..cases {
            let opened = self.recording().open_body();
            body(&mut self.reborrow(), case)?;
            self.recording().close(opened);
        }
        self.recording().close(node);
        Ok(())
    }

    fn recording(&mut self) -> &mut Recording {
        self.recorder.as_mut().expect("the queue records").recording
    }
}

/// A loop's condition, and its bound.
#[derive(Clone, Copy)]
struct LoopState<'a> {
    words: Span<'a>,
    max_trips: u32,
}

impl<'a> LoopState<'a> {
    fn control(self) -> Loop {
        let (state, max_trips) = (self.words.address, self.max_trips);
        Loop { state, max_trips }
    }

    fn word(self, index: usize) -> Span<'a> {
        self.words.part(4 * index, 4)
    }

    fn counters(self) -> Span<'a> {
        self.words
            .part(4 * word::TRIPS, 4 * (word::COUNT - word::TRIPS))
    }

    fn claim(self, q: &mut Queue<'_>) -> Result<()> {
        q.claim(self.counters(), Usage::Write, Reach::OwnDevice)
    }

    fn declare(self, recording: &mut Recording) {
        recording.declare(Access::new(self.word(word::FLAG), Usage::Read));
        recording.declare(Access::new(self.counters(), Usage::Write));
    }
}

fn malformed(problem: &str) -> Error {
    let problem = problem.into();
    Error::ControlFlow { problem }
}
