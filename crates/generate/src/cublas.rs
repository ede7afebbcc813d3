//! The one cuBLAS call that the prompt pass needs, through the foreign door.

use anyhow::Context;
use cuda_replay::sys::CUstream;
use cuda_replay::{Arg, Device, Error, Foreign, Queue, Result, View, ViewMut, bf16};
use libloading::Library;
use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{env, ptr};

const NAMES: [&str; 2] = ["libcublas.so.13", "libcublas.so.12"];
/// Without a workspace of ours cuBLAS allocates one, which a loop body cannot do.
const WORKSPACE_BYTES: usize = 32 << 20;

const OP_N: c_int = 0;
const OP_T: c_int = 1;
const TYPE_F32: c_int = 0;
const TYPE_BF16: c_int = 14;
const COMPUTE_F32: c_int = 68;
const ANY_ALGORITHM: c_int = -1;

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(*mut c_void);

// SAFETY: cuBLAS lets any thread use a handle, one at a time.
unsafe impl Send for Handle {}

#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int,
    *const f32, u64, c_int, c_int, u64, c_int, c_int,
    *const f32, u64, c_int, c_int,
    c_int, c_int,
) -> c_int;

pub struct Cublas {
    handle: Mutex<Handle>,
    set_stream: unsafe extern "C" fn(Handle, CUstream) -> c_int,
    set_workspace: unsafe extern "C" fn(Handle, u64, usize) -> c_int,
    gemm: Gemm,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
}

impl Cublas {
    pub fn open(device: &Device) -> anyhow::Result<Self> {
        // SAFETY: cuBLAS's initialisers ask nothing of their caller.
        let library = candidates().find_map(|path| unsafe { Library::new(path) }.ok());
        let library =
            library.with_context(|| format!("{} is not on the library path", NAMES[0]))?;
        // Never unloaded, since graphs may still hold its kernels.
        let library = Box::leak(Box::new(library));
        device.bind()?;
        // SAFETY: these are the signatures in cublas_api.h.
        unsafe {
            let create =
                library.get::<unsafe extern "C" fn(*mut Handle) -> c_int>(b"cublasCreate_v2")?;
            let mut handle = Handle(ptr::null_mut());
            check("cublasCreate", create(&mut handle))?;
            Ok(Self {
                handle: Mutex::new(handle),
                set_stream: *library.get(b"cublasSetStream_v2")?,
                set_workspace: *library.get(b"cublasSetWorkspace_v2")?,
                gemm: *library.get(b"cublasGemmEx")?,
                destroy: *library.get(b"cublasDestroy_v2")?,
            })
        }
    }

    /// Sets `products` to `x` times the transpose of `weights`, both with rows of `depth`.
    pub fn multiply(
        &self,
        q: &mut Queue,
        x: View<bf16>,
        weights: View<bf16>,
        depth: usize,
        products: ViewMut<f32>,
    ) -> Result<()> {
        let (tokens, outputs) = (x.len() / depth, weights.len() / depth);
        assert_eq!(products.len(), tokens * outputs);
        let mut workspace = q.alloc::<u8>(WORKSPACE_BYTES)?;
        let addresses = [
            weights.address(),
            x.address(),
            products.address(),
            workspace.address(),
        ];
        let sizes = [outputs, tokens, depth].map(|size| size as c_int);
        let accesses = [
            Arg::reads(weights),
            Arg::reads(x),
            Arg::writes(products),
            Arg::writes(workspace.view_mut()),
        ];
        let call = |stream| {
            let ([a, b, c, workspace], [m, n, k]) = (addresses, sizes);
            let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the handle is ours alone, and the sizes are those of the views.
            #[rustfmt::skip]
            let status = unsafe {
                check("cublasSetStream", (self.set_stream)(*handle, stream))?;
                check("cublasSetWorkspace", (self.set_workspace)(*handle, workspace, WORKSPACE_BYTES))?;
                (self.gemm)(
                    *handle, OP_T, OP_N, m, n, k,
                    &1.0, a, TYPE_BF16, k, b, TYPE_BF16, k,
                    &0.0, c, TYPE_F32, m,
                    COMPUTE_F32, ANY_ALGORITHM,
                )
            };
            check("cublasGemmEx", status)
        };
        let foreign = Foreign::new("cublasGemmEx")
            .key((addresses, sizes))
            .touching(&accesses);
        // SAFETY: the key covers every argument, and the call touches only what is declared.
        unsafe { q.foreign(foreign, call) }
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        let handle = self
            .handle
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the handle is not used again, and cuBLAS waits for its work to finish.
        unsafe { (self.destroy)(*handle) };
    }
}

/// The bare names, which the system looks up, and then the toolkits' own copies.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let toolkits = env::var_os("CUDA_HOME")
        .into_iter()
        .chain(option_env!("BUILD_TOOLKIT").map(Into::into));
    let folders = toolkits.flat_map(|root| ["lib", "lib64"].map(|lib| Path::new(&root).join(lib)));
    [PathBuf::new()]
        .into_iter()
        .chain(folders)
        .flat_map(|folder| NAMES.map(|name| folder.join(name)))
}

fn check(call: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::other(format!(
            "{call} failed with cuBLAS status {status}"
        ))),
    }
}
