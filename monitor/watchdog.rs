//! The monitor's care of streams: ordering them, waiting for them, and aborting what is stuck.
//!
//! A host thread can block inside a device's driver, behind a collective that will never end. So
//! one thread per rank also looks after the calls in flight, from the first one on.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::deadline::Stopwatch;
use super::in_flight::{InFlightCalls, Marker};
use super::{Monitor, RingControl, WaitKind};
use crate::device::{Event, HostCallback, Place, Stream, lock};
use crate::error::{Error, Result, error};

const ROUND: Duration = Duration::from_millis(50);
/// How long aborted calls get to leave their buffers before the error is returned.
const DRAIN: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Supervision {
    state: Mutex<State>,
    watchdog: Mutex<Option<(Sender<()>, JoinHandle<()>)>>,
    /// Threads that end engines. Each has its own, since ending one can wait for another.
    reapers: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct State {
    in_flight: InFlightCalls,
    /// The count of retired calls, and how long it has stood still with calls in flight.
    standstill: Option<(u64, Stopwatch)>,
    /// Why calls in flight were abandoned, until a wait has returned it.
    unreported: Option<Error>,
}

impl Monitor {
    /// Runs `launch`, which queues the ring's `call` on `stream`, and looks after it from then on.
    pub(crate) fn track_launch(
        self: &Arc<Self>,
        stream: &Stream,
        ring: &Arc<RingControl>,
        call: u64,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.start_watchdog()?;
        let mut state = lock(&self.devices.state);
        let ticket = state.in_flight.launch(stream, ring, call);
        // The call may read what an abandoned one should have written, and must not pass that on.
        let unreported = state.unreported.clone();
        drop(state);
        let event = unreported.map_or_else(launch, Err).and_then(|()| stream.mark()).map_err(|cause| {
            let first = ring.fail(cause);
            self.abort_in_flight(&first);
            lock(&self.devices.state).unreported = None;
            first
        })?;
        lock(&self.devices.state).in_flight.launched(ticket, event);
        Ok(())
    }

    fn start_watchdog(self: &Arc<Self>) -> Result<()> {
        let mut watchdog = lock(&self.devices.watchdog);
        if watchdog.is_none() {
            let (keep_running, stopped) = mpsc::channel();
            let monitor = Arc::clone(self);
            let started = thread::Builder::new().name("ringops-watchdog".into()).spawn(move || {
                while stopped.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout) {
                    monitor.supervise();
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
        self.supervise();
        lock(&self.devices.state).in_flight.rings().iter().any(|known| Arc::ptr_eq(known, ring))
    }

    /// Retires the calls that are done. If one cannot finish, abandons them all.
    pub(super) fn supervise(&self) {
        let rings = lock(&self.devices.state).in_flight.rings();
        let inspect = |ring: &Arc<RingControl>| {
            ring.inspect()?;
            let engine = ring.engine.get().and_then(Weak::upgrade);
            engine
                .map_or(Ok(()), |engine| engine.poll())
                .map_err(|cause| self.fail_with_root_cause(ring, cause))
        };
        let outcome = rings.iter().try_for_each(inspect).and_then(|()| {
            let mut state = lock(&self.devices.state);
            state.in_flight.retire()?;
            let retired = state.in_flight.retired;
            let mut watch = state
                .standstill
                .filter(|(before, _)| *before == retired)
                .map_or_else(|| Stopwatch::since(Instant::now()), |(_, watch)| watch);
            let waited = watch.lap();
            state.standstill = (!state.in_flight.is_empty()).then_some((retired, watch));
            let oldest = state.in_flight.rings().into_iter().next();
            drop(state);
            oldest
                .filter(|ring| waited > self.timeout_of(ring))
                .map_or(Ok(()), |ring| Err(ring.fail(self.overdue(&ring, self.timeout_of(&ring)))))
        });
        if let Err(cause) = outcome {
            self.abort_in_flight(&cause);
        }
    }

    /// Fails the ring for an engine's error. A library sees a dying peer's sockets close a moment
    /// before the process ends, and cannot name it, so the control channel gets that moment.
    pub(crate) fn fail_with_root_cause(&self, ring: &RingControl, cause: Error) -> Error {
        let start = Instant::now();
        while ring.size > 1 && ring.inspect().is_ok() && start.elapsed() < DRAIN {
            thread::sleep(ROUND / 10);
        }
        ring.fail(cause)
    }

    /// Streams tie rings together, so one failure fails every ring that has a call in flight.
    pub(crate) fn abort_in_flight(&self, cause: &Error) {
        let mut state = lock(&self.devices.state);
        let rings = state.in_flight.rings();
        // Another thread has already dealt with this failure, and these calls came after it.
        if rings.iter().all(|ring| ring.check().is_ok()) {
            return;
        }
        for ring in rings {
            ring.fail(cause.clone());
            state.unreported.get_or_insert_with(|| cause.clone());
            if let Some(engine) = ring.engine.get().and_then(Weak::upgrade) {
                self.spawn_cleanup(move || engine.abort());
            }
        }
        state.in_flight.clear();
        state.standstill = None;
    }

    /// Keeps the error of a wait on a device that had no caller to tell, for the next wait.
    pub(crate) fn report_later(&self, cause: &Error) {
        lock(&self.devices.state).unreported.get_or_insert_with(|| cause.clone());
    }

    /// Returns why calls in flight were abandoned, unless a wait has already.
    pub(crate) fn take_unreported(&self) -> Result<()> {
        lock(&self.devices.state).unreported.take().map_or(Ok(()), Err)
    }

    /// Runs something that may block on a thread of its own.
    pub(crate) fn spawn_cleanup(&self, work: impl FnOnce() + Send + 'static) {
        let mut reapers = lock(&self.devices.reapers);
        reapers.extract_if(.., |reaper| reaper.is_finished()).for_each(|reaper| drop(reaper.join()));
        reapers.extend(thread::Builder::new().name("ringops-reaper".into()).spawn(work));
    }

    /// Stops the watchdog, gives the reapers until `limit`, and ends the relay.
    pub(crate) fn shut_down(&self, limit: Duration) {
        let watchdog = lock(&self.devices.watchdog).take();
        if let Some((keep_running, thread)) = watchdog {
            drop(keep_running);
            let _ = thread.join();
        }
        let start = Instant::now();
        while lock(&self.devices.reapers).iter().any(|reaper| !reaper.is_finished())
            && start.elapsed() < limit
        {
            thread::sleep(ROUND / 50);
        }
        drop(lock(&self.relay).take());
    }

    /// The point that `stream` has been queued up to.
    pub(crate) fn mark(&self, stream: &Stream) -> Result<Marker> {
        Ok(self.marker(stream, Some(stream.mark()?)))
    }

    fn marker(&self, stream: &Stream, event: Option<Event>) -> Marker {
        let ticket = match stream.host_queue() {
            Some(queue) => queue.last_ticket(),
            None => lock(&self.devices.state).in_flight.ticket,
        };
        Marker { stream: stream.clone(), event, ticket }
    }

    /// Queues a job on a CPU comm stream.
    pub(crate) fn submit(&self, stream: &Stream, job: Arc<dyn HostCallback>) -> Result<Marker> {
        let queue = stream.host_queue().ok_or_else(|| error!(Invalid, "not a CPU comm stream"))?;
        Ok(Marker { stream: stream.clone(), event: None, ticket: queue.submit(job)? })
    }

    /// Orders `stream`'s later work after `marker`. On the CPU that blocks the calling thread.
    pub(crate) fn order(&self, stream: &Stream, marker: &Marker) -> Result<()> {
        if stream.device().is_none() {
            return self.wait_for(marker);
        }
        lock(&self.devices.state).in_flight.fence(stream, &marker.stream, marker.ticket);
        marker.event.iter().try_for_each(|event| stream.wait(event))
    }

    /// Orders a device stream's later work after all that `other` has queued, by way of `event`.
    pub(crate) fn follow(&self, stream: &Stream, other: &Stream, event: &Event) -> Result<()> {
        let mut state = lock(&self.devices.state);
        let ticket = state.in_flight.ticket;
        state.in_flight.fence(stream, other, ticket);
        drop(state);
        other.record(event)?;
        stream.wait(event)
    }

    /// Whether the work before `marker` is done, and every call in it agreed.
    pub(crate) fn has_reached(&self, marker: &Marker) -> Result<bool> {
        let Some(device) = marker.stream.device() else {
            return Ok(marker.stream.host_queue().is_none_or(|queue| queue.has_finished(marker.ticket)));
        };
        let done = marker.is_passed()?;
        if self.poll_in_flight(done, |in_flight| in_flight.holds(&marker.stream, marker.ticket))? || !done {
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
        self.wait_for_unless(marker, &|| false)
    }

    /// Blocks until [`Self::has_reached`], or until `gives_up`.
    pub(crate) fn wait_for_unless(&self, marker: &Marker, gives_up: &dyn Fn() -> bool) -> Result<()> {
        if let Some(queue) = marker.stream.host_queue() {
            return self
                .wait(WaitKind::Job, &mut |nap| {
                    if !nap.is_zero() {
                        queue.sleep_until(marker.ticket, nap);
                    }
                    Ok(queue.has_finished(marker.ticket) || gives_up())
                })
                // The job uses the caller's tensors, and ends soon now that its ring has failed.
                .inspect_err(|_| queue.sleep_until(marker.ticket, self.timeout));
        }
        let held = || lock(&self.devices.state).in_flight.holds(&marker.stream, marker.ticket);
        let is_over = || Ok(self.has_reached(marker)? || gives_up());
        self.wait_polling(WaitKind::Device(&held), is_over).inspect_err(|_| {
            lock(&self.devices.state).unreported = None;
            let start = Instant::now();
            while matches!(marker.is_passed(), Ok(false)) && start.elapsed() < DRAIN {
                thread::sleep(ROUND / 50);
            }
        })
    }

    /// Blocks until all that `stream` has queued is done.
    pub(crate) fn synchronize(&self, stream: &Stream) -> Result<()> {
        let has_work = stream.is_started() || stream.host_queue().is_some_and(|queue| !queue.is_idle());
        match stream.place() {
            _ if !has_work => Ok(()),
            Place::Cuda(_) => self.wait_for(&self.marker(stream, None)),
            _ => self.wait_for(&self.mark(stream)?),
        }
    }

    /// Blocks until calls in flight have made `room` true.
    pub(crate) fn wait_for_room(&self, room: impl Fn() -> bool) -> Result<()> {
        self.wait_polling(WaitKind::Device(&|| true), || Ok(room() || self.poll_in_flight(true, |_| room())?))
    }
}
