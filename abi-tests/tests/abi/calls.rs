//! The graph calls that the safe wrappers make, with each argument as C sees it.

use abi_tests::TestDriver;
use cuda_replay::driver::RawGraph;
use cuda_replay::{
    Arg, Condition, Device, Error, Foreign, Graph, LaunchConfig, Replayer, Result, Stream,
};

use crate::Add;

/// Asserts the journal of `work`, and that it misuses and leaks nothing. `..` ends a line early.
#[track_caller]
fn assert_calls(work: impl FnOnce(&mut Stream, Add) -> Result<()>, expected: &str) {
    let test = TestDriver::current();
    let device = Device::with_driver(test.driver(), 0).unwrap();
    let result = work(
        &mut Stream::new(&device).unwrap(),
        Add::load(&device).unwrap(),
    );
    assert_eq!(test.complaints_and_leaks(), "");
    result.unwrap();
    let journal = test.take_journal();
    let expected = Vec::from_iter(expected.trim().lines().map(str::trim));
    let agrees = |(line, expected): (&str, &&str)| {
        expected
            .strip_suffix("..")
            .map_or(line == *expected, |start| line.starts_with(start))
    };
    let is_expected =
        journal.lines().count() == expected.len() && journal.lines().zip(&expected).all(agrees);
    assert!(is_expected, "C saw:\n{journal}");
}

#[test]
fn a_kernel_node_has_its_shape_arguments_and_attributes() {
    let work = |stream: &mut Stream, add: Add| {
        let (from, mut to) = (stream.zeros::<u32>(64)?, stream.zeros::<u32>(64)?);
        let config = LaunchConfig::new((2, 3, 4), (5, 6, 7))
            .shared_memory(128)
            .cluster((2, 1, 4))
            .cooperative();
        let mut graph = Graph::freeze(stream, &mut to, |q, to| {
            let arguments = [
                Arg::reads(from.slice(1..)),
                Arg::writes(to.slice_mut(2..)),
                Arg::value(&9u32),
            ];
            // SAFETY: the test driver runs 10 threads of it.
            unsafe { q.launch(&add.0, config, &arguments) }
        })?;
        graph.launch(stream, &mut to)
    };
    let journal = "
        node1 in graph1: add<<<2x3x4, 5x6x7, 128>>>(memory1+4, memory2+8, 9)
        node1: clusters of 2x1x4
        node1: cooperative 1
        exec1 of graph1, flags 0
        launch exec1 on stream1";
    assert_calls(work, journal);
}

#[test]
fn fills_and_copies_name_their_context_and_edges_follow_the_data() {
    let work = |stream: &mut Stream, add: Add| {
        // SAFETY: the test driver runs kernels one after another.
        let add = Add(unsafe { add.0.assume_waits() });
        let mut buffers = [stream.zeros::<u32>(4)?, stream.zeros(4)?, stream.zeros(4)?];
        let mut graph = Graph::freeze(stream, &mut buffers, |q, [a, b, c]| {
            q.fill(a.view_mut(), 0x0102)?;
            add.launch(q, a.view(), b.view_mut(), 1)?;
            add.launch(q, b.view(), c.view_mut(), 2)?;
            q.copy(a.slice_mut(1..3), c.slice(2..))
        })?;
        graph.launch(stream, &mut buffers)?;
        assert_eq!(stream.read(&buffers[0])?, [0x0102, 0x0105, 0x0105, 0x0102]);
        Ok(())
    };
    let journal = "
        node1 in graph1: fill 4x1 of 4 bytes at memory1+0 with 258 in context1
        node2 in graph1: add<<<1x1x1, 4x1x1, 0>>>(memory1+0, memory2+0, 1); after node1
        node3 in graph1: add<<<1x1x1, 4x1x1, 0>>>(memory2+0, memory3+0, 2); after node2, programmatic
        node4 in graph1: copy 8x1x1 bytes from memory3+8 to memory1+4 in context1; after node3
        exec1 of graph1, flags 0
        launch exec1 on stream1";
    assert_calls(work, journal);
}

#[test]
fn a_changed_scalar_patches_its_node_alone() {
    let work = |stream: &mut Stream, add: Add| {
        let (mut a, mut b, mut replayer) = (
            stream.zeros::<u32>(4)?,
            stream.zeros::<u32>(4)?,
            Replayer::new(),
        );
        for n in [1, 1, 1, 7] {
            replayer.run(stream, |q| {
                add.launch(q, a.view(), b.view_mut(), 10)?;
                add.launch(q, b.view(), a.view_mut(), n)
            })?;
        }
        assert_eq!(stream.read(&a)?, [50; 4]);
        Ok(())
    };
    let journal = "
        node1 in graph1: add<<<1x1x1, 4x1x1, 0>>>(memory1+0, memory2+0, 10)
        node2 in graph1: add<<<1x1x1, 4x1x1, 0>>>(memory2+0, memory1+0, 1); after node1
        exec1 of graph1, flags 0
        launch exec1 on stream1
        launch exec1 on stream1
        node2 in exec1: add<<<1x1x1, 4x1x1, 0>>>(memory2+0, memory1+0, 7)
        launch exec1 on stream1";
    assert_calls(work, journal);
}

#[test]
fn a_loop_is_a_while_node_with_its_context_and_the_drivers_own_body() {
    let work = |stream: &mut Stream, add: Add| {
        let (from, mut go) = (stream.zeros::<u32>(1)?, Condition::new(stream, 1)?);
        Graph::freeze(stream, &mut go, |q, go| {
            q.repeat_while(
                128,
                go,
                |go| go,
                |q, go| add.launch(q, from.view(), go.flag_mut(), 0),
            )
        })
        .map(drop)
    };
    let journal = "
        condition1 in graph1: starts at 0
        node1 in graph1: decide<<<1x1x1, 1x1x1, 0>>>(condition1, memory2+0, 128, ..
        node2 in graph1: while condition1, size 1, in context1; after node1
        node3 in graph2: add<<<1x1x1, 1x1x1, 0>>>(memory1+0, memory2+0, 0)
        node4 in graph2: decide<<<1x1x1, 1x1x1, 0>>>(0, 0, 0, 3)
        node5 in graph2: decide<<<1x1x1, 1x1x1, 0>>>(0, 0, 0, 3); after node4
        node6 in graph2: decide<<<1x1x1, 1x1x1, 0>>>(0, 0, 0, 3); after node5
        node7 in graph2: decide<<<1x1x1, 1x1x1, 0>>>(0, 0, 0, 3); after node6
        node8 in graph2: decide<<<1x1x1, 1x1x1, 0>>>(condition1, memory2+0, 128, 2); after node3, programmatic; after node7
        exec1 of graph1, flags 0";
    assert_calls(work, journal);
}

#[test]
fn a_long_trip_has_no_idle_kernels_and_ends_after_all_its_work() -> Result<()> {
    let test = TestDriver::current();
    let device = Device::with_driver(test.driver(), 0)?;
    let (stream, add) = (&mut Stream::new(&device)?, Add::load(&device)?);
    let from = stream.zeros::<u32>(1)?;
    let mut state = (Condition::new(stream, 1)?, stream.zeros::<u32>(1)?);
    let graph = Graph::freeze(stream, &mut state, |q, state| {
        q.repeat_while(
            128,
            state,
            |(go, _)| go,
            |q, (go, aside)| {
                q.fill(aside, 7)?;
                (0..16).try_for_each(|_| add.launch(q, from.view(), go.flag_mut(), 0))
            },
        )
    })?;
    let (journal, plan) = (test.take_journal(), graph.explain().to_string());
    assert_eq!(journal.matches("decide").count(), 2, "{journal}");
    assert!(
        plan.contains("after 2: a trip ends after all its work"),
        "{plan}"
    );
    Ok(())
}

#[test]
fn branches_have_a_body_to_a_case() {
    let work = |stream: &mut Stream, _| {
        let mut state = (stream.zeros::<u32>(1)?, stream.zeros::<u8>(3)?);
        Graph::freeze(stream, &mut state, |q, state| {
            q.run_if_else(
                |s| s.0.view(),
                state,
                |q, s| q.fill(&mut s.1, 1),
                |q, s| q.fill(&mut s.1, 2),
            )?;
            q.switch(
                |s| s.0.view(),
                state,
                3,
                |q, s, case| q.fill(&mut s.1, case as u8),
            )
        })
        .map(drop)
    };
    let journal = "
        condition1 in graph1: starts at 0
        node1 in graph1: decide<<<1x1x1, 1x1x1, 0>>>(condition1, memory1+0, ..
        node2 in graph1: if condition1, size 2, in context1; after node1
        node3 in graph2: fill 3x1 of 1 bytes at memory2+0 with 1 in context1
        node4 in graph3: fill 3x1 of 1 bytes at memory2+0 with 2 in context1
        condition2 in graph1: starts at 0
        node5 in graph1: decide<<<1x1x1, 1x1x1, 0>>>(condition2, memory1+0, ..
        node6 in graph1: switch condition2, size 3, in context1; after node5
        node7 in graph4: fill 3x1 of 1 bytes at memory2+0 with 0 in context1
        node8 in graph5: fill 3x1 of 1 bytes at memory2+0 with 1 in context1
        node9 in graph6: fill 3x1 of 1 bytes at memory2+0 with 2 in context1
        exec1 of graph1, flags 0";
    assert_calls(work, journal);
}

#[test]
fn an_empty_branch_gets_an_idle_kernel() {
    let work = |stream: &mut Stream, _| {
        let mut state = (stream.zeros::<u32>(1)?, stream.zeros::<u8>(3)?);
        Graph::freeze(stream, &mut state, |q, state| {
            q.run_if_else(
                |s| s.0.view(),
                state,
                |q, s| q.fill(&mut s.1, 1),
                |_, _| Ok(()),
            )
        })
        .map(drop)
    };
    let journal = "
        condition1 in graph1: starts at 0
        node1 in graph1: decide<<<1x1x1, 1x1x1, 0>>>(condition1, memory1+0, ..
        node2 in graph1: if condition1, size 2, in context1; after node1
        node3 in graph2: fill 3x1 of 1 bytes at memory2+0 with 1 in context1
        node4 in graph3: decide<<<1x1x1, 1x1x1, 0>>>(0, 0, 0, 3)
        exec1 of graph1, flags 0";
    assert_calls(work, journal);
}

#[test]
fn a_raw_while_node_starts_true_and_is_removed_if_its_body_is_empty() {
    let work = |stream: &mut Stream, add: Add| {
        let mut graph = RawGraph::new(stream.device())?;
        // SAFETY: the graph is never launched.
        unsafe {
            let first = graph.add_while(&[], |body, mut handle| {
                let argument = (&raw mut handle).cast();
                add.0
                    .launch_raw(body, LaunchConfig::new(1, 1), &mut [argument; 3])
            })?;
            let empty = graph.add_while(&[first], |_, _| Ok(()));
            assert!(matches!(empty, Err(Error::ControlFlow { .. })));
        }
        Ok(())
    };
    let journal = "
        condition1 in graph1: starts at 1
        node1 in graph1: while condition1, size 1, in context1
        capture into graph2
        condition2 in graph1: starts at 1
        node3 in graph1: while condition2, size 1, in context1; after node1
        capture into graph3
        destroy node3";
    assert_calls(work, journal);
}

#[test]
fn keyed_foreign_work_is_a_child_graph() {
    let work = |stream: &mut Stream, add: Add| {
        let (x, mut replayer) = (stream.zeros::<u32>(1)?, Replayer::new());
        for _ in 0..4 {
            // SAFETY: it launches one kernel, on a buffer that outlives it.
            replayer.run(stream, |q| unsafe {
                q.foreign(Foreign::new("add").key(()), |raw| {
                    add.launch_in_place(raw, &x)
                })
            })?;
        }
        assert_eq!(stream.read(&x)?, [4]);
        Ok(())
    };
    let journal = "
        exec1 of graph1, flags 0
        launch exec1 on stream1
        node3 in graph2: child graph1
        exec2 of graph2, flags 0
        launch exec2 on stream1
        launch exec2 on stream1";
    assert_calls(work, journal);
}

#[test]
fn a_copy_between_devices_names_both_contexts() {
    let work = |first: &mut Stream, _| {
        let peer = Device::with_driver(first.device().bind()?, 1)?;
        peer.enable_peer_access(first.device())?;
        let mut second = Stream::new(&peer)?;
        let (from, mut to) = (first.upload(&[1u32, 2])?, second.alloc(2)?);
        Replayer::new().run(&mut second, |q| q.copy(&mut to, &from))?;
        assert_eq!(second.read(&to)?, [1, 2]);
        Ok(())
    };
    let journal = "
        peer access to context1
        device 1 may use the pool of device 0
        copy from context1 to context2";
    assert_calls(work, journal);
}
