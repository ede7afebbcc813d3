//! Memory that knows which streams use it, and so orders them and its own release.
//!
//! One stream usually has an allocation to itself. It then holds the `ticket`, and a use costs one
//! load. Everything else takes a lock, and records an event only if a stream must really wait.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use smallvec::SmallVec;

use super::host::HostMemory;
use super::timeline::Timeline;
use super::{Device, Heap, Stamp, Stream, lock};
use crate::{Error, Result};

const NO_TICKET: u64 = 0;

pub(crate) struct Allocation {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    /// The only user's latest stamp, or `NO_TICKET`.
    ticket: AtomicU64,
    /// The stamp of the last recording that learnt the name.
    announced: AtomicU64,
    name: OnceLock<Arc<str>>,
    device: Device,
    backing: Backing,
    sharing: Mutex<Sharing>,
}

pub(super) enum Backing {
    /// No bytes.
    Nothing,
    Pool,
    Heap(Arc<Heap>),
    Host {
        _memory: Arc<HostMemory>,
    },
}

#[derive(Default)]
struct Sharing {
    /// The last writer, then the streams that have read since.
    users: SmallVec<[User; 1]>,
    /// Frozen graphs, and whether each writes.
    watchers: Vec<(Weak<Watch>, bool)>,
}

struct User {
    timeline: Arc<Timeline>,
    stamp: Stamp,
}

/// How far the user of an allocation can reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// A kernel or a graph node.
    OwnDevice,
    /// A copy engine.
    AnyDevice,
}

/// What a frozen graph's allocations tell it, so that a launch need not visit them.
#[derive(Default)]
pub(crate) struct Watch(Mutex<News>);

#[derive(Default)]
pub(crate) struct News {
    /// The stream that is ordered after every conflicting use, if one is.
    pub(crate) ordered_on: Option<u32>,
    /// An allocation that is gone.
    pub(crate) dropped: Option<String>,
}

impl Watch {
    /// While this is held, no watched allocation is freed or taken by another stream.
    pub(crate) fn news(&self) -> MutexGuard<'_, News> {
        lock(&self.0)
    }
}

impl Allocation {
    /// `first_user` counts as having written the memory.
    pub(super) fn new(
        device: &Device,
        (address, bytes): (u64, usize),
        backing: Backing,
        first_user: Option<&Stream>,
    ) -> Arc<Self> {
        let mut sharing = Sharing::default();
        let mut ticket = NO_TICKET;
        if let Some(stream) = first_user {
            let (timeline, stamp) = (stream.timeline().clone(), stream.stamp().writing(true));
            sharing.users.push(User { timeline, stamp });
            ticket = stamp.0;
        }
        Arc::new(Self {
            address,
            bytes,
            ticket: AtomicU64::new(ticket),
            announced: AtomicU64::new(NO_TICKET),
            name: OnceLock::new(),
            device: device.clone(),
            backing,
            sharing: Mutex::new(sharing),
        })
    }

    /// Orders the stream's next work after every conflicting use on other streams.
    #[inline]
    pub(crate) fn claim(&self, stream: &Stream, writes: bool, reach: Reach) -> Result<()> {
        let wanted = stream.stamp().writing(writes);
        let held = Stamp(self.ticket.load(Ordering::Acquire));
        let covered = held == wanted || held == wanted.writing(true);
        if covered || (held.timeline() == wanted.timeline() && self.renew(held, wanted)) {
            return Ok(());
        }
        self.claim_shared(stream, wanted, reach)
    }

    #[inline]
    fn renew(&self, held: Stamp, wanted: Stamp) -> bool {
        (self.ticket)
            .compare_exchange(held.0, wanted.0, Ordering::AcqRel, Ordering::Acquire)
            .is_ok()
    }

    #[cold]
    fn claim_shared(&self, stream: &Stream, stamp: Stamp, reach: Reach) -> Result<()> {
        self.check_reach(stream.device(), reach)?;
        let (timeline, writes) = (stream.timeline(), stamp.writes());
        let mut sharing = self.sharing();
        for (watch, watcher_writes) in &sharing.watchers {
            if let Some(watch) = watch.upgrade().filter(|_| writes || *watcher_writes) {
                (watch.news().ordered_on).take_if(|id| *id != timeline.id);
            }
        }
        // A frozen graph's launches leave no stamp.
        let stamps_are_latest = sharing.watchers.is_empty();
        let follow =
            |user: &User| timeline.follow(&user.timeline, stamps_are_latest.then_some(user.stamp));
        let users = &mut sharing.users;
        let others = || users.iter().filter(|user| user.timeline.id != timeline.id);
        self.refuse_pending(others(), writes)?;

        let known = (users.iter()).position(|user| user.timeline.id == timeline.id);
        let user = || User {
            timeline: timeline.clone(),
            stamp,
        };
        match known {
            _ if writes => {
                others().try_for_each(follow)?;
                *users = SmallVec::from_buf([user()]);
            }
            Some(index) if users[index].stamp.serial() == stamp.serial() => {}
            Some(index) => users[index].stamp = stamp,
            None => {
                users.first().map_or(Ok(()), follow)?;
                users.retain(|user| !user.timeline.is_finished());
                users.push(user());
            }
        }
        // A stream of another device gets no ticket, so that its kernels are always refused.
        if let [only] = &users[..]
            && self.is_local_to(stream.device())
        {
            self.ticket.store(only.stamp.0, Ordering::Release);
        }
        Ok(())
    }

    /// Blocks until the host may read the memory, or write it.
    pub(super) fn claim_for_host(&self, writes: bool) -> Result<()> {
        let sharing = self.sharing();
        self.refuse_pending(sharing.users.iter(), writes)?;
        let conflicts = if writes { usize::MAX } else { 1 };
        (sharing.users.iter().take(conflicts)).try_for_each(|user| user.timeline.drain())
    }

    /// Takes the lock, and the ticket back from its holder.
    fn sharing(&self) -> MutexGuard<'_, Sharing> {
        let mut sharing = lock(&self.sharing);
        sharing.note(self.ticket.swap(NO_TICKET, Ordering::AcqRel));
        sharing
    }

    fn refuse_pending<'a>(
        &self,
        mut users: impl Iterator<Item = &'a User>,
        writes: bool,
    ) -> Result<()> {
        if users.any(|user| (writes || user.stamp.writes()) && user.is_pending()) {
            let buffer = self.describe();
            return Err(Error::Pending { buffer });
        }
        Ok(())
    }

    pub(crate) fn add_watcher(&self, watch: &Arc<Watch>, writes: bool) {
        let watchers = &mut lock(&self.sharing).watchers;
        watchers.retain(|(watch, _)| watch.strong_count() > 0);
        watchers.push((Arc::downgrade(watch), writes));
    }

    pub(crate) fn check_reach(&self, from: &Device, reach: Reach) -> Result<()> {
        if reach == Reach::OwnDevice && !self.is_local_to(from) {
            let (buffer, owner) = (self.describe(), self.device.ordinal());
            let problem = format!("{buffer} is on GPU {owner}; copy it to the stream's GPU first");
            return Err(Error::invalid("buffer", problem));
        }
        Ok(())
    }

    pub(crate) fn is_local_to(&self, device: &Device) -> bool {
        self.device == *device || self.is_host_memory() || self.bytes == 0
    }

    pub(crate) fn is_host_memory(&self) -> bool {
        matches!(self.backing, Backing::Host { .. })
    }

    pub(crate) fn is_from(&self, heap: &Arc<Heap>) -> bool {
        matches!(&self.backing, Backing::Heap(own) if Arc::ptr_eq(own, heap))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// The first name given stays.
    pub(super) fn set_name(&self, name: &str) {
        self.name.get_or_init(|| name.into());
    }

    /// The name, the first time that the recording of `stamp` asks.
    #[inline]
    pub(crate) fn announce(&self, stamp: Stamp) -> Option<&Arc<str>> {
        let name = self.name.get()?;
        if self.announced.load(Ordering::Relaxed) == stamp.0 {
            return None;
        }
        self.announced.store(stamp.0, Ordering::Relaxed);
        Some(name)
    }

    /// How errors refer to it.
    pub(crate) fn describe(&self) -> String {
        match self.name.get() {
            Some(name) => format!("buffer `{name}`"),
            None => format!("the buffer of {} bytes at {:#x}", self.bytes, self.address),
        }
    }
}

impl Sharing {
    fn note(&mut self, ticket: u64) {
        if ticket != NO_TICKET {
            self.users[0].stamp = Stamp(ticket);
        }
    }
}

impl User {
    fn is_pending(&self) -> bool {
        self.timeline.is_pending(self.stamp)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let sharing = self.sharing.get_mut();
        let mut sharing = mem::take(sharing.unwrap_or_else(|poison| poison.into_inner()));
        sharing.note(*self.ticket.get_mut());
        for watch in (sharing.watchers.iter()).filter_map(|(watch, _)| watch.upgrade()) {
            watch.news().dropped.get_or_insert_with(|| self.describe());
        }
        Release {
            address: self.address,
            bytes: self.bytes,
            device: self.device.clone(),
            backing: mem::replace(&mut self.backing, Backing::Nothing),
            users: sharing.users,
        }
        .run();
    }
}

/// Dropped memory, on its way back to where it came from.
pub(super) struct Release {
    address: u64,
    bytes: usize,
    device: Device,
    backing: Backing,
    users: SmallVec<[User; 1]>,
}

impl Release {
    pub(super) fn run(mut self) {
        if let Backing::Heap(heap) = &self.backing {
            // The heap's own stream reuses the block in program order, recorded or not.
            self.users.retain(|user| !heap.serves(&user.timeline));
            if self.users.is_empty() {
                return heap.free(self.address, self.bytes);
            }
        }
        if let Some(user) = self.users.iter().find(|user| user.is_pending()) {
            let (timeline, stamp) = (user.timeline.clone(), user.stamp);
            return timeline.hold(stamp, self);
        }
        if self.bytes > 0 {
            self.device.clone().retire(|_| self.free());
        }
    }

    fn free(self) -> Result<()> {
        let mut timelines = self.users.iter().map(|user| &user.timeline);
        let home = match &self.backing {
            Backing::Pool => (timelines.clone()).find(|timeline| timeline.device == self.device),
            Backing::Heap(heap) => heap.timeline(),
            Backing::Nothing | Backing::Host { .. } => None,
        };
        let ordered = timelines.try_for_each(|timeline| {
            let ordered = match home {
                Some(home) if home.id == timeline.id => Ok(()),
                Some(home) => home.follow(timeline, None),
                None => timeline.drain(),
            };
            ordered.or_else(|_| timeline.device.synchronize())
        });
        match &self.backing {
            Backing::Pool => self.free_to_pool(home)?,
            Backing::Heap(heap) => heap.free(self.address, self.bytes),
            Backing::Nothing | Backing::Host { .. } => {}
        }
        ordered
    }

    fn free_to_pool(&self, home: Option<&Arc<Timeline>>) -> Result<()> {
        let queued = home.map(|home| {
            // SAFETY: the allocation is gone, and this stream follows its every use.
            home.with_stream(|driver, raw| Ok(unsafe { driver.cuMemFreeAsync(self.address, raw) }?))
        });
        match queued {
            Some(Ok(Some(()))) => return Ok(()),
            Some(Err(_)) => self.device.synchronize()?,
            Some(Ok(None)) | None => {}
        }
        // SAFETY: the allocation is gone, and its every use has finished.
        Ok(unsafe { self.device.driver().cuMemFree_v2(self.address) }?)
    }
}
