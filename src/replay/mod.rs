//! Plans on the device: the queue, the Replayer, frozen graphs and control flow.

mod cache;
mod carried;
mod check;
mod condition;
mod control;
mod decide;
mod eager;
mod explain;
pub(crate) mod foreign;
mod frozen;
mod instance;
mod memory;
mod overlap;
mod padding;
mod queue;
mod replayer;
mod slots;
mod stats;

pub use carried::{Carried, Visitor};
pub use condition::{Condition, Outcome};
pub use explain::{Edge, Explanation, Segment};
pub use foreign::{Foreign, audit};
pub use frozen::{Argument, Graph};
pub use queue::Queue;
pub use replayer::{Limits, Replayer};
pub use stats::{Fallbacks, Stats};
