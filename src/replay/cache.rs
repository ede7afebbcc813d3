//! Finds, patches, builds and evicts the graphs of a Replayer.

use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::instance::Instance;
use super::overlap;
use super::replayer::Limits;
use super::stats::{Fallback, Ran};
use crate::Result;
use crate::driver::{Buffer, Device, Reach, Stream};
use crate::plan::{Difference, Layout, Plan};
use crate::record::Recording;

/// Device memory for a segment's uploads. They land there first, so the graph's copies never move.
pub(super) const INBOX_BYTES: usize = 1 << 20;
/// Graphs of one shape. Past this many, the closest is patched.
const MAX_VARIANTS: usize = 64;
/// How many of a shape's graphs are compared with a recording that none matches.
const CANDIDATES: usize = 4;
/// Patching this many nodes costs about as much as three launches.
const CHEAP_PATCH: usize = 32;
/// Entries in each table of hashes, which is emptied when it is full.
const MAX_REMEMBERED: usize = 1 << 14;
/// How long a reading of free memory stands, unless this crate allocates.
const MEMORY_READING: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Cache {
    pub(super) limits: Limits,
    /// By shape hash, most recently used last.
    shapes: FxHashMap<u64, Vec<Variant>>,
    pub(super) graphs: usize,
    operations: usize,
    pub(super) evictions: u64,
    clock: u64,
    seen: FxHashSet<u64>,
    setbacks: FxHashMap<u64, Setback>,
    inbox: Option<Buffer<u8>>,
    /// When there was last enough free memory, and the device's count of allocations then.
    enough_memory: Option<(Instant, u64)>,
}

struct Variant {
    instance: Instance,
    layout: Layout,
    last_used: u64,
    has_told: bool,
}

/// A shape that failed or was evicted sits out twice as many sightings each time.
struct Setback {
    count: u32,
    sit_out: u32,
    reason: Fallback,
}

enum Found {
    /// A variant whose plan holds, and the operations to patch in it.
    Variant {
        index: usize,
        changed: Vec<usize>,
        same_addresses: bool,
    },
    /// With the plan, if the search made one.
    Nothing(Option<Plan>),
}

impl Cache {
    /// Launches `recording` as a graph, or says why the caller must run it eagerly.
    ///
    /// # Safety
    /// `stream` has claimed all the memory that the recording names.
    pub(super) unsafe fn launch(
        &mut self,
        recording: &Recording,
        stream: &mut Stream,
        build_at_once: bool,
    ) -> Result<Ran, Fallback> {
        if recording.len() > self.limits.max_operations || self.limits.max_graphs == 0 {
            return Err(Fallback::TooLarge);
        }
        let shape = recording.shape_hash();
        let ran = self.prepare(recording, stream, build_at_once)?;
        self.clock += 1;
        let variant = (self
            .shapes
            .get_mut(&shape)
            .and_then(|variants| variants.last_mut()))
        .expect("the prepared variant is last");
        variant.last_used = self.clock;
        // SAFETY: the graph now does what the recording says, and keeps its kernels.
        let launched = deliver(&mut self.inbox, recording, stream)
            .and_then(|()| unsafe { variant.instance.exec.launch(stream) });
        launched.map(|()| ran).map_err(|error| {
            tracing::warn!(%error, "a graph did not launch");
            self.remove_last(shape);
            self.set_back(shape, Fallback::LaunchFailed)
        })
    }

    /// Makes the last variant of the recording's shape equal to it.
    fn prepare(
        &mut self,
        recording: &Recording,
        stream: &mut Stream,
        at_once: bool,
    ) -> Result<Ran, Fallback> {
        let shape = recording.shape_hash();
        let (index, changed, same_addresses) = match self.find(recording) {
            Found::Variant {
                index,
                changed,
                same_addresses,
            } => (index, changed, same_addresses),
            Found::Nothing(plan) => {
                let pattern = plan
                    .as_ref()
                    .map_or(shape, |plan| FxBuildHasher.hash_one((shape, plan)));
                let repeats = self.repeats(recording.placement_hash()) | self.repeats(pattern);
                // A loop repeats by itself.
                if !(repeats || at_once || recording.has_loop()) {
                    return Err(Fallback::New);
                }
                return self.build(recording, plan, stream);
            }
        };
        self.check_memory(stream.device())?;
        if !same_addresses
            && self.deserves_own_graph(recording, changed.len())
            && let Ok(built) = self.build(recording, None, stream)
        {
            return Ok(built);
        }

        let variants = self.shapes.get_mut(&shape).expect("the variant was found");
        variants[index..].rotate_left(1);
        let Variant {
            instance, has_told, ..
        } = variants.last_mut().expect("the variant was found");
        if let (Some(&first), false) = (changed.first(), *has_told) {
            *has_told = true;
            tell(
                Difference::at(first, &instance.recording, recording),
                changed.len(),
            );
        }
        if !same_addresses {
            instance.recording.adopt_accesses(recording);
        }
        match instance.patch(recording, &changed) {
            Ok(()) if changed.is_empty() => Ok(Ran::Hit),
            Ok(()) => Ok(Ran::Patched(changed.len())),
            Err(error) => {
                tracing::debug!(%error, "the driver refused a patch");
                self.remove_last(shape);
                let built = self.build(recording, None, stream)?;
                self.set_back(shape, Fallback::BuildFailed);
                Ok(built)
            }
        }
    }

    fn find(&mut self, recording: &Recording) -> Found {
        let Some(variants) = self.shapes.get_mut(&recording.shape_hash()) else {
            return Found::Nothing(None);
        };
        let alike = |variant: &Variant| recording.has_shape_of(&variant.instance.recording);
        let changes = |variant: &Variant| recording.changes_from(&variant.instance.recording);
        let found = |index, changed, same_addresses| Found::Variant {
            index,
            changed,
            same_addresses,
        };

        let same_addresses = variants.iter().rposition(|variant| {
            let built = &variant.instance.recording;
            built.placement_hash() == recording.placement_hash()
                && built.accesses() == recording.accesses()
                && alike(variant)
        });
        if let Some(index) = same_addresses {
            return found(index, changes(&variants[index]), true);
        }

        let recent = variants.iter().enumerate().rev().take(CANDIDATES);
        let mut candidates: Vec<_> = (recent.filter(|(_, variant)| alike(variant)))
            .map(|(index, variant)| (index, changes(variant)))
            .collect();
        candidates.sort_by_key(|(_, changed)| changed.len());
        let holds =
            |(index, _): &(usize, _)| variants[*index].layout.holds_for(recording.accesses());
        if let Some((index, changed)) = candidates.into_iter().find(holds) {
            return found(index, changed, false);
        }

        let plan = overlap::plan(recording);
        match (variants.iter()).rposition(|variant| variant.instance.plan == plan && alike(variant))
        {
            Some(index) => {
                variants[index].layout = Layout::of(recording.accesses());
                found(index, changes(&variants[index]), false)
            }
            None => Found::Nothing(Some(plan)),
        }
    }

    /// Whether to build a graph for these addresses, when another could be patched instead.
    fn deserves_own_graph(&mut self, recording: &Recording, changed: usize) -> bool {
        let repeats = self.repeats(recording.placement_hash());
        let costly = changed > CHEAP_PATCH.max(recording.len() / 4);
        let wanted = match self.shapes[&recording.shape_hash()].len() {
            // Ping-pong state makes two recordings alternate.
            1 => repeats || costly,
            variants => repeats && costly && variants < MAX_VARIANTS,
        };
        wanted && changed > 0 && self.has_room_for(recording)
    }

    fn build(
        &mut self,
        recording: &Recording,
        plan: Option<Plan>,
        stream: &mut Stream,
    ) -> Result<Ran, Fallback> {
        let shape = recording.shape_hash();
        if let Some(setback) = self
            .setbacks
            .get_mut(&shape)
            .filter(|setback| setback.sit_out > 0)
        {
            setback.sit_out -= 1;
            return Err(setback.reason);
        }
        self.check_memory(stream.device())?;
        while !self.has_room_for(recording) {
            self.evict();
        }
        let plan = plan.unwrap_or_else(|| overlap::plan(recording));
        let instance = (self.inbox_for(recording, stream))
            .and_then(|inbox| Instance::build(recording, plan, inbox, stream))
            .map_err(|error| {
                tracing::warn!(%error, "a graph did not build");
                self.set_back(shape, Fallback::BuildFailed)
            })?;
        tracing::debug!(operations = recording.len(), "built a graph");
        self.enough_memory = None;
        self.graphs += 1;
        self.operations += recording.len();
        self.shapes.entry(shape).or_default().push(Variant {
            instance,
            layout: Layout::of(recording.accesses()),
            last_used: self.clock,
            has_told: false,
        });
        Ok(Ran::Built)
    }

    fn inbox_for(&mut self, recording: &Recording, stream: &mut Stream) -> Result<u64> {
        if self.inbox.is_none() && !recording.uploads.is_empty() {
            self.inbox = Some(stream.alloc(INBOX_BYTES)?);
        }
        Ok(self.inbox.as_ref().map_or(0, Buffer::address))
    }

    fn has_room_for(&self, recording: &Recording) -> bool {
        self.graphs < self.limits.max_graphs
            && self.operations + recording.len() <= self.limits.max_operations
    }

    fn evict(&mut self) {
        let oldest = self
            .shapes
            .iter_mut()
            .min_by_key(|(_, variants)| variants[0].last_used);
        let (&shape, variants) = oldest.expect("an empty cache has room");
        variants.rotate_left(1);
        self.remove_last(shape);
        self.set_back(shape, Fallback::New);
        self.evictions += 1;
    }

    fn remove_last(&mut self, shape: u64) {
        let variants = self
            .shapes
            .get_mut(&shape)
            .expect("the shape has a variant");
        self.operations -= variants
            .pop()
            .map_or(0, |variant| variant.instance.recording.len());
        self.graphs -= 1;
        if variants.is_empty() {
            self.shapes.remove(&shape);
        }
    }

    /// Notes a sighting, and returns whether there was one before.
    fn repeats(&mut self, hash: u64) -> bool {
        if self.seen.len() >= MAX_REMEMBERED {
            self.seen.clear();
        }
        !self.seen.insert(hash)
    }

    fn set_back(&mut self, shape: u64, reason: Fallback) -> Fallback {
        if self.setbacks.len() >= MAX_REMEMBERED {
            self.setbacks.clear();
        }
        let count = self
            .setbacks
            .get(&shape)
            .map_or(0, |setback| (setback.count + 1).min(10));
        let sit_out = (1 << count) - 1;
        self.setbacks.insert(
            shape,
            Setback {
                count,
                sit_out,
                reason,
            },
        );
        reason
    }

    /// Asking the driver costs more than a launch, so a good answer is kept for a while.
    fn check_memory(&mut self, device: &Device) -> Result<(), Fallback> {
        let allocations = device.allocation_count();
        let stands =
            |(at, count): (Instant, u64)| count == allocations && at.elapsed() < MEMORY_READING;
        if self.limits.min_free_memory == 0 || self.enough_memory.is_some_and(stands) {
            return Ok(());
        }
        let enough = device
            .free_memory()
            .is_ok_and(|free| free >= self.limits.min_free_memory);
        self.enough_memory = enough.then(|| (Instant::now(), allocations));
        enough.then_some(()).ok_or(Fallback::LowMemory)
    }
}

/// Sends the recording's uploads to the inbox, after the launch that last read it.
fn deliver(
    inbox: &mut Option<Buffer<u8>>,
    recording: &Recording,
    stream: &mut Stream,
) -> Result<()> {
    let Some(inbox) = inbox.as_mut().filter(|_| !recording.uploads.is_empty()) else {
        return Ok(());
    };
    inbox.allocation().claim(stream, true, Reach::OwnDevice)?;
    // SAFETY: the inbox is claimed, and a queue records no more uploads than it holds.
    unsafe { stream.upload_bytes(inbox.address(), &recording.uploads) }
}

#[cold]
fn tell(difference: Option<Difference>, nodes: usize) {
    if let Some(Difference {
        operation,
        argument,
        old,
        new,
    }) = difference
    {
        tracing::info!(
            kernel = operation,
            argument,
            old,
            new,
            nodes,
            "a graph is patched between steps"
        );
    }
}
