//! Fails each driver call in turn. Nothing may leak, be freed twice or stay stuck, and a run that
//! reports no error must have the right result.

use std::mem;
use std::panic::{self, AssertUnwindSafe};

use abi_tests::TestDriver;
use cuda_replay::driver::RawGraph;
use cuda_replay::{
    Buffer, Condition, Device, Foreign, Graph, Mapped, MemoryPool, Pinned, Replayer, Result, Stream,
};

use crate::Add;

/// What outlasts an error, and has to work after it.
struct Engine {
    stream: Stream,
    replayer: Replayer,
    add: Add,
    a: Buffer<u32>,
    b: Buffer<u32>,
}

impl Engine {
    fn new(test: &TestDriver) -> Result<Self> {
        let device = Device::with_driver(test.driver(), 0)?;
        let mut stream = Stream::new(&device)?;
        let (a, b) = (stream.zeros(4)?, stream.zeros(4)?);
        Ok(Self {
            stream,
            replayer: Replayer::new(),
            add: Add::load(&device)?,
            a,
            b,
        })
    }
}

/// Runs `work` with each of its calls failing, and its destructors' too: first that call alone, and
/// then every call from that one on, as after a kernel's fault.
fn fail_each_call(work: impl Fn(&mut Engine) -> Result<()>) {
    let mut faults = Vec::new();
    for count in [1, u32::MAX] {
        for skip in 0.. {
            let test = TestDriver::current();
            let mut engine = Engine::new(&test).unwrap();
            test.fail(skip, count);
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                let (first, has_failed) = (work(&mut engine), test.failed_call().is_some());
                match (has_failed, count) {
                    (false, _) => first.expect("nothing has failed"),
                    (true, 1) => work(&mut engine).expect("the failure is past"),
                    (true, _) => {}
                }
                drop(engine);
            }));
            // Once the context is lost, so is all that it held.
            let complaints = if count == 1 {
                test.complaints_and_leaks()
            } else {
                test.complaints()
            };
            let call = test.failed_call();
            if outcome.is_err() || !complaints.is_empty() {
                faults.push(format!(
                    "failing {count} from call {skip}, {call:?}: panicked {}; {complaints}",
                    outcome.is_err()
                ));
            }
            if call.is_none() {
                assert!(skip > 20, "the work made only {skip} calls");
                break;
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn opening_a_device() {
    for skip in 0.. {
        let test = TestDriver::current();
        test.fail(skip, 1);
        let (first, has_failed) = (Engine::new(&test).map(drop), test.failed_call().is_some());
        if has_failed {
            drop(Engine::new(&test).unwrap());
        }
        assert_eq!(test.complaints_and_leaks(), "", "{:?}", test.failed_call());
        if test.failed_call().is_none() {
            return first.unwrap();
        }
    }
}

#[test]
fn memory_of_each_kind_on_two_streams() {
    fail_each_call(|Engine { stream, add, .. }| {
        let device = stream.device().clone();
        let (mut other, pool) = (Stream::new(&device)?, MemoryPool::new(&device)?);
        let (mut pinned, mut mapped) = (
            Pinned::<u32>::zeroed(&device, 2)?,
            Mapped::<u32>::zeroed(&device, 2)?,
        );
        let (uploaded, mut pooled) = (
            stream.upload(&[1u32, 2])?,
            pool.alloc::<u32>(&mut other, 2)?,
        );
        add.launch(&mut other.queue(), uploaded.view(), pooled.view_mut(), 10)?;
        drop(uploaded);
        let mut temporary = stream.queue().alloc::<u32>(2)?;
        add.launch(
            &mut stream.queue(),
            pooled.view(),
            temporary.view_mut(),
            100,
        )?;
        other.queue().copy(mapped.view_mut(), &temporary)?;
        stream.queue().copy(pinned.view_mut(), mapped.view())?;
        assert_eq!(pinned.as_slice()?, [111, 112]);
        Ok(())
    });
}

#[test]
fn a_replayer_that_builds_hits_and_patches() {
    fail_each_call(
        |Engine {
             stream,
             replayer,
             add,
             a,
             b,
         }| {
            stream.write(&mut *a, &[0; 4])?;
            let mut expected = 0;
            for n in [1, 1, 1, 1, 1, 2, 3] {
                let read = replayer.run(stream, |q| {
                    let mut temporary = q.alloc::<u32>(4)?;
                    q.write(&mut *b, &[9; 4])?;
                    add.launch(q, a.view(), temporary.view_mut(), n)?;
                    add.launch(q, temporary.view(), b.view_mut(), 10)?;
                    mem::swap(a, b);
                    q.read(&*a)
                })?;
                expected += n + 10;
                assert_eq!(read, [expected; 4]);
            }
            Ok(())
        },
    );
}

#[test]
fn a_frozen_graph_that_swaps_its_buffers() {
    fail_each_call(
        |Engine {
             stream, add, a, b, ..
         }| {
            stream.write(&mut *a, &[0; 4])?;
            let mut state = (a, b);
            let mut graph = Graph::freeze(stream, &mut state, |q, (a, b)| {
                let mut temporary = q.alloc::<u32>(4)?;
                add.launch(q, a.view(), temporary.view_mut(), 1)?;
                add.launch(q, temporary.view(), b.view_mut(), 10)?;
                mem::swap(*a, *b);
                Ok(())
            })?;
            for _ in 0..3 {
                graph.launch(stream, &mut state)?;
            }
            assert_eq!(stream.read(&*state.0)?, [33; 4]);
            Ok(())
        },
    );
}

#[test]
fn a_branch_in_a_loop() {
    fail_each_call(
        |Engine {
             stream,
             replayer,
             add,
             a,
             b,
         }| {
            let mut state = (Condition::new(stream, 1)?, b);
            replayer.run(stream, |q| {
                q.repeat_while(
                    4,
                    &mut state,
                    |state| &mut state.0,
                    |q, state| {
                        q.run_if(
                            |state| state.0.flag(),
                            state,
                            |q, state| add.launch(q, a.view(), state.1.view_mut(), 1),
                        )?;
                        q.fill(state.0.flag_mut(), 0)
                    },
                )
            })
        },
    );
}

#[test]
fn a_raw_while_node() {
    fail_each_call(|Engine { stream, add, a, .. }| {
        let mut graph = RawGraph::new(stream.device())?;
        // SAFETY: the buffer and the kernel outlive the launch, and the test driver runs no loop.
        unsafe {
            graph.add_while(&[], |body, _| add.launch_in_place(body, a))?;
            graph.instantiate()?.launch(stream)
        }
    });
}

#[test]
fn foreign_work_that_is_captured() {
    fail_each_call(
        |Engine {
             stream,
             replayer,
             add,
             a,
             ..
         }| {
            stream.write(&mut *a, &[0; 4])?;
            for _ in 0..4 {
                // SAFETY: it launches one kernel, on a buffer that outlives it.
                replayer.run(stream, |q| unsafe {
                    q.foreign(Foreign::new("add").key(()), |raw| {
                        add.launch_in_place(raw, a)
                    })
                })?;
            }
            assert_eq!(stream.read(&*a)?, [4; 4]);
            Ok(())
        },
    );
}

#[test]
fn the_checking_mode() {
    fail_each_call(
        |Engine {
             stream,
             replayer,
             add,
             a,
             b,
         }| {
            stream.write(&mut *a, &[5; 4])?;
            replayer.check(stream, |q| add.launch(q, a.view(), b.view_mut(), 1))?;
            assert_eq!(stream.read(&*b)?, [6; 4]);
            Ok(())
        },
    );
}

#[test]
fn the_test_driver_notices_a_leak_and_a_double_free() {
    let test = TestDriver::current();
    let Engine { mut stream, a, .. } = Engine::new(&test).unwrap();
    mem::forget(stream.mark().unwrap());
    // SAFETY: the test driver frees nothing until it closes.
    unsafe { test.driver().cuMemFree_v2(a.address()) }.unwrap();
    drop((a, stream));
    let complaints = test.complaints_and_leaks();
    assert!(
        complaints.contains("memory1 is already destroyed")
            && complaints.contains("event1 is leaked"),
        "{complaints}"
    );
}
