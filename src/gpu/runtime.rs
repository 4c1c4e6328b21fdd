//! The one interface that CUDA and HIP stand behind, and a stream built on it.

use std::ffi::c_void;

use anyhow::Result;

use super::Device;
use super::devices::BuildProbe;
use crate::upstream::Vendor;

/// A stream, event or graph of the runtime that made it.
#[derive(Clone, Copy)]
pub struct Handle(pub(super) *mut c_void);

/// The calls that timing needs. A handle passed in must be alive and from the same runtime;
/// [`Stream`], their only caller, sees to that.
pub trait Runtime {
    fn devices(&self, build_probe: BuildProbe) -> Result<Vec<Device>>;
    /// Makes the device's primary context, which ggml uses too, current on this thread.
    fn select(&self, ordinal: i32) -> Result<()>;
    fn synchronize(&self, stream: Handle) -> Result<()>;
    fn create_event(&self) -> Result<Handle>;
    fn record(&self, event: Handle, stream: Handle) -> Result<()>;
    fn elapsed_ms(&self, start: Handle, end: Handle) -> Result<f32>;
    fn begin_capture(&self, stream: Handle) -> Result<()>;
    /// Returns the captured work as an executable graph.
    fn end_capture(&self, stream: Handle) -> Result<Handle>;
    fn launch(&self, graph: Handle, stream: Handle) -> Result<()>;
    fn destroy(&self, graph: Handle) -> Result<()>;
}

pub fn open(vendor: Vendor) -> Result<Box<dyn Runtime>> {
    match vendor {
        Vendor::Nvidia => Ok(Box::new(super::cuda::Cuda::open()?)),
        #[cfg(feature = "hip")]
        Vendor::Amd => Ok(Box::new(super::hip::Hip)),
        #[cfg(not(feature = "hip"))]
        Vendor::Amd => anyhow::bail!(
            "this mmq-tune was built without AMD support; install ROCm, then run \
             `cargo install --locked --path . --features hip` in mmq-tune's checkout"
        ),
    }
}

/// ggml's own stream: events on any other would time nothing.
pub struct Stream {
    runtime: Box<dyn Runtime>,
    stream: Handle,
    events: Vec<Handle>,
    /// How many of the events are recorded and not yet read.
    recorded: usize,
    graphs: Vec<Handle>,
}

impl Stream {
    pub fn new(runtime: Box<dyn Runtime>, stream: Handle) -> Stream {
        Stream { runtime, stream, events: Vec::new(), recorded: 0, graphs: Vec::new() }
    }

    /// Captures what `enqueue` puts on the stream, and returns the graph's number.
    pub fn capture(&mut self, enqueue: impl FnOnce()) -> Result<usize> {
        self.runtime.begin_capture(self.stream)?;
        enqueue();
        self.graphs.push(self.runtime.end_capture(self.stream)?);
        Ok(self.graphs.len() - 1)
    }

    pub fn launch(&self, graph: usize) -> Result<()> {
        self.runtime.launch(self.graphs[graph], self.stream)
    }

    pub fn drop_graphs(&mut self) -> Result<()> {
        self.graphs.drain(..).try_for_each(|graph| self.runtime.destroy(graph))
    }

    /// Puts an event on each side of what `enqueue` puts on the stream, without waiting for it.
    pub fn timed(&mut self, enqueue: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        self.mark()?;
        enqueue(self)?;
        self.mark()
    }

    fn mark(&mut self) -> Result<()> {
        if self.recorded == self.events.len() {
            self.events.push(self.runtime.create_event()?);
        }
        self.recorded += 1;
        self.runtime.record(self.events[self.recorded - 1], self.stream)
    }

    /// Waits for the stream, and returns the nanoseconds of each `timed` since the last call.
    pub fn collect(&mut self) -> Result<Vec<f64>> {
        self.runtime.synchronize(self.stream)?;
        let pairs = self.events[..std::mem::take(&mut self.recorded)].chunks_exact(2);
        pairs.map(|pair| Ok(1e6 * f64::from(self.runtime.elapsed_ms(pair[0], pair[1])?))).collect()
    }
}
