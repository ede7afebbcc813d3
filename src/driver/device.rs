//! A GPU and its primary context.

use std::ffi::{CStr, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, mem, ptr};

use super::retirement::Retirement;
use super::{Handle, lock, output};
use crate::sys::{self, CUdevice_attribute as Attribute, CUresult, CallError, Driver, Release};
use crate::{Error, Result};

/// One GPU, through the primary context that the CUDA runtime, cudarc and PyTorch also use.
///
/// Clones are free. As in the CUDA runtime, the context stays open until the process ends.
#[derive(Clone)]
#[doc(alias("CUdevice", "CUcontext"))]
pub struct Device(&'static Context);

struct Context {
    driver: &'static Driver,
    ordinal: usize,
    raw: Handle<sys::CUctx_st>,
    properties: Properties,
    retirement: Retirement,
    allocations: AtomicU64,
}

/// What a device offers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Properties {
    /// The product's name, such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// Major and minor: `(9, 0)` is sm_90.
    pub compute_capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
    /// Bytes of device memory.
    pub total_memory: usize,
    /// Bytes of L2 cache.
    pub l2_bytes: usize,
    /// The most shared memory that a block can opt in to, in bytes.
    pub max_shared_memory: usize,
    /// Whether it launches clusters of blocks.
    pub clusters: bool,
    /// The newest CUDA version that the driver supports, such as 13000.
    pub driver_version: u32,
}

impl Device {
    /// Opens a GPU through the installed driver.
    ///
    /// # Errors
    /// If there is no driver, the driver is older than CUDA 12.4, or there is no such GPU.
    #[doc(alias = "cuDevicePrimaryCtxRetain")]
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::with_driver(Driver::system()?, ordinal)
    }

    /// The number of GPUs that the installed driver sees.
    #[doc(alias = "cuDeviceGetCount")]
    pub fn count() -> Result<usize> {
        count(Driver::system()?)
    }

    /// Opens a GPU through any driver, such as a test's.
    pub fn with_driver(driver: &'static Driver, ordinal: usize) -> Result<Self> {
        static OPEN: Mutex<Vec<&Context>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        let same = |c: &&&Context| ptr::eq(c.driver, driver) && c.ordinal == ordinal;
        if let Some(context) = open.iter().find(same) {
            return Ok(Self(context));
        }
        let context = Box::leak(Box::new(Context::open(driver, ordinal)?));
        open.push(context);
        Ok(Self(context))
    }

    /// The device's index.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// What the device offers.
    pub fn properties(&self) -> &Properties {
        &self.0.properties
    }

    /// The primary context.
    pub fn raw_context(&self) -> sys::CUcontext {
        self.0.raw.get()
    }

    /// Makes the context current on this thread, and gives the driver for raw calls.
    #[inline]
    #[doc(alias = "cuCtxSetCurrent")]
    pub fn bind(&self) -> Result<&'static Driver> {
        // SAFETY: the context is never released.
        unsafe { self.0.driver.cuCtxSetCurrent(self.raw_context()) }?;
        Ok(self.0.driver)
    }

    /// Bytes of device memory that nothing holds.
    #[doc(alias = "cuMemGetInfo")]
    pub fn free_memory(&self) -> Result<usize> {
        let driver = self.bind()?;
        // SAFETY: the call writes two sizes.
        output(|free| unsafe { driver.cuMemGetInfo_v2(free, &mut 0) })
    }

    /// Waits for everything submitted to the device.
    #[doc(alias = "cuCtxSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the call takes no argument.
        Ok(unsafe { self.bind()?.cuCtxSynchronize() }?)
    }

    /// Lets copies between this device and `peer`'s buffers go directly, not through the host.
    #[doc(alias("cuCtxEnablePeerAccess", "cuMemPoolSetAccess"))]
    pub fn enable_peer_access(&self, peer: &Device) -> Result<()> {
        if self == peer {
            return Ok(());
        }
        let (pool, driver) = (peer.default_pool()?, self.bind()?);
        // SAFETY: both contexts and the pool are never released.
        unsafe {
            match driver.cuCtxEnablePeerAccess(peer.raw_context(), 0) {
                Err(CallError::Failed {
                    code: CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
                    ..
                }) => {}
                enabled => enabled?,
            }
            Ok(driver.cuMemPoolSetAccess(pool, &self.read_write_access(), 1)?)
        }
    }

    fn default_pool(&self) -> Result<sys::CUmemoryPool> {
        let driver = self.bind()?;
        // SAFETY: the call writes one handle.
        output(|pool| unsafe { driver.cuDeviceGetDefaultMemPool(pool, self.ordinal() as c_int) })
    }

    pub(crate) fn location(&self) -> sys::CUmemLocation {
        let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE.0 as c_int;
        // SAFETY: a location is its kind and then its id, however a header spells the second.
        unsafe { mem::transmute::<[c_int; 2], _>([kind, self.ordinal() as c_int]) }
    }

    pub(super) fn read_write_access(&self) -> sys::CUmemAccessDesc {
        sys::CUmemAccessDesc {
            location: self.location(),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        }
    }

    pub(crate) fn require(&self, feature: &'static str, version: u32) -> Result<()> {
        require(self.properties().driver_version, feature, version)
    }

    /// Changes whenever this crate takes device memory from the driver.
    pub(crate) fn allocation_count(&self) -> u64 {
        self.0.allocations.load(Ordering::Relaxed)
    }

    pub(super) fn count_allocation(&self) {
        self.0.allocations.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn driver(&self) -> &'static Driver {
        self.0.driver
    }

    pub(super) fn retirement(&self) -> &Retirement {
        &self.0.retirement
    }
}

impl Context {
    fn open(driver: &'static Driver, ordinal: usize) -> Result<Self> {
        let count = count(driver)?;
        if ordinal >= count {
            let problem = format!("there is no GPU {ordinal}; the driver sees {count}");
            return Err(Error::invalid("device", problem));
        }
        // SAFETY: each call writes only to its out-parameter, the name within its length.
        unsafe {
            let driver_version = output(|version| driver.cuDriverGetVersion(version))? as u32;
            require(driver_version, "cuda-replay", 12040)?;
            let device = output(|device| driver.cuDeviceGet(device, ordinal as c_int))?;
            let get = |attribute| {
                output(|value| driver.cuDeviceGetAttribute(value, attribute, device))
                    .map(|value| value as u32)
            };
            let mut name = [0u8; 257];
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), 256, device)?;
            let properties = Properties {
                name: CStr::from_ptr(name.as_ptr().cast())
                    .to_string_lossy()
                    .into(),
                compute_capability: (
                    get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                    get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                ),
                multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                total_memory: output(|bytes| driver.cuDeviceTotalMem_v2(bytes, device))?,
                l2_bytes: get(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
                max_shared_memory: get(
                    Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                )? as usize,
                clusters: get(Attribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0,
                driver_version,
            };
            Ok(Self {
                driver,
                ordinal,
                raw: Handle(output(|raw| driver.cuDevicePrimaryCtxRetain(raw, device))?),
                properties,
                retirement: Retirement::default(),
                allocations: AtomicU64::new(0),
            })
        }
    }
}

fn count(driver: &Driver) -> Result<usize> {
    // SAFETY: the calls take a flag that must be 0, and write one `int`.
    unsafe {
        driver.cuInit(0)?;
        Ok(output(|count| driver.cuDeviceGetCount(count))? as usize)
    }
}

fn require(installed: u32, feature: &'static str, version: u32) -> Result<()> {
    if installed < version {
        let needs = Release(version);
        return Err(Error::DriverTooOld { feature, needs });
    }
    Ok(())
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, {})", self.ordinal(), self.properties().name)
    }
}
