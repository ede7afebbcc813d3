//! The memory that a frozen graph uses, which it watches and does not keep alive.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use crate::driver::{Allocation, Device, Heap, Reach, Stream, Watch};
use crate::{Error, Result};

pub(in crate::replay) struct Footprint {
    /// The graph's own temporaries. Nothing else allocates here, so nothing can disturb them.
    heap: Arc<Heap>,
    /// Each allocation by identity, and whether the graph writes it.
    uses: FxHashMap<usize, (Weak<Allocation>, bool)>,
    watch: Arc<Watch>,
}

impl Footprint {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            heap: Heap::private(device),
            uses: FxHashMap::default(),
            watch: Arc::default(),
        }
    }

    pub(in crate::replay) fn heap(&self) -> &Arc<Heap> {
        &self.heap
    }

    pub(in crate::replay) fn add(
        &mut self,
        allocation: &Arc<Allocation>,
        writes: bool,
        stream: &Stream,
    ) -> Result<()> {
        if allocation.is_from(&self.heap) {
            return Ok(());
        }
        allocation.check_reach(stream.device(), Reach::OwnDevice)?;
        let identity = Arc::as_ptr(allocation) as usize;
        let known = self.uses.get(&identity);
        if known.is_none_or(|(_, written)| writes && !written) {
            allocation.add_watcher(&self.watch, writes);
            self.uses
                .insert(identity, (Arc::downgrade(allocation), writes));
        }
        Ok(())
    }

    pub(super) fn uses(&self, allocation: &Weak<Allocation>) -> bool {
        self.uses.contains_key(&(allocation.as_ptr() as usize))
    }

    pub(super) fn written(&self) -> impl Iterator<Item = Arc<Allocation>> {
        (self.uses.values().filter(|(_, writes)| *writes)).filter_map(|(weak, _)| weak.upgrade())
    }

    pub(super) fn identity(&self) -> Weak<Watch> {
        Arc::downgrade(&self.watch)
    }

    /// An error if any of the memory has been dropped.
    pub(super) fn check(&self) -> Result<()> {
        self.watch
            .news()
            .dropped
            .clone()
            .map_or(Ok(()), |buffer| Err(dropped(buffer)))
    }

    /// Calls `launch` while all the memory is alive and ordered on `stream`. Unless another stream
    /// has touched some of it, this takes constant time.
    #[inline]
    pub(super) fn while_claimed(
        &self,
        stream: &mut Stream,
        launch: impl FnOnce(&mut Stream) -> Result<()>,
    ) -> Result<()> {
        loop {
            let mut news = self.watch.news();
            if let Some(buffer) = &news.dropped {
                return Err(dropped(buffer.clone()));
            }
            if news.ordered_on.replace(stream.id()) == Some(stream.id()) {
                return launch(stream);
            }
            drop(news);
            self.claim(stream)
                .inspect_err(|_| self.watch.news().ordered_on = None)?;
        }
    }

    #[cold]
    fn claim(&self, stream: &Stream) -> Result<()> {
        self.uses.values().try_for_each(|(weak, writes)| {
            let allocation = weak.upgrade().ok_or_else(|| dropped("a buffer".into()))?;
            allocation.claim(stream, *writes, Reach::OwnDevice)
        })
    }
}

fn dropped(buffer: String) -> Error {
    let problem = "was dropped or replaced";
    Error::Stale { buffer, problem }
}
