//! The crate's error type.

use crate::sys::{CUresult, CallError, LoadError, Release};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong. Each message names the cause and, where there is one, the cure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its fields")]
pub enum Error {
    /// The driver's library could not be opened.
    #[error(transparent)]
    NoDriver(#[from] LoadError),
    /// A driver call failed.
    #[error("{call} failed with {code}{}", advice(*code))]
    Driver { call: &'static str, code: CUresult },
    /// The driver lacks a function or a feature.
    #[error("{feature} needs an NVIDIA driver for CUDA {needs} or later")]
    DriverTooOld {
        feature: &'static str,
        needs: Release,
    },
    /// An argument or a setting was refused.
    #[error("invalid {what}: {problem}")]
    Invalid { what: &'static str, problem: String },
    /// A launch does not fit its kernel.
    #[error("cannot launch {kernel}: {problem}")]
    Arguments { kernel: String, problem: String },
    /// A step on another stream has recorded a use of this buffer, and not submitted it yet.
    #[error("{buffer} is in use by a step that another stream is recording; let that step return")]
    Pending { buffer: String },
    /// A frozen graph no longer describes the program's memory.
    #[error("the frozen graph is stale: {buffer} {problem}; freeze it again")]
    Stale {
        buffer: String,
        problem: &'static str,
    },
    /// A frozen graph or a device body cannot hold this work.
    #[error("a frozen graph or a device body cannot hold this: {reason}")]
    NotRecordable { reason: String },
    /// A loop or a branch is malformed.
    #[error("invalid control flow: {problem}")]
    ControlFlow { problem: String },
    /// Checking mode found an operation that a graph would change.
    #[error("operation {operation} ({name}) {detail}")]
    Mismatch {
        operation: usize,
        name: String,
        detail: String,
    },
    /// An error of the caller's own, on its way out of a closure.
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(what: &'static str, problem: impl Into<String>) -> Self {
        let problem = problem.into();
        Self::Invalid { what, problem }
    }

    /// Wraps any other error, so that a step can return it.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    /// The driver's result code, if a driver call failed.
    pub fn code(&self) -> Option<CUresult> {
        match self {
            Self::Driver { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// Whether the driver ran out of memory.
    pub fn is_out_of_memory(&self) -> bool {
        self.code() == Some(CUresult::CUDA_ERROR_OUT_OF_MEMORY)
    }
}

impl From<CallError> for Error {
    #[cold]
    fn from(error: CallError) -> Self {
        match error {
            CallError::Failed { symbol, code } => Self::Driver { call: symbol, code },
            CallError::Missing { symbol, since } => Self::DriverTooOld {
                feature: symbol,
                needs: Release(since),
            },
        }
    }
}

fn advice(code: CUresult) -> &'static str {
    match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ": free some device memory, or ask for less",
        CUresult::CUDA_ERROR_NO_DEVICE => {
            ": no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        }
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            ": the driver's library and kernel module differ; reboot or reinstall the driver"
        }
        CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU => {
            ": the module has no code for this GPU; add its architecture to CUDA_REPLAY_ARCHS"
        }
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
            ": the PTX is newer than the driver; update the driver, or build with an older toolkit"
        }
        CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES => ": use fewer threads in a block",
        CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE => {
            ": every block must be resident; see Kernel::blocks_per_multiprocessor"
        }
        CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
        | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
        | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUresult::CUDA_ERROR_ASSERT
        | CUresult::CUDA_ERROR_LAUNCH_FAILED => {
            ": an earlier kernel faulted, and the process must restart; compute-sanitizer finds it"
        }
        CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        | CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => {
            ": something synchronised, allocated or freed during a stream capture"
        }
        _ => "",
    }
}
