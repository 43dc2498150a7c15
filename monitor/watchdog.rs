//! Work on streams: ordering it, waiting for it, and aborting the calls that cannot finish.
//!
//! A host thread can block inside a device's driver, behind a collective that will never end. So
//! from a rank's first call on a device, a watchdog thread checks the calls in flight too.
//!
//! A failed wait gives the aborted work half a second to end, but it may run later, as behind a long kernel.
//! Until it has ended, no device memory from before the failure is freed, and later work on the calc stream
//! waits. In Python, the call's tensors are kept alive too, and the caller's stream waits.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::in_flight::{InFlightCalls, Marker};
use super::{Abortable, Monitor, RingControl, WaitKind, hold};
use crate::device::cuda::RelaxedCapture;
use crate::device::{Event, HostCallback, Place, Quarantine, Stream, lock};
use crate::error::{Error, Result, error};

const WATCHDOG_INTERVAL: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long a failed wait gives the aborted work to end. What runs on after that is quarantined.
const DRAIN_LIMIT: Duration = Duration::from_millis(500);
/// How long an engine's error waits for the control channel to find a better cause.
const ROOT_CAUSE_LIMIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Watchdog {
    state: Arc<Mutex<State>>,
    /// Whether the rules of [`hold`] apply.
    holds_failed_calls: AtomicBool,
    /// It runs until the sender is dropped.
    thread: Mutex<Option<(Sender<()>, JoinHandle<()>)>>,
    /// Each engine is ended on a thread of its own, since ending one can wait for another.
    cleanup_threads: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct State {
    in_flight: InFlightCalls,
    /// Why calls in flight were aborted, until a wait has returned it.
    unreported: Option<Error>,
    /// Rings with a call in a CUDA graph, which may be replayed at any time.
    captured: Vec<Weak<RingControl>>,
}

impl Monitor {
    /// For a program that reads its calls' outputs without waiting here.
    pub(crate) fn hold_failed_calls(&self) {
        self.devices.holds_failed_calls.store(true, Relaxed);
    }

    /// Runs `launch`, which queues the ring's `call` on `stream`, and watches the call from then on.
    ///
    /// If `is_captured`, the call goes into a graph instead. It then only holds a place in `stream`,
    /// and is done once the peers have posted theirs.
    pub(crate) fn track_launch(
        self: &Arc<Self>,
        stream: &Stream,
        ring: &Arc<RingControl>,
        call: u64,
        is_captured: bool,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mark = || if is_captured { Ok(Event::default()) } else { stream.mark() };
        let tracked = || {
            self.start_watchdog()?;
            let start = mark()?;
            let mut state = lock(&self.devices.state);
            let sequence = state.in_flight.add_call(stream, ring, call, start);
            // The call may read what an aborted one should have written, and must not pass that on.
            let unreported = state.unreported.clone();
            if is_captured && !ring.is_in_graph.swap(true, Relaxed) {
                state.captured.push(Arc::downgrade(ring));
            }
            drop(state);
            unreported.map_or(Ok(()), Err)?;
            if self.devices.holds_failed_calls.load(Relaxed) {
                ring.compare_posted(call)?;
            }
            launch()?;
            let end = mark()?;
            if !lock(&self.devices.state).in_flight.set_end(sequence, end.clone()) {
                self.quarantine(stream.place(), Ok(end));
            }
            Ok(())
        };
        tracked().map_err(|cause| {
            let first = ring.fail(cause);
            self.abort_in_flight(&first);
            lock(&self.devices.state).unreported = None;
            self.quarantine_buffers(stream, mark());
            first
        })
    }

    fn start_watchdog(self: &Arc<Self>) -> Result<()> {
        let mut watchdog = lock(&self.devices.thread);
        if watchdog.is_none() {
            let (keep_running, stopped) = mpsc::channel();
            let monitor = Arc::clone(self);
            let started = thread::Builder::new().name("ringops-watchdog".into()).spawn(move || {
                while stopped.recv_timeout(WATCHDOG_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    monitor.check_in_flight();
                }
            });
            *watchdog =
                Some((keep_running, started.map_err(|cause| Error::io("start the watchdog", cause))?));
        }
        Ok(())
    }

    /// How many calls on a device, and waits for them, are not yet known to be done.
    pub(crate) fn calls_in_flight(&self) -> usize {
        lock(&self.devices.state).in_flight.len()
    }

    /// Whether a call on `ring` has yet to end on its device.
    pub(crate) fn is_in_flight(&self, ring: &Arc<RingControl>) -> bool {
        self.check_in_flight();
        lock(&self.devices.state).in_flight.rings().iter().any(|known| Arc::ptr_eq(known, ring))
    }

    /// Retires the calls that are done. If one cannot finish, aborts them all.
    pub(crate) fn check_in_flight(&self) {
        let _relaxed = RelaxedCapture::begin();
        let mut state = lock(&self.devices.state);
        // First, since a peer that has ended after its part in a finished call is no fault.
        let retired = state.in_flight.retire();
        state.captured.retain(|ring| ring.strong_count() > 0);
        let captured: Vec<_> = state.captured.iter().filter_map(Weak::upgrade).collect();
        let rings = state.in_flight.rings();
        drop(state);
        let inspect_captured = |ring: &Arc<RingControl>| {
            ring.check()?;
            ring.find_lost_member("has a CUDA graph with calls on").map_err(|cause| ring.fail(cause))
        };
        let inspect = |ring: &Arc<RingControl>| {
            ring.find_fault()?;
            let engine = ring.engine.get().and_then(Weak::upgrade);
            engine
                .map_or(Ok(()), |engine| engine.poll())
                .map_err(|cause| self.fail_with_root_cause(ring, cause))
        };
        let outcome = retired.and_then(|()| {
            rings.iter().try_for_each(inspect)?;
            captured.iter().try_for_each(inspect_captured)?;
            let overdue = lock(&self.devices.state).in_flight.find_overdue(|ring| self.timeout_of(ring));
            overdue.map_or(Ok(()), |ring| Err(ring.fail(self.overdue(&ring, self.timeout_of(&ring)))))
        });
        if let Err(cause) = outcome {
            self.abort_in_flight(&cause);
        }
    }

    /// Fails the ring for an engine's error. A library sees a dying peer's sockets close a moment
    /// before the process ends, and cannot name it, so the control channel gets that moment.
    pub(crate) fn fail_with_root_cause(&self, ring: &RingControl, cause: Error) -> Error {
        let start = Instant::now();
        while ring.size > 1 && ring.find_fault().is_ok() && start.elapsed() < ROOT_CAUSE_LIMIT {
            thread::sleep(5 * POLL_INTERVAL);
        }
        ring.fail(cause)
    }

    /// Streams tie rings together, so one failure fails every ring that has a call in flight.
    pub(crate) fn abort_in_flight(&self, cause: &Error) {
        let mut state = lock(&self.devices.state);
        let mut rings = state.in_flight.rings();
        let has_failed =
            |ring: &mut Weak<RingControl>| ring.upgrade().is_some_and(|ring| ring.check().is_err());
        let in_graphs: Vec<_> =
            state.captured.extract_if(.., has_failed).filter_map(|ring| ring.upgrade()).collect();
        // A framework's program may post a receive that is never met.
        let is_harmless = self.devices.holds_failed_calls.load(Relaxed)
            && in_graphs.is_empty()
            && state.in_flight.are_unawaited_receives();
        rings.extend(in_graphs);
        // Another thread has already dealt with this failure, and these calls came after it.
        if rings.iter().all(|ring| ring.check().is_ok()) {
            return;
        }
        for (stream, end) in state.in_flight.clear() {
            self.quarantine(stream.place(), Ok(end));
        }
        if !is_harmless {
            state.unreported.get_or_insert_with(|| cause.clone());
        }
        for ring in rings {
            ring.fail(cause.clone());
            if let Some(engine) = ring.engine.get().and_then(Weak::upgrade) {
                self.abort_engine(ring, engine);
            }
        }
    }

    /// Aborts the engine of a failed ring on a device, without blocking.
    pub(crate) fn abort_engine(&self, ring: Arc<RingControl>, engine: Arc<dyn Abortable>) {
        let (rank, state) = (self.table.rank, Arc::clone(&self.devices.state));
        let holds = self.devices.holds_failed_calls.load(Relaxed);
        self.spawn_cleanup(move || {
            if holds {
                hold::until_reported(rank, &ring, || lock(&state).unreported.clone());
            }
            engine.abort();
        });
    }

    /// Frees none of the memory that is now allocated on `place` until the work before `end` is over.
    /// If the device cannot tell when that is, the memory is leaked.
    pub(crate) fn quarantine(&self, place: Place, end: Result<Event>) {
        let quarantine = Quarantine::begin(place);
        let Ok(end) = end else { return };
        if let Ok(true) = end.is_done() {
            return quarantine.end();
        }
        self.spawn_cleanup(move || {
            while let Ok(done) = end.is_done() {
                if done {
                    return quarantine.end();
                }
                thread::sleep(5 * POLL_INTERVAL);
            }
        });
    }

    /// For a caller who gets its buffers back with an error, while `stream` may use them until `end`.
    /// They are not freed before then, and work on the calc stream, which may reuse them, waits.
    fn quarantine_buffers(&self, stream: &Stream, end: Result<Event>) {
        self.quarantine(stream.place(), end.clone());
        let _ = end.and_then(|end| stream.calc_waits_for(&end));
    }

    /// For a caller who learns without a wait that the calls before `marker` have failed. It may drop
    /// their buffers at once, and its next wait does not fail for the same `cause`.
    pub(crate) fn hand_over_failure(&self, marker: &Marker, cause: &Error) {
        self.abort_in_flight(cause);
        lock(&self.devices.state).unreported.take_if(|other| other.to_string() == cause.to_string());
        self.quarantine(marker.stream.place(), marker.end());
    }

    /// Keeps the error of a wait on a device that had no caller to return it to, for the next wait.
    pub(crate) fn report_later(&self, cause: &Error) {
        lock(&self.devices.state).unreported.get_or_insert_with(|| cause.clone());
    }

    /// Returns why calls in flight were aborted, unless a wait has already.
    pub(crate) fn take_unreported(&self) -> Result<()> {
        lock(&self.devices.state).unreported.take().map_or(Ok(()), Err)
    }

    /// For a caller who has got `cause` elsewhere, so that its next wait does not fail for calls that were aborted
    /// with an error of that kind.
    pub(crate) fn mark_reported(&self, cause: &Error) {
        self.check_in_flight();
        lock(&self.devices.state).unreported.take_if(|other| other.kind() == cause.kind());
    }

    /// Runs something that may block on a thread of its own.
    pub(crate) fn spawn_cleanup(&self, work: impl FnOnce() + Send + 'static) {
        let mut threads = lock(&self.devices.cleanup_threads);
        threads.extract_if(.., |thread| thread.is_finished()).for_each(|thread| drop(thread.join()));
        threads.extend(thread::Builder::new().name("ringops-cleanup".into()).spawn(|| {
            let _relaxed = RelaxedCapture::begin();
            work();
        }));
    }

    /// Stops the watchdog, gives the cleanup threads until `limit`, and ends the relay.
    pub(crate) fn shut_down(&self, limit: Duration) {
        let watchdog = lock(&self.devices.thread).take();
        if let Some((keep_running, thread)) = watchdog {
            drop(keep_running);
            let _ = thread.join();
        }
        // No call is left to return it, and it would keep the engines from being aborted.
        lock(&self.devices.state).unreported = None;
        let start = Instant::now();
        while lock(&self.devices.cleanup_threads).iter().any(|thread| !thread.is_finished())
            && start.elapsed() < limit
        {
            thread::sleep(POLL_INTERVAL);
        }
        drop(lock(&self.relay).take());
    }

    /// The point that `stream` has been queued up to.
    pub(crate) fn mark(&self, stream: &Stream) -> Result<Marker> {
        Ok(self.marker(stream, Some(stream.mark()?)))
    }

    fn marker(&self, stream: &Stream, event: Option<Event>) -> Marker {
        let sequence = match stream.host_queue() {
            Some(queue) => queue.last_sequence(),
            None => lock(&self.devices.state).in_flight.sequence,
        };
        Marker { stream: stream.clone(), event, sequence }
    }

    /// Queues a callback on a CPU comm stream.
    pub(crate) fn submit(&self, stream: &Stream, callback: Arc<dyn HostCallback>) -> Result<Marker> {
        let queue = stream.host_queue().ok_or_else(|| error!(Invalid, "not a CPU comm stream"))?;
        Ok(Marker { stream: stream.clone(), event: None, sequence: queue.submit(callback)? })
    }

    /// Orders `stream`'s later work after `marker`. On the CPU that blocks the calling thread.
    pub(crate) fn order(&self, stream: &Stream, marker: &Marker) -> Result<()> {
        if stream.device().is_none() {
            return self.wait_for(marker);
        }
        lock(&self.devices.state).in_flight.add_dependency(stream, &marker.stream, marker.sequence);
        marker.event.iter().try_for_each(|event| stream.wait(event))
    }

    /// Orders a device stream's later work after all that `other` has queued, by way of `event`.
    pub(crate) fn follow(&self, stream: &Stream, other: &Stream, event: &Event) -> Result<()> {
        let mut state = lock(&self.devices.state);
        let sequence = state.in_flight.sequence;
        state.in_flight.add_dependency(stream, other, sequence);
        drop(state);
        other.record(event)?;
        stream.wait(event)
    }

    /// Whether the work before `marker` is done, and every call in it agreed.
    pub(crate) fn has_reached(&self, marker: &Marker) -> Result<bool> {
        let Some(device) = marker.stream.device() else {
            return Ok(marker.stream.host_queue().is_none_or(|queue| queue.has_finished(marker.sequence)));
        };
        let done = marker.is_passed()?;
        if self.poll_in_flight(done, |in_flight| in_flight.is_pending(&marker.stream, marker.sequence))?
            || !done
        {
            return Ok(false);
        }
        device.take_error().map(|()| true)
    }

    /// Answers `question` about the calls in flight, after retiring some if asked to.
    fn poll_in_flight(&self, retire: bool, question: impl FnOnce(&InFlightCalls) -> bool) -> Result<bool> {
        let mut state = lock(&self.devices.state);
        if retire && let Err(cause) = state.in_flight.retire() {
            drop(state);
            self.abort_in_flight(&cause);
            state = lock(&self.devices.state);
        }
        state.unreported.take().map_or_else(|| Ok(question(&state.in_flight)), Err)
    }

    /// Blocks until [`Self::has_reached`].
    pub(crate) fn wait_for(&self, marker: &Marker) -> Result<()> {
        if let Some(queue) = marker.stream.host_queue() {
            return self.wait_for_queue(queue, marker.sequence);
        }
        let is_pending = || lock(&self.devices.state).in_flight.is_pending(&marker.stream, marker.sequence);
        // Calls have their own deadlines. That of the work behind them starts when they have ended.
        let mut is_over = false;
        let calls = self.wait_polling(WaitKind::Device { for_calls: true }, || {
            is_over = self.has_reached(marker)?;
            Ok(is_over || !is_pending())
        });
        let rest = || self.wait_polling(WaitKind::Device { for_calls: false }, || self.has_reached(marker));
        calls.and_then(|()| if is_over { Ok(()) } else { rest() }).inspect_err(|_| self.drain(marker))
    }

    /// After a failed wait, lets the aborted work before `marker` end.
    #[cold]
    fn drain(&self, marker: &Marker) {
        lock(&self.devices.state).unreported = None;
        let start = Instant::now();
        while matches!(marker.is_passed(), Ok(false)) && start.elapsed() < DRAIN_LIMIT {
            thread::sleep(POLL_INTERVAL);
        }
        if !matches!(marker.is_passed(), Ok(true)) {
            self.quarantine_buffers(&marker.stream, marker.end());
        }
    }

    /// Blocks until all that `stream` has queued is done.
    pub(crate) fn synchronize(&self, stream: &Stream) -> Result<()> {
        let has_work = stream.is_started() || stream.has_host_work();
        match stream.place() {
            _ if !has_work => Ok(()),
            Place::Cuda(_) => self.wait_for(&self.marker(stream, None)),
            _ => self.wait_for(&self.mark(stream)?),
        }
    }

    /// Blocks until calls in flight have made `room` true.
    pub(crate) fn wait_for_room(&self, room: impl Fn() -> bool) -> Result<()> {
        self.wait_polling(WaitKind::Device { for_calls: true }, || {
            Ok(room() || self.poll_in_flight(true, |_| room())?)
        })
    }
}
