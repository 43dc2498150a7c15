//! CUDA graphs: work that is recorded once, and then launched with one call.
//!
//! While a thread records, all that it queues on any stream goes to one capturing stream instead,
//! in the order issued. So waits between streams have nothing left to do, and the real streams stay
//! usable for other threads.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::driver::{Context, checked};
use super::{CudaDevice, CudaStream};
use crate::device::{AllocatorKind, Memory, Stream, lock};
use crate::error::Result;

thread_local! {
    static RECORDING: Cell<Option<Recording>> = const { Cell::new(None) };
}

/// The graph that this thread is recording.
#[derive(Clone, Copy)]
pub(crate) struct Recording {
    pub(super) stream: sys::CUstream,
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
struct Capture(sys::CUstream);

impl Capture {
    fn begin(recording: Recording) -> Result<Self> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream lives, and only this thread uses it.
        checked("start a graph", unsafe { result::stream::begin_capture(recording.stream, mode) })?;
        RECORDING.set(Some(recording));
        Ok(Self(recording.stream))
    }

    fn instantiate(&self) -> Result<sys::CUgraphExec> {
        RECORDING.set(None);
        let mut executable = ptr::null_mut();
        // SAFETY: the stream is capturing. The executable graph does not need the captured one.
        unsafe {
            let graph = checked("record a graph", result::stream::end_capture(self.0))?;
            let outcome = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result();
            let _ = result::graph::destroy(graph);
            checked("prepare a graph", outcome).map(|()| executable)
        }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if RECORDING.take().is_some() {
            // SAFETY: the stream is capturing.
            let _ = unsafe { result::stream::end_capture(self.0).map(|graph| result::graph::destroy(graph)) };
        }
    }
}

pub(crate) struct Graph {
    executable: usize,
    _counter: Memory,
    context: Arc<Context>,
}

impl Graph {
    /// Records what `work` queues on the GPU of `calc`, and runs none of it. It must not allocate on
    /// that GPU, or copy to or from the host.
    pub(crate) fn record(calc: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let gpu = CudaDevice::behind(calc)?;
        let memory = calc.allocator(AllocatorKind::Device).allocate(size_of::<u64>())?;
        let (counter, stream) = (memory.start() as u64, calc.native::<CudaStream>()?.bind()?);
        // SAFETY: the memory is new and of this size.
        checked("clear memory", unsafe { result::memset_d8_async(counter, 0, memory.bytes(), stream) })?;
        let mut slot = lock(&gpu.recorder);
        let recorder = match &mut *slot {
            Some(recorder) => recorder,
            empty => empty.insert(CudaStream::new(&gpu.context)?),
        };
        let capture = Capture::begin(Recording { stream: recorder.bind()?, counter })?;
        work()?;
        let executable = capture.instantiate()? as usize;
        Ok(Self { executable, _counter: memory, context: Arc::clone(&gpu.context) })
    }

    /// Queues the recorded work. Every buffer that it uses must still be where it was.
    pub(crate) fn launch(&self, calc: &Stream) -> Result<()> {
        let stream = calc.native::<CudaStream>()?.bind()?;
        // SAFETY: both handles live.
        checked("launch a graph", unsafe { result::graph::launch(self.executable as _, stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: made in `record`. A launch in flight still finishes.
        let _ = unsafe { result::graph::exec_destroy(self.executable as _) };
    }
}
