//! Which buffer is where in a carried value, and how a recording makes a host swap happen on the
//! device.

use std::sync::Arc;

use super::carried::{Carried, Slot, for_each_slot};
use super::queue::Queue;
use crate::driver::{Allocation, Span};
use crate::{Error, Result};

/// A carried value's allocations at one moment, in the order of its visit.
#[derive(Default)]
pub(super) struct Slots {
    movable: Vec<Arc<Allocation>>,
    fixed: Vec<Arc<Allocation>>,
    lengths: u64,
}

impl Slots {
    pub(super) fn of(carried: &mut (impl Carried + ?Sized)) -> Self {
        let mut slots = Self::default();
        slots.lengths = for_each_slot(carried, |slot| match slot {
            Slot::Movable(allocation) => slots.movable.push(allocation.clone()),
            Slot::Fixed(allocation) => slots.fixed.push(allocation.clone()),
        });
        slots
    }

    /// Whether every slot holds what it holds in `other`.
    pub(super) fn is(&self, other: &Self) -> bool {
        self.has_frame_of(other) && addresses(&self.movable).eq(addresses(&other.movable))
    }

    /// Whether this is `other`'s buffers, in any order.
    pub(super) fn is_arrangement_of(&self, other: &Self) -> bool {
        let sorted = |slots: &Self| {
            let mut addresses: Vec<_> = addresses(&slots.movable).collect();
            addresses.sort_unstable();
            addresses
        };
        self.has_frame_of(other) && sorted(self) == sorted(other)
    }

    /// Whether the two differ only in which buffers their movable slots hold.
    fn has_frame_of(&self, other: &Self) -> bool {
        (self.lengths, self.movable.len()) == (other.lengths, other.movable.len())
            && addresses(&self.fixed).eq(addresses(&other.fixed))
    }

    /// Puts every buffer back where it was, and returns where they were just now.
    pub(super) fn restore(&self, carried: &mut (impl Carried + ?Sized)) -> Result<Self> {
        let now = Self::of(carried);
        if !now.has_frame_of(self) {
            return Err(Error::ControlFlow {
                problem: "a frozen closure or a device body may swap or replace carried buffers, \
                    but not add or remove one, nor move a condition or host memory"
                    .into(),
            });
        }
        let mut originals = self.movable.iter();
        for_each_slot(carried, |slot| {
            if let Slot::Movable(slot) = slot
                && let Some(original) = originals.next()
            {
                slot.clone_from(original);
            }
        });
        Ok(now)
    }

    /// Puts every buffer back, and queues the copies that leave each slot's contents as they are.
    pub(super) fn settle(
        &self,
        q: &mut Queue<'_>,
        carried: &mut (impl Carried + ?Sized),
    ) -> Result<()> {
        let now = self.restore(carried)?;
        let pairs = self.movable.iter().zip(now.movable);
        let mut moves: Vec<_> = pairs
            .filter(|(home, held)| !Arc::ptr_eq(home, held))
            .collect();
        if let Some((home, _)) = moves.iter().find(|(home, held)| home.bytes != held.bytes) {
            return Err(q.refuse(&format!(
                "{} gives way to one of another size",
                home.describe()
            )));
        }
        // A source that an earlier copy overwrites is saved first.
        for index in 0..moves.len() {
            let source = &moves[index].1;
            if moves[..index]
                .iter()
                .any(|(home, _)| Arc::ptr_eq(home, source))
            {
                let saved = q.alloc::<u8>(source.bytes)?.allocation;
                q.copy_bytes(Span::whole(&saved), Span::whole(source))?;
                moves[index].1 = saved;
            }
        }
        (moves.iter())
            .try_for_each(|(home, held)| q.copy_bytes(Span::whole(home), Span::whole(held)))
    }
}

fn addresses(slots: &[Arc<Allocation>]) -> impl Iterator<Item = *const Allocation> {
    slots.iter().map(Arc::as_ptr)
}
