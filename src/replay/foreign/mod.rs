//! Other libraries' work in a queue.

/// What a Replayer keeps of keyed foreign work.
#[derive(Default)]
pub(crate) struct Cache {}

pub(crate) mod nvtx {
    pub(crate) struct Range;

    pub(crate) fn range(_name: &std::ffi::CStr) -> Range {
        Range
    }
}
