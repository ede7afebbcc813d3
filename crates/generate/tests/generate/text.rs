//! The real model's tokens, against a float32 reference and across modes.

use crate::rig::{assert_refused, load, logits, real_model};
use anyhow::Result;
use cuda_replay::Stream;
use cuda_replay::decode::Mode;
use cuda_replay::ops::Settings;
use generate::{Cache, Chat, Engine, Folder, Job, Model};
use serde::Deserialize;
use std::ops::ControlFlow;

/// Below this lead of the best logit over the next, bf16 rounding may change the choice.
const CLEAR_MARGIN: f32 = 0.25;

#[derive(Deserialize)]
struct Reference {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt: String,
    prompt_ids: Vec<u32>,
    ids: Vec<u32>,
    text: String,
    margins: Vec<f32>,
}

fn cases() -> Vec<Case> {
    let reference: Reference =
        serde_json::from_str(include_str!("../data/smollm2_greedy.json")).unwrap();
    reference.cases
}

#[test]
#[ignore = "needs a GPU"]
fn greedy_choices_match_the_reference_wherever_the_margin_is_clear() -> Result<()> {
    let folder = Folder::open(&real_model())?;
    let (chat, (mut stream, model)) = (Chat::read(&folder)?, load(&folder)?);
    for case in cases() {
        assert_eq!(chat.prompt(None, &case.prompt)?, case.prompt_ids);
        let mut answer = chat.answer(&case.prompt_ids);
        let text: Result<String> = case.ids.iter().map(|&id| answer.push(id)).collect();
        assert_eq!(text?, case.text);

        let all = [&case.prompt_ids[..], &case.ids].concat();
        let contexts: Vec<_> = (case.prompt_ids.len()..all.len())
            .map(|end| &all[..end])
            .collect();
        let rows = logits(&mut stream, &model, &contexts, contexts.len())?;
        for (step, row) in rows.iter().enumerate() {
            let best = (0..row.len())
                .max_by(|&a, &b| row[a].total_cmp(&row[b]))
                .unwrap();
            assert!(
                best == case.ids[step] as usize || case.margins[step] <= CLEAR_MARGIN,
                "{:?}: step {step}",
                case.prompt
            );
        }
    }
    Ok(())
}

fn answers(
    stream: &mut Stream,
    model: &Model,
    jobs: &[Job],
    batch: usize,
    mode: Mode,
) -> Result<Vec<Vec<u32>>> {
    let mut engine = Engine::new(stream, model, jobs, batch, mode)?;
    assert_eq!(engine.fallback(), None);
    let mut answers = Vec::new();
    engine.run(stream, |tokens| {
        answers.push(tokens);
        ControlFlow::Continue(())
    })?;
    answers
        .into_iter()
        .map(|tokens| Ok(tokens.collect::<Result<_, _>>()?))
        .collect()
}

#[test]
#[ignore = "needs a GPU"]
fn answers_depend_on_neither_the_mode_nor_the_order() -> Result<()> {
    let (mut stream, model) = load(&Folder::open(&real_model())?)?;
    let cases = cases();
    let job = |index: usize| Job {
        // Some are long enough for attention to split them among blocks.
        prompt: cases[index % cases.len()]
            .prompt_ids
            .repeat(1 + index % 7 / 6 * 20),
        sampling: Settings {
            temperature: (index % 2) as f32,
            top_p: 0.9,
            repetition_penalty: 1.1,
            seed: index as u64,
            ..Settings::default()
        },
        stop_tokens: vec![2],
        max_tokens: 10 + index * 7 % 40,
    };
    for (batch, count) in [(1, 2), (3, 8), (72, 80)] {
        let mut jobs: Vec<_> = (0..count).map(job).collect();
        let eager = answers(&mut stream, &model, &jobs, batch, Mode::Eager)?;
        assert_eq!(
            answers(&mut stream, &model, &jobs, batch, Mode::Replay)?,
            eager
        );
        jobs.reverse();
        let mut looped = answers(&mut stream, &model, &jobs, batch, Mode::Loop)?;
        looped.reverse();
        assert_eq!(looped, eager);
    }
    assert_refused(
        Cache::new(&mut stream, model.shape(), 1 << 24),
        "too little GPU memory",
    );
    Ok(())
}
