//! Where temporaries go in a heap: best fit, on offsets alone.
//!
//! The choice depends only on which blocks are live, so a step that repeats gets the same addresses.

use std::collections::{BTreeMap, BTreeSet};

/// What cuBLAS and tensor maps want, and `cuMemAlloc` gives.
const ALIGNMENT: usize = 256;

#[derive(Debug, Default)]
pub(super) struct FreeList {
    /// The end of the last live block. All above it is free.
    top: usize,
    /// The size of the gap at each offset below `top`.
    by_offset: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl FreeList {
    pub(super) fn top(&self) -> usize {
        self.top
    }

    /// The offset of a new block of at most `isize::MAX` bytes.
    pub(super) fn take(&mut self, bytes: usize) -> usize {
        let size = bytes.next_multiple_of(ALIGNMENT);
        let Some(&(gap, offset)) = self.by_size.range((size, 0)..).next() else {
            self.top += size;
            return self.top - size;
        };
        self.remove(offset, gap);
        if gap > size {
            self.insert(offset + size, gap - size);
        }
        offset
    }

    pub(super) fn give_back(&mut self, offset: usize, bytes: usize) {
        let (mut start, mut end) = (offset, offset + bytes.next_multiple_of(ALIGNMENT));
        if let Some((&before, &gap)) = self.by_offset.range(..start).next_back()
            && before + gap == start
        {
            self.remove(before, gap);
            start = before;
        }
        if end == self.top {
            self.top = start;
            return;
        }
        if let Some(&gap) = self.by_offset.get(&end) {
            self.remove(end, gap);
            end += gap;
        }
        self.insert(start, end - start);
    }

    fn insert(&mut self, offset: usize, size: usize) {
        self.by_offset.insert(offset, size);
        self.by_size.insert((size, offset));
    }

    fn remove(&mut self, offset: usize, size: usize) {
        self.by_offset.remove(&offset);
        self.by_size.remove(&(size, offset));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each step takes a block, or gives a live one back.
    fn steps() -> impl Strategy<Value = Vec<(Option<usize>, Index)>> {
        let size = proptest::option::weighted(0.55, 1..100_000usize);
        proptest::collection::vec((size, any::<Index>()), 0..300)
    }

    fn run(list: &mut FreeList, steps: &[(Option<usize>, Index)]) -> Vec<usize> {
        let (mut live, mut offsets) = (Vec::<(usize, usize)>::new(), Vec::new());
        for (size, victim) in steps {
            if let Some(bytes) = *size {
                let offset = list.take(bytes);
                assert_eq!(offset % ALIGNMENT, 0);
                assert!(offset + bytes <= list.top());
                for &(other, size) in &live {
                    assert!(offset + bytes <= other || other + size <= offset);
                }
                live.push((offset, bytes));
                offsets.push(offset);
            } else if !live.is_empty() {
                let (offset, bytes) = live.swap_remove(victim.index(live.len()));
                list.give_back(offset, bytes);
            }
        }
        for (offset, bytes) in live {
            list.give_back(offset, bytes);
        }
        offsets
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn live_temporaries_never_share_memory_and_a_repeat_gets_the_same(steps in steps()) {
            let mut list = FreeList::default();
            let first = run(&mut list, &steps);
            prop_assert_eq!((list.top(), list.by_offset.len(), list.by_size.len()), (0, 0, 0));
            prop_assert_eq!(run(&mut list, &steps), first);
        }
    }
}
