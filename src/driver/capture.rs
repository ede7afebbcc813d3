//! Stream capture that always ends, and that this crate's destructors cannot spoil.

use std::mem::ManuallyDrop;
use std::ptr;

use super::retirement::Reprieve;
use super::{Device, RawGraph, output, stream};
use crate::Result;
use crate::sys::{self, CUstreamCaptureMode};

const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// An open capture, in relaxed mode. Dropping it ends the capture and discards the graph.
///
/// While it is open, this crate's frees and destroys on the device wait, on every thread.
#[must_use]
pub struct Capture {
    device: Device,
    stream: sys::CUstream,
    /// Whether the graph is the capture's own, and not the body of a node.
    owns_graph: bool,
    _reprieve: Reprieve,
}

impl Capture {
    /// Starts capturing `stream` into a new graph.
    ///
    /// # Safety
    /// `stream` is a stream of `device` that outlives the capture, and backs no [`Stream`](super::Stream)
    /// whose buffers are used or dropped meanwhile.
    #[doc(alias = "cuStreamBeginCapture")]
    pub unsafe fn begin(device: &Device, stream: sys::CUstream) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        unsafe { Self::begin_into(device, stream, None) }
    }

    pub(super) unsafe fn begin_into(
        device: &Device,
        stream: sys::CUstream,
        graph: Option<sys::CUgraph>,
    ) -> Result<Self> {
        let reprieve = Reprieve::begin(device);
        let driver = device.bind()?;
        // SAFETY: the caller vouches for the stream and the graph.
        unsafe {
            match graph {
                None => driver.cuStreamBeginCapture_v2(stream, RELAXED),
                Some(graph) => {
                    let (after, edges) = (ptr::null(), ptr::null());
                    driver.cuStreamBeginCaptureToGraph(stream, graph, after, edges, 0, RELAXED)
                }
            }
        }?;
        Ok(Self {
            device: device.clone(),
            stream,
            owns_graph: graph.is_none(),
            _reprieve: reprieve,
        })
    }

    /// Ends the capture, and returns what it holds.
    #[doc(alias = "cuStreamEndCapture")]
    pub fn end(self) -> Result<RawGraph> {
        let device = self.device.clone();
        // SAFETY: `begin` made the graph, and nothing else owns it.
        self.finish()
            .map(|graph| unsafe { RawGraph::from_raw(&device, graph) })
    }

    pub(super) fn finish(self) -> Result<sys::CUgraph> {
        let this = ManuallyDrop::new(self);
        let graph = this.end_capture();
        // SAFETY: `this` is never used or dropped again.
        drop(unsafe { ptr::read(&this._reprieve) });
        graph
    }

    fn end_capture(&self) -> Result<sys::CUgraph> {
        // The capture must end even if the context cannot be made current.
        let driver = self.device.bind().unwrap_or(self.device.driver());
        // SAFETY: the stream outlives the capture, and the call writes one handle.
        output(|graph| unsafe { driver.cuStreamEndCapture(self.stream, graph) })
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if let (Ok(graph), true) = (self.end_capture(), self.owns_graph) {
            // SAFETY: `begin` made the graph, and nothing else owns it.
            drop(unsafe { RawGraph::from_raw(&self.device, graph) });
        }
    }
}

impl Device {
    /// Lends a stream that nothing else uses, to be captured.
    pub(crate) fn with_capture_stream<T>(
        &self,
        work: impl FnOnce(sys::CUstream) -> Result<T>,
    ) -> Result<T> {
        struct Lent<'a>(&'a Device, super::Handle<sys::CUstream_st>);
        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                // SAFETY: the loan is over.
                unsafe { stream::destroy(self.0, self.1) };
            }
        }
        let lent = Lent(self, stream::create(self)?);
        work(lent.1.get())
    }
}
