//! Argmax, top-k indices, and the indexer's store and scores.

use cuda_replay::ops::{
    Indexer, IndexerConfig, KeyFormat, NewKeys, Queries, Selector, TopKOptions,
};
use cuda_replay::{Result, bf16};

use crate::data::{Float, Shape};
use crate::timing::{Inputs, Results, time_us};

const PEER: Option<&str> = Some("sglang");
const PAGE: usize = 64;
const FORMATS: [(&str, KeyFormat); 2] = [("fp8", KeyFormat::Fp8), ("bf16", KeyFormat::Bf16)];

pub fn run(results: &mut Results) -> Result<()> {
    for (width, rows) in [(129_280, 1), (248_320, 5), (248_320, 64)] {
        argmax(results, width, rows)?;
    }
    for (group, width, rows) in [
        ("small", 131_072, 1),
        ("small", 131_072, 8),
        ("large", 131_072, 64),
        ("large", 1 << 20, 1),
        ("large", 1 << 20, 8),
        ("other", 4096, 80),
        ("other", 20_000, 256),
        ("other", 300_000, 3),
        ("other", 300_000, 20),
    ] {
        for k in [512, 2048] {
            let case = format!("topk/{group}/k{k}/v{width}/b{rows}");
            top_k::<f32>(results, case, Shape::Diffuse, (width, rows, k), PEER)?;
        }
    }
    for rows in [1, 64] {
        let case = |suffix: &str| format!("topk/other/k2048/v131072/b{rows}/{suffix}");
        top_k::<bf16>(
            results,
            case("bf16"),
            Shape::Diffuse,
            (131_072, rows, 2048),
            None,
        )?;
        for shape in &Shape::ALL[2..] {
            let name = format!("{shape:?}").to_lowercase();
            top_k::<f32>(results, case(&name), *shape, (131_072, rows, 2048), None)?;
        }
    }
    for (name, format) in FORMATS {
        let config = IndexerConfig {
            format,
            page_size: PAGE,
            compression_ratio: 4,
            epsilon: 1e-6,
        };
        for rows in [1, 64, 8192] {
            store(results, format!("store/{name}/b{rows}"), config, rows)?;
        }
        for rows in [1, 16] {
            score(
                results,
                format!("score/{name}/v131072/b{rows}"),
                config,
                131_072,
                rows,
            )?;
        }
    }
    Ok(())
}

fn argmax(results: &mut Results, width: usize, rows: usize) -> Result<()> {
    let case = format!("argmax/v{width}/b{rows}");
    if !results.bench.wants(&case) {
        return Ok(());
    }
    let stream = &mut results.stream;
    let inputs = Inputs::<f32>::new(stream, rows, |seed| Shape::Peaked.row(width, seed))?;
    let (selector, mut indices) = (Selector::new(stream.device())?, stream.alloc(rows)?);
    let us = time_us(stream, &mut indices, |q, indices, set| {
        selector.argmax(q, inputs.set(set, rows)?, indices)
    })?;
    results.add(case, us, Some(rows * width * size_of::<f32>()), PEER)
}

fn top_k<T: Float>(
    results: &mut Results,
    case: String,
    shape: Shape,
    (width, rows, k): (usize, usize, usize),
    peer: Option<&'static str>,
) -> Result<()> {
    if !results.bench.wants(&case) {
        return Ok(());
    }
    let stream = &mut results.stream;
    let inputs = Inputs::<T>::new(stream, rows, |seed| shape.row(width, seed))?;
    let (lengths, mut indices) = (
        stream.upload(&vec![width as i32; rows])?,
        stream.alloc(rows * k)?,
    );
    let selector = Selector::new(stream.device())?;
    let us = time_us(stream, &mut indices, |q, indices, set| {
        let options = TopKOptions {
            lengths: lengths.view(),
            ..TopKOptions::default()
        };
        selector.top_k_with(q, inputs.set(set, rows)?, k, indices, options)
    })?;
    results.add(case, us, Some(rows * width * size_of::<T>()), peer)
}

fn store(results: &mut Results, case: String, config: IndexerConfig, rows: usize) -> Result<()> {
    if !results.bench.wants(&case) {
        return Ok(());
    }
    let stream = &mut results.stream;
    let keys = Inputs::<bf16>::new(stream, rows, |seed| Shape::Diffuse.row(128, seed))?;
    let (weight, rotations) = (
        stream.upload(&[bf16::ONE; 128])?,
        stream.upload(&[0.7; 16 * 64])?,
    );
    let (lengths, slots) = (
        stream.upload(&vec![8; rows])?,
        stream.upload(&Vec::from_iter(0..rows as i32))?,
    );
    let mut cache = stream.zeros(rows.div_ceil(PAGE) * config.page_bytes())?;
    let indexer = Indexer::new(stream.device(), config)?;
    let us = time_us(stream, &mut cache, |q, cache, set| {
        let new = NewKeys {
            keys: keys.set(set, rows)?,
            norm_weight: weight.view(),
            rotations: rotations.view(),
            lengths: lengths.view(),
            slots: slots.view(),
        };
        indexer.store(q, new, cache)
    })?;
    results.add(
        case,
        us,
        Some(rows * 128 * size_of::<bf16>()),
        PEER.filter(|_| config.format == KeyFormat::Fp8),
    )
}

/// With 64 heads.
fn score(
    results: &mut Results,
    case: String,
    config: IndexerConfig,
    width: usize,
    rows: usize,
) -> Result<()> {
    if !results.bench.wants(&case) {
        return Ok(());
    }
    let stream = &mut results.stream;
    let (pages, bytes) = (
        rows * width / PAGE,
        rows * width / PAGE * config.page_bytes(),
    );
    let mut cache = stream.alloc::<u8>(8 * bytes)?;
    stream.queue().fill(&mut cache, 0x3b)?;
    let table = stream.upload(&Vec::from_iter((0..pages).map(|i| (i * 37 % pages) as i32)))?;
    let heads = stream.upload(&crate::data::converted(
        &Shape::Diffuse.row(rows * 64 * 128, 0),
    ))?;
    let (weights, lengths) = (
        stream.upload(&vec![0.1; rows * 64])?,
        stream.upload(&vec![width as i32; rows])?,
    );
    let queries = Queries {
        heads: heads.view(),
        weights: weights.view(),
        lengths: lengths.view(),
        pages: table.view(),
    };
    let (indexer, mut scores) = (
        Indexer::new(stream.device(), config)?,
        stream.alloc(rows * width)?,
    );
    let us = time_us(stream, &mut scores, |q, scores, set| {
        indexer.score(
            q,
            queries,
            cache.slice(set * bytes..(set + 1) * bytes),
            scores,
        )
    })?;
    results.add(case, us, Some(bytes), None)
}
