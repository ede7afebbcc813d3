//! Checking mode: finds the operation whose result depends on an order that no edge keeps.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::FxBuildHasher;

use super::eager;
use crate::driver::Stream;
use crate::plan::Plan;
use crate::record::{Access, Recording};
use crate::{Error, Result};

/// Memory that is only read is watched too, up to this size a range. Weights are larger.
const LARGEST_WATCHED_READ: u64 = 1 << 20;

/// Runs `recording` with its eager effect, and compares other ways of running it.
///
/// # Safety
/// `stream` has claimed all the memory that the recording names.
pub(super) unsafe fn run(
    recording: &Recording,
    stream: &mut Stream,
    replay: impl FnOnce(&mut Stream) -> Result<()>,
) -> Result<()> {
    let plan = Plan::of(recording);
    let all: Vec<_> = recording.siblings(0..recording.len()).collect();
    let is_barrier = |index: &usize| recording.accesses_of(*index).iter().any(Access::is_barrier);
    // What a barrier changes cannot be put back, so it runs once, and the rest is checked around it.
    let mut replay = Some(replay).filter(|_| !all.iter().any(is_barrier));
    let mut first_mismatch = None;
    for operations in all.chunk_by(|a, b| !is_barrier(a) && !is_barrier(b)) {
        let mut checker = Checker::new(recording, operations, stream);
        if is_barrier(&operations[0]) {
            checker.run(operations[0])?;
        } else {
            first_mismatch = first_mismatch.or(checker.compare(&plan, replay.take())?);
        }
    }
    first_mismatch.map_or(Ok(()), |(operation, detail)| {
        let name = recording.describe(operation);
        Err(Error::Mismatch {
            operation,
            name,
            detail,
        })
    })
}

/// Made only by [`run`], so the stream has claimed all the memory that it touches.
struct Checker<'a> {
    recording: &'a Recording,
    operations: &'a [usize],
    stream: &'a mut Stream,
    /// The watched memory, sorted and disjoint.
    regions: Vec<Range<u64>>,
}

/// The bytes of each region.
type Snapshot = Vec<Vec<u8>>;
type Finding = Option<(usize, String)>;

impl<'a> Checker<'a> {
    fn new(recording: &'a Recording, operations: &'a [usize], stream: &'a mut Stream) -> Self {
        let mut regions: Vec<_> = (operations
            .iter()
            .flat_map(|&index| recording.accesses_of(index)))
        .filter(|a| a.is_memory() && (a.writes() || a.end - a.start <= LARGEST_WATCHED_READ))
        .map(|access| access.start..access.end)
        .collect();
        regions.sort_unstable_by_key(|region| region.start);
        regions.dedup_by(|next, merged| {
            let overlaps = next.start < merged.end;
            if overlaps {
                merged.end = merged.end.max(next.end);
            }
            overlaps
        });
        Self {
            recording,
            operations,
            stream,
            regions,
        }
    }

    fn compare(
        &mut self,
        plan: &Plan,
        replay: Option<impl FnOnce(&mut Stream) -> Result<()>>,
    ) -> Result<Finding> {
        let before = self.save()?;
        let (mut declared, mut outputs) = (before.clone(), Vec::new());
        for &index in self.operations {
            outputs.push(self.run_and_track(index, &mut declared)?);
        }
        let eager = self.save()?;

        let mut finding = self.reorder(plan, &before, &outputs)?;
        if finding.is_some() || declared != eager {
            finding = self.find_stray_write(&before)?.or(finding);
        }
        if let (None, Some(replay)) = (&finding, replay) {
            self.restore(&before)?;
            replay(self.stream)?;
            let replayed = self.save()?;
            finding = self.first_differing_output(&eager, &replayed);
        }
        self.restore(&eager)?;
        Ok(finding)
    }

    fn reorder(&mut self, plan: &Plan, before: &Snapshot, outputs: &[u64]) -> Result<Finding> {
        self.restore(before)?;
        let mut scratch = before.clone();
        for index in plan.contrary_order(self.operations) {
            let expected = outputs[self.operations.partition_point(|&other| other < index)];
            if self.run_and_track(index, &mut scratch)? != expected {
                let detail = "gives another output when operations that share no declared memory \
                    change places: it touches memory that it did not declare";
                return Ok(Some((index, detail.into())));
            }
        }
        Ok(None)
    }

    /// The slow pass: all the watched memory is compared after each operation.
    fn find_stray_write(&mut self, before: &Snapshot) -> Result<Finding> {
        self.restore(before)?;
        let mut declared = before.clone();
        for &index in self.operations {
            self.run_and_track(index, &mut declared)?;
            let actual = self.save()?;
            let differs = |(region, (a, b)): (&Range<u64>, (&Vec<u8>, &Vec<u8>))| {
                Some(region.start + a.iter().zip(b).position(|(a, b)| a != b)? as u64)
            };
            if let Some(address) = self
                .regions
                .iter()
                .zip(declared.iter().zip(&actual))
                .find_map(differs)
            {
                let memory = self
                    .recording
                    .describe_memory(self.recording.len() - 1, address);
                return Ok(Some((
                    index,
                    format!("writes {memory}, which it did not declare"),
                )));
            }
        }
        Ok(None)
    }

    fn first_differing_output(&self, eager: &Snapshot, replayed: &Snapshot) -> Finding {
        self.operations.iter().find_map(|&index| {
            let output = writes(self.recording, index).find(|output| {
                let (region, bytes) = self.locate(output);
                eager[region][bytes.clone()] != replayed[region][bytes]
            })?;
            let memory = self.recording.describe_memory(index, output.start);
            Some((
                index,
                format!("leaves other bytes in {memory} as a graph than eagerly"),
            ))
        })
    }

    /// Runs an operation, copies what it declares to write into `shadow`, and returns its hash.
    fn run_and_track(&mut self, index: usize, shadow: &mut Snapshot) -> Result<u64> {
        self.run(index)?;
        writes(self.recording, index).try_fold(0, |hash, output| {
            let (region, bytes) = self.locate(output);
            let written = self.download(output.start..output.end)?;
            shadow[region][bytes].copy_from_slice(&written);
            Ok(FxBuildHasher.hash_one((hash, written)))
        })
    }

    fn locate(&self, access: &Access) -> (usize, Range<usize>) {
        let region = self
            .regions
            .partition_point(|region| region.end <= access.start);
        let offset = |address| (address - self.regions[region].start) as usize;
        (region, offset(access.start)..offset(access.end))
    }

    fn run(&mut self, index: usize) -> Result<()> {
        // SAFETY: the memory is claimed.
        unsafe { eager::run_one(self.recording, index, self.stream) }
    }

    fn download(&mut self, range: Range<u64>) -> Result<Vec<u8>> {
        // SAFETY: the memory is claimed.
        unsafe {
            self.stream
                .download(range.start, (range.end - range.start) as usize)
        }
    }

    fn save(&mut self) -> Result<Snapshot> {
        (self
            .regions
            .clone()
            .into_iter()
            .map(|region| self.download(region)))
        .collect()
    }

    /// Writes only the regions that have changed, so memory that is truly only read is left alone.
    fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        for (region, bytes) in self.regions.clone().into_iter().zip(snapshot) {
            if self.download(region.clone())? != *bytes {
                // SAFETY: the memory is claimed, and this stream's work has just written it.
                unsafe { self.stream.upload_bytes(region.start, bytes) }?;
            }
        }
        Ok(())
    }
}

fn writes(recording: &Recording, index: usize) -> impl Iterator<Item = &Access> {
    (recording.accesses_of(index).iter()).filter(|access| access.is_memory() && access.writes())
}
