//! Graphs as the driver has them: nodes and edges, with no knowledge of memory.

use std::{fmt, ptr, slice};

use smallvec::SmallVec;

use super::work::launch_attributes;
use super::{Capture, Device, Handle, Stream, Work, output};
use crate::sys::{self, CUgraphConditionalNodeType, CUgraphNodeType};
use crate::{Error, Result};

/// A graph built by hand or by capture.
#[doc(alias = "CUgraph")]
pub struct RawGraph {
    device: Device,
    raw: Handle<sys::CUgraph_st>,
    /// A conditional's body belongs to its node.
    owned: bool,
}

/// A node of a [`RawGraph`].
#[derive(Clone, Copy, Debug)]
#[doc(alias = "CUgraphNode")]
pub struct Node(Handle<sys::CUgraphNode_st>);

impl Node {
    /// The driver's handle, valid while its graph lives.
    pub fn raw(self) -> sys::CUgraphNode {
        self.0.get()
    }
}

/// An edge into a new node.
#[derive(Clone, Copy)]
pub(crate) struct Dependency {
    pub(crate) node: Node,
    pub(crate) programmatic: bool,
}

impl From<Node> for Dependency {
    fn from(node: Node) -> Self {
        let programmatic = false;
        Self { node, programmatic }
    }
}

/// The kinds of conditional node, with the values of `CUgraphConditionalNodeType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    If = 0,
    While = 1,
    Switch = 2,
}

impl RawGraph {
    /// An empty graph.
    #[doc(alias = "cuGraphCreate")]
    pub fn new(device: &Device) -> Result<Self> {
        let driver = device.bind()?;
        // SAFETY: the call writes the handle of a graph that nothing else owns.
        unsafe {
            Ok(Self::from_raw(
                device,
                output(|raw| driver.cuGraphCreate(raw, 0))?,
            ))
        }
    }

    /// Takes a graph over.
    ///
    /// # Safety
    /// `raw` is a live graph for `device`, which nothing else will destroy.
    pub unsafe fn from_raw(device: &Device, raw: sys::CUgraph) -> Self {
        Self {
            device: device.clone(),
            raw: Handle(raw),
            owned: true,
        }
    }

    /// The driver's handle, valid while `self` lives.
    pub fn raw(&self) -> sys::CUgraph {
        self.raw.get()
    }

    /// The device that the graph is for.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Adds a WHILE node, whose body is what `body` launches on the stream that it is given.
    ///
    /// The condition is true at the start of every launch. The loop runs until a kernel passes the
    /// handle, `body`'s second argument, to `cudaGraphSetConditional` with 0.
    ///
    /// # Errors
    /// If `body` fails or captures nothing. The node is then removed, but its handle cannot be, so
    /// the driver may refuse to instantiate this graph.
    ///
    /// # Safety
    /// `after` are nodes of this graph. `body` does not keep the stream, and what it launches ends
    /// the loop.
    #[doc(alias("cuStreamBeginCaptureToGraph", "CUDA_CONDITIONAL_NODE_PARAMS"))]
    pub unsafe fn add_while(
        &mut self,
        after: &[Node],
        body: impl FnOnce(sys::CUstream, sys::CUgraphConditionalHandle) -> Result<()>,
    ) -> Result<Node> {
        let after: Vec<_> = after.iter().copied().map(Dependency::from).collect();
        let handle = self.new_condition(true)?;
        // SAFETY: the caller vouches for the nodes, and the body is used only while `self` lives.
        let (node, bodies) = unsafe { self.add_conditional(&after, handle, Form::While, 1) }?;
        let (device, graph) = (&self.device, bodies[0].raw());
        let filled = device.with_capture_stream(|stream| {
            // SAFETY: the stream is private, and the graph is live.
            let capture = unsafe { Capture::begin_into(device, stream, Some(graph)) }?;
            body(stream, handle)?;
            capture.finish()?;
            let driver = device.bind()?;
            // SAFETY: with no array, the call writes one count.
            match output(|count| unsafe { driver.cuGraphGetNodes(graph, ptr::null_mut(), count) })?
            {
                0 => Err(Error::ControlFlow {
                    problem: "the loop's body is empty; launch on the stream that it is given"
                        .into(),
                }),
                _ => Ok(node),
            }
        });
        if filled.is_err() {
            // SAFETY: the node is this graph's, and its handle is not returned.
            _ = unsafe { device.driver().cuGraphDestroyNode(node.raw()) };
        }
        filled
    }

    /// Makes the graph ready to launch.
    #[doc(alias = "cuGraphInstantiateWithFlags")]
    pub fn instantiate(&self) -> Result<RawExec> {
        let driver = self.device.bind()?;
        // SAFETY: the graph is live, and the call writes one handle.
        let raw = output(|raw| unsafe { driver.cuGraphInstantiateWithFlags(raw, self.raw(), 0) })?;
        let (device, raw) = (self.device.clone(), Handle(raw));
        Ok(RawExec { device, raw })
    }

    /// # Safety
    /// Here and in the other `add_` functions, `after` are nodes of this graph.
    pub(crate) unsafe fn add_work(&mut self, after: &[Dependency], work: Work<'_>) -> Result<Node> {
        let device = self.device.clone();
        work.with_node_params(&device, |params| {
            // SAFETY: the parameters are valid for this call.
            let node = unsafe { self.add(after, params) }?;
            if let Work::Launch { config, .. } = work {
                for sys::CUlaunchAttribute { id, value, .. } in launch_attributes(&config) {
                    // SAFETY: the node is a kernel's, and the value is of the kind that `id` names.
                    unsafe {
                        device
                            .driver()
                            .cuGraphKernelNodeSetAttribute(node.raw(), id, &value)
                    }?;
                }
            }
            Ok(node)
        })
    }

    /// Adds a copy of `child`.
    pub(crate) unsafe fn add_child(&mut self, after: &[Dependency], child: &Self) -> Result<Node> {
        let mut params = params(CUgraphNodeType::CU_GRAPH_NODE_TYPE_GRAPH);
        params.__bindgen_anon_1.graph.graph = child.raw();
        // SAFETY: the child is live.
        unsafe { self.add(after, &mut params) }
    }

    /// The handle for one conditional node of this graph.
    pub(crate) fn new_condition(&mut self, starts_true: bool) -> Result<u64> {
        let (driver, context) = (self.device.bind()?, self.device.raw_context());
        // Without this flag the value at the start of a launch is undefined.
        let (value, flags) = (starts_true.into(), sys::CU_GRAPH_COND_ASSIGN_DEFAULT);
        // SAFETY: the graph is live, and the call writes one handle.
        output(|handle| unsafe {
            driver.cuGraphConditionalHandleCreate(handle, self.raw(), context, value, flags)
        })
    }

    /// Returns the node and its empty bodies, which must not be used after `self` is dropped.
    pub(crate) unsafe fn add_conditional(
        &mut self,
        after: &[Dependency],
        handle: u64,
        form: Form,
        bodies: usize,
    ) -> Result<(Node, Vec<Self>)> {
        let mut params = params(CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL);
        params.__bindgen_anon_1.conditional.handle = handle;
        params.__bindgen_anon_1.conditional.type_ = CUgraphConditionalNodeType(form as _);
        params.__bindgen_anon_1.conditional.size = bodies as u32;
        params.__bindgen_anon_1.conditional.ctx = self.device.raw_context();
        // SAFETY: the call points `phGraph_out` at an array of its own, with one graph to a body.
        let (node, bodies) = unsafe {
            let node = self.add(after, &mut params)?;
            let array = params.__bindgen_anon_1.conditional.phGraph_out;
            (node, slice::from_raw_parts(array, bodies))
        };
        let borrow = |&raw| Self {
            device: self.device.clone(),
            raw: Handle(raw),
            owned: false,
        };
        Ok((node, bodies.iter().map(borrow).collect()))
    }

    unsafe fn add(
        &mut self,
        after: &[Dependency],
        params: &mut sys::CUgraphNodeParams,
    ) -> Result<Node> {
        let nodes: SmallVec<[_; 8]> = after.iter().map(|edge| edge.node.raw()).collect();
        let edges: SmallVec<[_; 8]> = after.iter().map(Dependency::edge_data).collect();
        let (nodes, edges) = match after {
            [] => (ptr::null(), ptr::null()),
            _ => (nodes.as_ptr(), edges.as_ptr()),
        };
        let driver = self.device.bind()?;
        // SAFETY: both arrays have `after.len()` entries, and the caller vouches for the rest.
        let node = output(|node| unsafe {
            driver.cuGraphAddNode_v2(node, self.raw(), nodes, edges, after.len(), params)
        })?;
        Ok(Node(Handle(node)))
    }
}

fn params(kind: CUgraphNodeType) -> sys::CUgraphNodeParams {
    sys::CUgraphNodeParams {
        type_: kind,
        ..Default::default()
    }
}

impl Dependency {
    fn edge_data(&self) -> sys::CUgraphEdgeData {
        let mut edge = sys::CUgraphEdgeData::default();
        if self.programmatic {
            edge.from_port = sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8;
            edge.type_ = sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.0 as u8;
        }
        edge
    }
}

impl Drop for RawGraph {
    fn drop(&mut self) {
        let raw = self.raw;
        if self.owned {
            // SAFETY: `self` owned the graph, and its instances do not need it.
            (self.device).retire(move |driver| Ok(unsafe { driver.cuGraphDestroy(raw.get()) }?));
        }
    }
}

impl fmt::Debug for RawGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawGraph({:p})", self.raw())
    }
}

/// An instance of a [`RawGraph`], ready to launch. It may be dropped while it runs.
#[derive(Debug)]
#[doc(alias = "CUgraphExec")]
pub struct RawExec {
    device: Device,
    raw: Handle<sys::CUgraphExec_st>,
}

impl RawExec {
    /// The driver's handle, valid while `self` lives.
    pub fn raw(&self) -> sys::CUgraphExec {
        self.raw.get()
    }

    /// Queues one launch.
    ///
    /// # Safety
    /// Every kernel and all the memory that the graph names outlive the launch, and the caller
    /// orders other streams' use of that memory. No other thread is using this instance.
    #[inline]
    #[doc(alias = "cuGraphLaunch")]
    pub unsafe fn launch(&self, stream: &mut Stream) -> Result<()> {
        // SAFETY: both handles are live, and the caller vouches for the rest.
        Ok(unsafe { self.device.bind()?.cuGraphLaunch(self.raw(), stream.raw()) }?)
    }

    /// Does now what the first launch would, so that a lack of memory shows here.
    pub(crate) fn upload(&mut self, stream: &mut Stream) -> Result<()> {
        // SAFETY: both handles are live, and nothing runs.
        Ok(unsafe { self.device.bind()?.cuGraphUpload(self.raw(), stream.raw()) }?)
    }

    /// Changes a node for later launches.
    ///
    /// # Safety
    /// `node` belongs to the live graph that this was made from.
    pub(crate) unsafe fn update(&mut self, node: Node, work: Work<'_>) -> Result<()> {
        let driver = self.device.bind()?;
        // SAFETY: the parameters are valid for this call. A kernel's are `CUDA_KERNEL_NODE_PARAMS`.
        work.with_node_params(&self.device, |params| unsafe {
            let (exec, node) = (self.raw(), node.raw());
            Ok(match work {
                Work::Launch { .. } => {
                    let kernel = (&raw const params.__bindgen_anon_1.kernel).cast();
                    driver.cuGraphExecKernelNodeSetParams_v2(exec, node, kernel)
                }
                _ => driver.cuGraphExecNodeSetParams(exec, node, params),
            }?)
        })
    }
}

static_assertions::assert_eq_size!(
    sys::CUDA_KERNEL_NODE_PARAMS,
    sys::CUDA_KERNEL_NODE_PARAMS_v3
);

impl Drop for RawExec {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: `self` owned the instance, and the driver keeps one that is running.
        (self.device).retire(move |driver| Ok(unsafe { driver.cuGraphExecDestroy(raw.get()) }?));
    }
}
