//! Compiles `.cu` files and generates a typed Rust launcher for each kernel.

mod architectures;
mod interface;
mod launchers;
mod nvcc;
mod ptx;
mod signature;
mod source;
#[cfg(test)]
mod tests;
mod tokens;
mod without_toolkit;

use crate::Toolkit;
use architectures::Architectures;
use interface::{Interface, Pass};
use nvcc::Nvcc;
use ptx::{Ptx, Waiting};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, io, thread};

const ARCHITECTURES_VARIABLE: &str = "CUDA_REPLAY_ARCHS";
/// What nvcc itself reads from the environment.
const NVCC_VARIABLES: [&str; 3] = ["NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"];

/// Why kernels could not be compiled, or given launchers.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its fields")]
pub enum KernelError {
    /// There is no toolkit with nvcc.
    #[error(transparent)]
    Toolkit(#[from] crate::ToolkitError),
    /// The code did not run as a build script.
    #[error("OUT_DIR is not set; compile kernels from a build script")]
    NotABuildScript,
    /// A file or folder could not be read or written.
    #[error("{path}: {source}")]
    Io { path: PathBuf, source: io::Error },
    /// `CUDA_REPLAY_ARCHS` names an architecture that this nvcc lacks.
    #[error("{ARCHITECTURES_VARIABLE} names `{name}`, and this nvcc supports {supported}")]
    Architecture { name: String, supported: String },
    /// The compiler refused a file.
    #[error("{diagnostics}\nfrom {command}")]
    Compiler {
        command: String,
        diagnostics: String,
    },
    /// A file compiled, but cannot be given launchers.
    #[error("{file}: {problem}")]
    Launcher { file: PathBuf, problem: String },
}

impl KernelError {
    fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        |source| Self::Io { path, source }
    }
}

/// Compiles CUDA sources from a build script.
///
/// Each file becomes a fatbin and a set of launchers, which
/// `cuda_replay::include_kernels!("stem")` brings into the crate.
///
/// ```no_run
/// cuda_replay_build::Kernels::new().folder("kernels").compile();
/// ```
#[derive(Clone, Debug, Default)]
pub struct Kernels {
    files: Vec<PathBuf>,
    folders: Vec<PathBuf>,
    includes: Vec<PathBuf>,
    flags: Vec<OsString>,
}

impl Kernels {
    /// Starts with no sources, and with `cuda_replay.cuh` on the include path.
    pub fn new() -> Self {
        Self {
            includes: env::var_os("DEP_CUDA_REPLAY_INCLUDE")
                .map(PathBuf::from)
                .into_iter()
                .collect(),
            ..Self::default()
        }
    }

    /// Adds one source file.
    pub fn file(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.files.push(path.into());
        self
    }

    /// Adds every `.cu` file directly in a folder, and puts its `include` folder on the include path.
    pub fn folder(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        let path = path.into();
        self.includes.push(path.join("include"));
        self.folders.push(path);
        self
    }

    /// Adds a folder to the include path.
    pub fn include(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.includes.push(path.into());
        self
    }

    /// Passes an argument to nvcc, such as `-DHEAD_DIM=128`. The standard is C++17 unless one sets it.
    pub fn flag(&mut self, flag: impl Into<OsString>) -> &mut Self {
        self.flags.push(flag.into());
        self
    }

    /// Compiles, or ends the build script with the error's message.
    pub fn compile(&self) {
        if let Err(error) = self.try_compile() {
            eprintln!("error: {error}");
            std::process::exit(1);
        }
    }

    /// Compiles the files in parallel, skipping those whose inputs have not changed.
    ///
    /// # Errors
    /// If there is no nvcc, a file does not compile, or a parameter has no Rust form.
    pub fn try_compile(&self) -> Result<(), KernelError> {
        for variable in NVCC_VARIABLES
            .iter()
            .chain(&[ARCHITECTURES_VARIABLE, "DOCS_RS"])
        {
            println!("cargo::rerun-if-env-changed={variable}");
        }
        let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(KernelError::NotABuildScript)?);
        let out = out.join("cuda_replay");
        fs::create_dir_all(&out).map_err(KernelError::io(&out))?;
        let sources = self.sources()?;
        let nvcc = match env::var_os("DOCS_RS") {
            Some(_) => None,
            None => Some(self.nvcc(env::var(ARCHITECTURES_VARIABLE).ok().as_deref())?),
        };

        let jobs = env::var("NUM_JOBS")
            .ok()
            .and_then(|jobs| jobs.parse().ok())
            .unwrap_or(1);
        let waiting = Mutex::new(sources.iter());
        let next = || {
            waiting
                .lock()
                .expect("no worker panics with the lock")
                .next()
        };
        let work = || {
            std::iter::from_fn(next).try_for_each(|(stem, source)| {
                let built = self.build(nvcc.as_ref(), source, stem, &out)?;
                built
                    .directives
                    .iter()
                    .for_each(|directive| println!("cargo::{directive}"));
                write(&out.join(format!("{stem}.rs")), &built.launchers)
            })
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..sources.len().min(jobs))
                .map(|_| scope.spawn(work))
                .collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().expect("a worker panicked"))
        })
    }

    /// The sources by stem.
    fn sources(&self) -> Result<BTreeMap<String, PathBuf>, KernelError> {
        let mut files = self.files.clone();
        for folder in &self.folders {
            println!("cargo::rerun-if-changed={}", folder.display());
            for entry in fs::read_dir(folder).map_err(KernelError::io(folder))? {
                let entry = entry.map_err(KernelError::io(folder))?;
                let hidden = entry.file_name().to_string_lossy().starts_with('.');
                if !hidden
                    && entry
                        .path()
                        .extension()
                        .is_some_and(|extension| extension == "cu")
                {
                    files.push(entry.path());
                }
            }
        }
        let mut sources = BTreeMap::new();
        for file in files {
            let stem = file
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned();
            if let Some(other) = sources
                .insert(stem, file.clone())
                .filter(|other| *other != file)
            {
                let problem = format!("its launchers would replace those of {}", other.display());
                return Err(KernelError::Launcher { file, problem });
            }
        }
        Ok(sources)
    }

    fn nvcc(&self, architectures: Option<&str>) -> Result<Nvcc, KernelError> {
        let program = Toolkit::find()?.nvcc()?.to_owned();
        let supported = run(Command::new(&program).arg("--list-gpu-code"))?.stdout;
        let architectures = architectures.filter(|list| !list.trim().is_empty());
        let mut flags = self.flags.clone();
        if !flags.iter().any(|flag| {
            flag.to_string_lossy()
                .trim_start_matches('-')
                .starts_with("std")
        }) {
            flags.push("-std=c++17".into());
        }
        flags.extend(
            self.includes
                .iter()
                .flat_map(|folder| ["-I".into(), folder.into()]),
        );
        Ok(Nvcc {
            architectures: Architectures::choose(architectures, &supported)?,
            program,
            flags,
        })
    }

    fn build(
        &self,
        nvcc: Option<&Nvcc>,
        source: &Path,
        stem: &str,
        out: &Path,
    ) -> Result<Built, KernelError> {
        let refuse = |problem| KernelError::Launcher {
            file: source.into(),
            problem,
        };
        let Some(nvcc) = nvcc else {
            let text = without_toolkit::preprocess(
                source,
                &self.includes,
                &out.join(format!("{stem}.ii")),
            )?;
            let launchers =
                launchers::generate(&Interface::read(&text, &[]).map_err(refuse)?, None);
            return Ok(Built {
                launchers,
                directives: Vec::new(),
            });
        };
        let compiled = nvcc.compile(source, stem, &out.join(stem))?;
        let stripped: Vec<_> = compiled
            .ptx
            .iter()
            .map(|(text, pdl)| (ptx::strip(text), *pdl))
            .collect();
        let passes: Vec<_> = (stripped.iter())
            .map(|(text, has_pdl)| Pass {
                ptx: Ptx::parse(text),
                has_pdl: *has_pdl,
            })
            .collect();
        let interface = Interface::read(&compiled.preprocessed.text, &passes).map_err(refuse)?;

        let inputs = compiled
            .preprocessed
            .own_files
            .iter()
            .filter(|file| file.is_file());
        let mut directives: Vec<_> = inputs
            .map(|file| format!("rerun-if-changed={}", file.display()))
            .collect();
        let diagnostics = compiled
            .diagnostics
            .lines()
            .filter(|line| !line.trim().is_empty());
        directives.extend(diagnostics.map(|line| format!("warning={line}")));
        for kernel in &interface.kernels {
            if let Waiting::Unsoundly(reason) = &kernel.waiting {
                let (file, name) = (source.display(), &kernel.name);
                directives.push(format!(
                    "warning={file}: `{name}` gets no programmatic edges: {reason}"
                ));
            }
        }
        Ok(Built {
            launchers: launchers::generate(&interface, Some(&compiled.fatbin)),
            directives,
        })
    }
}

struct Built {
    launchers: String,
    /// Lines for cargo.
    directives: Vec<String>,
}

struct Output {
    stdout: String,
    stderr: String,
}

fn run(command: &mut Command) -> Result<Output, KernelError> {
    let output = command
        .output()
        .map_err(KernelError::io(Path::new(command.get_program())))?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if !output.status.success() {
        return Err(KernelError::Compiler {
            command: format!("{command:?}"),
            diagnostics: stdout + &stderr,
        });
    }
    Ok(Output { stdout, stderr })
}

fn read(path: &Path) -> Result<String, KernelError> {
    Ok(String::from_utf8_lossy(&fs::read(path).map_err(KernelError::io(path))?).into_owned())
}

fn write(path: &Path, text: &str) -> Result<(), KernelError> {
    fs::write(path, text).map_err(KernelError::io(path))
}
