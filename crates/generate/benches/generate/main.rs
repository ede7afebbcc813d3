//! Decode and prompt speed on the shapes of three real models, with random weights.

use anyhow::{Result, ensure};
use cuda_replay::decode::Mode;
use cuda_replay::ops::Settings;
use cuda_replay::{Buffer, Stream, bf16};
use generate::{Engine, Job, Model, Shape, Tensors, Totals};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use safetensors::Dtype;
use serde_json::{Value, json};
use std::ops::ControlFlow;
use test_support::bench::{Bench, python_lines};

/// Vocabulary, width, feed-forward width, layers, query heads, key/value heads.
const SHAPES: [(&str, [usize; 6]); 3] = [
    ("smollm2-135m", [49_152, 576, 1536, 30, 9, 3]),
    ("llama-1b", [128_256, 2048, 8192, 16, 32, 8]),
    ("llama-8b", [128_256, 4096, 14_336, 32, 32, 8]),
];
const STEPS: usize = 128;

fn main() -> Result<()> {
    let bench = Bench::from_args()?;
    let stream = &mut Stream::new(bench.device())?;
    for (name, sizes) in SHAPES {
        let [
            vocabulary,
            width,
            feed_forward,
            layers,
            heads,
            key_value_heads,
        ] = sizes;
        let name = format!("generate/{name}");
        if !bench.wants_group(&name) {
            continue;
        }
        let shape = Shape::from_config(&json!({
            "model_type": "llama", "max_position_embeddings": 8192,
            "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": feed_forward,
            "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_value_heads,
        }))?;
        let random = Random::new(stream)?;
        let model = Model::load(stream, shape, &random)?;
        let peer = python_lines(
            include_str!("llama_cpp.py"),
            &sizes.map(|size| size.to_string()),
        );
        time_model(&bench, stream, &name, &model, &peer)?;
    }
    Ok(())
}

fn time_model(
    bench: &Bench,
    stream: &mut Stream,
    name: &str,
    model: &Model,
    peer: &[Value],
) -> Result<()> {
    let peer_us = |prompt: u32| peer.iter().find(|line| line["prompt"] == prompt)?["us"].as_f64();
    let mut step_us = |rows, prompt, mode| -> Result<f64> {
        let totals = median_run(stream, model, &jobs(rows, prompt, STEPS), mode)?;
        Ok(totals.decode_time.as_secs_f64() * 1e6 / STEPS as f64)
    };
    if bench.wants(name) {
        let us = step_us(1, 1, Mode::Loop)?;
        let more = [
            ("tokens_per_s", 1e6 / us),
            ("replay_us", step_us(1, 1, Mode::Replay)?),
            ("eager_us", step_us(1, 1, Mode::Eager)?),
        ];
        bench.report_with(name, us, "llama.cpp", peer_us(0), &more);
    }
    for (case, rows, prompt) in [
        ("context4096", 1, 4096),
        ("batch8", 8, 1),
        ("batch64", 64, 1),
    ] {
        let case = format!("{name}/{case}");
        if bench.wants(&case) {
            let us = step_us(rows, prompt, Mode::Loop)?;
            bench.report_with(
                &case,
                us,
                "none",
                None,
                &[("tokens_per_s", rows as f64 * 1e6 / us)],
            );
        }
    }
    for prompt in [32, 512, 4096] {
        let case = format!("{name}/prompt{prompt}");
        if bench.wants(&case) {
            let totals = median_run(stream, model, &jobs(1, prompt + 1, 1), Mode::Eager)?;
            let us = totals.prompt_time.as_secs_f64() * 1e6;
            bench.report_with(
                &case,
                us,
                "llama.cpp",
                peer_us(prompt),
                &[("tokens_per_s", prompt as f64 * 1e6 / us)],
            );
        }
    }
    ensure!(
        model.cublas_problem().is_none(),
        "these figures need cuBLAS"
    );
    Ok(())
}

fn jobs(count: u32, prompt: u32, max_tokens: usize) -> Vec<Job> {
    let job = |index: u32| Job {
        prompt: (index..index + prompt).collect(),
        sampling: Settings {
            top_k: 50,
            top_p: 0.9,
            seed: index.into(),
            ..Settings::default()
        },
        stop_tokens: Vec::new(),
        max_tokens,
    };
    (0..count).map(job).collect()
}

/// The middle of three runs, the first of which also warms up.
fn median_run(stream: &mut Stream, model: &Model, jobs: &[Job], mode: Mode) -> Result<Totals> {
    let mut engine = Engine::new(stream, model, jobs, jobs.len(), mode)?;
    ensure!(engine.fallback().is_none(), "{:?}", engine.fallback());
    let mut runs = [Totals::default(); 3];
    for totals in &mut runs {
        let mut answers = Vec::new();
        *totals = engine.run(stream, |tokens| {
            answers.push(tokens);
            ControlFlow::Continue(())
        })?;
        for (answer, job) in answers.into_iter().zip(jobs) {
            ensure!(answer.collect::<Result<Vec<_>, _>>()?.len() == job.max_tokens);
        }
    }
    runs.sort_by_key(|totals| totals.prompt_time + totals.decode_time);
    Ok(runs[1])
}

/// Fills matrices from one block of noise on the device, and gives every norm a gain of 1.
struct Random(Buffer<u8>);

impl Random {
    fn new(stream: &mut Stream) -> Result<Self> {
        let mut rng = SmallRng::seed_from_u64(0);
        // A prime length, so that the rows of a matrix do not repeat.
        let noise: Vec<_> = (0..8_388_593)
            .map(|_| bf16::from_f32(rng.random_range(-0.035..0.035)))
            .collect();
        Ok(Self(
            stream.upload(cuda_replay::bytemuck::cast_slice(&noise))?,
        ))
    }
}

impl Tensors for Random {
    fn upload(&self, stream: &mut Stream, _: &str, shape: &[usize]) -> Result<(Dtype, Buffer<u8>)> {
        let bytes = 2 * shape.iter().product::<usize>();
        let mut tensor = stream.alloc::<u8>(bytes)?;
        let mut q = stream.queue();
        if shape.len() == 1 {
            q.fill(tensor.view_mut().cast()?, bf16::ONE)?;
        } else {
            for start in (0..bytes).step_by(self.0.len()) {
                let length = self.0.len().min(bytes - start);
                q.copy(
                    tensor.slice_mut(start..start + length),
                    self.0.slice(..length),
                )?;
            }
        }
        Ok((Dtype::BF16, tensor))
    }
}
