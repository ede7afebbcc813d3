//! cudarc's launch builder, recorded.

use std::{ptr, slice};

use cuda_replay::{Arg, Error, Kernel, Result, View, ViewMut};
use cudarc::driver::{
    self, CudaFunction, CudaSlice, CudaView, CudaViewMut, DeviceRepr, DeviceSlice, LaunchConfig,
    PushKernelArg,
};
use smallvec::SmallVec;

use crate::{ReplayStream, Temporary, address};

/// A launch being built, with the methods of cudarc's own `LaunchArgs`.
pub struct LaunchArgs<'a> {
    stream: &'a ReplayStream,
    target: Target<'a>,
    /// These live for `'a`. Saying so would keep them borrowed until the builder is dropped, where
    /// cudarc's lets go after its last use.
    recorded: SmallVec<[Arg<'static>; 12]>,
}

enum Target<'a> {
    Step {
        kernel: &'a Kernel,
        trusted: bool,
    },
    /// No step is running, so cudarc's builder takes the arguments.
    Cudarc(driver::LaunchArgs<'a>),
    /// The function cannot be recorded, which the launch will say.
    Refused(String),
}

impl ReplayStream {
    /// Starts a launch, as `CudaStream::launch_builder` does.
    #[inline(always)]
    pub fn launch_builder<'a>(&'a self, function: &'a CudaFunction) -> LaunchArgs<'a> {
        let recorded = self.record(|recorder| match recorder.kernels.get(function) {
            Ok(kernel) => Target::Step {
                // SAFETY: a kernel stays in place for as long as the stream lives.
                kernel: unsafe { &*kernel },
                trusted: recorder.kernels.trusts_borrows,
            },
            Err(error) => Target::Refused(error.to_string()),
        });
        LaunchArgs {
            stream: self,
            target: recorded.unwrap_or_else(|| Target::Cudarc((**self).launch_builder(function))),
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
    #[inline(always)]
    pub unsafe fn launch(&mut self, config: LaunchConfig) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(config, false) }
    }

    /// As [`launch`](Self::launch), for a kernel whose blocks synchronize with each other.
    ///
    /// # Safety
    /// As for cudarc's `LaunchArgs::launch_cooperative`.
    pub unsafe fn launch_cooperative(&mut self, config: LaunchConfig) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(config, true) }
    }

    #[inline(always)]
    unsafe fn submit(&mut self, config: LaunchConfig, cooperative: bool) -> Result<()> {
        let kernel = match &mut self.target {
            Target::Step { kernel, .. } => *kernel,
            Target::Refused(problem) => return Err(Error::invalid("function", &**problem)),
            Target::Cudarc(direct) => {
                // SAFETY: the caller's promise.
                let launched = unsafe {
                    match cooperative {
                        true => direct.launch_cooperative(config),
                        false => direct.launch(config),
                    }
                };
                return launched.map(drop).map_err(Error::other);
            }
        };
        let plain = cuda_replay::LaunchConfig::new(config.grid_dim, config.block_dim)
            .shared_memory(config.shared_mem_bytes);
        let config = if cooperative {
            plain.cooperative()
        } else {
            plain
        };
        // SAFETY: the caller's promise.
        let recorded = (self.stream)
            .record(|recorder| unsafe { recorder.queue.launch(kernel, config, &self.recorded) });
        recorded.unwrap_or_else(|| {
            let problem = "it was built in a step, and launched outside it or in foreign work";
            Err(Error::invalid("launch", problem))
        })
    }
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
        match &mut launch.target {
            Target::Step { kernel, .. } => {
                // cudarc lets a value be longer than its parameter, as a `usize` for an `int` is.
                let wanted = kernel.parameter_sizes().get(launch.recorded.len());
                let size = size_of::<T>().min(wanted.copied().unwrap_or(0));
                // SAFETY: a `DeviceRepr` is passed as its bytes, and this one is borrowed.
                let bytes = unsafe { slice::from_raw_parts(ptr::from_ref(self).cast(), size) };
                launch.recorded.push(Arg::bytes(bytes));
            }
            Target::Cudarc(direct) => _ = direct.arg(self),
            Target::Refused(_) => {}
        }
    }
}

macro_rules! memory_arguments {
    ($($ty:ty as $direct:ty => $access:ident $view:ident;)*) => {$(
        impl<'a, 'b: 'a, T> KernelArg<'a> for $ty {
            #[inline(always)]
            fn push(self, launch: &mut LaunchArgs<'a>) {
                match &mut launch.target {
                    Target::Step { trusted, .. } => {
                        // A kernel whose views are all empty is ordered against everything.
                        let size = if *trusted { self.num_bytes() } else { 0 };
                        // SAFETY: the tripwire catches a free before the step is submitted, and
                        // the contract of `ReplayStream::new` covers what it cannot see.
                        let view = unsafe { $view::<u8>::from_raw(address(self), size) };
                        launch.recorded.push(Arg::$access(view));
                    }
                    Target::Cudarc(direct) => _ = PushKernelArg::<$direct>::arg(direct, self),
                    Target::Refused(_) => {}
                }
            }
        }
    )*};
}

memory_arguments! {
    &'b CudaSlice<T> as &CudaSlice<T> => reads View;
    &'b mut CudaSlice<T> as &mut CudaSlice<T> => writes ViewMut;
    &'b CudaView<'_, T> as &CudaView<T> => reads View;
    &'b mut CudaViewMut<'_, T> as &mut CudaViewMut<T> => writes ViewMut;
    &'b Temporary<T> as &CudaSlice<T> => reads View;
    &'b mut Temporary<T> as &mut CudaSlice<T> => writes ViewMut;
}
