//! Programmatic edges appear where they are safe, and only there.

use cuda_replay::{Arg, Buffer, Graph, LaunchConfig, Module, Queue, Result, View};
use test_support::raw::{self, Edges, Launch};

use crate::support::{Gpu, LEN, SLOW_US, covering, edges_of, host, ptx, scaled, seeded};

const TOKENS: u32 = 32;
/// A token's key as bf16, and as fp8 with its scale.
const TOKEN_BYTES: [u32; 2] = [256, 132];
const ROUNDS: u32 = 100;

type Cache = (Buffer<u8>, Buffer<u32>);

/// Replays rounds of a slow store and `consume`, asserts that no read was stale, and returns
/// whether the edge from the store to the consumer is programmatic.
fn store_then(
    gpu: &Gpu,
    token_bytes: u32,
    consume: impl Fn(&mut Queue, LaunchConfig, &mut Cache, u32) -> Result<()>,
) -> Result<bool> {
    let mut stream = gpu.stream()?;
    let config = LaunchConfig::new(TOKENS, token_bytes);
    let mut carried = (
        stream.zeros((TOKENS * token_bytes) as usize)?,
        stream.zeros(1)?,
    );
    let mut graph = Graph::freeze(&mut stream, &mut carried, |q, c: &mut Cache| {
        (1..=ROUNDS).try_for_each(|round| {
            // SAFETY: the kernel stays inside its view.
            unsafe { gpu.kernels.store_tokens(q, config, &mut c.0, round) }?;
            consume(q, config, c, round)
        })
    })?;
    (0..scaled(20)).try_for_each(|_| graph.launch(&mut stream, &mut carried))?;
    assert_eq!(stream.read(&carried.1)?, [0], "stale reads");
    Ok(edges_of(&graph).contains(&(0, 1, true)))
}

#[test]
#[ignore = "needs a GPU"]
fn a_consumer_that_waits_sees_stores_made_after_the_trigger() -> Result<()> {
    let gpu = Gpu::take()?;
    for token_bytes in TOKEN_BYTES {
        let programmatic = store_then(&gpu, token_bytes, |q, config, (cache, stale), round| {
            // SAFETY: the kernel stays inside its views.
            unsafe { gpu.kernels.count_stale(q, config, &*cache, round, stale) }
        })?;
        assert!(programmatic);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_consumer_with_no_wait_gets_an_ordinary_edge() -> Result<()> {
    let gpu = Gpu::take()?;
    for token_bytes in TOKEN_BYTES {
        let programmatic = store_then(&gpu, token_bytes, |q, config, (cache, stale), round| {
            // SAFETY: the length is the cache's, and `stale` has one element.
            unsafe {
                gpu.kernels
                    .count_stale_plain(q, config, &*cache, cache.len() as _, round, stale)
            }
        })?;
        assert!(!programmatic);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn control_a_programmatic_edge_to_a_kernel_with_no_wait_reads_stale_data() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    for token_bytes in TOKEN_BYTES {
        let len = (TOKENS * token_bytes) as usize;
        let (cache, stale) = (stream.zeros::<u8>(len)?, stream.zeros::<u32>(1)?);
        let launch = |kernel| Launch::new(kernel, TOKENS, token_bytes);
        let stages = (1..=ROUNDS).flat_map(|round| {
            let store = launch(&gpu.kernels.store_tokens)
                .view(cache.address(), len)
                .value(round);
            let count = launch(&gpu.kernels.count_stale_plain)
                .value(cache.address())
                .value(len as u64);
            [vec![store], vec![count.value(round).value(stale.address())]]
        });
        // SAFETY: the arguments are the kernels', and the buffers outlive the launch.
        unsafe { raw::graph(&gpu.device, Edges::Programmatic, stages)?.launch(&mut stream) }?;
        gpu.device.synchronize()?;
        assert_ne!(stream.read(&stale)?, [0]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_built_for_sm_80_gets_an_ordinary_edge_even_if_vouched_for() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let copy = Module::load(&gpu.device, ptx::copy_words("copy").as_bytes())?.kernel("copy")?;
    // SAFETY: this stands for a kernel that waits in its source, with the wait compiled out.
    for copy in [copy.clone(), unsafe { copy.assume_waits() }] {
        let mut carried = (stream.zeros(LEN)?, stream.zeros::<u32>(LEN)?);
        let mut graph = Graph::freeze(&mut stream, &mut carried, |q, (x, y)| {
            gpu.mix_after(SLOW_US, q, View::empty(), &mut *x, 1)?;
            let arguments = [
                Arg::reads(x.view()),
                Arg::writes(y.view_mut()),
                Arg::value(&(LEN as u32)),
            ];
            // SAFETY: both buffers have `LEN` elements.
            unsafe { q.launch(&copy, LaunchConfig::new(1, LEN as u32), &arguments) }
        })?;
        graph.launch(&mut stream, &mut carried)?;
        assert_eq!(stream.read(&carried.1)?, host::mixed(&[], LEN, 1));
        assert_eq!(edges_of(&graph), [(0, 1, false)]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_join_of_programmatic_edges_waits_for_its_slowest_producer() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    for slowest in 0..4 {
        let parts: Vec<Buffer<u32>> = (0..4).map(|_| stream.zeros(LEN)).collect::<Result<_>>()?;
        let mut carried = (parts, seeded(&mut stream, 0)?);
        let mut graph = Graph::freeze(&mut stream, &mut carried, |q, (parts, y)| {
            (0..8).try_for_each(|round| {
                for (index, part) in (0..).zip(parts.iter_mut()) {
                    let delay_us = if index == (slowest + round) % 4 {
                        SLOW_US
                    } else {
                        10 * index
                    };
                    gpu.mix_after(delay_us, q, &*y, part, index)?;
                }
                // SAFETY: the kernel stays inside its views.
                unsafe {
                    gpu.kernels.join(
                        q,
                        covering(LEN),
                        &parts[0],
                        &parts[1],
                        &parts[2],
                        &parts[3],
                        &mut *y,
                    )
                }
            })
        })?;
        (0..5).try_for_each(|_| graph.launch(&mut stream, &mut carried))?;

        let mut expected = host::seeded(0);
        for _ in 0..5 * 8 {
            let parts = [0, 1, 2, 3].map(|salt| host::mixed(&expected, LEN, salt));
            parts
                .iter()
                .for_each(|part| host::stir(part, &mut expected, 0));
        }
        assert_eq!(stream.read(&carried.1)?, expected);
        let into_join: Vec<_> = edges_of(&graph)
            .into_iter()
            .filter(|edge| edge.1 == 4)
            .collect();
        assert_eq!(into_join, [0, 1, 2, 3].map(|from| (from, 4, true)));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_read_ahead_of_the_wait_follows_a_writer_at_any_distance() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    // Between the writer and the early reader is a chain of kernels that trigger at once.
    for between in 0..4 {
        let mut carried = (stream.zeros(LEN)?, seeded(&mut stream, 0)?);
        let mut graph = Graph::freeze(&mut stream, &mut carried, |q, (weights, y)| {
            gpu.mix_after(SLOW_US, q, &*y, &mut *weights, 1)?;
            (0..between).try_for_each(|salt| gpu.advance(q, &mut *y, salt))?;
            gpu.stir_early(q, &*weights, y, 2)
        })?;
        graph.launch(&mut stream, &mut carried)?;

        let mut expected = host::advanced(0, 0..between);
        host::stir(&host::mixed(&host::seeded(0), LEN, 1), &mut expected, 2);
        assert_eq!(
            stream.read(&carried.1)?,
            expected,
            "{between} kernels between"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn constant_weights_do_not_break_a_programmatic_chain() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let (weights, mut y) = (seeded(&mut stream, 1)?, seeded(&mut stream, 0)?);
    let graph = Graph::freeze(&mut stream, &mut y, |q, y| {
        (0..3).try_for_each(|salt| gpu.stir_early(q, &weights, &mut *y, salt))
    })?;
    assert_eq!(edges_of(&graph), [(0, 1, true), (1, 2, true)]);
    Ok(())
}
