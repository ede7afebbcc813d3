//! The `cuda-abi` command.

mod verify;

use std::env;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use cuda_abi::check::Headers;
use cuda_abi::diff::{self, Severity, Usage};
use cuda_abi::headers::{self, Apis};
use cuda_abi::lock;
use cuda_replay_build::Toolkit;
use cuda_replay_build::abi::Abi;

/// Checks Rust FFI, CUDA releases and drivers against the real CUDA headers.
///
/// Exits 0 when all is well, 1 on a fault or a breaking change, and 2 when it cannot run.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Compares the CUDA declarations in Rust source with the headers, without building it
    Check {
        /// Rust files, or folders and crates of them
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
        /// A toolkit or an include folder; the installed toolkit by default
        #[arg(long, value_name = "FOLDER")]
        toolkit: Option<PathBuf>,
        /// The cargo features that are on; by default the code of every feature is checked
        #[arg(long, value_delimiter = ',')]
        features: Option<Vec<String>>,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Sorts the changes between two ABIs into added, compatible and breaking
    Diff {
        /// A lock file, a toolkit or an include folder
        old: PathBuf,
        /// The same; the installed toolkit by default
        new: Option<PathBuf>,
        /// Report only on what the Rust source at this path relies on
        #[arg(long, value_name = "PATH")]
        used_by: Vec<PathBuf>,
        /// Read the runtime API's headers too
        #[arg(long)]
        runtime: bool,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Prints the lock file of a toolkit's ABI
    Lock {
        /// A toolkit or an include folder; the installed toolkit by default
        toolkit: Option<PathBuf>,
        /// Read the runtime API's headers too
        #[arg(long)]
        runtime: bool,
    },
    /// Prints what this build asserted, and compares its symbols with the driver's
    Verify {
        /// The driver's library; the installed one by default
        #[arg(long, value_name = "LIBRARY")]
        driver: Option<PathBuf>,
    },
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

fn main() -> ExitCode {
    let command = Command::parse();
    let mut output = Vec::new();
    let outcome = run(command, &mut output);
    // A closed pipe does not change the verdict.
    match (outcome, io::stdout().write_all(&output)) {
        (Err(error), _) => eprintln!("error: {error:#}"),
        (_, Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => eprintln!("error: {error}"),
        (Ok(passed), _) => return ExitCode::from(u8::from(!passed)),
    }
    ExitCode::from(2)
}

/// Returns whether it found nothing wrong.
fn run(command: Command, out: &mut impl Write) -> Result<bool> {
    match command {
        Command::Check {
            paths,
            toolkit: folder,
            features,
            format,
        } => {
            let report =
                Headers::read(&toolkit(folder.as_deref())?)?.check(&paths, features.as_deref())?;
            let colour = io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none();
            match format {
                Format::Text => write!(out, "{}", report.render(colour))?,
                Format::Json => writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?,
            }
            let passed = report.errors() == 0;
            ensure!(
                !passed || report.unreadable.is_empty(),
                "some files were not checked"
            );
            Ok(passed)
        }
        Command::Diff {
            old,
            new,
            used_by,
            runtime,
            format,
        } => {
            let (old, new) = (load(Some(&old), runtime)?, load(new.as_deref(), runtime)?);
            print_diff(&old, &new, &used_by, format, out)
        }
        Command::Lock { toolkit, runtime } => {
            write!(out, "{}", lock::write(&load(toolkit.as_deref(), runtime)?))?;
            Ok(true)
        }
        Command::Verify { driver } => verify::verify(driver.as_deref(), out),
    }
}

fn toolkit(folder: Option<&Path>) -> Result<Toolkit> {
    Ok(folder.map_or_else(Toolkit::find, Toolkit::at)?)
}

fn load(path: Option<&Path>, runtime: bool) -> Result<Abi> {
    match path {
        Some(file) if !file.is_dir() => lock::read(file),
        folder if runtime => headers::read(&toolkit(folder)?, Apis::DriverAndRuntime),
        folder => headers::read(&toolkit(folder)?, Apis::Driver),
    }
}

fn print_diff(
    old: &Abi,
    new: &Abi,
    used_by: &[PathBuf],
    format: Format,
    out: &mut impl Write,
) -> Result<bool> {
    let mut changes = diff::diff(old, new);
    if !used_by.is_empty() {
        let usage = Usage::of(old, used_by)?;
        changes.retain(|change| usage.includes(change));
    }
    let [added, compatible, breaking] = [Severity::Added, Severity::Compatible, Severity::Breaking]
        .map(|severity| {
            changes
                .iter()
                .filter(|change| change.severity == severity)
                .count()
        });
    let (old, new) = (old.version.to_string(), new.version.to_string());
    match format {
        Format::Json => writeln!(
            out,
            "{:#}",
            serde_json::json!({ "old": old, "new": new, "changes": changes })
        )?,
        Format::Text => {
            for change in &changes {
                writeln!(out, "{change}")?;
            }
            writeln!(
                out,
                "CUDA {old} to {new}: {added} added, {compatible} compatible, {breaking} breaking"
            )?;
        }
    }
    Ok(breaking == 0)
}
