//! What the tests share: folders of given files, and a model stepped by hand.

use anyhow::Result;
use cuda_replay::decode::Step;
use cuda_replay::{Device, Stream};
use generate::{BLOCK_SIZE, Cache, Checkpoint, DEFAULT_MODEL, Folder, Model, Shape};
use std::{env, fs};
use tempfile::TempDir;

pub fn real_model() -> String {
    env::var("GENERATE_MODEL").unwrap_or(DEFAULT_MODEL.into())
}

/// A folder of these files, which lasts as long as the first of the pair.
pub fn folder_of(files: &[(&str, &[u8])]) -> (TempDir, Folder) {
    let directory = TempDir::new().unwrap();
    for (name, contents) in files {
        fs::write(directory.path().join(name), contents).unwrap();
    }
    let folder = Folder::open(directory.path().to_str().unwrap()).unwrap();
    (directory, folder)
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = format!("{:#}", result.err().expect("it was accepted"));
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

pub fn load(folder: &Folder) -> Result<(Stream, Model)> {
    let mut stream = Stream::new(&Device::new(0)?)?;
    let model = Model::load(
        &mut stream,
        Shape::read(folder)?,
        &Checkpoint::open(folder)?,
    )?;
    Ok((stream, model))
}

/// The logits that follow each of `contexts`, from a prompt pass each and then one step of `rows`.
pub fn logits(
    stream: &mut Stream,
    model: &Model,
    contexts: &[&[u32]],
    rows: usize,
) -> Result<Vec<Vec<f32>>> {
    let width = contexts
        .iter()
        .map(|context| context.len().div_ceil(BLOCK_SIZE))
        .max()
        .unwrap();
    let blocks = contexts.len() * width;
    let mut cache = Cache::new(stream, model.shape(), blocks)?;
    let (mut tokens, mut positions, mut lengths) = (vec![0; rows], vec![0; rows], vec![0; rows]);
    let (mut slots, mut tables) = (vec![-1; rows], vec![0; rows * width]);
    for (row, context) in contexts.iter().enumerate() {
        // The rows' blocks run backwards, and in among each other.
        let table: Vec<_> = (row..blocks)
            .step_by(contexts.len())
            .rev()
            .map(|block| block as u32)
            .collect();
        let at = context.len() - 1;
        model.cache_prompt(&mut stream.queue(), &mut cache, &context[..at], &table)?;
        (tokens[row], positions[row], lengths[row]) = (context[at], at as i32, at as i32 + 1);
        slots[row] = (table[at / BLOCK_SIZE] as usize * BLOCK_SIZE + at % BLOCK_SIZE) as i32;
        tables[row * width..][..width].copy_from_slice(cuda_replay::bytemuck::cast_slice(&table));
    }

    let vocabulary = model.shape().vocabulary();
    let mut logits = stream.upload(&vec![f32::NAN; rows * vocabulary])?;
    let tokens = stream.upload(&tokens)?;
    let [positions, lengths, slots, tables] =
        [positions, lengths, slots, tables].map(|values| stream.upload(&values).unwrap());
    let step = Step {
        tokens: tokens.view(),
        positions: positions.view(),
        lengths: lengths.view(),
        cache_slots: slots.view(),
        block_tables: tables.view(),
        logits: logits.view_mut(),
    };
    // SAFETY: the step is laid out as a decoder's, over this cache's blocks.
    unsafe { model.step(&mut stream.queue(), &mut cache, step) }?;
    let live = stream.read(logits.slice(..contexts.len() * vocabulary))?;
    Ok(live.chunks(vocabulary).map(<[f32]>::to_vec).collect())
}
