//! Argmax and top-k indices.

use cuda_replay::ops::{Draw, PageTable, Rows, Sampler, Selector, Settings, TopKOptions};
use cuda_replay::{Graph, Result, Stream, bf16, f16};

use crate::data::{Float, Shape, converted};
use crate::gpu::{assert_refused, stream};
use crate::reference::top_k;

/// What an output holds where nothing was written.
const UNWRITTEN: i32 = -77;

/// Checks both kernels at several cluster sizes, and returns the counts of the rarer paths.
fn assert_exact<T: Float>(
    stream: &mut Stream,
    selector: &mut Selector,
    rows: &[Vec<f32>],
    lengths: &[i32],
    k: usize,
) -> Result<Vec<u64>> {
    let width = rows[0].len();
    let stored: Vec<T> = converted(&rows.concat());
    let expected = |k: usize| -> Vec<i32> {
        let of_row = |(row, &length): (&[T], &i32)| match usize::try_from(length) {
            Ok(length @ 1..) => top_k(
                &row.iter()
                    .take(length)
                    .map(|&x| x.into())
                    .collect::<Vec<_>>(),
                k,
            ),
            _ => vec![UNWRITTEN; k],
        };
        stored.chunks(width).zip(lengths).flat_map(of_row).collect()
    };
    let expected = (expected(1), expected(k));
    let (scores, on_device) = (stream.upload(&stored)?, stream.upload(lengths)?);
    let (scores, mut paths) = (Rows::new(&scores, width)?, stream.zeros(2)?);
    for blocks in [1, 2, 4, 16] {
        selector.force_blocks_per_row(blocks)?;
        let mut best = stream.upload(&vec![UNWRITTEN; rows.len()])?;
        let mut indices = stream.upload(&vec![UNWRITTEN; rows.len() * k])?;
        let q = &mut stream.queue();
        selector.argmax_within(q, scores, &on_device, &mut best)?;
        let options = TopKOptions {
            lengths: on_device.view(),
            page_table: None,
            path_counts: paths.view_mut(),
        };
        selector.top_k_with(q, scores, k, &mut indices, options)?;
        let case = format!("{blocks} blocks, k = {k}, {width} wide, lengths {lengths:?}");
        assert_eq!(q.read(&best)?, expected.0, "{case}");
        let wrong = q
            .read(&indices)?
            .iter()
            .zip(&expected.1)
            .position(|(a, b)| a != b);
        assert_eq!(wrong.map(|at| (at / k, at % k)), None, "{case}");
    }
    stream.read(&paths)
}

#[test]
#[ignore = "needs a GPU"]
fn every_cluster_size_gives_the_references_indices() -> Result<()> {
    let mut stream = stream()?;
    let mut selector = Selector::new(stream.device())?;
    let (mut recounted, mut flooded, mut case) = (0, 0, 0);
    for width in [1, 9, 255, 513, 2049, 4096, 4500, 20_001, 65_536, 131_072] {
        for k in [1, 7, 512, 2048, 5000] {
            case += 1;
            let rows = Shape::ALL.map(|shape| shape.row(width, case as u64));
            let length = |row| {
                if (row + case) % 3 == 0 {
                    1 + width * (row + 1) / 14
                } else {
                    width
                }
            };
            let lengths: Vec<i32> = (0..rows.len()).map(|row| length(row) as i32).collect();
            let check = [
                assert_exact::<f32>,
                assert_exact::<bf16>,
                assert_exact::<f16>,
            ][case % 3];
            let paths = check(&mut stream, &mut selector, &rows, &lengths, k)?;
            (recounted, flooded) = (recounted + paths[0], flooded + paths[1]);
        }
    }
    assert!(recounted > 0 && flooded > 0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_longest_rows_are_exact() -> Result<()> {
    let mut stream = stream()?;
    let mut selector = Selector::new(stream.device())?;
    let rows = [Shape::Diffuse, Shape::Tied, Shape::Rising, Shape::Periodic]
        .map(|shape| shape.row(1 << 20, 1));
    let lengths = [1 << 20, i32::MAX, 1_000_003, 1 << 20];
    assert_exact::<f32>(&mut stream, &mut selector, &rows, &lengths, 2048)?;
    assert_exact::<bf16>(&mut stream, &mut selector, &rows, &lengths, 512).map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn scores_within_one_percent_of_each_other_give_the_exact_set() -> Result<()> {
    let mut stream = stream()?;
    let mut selector = Selector::new(stream.device())?;
    let rows: Vec<_> = (0..64)
        .map(|seed| Shape::Clustered.row(262_144, seed))
        .collect();
    assert_exact::<f32>(&mut stream, &mut selector, &rows, &[262_144; 64], 2048).map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn rows_that_mislead_the_probe_or_span_every_exponent_are_exact() -> Result<()> {
    const WIDTH: usize = 300_000;
    let mut stream = stream()?;
    let mut selector = Selector::new(stream.device())?;
    let noise = Shape::Diffuse.row(WIDTH, 1);
    let row = |value: &dyn Fn(usize, f32) -> f32| -> Vec<f32> {
        (noise.iter().enumerate())
            .map(|(i, &z)| value(i, z))
            .collect()
    };
    let extremes = [f32::MIN, -0.0, 0.0, 1e-45, f32::MAX, f32::INFINITY];
    let rows = [
        // The probe reads a pack's first element when k is a large part of the row.
        row(&|i, z| if i % 8 == 0 { 100.0 + z } else { z }),
        row(&|i, _| f32::from_bits((i as u32).wrapping_mul(0x9e37_79b9))),
        row(&|i, _| f32::from_bits(i as u32 % 5000)),
        row(&|i, _| extremes[i % extremes.len()]),
        row(&|_, z| z * 1e38),
        row(&|_, z| (z - 3.0).max(0.0)),
        row(&|i, z| if i % 400 == 0 { z } else { f32::MIN }),
    ];
    for k in [300, 2048, 100_000, WIDTH - 1] {
        assert_exact::<f32>(&mut stream, &mut selector, &rows, &[WIDTH as i32; 7], k)?;
    }
    assert_exact::<bf16>(&mut stream, &mut selector, &rows, &[WIDTH as i32; 7], 2048).map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn padding_rows_get_nothing_and_rows_of_nan_get_the_lowest_indices() -> Result<()> {
    let mut stream = stream()?;
    let mut selector = Selector::new(stream.device())?;
    let (nan, live) = (vec![f32::NAN; 9000], Shape::Diffuse.row(9000, 1));
    let zeros = [0.0, -0.0, -1.0].repeat(3000);
    let rows = [nan.clone(), live.clone(), nan.clone(), nan, live, zeros];
    assert_exact::<f32>(
        &mut stream,
        &mut selector,
        &rows,
        &[0, 9000, -1, 8999, 30, 9000],
        64,
    )
    .map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn indices_go_through_the_page_table() -> Result<()> {
    let mut stream = stream()?;
    let selector = Selector::new(stream.device())?;
    let (row, lengths) = (Shape::Diffuse.row(1000, 1), [1000, 70]);
    let mut table: Vec<i32> = (0..2 * 17).map(|i| 500 - 7 * i).collect();
    (table[3], table[4]) = (-1, i32::MAX);
    let (scores, on_device, pages) = (
        stream.upload(&row)?,
        stream.upload(&lengths)?,
        stream.upload(&table)?,
    );
    let mut indices = stream.alloc(2 * 100)?;
    let (q, scores) = (&mut stream.queue(), Rows::strided(&scores, 2, 1000, 0)?);
    let mut select = |k, page_size| {
        let page_table = Some(PageTable {
            pages: pages.view(),
            page_size,
        });
        let options = TopKOptions {
            lengths: on_device.view(),
            page_table,
            ..TopKOptions::default()
        };
        selector.top_k_with(q, scores, k, &mut indices, options)
    };
    assert_refused(select(0, 64), "k");
    assert_refused(select(99, 64), "indices");
    assert_refused(select(100, 48), "page_size");
    assert_refused(select(100, 32), "page_table");
    select(100, 64)?;

    for ((got, pages), length) in stream
        .read(&indices)?
        .chunks(100)
        .zip(table.chunks(17))
        .zip(lengths)
    {
        let slot = |i: i32| {
            let page = pages[usize::try_from(i).ok()? / 64];
            Some(page.checked_mul(64).filter(|_| page >= 0)? + i % 64)
        };
        let expected = top_k(&row[..length as usize], 100)
            .into_iter()
            .map(|i| slot(i).unwrap_or(-1));
        assert_eq!(got, expected.collect::<Vec<_>>());
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn one_graph_follows_a_growing_context_and_fresh_uploads() -> Result<()> {
    const ROWS: usize = 5;
    const WIDTH: usize = 248_320;
    const K: usize = 512;
    const EACH: usize = ROWS * (K + 2);
    let contexts: Vec<usize> = (100_000..120_000)
        .step_by(211)
        .chain(120_000..=120_006)
        .collect();
    let pool = Shape::Peaked.row(ROWS * WIDTH + 1000 * contexts.len(), 1);
    let upload_of = |step: usize| &pool[1000 * step..][..ROWS * WIDTH];

    let mut stream = stream()?;
    let selector = Selector::new(stream.device())?;
    let mut sampler = Sampler::new(&mut stream, ROWS, WIDTH)?;
    (0..ROWS)
        .try_for_each(|slot| sampler.reset(&mut stream.queue(), slot, &Settings::greedy(), &[]))?;
    let (mut logits, mut lengths) = (stream.alloc::<f32>(ROWS * WIDTH)?, stream.alloc(ROWS)?);
    let (mut state, mut log) = (
        (sampler, stream.alloc::<i32>(EACH)?),
        stream.alloc(EACH * contexts.len())?,
    );
    let mut graph = Graph::freeze(&mut stream, &mut state, |q, (sampler, results)| {
        let rows = Rows::new(&logits, WIDTH)?;
        sampler.sample(q, rows, results.slice_mut(..ROWS).cast::<Draw>()?)?;
        selector.argmax(q, rows, results.slice_mut(ROWS..2 * ROWS))?;
        let options = TopKOptions {
            lengths: lengths.view(),
            ..TopKOptions::default()
        };
        selector.top_k_with(q, rows, K, results.slice_mut(2 * ROWS..), options)
    })?;
    for (step, &context) in contexts.iter().enumerate() {
        stream.write(&mut logits, upload_of(step))?;
        stream.write(&mut lengths, &[context as i32; ROWS])?;
        graph.launch(&mut stream, &mut state)?;
        stream
            .queue()
            .copy(log.slice_mut(step * EACH..(step + 1) * EACH), &state.1)?;
    }

    for (step, got) in stream.read(&log)?.chunks(EACH).enumerate() {
        let rows = || upload_of(step).chunks(WIDTH);
        let best: Vec<i32> = rows().flat_map(|row| top_k(row, 1)).collect();
        let chosen = rows()
            .flat_map(|row| top_k(&row[..contexts[step]], K))
            .collect();
        assert!(
            got == [best.clone(), best, chosen].concat(),
            "at context {}",
            contexts[step]
        );
    }
    Ok(())
}
