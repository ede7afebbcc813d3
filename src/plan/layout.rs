//! Whether a plan still holds when the addresses have moved, without planning again.

use crate::record::Access;

/// The accesses that a plan was made for, grouped into regions that overlap no other.
pub(crate) struct Layout {
    accesses: Vec<Access>,
    /// Barriers have none.
    region_of: Vec<Option<u32>>,
    regions: Vec<Region>,
}

struct Region {
    written: bool,
    /// Whether its accesses must move together. They need not if the plan already orders every
    /// pair that could conflict: when none writes, or when all share a byte.
    rigid: bool,
}

/// Where a region's accesses are now.
#[derive(Clone, Copy)]
struct Extent {
    start: u64,
    end: u64,
    shift: u64,
    written: bool,
}

impl Layout {
    pub(crate) fn of(accesses: &[Access]) -> Self {
        let mut by_start: Vec<_> = (0..accesses.len())
            .filter(|&i| !accesses[i].is_barrier())
            .collect();
        by_start.sort_unstable_by_key(|&index| accesses[index].start);
        let (mut region_of, mut regions) = (vec![None; accesses.len()], Vec::new());
        let mut rest = &by_start[..];
        while let Some(&first) = rest.first() {
            let (mut end, mut first_end) = (accesses[first].end, u64::MAX);
            let (mut written, mut share_a_byte) = (false, true);
            while let Some((&index, after)) = rest.split_first()
                && accesses[index].start < end
            {
                let access = &accesses[index];
                share_a_byte &= access.start < first_end;
                written |= access.writes();
                (end, first_end) = (end.max(access.end), first_end.min(access.end));
                region_of[index] = Some(regions.len() as u32);
                rest = after;
            }
            let rigid = written && !share_a_byte;
            regions.push(Region { written, rigid });
        }
        Self {
            accesses: accesses.to_vec(),
            region_of,
            regions,
        }
    }

    /// True only if every pair that conflicts in `accesses` did so in the plan's.
    pub(crate) fn holds_for(&self, accesses: &[Access]) -> bool {
        let mut extents: Vec<Option<Extent>> = vec![None; self.regions.len()];
        for ((old, new), region) in self.accesses.iter().zip(accesses).zip(&self.region_of) {
            if old.usage != new.usage || old.is_barrier() != new.is_barrier() {
                return false;
            }
            let Some(region) = region.map(|region| region as usize) else {
                continue;
            };
            let Region { written, rigid } = self.regions[region];
            let (start, end, shift) = (new.start, new.end, new.start.wrapping_sub(old.start));
            let extent = extents[region].get_or_insert(Extent {
                start,
                end,
                shift,
                written,
            });
            if rigid && (shift, end.wrapping_sub(old.end)) != (extent.shift, extent.shift) {
                return false;
            }
            (extent.start, extent.end) = (extent.start.min(start), extent.end.max(end));
        }

        // Most regions stay where they were, and the stable sort is quick on nearly sorted input.
        extents.sort_by_key(|extent| extent.map(|extent| extent.start));
        let (mut any_end, mut written_end) = (0, 0);
        extents.iter().flatten().all(|extent| {
            let apart = extent.start >= if extent.written { any_end } else { written_end };
            any_end = any_end.max(extent.end);
            if extent.written {
                written_end = written_end.max(extent.end);
            }
            apart
        })
    }
}
