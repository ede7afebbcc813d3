//! Which symbols are bound, and what happens where a driver or a symbol is missing.

use std::ptr::{null, null_mut};

use abi_tests::TestDriver;
use cuda_replay::sys::{CUlimit, CUresult, CallError, Driver};
use cuda_replay::{Device, Error};

#[test]
fn of_several_versions_of_a_name_the_headers_is_called() {
    let test = TestDriver::current();
    let device = Device::with_driver(test.driver(), 0).unwrap();
    assert_eq!(
        (device.properties().total_memory, &*test.complaints()),
        (1 << 30, "")
    );
}

#[test]
fn a_symbol_that_an_older_driver_lacks_is_an_error_and_never_its_older_version() {
    let test = TestDriver::old();
    // SAFETY: the driver has no such function to call.
    let added = unsafe {
        test.driver()
            .cuGraphAddNode_v2(null_mut(), null_mut(), null(), null(), 0, null_mut())
    };
    let (symbol, since) = ("cuGraphAddNode_v2", 12030);
    assert_eq!(added, Err(CallError::Missing { symbol, since }));
    assert!(
        added
            .unwrap_err()
            .to_string()
            .contains("CUDA 12.3 or later")
    );
    assert_eq!(test.complaints(), "");
}

#[test]
fn a_driver_that_is_too_old_is_refused_with_the_release_that_is_needed() {
    let test = TestDriver::old();
    let error = Device::with_driver(test.driver(), 0).unwrap_err();
    assert!(
        matches!(error, Error::DriverTooOld { .. }) && error.to_string().contains("12.4"),
        "{error}"
    );
}

#[test]
fn a_missing_driver_is_an_error_that_names_it() {
    // SAFETY: there is no such library.
    let error = unsafe { Driver::open("libcuda-absent.so.1") }.unwrap_err();
    assert_eq!(error.library, "libcuda-absent.so.1");
}

#[test]
fn a_result_code_that_no_header_has_is_a_value() {
    let test = TestDriver::current();
    // SAFETY: the call takes two numbers.
    let error =
        unsafe { test.driver().cuCtxSetLimit(CUlimit::CU_LIMIT_STACK_SIZE, 1) }.unwrap_err();
    assert_eq!(
        error.to_string(),
        "cuCtxSetLimit failed with an unknown error (31337)"
    );
}

#[test]
fn an_intercepted_call_fails_without_reaching_the_driver() {
    let test = TestDriver::current();
    let code = CUresult::CUDA_ERROR_NO_DEVICE;
    // SAFETY: there is no real device.
    let driver = unsafe {
        test.driver().intercept(move |function| {
            if function.name == "cuInit" {
                Err(code)
            } else {
                Ok(())
            }
        })
    };
    // SAFETY: the calls take a number, and write one. The test driver would complain of these flags.
    let (init, count) = unsafe { (driver.cuInit(7), driver.cuDeviceGetCount(&mut 0)) };
    assert_eq!(
        (init, count),
        (
            Err(CallError::Failed {
                symbol: "cuInit",
                code
            }),
            Ok(())
        )
    );
    assert_eq!(test.complaints(), "");
}
