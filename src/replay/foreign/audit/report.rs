//! What an audit found.

use std::fmt;

/// A kind of fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A node points into memory that has been freed.
    FreedMemory,
    /// A node points into memory that was freed and now belongs to another allocation.
    ReallocatedMemory,
    /// A copy keeps the address of ordinary host memory, and uses it again at every launch.
    PageableCopy,
    /// The body of a WHILE, IF or SWITCH node may not hold this node.
    ForbiddenInLoop,
    /// Two nodes share a buffer, and no path of edges orders them.
    Unordered,
    /// A number differs between two captures, so replaying either one repeats its own.
    BakedScalar,
    /// A pointer lies at another place in the same allocation in the second capture.
    BakedOffset,
    /// A pointer lies in another allocation in the second capture.
    BakedPointer,
    /// Two captures hold different nodes or edges.
    DifferentWork,
}

/// One fault, or one suspicion.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What is wrong.
    pub kind: Kind,
    /// False if it rests on a guess, such as that eight bytes of a struct are a pointer.
    pub certain: bool,
    /// Names the node, by its place in the graph and its kernel, and the operand.
    pub message: String,
}

/// The findings of an audit. It displays as a line for each, then what an audit cannot see.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Grouped by kind of check, then in the graph's order.
    pub findings: Vec<Finding>,
}

impl Report {
    /// What no audit can see, so that an empty report is not taken for a proof.
    pub const BLIND_SPOTS: &[&str] = &[
        "pointers that a kernel loads from memory",
        "whether a kernel reads or writes through a pointer, and how far",
        "reuse inside a caching allocator's block, cuda-replay's own included",
        "memory that was reallocated before the audit began",
        "the bodies of conditional nodes",
        "work that went to another stream during the capture",
    ];

    /// The findings of one kind.
    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(move |found| found.kind == kind)
    }

    pub(super) fn add(&mut self, kind: Kind, certain: bool, message: String) {
        self.findings.push(Finding {
            kind,
            certain,
            message,
        });
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let certainty = if self.certain { "certain" } else { "possible" };
        write!(f, "{certainty}: {}", self.message)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.findings.is_empty() {
            writeln!(f, "no findings")?;
        }
        for finding in &self.findings {
            writeln!(f, "{finding}")?;
        }
        write!(f, "not visible: {}", Self::BLIND_SPOTS.join("; "))
    }
}
