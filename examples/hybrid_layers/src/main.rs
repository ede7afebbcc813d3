//! An engine with all that makes capture by hand go wrong, before and after its move to the
//! Replayer. `diff src/plain.rs src/replayed.rs` shows the move.
//!
//! It has 45 layers in two stages. Recurrent layers swap two state buffers, every fourth layer
//! reads back to the host and calls a C launcher, and the sequence is rolled back and re-seated.

mod model;
mod plain;
mod replayed;

use std::collections::HashSet;
use std::time::Instant;

use anyhow::{Result, ensure};
use cudarc::driver::CudaContext;

const STEPS: u32 = 400;

/// Decodes with either module's `Stage`, and gives the tokens, the last hidden state and a stage.
macro_rules! decode {
    ($module:ident, $context:expr) => {{
        let mut first = $module::Stage::new($context, 0..23)?;
        let mut second = $module::Stage::new($context, 23..45)?;
        let (mut tokens, mut position) = (vec![1], 0);
        let start = Instant::now();
        for step in 1..=STEPS {
            first.embed(tokens[tokens.len() - 1])?;
            first.forward(position)?;
            second.stream.join(&first.stream)?;
            second.stream.memcpy_dtod(&first.x, &mut second.x)?;
            tokens.push(second.forward(position)?);
            position += 1;

            let mut layers = first.layers.iter_mut().chain(&mut second.layers);
            if step % 7 == 0 {
                layers.for_each(model::Layer::roll_back);
                position -= 1;
            } else if step % 150 == 0 {
                layers.try_for_each(model::Layer::reseat)?;
            }
        }
        println!(
            "{}: {:.0?} a step",
            stringify!($module),
            start.elapsed() / STEPS
        );
        (tokens, second.stream.clone_dtoh(&second.x)?, second)
    }};
}

fn main() -> Result<()> {
    // cudarc would panic where there is no driver.
    cuda_replay_cudarc::cuda_replay::Device::new(0)?;
    let context = CudaContext::new(0)?;
    // SAFETY: the stages join their streams by hand.
    unsafe { context.disable_event_tracking() };

    let (plain_tokens, plain_state, _) = decode!(plain, &context);
    let (tokens, state, stage) = decode!(replayed, &context);
    ensure!(
        tokens == plain_tokens && state == plain_state,
        "the engines disagree"
    );
    ensure!(
        tokens.iter().collect::<HashSet<_>>().len() > 16,
        "the tokens hardly vary"
    );
    println!(
        "both gave the same {STEPS} tokens, ending {:?}",
        &tokens[tokens.len() - 8..]
    );
    println!("second stage: {:?}", stage.stream.stats());
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_move_changes_under_twenty_lines() {
        let lines = diff::lines(include_str!("plain.rs"), include_str!("replayed.rs"));
        let added = lines
            .iter()
            .filter(|line| matches!(line, diff::Result::Right(_)));
        let removed = lines
            .iter()
            .filter(|line| matches!(line, diff::Result::Left(_)));
        assert!(added.count().max(removed.count()) < 20);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn both_engines_agree() -> anyhow::Result<()> {
        super::main()
    }
}
