//! cudarc's launch builder, recorded.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cuda_replay::{Arg, Device, Error, Kernel, Result, View, ViewMut};
use cudarc::driver::{
    self, CudaFunction, CudaSlice, CudaView, CudaViewMut, DeviceRepr, DeviceSlice, LaunchConfig,
    PushKernelArg,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{ReplayStream, Temporary, address};

/// The functions that have been launched, by handle. Each keeps its module loaded, so that no other
/// function can get that handle.
pub struct Kernels {
    device: Device,
    known: FxHashMap<usize, Kernel>,
    /// Whether `&` and `&mut` say what the kernels do.
    pub trusts_borrows: bool,
}

impl Kernels {
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            known: FxHashMap::default(),
            trusts_borrows: false,
        }
    }

    #[inline]
    fn get(&mut self, function: &CudaFunction) -> Result<&mut Kernel> {
        let raw = function.cu_function();
        Ok(match self.known.entry(raw.addr()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let owner = Arc::new(function.clone());
                // SAFETY: the owner keeps the function's module loaded.
                new.insert(unsafe { Kernel::from_raw(&self.device, raw.cast(), owner) }?)
            }
        })
    }

    pub unsafe fn assume_waits(&mut self, function: &CudaFunction) -> Result<()> {
        let kernel = self.get(function)?;
        // SAFETY: the caller's promise.
        *kernel = unsafe { kernel.clone().assume_waits() };
        Ok(())
    }
}

/// A launch being built, with the methods of cudarc's own `LaunchArgs`.
pub struct LaunchArgs<'a> {
    stream: &'a ReplayStream,
    function: &'a CudaFunction,
    /// Outside a step, cudarc's builder takes the arguments.
    direct: Option<driver::LaunchArgs<'a>>,
    recorded: SmallVec<[Argument; INLINE_ARGUMENTS]>,
}

const INLINE_ARGUMENTS: usize = 12;

/// Each has the size of its value or of its slice.
enum Argument {
    Value(*const c_void, usize),
    Shared(u64, usize),
    Exclusive(u64, usize),
}

impl Argument {
    /// A kernel that is given only values is ordered against everything.
    #[inline]
    unsafe fn lower(&self, trusted: bool) -> Arg<'_> {
        // SAFETY: the builder borrows the value or the slice, and a value's size is checked.
        unsafe {
            match *self {
                Self::Value(value, _) => Arg::untyped(value),
                Self::Shared(at, size) if trusted => Arg::reads(View::<u8>::from_raw(at, size)),
                Self::Exclusive(at, size) if trusted => {
                    Arg::writes(ViewMut::<u8>::from_raw(at, size))
                }
                Self::Shared(ref at, _) | Self::Exclusive(ref at, _) => Arg::value(at),
            }
        }
    }
}

impl ReplayStream {
    /// Starts a launch, as `CudaStream::launch_builder` does.
    #[inline]
    pub fn launch_builder<'a>(&'a self, function: &'a CudaFunction) -> LaunchArgs<'a> {
        let recording = self.record(|_| ()).is_some();
        LaunchArgs {
            stream: self,
            function,
            direct: (!recording).then(|| (**self).launch_builder(function)),
            recorded: SmallVec::new(),
        }
    }
}

impl<'a> LaunchArgs<'a> {
    /// Appends an argument.
    #[inline(always)]
    pub fn arg<Kind>(&mut self, argument: impl KernelArg<'a, Kind>) -> &mut Self {
        argument.push(self);
        self
    }

    /// Records the launch, or makes it if no step is running.
    ///
    /// # Safety
    /// As for cudarc's `LaunchArgs::launch`.
    #[inline]
    pub unsafe fn launch(&mut self, config: LaunchConfig) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &mut self.direct {
                Some(direct) => direct.launch(config).map(drop).map_err(Error::other),
                None => self.record(convert(config)),
            }
        }
    }

    /// As [`launch`](Self::launch), for a kernel whose blocks synchronize with each other.
    ///
    /// # Safety
    /// As for cudarc's `LaunchArgs::launch_cooperative`.
    pub unsafe fn launch_cooperative(&mut self, config: LaunchConfig) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &mut self.direct {
                Some(direct) => (direct.launch_cooperative(config).map(drop)).map_err(Error::other),
                None => self.record(convert(config).cooperative()),
            }
        }
    }

    #[inline]
    unsafe fn record(&self, config: cuda_replay::LaunchConfig) -> Result<()> {
        let recorded = self.stream.record(|recorder| {
            let trusted = recorder.kernels.trusts_borrows;
            let kernel = recorder.kernels.get(self.function)?;
            let mut args = SmallVec::<[Arg; INLINE_ARGUMENTS]>::new();
            for (index, argument) in self.recorded.iter().enumerate() {
                // cudarc lets a value be longer than its parameter, as a `usize` for an `int` is.
                if let Argument::Value(_, size) = *argument
                    && kernel.parameter_sizes().get(index) > Some(&size)
                {
                    return Err(too_short(kernel, index, size));
                }
                // SAFETY: the size was just checked.
                args.push(unsafe { argument.lower(trusted) });
            }
            // SAFETY: the caller's promise.
            unsafe { recorder.queue.launch(kernel, config, &args) }
        });
        recorded.unwrap_or_else(|| {
            let problem = "it was built in a step, and launched outside it or in foreign work";
            Err(Error::invalid("launch", problem))
        })
    }
}

#[cold]
fn too_short(kernel: &Kernel, index: usize, given: usize) -> Error {
    let wanted = kernel.parameter_sizes()[index];
    Error::Arguments {
        kernel: kernel.name().into(),
        problem: format!("argument {index} is {wanted} bytes, and was given {given}"),
    }
}

#[inline]
fn convert(config: LaunchConfig) -> cuda_replay::LaunchConfig {
    cuda_replay::LaunchConfig::new(config.grid_dim, config.block_dim)
        .shared_memory(config.shared_mem_bytes)
}

/// What [`LaunchArgs::arg`] takes: all that cudarc's builder does, and a [`Temporary`].
///
/// Implement it for a type of your own by pushing its parts. `Kind` is inferred, and only keeps
/// values apart from memory.
pub trait KernelArg<'a, Kind = ()> {
    /// Appends `self` to the arguments.
    fn push(self, launch: &mut LaunchArgs<'a>);
}

/// The `Kind` of a value.
pub enum ByValue {}

impl<'a, 'b: 'a, T: DeviceRepr> KernelArg<'a, ByValue> for &'b T {
    #[inline(always)]
    fn push(self, launch: &mut LaunchArgs<'a>) {
        match &mut launch.direct {
            Some(direct) => _ = direct.arg(self),
            None => {
                (launch.recorded).push(Argument::Value(ptr::from_ref(self).cast(), size_of::<T>()))
            }
        }
    }
}

macro_rules! memory_arguments {
    ($($kind:ident $ty:ty => $direct:ty;)*) => {$(
        impl<'a, 'b: 'a, T> KernelArg<'a> for $ty {
            #[inline(always)]
            fn push(self, launch: &mut LaunchArgs<'a>) {
                match &mut launch.direct {
                    Some(direct) => _ = PushKernelArg::<$direct>::arg(direct, self),
                    None => launch.recorded.push(Argument::$kind(address(self), self.num_bytes())),
                }
            }
        }
    )*};
}

memory_arguments! {
    Shared &'b CudaSlice<T> => &CudaSlice<T>;
    Exclusive &'b mut CudaSlice<T> => &mut CudaSlice<T>;
    Shared &'b CudaView<'_, T> => &CudaView<T>;
    Exclusive &'b mut CudaViewMut<'_, T> => &mut CudaViewMut<T>;
    Shared &'b Temporary<T> => &CudaSlice<T>;
    Exclusive &'b mut Temporary<T> => &mut CudaSlice<T>;
}
