//! What a generation asks of the driver.

use crate::toy::{Rig, TOY, expected, forward, greedy};
use cuda_replay::decode::Mode;
use cuda_replay::sys::Driver;
use cuda_replay::{Device, Result};
use std::sync::{Arc, Mutex};

type Calls = Arc<Mutex<Vec<&'static str>>>;

fn watched_rig() -> Result<(Rig, Calls)> {
    let calls = Calls::default();
    let log = calls.clone();
    // SAFETY: every call goes on to the real driver unchanged.
    let driver = unsafe {
        Driver::system()?.intercept(move |function| {
            log.lock().unwrap().push(function.name);
            Ok(())
        })
    };
    let device = Device::with_driver(Box::leak(Box::new(driver)), 0)?;
    Ok((
        Rig::with_forward(&device, forward(&device, TOY)?, 2, 2048, Mode::Loop)?,
        calls,
    ))
}

fn take(calls: &Calls) -> Vec<&'static str> {
    std::mem::take(&mut calls.lock().unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn a_generation_of_any_length_is_one_launch_and_one_wait() -> Result<()> {
    let (mut rig, calls) = watched_rig()?;
    for count in [1, 128, 2000] {
        let tokens = rig.admit(0, &greedy(&[1], count))?;
        take(&calls);
        assert_eq!(rig.run()?.steps, count);
        let made = take(&calls);
        let named = |part| made.iter().filter(|name| name.contains(part)).count();
        assert_eq!((named("Launch"), named("Synchronize")), (1, 1), "{made:?}");
        assert!(made.len() < 16, "{made:?}");
        assert_eq!(tokens.collect::<Result<Vec<_>>>()?, expected(&[1], count));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn refilling_and_resetting_rebuild_nothing() -> Result<()> {
    let (mut rig, calls) = watched_rig()?;
    take(&calls);
    for round in 1..4 {
        let left = rig.admit(0, &greedy(&[round], 100))?;
        let ended = rig.admit(1, &greedy(&[round, 5], 10))?;
        rig.run()?;
        rig.decoder.reset();
        assert_eq!(left.collect::<Result<Vec<_>>>()?, expected(&[round], 10));
        assert_eq!(
            ended.collect::<Result<Vec<_>>>()?,
            expected(&[round, 5], 10)
        );
    }
    let mut made = take(&calls);
    made.retain(|name| name.contains("Graph"));
    assert_eq!(made, ["cuGraphLaunch"; 3]);
    Ok(())
}
