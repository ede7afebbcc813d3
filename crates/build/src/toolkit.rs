//! Finds an installed CUDA toolkit. Nothing here downloads.

use std::env::{self, consts};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, fs};

/// The variables that name a toolkit outright, in order of precedence.
const OVERRIDES: [&str; 2] = ["CUDA_HOME", "CUDA_PATH"];

/// A CUDA release as `CUDA_VERSION` writes it: 12080 is 12.8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(pub u32);

impl Version {
    /// The first release with conditional nodes and `cuFuncGetParamInfo`.
    pub const OLDEST_SUPPORTED: Self = Self::new(12, 4);

    /// The release `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self(major * 1000 + minor * 10)
    }

    /// The 12 of 12.8.
    pub const fn major(self) -> u32 {
        self.0 / 1000
    }

    /// The 8 of 12.8.
    pub const fn minor(self) -> u32 {
        self.0 % 1000 / 10
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}.{}", self.major(), self.minor()))
    }
}

/// Why there is no toolkit to build with.
#[derive(Debug)]
#[non_exhaustive]
pub enum ToolkitError {
    /// None of these places holds a `cuda.h`.
    NotFound(Vec<String>),
    /// This `cuda.h` cannot be read, or defines no `CUDA_VERSION`.
    Unreadable(PathBuf),
    /// This `cuda.h` predates [`Version::OLDEST_SUPPORTED`].
    TooOld(PathBuf, Version),
    /// The toolkit in this folder has headers alone.
    NoNvcc(PathBuf),
}

impl fmt::Display for ToolkitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotFound(places) => write!(f, "found no cuda.h in {}", places.join(", ")),
            Self::Unreadable(header) => {
                write!(f, "cannot read CUDA_VERSION from {}", header.display())
            }
            Self::TooOld(header, version) => write!(
                f,
                "{} is CUDA {version}, and cuda-replay needs {} or later",
                header.display(),
                Version::OLDEST_SUPPORTED
            ),
            Self::NoNvcc(root) => write!(
                f,
                "the toolkit in {} has no nvcc, which compiling kernels needs",
                root.display()
            ),
        }?;
        f.write_str(
            "\nSet CUDA_HOME to a CUDA toolkit, or fetch one: in cuda-replay's repository, \
             run `scripts/with-cuda cargo build`.",
        )
    }
}

impl std::error::Error for ToolkitError {}

/// CUDA's headers, and its compiler where that is installed.
#[derive(Clone, Debug)]
pub struct Toolkit {
    root: PathBuf,
    include_dirs: Vec<PathBuf>,
    nvcc: Option<PathBuf>,
    version: Version,
}

impl Toolkit {
    /// Takes the toolkit that `CUDA_HOME` or `CUDA_PATH` names. With neither set, looks at `nvcc`
    /// on `PATH`, the usual install folders, conda, the cache of `scripts/with-cuda` and pip, and
    /// prefers a toolkit with a compiler to one without.
    ///
    /// In a build script, it also tells cargo what the choice depends on.
    pub fn find() -> Result<Self, ToolkitError> {
        let toolkit = Self::search()?;
        if env::var_os("OUT_DIR").is_some() && env::var_os("NUM_JOBS").is_some() {
            for name in OVERRIDES.iter().chain(&["CONDA_PREFIX", "VIRTUAL_ENV"]) {
                println!("cargo::rerun-if-env-changed={name}");
            }
            println!("cargo::rerun-if-changed={}", toolkit.cuda_h().display());
        }
        Ok(toolkit)
    }

    /// The toolkit in `folder`, which is its root or its include folder.
    pub fn at(folder: impl AsRef<Path>) -> Result<Self, ToolkitError> {
        let root = folder.as_ref();
        let arch = env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_else(|_| consts::ARCH.into());
        let include = [
            &format!("targets/{arch}-linux/include"),
            &format!("targets/{}-linux/include", arch.replace("aarch64", "sbsa")),
            "include",
            "Library/include",
            "",
        ]
        .map(|relative| root.join(relative))
        .into_iter()
        .find(|include| include.join("cuda.h").is_file())
        .ok_or_else(|| ToolkitError::NotFound(vec![root.display().to_string()]))?;

        let header = include.join("cuda.h");
        let version = read_version(&header).ok_or(ToolkitError::Unreadable(header.clone()))?;
        if version < Version::OLDEST_SUPPORTED {
            return Err(ToolkitError::TooOld(header, version));
        }
        // CUDA 13 moved CCCL to a folder of its own, and CUDA 12's wheels keep `crt/` apart.
        let extras = [include.join("cccl"), root.join("../cuda_nvcc/include")];
        let mut include_dirs = vec![include];
        include_dirs.extend(extras.into_iter().filter(|folder| folder.is_dir()));
        Ok(Self {
            root: root.to_owned(),
            include_dirs,
            nvcc: nvcc_among(["bin", "Library/bin"].map(|bin| root.join(bin))),
            version,
        })
    }

    /// The folder that the toolkit was found in.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The folders to search for headers. The first holds `cuda.h`.
    pub fn include_dirs(&self) -> &[PathBuf] {
        &self.include_dirs
    }

    /// Also searches `folder` for headers, after the toolkit's own.
    pub fn with_include_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.include_dirs.push(folder.into());
        self
    }

    /// The path of `cuda.h`.
    pub fn cuda_h(&self) -> PathBuf {
        self.include_dirs[0].join("cuda.h")
    }

    /// The path of the compiler.
    pub fn nvcc(&self) -> Result<&Path, ToolkitError> {
        let missing = || ToolkitError::NoNvcc(self.root.clone());
        self.nvcc.as_deref().ok_or_else(missing)
    }

    /// The release that `cuda.h` belongs to.
    pub fn version(&self) -> Version {
        self.version
    }

    fn search() -> Result<Self, ToolkitError> {
        for name in OVERRIDES {
            if let Some(root) = path_in(name) {
                return Self::at(&root).map_err(|error| match error {
                    ToolkitError::NotFound(_) => {
                        ToolkitError::NotFound(vec![format!("{} ({name})", root.display())])
                    }
                    other => other,
                });
            }
        }
        let mut places = vec!["$CUDA_HOME, $CUDA_PATH, nvcc on $PATH, conda, pip".to_owned()];
        let (mut headers_alone, mut refused) = (None, None);
        // Python starts only when nothing before it will do.
        let wheels = std::iter::once_with(wheel_roots).flatten();
        for root in installed_roots().into_iter().chain(wheels) {
            match Self::at(&root) {
                Ok(toolkit) if toolkit.nvcc.is_some() => return Ok(toolkit),
                Ok(toolkit) => headers_alone = headers_alone.or(Some(toolkit)),
                Err(ToolkitError::NotFound(place)) => places.extend(place),
                Err(error) => refused = refused.or(Some(error)),
            }
        }
        headers_alone.ok_or(refused.unwrap_or(ToolkitError::NotFound(places)))
    }
}

fn path_in(variable: &str) -> Option<PathBuf> {
    let value = env::var_os(variable).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}

fn read_version(header: &Path) -> Option<Version> {
    let bytes = fs::read(header).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let (_, rest) = text.split_once("#define CUDA_VERSION")?;
    rest.split_whitespace().next()?.parse().ok().map(Version)
}

fn nvcc_among(folders: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    let name = format!("nvcc{}", consts::EXE_SUFFIX);
    let mut paths = folders.into_iter().map(|folder| folder.join(&name));
    paths.find(|path| path.is_file())
}

fn installed_roots() -> Vec<PathBuf> {
    let on_path = nvcc_among(env::split_paths(&env::var_os("PATH").unwrap_or_default()))
        .map(|nvcc| match cfg!(unix) {
            true => nvcc.canonicalize().unwrap_or(nvcc),
            false => nvcc,
        })
        .and_then(|nvcc| Some(nvcc.parent()?.parent()?.to_owned()));
    let mut roots = Vec::from_iter(on_path);
    roots.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    roots.extend(newest_first("/usr/local".into(), "cuda-"));
    if let Some(programs) = path_in("ProgramFiles") {
        let releases = programs.join("NVIDIA GPU Computing Toolkit/CUDA");
        roots.extend(newest_first(releases, "v"));
    }
    roots.extend(path_in("CONDA_PREFIX"));
    let cache = path_in("XDG_CACHE_HOME").or_else(|| Some(path_in("HOME")?.join(".cache")));
    roots.extend(cache.map(|cache| cache.join("cuda-replay/default")));
    roots
}

/// The folders in `parent` that are named `prefix` and then a version.
fn newest_first(parent: PathBuf, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let mut releases: Vec<_> = entries
        .filter_map(|entry| {
            let name = entry.file_name();
            let (major, minor) = name.to_str()?.strip_prefix(prefix)?.split_once('.')?;
            let release: (u32, u32) = (major.parse().ok()?, minor.parse().ok()?);
            Some((release, entry.path()))
        })
        .collect();
    releases.sort();
    releases.into_iter().rev().map(|(_, path)| path).collect()
}

/// The packages under Python's `nvidia` namespace that hold a `cuda.h`.
fn wheel_roots() -> Vec<PathBuf> {
    let python = if cfg!(windows) { "python" } else { "python3" };
    let script = "import nvidia; print(*nvidia.__path__, sep='\\n')";
    let output = Command::new(python).args(["-c", script]).output();
    let folders = output.map(|output| output.stdout).unwrap_or_default();
    let mut roots: Vec<_> = String::from_utf8_lossy(&folders)
        .lines()
        .flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten())
        .map(|entry| entry.path())
        .filter(|root| root.join("include/cuda.h").is_file())
        .collect();
    roots.sort_by_cached_key(|root| std::cmp::Reverse(read_version(&root.join("include/cuda.h"))));
    roots
}
