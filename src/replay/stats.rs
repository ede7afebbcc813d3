//! How a Replayer ran each segment.

use std::fmt;

/// A [`Replayer`](super::Replayer)'s counts. Each segment is one hit, patch, build or fallback.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Calls of `run` and `check`.
    pub steps: u64,
    /// Segments launched as they were built or last patched.
    pub hits: u64,
    /// Segments launched after some of their nodes were updated.
    pub patches: u64,
    /// Segments built into a new graph, and launched.
    pub builds: u64,
    /// Graphs dropped to stay within the [`Limits`](super::Limits).
    pub evictions: u64,
    /// Graphs held now.
    pub graphs: u64,
    /// Work that ran eagerly.
    pub fallbacks: Fallbacks,
}

/// Why work ran eagerly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fallbacks {
    /// The segment had not repeated yet, or not since it was evicted.
    pub new: u64,
    /// Free device memory was under the floor.
    pub low_memory: u64,
    /// The driver could not build the graph or patch it, now or recently.
    pub build_failed: u64,
    /// The driver could not launch the graph.
    pub launch_failed: u64,
    /// The segment alone is over the limits.
    pub too_large: u64,
    /// The host drove a loop or a branch, whose body no graph can hold.
    pub host_loop: u64,
}

/// How a segment ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ran {
    Hit,
    Patched(usize),
    Built,
    Eagerly(Fallback),
    Frozen,
    Empty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fallback {
    New,
    LowMemory,
    BuildFailed,
    LaunchFailed,
    TooLarge,
}

impl Stats {
    /// Returns how often that has now happened.
    pub(super) fn count(&mut self, ran: Ran) -> u64 {
        let counter = match ran {
            Ran::Frozen | Ran::Empty => return 0,
            Ran::Hit => &mut self.hits,
            Ran::Patched(_) => &mut self.patches,
            Ran::Built => &mut self.builds,
            Ran::Eagerly(Fallback::New) => &mut self.fallbacks.new,
            Ran::Eagerly(Fallback::LowMemory) => &mut self.fallbacks.low_memory,
            Ran::Eagerly(Fallback::BuildFailed) => &mut self.fallbacks.build_failed,
            Ran::Eagerly(Fallback::LaunchFailed) => &mut self.fallbacks.launch_failed,
            Ran::Eagerly(Fallback::TooLarge) => &mut self.fallbacks.too_large,
        };
        *counter += 1;
        *counter
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hit => "replayed",
            Self::Patched(nodes) => return write!(f, "replayed with {nodes} patched"),
            Self::Built => "built and launched",
            Self::Frozen => "frozen",
            Self::Empty => "empty",
            Self::Eagerly(Fallback::New) => "ran eagerly, since it has not repeated yet",
            Self::Eagerly(Fallback::LowMemory) => "ran eagerly, since device memory is low",
            Self::Eagerly(Fallback::BuildFailed) => "ran eagerly, since its graph did not build",
            Self::Eagerly(Fallback::LaunchFailed) => "ran eagerly, since its graph did not launch",
            Self::Eagerly(Fallback::TooLarge) => "ran eagerly, since it is over the limits",
        })
    }
}
