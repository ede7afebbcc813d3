//! Reading, cancelling and interrupting from other threads while the loop runs.

use crate::toy::{LONG, MODES, Rig, SLOW, TOY, expected, forward, greedy};
use cuda_replay::decode::{Finish, Mode, Pause, Remote, Step, Tokens};
use cuda_replay::{Buffer, Device, Queue, Result};
use std::sync::{Arc, OnceLock};
use std::thread;

/// Runs a long sequence in row 0, and calls `then` on another thread once five tokens are read.
fn after_five_tokens<R: Send>(
    rig: &mut Rig,
    then: impl FnOnce(Tokens) -> R + Send,
) -> Result<(Pause, R)> {
    let mut tokens = rig.admit(0, &greedy(&[1], LONG - 1))?;
    thread::scope(|scope| {
        let reader = scope.spawn(move || {
            let first: Result<Vec<_>> = tokens.by_ref().take(5).collect();
            assert_eq!(first.unwrap(), expected(&[1], 5));
            then(tokens)
        });
        Ok((rig.run()?, reader.join().unwrap()))
    })
}

#[test]
#[ignore = "needs a GPU"]
fn tokens_arrive_during_the_run_and_dropping_the_reader_cancels() -> Result<()> {
    for mode in MODES {
        let (pause, ()) = after_five_tokens(&mut Rig::new(SLOW, 1, LONG, mode)?, drop)?;
        assert_eq!(pause.ended, [(0, Finish::Cancelled)]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn cancelling_one_sequence_leaves_the_others_to_resume() -> Result<()> {
    let mut rig = Rig::new(SLOW, 2, LONG, Mode::Loop)?;
    let mut other = rig.admit(1, &greedy(&[2], LONG - 1))?;
    let (pause, rest) = after_five_tokens(&mut rig, |tokens| {
        tokens.cancel();
        tokens.count()
    })?;
    assert_eq!(
        (pause.steps, pause.ended),
        (5 + rest, vec![(0, Finish::Cancelled)])
    );
    rig.decoder.run_for(&mut rig.stream, 4)?;
    assert_eq!(
        other.arrived().collect::<Result<Vec<_>>>()?,
        expected(&[2], pause.steps + 4)
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_cancel_between_runs_costs_no_step() -> Result<()> {
    let mut rig = Rig::new(TOY, 1, 64, Mode::Loop)?;
    let tokens = rig.admit(0, &greedy(&[1], 50))?;
    rig.decoder.run_for(&mut rig.stream, 7)?;
    tokens.cancel();
    assert_eq!(rig.run()?.steps, 0);
    assert_eq!(tokens.collect::<Result<Vec<_>>>()?, expected(&[1], 7));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_cancel_during_a_step_makes_it_the_last() -> Result<()> {
    let device = Device::new(0)?;
    let (toy, remote) = (forward(&device, TOY)?, Arc::new(OnceLock::<Remote>::new()));
    let canceller = remote.clone();
    let cancelling = move |q: &mut Queue, cache: &mut Buffer<u32>, step: Step| {
        if q.read(step.positions)? == [6] {
            canceller.wait().cancel_all();
        }
        toy(q, cache, step)
    };
    let mut rig = Rig::with_forward(&device, Box::new(cancelling), 1, 64, Mode::Eager)?;
    remote.get_or_init(|| rig.decoder.remote());
    assert_eq!(rig.generate(0, &greedy(&[1], 50))?, expected(&[1], 7));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn cancelling_all_ends_every_sequence_and_no_later_one() -> Result<()> {
    let mut rig = Rig::new(SLOW, 2, LONG, Mode::Loop)?;
    let (remote, _other) = (rig.decoder.remote(), rig.admit(1, &greedy(&[2], LONG - 1))?);
    let (pause, _) = after_five_tokens(&mut rig, |tokens| {
        remote.cancel_all();
        tokens.count()
    })?;
    assert_eq!(
        pause.ended,
        [(0, Finish::Cancelled), (1, Finish::Cancelled)]
    );
    assert_eq!(rig.generate(1, &greedy(&[3], 6))?, expected(&[3], 6));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_waiting_request_interrupts_the_loop_and_joins() -> Result<()> {
    let mut rig = Rig::new(SLOW, 2, LONG, Mode::Loop)?;
    let remote = rig.decoder.remote();
    let (pause, mut first) = after_five_tokens(&mut rig, |tokens| {
        remote.interrupt();
        tokens
    })?;
    assert!(pause.interrupted && pause.ended.is_empty());
    let second = rig.admit(1, &greedy(&[2, 3], 10))?;
    assert!(!rig.run()?.interrupted);
    assert_eq!(second.collect::<Result<Vec<_>>>()?, expected(&[2, 3], 10));
    assert_eq!(
        first.arrived().collect::<Result<Vec<_>>>()?,
        expected(&[1], pause.steps + 10)[5..]
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_async_reader_gets_every_token() -> Result<()> {
    let mut rig = Rig::new(TOY, 1, 1024, Mode::Loop)?;
    let tokens = rig.admit(0, &greedy(&[1], 1000))?;
    let reader = thread::spawn(|| {
        futures_executor::block_on_stream(tokens.into_stream()).collect::<Result<Vec<_>>>()
    });
    rig.run()?;
    assert_eq!(reader.join().unwrap()?, expected(&[1], 1000));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_reader_loses_nothing_when_its_row_is_reused_and_its_decoder_dropped() -> Result<()> {
    let mut rig = Rig::new(TOY, 1, 4096, Mode::Loop)?;
    let slow = rig.admit(0, &greedy(&[1], 4000))?;
    rig.run()?;
    assert_eq!(rig.generate(0, &greedy(&[2], 100))?, expected(&[2], 100));
    let unstarted = rig.admit(0, &greedy(&[3], 100))?;
    drop(rig);
    assert_eq!(slow.collect::<Result<Vec<_>>>()?, expected(&[1], 4000));
    assert_eq!(unstarted.finish(), Some(Finish::Cancelled));
    Ok(())
}
