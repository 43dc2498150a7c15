//! CUDA graphs: work that is recorded once, and then launched with one call.
//!
//! While a thread records, all that it queues on any stream goes to one capturing stream instead,
//! in the order issued. So waits between streams have nothing left to do, and the real streams stay
//! usable for other threads.

use std::cell::Cell;
use std::sync::Arc;

use super::api::{self, CUgraph, CUgraphExec, CUstream, CUstreamCaptureMode, Handle};
use super::driver::{Context, checked, obtain};
use super::{CudaDevice, CudaStream};
use crate::device::{AllocatorKind, Memory, Stream, lock};
use crate::error::Result;

thread_local! {
    static RECORDING: Cell<Option<Recording>> = const { Cell::new(None) };
}

/// The graph that this thread is recording.
#[derive(Clone, Copy)]
pub(crate) struct Recording {
    pub(super) stream: CUstream,
    /// The address of a 64-bit word that is the graph's own, and keeps its value between launches.
    pub(crate) counter: u64,
}

impl Recording {
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        RECORDING.get()
    }
}

/// Ends the recording, after a panic too.
struct Capture(CUstream);

impl Capture {
    fn begin(recording: Recording) -> Result<Self> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream lives, and only this thread uses it.
        checked("start a graph", unsafe { api::cuStreamBeginCapture_v2(recording.stream, mode) })?;
        RECORDING.set(Some(recording));
        Ok(Self(recording.stream))
    }

    fn end(&self) -> Result<CUgraph> {
        // SAFETY: the stream is capturing.
        unsafe { obtain("record a graph", |graph| api::cuStreamEndCapture(self.0, graph)) }
    }

    fn instantiate(&self) -> Result<CUgraphExec> {
        RECORDING.set(None);
        let graph = self.end()?;
        // SAFETY: the graph is new, and the executable one does not need it.
        unsafe {
            let executable =
                obtain("prepare a graph", |made| api::cuGraphInstantiateWithFlags(made, graph, 0));
            api::cuGraphDestroy(graph);
            executable
        }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if RECORDING.take().is_some() {
            // SAFETY: the graph is new.
            let _ = self.end().map(|graph| unsafe { api::cuGraphDestroy(graph) });
        }
    }
}

pub(crate) struct Graph {
    executable: Handle<CUgraphExec>,
    _counter: Memory,
    context: Arc<Context>,
}

impl Graph {
    /// Records what `work` queues on the GPU of `calc`, and runs none of it. It must not allocate on
    /// that GPU, or copy to or from the host.
    pub(crate) fn record(calc: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let gpu = CudaDevice::behind(calc)?;
        let memory = calc.allocator(AllocatorKind::Device).allocate(size_of::<u64>())?;
        let (_current, counter) = (gpu.make_current()?, memory.start() as u64);
        let launch = calc.native::<CudaStream>()?.begin_launch()?;
        // SAFETY: the memory is new and of this size.
        checked("clear memory", unsafe { api::cuMemsetD8Async(counter, 0, memory.bytes(), launch.stream) })?;
        drop(launch);
        let mut slot = lock(&gpu.recorder);
        let recorder = match &mut *slot {
            Some(recorder) => recorder,
            empty => empty.insert(CudaStream::new(&gpu.context)?),
        };
        let capture = Capture::begin(Recording { stream: recorder.begin_launch()?.stream, counter })?;
        work()?;
        let executable = Handle(capture.instantiate()?);
        Ok(Self { executable, _counter: memory, context: Arc::clone(&gpu.context) })
    }

    /// Queues the recorded work. Every buffer that it uses must still be where it was.
    pub(crate) fn launch(&self, calc: &Stream) -> Result<()> {
        let launch = calc.native::<CudaStream>()?.begin_launch()?;
        // SAFETY: both handles live.
        checked("launch a graph", unsafe { api::cuGraphLaunch(self.executable.0, launch.stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _current = self.context.make_current();
        // SAFETY: made in `record`. A launch in flight still finishes.
        unsafe { api::cuGraphExecDestroy(self.executable.0) };
    }
}
