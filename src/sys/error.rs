//! What can go wrong in opening the driver and in calling it.

use std::fmt;

use super::CUresult;

/// A CUDA version number, which displays as its release: 12080 as `12.8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32);

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

/// A driver call that did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The driver is older than the function.
    #[error("the NVIDIA driver has no {symbol}: update it to one for CUDA {} or later", Release(*since))]
    Missing {
        /// The symbol that the driver lacks.
        symbol: &'static str,
        /// The CUDA version that introduced it, such as 12080.
        since: u32,
    },
    /// The driver returned an error.
    #[error("{symbol} failed with {code}")]
    Failed {
        /// The function that was called.
        symbol: &'static str,
        /// What it returned.
        code: CUresult,
    },
}

/// The driver's library could not be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot open the NVIDIA driver, so there is no GPU to use: {cause}")]
#[non_exhaustive]
pub struct LoadError {
    /// The name or path that was tried.
    pub library: String,
    /// What the system's loader said.
    pub cause: String,
}

impl fmt::Display for CUresult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ({})",
            self.name().unwrap_or("an unknown error"),
            self.0
        )
    }
}
