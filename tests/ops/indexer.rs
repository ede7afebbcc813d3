//! The indexer's store and scores.

use cuda_replay::ops::{Indexer, IndexerConfig, KeyFormat, NewKeys, Queries, Rows};
use cuda_replay::{Result, Stream, bf16, bytemuck, f16};

use crate::data::{Float, Shape, converted};
use crate::gpu::{assert_refused, stream};

const PAGE: usize = 64;
const RATIO: i32 = 4;
const EPSILON: f32 = 1e-6;

fn config(format: KeyFormat) -> IndexerConfig {
    IndexerConfig {
        format,
        page_size: PAGE,
        compression_ratio: RATIO as u32,
        epsilon: EPSILON,
    }
}

/// The arguments of a store, on the host.
struct Store<T> {
    keys: Vec<T>,
    weight: Vec<T>,
    rotations: Vec<f32>,
    lengths: Vec<i32>,
    slots: Vec<i32>,
}

impl<T: Float> Store<T> {
    /// Fills every slot of `pages`, from keys of very different sizes.
    fn random(pages: usize) -> Self {
        let rows = pages * PAGE;
        let mut keys = Shape::Diffuse.row(rows * 128, 1);
        (keys.iter_mut().enumerate())
            .for_each(|(i, x)| *x *= [1.0, 300.0, 1e-3, 0.0, 1.0][i / 128 % 5]);
        Self {
            keys: converted(&keys),
            weight: converted(&Shape::Diffuse.row(128, 2)),
            rotations: Shape::Peaked
                .row(100 * 32, 3)
                .iter()
                .flat_map(|a| [a.cos(), a.sin()])
                .collect(),
            lengths: (0..rows as i32).map(|row| RATIO * (1 + row % 25)).collect(),
            slots: (0..rows).map(|row| (row * 37 % rows) as i32).collect(),
        }
    }

    fn run(&self, stream: &mut Stream, format: KeyFormat, cache: &[u8]) -> Result<Vec<u8>> {
        let (keys, weight) = (stream.upload(&self.keys)?, stream.upload(&self.weight)?);
        let (lengths, slots) = (stream.upload(&self.lengths)?, stream.upload(&self.slots)?);
        let (rotations, mut cache) = (stream.upload(&self.rotations)?, stream.upload(cache)?);
        let new = NewKeys {
            keys: Rows::new(&keys, 128)?,
            norm_weight: weight.view(),
            rotations: rotations.view(),
            lengths: lengths.view(),
            slots: slots.view(),
        };
        Indexer::new(stream.device(), config(format))?.store(
            &mut stream.queue(),
            new,
            &mut cache,
        )?;
        stream.read(&cache)
    }

    /// The key that a row stores, from the definitions.
    fn expected(&self, row: usize) -> Vec<f64> {
        let wide = |x: &T| f64::from((*x).into());
        let key = self.keys[row * 128..][..128].iter().map(wide);
        let rms = (key.clone().map(|x| x * x).sum::<f64>() / 128.0 + f64::from(EPSILON)).sqrt();
        let mut key: Vec<f64> = key
            .zip(&self.weight)
            .map(|(x, w)| x / rms * wide(w))
            .collect();
        let turns = self.rotations[(self.lengths[row] - RATIO) as usize * 64..].chunks(2);
        for (pair, turn) in key[64..].chunks_mut(2).zip(turns) {
            let (cos, sin) = (f64::from(turn[0]), f64::from(turn[1]));
            (pair[0], pair[1]) = (pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos);
        }
        let sign = |i: usize, j: usize| {
            if (i & j).count_ones().is_multiple_of(2) {
                1.0
            } else {
                -1.0
            }
        };
        let transformed = |i| (0..128).map(|j| sign(i, j) * key[j]).sum::<f64>() / 128_f64.sqrt();
        (0..128).map(transformed).collect()
    }
}

fn take<T: bytemuck::Pod>(bytes: &mut &[u8], count: usize) -> Vec<T> {
    let taken = bytes
        .split_off(..count * size_of::<T>())
        .expect("enough bytes");
    taken
        .chunks(size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
        .collect()
}

fn e4m3(byte: u8) -> f64 {
    let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f64::from(byte & 7));
    let size = if exponent == 0 {
        mantissa * 2.0
    } else {
        8.0 + mantissa
    } * 2_f64.powi(exponent - 10);
    if byte < 128 { size } else { -size }
}

/// A slot's key, and its scale.
fn stored(cache: &[u8], format: KeyFormat, slot: usize) -> (Vec<f64>, f64) {
    let (page, offset) = (
        &cache[slot / PAGE * config(format).page_bytes()..],
        slot % PAGE,
    );
    if format == KeyFormat::Bf16 {
        let key = take::<bf16>(&mut &page[offset * 256..], 128);
        return (key.iter().map(|x| x.to_f64()).collect(), 1.0);
    }
    let scale = f64::from(bytemuck::pod_read_unaligned::<f32>(
        &page[PAGE * 128 + offset * 4..][..4],
    ));
    (
        page[offset * 128..][..128]
            .iter()
            .map(|&byte| e4m3(byte) * scale)
            .collect(),
        scale,
    )
}

fn assert_stores_the_definition<T: Float>(stream: &mut Stream, format: KeyFormat) -> Result<()> {
    let store = Store::<T>::random(3);
    let cache = store.run(stream, format, &vec![0; 3 * config(format).page_bytes()])?;
    for (row, &slot) in store.slots.iter().enumerate() {
        let (expected, (key, scale)) = (store.expected(row), stored(&cache, format, slot as usize));
        let largest = expected.iter().fold(1e-4_f64, |most, x| most.max(x.abs()));
        // Half a unit in the last place, of a normal number and of a subnormal one.
        let (relative, least) = match format {
            KeyFormat::Bf16 => (1.0 / 256.0, 0.0),
            KeyFormat::Fp8 => (1.0 / 16.0, scale / 1024.0),
        };
        assert!(format == KeyFormat::Bf16 || (scale * 448.0 / largest - 1.0).abs() < 1e-5);
        for (got, expected) in key.iter().zip(expected) {
            let allowed = (relative * expected.abs()).max(least) + 1e-6 * largest;
            assert!(
                (got - expected).abs() <= allowed,
                "row {row}: {got} for {expected}"
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_stored_key_is_the_definition_rounded_once() -> Result<()> {
    let mut stream = stream()?;
    for format in [KeyFormat::Bf16, KeyFormat::Fp8] {
        assert_stores_the_definition::<f32>(&mut stream, format)?;
        assert_stores_the_definition::<bf16>(&mut stream, format)?;
        assert_stores_the_definition::<f16>(&mut stream, format)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_fp8_page_is_sglangs_to_the_last_place() -> Result<()> {
    let theirs = &mut &include_bytes!("fixtures/sglang_store.bin")[..];
    let store = Store::<bf16> {
        keys: take(theirs, PAGE * 128),
        weight: take(theirs, 128),
        rotations: take(theirs, 32 * 64),
        lengths: take(theirs, PAGE),
        slots: take(theirs, PAGE),
    };
    let ours = &mut &store.run(&mut stream()?, KeyFormat::Fp8, &[0; PAGE * 132])?[..];
    let values = take::<u8>(ours, PAGE * 128)
        .into_iter()
        .zip(take::<u8>(theirs, PAGE * 128));
    let differing: Vec<_> = values.filter(|(a, b)| a != b).collect();
    assert!(
        differing.len() <= 4 && differing.iter().all(|(a, b)| a.abs_diff(*b) == 1),
        "{differing:?}"
    );
    for (a, b) in take::<f32>(ours, PAGE)
        .into_iter()
        .zip(take::<f32>(theirs, PAGE))
    {
        assert!((a - b).abs() <= 1e-6 * b, "a scale of {a} for {b}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn padding_and_unfinished_rows_store_nothing() -> Result<()> {
    let mut stream = stream()?;
    for format in [KeyFormat::Bf16, KeyFormat::Fp8] {
        let before = vec![0x55; config(format).page_bytes()];
        let mut store = Store::<bf16>::random(1);
        let (whole, slots) = (
            store.run(&mut stream, format, &before)?,
            store.slots.clone(),
        );
        // The last two lengths are past the table of rotations.
        store.lengths[..7].copy_from_slice(&[
            0,
            -1,
            -RATIO,
            RATIO + 1,
            i32::MIN,
            104,
            i32::MAX - 3,
        ]);
        store.slots[7..10].copy_from_slice(&[-1, PAGE as i32, i32::MAX]);
        store.keys[..10 * 128].fill(bf16::NAN);
        let after = store.run(&mut stream, format, &before)?;
        for (row, &slot) in slots.iter().enumerate() {
            let expected = if row < 10 { &before } else { &whole };
            assert_eq!(
                stored(&after, format, slot as usize),
                stored(expected, format, slot as usize)
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn scores_are_weighted_sums_of_rectified_products() -> Result<()> {
    const WIDTH: usize = 5 * PAGE - 3;
    const UNWRITTEN: f32 = 12_345.0;
    let lengths = [1000, 0, 131, -1];
    let table = [[4, 0, -1, 2, 5], [0; 5], [1, 3, 2, 0, 0], [0; 5]];
    let mut stream = stream()?;
    for (format, head_count) in [
        (KeyFormat::Fp8, 64),
        (KeyFormat::Bf16, 128),
        (KeyFormat::Fp8, 1),
        (KeyFormat::Bf16, 13),
    ] {
        let cache = Store::<bf16>::random(5).run(
            &mut stream,
            format,
            &vec![0; 5 * config(format).page_bytes()],
        )?;
        let heads: Vec<bf16> = converted(&Shape::Diffuse.row(4 * head_count * 128, 4));
        let weights = Shape::Diffuse.row(4 * head_count, 5);
        let held = (
            stream.upload(&heads)?,
            stream.upload(&weights)?,
            stream.upload(&lengths)?,
            stream.upload(table.as_flattened())?,
        );
        let queries = Queries {
            heads: held.0.view(),
            weights: held.1.view(),
            lengths: held.2.view(),
            pages: held.3.view(),
        };
        let (on_device, mut scores) = (
            stream.upload(&cache)?,
            stream.upload(&[UNWRITTEN; 4 * WIDTH])?,
        );
        let (indexer, q) = (
            Indexer::new(stream.device(), config(format))?,
            &mut stream.queue(),
        );
        assert_refused(
            indexer.score(q, queries, on_device.slice(16..), &mut scores),
            "cache",
        );
        assert_refused(
            indexer.score(q, queries, &on_device, scores.slice_mut(1..)),
            "scores",
        );
        indexer.score(q, queries, &on_device, &mut scores)?;

        for (at, got) in q.read(&scores)?.into_iter().enumerate() {
            let (row, i) = (at / WIDTH, at % WIDTH);
            let expected = match table[row][i / PAGE] {
                _ if i as i32 >= lengths[row] => UNWRITTEN,
                page @ 0..5 => {
                    let (key, _) = stored(&cache, format, page as usize * PAGE + i % PAGE);
                    let product = |h: usize| {
                        heads[h * 128..]
                            .iter()
                            .zip(&key)
                            .map(|(a, b)| a.to_f64() * b)
                            .sum::<f64>()
                    };
                    let own = row * head_count..(row + 1) * head_count;
                    own.map(|h| f64::from(weights[h]) * product(h).max(0.0))
                        .sum::<f64>() as f32
                }
                _ => f32::NEG_INFINITY,
            };
            assert!(
                got == expected || (got - expected).abs() < 1e-3,
                "{format:?} at {at}: {got} for {expected}"
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_bad_configuration_or_store_is_refused_by_name() -> Result<()> {
    let mut stream = stream()?;
    let (device, good) = (stream.device().clone(), config(KeyFormat::Fp8));
    assert_refused(
        Indexer::new(
            &device,
            IndexerConfig {
                page_size: 48,
                ..good
            },
        ),
        "page_size",
    );
    assert_refused(
        Indexer::new(
            &device,
            IndexerConfig {
                compression_ratio: 0,
                ..good
            },
        ),
        "compression_ratio",
    );
    assert_refused(
        Indexer::new(
            &device,
            IndexerConfig {
                epsilon: f32::NAN,
                ..good
            },
        ),
        "epsilon",
    );

    let (floats, ints) = (stream.zeros::<f32>(256)?, stream.zeros::<i32>(2)?);
    let (indexer, mut cache) = (
        Indexer::new(&device, good)?,
        stream.zeros(good.page_bytes())?,
    );
    let new = NewKeys {
        keys: Rows::new(&floats, 128)?,
        norm_weight: floats.slice(..128),
        rotations: floats.view(),
        lengths: ints.view(),
        slots: ints.view(),
    };
    for (new, field) in [
        (
            NewKeys {
                keys: Rows::new(&floats, 64)?,
                ..new
            },
            "keys",
        ),
        (
            NewKeys {
                keys: Rows::strided(&floats, 2, 128, 127)?,
                ..new
            },
            "keys",
        ),
        (
            NewKeys {
                norm_weight: floats.slice(1..129),
                ..new
            },
            "norm_weight",
        ),
        (
            NewKeys {
                rotations: floats.slice(..100),
                ..new
            },
            "rotations",
        ),
        (
            NewKeys {
                slots: ints.slice(1..),
                ..new
            },
            "slots",
        ),
    ] {
        assert_refused(indexer.store(&mut stream.queue(), new, &mut cache), field);
    }
    Ok(())
}
