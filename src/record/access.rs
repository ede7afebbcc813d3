//! What an operation does to a range of addresses.

use crate::driver::{Span, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) usage: Usage,
}

impl Access {
    /// Work that has not said what it touches.
    pub(crate) const BARRIER: Self = Self::write(0, u64::MAX);
    /// A byte that no buffer has. Foreign operations all write it, and so keep their order.
    pub(crate) const FOREIGN_ORDER: Self = Self::write(0, 1);
    /// Another such byte, for loops and branches. Driver 580 can hang on two that run side by side.
    pub(crate) const CONDITIONAL_ORDER: Self = Self::write(1, 2);

    const fn write(start: u64, end: u64) -> Self {
        let usage = Usage::Write;
        Self { start, end, usage }
    }

    #[inline]
    pub(crate) fn new(span: Span<'_>, usage: Usage) -> Self {
        let (start, end) = (span.address, span.end());
        Self { start, end, usage }
    }

    pub(crate) fn writes(&self) -> bool {
        self.usage == Usage::Write
    }

    pub(crate) fn is_barrier(&self) -> bool {
        self.end == u64::MAX
    }

    /// Whether it names real memory.
    pub(crate) fn is_memory(&self) -> bool {
        self.start >= Self::CONDITIONAL_ORDER.end
    }

    /// Whether the two must keep their order.
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        self.start < other.end && other.start < self.end && (self.writes() || other.writes())
    }
}
