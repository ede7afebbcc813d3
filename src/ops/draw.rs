//! What the sampler writes.

use bytemuck::{Pod, Zeroable};

use super::kernels::sample;
use crate::Error;

/// A token, or the reason for none. To a kernel it is an `int`: the token, or negative.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Draw(i32);

impl Draw {
    /// -1: see [`DrawError::NoCandidate`].
    pub const NO_CANDIDATE: Self = Self(sample::NO_CANDIDATE);
    /// -2: see [`DrawError::BadSlot`].
    pub const BAD_SLOT: Self = Self(sample::BAD_SLOT);

    /// The token.
    ///
    /// # Errors
    /// If the row had none. Its slot then did not advance.
    pub fn token(self) -> Result<u32, DrawError> {
        u32::try_from(self.0).map_err(|_| match self {
            Self::BAD_SLOT => DrawError::BadSlot,
            _ => DrawError::NoCandidate,
        })
    }
}

/// Why a row has no token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DrawError {
    /// Every logit was masked, NaN or minus infinity.
    #[error("no token can be drawn: every logit is masked, NaN or minus infinity")]
    NoCandidate,
    /// The row named a slot that the sampler lacks, or that an earlier row named.
    #[error("the row names a slot that the sampler lacks, or that an earlier row names")]
    BadSlot,
}

impl From<DrawError> for Error {
    fn from(error: DrawError) -> Self {
        Self::other(error)
    }
}

/// A token's log-probability under the raw logits: before any mask, penalty or temperature.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Logprob {
    /// The token. There is none past the end of a small vocabulary, or where the draw has none.
    pub draw: Draw,
    /// A natural logarithm, which is minus infinity where there is no token.
    pub logprob: f32,
}
