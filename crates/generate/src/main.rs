//! The `generate` command: answers on standard output, and everything else on standard error.

mod options;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cuda_replay::decode::{Finish, Tokens};
use cuda_replay::ops::Settings;
use cuda_replay::{Device, Stream};
use generate::{Chat, Checkpoint, Defaults, Engine, Folder, Job, Model, Shape, Totals};
use options::Options;
use std::io::{self, Read, Write};
use std::ops::ControlFlow;
use std::process::{self, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::thread;

const DEFAULT_MAX_TOKENS: usize = 512;
const MOST_INPUT_BYTES: usize = 16 << 20;
/// The status of a program that Ctrl-C ended.
const INTERRUPTED_STATUS: u8 = 130;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

fn main() -> ExitCode {
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match run(&Options::parse()) {
        Ok(()) if INTERRUPTED.load(SeqCst) => ExitCode::from(INTERRUPTED_STATUS),
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.downcast_ref().is_some_and(is_closed_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let device = Device::new(options.device).context("generate needs an NVIDIA GPU")?;
    ensure!(
        device.properties().compute_capability >= (8, 0),
        "generate needs a GPU of compute capability 8.0 or later"
    );
    // The small files first, so that a bad model or prompt is refused before the long download.
    let folder = Folder::open(&options.model)?;
    let shape = Shape::read(&folder)?;
    let chat = Chat::read(&folder)?;
    let jobs = jobs(options, &shape, &chat, Defaults::read(&folder)?)?;

    let mut stream = Stream::new(&device)?;
    let model = Model::load(&mut stream, shape, &Checkpoint::open(&folder)?)?;
    let mut engine = Engine::new(
        &mut stream,
        &model,
        &jobs,
        options.batch,
        options.mode.into(),
    )?;
    if let Some(reason) = engine.fallback() {
        eprintln!("note: the host drives the loop: {reason}");
    }
    let remote = engine.remote();
    ctrlc::set_handler(move || match INTERRUPTED.swap(true, SeqCst) {
        false => remote.interrupt(),
        true => process::exit(INTERRUPTED_STATUS.into()),
    })?;

    let (answers, to_print) = mpsc::channel();
    let (totals, printed) = thread::scope(|scope| {
        let printer = scope.spawn(|| print(to_print, &chat, &jobs));
        let totals = engine.run(&mut stream, move |tokens| match answers.send(tokens) {
            Ok(()) if !INTERRUPTED.load(SeqCst) => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        });
        drop(engine); // which ends the printer's wait, should the run have failed
        (totals, printer.join().expect("the printer does not panic"))
    });
    if let Some(problem) = model.cublas_problem() {
        eprintln!("note: long prompts are faster with cuBLAS: {problem:#}");
    }
    report(totals?, printed?);
    Ok(())
}

fn jobs(options: &Options, shape: &Shape, chat: &Chat, defaults: Defaults) -> Result<Vec<Job>> {
    let sampling = options.sampling.settings(&defaults);
    sampling.validate()?;
    let wanted = options
        .max_tokens
        .or(defaults.max_tokens)
        .unwrap_or(DEFAULT_MAX_TOKENS);
    let mut stop_tokens = defaults.stop_tokens;
    stop_tokens.extend(chat.end_token());
    stop_tokens.retain(|&token| (token as usize) < shape.vocabulary());

    let job = |(index, text): (u64, &String)| {
        let text = if text == "-" { &read_input()? } else { text };
        ensure!(!text.trim().is_empty(), "prompt {} is empty", index + 1);
        let prompt = match options.raw {
            true => chat.raw_prompt(text)?,
            false => chat.prompt(options.system.as_deref(), text)?,
        };
        Ok(Job {
            max_tokens: shape.answer_limit(&prompt, wanted)?,
            prompt,
            sampling: Settings {
                seed: sampling.seed.wrapping_add(index),
                ..sampling.clone()
            },
            stop_tokens: stop_tokens.clone(),
        })
    };
    (0..).zip(&options.prompts).map(job).collect()
}

fn read_input() -> Result<String> {
    let mut bytes = Vec::new();
    io::stdin()
        .take(MOST_INPUT_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= MOST_INPUT_BYTES,
        "standard input is over {} MiB",
        MOST_INPUT_BYTES >> 20
    );
    let text = String::from_utf8(bytes).context("standard input is not UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

#[derive(Default)]
struct Counts {
    prompt_tokens: usize,
    answer_tokens: usize,
}

/// Prints each answer in turn as it arrives. Later ones wait in their queues meanwhile.
fn print(answers: Receiver<Tokens>, chat: &Chat, jobs: &[Job]) -> Result<Counts> {
    let mut out = io::stdout().lock();
    let mut counts = Counts::default();
    for (index, (mut tokens, job)) in answers.into_iter().zip(jobs).enumerate() {
        if jobs.len() > 1 {
            writeln!(out, "--- {} ---", index + 1)?;
        }
        counts.prompt_tokens += job.prompt.len();
        let mut answer = chat.answer(&job.prompt);
        for token in &mut tokens {
            let token = token?;
            counts.answer_tokens += 1;
            if !job.stop_tokens.contains(&token) {
                out.write_all(answer.push(token)?.as_bytes())?;
                out.flush()?;
            }
        }
        writeln!(out)?;
        if tokens.finish() == Some(Finish::Length) {
            eprintln!("note: the answer was cut at {} tokens", job.max_tokens);
        }
    }
    Ok(counts)
}

fn report(totals: Totals, counts: Counts) {
    let Counts {
        prompt_tokens,
        answer_tokens,
    } = counts;
    let rate = answer_tokens as f64 / totals.decode_time.as_secs_f64().max(1e-9);
    eprintln!(
        "prompt: {prompt_tokens} tokens in {:.1?}; answer: {answer_tokens} tokens in {:.1?}, {rate:.0} tokens/s",
        totals.prompt_time, totals.decode_time
    );
}
