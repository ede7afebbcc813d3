//! A loop's condition and count, in device memory.

use super::carried::{Carried, Visitor};
use super::queue::Queue;
use crate::Result;
use crate::driver::{Buffer, Stream, View, ViewMut};

/// The words of a condition. `decide.ptx` has the same offsets.
pub(super) mod word {
    pub(crate) const FLAG: usize = 0;
    pub(crate) const TRIPS: usize = 1;
    pub(crate) const REACHED_BOUND: usize = 2;
    /// Whether there is another trip.
    pub(crate) const GO: usize = 3;
    /// Whether the trips so far are odd.
    pub(crate) const ODD: usize = 4;
    pub(crate) const COUNT: usize = 5;
}

/// The flag that [`Queue::repeat_while`] tests, and the record of how its last loop went.
#[derive(Debug)]
pub struct Condition {
    pub(super) words: Buffer<u32>,
}

/// How a loop ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// How often the body ran.
    pub trips: u32,
    /// Whether the bound stopped it, with the flag still set.
    pub reached_bound: bool,
}

impl Condition {
    /// A condition whose flag is `initial`. Any value but 0 is true.
    pub fn new(stream: &mut Stream, initial: u32) -> Result<Self> {
        let mut words = [0; word::COUNT];
        words[word::FLAG] = initial;
        let words = stream.upload(&words)?.named("condition");
        Ok(Self { words })
    }

    /// The flag, as one element for a kernel to read or for a branch to test.
    pub fn flag(&self) -> View<'_, u32> {
        self.words.slice(word::FLAG..=word::FLAG)
    }

    /// The flag, as one element for a kernel to write.
    pub fn flag_mut(&mut self) -> ViewMut<'_, u32> {
        self.words.slice_mut(word::FLAG..=word::FLAG)
    }

    /// Sets the flag.
    pub fn set(&mut self, q: &mut Queue<'_>, flag: u32) -> Result<()> {
        q.fill(self.flag_mut(), flag)
    }

    /// How the last loop on this condition ended. It is a host read, and waits for that loop.
    pub fn outcome(&self, q: &mut Queue<'_>) -> Result<Outcome> {
        let words = q.read(&self.words)?;
        Ok(Outcome {
            trips: words[word::TRIPS],
            reached_bound: words[word::REACHED_BOUND] != 0,
        })
    }
}

// SAFETY: it owns its words.
unsafe impl Carried for Condition {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.fixed(&self.words.allocation);
    }
}
