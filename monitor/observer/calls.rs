//! The calls of one observed ring that are not known to have ended.

use std::cell::LazyCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use crate::device::DeviceEvent;
use crate::device::cuda::{CudaEvent, RelaxedCapture};
use crate::error::Result;
use crate::monitor::{CallKind, Lane, RingControl, Signature, SiteCache};

/// `cudaStreamPerThread`, which stands for another stream on each thread.
const PER_THREAD_STREAM: usize = 2;

thread_local! {
    static THREAD: LazyCell<i32> = const { LazyCell::new(|| rustix::thread::gettid().as_raw_pid()) };
}

#[inline]
fn current_thread() -> i32 {
    THREAD.with(|id| **id)
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct StreamId(usize, i32);

impl StreamId {
    #[inline]
    pub(super) fn of(handle: usize) -> Self {
        Self(handle, if handle == PER_THREAD_STREAM { current_thread() } else { 0 })
    }
}

/// Whether these calls cannot end before every member has begun its own, however much is buffered.
#[inline]
pub(super) fn needs_all_peers(entries: &[(Lane, Signature)]) -> bool {
    use CallKind::*;
    entries.iter().all(|(_, call)| matches!(call.kind, AllReduce | ReduceScatter | AllGather | AllToAll))
}

/// How the end of a call will show.
pub(super) enum End {
    /// The thread with this kernel id is in the library, which waits for peers when it opens connections.
    InLibrary(i32),
    /// The library's own thread has yet to queue it.
    NotQueued,
    Event(CudaEvent),
    /// It has gone into a graph, or its stream takes no event of ours. It counts as ended.
    Unobservable,
}

/// What one group has launched on one ring.
pub(super) struct Call {
    /// Counts the ring's calls, from 1.
    pub(super) number: u64,
    pub(super) order: u64,
    pub(super) stream: StreamId,
    /// The event before it, if it may wait for work that we do not see and that would matter.
    pub(super) start: Option<CudaEvent>,
    pub(super) end: End,
    pub(super) needs_all_peers: bool,
    /// When the watching thread first saw it, and first saw it running.
    pub(super) seen_since: Option<Instant>,
    pub(super) running_since: Option<Instant>,
}

impl Call {
    #[inline]
    pub(super) fn new(
        number: u64,
        order: u64,
        stream: StreamId,
        start: Option<CudaEvent>,
        needs_all_peers: bool,
    ) -> Self {
        let end = End::InLibrary(current_thread());
        Self { number, order, stream, start, end, needs_all_peers, seen_since: None, running_since: None }
    }

    /// An error of the GPU is the program's to report, and ends all its work.
    fn has_ended(&self) -> bool {
        match &self.end {
            End::InLibrary(_) | End::NotQueued => false,
            End::Event(event) => event.is_done().unwrap_or(true),
            End::Unobservable => true,
        }
    }
}

/// Since when a ring's first call has seemed to need a peer that has gone.
#[derive(Clone, Copy)]
pub(super) struct Loss {
    pub(super) call: u64,
    pub(super) since: Instant,
}

pub(super) struct RingCalls {
    pub(super) control: Arc<RingControl>,
    /// The library runs them in this order, whichever streams they are on.
    pub(super) calls: VecDeque<Call>,
    pub(super) sites: SiteCache,
    pub(super) loss: Option<Loss>,
    pub(super) has_lost_a_peer: Arc<AtomicBool>,
    /// Whether the cause of a failure has been printed.
    pub(super) is_explained: bool,
    ended: u64,
}

impl RingCalls {
    pub(super) fn new(control: Arc<RingControl>) -> Self {
        let (calls, sites, loss, has_lost_a_peer, is_explained, ended) = Default::default();
        Self { control, calls, sites, loss, has_lost_a_peer, is_explained, ended }
    }

    #[inline]
    pub(super) fn next_number(&self) -> u64 {
        self.ended + self.calls.len() as u64 + 1
    }

    /// Whether a new call on `ring` and `stream` could wait for one of these, by way of the program's events.
    #[inline]
    pub(super) fn may_hold_up(&self, ring: &Arc<RingControl>, stream: StreamId) -> bool {
        !Arc::ptr_eq(&self.control, ring) && self.calls.back().is_some_and(|last| last.stream != stream)
    }

    /// Drops the calls that have ended, and gives their events to `spare`. A mismatch is an error.
    pub(super) fn retire(&mut self, spare: &mut Vec<CudaEvent>) -> Result<()> {
        let _relaxed = RelaxedCapture::begin();
        let count = self.calls.partition_point(Call::has_ended);
        for call in self.calls.drain(..count) {
            spare.extend(call.start);
            spare.extend(if let End::Event(event) = call.end { Some(event) } else { None });
        }
        self.ended += count as u64;
        self.control.retire_ended(self.ended)
    }
}
