//! Records a frozen closure once for each arrangement of the buffers that it swaps.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Weak};

use super::Footprint;
use crate::driver::{Allocation, Stream};
use crate::plan::Difference;
use crate::record::Recording;
use crate::replay::carried::{Carried, Slot, for_each_slot};
use crate::replay::queue::{Owner, Queue, Recorder};
use crate::replay::slots::Slots;
use crate::{Error, Result};

/// If the swaps have not come full circle by then, the last phase moves the contents instead.
const MAX_PHASES: usize = 6;

/// The carried value when a phase starts.
pub(super) struct Arrangement {
    /// `None` is a slot that does not matter.
    slots: Vec<Option<Weak<Allocation>>>,
    lengths: u64,
}

/// Returns each phase, and leaves `carried` as it was.
pub(super) fn record<C: Carried + ?Sized>(
    stream: &mut Stream,
    footprint: &mut Footprint,
    carried: &mut C,
    step: &impl Fn(&mut Queue<'_>, &mut C) -> Result<()>,
) -> Result<Vec<(Arrangement, Recording)>> {
    let home = Slots::of(carried);
    let recorded = panic::catch_unwind(AssertUnwindSafe(|| {
        let mut phases = Vec::new();
        while phases.is_empty() || !Slots::of(carried).is(&home) {
            let (arrangement, start) = (Arrangement::of(carried), Slots::of(carried));
            let is_last = phases.len() + 1 == MAX_PHASES;
            let mut record = |carried: &mut C| {
                record_one(stream, footprint, |q| {
                    step(&mut q.reborrow(), carried)?;
                    let only_swapped = Slots::of(carried).is_arrangement_of(&home);
                    if only_swapped && !is_last {
                        Ok(())
                    } else {
                        home.settle(q, carried)
                    }
                })
            };
            let recording = record(carried)?;
            // Two captures never compare equal, and foreign code is promised a single call.
            if !recording.has_captured() {
                start.restore(carried)?;
                refuse_host_state(&recording, &record(carried)?)?;
            }
            phases.push((arrangement, recording));
        }
        Ok::<_, Error>(phases)
    }));
    let restored = home.restore(carried).map(drop);
    let mut phases = recorded.unwrap_or_else(|panic| panic::resume_unwind(panic))?;
    restored?;
    forget_idle_slots(&mut phases, footprint);
    Ok(phases)
}

fn record_one(
    stream: &mut Stream,
    footprint: &mut Footprint,
    step: impl FnOnce(&mut Queue<'_>) -> Result<()>,
) -> Result<Recording> {
    struct Close<'a>(&'a mut Stream);
    impl Drop for Close<'_> {
        fn drop(&mut self) {
            self.0.close_recording();
        }
    }

    let (mut recording, mut refusal) = (Recording::default(), None);
    let recorder = Recorder {
        recording: &mut recording,
        owner: Owner::Frozen(footprint),
        refusal: Some(&mut refusal),
        in_body: false,
    };
    stream.open_recording();
    let stepped = step(&mut Queue::new(Close(stream).0, Some(recorder)));
    match refusal {
        Some(reason) => Err(Error::NotRecordable { reason }),
        None => stepped.map(|()| recording),
    }
}

/// `Fn` keeps a closure from changing host state, but not from reading a `Cell` or a clock.
fn refuse_host_state(first: &Recording, second: &Recording) -> Result<()> {
    let difference = if !first.has_shape_of(second) {
        "the operations differ".into()
    } else if let Some(&index) = second.changes_from(first).first() {
        Difference::at(index, first, second).map_or(String::new(), |found| found.to_string())
    } else if first.uploads != second.uploads {
        "an upload differs".into()
    } else {
        return Ok(());
    };
    let reason = format!("host state that changes between two calls of the closure: {difference}");
    Err(Error::NotRecordable { reason })
}

/// A buffer that the graph neither uses nor moves may be replaced freely.
fn forget_idle_slots(phases: &mut [(Arrangement, Recording)], footprint: &Footprint) {
    for slot in 0..phases[0].0.slots.len() {
        let Some(first) = phases[0].0.slots[slot].clone() else {
            continue;
        };
        let stays = |(phase, _): &(Arrangement, _)| {
            (phase.slots.get(slot).and_then(Option::as_ref)).is_some_and(|held| held.ptr_eq(&first))
        };
        if !footprint.uses(&first) && phases.iter().all(stays) {
            phases
                .iter_mut()
                .for_each(|(phase, _)| phase.slots[slot] = None);
        }
    }
}

impl Arrangement {
    fn of(carried: &mut (impl Carried + ?Sized)) -> Self {
        let mut slots = Vec::new();
        let lengths = for_each_slot(carried, |slot| {
            slots.push(Some(Arc::downgrade(slot.allocation())))
        });
        Self { slots, lengths }
    }

    pub(super) fn holds(&self, allocation: &Arc<Allocation>) -> bool {
        (self.slots.iter().flatten()).any(|held| held.as_ptr() == Arc::as_ptr(allocation))
    }

    /// The first slot at which `carried` is arranged otherwise.
    #[inline]
    pub(super) fn mismatch(&self, carried: &mut (impl Carried + ?Sized)) -> Option<usize> {
        let (mut index, mut mismatch) = (0, None);
        let lengths = for_each_slot(carried, |slot| {
            if let Some(Some(held)) = self.slots.get(index)
                && held.as_ptr() != Arc::as_ptr(slot.allocation())
            {
                mismatch.get_or_insert(index);
            }
            index += 1;
        });
        let count = self.slots.len();
        mismatch.or(((index, lengths) != (count, self.lengths)).then_some(count))
    }

    #[cold]
    pub(super) fn stale(&self, slot: usize) -> Error {
        let (buffer, problem) = match self
            .slots
            .get(slot)
            .and_then(|held| held.as_ref()?.upgrade())
        {
            Some(allocation) => (allocation.describe(), "was moved or replaced"),
            None => ("the carried value".into(), "has other buffers"),
        };
        Error::Stale { buffer, problem }
    }

    /// Arranges the buffers of `carried` this way.
    pub(super) fn apply(&self, carried: &mut (impl Carried + ?Sized)) {
        let held: Vec<_> = self
            .slots
            .iter()
            .map(|held| held.as_ref()?.upgrade())
            .collect();
        let mut held = held.into_iter();
        for_each_slot(carried, |slot| {
            if let (Some(Some(allocation)), Slot::Movable(slot)) = (held.next(), slot) {
                *slot = allocation;
            }
        });
    }
}
