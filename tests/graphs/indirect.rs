//! Memory that a kernel reaches through a table, a struct or a tensor map is ordered once declared.

use cuda_replay::{
    Arg, Buffer, Error, Graph, LaunchConfig, Queue, Replayer, Result, bytemuck, sys,
};
use test_support::kernels::graphs_features::{Addition, Kernels, TILE, TensorMap};

use crate::support::{Gpu, LEN, assert_fails, covering, host, seeded};

/// Runs `write`, which is slow, between two readers of `x`, and asserts that it ran in between.
fn assert_ordered(
    gpu: &Gpu,
    x: &mut Buffer<u32>,
    write: impl Fn(&mut Queue, u32) -> Result<()>,
    written: impl Fn(u32, u32) -> u32,
) -> Result<()> {
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut seen, mut expected_seen) = (seeded(&mut stream, 9)?, host::seeded(9));
    let mut expected = stream.read(&*x)?;
    for step in 1..8 {
        replayer.run(&mut stream, |q| {
            gpu.stir_after(300, q, &*x, &mut seen, 0)?;
            q.touching(&[Arg::writes(x.view_mut())], |q| write(q, step))?;
            gpu.stir(q, &*x, &mut seen, 0)
        })?;
        host::stir(&expected, &mut expected_seen, 0);
        expected
            .iter_mut()
            .for_each(|word| *word = written(*word, step));
        host::stir(&expected, &mut expected_seen, 0);
    }
    assert_eq!(stream.read(&seen)?, expected_seen);
    assert_eq!(replayer.stats().fallbacks.new, 1);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_behind_a_pointer_table_is_ordered() -> Result<()> {
    let gpu = Gpu::take()?;
    let (k, mut stream) = (Kernels::load(&gpu.device)?, gpu.stream()?);
    let mut x = seeded(&mut stream, 0)?;
    let table = stream.upload(&[x.address()])?;
    // SAFETY: the table's one buffer has `LEN` elements.
    let add = |q: &mut Queue, amount| unsafe {
        k.add_through_table(q, covering(LEN), &table, 1, LEN as u32, amount)
    };
    assert_ordered(&gpu, &mut x, add, u32::wrapping_add)
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_in_a_struct_is_ordered() -> Result<()> {
    let gpu = Gpu::take()?;
    let k = Kernels::load(&gpu.device)?;
    let mut x = seeded(&mut gpu.stream()?, 0)?;
    let (to, len) = (x.address(), LEN as u32);
    // SAFETY: the struct describes `x`.
    let add = |q: &mut Queue, amount| unsafe {
        k.add_through_struct(q, covering(LEN), Addition { to, len, amount })
    };
    assert_ordered(&gpu, &mut x, add, u32::wrapping_add)
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_behind_a_tensor_map_is_ordered() -> Result<()> {
    let gpu = Gpu::take()?;
    let k = Kernels::load(&gpu.device)?;
    let mut x = gpu.stream()?.zeros::<u32>(TILE as usize)?;
    let mut map = sys::CUtensorMap::default();
    // SAFETY: each array has an entry for the one dimension, whose extent is that of `x`.
    unsafe {
        gpu.device.bind()?.cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
            1,
            x.address() as *mut _,
            &u64::from(TILE),
            &0,
            &TILE,
            &1,
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }?;
    let map: TensorMap = bytemuck::cast(map.opaque);
    // SAFETY: the launch is one block of `TILE` threads, and the map describes `x`.
    let fill = |q: &mut Queue, value| unsafe {
        k.fill_through_tensor_map(q, LaunchConfig::new(1, TILE), map, value)
    };
    assert_ordered(&gpu, &mut x, fill, |_, value| value)
}

#[test]
#[ignore = "needs a GPU"]
fn a_declared_buffer_is_checked_and_ordered_across_streams_like_an_argument() -> Result<()> {
    let gpu = Gpu::take()?;
    let (k, mut stream, mut other) = (Kernels::load(&gpu.device)?, gpu.stream()?, gpu.stream()?);
    let mut pages = vec![
        stream.zeros::<u32>(LEN)?.named("page 0"),
        stream.zeros(LEN)?.named("page 1"),
    ];
    let table = stream.upload(&[pages[0].address(), pages[1].address()])?;
    let add = |q: &mut Queue, pages: &mut Vec<Buffer<u32>>| {
        let declared: Vec<_> = pages
            .iter_mut()
            .map(|page| Arg::writes(page.view_mut()))
            .collect();
        // SAFETY: the table's two buffers have `LEN` elements.
        q.touching(&declared, |q| unsafe {
            k.add_through_table(q, covering(LEN), &table, 2, LEN as u32, 1)
        })
    };
    let mut graph = Graph::freeze(&mut stream, &mut pages, add)?;
    graph.launch(&mut stream, &mut pages)?;
    assert_eq!(other.read(&pages[1])?, [1; LEN]);
    add(&mut stream.queue(), &mut pages)?;
    assert_eq!(other.read(&pages[1])?, [2; LEN]);

    pages[1] = stream.zeros(LEN)?;
    let message = assert_fails!(graph.launch(&mut stream, &mut pages), Error::Stale { .. });
    assert!(message.contains("page 1"), "{message}");
    Ok(())
}
