//! The shape of a launch.

/// A size in up to three dimensions: a `u32`, or a tuple or array of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions([u32; 3]);

impl From<u32> for Dimensions {
    #[inline]
    fn from(x: u32) -> Self {
        Self([x, 1, 1])
    }
}

impl From<(u32, u32)> for Dimensions {
    #[inline]
    fn from((x, y): (u32, u32)) -> Self {
        Self([x, y, 1])
    }
}

impl From<(u32, u32, u32)> for Dimensions {
    #[inline]
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self([x, y, z])
    }
}

impl From<[u32; 3]> for Dimensions {
    #[inline]
    fn from(xyz: [u32; 3]) -> Self {
        Self(xyz)
    }
}

/// The grid, block and attributes of a launch. An empty grid launches nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LaunchConfig {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_memory: u32,
    pub(crate) attributes: Attributes,
}

/// The part of a launch that a built graph cannot change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Attributes {
    /// All zeros for no cluster.
    pub(crate) cluster: [u8; 3],
    pub(crate) cooperative: bool,
}

impl LaunchConfig {
    /// `grid` blocks of `block` threads.
    #[inline]
    pub fn new(grid: impl Into<Dimensions>, block: impl Into<Dimensions>) -> Self {
        Self {
            grid: grid.into().0,
            block: block.into().0,
            shared_memory: 0,
            attributes: Attributes::default(),
        }
    }

    /// Enough blocks of `block` threads for one thread to each element.
    #[inline]
    pub fn linear(elements: usize, block: u32) -> Self {
        // The launch refuses a block of 0, and a grid of `u32::MAX`.
        let blocks = elements.div_ceil(block.max(1) as usize);
        Self::new(u32::try_from(blocks).unwrap_or(u32::MAX), block)
    }

    /// Bytes of dynamic shared memory for each block. Over 48 KiB needs
    /// [`Kernel::allow_shared_memory`](super::Kernel::allow_shared_memory).
    #[inline]
    pub fn shared_memory(mut self, bytes: u32) -> Self {
        self.shared_memory = bytes;
        self
    }

    /// Groups the blocks into clusters of this size, which must divide the grid.
    #[inline]
    pub fn cluster(mut self, blocks: impl Into<Dimensions>) -> Self {
        // The launch refuses a cluster of 255.
        self.attributes.cluster = (blocks.into().0).map(|size| size.try_into().unwrap_or(u8::MAX));
        self
    }

    /// Keeps every block resident at once, so that the whole grid can synchronise.
    #[inline]
    pub fn cooperative(mut self) -> Self {
        self.attributes.cooperative = true;
        self
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.grid.contains(&0)
    }
}
