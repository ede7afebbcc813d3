//! Forward passes that a loop body cannot hold, that fail, or that fault.

use crate::toy::{Rig, TOY, expected, forward, greedy};
use cuda_replay::decode::{Finish, Mode};
use cuda_replay::{Device, Error, Result};
use std::process::Command;
use std::{env, thread};
use test_support::kernels::toy_model::Toy;

/// The toy model, after a host read of row 0's position that fails at `fail_at`.
fn reading_rig(fail_at: i32) -> Result<Rig> {
    let device = Device::new(0)?;
    let toy = forward(&device, TOY)?;
    Rig::with_forward(
        &device,
        Box::new(
            move |q, cache, step| match q.read(step.positions)?[0] == fail_at {
                true => Err(Error::other("out of experts")),
                false => toy(q, cache, step),
            },
        ),
        1,
        64,
        Mode::Loop,
    )
}

#[test]
#[ignore = "needs a GPU"]
fn a_pass_that_reads_back_runs_on_the_host_and_says_why() -> Result<()> {
    let mut rig = reading_rig(-1)?;
    assert!(rig.decoder.fallback().unwrap().contains("read"));
    assert_eq!(
        rig.generate(0, &greedy(&[1, 2], 40))?,
        expected(&[1, 2], 40)
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_pass_reaches_the_reader_and_the_decoder_goes_on() -> Result<()> {
    let mut rig = reading_rig(6)?;
    let mut tokens = rig.admit(0, &greedy(&[1], 40))?;
    assert!(rig.run().is_err());
    assert_eq!(
        tokens.by_ref().take(6).collect::<Result<Vec<_>>>()?,
        expected(&[1], 6)
    );
    assert!(
        tokens
            .next()
            .unwrap()
            .unwrap_err()
            .to_string()
            .contains("out of experts")
    );
    assert_eq!(rig.generate(0, &greedy(&[2], 5))?, expected(&[2], 5));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn logits_with_no_candidate_fail_their_own_sequence_alone() -> Result<()> {
    let mut rig = Rig::new(Toy { nan_at: 3, ..TOY }, 2, 64, Mode::Loop)?;
    let failing = rig.admit(0, &greedy(&[1], 40))?;
    let past_it = rig.admit(1, &greedy(&[2; 5], 40))?;
    assert_eq!(rig.run()?.ended, [(0, Finish::Failed)]);
    rig.run_to_end()?;
    assert_eq!(
        failing.map(|token| token.is_ok()).collect::<Vec<_>>(),
        [true, true, true, false]
    );
    assert_eq!(past_it.collect::<Result<Vec<_>>>()?, expected(&[2; 5], 40));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn replacing_a_carried_buffer_is_an_error() -> Result<()> {
    let mut rig = Rig::new(TOY, 1, 64, Mode::Loop)?;
    *rig.decoder.carried_mut() = rig.stream.zeros(64)?;
    assert!(matches!(
        rig.generate(0, &greedy(&[1], 5)),
        Err(Error::Stale { .. })
    ));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_fault_reaches_the_reader() -> Result<()> {
    // A fault ruins its process's context, so the test runs itself again in a process of its own.
    if env::var_os("IN_OWN_PROCESS").is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        again
            .args(["--ignored", "a_kernel_fault_reaches_the_reader"])
            .env("IN_OWN_PROCESS", "1");
        let report = String::from_utf8(again.output().unwrap().stdout).unwrap();
        assert!(report.contains("1 passed"), "{report}");
        return Ok(());
    }
    let mut rig = Rig::new(
        Toy {
            fault_at: 10,
            ..TOY
        },
        1,
        64,
        Mode::Loop,
    )?;
    let tokens = rig.admit(0, &greedy(&[1], 40))?;
    let reader = thread::spawn(|| tokens.collect::<Vec<_>>());
    assert!(matches!(rig.run(), Err(Error::Driver { .. })));
    let mut read = reader.join().unwrap();
    assert!(read.pop().unwrap().is_err());
    assert_eq!(
        read.into_iter().collect::<Result<Vec<_>>>()?,
        expected(&[1], 10)
    );
    Ok(())
}
