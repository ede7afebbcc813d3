//! One node of a graph that other code captured, as plain data.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::{fmt, ptr, slice};

use smallvec::SmallVec;

use crate::Result;
use crate::driver::output;
use crate::sys::{self, CUgraphNode, CUgraphNodeType as Type, CUmemorytype, Driver};

/// What a node does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    /// The function's handle and name.
    Kernel(usize, String),
    Copy {
        /// Whether the source, and whether the destination, is host memory.
        host: [bool; 2],
    },
    Fill,
    Empty,
    Allocate,
    Free,
    Conditional,
    /// An event, a host function or the like, which no loop body may hold.
    Synchronize(&'static str),
}

/// What an operand is to its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Parameter(usize),
    Grid,
    Block,
    SharedMemory,
    Source,
    Destination,
    /// The bytes from an address to the end of what the node touches there.
    Extent,
    /// What a fill writes.
    Pattern,
    /// The layout of a copy or a fill of several rows.
    Rows,
}

/// A value that was baked into a node.
#[derive(Clone, Debug)]
pub struct Operand {
    pub role: Role,
    pub bytes: SmallVec<[u8; 16]>,
}

/// Eight bytes of an operand that may be an address.
#[derive(Clone, Copy, Debug)]
pub struct Word {
    pub role: Role,
    /// Where it lies in a larger parameter, such as a struct.
    pub offset: Option<usize>,
    pub value: u64,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub work: Work,
    pub operands: Vec<Operand>,
}

impl Work {
    /// Whether it is a kernel, a copy or a fill.
    pub fn is_device_work(&self) -> bool {
        matches!(self, Self::Kernel(..) | Self::Copy { .. } | Self::Fill)
    }
}

impl Word {
    /// No allocation lies outside this range, so a word outside it is a number.
    pub fn may_be_address(&self) -> bool {
        (1 << 32..1 << 57).contains(&self.value)
    }
}

impl Operand {
    fn new<T: bytemuck::Pod>(role: Role, value: T) -> Self {
        let bytes = bytemuck::bytes_of(&value).into();
        Self { role, bytes }
    }

    pub fn words(&self) -> impl Iterator<Item = Word> {
        let bytes = match self.role {
            Role::Parameter(_) | Role::Source | Role::Destination => &self.bytes[..],
            _ => &[],
        };
        bytes.chunks_exact(8).enumerate().map(|(index, word)| Word {
            role: self.role,
            offset: (bytes.len() > 8).then_some(8 * index),
            value: bytemuck::pod_read_unaligned(word),
        })
    }
}

impl Node {
    pub const EMPTY: Self = Self::bare(Work::Empty);

    const fn bare(work: Work) -> Self {
        let operands = Vec::new();
        Self { work, operands }
    }

    /// Reads a node of the given type, other than a child graph.
    ///
    /// # Safety
    /// `raw` is a live node, and the modules of its graph's kernels are loaded.
    pub unsafe fn read(driver: &Driver, raw: CUgraphNode, kind: Type) -> Result<Self> {
        let synchronize = |what| Ok(Self::bare(Work::Synchronize(what)));
        // SAFETY: the caller's promise, and each reader gets the type of node that it is for.
        unsafe {
            match kind {
                Type::CU_GRAPH_NODE_TYPE_KERNEL => read_kernel(driver, raw),
                Type::CU_GRAPH_NODE_TYPE_MEMCPY => read_copy(driver, raw),
                Type::CU_GRAPH_NODE_TYPE_MEMSET => read_fill(driver, raw),
                Type::CU_GRAPH_NODE_TYPE_MEM_ALLOC => read_allocation(driver, raw),
                Type::CU_GRAPH_NODE_TYPE_MEM_FREE => read_free(driver, raw),
                Type::CU_GRAPH_NODE_TYPE_EMPTY => Ok(Self::EMPTY),
                Type::CU_GRAPH_NODE_TYPE_CONDITIONAL => Ok(Self::bare(Work::Conditional)),
                Type::CU_GRAPH_NODE_TYPE_HOST => synchronize("a host function"),
                Type::CU_GRAPH_NODE_TYPE_EVENT_RECORD => synchronize("an event record"),
                Type::CU_GRAPH_NODE_TYPE_WAIT_EVENT => synchronize("an event wait"),
                _ => synchronize("a semaphore or a stream memory operation"),
            }
        }
    }

    pub fn words(&self) -> impl Iterator<Item = Word> {
        self.operands.iter().flat_map(Operand::words)
    }

    /// Whether a copy or a fill touches all of its ranges, rather than rows within them.
    pub fn is_contiguous(&self) -> bool {
        self.operands.iter().all(|o| o.role != Role::Rows)
    }

    /// The addresses that a copy, a fill or an allocation covers at its source or destination.
    pub fn range(&self, role: Role) -> Option<Range<u64>> {
        let at = self.operands.iter().position(|o| o.role == role)?;
        let number = |operand: &Operand| bytemuck::try_pod_read_unaligned(&operand.bytes).ok();
        let extent = self.operands.get(at + 1).filter(|o| o.role == Role::Extent);
        let start: u64 = number(&self.operands[at])?;
        Some(start..start + number(extent?)?)
    }
}

fn place(role: Role, address: u64, extent: usize) -> [Operand; 2] {
    [
        Operand::new(role, address),
        Operand::new(Role::Extent, extent as u64),
    ]
}

unsafe fn read_kernel(driver: &Driver, raw: CUgraphNode) -> Result<Node> {
    // SAFETY: the node is a live kernel node. It owns its arguments, whose sizes its function gives.
    unsafe {
        let p: sys::CUDA_KERNEL_NODE_PARAMS =
            output(|out| driver.cuGraphKernelNodeGetParams_v2(raw, out))?;
        let function = match p.func.is_null() {
            true => output(|out| driver.cuKernelGetFunction(out, p.kern))?,
            false => p.func,
        };
        let name = CStr::from_ptr(output(|out| driver.cuFuncGetName(out, function))?);
        let mut operands = vec![
            Operand::new(Role::Grid, [p.gridDimX, p.gridDimY, p.gridDimZ]),
            Operand::new(Role::Block, [p.blockDimX, p.blockDimY, p.blockDimZ]),
            Operand::new(Role::SharedMemory, p.sharedMemBytes),
        ];
        let packed = packed_arguments(p.extra);
        let (mut offset, mut size) = (0, 0);
        for index in 0.. {
            if (driver.cuFuncGetParamInfo(function, index, &mut offset, &mut size)).is_err() {
                break;
            }
            let bytes = match p.kernelParams.is_null() {
                true => &packed[offset.min(packed.len())..packed.len().min(offset + size)],
                false => slice::from_raw_parts(p.kernelParams.add(index).read().cast(), size),
            };
            operands.push(Operand {
                role: Role::Parameter(index),
                bytes: bytes.into(),
            });
        }
        let work = Work::Kernel(function as usize, name.to_string_lossy().into_owned());
        Ok(Node { work, operands })
    }
}

/// The argument buffer in a launch's `extra` list, as cuBLAS passes it.
unsafe fn packed_arguments<'a>(mut extra: *const *mut c_void) -> &'a [u8] {
    let (mut start, mut size) = (ptr::null_mut::<u8>(), 0);
    // SAFETY: the list is null, or pairs of a key and its value that end with a null key.
    unsafe {
        while !extra.is_null() && !(*extra).is_null() {
            let (key, value) = (*extra as usize, *extra.add(1));
            if key == sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize {
                start = value.cast();
            } else if key == sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize {
                size = *value.cast();
            }
            extra = extra.add(2);
        }
        match start.is_null() {
            true => &[],
            false => slice::from_raw_parts(start, size),
        }
    }
}

unsafe fn read_copy(driver: &Driver, raw: CUgraphNode) -> Result<Node> {
    // SAFETY: the node is a live copy node.
    let p = unsafe { output(|out| driver.cuGraphMemcpyNodeGetParams(raw, out)) }?;
    let side = |role, kind, host: u64, device: u64, [x, y, z, pitch, rows]: [usize; 5]| {
        let base = match kind {
            CUmemorytype::CU_MEMORYTYPE_HOST => host,
            CUmemorytype::CU_MEMORYTYPE_ARRAY => return place(role, 0, 0),
            _ => device,
        };
        let row = |y: usize, z: usize| (z * rows + y) * pitch;
        let extent = row(p.Height.max(1) - 1, p.Depth.max(1) - 1) + p.WidthInBytes;
        place(role, base + (row(y, z) + x) as u64, extent)
    };
    let from = [p.srcXInBytes, p.srcY, p.srcZ, p.srcPitch, p.srcHeight];
    let to = [p.dstXInBytes, p.dstY, p.dstZ, p.dstPitch, p.dstHeight];
    let (from_host, to_host) = (p.srcHost as u64, p.dstHost as u64);
    let mut operands = [
        side(Role::Source, p.srcMemoryType, from_host, p.srcDevice, from),
        side(Role::Destination, p.dstMemoryType, to_host, p.dstDevice, to),
    ]
    .concat();
    if p.Height > 1 || p.Depth > 1 {
        let layout = [p.WidthInBytes, p.Height, p.Depth, p.srcPitch, p.dstPitch];
        operands.push(Operand::new(Role::Rows, layout));
    }
    let host =
        [p.srcMemoryType, p.dstMemoryType].map(|kind| kind == CUmemorytype::CU_MEMORYTYPE_HOST);
    let work = Work::Copy { host };
    Ok(Node { work, operands })
}

unsafe fn read_fill(driver: &Driver, raw: CUgraphNode) -> Result<Node> {
    // SAFETY: the node is a live fill node.
    let p = unsafe { output(|out| driver.cuGraphMemsetNodeGetParams(raw, out)) }?;
    let extent = (p.height.max(1) - 1) * p.pitch + p.width * p.elementSize as usize;
    let mut operands = place(Role::Destination, p.dst, extent).to_vec();
    operands.push(Operand::new(Role::Pattern, p.value));
    operands.push(Operand::new(Role::Pattern, p.elementSize));
    if p.height > 1 {
        operands.push(Operand::new(Role::Rows, [p.width, p.height, p.pitch]));
    }
    let work = Work::Fill;
    Ok(Node { work, operands })
}

unsafe fn read_allocation(driver: &Driver, raw: CUgraphNode) -> Result<Node> {
    // SAFETY: the node is a live allocation node.
    let p = unsafe { output(|out| driver.cuGraphMemAllocNodeGetParams(raw, out)) }?;
    let operands = place(Role::Destination, p.dptr, p.bytesize).to_vec();
    let work = Work::Allocate;
    Ok(Node { work, operands })
}

unsafe fn read_free(driver: &Driver, raw: CUgraphNode) -> Result<Node> {
    // SAFETY: the node is a live free node.
    let address = unsafe { output(|out| driver.cuGraphMemFreeNodeGetParams(raw, out)) }?;
    let operands = place(Role::Destination, address, 0).to_vec();
    let work = Work::Free;
    Ok(Node { work, operands })
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Work::Kernel(_, name) => return write!(f, "kernel `{name}`"),
            Work::Copy { .. } => "a copy",
            Work::Fill => "a fill",
            Work::Empty => "an empty node",
            Work::Allocate => "an allocation",
            Work::Free => "a free",
            Work::Conditional => "a conditional",
            Work::Synchronize(what) => what,
        })
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Role::Parameter(index) => return write!(f, "parameter {index}"),
            Role::Grid => "the grid",
            Role::Block => "the block",
            Role::SharedMemory => "the shared memory size",
            Role::Source => "the source",
            Role::Destination => "the destination",
            Role::Extent => "the length",
            Role::Pattern => "the pattern",
            Role::Rows => "the layout of rows",
        })
    }
}

impl fmt::Display for Word {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.offset {
            Some(offset) => write!(f, "byte {offset} of {}", self.role),
            None => write!(f, "{}", self.role),
        }
    }
}
