//! Calls that were launched on a device and are not yet known to be done and agreed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::RingControl;
use super::deadline::Stopwatch;
use crate::device::cuda::CudaStream;
use crate::device::{Event, Stream};
use crate::error::Result;

/// A point in a stream, to wait for or to order another stream after.
pub(crate) struct Marker {
    pub(super) stream: Stream,
    pub(super) event: Option<Event>,
    /// The sequence number of the last entry before it: in [`InFlightCalls`] on a device, and in
    /// the stream's own queue on the CPU.
    pub(super) sequence: u64,
}

impl Marker {
    pub(crate) fn is_on_device(&self) -> bool {
        self.stream.device().is_some()
    }

    /// On a CPU comm stream, starts the deadlines of the calls before it.
    pub(crate) fn mark_awaited(&self) {
        self.stream.host_queue().inspect(|queue| queue.mark_awaited(self.sequence));
    }

    /// An event that is not done before a device has passed it.
    pub(super) fn end(&self) -> Result<Event> {
        self.event.clone().map_or_else(|| self.stream.mark(), Ok)
    }

    /// Whether a device has done the work before it. On a GPU, no event means all queued work.
    pub(super) fn is_passed(&self) -> Result<bool> {
        match &self.event {
            Some(event) => event.is_done(),
            None => self.stream.native::<CudaStream>()?.is_idle(),
        }
    }
}

struct Entry {
    sequence: u64,
    stream: Stream,
    kind: EntryKind,
}

enum EntryKind {
    Call(DeviceCall),
    /// The stream waits for another's entries up to a sequence number.
    Dependency {
        on: Stream,
        up_to: u64,
    },
}

struct DeviceCall {
    ring: Arc<RingControl>,
    /// Counts the ring's calls.
    number: u64,
    /// The event before it in its stream.
    start: Event,
    /// The event after it, once it has been launched.
    end: Option<Event>,
    /// Runs from when it was first seen at the head of its stream.
    running: Option<Stopwatch>,
}

/// In the order of issue.
#[derive(Default)]
pub(super) struct InFlightCalls {
    entries: VecDeque<Entry>,
    heads: StreamHeads,
    /// The sequence number of the last entry that was added.
    pub(super) sequence: u64,
}

impl InFlightCalls {
    fn push(&mut self, stream: &Stream, kind: EntryKind) {
        self.sequence += 1;
        self.entries.push_back(Entry { sequence: self.sequence, stream: stream.clone(), kind });
        self.heads.add(stream, self.sequence);
    }

    /// Adds the ring's call with this `number`, and returns its sequence number.
    pub(super) fn add_call(
        &mut self,
        stream: &Stream,
        ring: &Arc<RingControl>,
        number: u64,
        start: Event,
    ) -> u64 {
        let call = DeviceCall { ring: Arc::clone(ring), number, start, end: None, running: None };
        self.push(stream, EntryKind::Call(call));
        self.sequence
    }

    /// Completes [`Self::add_call`]. Returns false if the call has been aborted meanwhile.
    pub(super) fn set_end(&mut self, sequence: u64, event: Event) -> bool {
        let entry = self.entries.iter_mut().rfind(|entry| entry.sequence == sequence);
        let Some(Entry { kind: EntryKind::Call(call), .. }) = entry else { return false };
        call.end = Some(event);
        true
    }

    /// Notes that `stream` waits for the entries of `on` up to a sequence number.
    pub(super) fn add_dependency(&mut self, stream: &Stream, on: &Stream, up_to: u64) {
        if self.is_pending(on, up_to) {
            self.push(stream, EntryKind::Dependency { on: on.clone(), up_to });
        }
    }

    /// Whether `stream`, up to `sequence`, depends on a call that has not been retired.
    pub(super) fn is_pending(&self, stream: &Stream, sequence: u64) -> bool {
        self.heads.is_pending(stream, sequence)
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Drops the calls that are done and agreed, and marks the next on each stream as started.
    pub(super) fn retire(&mut self) -> Result<()> {
        let Self { entries, heads, .. } = self;
        let mut outcome = Ok(());
        heads.0.clear();
        entries.retain(|Entry { sequence, stream, kind }| {
            let stays = match kind {
                EntryKind::Dependency { on, up_to } => heads.is_pending(on, *up_to),
                EntryKind::Call(_) if heads.is_pending(stream, *sequence) => true,
                EntryKind::Call(DeviceCall { ring, number, end, .. }) => {
                    let done = end.as_ref().map_or(Ok(false), Event::is_done);
                    // An aborted call ends too, so the ring's health is asked last.
                    let agreed = done.and_then(|done| {
                        Ok(done
                            && ring.agrees(*number)?
                            && !ring.was_given_up(*number)
                            && ring.check().map(|()| true)?)
                    });
                    if let Ok(true) = agreed {
                        ring.finish(*number);
                        return false;
                    }
                    // Compute before it ends without help, so for cycles the call counts as started.
                    ring.start(*number);
                    if let (Err(cause), Ok(())) = (agreed, &outcome) {
                        outcome = Err(ring.fail(cause));
                    }
                    true
                }
            };
            if stays {
                heads.add(stream, *sequence);
            }
            stays
        });
        outcome
    }

    /// The ring of a call that has been at the head of its stream for longer than that ring's timeout.
    pub(super) fn find_overdue(
        &mut self,
        timeout_of: impl Fn(&RingControl) -> Duration,
    ) -> Option<Arc<RingControl>> {
        for Entry { sequence, stream, kind } in &mut self.entries {
            let EntryKind::Call(call) = kind else { continue };
            if self.heads.is_pending(stream, *sequence - 1) {
                continue;
            }
            // An event that fails must not put the deadline off.
            if call.running.is_none() && call.start.is_done().unwrap_or(true) {
                call.running = Some(Stopwatch::since(Instant::now()));
            }
            if call.running.as_mut().is_some_and(|running| running.lap() > timeout_of(&call.ring)) {
                return Some(Arc::clone(&call.ring));
            }
        }
        None
    }

    /// Whether they are all receives that no other stream waits for.
    pub(super) fn are_unawaited_receives(&self) -> bool {
        let is_receive =
            |entry: &Entry| matches!(&entry.kind, EntryKind::Call(call) if call.ring.only_receives());
        !self.entries.is_empty() && self.entries.iter().all(is_receive)
    }

    /// Each ring that has a call in flight, once.
    pub(super) fn rings(&self) -> Vec<Arc<RingControl>> {
        let mut rings = Vec::new();
        for entry in &self.entries {
            if let EntryKind::Call(DeviceCall { ring, .. }) = &entry.kind
                && !rings.iter().any(|known| Arc::ptr_eq(known, ring))
            {
                rings.push(Arc::clone(ring));
            }
        }
        rings
    }

    /// Forgets all calls, and returns the end of the last one that was launched on each stream.
    pub(super) fn clear(&mut self) -> Vec<(Stream, Event)> {
        self.heads.0.clear();
        let mut ends: Vec<(Stream, Event)> = Vec::new();
        for Entry { stream, kind, .. } in self.entries.drain(..).rev() {
            if let EntryKind::Call(DeviceCall { end: Some(end), .. }) = kind
                && !ends.iter().any(|(known, _)| known.is(&stream))
            {
                ends.push((stream, end));
            }
        }
        ends
    }
}

/// Each stream that has entries, with the sequence number of its first.
#[derive(Default)]
struct StreamHeads(Vec<(Stream, u64)>);

impl StreamHeads {
    fn is_pending(&self, stream: &Stream, sequence: u64) -> bool {
        self.0.iter().any(|(known, first)| known.is(stream) && *first <= sequence)
    }

    fn add(&mut self, stream: &Stream, sequence: u64) {
        if !self.is_pending(stream, sequence) {
            self.0.push((stream.clone(), sequence));
        }
    }
}
