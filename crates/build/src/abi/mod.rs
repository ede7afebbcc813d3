//! The ABI of CUDA's headers as data, and the bindings and asserts that are generated from it.
//!
//! This serves cuda-replay's own build script and the `cuda-abi` command.

mod c_asserts;
mod model;
mod read;
mod rust;
mod symbols;

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use crate::Toolkit;
pub use model::{
    Abi, Class, Field, Function, Layout, Parameter, Record, Scalar, Shape, Signature, Type,
    is_unnamed,
};
pub use symbols::split_version;

/// Why headers could not be read or checked.
#[derive(Debug)]
#[non_exhaustive]
pub enum AbiError {
    /// libclang is missing.
    NoLibclang(String),
    /// libclang refused the headers.
    Parse(String),
    /// The headers hold a construct that the model has no form for.
    Unsupported(String),
    /// The C compiler disagrees with the bindings, or did not run.
    Asserts(String),
    /// This file could not be read or written.
    Io(PathBuf, io::Error),
}

impl fmt::Display for AbiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoLibclang(cause) => write!(
                f,
                "reading CUDA's headers needs libclang: {cause}\nInstall it (libclang-dev on \
                 Debian and Ubuntu, clang-devel on Fedora, LLVM on Windows), or set LIBCLANG_PATH."
            ),
            Self::Parse(cause) => write!(f, "cannot parse CUDA's headers: {cause}"),
            Self::Unsupported(item) => write!(f, "cannot describe `{item}` of CUDA's headers"),
            Self::Asserts(cause) => write!(f, "the C compiler did not confirm the ABI: {cause}"),
            Self::Io(path, cause) => write!(f, "{}: {cause}", path.display()),
        }
    }
}

impl std::error::Error for AbiError {}

/// Headers as bindgen reads them.
pub struct Bindings {
    /// Everything that they declare.
    pub abi: Abi,
    /// Their types and constants in Rust, an item to a line.
    pub types: String,
    wrapper: String,
    include_dirs: Vec<PathBuf>,
}

impl Bindings {
    /// Runs bindgen on `wrapper`, C source that includes some of the toolkit's headers.
    pub fn generate(toolkit: &Toolkit, wrapper: &str) -> Result<Self, AbiError> {
        Self::from_rust(toolkit, wrapper, &run_bindgen(toolkit, wrapper)?)
    }

    /// Reads `source` as bindgen's output for `wrapper`.
    pub fn from_rust(toolkit: &Toolkit, wrapper: &str, source: &str) -> Result<Self, AbiError> {
        let include_dirs = toolkit.include_dirs().to_vec();
        let (mut abi, types) = read::read(source, toolkit.version())?;
        symbols::annotate(&mut abi, &include_dirs[0])?;
        Ok(Self {
            abi,
            types,
            wrapper: wrapper.to_owned(),
            include_dirs,
        })
    }

    /// Rust source that asserts every layout and signature at compile time.
    pub fn rust_asserts(&self) -> String {
        rust::asserts(&self.abi)
    }

    /// Rust source for the list of functions, and a method of `Driver` for each.
    pub fn rust_functions(&self) -> String {
        rust::functions(&self.abi)
    }

    /// Has `compiler` assert every layout, enum value and signature against the headers
    /// themselves. Nothing is run, so it works for any target.
    pub fn assert_in_c(&self, compiler: &mut cc::Build, scratch: &Path) -> Result<(), AbiError> {
        let header = read_header(&self.include_dirs[0].join("cuda.h"))?;
        let file = scratch.join("abi_asserts.c");
        let source = format!(
            "{}\n{}",
            self.wrapper,
            c_asserts::asserts(&self.abi, &header)
        );
        fs::write(&file, source).map_err(|cause| AbiError::Io(file.clone(), cause))?;
        let tool = compiler
            .includes(&self.include_dirs)
            .std("c11")
            .warnings(false)
            .try_get_compiler()
            .map_err(|error| AbiError::Asserts(error.to_string()))?;
        let syntax_only = if tool.is_like_msvc() {
            "/Zs"
        } else {
            "-fsyntax-only"
        };
        let output = tool.to_command().arg(syntax_only).arg(file).output();
        let output = output.map_err(|cause| AbiError::Io(tool.path().to_owned(), cause))?;
        if output.status.success() {
            return Ok(());
        }
        let messages = [output.stdout, output.stderr].concat();
        Err(AbiError::Asserts(String::from_utf8_lossy(&messages).into()))
    }
}

/// The Rust that bindgen writes for `wrapper`, unformatted.
pub fn run_bindgen(toolkit: &Toolkit, wrapper: &str) -> Result<String, AbiError> {
    // bindgen would panic instead.
    if !clang_sys::is_loaded() {
        clang_sys::load().map_err(AbiError::NoLibclang)?;
    }
    let include_dirs = toolkit.include_dirs();
    let bindings = bindgen::builder()
        .header_contents("cuda_replay_wrapper.h", wrapper)
        .clang_args(include_dirs.iter().map(|d| format!("-I{}", d.display())))
        .allowlist_item("(PFN_|_*CU|cu).*")
        .default_enum_style(bindgen::EnumVariation::NewType {
            is_bitfield: false,
            is_global: false,
        })
        .derive_default(true)
        // NVIDIA's comments are not ours to publish.
        .generate_comments(false)
        .layout_tests(false)
        .formatter(bindgen::Formatter::None)
        .generate()
        .map_err(|error| AbiError::Parse(error.to_string()))?;
    Ok(bindings.to_string())
}

/// The text of a header, whatever its comments are encoded in.
pub fn read_header(path: &Path) -> Result<String, AbiError> {
    let bytes = fs::read(path).map_err(|cause| AbiError::Io(path.to_owned(), cause))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
