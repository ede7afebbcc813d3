//! Opens the driver and fills the function table.

use std::ffi::{OsStr, c_void};
use std::sync::OnceLock;
use std::{fmt, mem, ptr};

use libloading::Library;

use super::{CUresult, CallError, FUNCTIONS, LoadError};

type Slot = Option<unsafe extern "C" fn()>;
type Hook = Box<dyn Fn(&'static Function) -> Result<(), CUresult> + Send + Sync>;

/// A function of the driver API, at one version of its ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Function {
    /// The symbol that the driver exports, such as `cuMemAlloc_v2`.
    pub symbol: &'static str,
    /// The name that `cuGetProcAddress` takes, such as `cuMemAlloc`.
    pub name: &'static str,
    /// The CUDA version that introduced this ABI, such as 3020.
    pub since: u32,
}

/// The driver's functions, each bound by the symbol that the header's prototype belongs to.
///
/// A function that the driver lacks returns [`CallError::Missing`] when it is called.
pub struct Driver {
    slots: Box<[Slot]>,
    hook: Option<Hook>,
    _library: Option<Library>,
}

impl Driver {
    /// The file name of NVIDIA's driver. The unversioned `libcuda.so` is often the toolkit's stub.
    pub const LIBRARY: &str = if cfg!(windows) {
        "nvcuda.dll"
    } else {
        "libcuda.so.1"
    };

    /// The installed driver, opened once for the process. It does not call `cuInit`.
    pub fn system() -> Result<&'static Self, LoadError> {
        static SYSTEM: OnceLock<Result<Driver, LoadError>> = OnceLock::new();
        // SAFETY: this name is NVIDIA's driver.
        let opened = SYSTEM.get_or_init(|| unsafe { Self::open(Self::LIBRARY) });
        opened.as_ref().map_err(Clone::clone)
    }

    /// Opens the library at `path` as the driver.
    ///
    /// # Safety
    ///
    /// Its initialisers run, and each `cu*` symbol in it must be the CUDA function of that name.
    pub unsafe fn open(path: impl AsRef<OsStr>) -> Result<Self, LoadError> {
        let path = path.as_ref();
        // SAFETY: the caller vouches for the library.
        let library = unsafe { Library::new(path) }.map_err(|cause| LoadError {
            library: path.to_string_lossy().into_owned(),
            cause: cause.to_string(),
        })?;
        // SAFETY: the caller vouches for the symbols, and the table keeps their library open.
        let table = unsafe {
            Self::from_fn(|function| {
                let symbol = library.get::<*const c_void>(function.symbol.as_bytes());
                symbol.map_or(ptr::null(), |address| *address)
            })
        };
        Ok(Self {
            _library: Some(library),
            ..table
        })
    }

    /// Fills the table with the address that `find` gives for each function, null if it has none.
    ///
    /// # Safety
    ///
    /// Each address must be a function with that symbol's ABI, and outlive the table.
    pub unsafe fn from_fn(find: impl FnMut(&'static Function) -> *const c_void) -> Self {
        // SAFETY: null is `None`, and the caller vouches that anything else is a function.
        let to_slot = |address| unsafe { mem::transmute::<*const c_void, Slot>(address) };
        Self {
            slots: FUNCTIONS.iter().map(find).map(to_slot).collect(),
            hook: None,
            _library: None,
        }
    }

    /// The same functions, with `hook` run before each call, so that a test can count calls or
    /// inject faults. If the hook returns a code, the call is not made and fails with it.
    ///
    /// # Safety
    ///
    /// Callers take a failed wait to mean that the device has stopped. A hook must not fail one
    /// while a real device still uses host memory.
    pub unsafe fn intercept(
        &'static self,
        hook: impl Fn(&'static Function) -> Result<(), CUresult> + Send + Sync + 'static,
    ) -> Self {
        Self {
            slots: self.slots.clone(),
            hook: Some(Box::new(hook)),
            _library: None,
        }
    }

    /// Every function of the header, with its address if this driver has it.
    pub fn functions(&self) -> impl Iterator<Item = (&'static Function, Option<*const c_void>)> {
        let addresses = self
            .slots
            .iter()
            .map(|slot| slot.map(|f| f as *const c_void));
        FUNCTIONS.iter().zip(addresses)
    }

    #[inline]
    pub(super) fn slot(&self, index: usize) -> Result<unsafe extern "C" fn(), CallError> {
        let function @ &Function { symbol, since, .. } = &FUNCTIONS[index];
        let address = self.slots[index].ok_or(CallError::Missing { symbol, since })?;
        if let Some(hook) = &self.hook {
            hook(function).map_err(|code| CallError::Failed { symbol, code })?;
        }
        Ok(address)
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bound = self.slots.iter().flatten().count();
        write!(f, "Driver({bound} of {} functions)", self.slots.len())
    }
}
