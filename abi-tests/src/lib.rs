//! What the ABI tests share: the C test driver, and the files that record the reviewed ABI.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use cuda_replay::sys::Driver;
use cuda_replay_build::Toolkit;
use cuda_replay_build::abi::{AbiError, Bindings};
use libloading::Library;

/// The headers that the library binds.
pub const WRAPPER: &str = include_str!("../../wrapper.h");
/// The reviewed ABI, from the repository's root.
pub const LOCK_FILE: &str = "abi-tests/abi.lock";

/// The path of a file in the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// The bindings that the library's build script generates from this toolkit.
pub fn bindings(toolkit: &Toolkit) -> Result<Bindings, AbiError> {
    Bindings::generate(toolkit, WRAPPER)
}

/// This thread's instance of the driver in `abi-tests/driver`.
///
/// Everything made with it must be dropped before it is, on the same thread.
pub struct TestDriver {
    driver: &'static Driver,
    library: &'static Library,
    _one_thread: PhantomData<*const ()>,
}

impl TestDriver {
    /// A driver for CUDA 13.0, which also exports retired versions of some names.
    pub fn current() -> Self {
        static LIBRARY: LazyLock<Library> = LazyLock::new(|| load(env!("CURRENT_DRIVER")));
        Self::open(env!("CURRENT_DRIVER"), &LIBRARY)
    }

    /// A driver for CUDA 12.2, without the symbols that came later.
    pub fn old() -> Self {
        static LIBRARY: LazyLock<Library> = LazyLock::new(|| load(env!("OLD_DRIVER")));
        Self::open(env!("OLD_DRIVER"), &LIBRARY)
    }

    fn open(path: &str, library: &'static Library) -> Self {
        // SAFETY: it was compiled against the header that the bindings come from.
        let driver = unsafe { Driver::open(path) }.expect("the test driver was built");
        let this = Self {
            // A device is kept for each `Driver`, so each instance needs one of its own.
            driver: Box::leak(Box::new(driver)),
            library,
            _one_thread: PhantomData,
        };
        this.control::<extern "C" fn()>("open")();
        this
    }

    /// Its function table.
    pub fn driver(&self) -> &'static Driver {
        self.driver
    }

    /// Fails `count` calls, after `skip` more have succeeded.
    pub fn fail(&self, skip: u32, count: u32) {
        self.control::<extern "C" fn(u32, u32)>("fail")(skip, count);
    }

    /// The first call that was made to fail.
    pub fn failed_call(&self) -> Option<String> {
        Some(self.text("failed_call")).filter(|call| !call.is_empty())
    }

    /// The graph calls since this was last asked, a line to each, with the arguments that C saw.
    pub fn take_journal(&self) -> String {
        self.text("take_journal")
    }

    /// Each misuse so far: a stale handle, a double free, freed memory, a malformed argument.
    pub fn complaints(&self) -> String {
        self.text("complaints")
    }

    /// The complaints, and a line for everything that is still held.
    pub fn complaints_and_leaks(&self) -> String {
        self.text("leaks")
    }

    fn text(&self, name: &str) -> String {
        let text = self.control::<extern "C" fn() -> *const c_char>(name)();
        // SAFETY: it is a C string, which stands until the next call.
        unsafe { CStr::from_ptr(text) }
            .to_string_lossy()
            .into_owned()
    }

    fn control<F: Copy>(&self, name: &str) -> F {
        // SAFETY: each caller gives the prototype that `state.c` has.
        *unsafe { self.library.get(format!("test_driver_{name}").as_bytes()) }
            .expect("state.c has it")
    }
}

impl Drop for TestDriver {
    fn drop(&mut self) {
        self.control::<extern "C" fn()>("close")();
    }
}

fn load(path: &str) -> Library {
    // SAFETY: it has no initialisers.
    unsafe { Library::new(path) }.expect("the test driver was built")
}
