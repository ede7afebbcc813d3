//! What a Replayer keeps of foreign work.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hasher};
use std::mem;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::capture::Replayable;
use super::snapshot::little_endian;

/// The most nodes in all captures together. An entry with no capture counts as one.
const MAX_NODES: usize = 1 << 17;
/// Captures may hold one part in this many of the device's memory.
const MEMORY_SHARE: usize = 8;

/// All that was hashed into it, so that two are equal only if their contents are.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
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
    Captured(Replayable),
    /// It cannot be captured, for this reason.
    Eager(Cow<'static, str>),
}

#[derive(Default)]
pub struct Cache {
    /// In the order of their first use, which is mostly the order of every step.
    slots: Vec<Slot>,
    places: FxHashMap<Identity, usize>,
    /// The place after the one used last. Trying it first spares a lookup, and its cache misses.
    next: usize,
    time: u64,
    nodes: usize,
    bytes: usize,
}

struct Slot {
    identity: Identity,
    entry: Entry,
    last_used: u64,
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
        let place = match self.slots.get(self.next) {
            Some(slot) if slot.identity == *identity => self.next,
            _ => *self.places.get(identity)?,
        };
        Some(self.touch(place))
    }

    #[inline]
    fn touch(&mut self, place: usize) -> &mut Entry {
        (self.next, self.time) = (place + 1, self.time + 1);
        let slot = &mut self.slots[place];
        slot.last_used = self.time;
        &mut slot.entry
    }

    pub(super) fn insert(&mut self, identity: &Identity, entry: Entry, device_memory: usize) {
        let place = *self.places.entry(identity.clone()).or_insert_with(|| {
            self.slots.push(Slot {
                identity: identity.clone(),
                entry: Entry::Seen,
                last_used: 0,
            });
            self.nodes += 1;
            self.slots.len() - 1
        });
        let (nodes, bytes) = entry.weight();
        let (old_nodes, old_bytes) = mem::replace(self.touch(place), entry).weight();
        (self.nodes, self.bytes) = (
            self.nodes + nodes - old_nodes,
            self.bytes + bytes - old_bytes,
        );
        while (self.nodes > MAX_NODES || self.bytes > device_memory / MEMORY_SHARE)
            && self.slots.len() > 1
        {
            self.evict_older_half();
        }
    }

    fn evict_older_half(&mut self) {
        let mut times: Vec<u64> = self.slots.iter().map(|slot| slot.last_used).collect();
        let middle = times.len() / 2;
        let oldest_kept = *times.select_nth_unstable(middle).1;
        for slot in self
            .slots
            .extract_if(.., |slot| slot.last_used < oldest_kept)
        {
            let (nodes, bytes) = slot.entry.weight();
            (self.nodes, self.bytes) = (self.nodes - nodes, self.bytes - bytes);
        }
        let identities = self.slots.iter().map(|slot| slot.identity.clone());
        self.places = identities.zip(0..).collect();
        tracing::debug!(entries = middle, "evicted foreign work");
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
    fn a_key_finds_its_own_entry_in_any_order() {
        let mut cache = Cache::default();
        for key in [0, 1, 2, 3, 1] {
            cache.insert(&identity(key), Entry::Eager(key.to_string().into()), 0);
        }
        for key in [0, 1, 2, 3, 3, 1, 0, 2] {
            let found = cache.get(&identity(key));
            assert!(matches!(found, Some(Entry::Eager(name)) if *name == key.to_string()));
        }
        assert!(cache.get(&identity(4)).is_none());
        assert_eq!(cache.nodes, 4);
    }

    #[test]
    fn keys_that_never_repeat_are_bounded_and_spare_one_that_does() {
        let mut cache = Cache::default();
        cache.insert(&identity("hot"), Entry::Seen, 0);
        for position in 0..3 * MAX_NODES {
            cache.insert(&identity(position), Entry::Seen, 0);
            assert!(cache.get(&identity("hot")).is_some());
            assert!(cache.slots.len() <= MAX_NODES);
        }
        assert_eq!(cache.nodes, cache.slots.len());
        assert!(cache.get(&identity(0usize)).is_none());
    }
}
