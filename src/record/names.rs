//! The names of the buffers that a recording uses.

use std::sync::Arc;

use crate::driver::Allocation;

#[derive(Clone, Default)]
pub(crate) struct Names(Vec<Entry>);

#[derive(Clone)]
struct Entry {
    /// The first operation that it holds for. Temporaries reuse addresses.
    since: usize,
    address: u64,
    bytes: usize,
    name: Option<Arc<str>>,
}

impl Names {
    /// No name marks a temporary.
    #[inline]
    pub(super) fn note(&mut self, since: usize, allocation: &Allocation, name: Option<&Arc<str>>) {
        self.0.push(Entry {
            since,
            address: allocation.address,
            bytes: allocation.bytes,
            name: name.cloned(),
        });
    }

    /// The operations from `len` on are gone, but their buffers will not be announced again.
    pub(super) fn rewind(&mut self, len: usize) {
        let later = self
            .0
            .iter_mut()
            .rev()
            .take_while(|entry| entry.since > len);
        later.for_each(|entry| entry.since = len);
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// What to call the memory at `address`, as of an operation.
    pub(super) fn describe(&self, operation: usize, address: u64) -> String {
        let known = &self.0[..self.0.partition_point(|entry| entry.since <= operation)];
        let holds = |entry: &&Entry| address.wrapping_sub(entry.address) < entry.bytes as u64;
        match known.iter().rfind(holds).map(|entry| &entry.name) {
            Some(Some(name)) => format!("`{name}`"),
            Some(None) => format!("a temporary at {address:#x}"),
            None => format!("memory at {address:#x}"),
        }
    }
}
