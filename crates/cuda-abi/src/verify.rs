//! `cuda-abi verify`: what this build asserted, and whether the driver agrees with it.

use std::ffi::{CString, c_void};
use std::io::Write;
use std::path::Path;
use std::ptr;

use anyhow::Result;
use cuda_replay::sys::{self, CUdriverProcAddress_flags, Driver, Function, Release};

/// Returns whether every bound address is the one that the driver gives for its ABI version.
pub fn verify(library: Option<&Path>, out: &mut impl Write) -> Result<bool> {
    let sys::Verified {
        records,
        fields,
        enum_values,
        signatures,
        ..
    } = sys::VERIFIED;
    writeln!(out, "header    CUDA {}", Release(sys::CUDA_VERSION))?;
    writeln!(
        out,
        "verified  {records} structs and unions, {fields} fields, {enum_values} enum values, {signatures} signatures"
    )?;
    let name = library.unwrap_or(Path::new(Driver::LIBRARY));
    // SAFETY: it is NVIDIA's driver, or the user named it as one.
    let driver = match unsafe { Driver::open(name) } {
        Ok(driver) => driver,
        Err(error) if library.is_some() => return Err(error.into()),
        Err(error) => {
            writeln!(out, "driver    none ({})", error.cause)?;
            return Ok(true);
        }
    };
    let mut version = 0;
    // SAFETY: the call writes one `int`.
    unsafe { driver.cuDriverGetVersion(&mut version) }?;
    writeln!(
        out,
        "driver    {}, for CUDA {}",
        name.display(),
        Release(version as u32)
    )?;

    let (mut confirmed, mut wrong) = (0, 0);
    for (function @ Function { symbol, since, .. }, bound) in driver.functions() {
        let since = Release(*since);
        match bound {
            None => writeln!(out, "lacks     {symbol} (CUDA {since})")?,
            Some(bound) if bound == address_of(&driver, function) => confirmed += 1,
            Some(_) => {
                wrong += 1;
                writeln!(
                    out,
                    "WRONG     {symbol} is not the driver's {} of CUDA {since}",
                    function.name
                )?;
            }
        }
    }
    let bound = confirmed + wrong;
    writeln!(
        out,
        "addresses {confirmed} of {bound} confirmed by cuGetProcAddress"
    )?;
    Ok(wrong == 0)
}

/// Null if the driver gives none.
fn address_of(driver: &Driver, function: &Function) -> *const c_void {
    let name = CString::new(function.name).expect("a C identifier holds no NUL");
    let flags = CUdriverProcAddress_flags::CU_GET_PROC_ADDRESS_LEGACY_STREAM.0 as u64;
    let (mut address, since) = (ptr::null_mut(), function.since as i32);
    // SAFETY: the name ends in NUL, the call writes one pointer, and the status is optional.
    let found = unsafe {
        driver.cuGetProcAddress_v2(name.as_ptr(), &mut address, since, flags, ptr::null_mut())
    };
    found.map_or(ptr::null(), |()| address)
}
