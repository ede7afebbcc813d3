//! What differs between two recordings of one operation, in words.

use std::fmt;

use crate::driver::Work;
use crate::record::{Command, Recording};

pub(crate) struct Difference {
    pub(crate) operation: String,
    pub(crate) argument: String,
    pub(crate) old: String,
    pub(crate) new: String,
}

impl Difference {
    /// The first value that differs at `index`, in two recordings of one shape.
    pub(crate) fn at(index: usize, old: &Recording, new: &Recording) -> Option<Self> {
        let pairs = values(old.command(index))
            .into_iter()
            .zip(values(new.command(index)));
        let ((argument, before), (_, after)) = pairs.into_iter().find(|(old, new)| old != new)?;
        Some(Self {
            operation: new.describe(index),
            argument,
            old: before,
            new: after,
        })
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            operation,
            argument,
            old,
            new,
        } = self;
        write!(f, "{argument} of {operation} went from {old} to {new}")
    }
}

fn values(command: Command<'_>) -> Vec<(String, String)> {
    let named = |values: &[(&str, u64)]| {
        let entry = |(name, value): &(&str, u64)| (name.to_string(), number(*value));
        values.iter().map(entry).collect()
    };
    match command {
        Command::Work(Work::Launch {
            kernel,
            config,
            arguments,
        }) => {
            let shape = [
                ("the grid".into(), format!("{:?}", config.grid)),
                ("the block".into(), format!("{:?}", config.block)),
                ("the shared memory".into(), config.shared_memory.to_string()),
            ];
            let argument = |(index, words): (usize, &[u64])| {
                let words: Vec<_> = words.iter().copied().map(number).collect();
                (format!("argument {index}"), words.join(" "))
            };
            (shape
                .into_iter()
                .chain(kernel.unpack(arguments).enumerate().map(argument)))
            .collect()
        }
        Command::Work(Work::Copy { to, from, bytes }) => named(&[
            ("the target", to),
            ("the source", from),
            ("the size", bytes as u64),
        ]),
        Command::Work(Work::Fill {
            to, value, count, ..
        }) => named(&[
            ("the target", to),
            ("the value", value.into()),
            ("the size", count as u64),
        ]),
        Command::Upload { to, offset, bytes } => named(&[
            ("the target", to),
            ("the size", bytes as u64),
            ("the offset", offset as u64),
        ]),
        Command::Conditional(_, control) | Command::Repeat(control) => named(&[
            ("the condition", control.state),
            ("the bound", control.max_trips.into()),
        ]),
        Command::Captured(_) | Command::Body => Vec::new(),
    }
}

/// Counts read best in decimal, and addresses and floats in hexadecimal.
fn number(word: u64) -> String {
    if word < 1 << 24 {
        word.to_string()
    } else {
        format!("{word:#x}")
    }
}
