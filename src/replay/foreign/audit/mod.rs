//! Finds the faults in a graph that other code captured.
//!
//! ```no_run
//! # use cuda_replay::{Device, Result, audit::Audit, sys::CUgraph};
//! # fn example(device: &Device, step_7: CUgraph, step_8: CUgraph) -> Result<()> {
//! // SAFETY: both graphs are live, and their modules are loaded.
//! let (first, second) = unsafe { (Audit::new(device, step_7)?, Audit::new(device, step_8)?) };
//! println!("{}", first.compare(&second)); // what was baked
//! // ... the engine runs, and resets a sequence ...
//! println!("{}", first.report()?); // what has been freed since
//! # Ok(()) }
//! ```

mod order;
mod report;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::node::{Role, Work};
use super::region::Region;
use super::snapshot::Snapshot;
use crate::sys::{CUgraph, Driver};
use crate::{Device, Result};
use order::Order;
pub use report::{Finding, Kind, Report};

/// A captured graph, and the allocation behind each of its pointers when the audit began.
///
/// Begin one right after the capture, and keep it for as long as the graph is replayed.
#[derive(Debug)]
pub struct Audit {
    device: Device,
    snapshot: Snapshot,
    allocations: HashMap<u64, Region>,
}

/// A node's use of a buffer.
struct Use {
    node: usize,
    may_write: bool,
    /// Known for a copy or a fill of one row.
    range: Option<Range<u64>>,
}

impl Audit {
    /// Reads `graph`, which is not needed afterwards.
    ///
    /// # Safety
    /// `graph` is live, no other thread uses it, and its kernels' modules are loaded.
    pub unsafe fn new(device: &Device, graph: CUgraph) -> Result<Self> {
        let driver = device.bind()?;
        // SAFETY: the caller's promise.
        let (snapshot, _) = unsafe { Snapshot::take(driver, graph) }?;
        let mut allocations = HashMap::new();
        for (_, word) in snapshot.outside_pointers() {
            allocations.extend(Region::at(driver, word.value)?.map(|at| (word.value, at)));
        }
        Ok(Self {
            device: device.clone(),
            snapshot,
            allocations,
        })
    }

    /// A description of each node, in the order by which findings number them.
    pub fn nodes(&self) -> impl Iterator<Item = String> {
        self.snapshot.nodes.iter().map(|node| node.work.to_string())
    }

    /// What would go wrong if the graph were launched now, or made the body of a loop.
    pub fn report(&self) -> Result<Report> {
        let driver = self.device.bind()?;
        let mut report = Report::default();
        let pageable = self.snapshot.pageable_copies(driver)?;
        self.find_stale_pointers(driver, &pageable, &mut report)?;
        for (node, role) in pageable {
            let label = self.snapshot.label(node);
            let message = format!("{label}: {role} is pageable host memory");
            report.add(Kind::PageableCopy, true, message);
        }
        self.find_forbidden_nodes(&mut report);
        self.find_unordered_uses(&mut report);
        Ok(report)
    }

    /// What differs in a capture of a later step, and so is wrong when this graph stands in for it.
    pub fn compare(&self, later: &Self) -> Report {
        let mut report = Report::default();
        let differences = (self.snapshot.differences(&later.snapshot)).unwrap_or_else(|how| {
            report.add(Kind::DifferentWork, true, how);
            Vec::new()
        });
        for difference in differences {
            let (word, now) = (difference.word, difference.later);
            let places = (self.allocations.get(&word.value)).zip(later.allocations.get(&now));
            let (kind, change) = match places {
                Some((old, new)) if old.id == new.id => {
                    let (from, to) = (word.value - old.start, now - old.start);
                    let change = format!("{word} was {from} bytes into its buffer, then {to}");
                    (Kind::BakedOffset, change)
                }
                Some(_) => (
                    Kind::BakedPointer,
                    format!("{word} moved to another buffer"),
                ),
                None => (Kind::BakedScalar, difference.describe()),
            };
            // Bytes of a struct may be padding.
            let certain = word.offset.is_none() || !matches!(word.role, Role::Parameter(_));
            let label = self.snapshot.label(difference.node);
            report.add(kind, certain, format!("{label}: {change}"));
        }
        report
    }

    fn find_stale_pointers(
        &self,
        driver: &Driver,
        pageable: &[(usize, Role)],
        report: &mut Report,
    ) -> Result<()> {
        for (node, word) in self.snapshot.outside_pointers() {
            let whole = word.offset.is_none();
            let then = self.allocations.get(&word.value);
            let (kind, certain, state) = match (then, Region::at(driver, word.value)?) {
                (Some(then), Some(now)) if then.id != now.id => (
                    Kind::ReallocatedMemory,
                    whole,
                    "was freed and allocated again",
                ),
                (Some(_), None) => (Kind::FreedMemory, whole, "was freed"),
                (None, now) if whole && !pageable.contains(&(node, word.role)) => {
                    let certain = !matches!(word.role, Role::Parameter(_));
                    match now {
                        None => (Kind::FreedMemory, certain, "is not allocated"),
                        Some(_) => (Kind::ReallocatedMemory, certain, "was allocated later"),
                    }
                }
                _ => continue,
            };
            let (label, address) = (self.snapshot.label(node), word.value);
            let message = format!("{label}: {word} points at {address:#x}, which {state}");
            report.add(kind, certain, message);
        }
        Ok(())
    }

    /// Reports each kind once, since a model allocates thousands of times.
    fn find_forbidden_nodes(&self, report: &mut Report) {
        let mut kinds = BTreeMap::new();
        for (index, node) in self.snapshot.nodes.iter().enumerate() {
            if matches!(
                node.work,
                Work::Allocate | Work::Free | Work::Synchronize(_)
            ) {
                kinds.entry(node.work.to_string()).or_insert((index, 0)).1 += 1;
            }
        }
        for (first, count) in kinds.into_values() {
            let label = self.snapshot.label(first);
            let message = format!("{label}: a loop body may not hold it ({count} such in all)");
            report.add(Kind::ForbiddenInLoop, true, message);
        }
    }

    /// Reports at most one pair for each buffer.
    fn find_unordered_uses(&self, report: &mut Report) {
        let order = Order::new(&self.snapshot.edges);
        if order.is_total() {
            return;
        }
        for (start, uses) in self.uses_by_buffer() {
            if let Some((first, second)) = first_race(&uses, &order) {
                let certain = first.range.is_some() && second.range.is_some();
                let [first, second] = [first, second].map(|used| self.snapshot.label(used.node));
                let message =
                    format!("{first} and {second} share the buffer at {start:#x}, in no order");
                report.add(Kind::Unordered, certain, message);
            }
        }
    }

    fn uses_by_buffer(&self) -> BTreeMap<u64, Vec<Use>> {
        let mut uses = BTreeMap::<_, Vec<_>>::new();
        for (index, word) in self.snapshot.outside_pointers() {
            let node = &self.snapshot.nodes[index];
            if let Some(allocation) = self.allocations.get(&word.value) {
                uses.entry(allocation.start).or_default().push(Use {
                    node: index,
                    may_write: word.role != Role::Source,
                    range: node.range(word.role).filter(|_| node.is_contiguous()),
                });
            }
        }
        uses
    }
}

fn first_race<'a>(uses: &'a [Use], order: &Order) -> Option<(&'a Use, &'a Use)> {
    for (index, later) in uses.iter().enumerate() {
        for earlier in uses[..index].iter().rev() {
            let apart = (earlier.range.as_ref().zip(later.range.as_ref()))
                .is_some_and(|(a, b)| a.end <= b.start || b.end <= a.start);
            if apart || !(earlier.may_write || later.may_write) {
                continue;
            }
            if !order.precedes(earlier.node, later.node) {
                return Some((earlier, later));
            }
            // A use of the whole buffer already follows every use before it.
            if earlier.may_write && earlier.range.is_none() {
                break;
            }
        }
    }
    None
}
