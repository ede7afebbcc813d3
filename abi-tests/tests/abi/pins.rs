//! What the wrappers rely on, written by hand, so that no generator can be wrong about it.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use cuda_replay::sys::*;

/// Pins a struct's size and alignment, and each field's offset and type.
macro_rules! pin {
    ($record:ident, $size:literal bytes, align $align:literal { $($field:ident at $offset:literal: $ty:ty,)* }) => {
        assert_eq!((size_of::<$record>(), align_of::<$record>()), ($size, $align), stringify!($record));
        $(
            assert_eq!(offset_of!($record, $field), $offset, stringify!($record.$field));
            let _: fn(&$record) -> &$ty = |record| &record.$field;
        )*
    };
}

/// Pins a function's symbol, its arguments, and the release that introduced that ABI.
macro_rules! pin_functions {
    ($($since:literal $symbol:ident($($ty:ty),*);)*) => {$(
        let _: unsafe fn(&Driver, $($ty),*) -> Result<(), CallError> = Driver::$symbol;
        let function = FUNCTIONS.iter().find(|function| function.symbol == stringify!($symbol));
        assert_eq!(function.map(|function| function.since), Some($since), stringify!($symbol));
    )*};
}

#[test]
fn a_conditional_node_has_its_context() {
    pin!(CUDA_CONDITIONAL_NODE_PARAMS, 32 bytes, align 8 {
        handle at 0: u64,
        type_ at 8: CUgraphConditionalNodeType,
        size at 12: c_uint,
        phGraph_out at 16: *mut CUgraph,
        ctx at 24: CUcontext,
    });
    assert_eq!(CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_IF.0, 0);
    assert_eq!(CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_WHILE.0, 1);
    assert_eq!(CU_GRAPH_COND_ASSIGN_DEFAULT, 1);
}

#[test]
fn graph_calls_take_these_arguments() {
    pin_functions! {
        12030 cuGraphAddNode_v2(*mut CUgraphNode, CUgraph, *const CUgraphNode, *const CUgraphEdgeData, usize, *mut CUgraphNodeParams);
        12030 cuGraphConditionalHandleCreate(*mut u64, CUgraph, CUcontext, c_uint, c_uint);
        12030 cuStreamBeginCaptureToGraph(CUstream, CUgraph, *const CUgraphNode, *const CUgraphEdgeData, usize, CUstreamCaptureMode);
        12030 cuGraphGetEdges_v2(CUgraph, *mut CUgraphNode, *mut CUgraphNode, *mut CUgraphEdgeData, *mut usize);
        12020 cuGraphExecNodeSetParams(CUgraphExec, CUgraphNode, *mut CUgraphNodeParams);
        12000 cuGraphExecKernelNodeSetParams_v2(CUgraphExec, CUgraphNode, *const CUDA_KERNEL_NODE_PARAMS);
        12000 cuGraphKernelNodeGetParams_v2(CUgraphNode, *mut CUDA_KERNEL_NODE_PARAMS);
        11040 cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
        10010 cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
        10000 cuGraphGetNodes(CUgraph, *mut CUgraphNode, *mut usize);
        10000 cuGraphLaunch(CUgraphExec, CUstream);
    }
}

#[test]
fn launches_and_memory_take_these_arguments() {
    pin_functions! {
        12040 cuFuncGetParamInfo(CUfunction, usize, *mut usize, *mut usize);
        11060 cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
        11020 cuMemAllocAsync(*mut u64, usize, CUstream);
        10020 cuMemMap(u64, usize, usize, u64, u64);
        4000 cuMemcpyAsync(u64, u64, usize, CUstream);
        3020 cuMemGetInfo_v2(*mut usize, *mut usize);
        2000 cuDeviceGetName(*mut c_char, c_int, c_int);
    }
}

#[test]
fn a_nodes_parameters_are_a_tag_and_a_padded_union() {
    pin!(CUgraphNodeParams, 256 bytes, align 8 {
        type_ at 0: CUgraphNodeType,
        reserved2 at 248: i64,
    });
    assert_eq!(offset_of!(CUgraphNodeParams, __bindgen_anon_1), 16);
    pin!(CUDA_MEMSET_NODE_PARAMS_v2, 48 bytes, align 8 {
        dst at 0: u64,
        value at 16: c_uint,
        elementSize at 20: c_uint,
        width at 24: usize,
        ctx at 40: CUcontext,
    });
    pin!(CUDA_MEMCPY_NODE_PARAMS, 216 bytes, align 8 {
        copyCtx at 8: CUcontext,
        copyParams at 16: CUDA_MEMCPY3D,
    });
    assert_eq!(CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL.0, 13);
}

#[test]
fn a_kernel_nodes_parameters_can_be_passed_to_a_patch() {
    macro_rules! pin_launch {
        ($($record:ident),*) => {$(
            pin!($record, 72 bytes, align 8 {
                func at 0: CUfunction,
                gridDimX at 8: c_uint,
                gridDimY at 12: c_uint,
                gridDimZ at 16: c_uint,
                blockDimX at 20: c_uint,
                blockDimY at 24: c_uint,
                blockDimZ at 28: c_uint,
                sharedMemBytes at 32: c_uint,
                kernelParams at 40: *mut *mut c_void,
                extra at 48: *mut *mut c_void,
                kern at 56: CUkernel,
                ctx at 64: CUcontext,
            });
        )*};
    }
    pin_launch!(CUDA_KERNEL_NODE_PARAMS_v3, CUDA_KERNEL_NODE_PARAMS);
}

#[test]
fn an_edge_is_eight_bytes() {
    pin!(CUgraphEdgeData, 8 bytes, align 1 {
        from_port at 0: u8,
        to_port at 1: u8,
        type_ at 2: u8,
    });
    assert_eq!(CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 1);
    assert_eq!(
        CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.0,
        1
    );
}

#[test]
fn launch_attributes_and_locations_keep_their_layouts() {
    pin!(CUlaunchAttribute, 72 bytes, align 8 {
        id at 0: CUlaunchAttributeID,
        value at 8: CUlaunchAttributeValue,
    });
    pin!(CUlaunchConfig, 56 bytes, align 8 {
        hStream at 32: CUstream,
        attrs at 40: *mut CUlaunchAttribute,
        numAttrs at 48: c_uint,
    });
    pin!(CUmemLocation, 8 bytes, align 4 {
        type_ at 0: CUmemLocationType,
    });
}
