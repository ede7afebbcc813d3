//! Catches work that goes to cudarc's stream in mid-step, where it would overtake the recording.
//!
//! The stream is kept capturing, so such work lands in a graph instead of running.

use std::ptr;
use std::sync::Arc;

use cuda_replay::audit::Audit;
use cuda_replay::driver::Capture;
use cuda_replay::sys::CUstream;
use cuda_replay::{Device, Error, Result};
use cudarc::driver::CudaStream;

const ADVICE: &str = "use the ReplayStream's own method (`temporary` to allocate), \
    or wrap the call in `ReplayStream::foreign`";

pub struct Tripwire {
    device: Device,
    engine: Arc<CudaStream>,
    /// The legacy default stream cannot be captured, but any use of it fails while a blocking
    /// stream is. This is that blocking stream.
    stand_in: Option<CUstream>,
}

// SAFETY: a stream handle may be used from any thread.
unsafe impl Send for Tripwire {}
// SAFETY: as for `Send`.
unsafe impl Sync for Tripwire {}

impl Tripwire {
    pub fn new(device: &Device, engine: &Arc<CudaStream>) -> Result<Self> {
        let mut stand_in = None;
        // Null and 1 both name the legacy stream.
        if engine.cu_stream().addr() <= 1 {
            // SAFETY: the call writes one handle. No flags make a blocking stream.
            unsafe { (device.bind()?).cuStreamCreate(stand_in.insert(ptr::null_mut()), 0) }?;
        }
        Ok(Self {
            device: device.clone(),
            engine: engine.clone(),
            stand_in,
        })
    }

    pub fn arm(&self) -> Result<Capture> {
        let stream = self.stand_in.unwrap_or(self.engine.cu_stream().cast());
        // SAFETY: the stream is alive for as long as `self`, which a step borrows.
        unsafe { Capture::begin(&self.device, stream) }
    }

    /// Ends the capture, and describes what it caught.
    pub fn disarm(&self, armed: Capture) -> Result<Option<String>> {
        let graph = armed.end();
        // cudarc keeps a destructor's error for its next call.
        let failed_drop = self.engine.context().check_err().is_err();
        if failed_drop {
            return Ok(Some(
                "a CudaSlice was dropped, and is leaked; allocate it with \
                 `ReplayStream::temporary`, or drop it after the step"
                    .into(),
            ));
        }
        let Ok(graph) = graph else {
            let problem = "cudarc's stream or its context was used or synchronized";
            return Ok(Some(format!("{problem}; {ADVICE}")));
        };
        // SAFETY: the graph is ours, and a module cannot be unloaded while it is being captured.
        let caught = unsafe { Audit::new(&self.device, graph.raw()) }?;
        let first = caught.nodes().next();
        Ok(first.map(|node| format!("{node} went to cudarc's stream and did not run; {ADVICE}")))
    }

    pub fn error(problem: &str) -> Error {
        Error::invalid("half-ported step", problem)
    }
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        if let (Some(stream), Ok(driver)) = (self.stand_in, self.device.bind()) {
            // SAFETY: the stream is ours, and no step is running.
            let _ = unsafe { driver.cuStreamDestroy_v2(stream) };
        }
    }
}
