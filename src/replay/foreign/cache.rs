//! What a Replayer keeps of foreign work.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::capture::Replayable;
use super::snapshot::little_endian;

/// The most nodes in all captures together. An entry with no capture counts as one.
const MAX_NODES: usize = 1 << 17;
/// Captures may hold one part in this many of the device's memory.
const MEMORY_SHARE: usize = 8;

/// All that was hashed into it, so that two are equal only if their contents are.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Identity(SmallVec<[u64; 12]>);

impl Hasher for Identity {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.push(bytes.len() as u64);
        for chunk in bytes.chunks(8) {
            self.0.push(little_endian(chunk));
        }
    }

    #[inline]
    fn write_u8(&mut self, word: u8) {
        self.0.push(word.into());
    }

    #[inline]
    fn write_u32(&mut self, word: u32) {
        self.0.push(word.into());
    }

    #[inline]
    fn write_u64(&mut self, word: u64) {
        self.0.push(word);
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        self.0.push(word as u64);
    }

    fn finish(&self) -> u64 {
        FxBuildHasher.hash_one(&self.0[..])
    }
}

pub enum Entry {
    /// It has run once, eagerly.
    Seen,
    Captured(Arc<Replayable>),
    /// It cannot be captured, for this reason.
    Eager(Cow<'static, str>),
}

#[derive(Default)]
pub struct Cache {
    /// Each entry, and the time of its last use.
    entries: FxHashMap<Box<[u64]>, (Entry, u64)>,
    time: u64,
    nodes: usize,
    bytes: usize,
}

impl Entry {
    /// Its nodes, and its bytes of device memory.
    fn weight(&self) -> (usize, usize) {
        match self {
            Self::Captured(replayable) => replayable.weight(),
            Self::Seen | Self::Eager(_) => (1, 0),
        }
    }
}

impl Cache {
    #[inline]
    pub(super) fn get(&mut self, identity: &Identity) -> Option<&Entry> {
        let (entry, used) = self.entries.get_mut(&identity.0[..])?;
        self.time += 1;
        *used = self.time;
        Some(entry)
    }

    pub(super) fn insert(&mut self, identity: &Identity, entry: Entry, device_memory: usize) {
        let (nodes, bytes) = entry.weight();
        (self.nodes, self.bytes) = (self.nodes + nodes, self.bytes + bytes);
        self.time += 1;
        if let Some((old, _)) = self
            .entries
            .insert(identity.0[..].into(), (entry, self.time))
        {
            self.forget(&old);
        }
        while (self.nodes > MAX_NODES || self.bytes > device_memory / MEMORY_SHARE)
            && self.entries.len() > 1
        {
            self.evict_older_half();
        }
    }

    fn evict_older_half(&mut self) {
        let mut times: Vec<u64> = self.entries.values().map(|(_, used)| *used).collect();
        let middle = times.len() / 2;
        let oldest_kept = *times.select_nth_unstable(middle).1;
        let evicted: Vec<_> = self
            .entries
            .extract_if(|_, (_, used)| *used < oldest_kept)
            .collect();
        tracing::debug!(entries = evicted.len(), "evicted foreign work");
        evicted
            .iter()
            .for_each(|(_, (entry, _))| self.forget(entry));
    }

    fn forget(&mut self, entry: &Entry) {
        let (nodes, bytes) = entry.weight();
        (self.nodes, self.bytes) = (self.nodes - nodes, self.bytes - bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::hash::Hash;

    use super::*;

    fn identity(key: impl Hash) -> Identity {
        let mut identity = Identity::default();
        key.hash(&mut identity);
        identity
    }

    #[test]
    fn keys_that_never_repeat_are_bounded_and_spare_one_that_does() {
        let mut cache = Cache::default();
        cache.insert(&identity("hot"), Entry::Seen, 0);
        for position in 0..3 * MAX_NODES {
            cache.insert(&identity(position), Entry::Seen, 0);
            assert!(cache.get(&identity("hot")).is_some());
            assert!(cache.entries.len() <= MAX_NODES);
        }
        assert_eq!(cache.nodes, cache.entries.len());
        assert!(cache.get(&identity(0usize)).is_none());
    }
}
