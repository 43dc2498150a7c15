//! Calls that were launched on a device and are not yet known to be done and agreed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::RingControl;
use crate::device::cuda::CudaStream;
use crate::device::{Event, Stream};
use crate::error::Result;

/// A point in a stream, to wait for or to order another stream after.
pub(crate) struct Marker {
    pub(super) stream: Stream,
    pub(super) event: Option<Event>,
    /// On a device, the calls in flight' ticket at that point; on a CPU comm stream, the job's.
    pub(super) ticket: u64,
}

impl Marker {
    /// Sleeps until a CPU comm stream has passed it. Unlike a wait, this does not count as a stall.
    pub(crate) fn sleep(&self) {
        self.stream.host_queue().inspect(|queue| queue.sleep_until(self.ticket, Duration::MAX));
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
    ticket: u64,
    stream: Stream,
    what: What,
}

enum What {
    /// `done` is absent while the call is being launched.
    Call { ring: Arc<RingControl>, call: u64, done: Option<Event> },
    /// The stream waits for another, up to a ticket.
    Fence { on: Stream, up_to: u64 },
}

/// In the order of issue.
#[derive(Default)]
pub(super) struct InFlightCalls {
    entries: VecDeque<Entry>,
    /// Each stream that an entry holds up, with the first such entry's ticket.
    held: Vec<(Stream, u64)>,
    pub(super) ticket: u64,
    /// How many calls have ever been retired.
    pub(super) retired: u64,
}

impl InFlightCalls {
    fn push(&mut self, stream: &Stream, what: What) {
        self.ticket += 1;
        self.entries.push_back(Entry { ticket: self.ticket, stream: stream.clone(), what });
        hold(&mut self.held, stream, self.ticket);
    }

    /// Returns the call's ticket.
    pub(super) fn launch(&mut self, stream: &Stream, ring: &Arc<RingControl>, call: u64) -> u64 {
        self.push(stream, What::Call { ring: Arc::clone(ring), call, done: None });
        self.ticket
    }

    /// Completes a `launch`.
    pub(super) fn launched(&mut self, ticket: u64, event: Event) {
        let entry = self.entries.iter_mut().rfind(|entry| entry.ticket == ticket);
        if let Some(Entry { what: What::Call { done, .. }, .. }) = entry {
            *done = Some(event);
        }
    }

    pub(super) fn fence(&mut self, stream: &Stream, on: &Stream, up_to: u64) {
        if self.holds(on, up_to) {
            self.push(stream, What::Fence { on: on.clone(), up_to });
        }
    }

    /// Whether `stream`, up to `ticket`, depends on a call that has not been retired.
    pub(super) fn holds(&self, stream: &Stream, ticket: u64) -> bool {
        holds(&self.held, stream, ticket)
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Drops the calls that are done and agreed, and marks the next on each stream as started.
    pub(super) fn retire(&mut self) -> Result<()> {
        let Self { entries, held, retired, .. } = self;
        let mut outcome = Ok(());
        held.clear();
        entries.retain(|Entry { ticket, stream, what }| {
            let stays = match what {
                What::Fence { on, up_to } => holds(held, on, *up_to),
                What::Call { .. } if holds(held, stream, *ticket) => true,
                What::Call { ring, call, done } => {
                    let done = done.as_ref().map_or(Ok(false), Event::is_done);
                    // An aborted call ends too, so the ring's health is asked last.
                    let agreed = done
                        .and_then(|done| Ok(done && ring.agrees(*call)? && ring.check().map(|()| true)?));
                    if let Ok(true) = agreed {
                        ring.finish(*call);
                        *retired += 1;
                        return false;
                    }
                    ring.start(*call);
                    if let (Err(cause), Ok(())) = (agreed, &outcome) {
                        outcome = Err(ring.fail(cause));
                    }
                    true
                }
            };
            if stays {
                hold(held, stream, *ticket);
            }
            stays
        });
        outcome
    }

    /// Each ring that has a call in flight, once.
    pub(super) fn rings(&self) -> Vec<Arc<RingControl>> {
        let mut rings = Vec::new();
        for entry in &self.entries {
            if let What::Call { ring, .. } = &entry.what
                && !rings.iter().any(|known| Arc::ptr_eq(known, ring))
            {
                rings.push(Arc::clone(ring));
            }
        }
        rings
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.held.clear();
    }
}

fn holds(held: &[(Stream, u64)], stream: &Stream, ticket: u64) -> bool {
    held.iter().any(|(known, first)| known.is(stream) && *first <= ticket)
}

fn hold(held: &mut Vec<(Stream, u64)>, stream: &Stream, ticket: u64) {
    if !holds(held, stream, ticket) {
        held.push((stream.clone(), ticket));
    }
}
