//! Gives the allocations in a captured graph memory that stays, so that a loop body can hold it.
//!
//! The driver picks a graph allocation's address during the capture, and reuses what the graph has
//! freed. So one more allocation, after every other node and never freed, lands on the addresses
//! that all the others had. One launch with the work disabled makes it real, and a copy of the
//! graph without its allocation nodes then runs in it. No pointer is rewritten, so those in device
//! tables and tensor maps stay right. The reuse is not promised, so it is checked.

use std::cmp::Reverse;
use std::ptr;

use super::node::Work;
use super::snapshot::{Edge, Snapshot};
use crate::driver::{RawGraph, output};
use crate::sys::{self, CUgraphNode};
use crate::{Device, Result, Stream};

/// Graph allocations that no graph frees.
pub struct FixedMemory {
    device: Device,
    addresses: Vec<u64>,
}

impl FixedMemory {
    /// Backs the snapshot's own memory, unless the driver puts the new allocations elsewhere.
    ///
    /// # Safety
    /// The snapshot and the handles are `graph`'s, which has only kernels, copies, fills, empty
    /// nodes, and allocations that it frees. The graph is never launched afterwards.
    pub unsafe fn new(
        graph: &RawGraph,
        snapshot: &Snapshot,
        handles: &[CUgraphNode],
    ) -> Result<Option<Self>> {
        let device = graph.device();
        let driver = device.bind()?;
        let mut ranges = snapshot.own_memory.clone();
        ranges.sort_by_key(|range| Reverse(range.end - range.start));
        let mut last: Vec<_> = snapshot.leaves().map(|leaf| handles[leaf]).collect();
        for range in &ranges {
            let mut params = sys::CUDA_MEM_ALLOC_NODE_PARAMS {
                bytesize: (range.end - range.start) as usize,
                ..Default::default()
            };
            params.poolProps.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            params.poolProps.location = device.location();
            // SAFETY: the dependencies are nodes of this graph.
            last = vec![output(|node| unsafe {
                let (after, count) = (last.as_ptr(), last.len());
                driver.cuGraphAddMemAllocNode(node, graph.raw(), after, count, &mut params)
            })?];
            if params.dptr != range.start {
                return Ok(None);
            }
        }

        let instance = graph.instantiate()?;
        for (node, &handle) in snapshot.nodes.iter().zip(handles) {
            if node.work.is_device_work() {
                // SAFETY: the node belongs to the graph that was instantiated.
                unsafe { driver.cuGraphNodeSetEnabled(instance.raw(), handle, 0) }?;
            }
        }
        let mut stream = Stream::new(device)?;
        // SAFETY: all that is left to run are the allocations and frees.
        unsafe { instance.launch(&mut stream) }?;
        let memory = Self {
            device: device.clone(),
            addresses: ranges.iter().map(|range| range.start).collect(),
        };
        stream.synchronize().map(|()| Some(memory))
    }
}

impl Drop for FixedMemory {
    fn drop(&mut self) {
        let (addresses, ordinal) = (std::mem::take(&mut self.addresses), self.device.ordinal());
        // SAFETY: the device is idle, and no graph that uses the memory is left.
        self.device.retire_when_idle(move |driver| unsafe {
            addresses
                .into_iter()
                .try_for_each(|address| driver.cuMemFree_v2(address))?;
            let device = output(|device| driver.cuDeviceGet(device, ordinal as _))?;
            Ok(driver.cuDeviceGraphMemTrim(device)?)
        });
    }
}

/// Copies the kernels, copies and fills of a graph, with the order and the edges that they had.
///
/// # Safety
/// The handles are the live nodes of the snapshot, and its own memory is backed.
pub unsafe fn copy_work(
    device: &Device,
    snapshot: &Snapshot,
    handles: &[CUgraphNode],
) -> Result<RawGraph> {
    let (graph, driver) = (RawGraph::new(device)?, device.bind()?);
    let mut copies = vec![ptr::null_mut(); handles.len()];
    for (index, edges) in snapshot.edges_between_work() {
        // SAFETY: the caller's promise.
        copies[index] = unsafe { copy_node(&graph, &snapshot.nodes[index].work, handles[index]) }?;
        for Edge { from, data } in edges {
            let (from, to) = (&copies[from], &copies[index]);
            // SAFETY: both nodes are this graph's, and the edge's data suited their originals.
            unsafe { driver.cuGraphAddDependencies_v2(graph.raw(), from, to, &data, 1) }?;
        }
    }
    Ok(graph)
}

unsafe fn copy_node(graph: &RawGraph, work: &Work, original: CUgraphNode) -> Result<CUgraphNode> {
    let (driver, context) = (graph.device().bind()?, graph.device().raw_context());
    let (graph, none) = (graph.raw(), ptr::null());
    // SAFETY: the original is a live node of this kind, and the driver copies its parameters.
    unsafe {
        match work {
            Work::Kernel(..) => {
                let params = output(|to| driver.cuGraphKernelNodeGetParams_v2(original, to))?;
                let copy =
                    output(|to| driver.cuGraphAddKernelNode_v2(to, graph, none, 0, &params))?;
                driver.cuGraphKernelNodeCopyAttributes(copy, original)?;
                Ok(copy)
            }
            Work::Copy { .. } => {
                let params = output(|to| driver.cuGraphMemcpyNodeGetParams(original, to))?;
                output(|to| driver.cuGraphAddMemcpyNode(to, graph, none, 0, &params, context))
            }
            _ => {
                let params = output(|to| driver.cuGraphMemsetNodeGetParams(original, to))?;
                output(|to| driver.cuGraphAddMemsetNode(to, graph, none, 0, &params, context))
            }
        }
    }
}

impl Snapshot {
    /// Each kernel, copy and fill, with its edges led through any other nodes to such nodes.
    fn edges_between_work(&self) -> Vec<(usize, Vec<Edge>)> {
        let mut bridged: Vec<Vec<Edge>> = Vec::with_capacity(self.nodes.len());
        let stays = |node: usize| self.nodes[node].work.is_device_work();
        for incoming in &self.edges {
            let mut edges = Vec::new();
            for edge in incoming {
                match stays(edge.from) {
                    true => edges.push(*edge),
                    false => {
                        edges.extend(bridged[edge.from].iter().map(|e| Edge::ordinary(e.from)))
                    }
                }
            }
            // Of two edges from one node, the ordinary one is the stronger.
            edges.sort_by_key(|edge| (edge.from, edge.data.type_, edge.data.from_port));
            edges.dedup_by_key(|edge| edge.from);
            bridged.push(edges);
        }
        (0..)
            .zip(bridged)
            .filter(|(node, _)| stays(*node))
            .collect()
    }
}
