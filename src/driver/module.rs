//! Compiled code, loaded on a device.

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;

use super::{Device, Handle, Kernel, output};
use crate::sys::{self, CUjit_option, CUresult};
use crate::{Error, Result};

/// PTX, a cubin or a fatbin, loaded on a device.
///
/// It stays loaded while any of its kernels lives, and unloading waits for the device.
#[derive(Clone, Debug)]
#[doc(alias = "CUmodule")]
pub struct Module(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    device: Device,
    raw: Handle<sys::CUmod_st>,
}

impl Module {
    /// Loads an image. PTX needs no closing NUL.
    ///
    /// # Errors
    /// If the image is cut short, has no code for this GPU, or is PTX that does not compile.
    #[doc(alias = "cuModuleLoadDataEx")]
    pub fn load(device: &Device, image: &[u8]) -> Result<Self> {
        let image = image.strip_prefix("\u{feff}".as_bytes()).unwrap_or(image);
        if declared_length(image).is_some_and(|declared| declared > image.len() as u64) {
            return Err(Error::invalid("module", "the image is cut short"));
        }
        // The driver wants alignment, and finds the end of PTX by its NUL.
        let mut aligned = vec![0u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut aligned)[..image.len()].copy_from_slice(image);

        let mut log = vec![0u8; 4096];
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values: [*mut c_void; 2] = [
            log.as_mut_ptr().cast(),
            ptr::without_provenance_mut(log.len() - 1),
        ];
        let driver = device.bind()?;
        // SAFETY: the image is whole and terminated, and the log is as long as it is said to be.
        let loaded = output(|raw| unsafe {
            let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
            driver.cuModuleLoadDataEx(raw, aligned.as_ptr().cast(), 2, options, values)
        });
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
        let raw = loaded.map_err(|error| match log.to_string_lossy().trim() {
            "" => error,
            log => Error::invalid("module", format!("{error}\n{log}")),
        })?;
        let (device, raw) = (device.clone(), Handle(raw));
        Ok(Self(Arc::new(Loaded { device, raw })))
    }

    /// The kernel with this symbol. Each launch is checked against the number and sizes of its
    /// parameters, and against their types if the symbol is mangled.
    #[doc(alias = "cuModuleGetFunction")]
    pub fn kernel(&self, symbol: &str) -> Result<Kernel> {
        self.find(symbol, None)
    }

    /// [`Module::kernel`] for generated code, which knows the number of parameters. Counting them
    /// takes a call that fails, and compute-sanitizer reports each of those.
    ///
    /// # Safety
    /// The kernel has no more parameters than `arity`.
    pub unsafe fn kernel_with_arity(&self, symbol: &str, arity: usize) -> Result<Kernel> {
        self.find(symbol, Some(arity))
    }

    fn find(&self, symbol: &str, arity: Option<usize>) -> Result<Kernel> {
        let missing = || Error::invalid("kernel name", format!("the module has no {symbol:?}"));
        let name = CString::new(symbol).map_err(|_| missing())?;
        let Loaded { device, raw } = &*self.0;
        let driver = device.bind()?;
        // SAFETY: the module is live, and the call writes one handle.
        let found =
            output(|to| unsafe { driver.cuModuleGetFunction(to, raw.get(), name.as_ptr()) });
        let function = found.map_err(|error| match error.code() {
            Some(CUresult::CUDA_ERROR_NOT_FOUND) => missing(),
            _ => error,
        })?;
        // SAFETY: the function lives as long as its module, which the kernel keeps.
        unsafe { Kernel::inspect(device, function, symbol, arity, self.0.clone()) }
    }
}

/// How far the driver will read, going by the header of a fatbin or of a 64-bit ELF file.
fn declared_length(image: &[u8]) -> Option<u64> {
    let field = |offset: usize, size: usize| {
        let Some(bytes) = image.get(offset..offset + size) else {
            return u64::MAX;
        };
        (bytes.iter().rev()).fold(0, |value, &byte| value << 8 | u64::from(byte))
    };
    let table_end = |start, size_and_count| {
        let size = field(size_and_count, 2).saturating_mul(field(size_and_count + 2, 2));
        field(start, 8).saturating_add(size)
    };
    match image.first_chunk()? {
        [0x50, 0xed, 0x55, 0xba] => Some(field(6, 2).saturating_add(field(8, 8))),
        b"\x7fELF" => Some(table_end(32, 54).max(table_end(40, 58))),
        _ => None,
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: no kernel of it is left to launch, and none is running.
        let unload = move |driver: &sys::Driver| Ok(unsafe { driver.cuModuleUnload(raw.get()) }?);
        self.device.retire_when_idle(unload);
    }
}
