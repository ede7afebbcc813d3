//! `check` on functions, structs, enums and constants: each fault, and its right twin.

use cuda_abi::check::Level;

use crate::{assert_clean, assert_fault, assert_unresolved, check};

fn linked(functions: &str) -> String {
    format!(
        r#"use std::ffi::*;
        type CUstream = *mut c_void;
        type CUgraphExec = *mut c_void;
        unsafe extern "C" {{ {functions} }}"#
    )
}

#[test]
fn a_signature_may_be_spelled_in_any_way_that_passes_the_same_bits() {
    for function in [
        "fn cuMemAlloc_v2(p: *mut u64, n: usize) -> i32;",
        "fn cuMemAlloc_v2(p: &mut *mut c_void, n: libc::size_t) -> c_uint;",
        "fn cuMemAlloc_v2(p: Option<core::ptr::NonNull<usize>>, n: libc::uint64_t) -> u32;",
        "pub safe fn cuInit(flags: std::os::raw::c_uint) -> u32;",
        r#"#[link_name = "cuMemFree_v2"] fn free(p: u64) -> u32;"#,
        "fn cuStreamSynchronize_ptsz(stream: CUstream) -> u32;",
        "fn cuCtxCreate_v2(context: *mut *mut c_void, flags: u32, device: i32) -> u32;",
        r#"fn cuLaunchHostFunc(s: CUstream, f: Option<extern "C" fn(*mut u8)>, d: *mut u8) -> u32;"#,
        "fn cudaGetErrorString(error: i32) -> *const c_char;",
    ] {
        assert_clean(&linked(function));
    }
}

#[test]
fn each_fault_in_a_signature_is_named() {
    for (function, phrase) in [
        ("cuInit() -> u32", "0 arguments, where the header has 1"),
        ("cuInit(flags: u64) -> u32", "the header has `c_uint`"),
        ("cuInit(flags: f32) -> u32", "the header has `c_uint`"),
        ("cuInit(flags: u32)", "the header has `CUresult`"),
        ("cuInit(flags: u32, ...) -> u32", "variadic"),
        (
            "cuStreamCreate(stream: CUstream, flags: u32) -> u32",
            "`*mut CUstream`",
        ),
        ("cuStreamQuery(stream: *mut CUstream) -> u32", "`CUstream`"),
        (
            "cuGraphLaunch(a: CUstream, b: CUgraphExec) -> u32",
            "swapped with argument 2",
        ),
        (
            "cuMemcpyDtoD_v2(src: u64, dst: u64, n: usize) -> u32",
            "swapped with argument 2",
        ),
        (
            "cuMemcpyHtoD_v2(a: *const u8, b: u64, n: usize) -> u32",
            "swapped with argument 2",
        ),
        (
            "cuModuleLoad(module: *mut *mut u8, path: &str) -> u32",
            "wide pointer",
        ),
        (
            "cuMemGetInfo(free: *mut usize, total: *mut usize) -> u32",
            "cuMemGetInfo_v2\"]",
        ),
        ("cuMemFree_v7(p: u64) -> u32", "exports no `cuMemFree_v7`"),
        (
            r#"cuLaunchHostFunc(s: CUstream, f: fn(*mut u8), d: *mut u8) -> u32"#,
            "without `extern",
        ),
    ] {
        let (name, _) = function.split_once('(').unwrap();
        assert_fault(&linked(&format!("fn {function};")), name, phrase);
    }
}

#[test]
fn the_symbol_is_judged_and_not_the_rust_name() {
    let old = r#"#[link_name = "cuMemFree"] fn cuMemFree_v2(p: u64) -> u32;"#;
    assert_fault(&linked(old), "cuMemFree", "prototype of `cuMemFree_v2`");
}

#[test]
fn a_retired_symbol_with_its_own_prototype_is_a_warning() {
    let report = check(&linked("fn cuStreamDestroy(stream: CUstream) -> u32;"));
    assert_eq!(report.findings[0].level, Level::Warning);
    assert!(report.findings[0].fix.contains("cuStreamDestroy_v2"));
}

#[test]
fn types_are_followed_through_modules_aliases_and_newtypes() {
    let source = r#"
        mod raw {
            pub mod handles {
                #[repr(C)] pub struct Opaque { _private: [u8; 0] }
                #[repr(transparent)] pub struct Stream(std::marker::PhantomData<u8>, *mut Opaque);
                pub enum Never {}
                pub type Event = *mut Never;
            }
            pub use self::handles::*;
            pub use std::os::raw::{self as c, WIDTH as Flags};
        }
        mod api {
            use super::raw::{Stream as S, c, *};
            extern "C" { fn cuStreamWaitEvent(s: S, e: Event, f: crate::raw::Flags) -> c::c_int; }
        }"#;
    assert_clean(&source.replace("WIDTH", "c_uint"));
    assert_fault(
        &source.replace("WIDTH", "c_ushort"),
        "cuStreamWaitEvent",
        "`c_uint`",
    );
}

const MEMSET: &str =
    "dst: u64, pitch: usize, value: u32, element_size: u32, width: usize, height: usize";

#[test]
fn a_struct_is_matched_by_any_usual_spelling_of_its_name() {
    for name in [
        "CUDA_MEMSET_NODE_PARAMS",
        "CUDA_MEMSET_NODE_PARAMS_st",
        "CudaMemsetNodeParams",
        "CuMemsetNodeParams",
        "MemsetNodeParams",
    ] {
        let source = format!("#[repr(C)] struct {name} {{ {MEMSET} }}");
        assert_clean(&source);
        assert_fault(
            &source.replace(", height: usize", ""),
            "CUDA_MEMSET_NODE_PARAMS_st",
            "lacks `height",
        );
    }
}

#[test]
fn each_fault_in_a_struct_is_found_through_the_function_that_takes_it() {
    let source = format!(
        r#"#[repr(C)] struct Fill {{ {MEMSET} }}
        extern "C" {{ fn cuGraphMemsetNodeSetParams(node: *mut u8, fill: &Fill) -> u32; }}"#
    );
    assert_clean(&source);
    for (right, wrong, phrase) in [
        ("element_size: u32, ", "", "lacks `elementSize"),
        (
            "width: usize, height: usize",
            "height: usize, width: usize",
            "at byte 24, where the header has it at 32",
        ),
        (
            "pitch: usize",
            "pitch: u32, padding: u32",
            "the header has `usize`",
        ),
        ("value: u32", "colour: f32", "no such field at byte 16"),
        ("repr(C)", "repr(C, packed(4))", "aligned to 4"),
        ("#[repr(C)]", "", "has no `#[repr(C)]`"),
    ] {
        assert_fault(
            &source.replace(right, wrong),
            "CUDA_MEMSET_NODE_PARAMS_st",
            phrase,
        );
    }
}

#[test]
fn a_union_may_be_one_member_and_padding_or_plain_bytes() {
    for value in [
        "value: Value",
        "value: [u64; 8]",
        "cluster: [u32; 3], _pad: [u32; 13], _align: [u64; 0]",
    ] {
        assert_clean(&format!(
            "const WORDS: usize = 64 / std::mem::size_of::<u64>();
            #[repr(C)] union Value {{ cooperative: i32, dim: Dim, pad: [u64; WORDS] }}
            #[repr(C)] struct Dim {{ x: u32, y: u32, z: u32 }}
            #[repr(C)] struct CUlaunchAttribute {{ id: u32, _pad0: u32, {value} }}"
        ));
    }
}

#[test]
fn a_struct_inside_another_is_checked_too() {
    let source = "#[repr(C)] struct Place { id: i32, r#type: u32 }
        #[repr(C)] struct CUmemAccessDesc { location: Place, flags: u32 }";
    assert_fault(
        source,
        "CUmemLocation_st",
        "at byte 0, where the header has it at 4",
    );
}

#[test]
fn a_name_that_both_apis_have_goes_by_the_functions_beside_it() {
    let params = "#[repr(C)] struct CudaKernelNodeParams {
        func: *mut u8, grid_dim: [u32; 3], block_dim: [u32; 3], shared: u32, args: *mut *mut u8, extra: *mut *mut u8 }";
    assert_clean(&format!(
        r#"{params} extern "C" {{ fn cudaDeviceSynchronize() -> u32; }}"#
    ));
    assert_fault(params, "CUDA_KERNEL_NODE_PARAMS_v2_st", "lacks `ctx");
}

#[test]
fn a_fault_is_found_beside_types_from_another_crate() {
    let source = "use cudarc::driver::sys::*;
        #[repr(C)] struct CudaConditionalNodeParams {
            handle: CUgraphConditionalHandle, kind: u32, size: u32, bodies: *mut CUgraph, ctx: CUcontext }";
    assert_unresolved(source, "CUcontext", "taken to be the header's");
    assert_fault(
        &source.replace(", ctx: CUcontext", ""),
        "CUDA_CONDITIONAL_NODE_PARAMS",
        "lacks `ctx",
    );
}

#[test]
fn enums_are_matched_by_name_or_by_use() {
    let named = "#[repr(C)] enum CudaMemcpyKind { HostToHost, HostToDevice, DeviceToHost }";
    assert_clean(named);
    assert_fault(
        &named.replace("HostToHost, ", ""),
        "cudaMemcpyKind",
        "`HostToDevice = 1`",
    );
    let used = r#"#[repr(u32)] enum Status { Success, NotReady = 600 } extern "C" { fn cuInit(f: u32) -> Status; }"#;
    assert_clean(used);
    assert_fault(
        &used.replace("600", "34"),
        "cudaError_enum",
        "`CUDA_ERROR_NOT_READY` is 600",
    );
    assert_fault(
        "#[repr(u8)] enum CUlimit { CU_LIMIT_STACK_SIZE }",
        "CUlimit_enum",
        "a C enum has 4",
    );
}

#[test]
fn constants_are_evaluated() {
    for (constant, name) in [
        (
            "const BIT: u32 = 1; const CU_EVENT_DISABLE_TIMING: u32 = (BIT << N) as u32;",
            "CU_EVENT_DISABLE_TIMING",
        ),
        (
            "struct Flags(u32); impl Flags { const CU_STREAM_NON_BLOCKING: Self = Self(N); }",
            "CU_STREAM_NON_BLOCKING",
        ),
        (
            "const CUDA_MEMCPY_HOST_TO_DEVICE: i32 = N;",
            "CUDA_MEMCPY_HOST_TO_DEVICE",
        ),
        (
            "const cudaError_enum_CUDA_ERROR_INVALID_VALUE: u32 = N;",
            "cudaError_enum_CUDA_ERROR_INVALID_VALUE",
        ),
        (
            "const CU_STREAM_LEGACY: *mut u8 = N as *mut u8;",
            "CU_STREAM_LEGACY",
        ),
    ] {
        let with = |value: &str| {
            constant
                .replace(" N", &format!(" {value}"))
                .replace("(N", &format!("({value}"))
        };
        assert_clean(&with("1"));
        assert_fault(&with("3"), name, "give it the value");
    }
}

#[test]
fn an_alias_with_a_typedefs_name_is_checked() {
    assert_fault("type CUdeviceptr = u32;", "CUdeviceptr", "`c_ulonglong`");
}

#[test]
fn what_cannot_be_resolved_is_listed() {
    for (source, item, phrase) in [
        (
            &*linked("fn cuInit(flags: other::Flags) -> u32;"),
            "cuInit",
            "`other::Flags` is defined outside",
        ),
        (
            &linked("fn cuTeleport(stream: CUstream) -> u32;"),
            "cuTeleport",
            "do not declare it",
        ),
        (
            "const CU_STREAM_DEFAULT: u32 = flags();",
            "CU_STREAM_DEFAULT",
            "cannot be evaluated",
        ),
        (
            "const CU_STREAM_SIDEWAYS: u32 = 1;",
            "CU_STREAM_SIDEWAYS",
            "no value",
        ),
        (
            "bitflags! { struct F: u32 { const CU_EVENT_DEFAULT = 0; } }",
            "bitflags!",
            "`CU_EVENT_DEFAULT`",
        ),
        (
            r#"include!(concat!(env!("OUT_DIR"), "/cuda.rs"));"#,
            "include!",
            "generated",
        ),
        (
            "type A = B; type B = A; type CUdevice = A;",
            "CUdevice",
            "through itself",
        ),
        (
            "#[repr(C)] struct CUuuid { bytes: CUuuid }",
            "CUuuid_st",
            "contains itself",
        ),
    ] {
        assert_unresolved(source, item, phrase);
    }
}

#[test]
fn a_programs_own_declarations_are_left_alone() {
    let report = check(
        r#"extern "C" { fn cublasCreate_v2(handle: u8); fn launch(n: i32); }
        #[repr(C)] struct LaunchConfig { rows: u32 }
        struct CudaLaunchConfig { rows: u32 }
        #[repr(C)] struct cuLaunch_params_st { f: *mut u8 }
        #[repr(C)] struct CUDA_MEMCPY2D_v1_st { dummy: i32 }
        enum CudaError { OutOfMemory }"#,
    );
    assert!(
        report.findings.is_empty() && report.unresolved.is_empty(),
        "{report:?}"
    );
}
