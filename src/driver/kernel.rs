//! A function that the GPU can run, and the checking and packing of its arguments.

use std::any::Any;
use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::{fmt, ptr};

use super::signature::{self, Parameter};
use super::work::with_launch_config;
use super::{Arg, Device, Handle, LaunchConfig, Payload, output};
use crate::sys::{self, CUfunction_attribute as Attribute, CUresult};
use crate::{Error, Result};

const POINTER_BYTES: usize = 8;
const VIEW_BYTES: usize = 16;

/// A kernel, which keeps its module loaded. Clones are cheap.
#[derive(Clone)]
#[doc(alias = "CUfunction")]
pub struct Kernel {
    function: Arc<Function>,
    waits: bool,
}

struct Function {
    device: Device,
    raw: Handle<sys::CUfunc_st>,
    name: String,
    sizes: Vec<usize>,
    /// Empty unless the symbol is mangled.
    types: Vec<Parameter>,
    /// Whether both the code and the GPU are new enough for a wait to be one.
    can_wait: bool,
    last_index: AtomicU32,
    _owner: Arc<dyn Any + Send + Sync>,
}

impl Kernel {
    /// A function that other code loaded. Launches are checked by count and sizes.
    ///
    /// # Safety
    /// `raw` is a function in the device's primary context, valid while `owner` lives. Dropping
    /// `owner` must not unload it under a running launch.
    pub unsafe fn from_raw(
        device: &Device,
        raw: sys::CUfunction,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        let driver = device.bind()?;
        // SAFETY: the caller vouches for the function, whose name the driver keeps.
        unsafe {
            let symbol = CStr::from_ptr(output(|name| driver.cuFuncGetName(name, raw))?);
            let mut kernel = Self::inspect(device, raw, &symbol.to_string_lossy(), None, owner)?;
            // Its owner's buffers come as bytes, and its pointers may lack a `const`.
            if let Some(function) = Arc::get_mut(&mut kernel.function) {
                function.types.clear();
            }
            Ok(kernel)
        }
    }

    pub(super) unsafe fn inspect(
        device: &Device,
        raw: sys::CUfunction,
        symbol: &str,
        arity: Option<usize>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        let driver = device.bind()?;
        let mut sizes = Vec::new();
        while arity != Some(sizes.len()) {
            // SAFETY: the caller vouches for the function, and the call writes two sizes.
            match output(|to| unsafe { driver.cuFuncGetParamInfo(raw, sizes.len(), &mut 0, to) }) {
                Ok(size) => sizes.push(size),
                Err(past) if past.code() == Some(CUresult::CUDA_ERROR_INVALID_VALUE) => break,
                Err(error) => return Err(error),
            }
        }
        // SAFETY: as above, and the call writes one `int`.
        let built_for = output(|version| unsafe {
            driver.cuFuncGetAttribute(version, Attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION, raw)
        })?;
        let (name, mut types) = signature::demangle(symbol).unwrap_or((symbol.into(), Vec::new()));
        if types.len() != sizes.len() {
            types.clear();
        }
        let function = Arc::new(Function {
            device: device.clone(),
            raw: Handle(raw),
            name,
            sizes,
            types,
            can_wait: built_for >= 90 && device.properties().compute_capability.0 >= 9,
            last_index: AtomicU32::new(0),
            _owner: owner,
        });
        let waits = false;
        Ok(Self { function, waits })
    }

    /// Vouches that the kernel may start before the kernels that it depends on have finished,
    /// which gives it programmatic edges. Code built for less than sm_90 still gets none.
    ///
    /// # Safety
    /// Every path through the kernel runs `griddepcontrol.wait`. Before that, or through
    /// non-coherent loads, it touches only memory passed as [`Arg::constant`].
    #[must_use]
    pub unsafe fn assume_waits(mut self) -> Self {
        self.waits = self.function.can_wait;
        self
    }

    /// The kernel's name, demangled.
    pub fn name(&self) -> &str {
        &self.function.name
    }

    /// The driver's handle, valid while `self` lives.
    #[inline]
    pub fn raw(&self) -> sys::CUfunction {
        self.function.raw.get()
    }

    /// Where the last recording to use the kernel put it. Only a guess at the next one's choice.
    #[inline]
    pub(crate) fn last_index(&self) -> &AtomicU32 {
        &self.function.last_index
    }

    /// The size of each parameter, in bytes.
    #[inline]
    pub fn parameter_sizes(&self) -> &[usize] {
        &self.function.sizes
    }

    /// Checks the parameters' sizes now, so that a wrong module fails at load and not at launch.
    pub fn expect_parameters(&self, sizes: &[usize]) -> Result<()> {
        match self.parameter_sizes() {
            found if found == sizes => Ok(()),
            found => Err(self.refuse(format!("its parameters are {found:?} bytes, not {sizes:?}"))),
        }
    }

    /// Opts in to this much dynamic shared memory for a block.
    #[doc(alias = "cuFuncSetAttribute")]
    pub fn allow_shared_memory(&self, bytes: u32) -> Result<()> {
        let most = self.function.device.properties().max_shared_memory;
        if bytes as usize > most {
            return Err(self.refuse(format!(
                "{bytes} bytes of shared memory; the GPU has {most}"
            )));
        }
        self.set(
            Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            bytes as c_int,
        )
    }

    /// Opts in to clusters of more than 8 blocks, which not every GPU can run.
    pub fn allow_large_clusters(&self) -> Result<()> {
        self.set(
            Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
            1,
        )
    }

    fn set(&self, attribute: Attribute, value: c_int) -> Result<()> {
        let driver = self.function.device.bind()?;
        // SAFETY: the function is live.
        Ok(unsafe { driver.cuFuncSetAttribute(self.raw(), attribute, value) }?)
    }

    /// How many such blocks fit on one multiprocessor at a time.
    #[doc(alias = "cuOccupancyMaxActiveBlocksPerMultiprocessor")]
    pub fn blocks_per_multiprocessor(&self, threads: u32, shared_memory: u32) -> Result<u32> {
        let driver = self.function.device.bind()?;
        let (threads, shared) = (threads as c_int, shared_memory as usize);
        // SAFETY: the function is live, and the call writes one `int`.
        let blocks = output(|blocks| unsafe {
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, self.raw(), threads, shared)
        })?;
        Ok(blocks as u32)
    }

    /// How many clusters of this launch fit on the device at a time.
    #[doc(alias = "cuOccupancyMaxActiveClusters")]
    pub fn active_clusters(&self, config: LaunchConfig) -> Result<u32> {
        let driver = self.function.device.bind()?;
        let clusters = with_launch_config(&config, ptr::null_mut(), |config| {
            // SAFETY: the function is live, and the call writes one `int`.
            output(|count| unsafe {
                driver.cuOccupancyMaxActiveClusters(count, self.raw(), config)
            })
        })?;
        Ok(clusters as u32)
    }

    /// Launches on any stream, such as a capturing one, with no checks and no ordering.
    ///
    /// # Safety
    /// `stream` is live, and `arguments` point to one value of each parameter's type. The kernel
    /// and all that it touches outlive the launch.
    #[doc(alias("cuLaunchKernel", "cuLaunchKernelEx"))]
    pub unsafe fn launch_raw(
        &self,
        stream: sys::CUstream,
        config: LaunchConfig,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let driver = self.function.device.bind()?;
        let arguments = arguments.as_mut_ptr();
        // SAFETY: the caller vouches for all of it.
        with_launch_config(&config, stream, |raw| unsafe {
            driver.cuLaunchKernelEx(raw, self.raw(), arguments, ptr::null_mut())
        })
        .map_err(|error| self.blame(&config, error.into()))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.function.device
    }

    #[inline]
    pub(crate) fn waits(&self) -> bool {
        self.waits
    }

    /// Checks that `args` fit the parameters, and that the kernel is loaded on `device`.
    #[inline(always)]
    pub(crate) fn check(&self, device: &Device, args: &[Arg<'_>]) -> Result<()> {
        let function = &*self.function;
        let fit = args.len() == function.sizes.len()
            && (args.iter().zip(&function.sizes)).all(|(arg, &size)| fits(arg, size));
        if fit && function.device == *device && function.types.is_empty() {
            return Ok(());
        }
        (self.refusal(device, args)).map_or(Ok(()), |problem| Err(self.refuse(problem)))
    }

    fn refusal(&self, device: &Device, args: &[Arg<'_>]) -> Option<String> {
        let (own, count) = (&self.function.device, self.parameter_sizes().len());
        if own != device {
            return Some(format!("it is loaded on {own:?}, not on {device:?}"));
        }
        if args.len() != count {
            return Some(format!(
                "it takes {count} arguments, and was given {}",
                args.len()
            ));
        }
        (args.iter().enumerate()).find_map(|(index, arg)| self.argument_refusal(index, arg))
    }

    /// Why `arg` cannot be the argument at `index`.
    pub(crate) fn argument_refusal(&self, index: usize, arg: &Arg<'_>) -> Option<String> {
        let Some(&size) = self.parameter_sizes().get(index) else {
            return Some(format!("it has no argument {index}"));
        };
        let by_type = (self.function.types.get(index)).and_then(|declared| declared.refusal(arg));
        let problem = by_type.or_else(|| match arg.payload {
            _ if fits(arg, size) => None,
            Payload::Bytes(bytes) => {
                Some(format!("is {size} bytes, and was given {}", bytes.len()))
            }
            _ => Some(format!("is {size} bytes, and was given memory")),
        })?;
        Some(format!("argument {index} {problem}"))
    }

    /// Appends checked arguments to `words`, each padded with zeros to whole words.
    #[inline(always)]
    pub(crate) fn pack(&self, args: &[Arg<'_>], words: &mut Vec<u64>) {
        for (arg, &size) in args.iter().zip(self.parameter_sizes()) {
            match arg.payload {
                Payload::Memory { span, .. } if size == POINTER_BYTES => words.push(span.address),
                Payload::Memory { span, len, .. } => words.extend([span.address, len as u64]),
                Payload::Bytes(bytes) => pack_bytes(bytes, words),
                Payload::Untyped(at) => {
                    // SAFETY: `Arg::untyped`'s caller vouched for this many bytes.
                    pack_bytes(unsafe { std::slice::from_raw_parts(at, size) }, words);
                }
            }
        }
    }

    /// The words of each parameter in what [`Kernel::pack`] wrote.
    pub(crate) fn unpack<'w>(&self, mut words: &'w [u64]) -> impl Iterator<Item = &'w [u64]> {
        (self.parameter_sizes().iter()).map(move |size| {
            let parameter;
            (parameter, words) = words.split_at(size.div_ceil(8));
            parameter
        })
    }

    /// Names the kernel in an error that its launch configuration caused.
    #[cold]
    pub(super) fn blame(&self, config: &LaunchConfig, error: Error) -> Error {
        let LaunchConfig {
            grid,
            block,
            shared_memory,
            ..
        } = config;
        match error.code() {
            Some(
                CUresult::CUDA_ERROR_INVALID_VALUE
                | CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE
                | CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
                | CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
            ) => self.refuse(format!(
                "with grid {grid:?}, block {block:?} and {shared_memory} bytes of shared memory, \
                 {error}"
            )),
            _ => error,
        }
    }

    #[cold]
    pub(crate) fn refuse(&self, problem: String) -> Error {
        let kernel = self.name().into();
        Error::Arguments { kernel, problem }
    }
}

#[inline(always)]
fn fits(arg: &Arg<'_>, size: usize) -> bool {
    match arg.payload {
        Payload::Bytes(bytes) => bytes.len() == size,
        Payload::Untyped(_) => true,
        Payload::Memory { .. } => size == POINTER_BYTES || size == VIEW_BYTES,
    }
}

#[inline(always)]
fn pack_bytes(bytes: &[u8], words: &mut Vec<u64>) {
    match bytes.len() {
        4 => words.push(bytemuck::pod_read_unaligned::<u32>(bytes).into()),
        8 => words.push(bytemuck::pod_read_unaligned(bytes)),
        size => {
            let start = words.len();
            words.resize(start + size.div_ceil(8), 0);
            bytemuck::cast_slice_mut(&mut words[start..])[..size].copy_from_slice(bytes);
        }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({})", self.name())
    }
}
