//! Sets of operations that are closed under "comes before".

/// The most operations that may run side by side. More would only lengthen the graph's launch.
pub(super) const LANES: usize = 8;

/// Each operation runs in a lane, after the one before it there. So a set that includes every
/// ancestor of its members is one number to a lane: one more than the index of its last member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Clock([u32; LANES]);

/// An operation's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) lane: usize,
    pub(super) index: usize,
}

impl Clock {
    pub(super) fn of(place: Place) -> Self {
        let mut clock = Self::default();
        clock.0[place.lane] = place.index as u32 + 1;
        clock
    }

    pub(super) fn join(&mut self, other: &Self) {
        self.0 = std::array::from_fn(|lane| self.0[lane].max(other.0[lane]));
    }

    pub(super) fn contains(&self, place: Place) -> bool {
        self.0[place.lane] > place.index as u32
    }

    pub(super) fn last_in(&self, lane: usize) -> Option<Place> {
        let index = self.0[lane].checked_sub(1)? as usize;
        Some(Place { lane, index })
    }

    /// The last member in each lane.
    pub(super) fn frontier(self) -> impl Iterator<Item = Place> {
        (0..LANES).filter_map(move |lane| self.last_in(lane))
    }
}
