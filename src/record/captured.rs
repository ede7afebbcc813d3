//! Other code's work, as one operation.

use std::any::Any;
use std::sync::Mutex;

use crate::driver::{RawExec, RawGraph};

/// A captured graph, which becomes a child node.
pub(crate) struct Captured {
    pub(crate) name: String,
    pub(crate) graph: RawGraph,
    /// Made the first time that it runs outside a larger graph.
    pub(crate) alone: Mutex<Option<RawExec>>,
    owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Captured {
    /// `owner` keeps what the graph uses. It is dropped after the last launch has finished.
    pub(crate) fn new(name: &str, graph: RawGraph, owner: Box<dyn Any + Send + Sync>) -> Self {
        Self {
            name: name.into(),
            graph,
            alone: Mutex::default(),
            owner: Some(owner).filter(|owner| size_of_val(&**owner) > 0),
        }
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            self.graph.device().retire_when_idle(move |_| {
                drop(owner);
                Ok(())
            });
        }
    }
}
