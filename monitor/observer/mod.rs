//! Checks calls that another library runs on a GPU, for a program that knows nothing of us.
//!
//! Such a program reads its results without asking, and may take any time between its calls. So a call
//! has no deadline, and the only way to keep a wrong result from the program is to end its process.
//! That is done only for what is certain. The rest is printed.
//!
//! A caller posts each call before the library launches it, and marks its stream with events. A thread
//! follows those events, and looks for faults.

mod calls;
mod faults;

use std::fmt::{self, Display};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};
use std::time::{Duration, Instant};
use std::{io, process, thread};

use calls::{Call, End, RingCalls, StreamId};

use super::{LANE_DEPTH, Label, Lane, Monitor, RingControl, Signature, Site, print_notice};
use crate::device::cuda::{CudaEvent, ForeignGpu};
use crate::device::lock;
use crate::error::{Error, ErrorKind, Result};

const POLL_INTERVAL: Duration = Duration::from_micros(50);
/// How long a call waits for room in a full lane. The peers may need it launched before they make any.
const ROOM_LIMIT: Duration = Duration::from_secs(60);
/// How long a ring's end waits for the last signatures from other hosts.
const COMPARISON_LIMIT: Duration = Duration::from_secs(1);

/// The kind of a ring's error that tells its members to stop checking it. An observed ring has no
/// deadline, and this kind reaches other ranks unchanged.
const GIVEN_UP: ErrorKind = ErrorKind::Timeout;

static OBSERVER_COUNT: AtomicUsize = AtomicUsize::new(0);
/// Each with the id of its process, since a forked child inherits the list.
static OBSERVERS: Mutex<Vec<(u32, Weak<Observer>)>> = Mutex::new(Vec::new());

/// Watches one rank's calls on one GPU.
pub(crate) struct Observer {
    monitor: Arc<Monitor>,
    gpu: ForeignGpu,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Those that are still checked.
    rings: Vec<RingCalls>,
    spare_events: Vec<CudaEvent>,
}

pub(crate) struct ObservedRing {
    observer: Arc<Observer>,
    control: Arc<RingControl>,
    has_lost_a_peer: Arc<AtomicBool>,
}

/// Stands for a call from its posting until the library has queued it.
pub(crate) struct PostedCall {
    number: u64,
    stream: usize,
    /// Absent for a call that goes into a graph.
    end: Option<CudaEvent>,
}

/// A message without the lines that show the ranks' code.
fn summary(cause: &Error) -> String {
    cause.to_string().lines().next().unwrap_or_default().to_owned()
}

impl Observer {
    pub(crate) fn start(monitor: &Arc<Monitor>, gpu: u32) -> Result<Arc<Self>> {
        static AT_EXIT: Once = Once::new();
        monitor.is_observer.store(true, Relaxed);
        let (monitor, gpu) = (Arc::clone(monitor), ForeignGpu::open(gpu)?);
        OBSERVER_COUNT.fetch_add(1, Relaxed);
        let observer = Arc::new(Self { monitor, gpu, state: Mutex::default() });
        faults::start_thread(&observer)?;
        // SAFETY: the library is never unloaded. CUDA has set its own handlers, which run after this one.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(leave_at_exit) });
        let mut observers = lock(&OBSERVERS);
        observers.retain(|(_, observer)| observer.strong_count() > 0);
        observers.push((process::id(), Arc::downgrade(&observer)));
        Ok(observer)
    }

    pub(crate) fn observe(self: &Arc<Self>, control: Arc<RingControl>) -> ObservedRing {
        let ring = RingCalls::new(Arc::clone(&control));
        let has_lost_a_peer = Arc::clone(&ring.has_lost_a_peer);
        lock(&self.state).rings.push(ring);
        ObservedRing { observer: Arc::clone(self), control, has_lost_a_peer }
    }

    /// Compares a ring's last calls, and stops watching it. Returns whether they have all ended.
    fn settle(&self, control: &Arc<RingControl>) -> bool {
        let Some(mut ring) = lock(&self.state).take(control) else { return true };
        self.react(control, ring.retire(&mut Vec::new()));
        let (start, may_lag) = (Instant::now(), self.monitor.table.spans_hosts() && ring.calls.is_empty());
        while self.react(control, control.agrees(u64::MAX)) == Some(false)
            && may_lag
            && start.elapsed() < COMPARISON_LIMIT
        {
            thread::sleep(20 * POLL_INTERVAL);
        }
        ring.calls.is_empty()
    }

    /// Ends the process if `outcome`, or a peer, has found the ring's calls to be wrong.
    #[inline(never)]
    fn react<T>(&self, control: &RingControl, outcome: Result<T>) -> Option<T> {
        let is_fatal = |cause: &Error| matches!(cause.kind(), ErrorKind::Mismatch | ErrorKind::Deadlock);
        match (control.check(), outcome) {
            // The rank that found it prints the rest.
            (Err(cause), _) if is_fatal(&cause) => self.end_process(&cause, summary(&cause)),
            (Err(cause), _) if cause.kind() == GIVEN_UP => None,
            (_, Err(cause)) if is_fatal(&cause) => self.end_process(&cause, &cause),
            (_, outcome) => outcome.ok(),
        }
    }

    fn end_process(&self, cause: &Error, message: impl Display) -> ! {
        // The lock stays held, so that the process's other ranks do not repeat it.
        let _stderr = io::stderr().lock();
        print_notice(message);
        self.monitor.abort(cause);
        if self.monitor.table.spans_hosts() {
            // The relay's thread passes the cause on meanwhile.
            thread::sleep(Duration::from_millis(20));
        }
        // SAFETY: it takes no pointer. Exit handlers are skipped, since CUDA's would wait for the stream.
        unsafe { libc::_exit(1) }
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        OBSERVER_COUNT.fetch_sub(1, Relaxed);
    }
}

/// Few programs end their communicators. Without this, their peers would take the exit for a death.
extern "C" fn leave_at_exit() {
    let is_own = |(owner, _): &&(u32, _)| *owner == process::id();
    // In a forked child, a thread that no longer exists may hold the lock.
    let Ok(all) = OBSERVERS.try_lock() else { return };
    let observers: Vec<_> =
        all.iter().filter(is_own).filter_map(|(_, observer)| observer.upgrade()).collect();
    for observer in observers {
        let rings: Vec<_> = lock(&observer.state).rings.iter().map(|ring| ring.control.clone()).collect();
        rings.iter().filter(|ring| observer.settle(ring)).for_each(|ring| ring.close());
        observer.monitor.table.leave();
        drop(lock(&observer.monitor.relay).take());
    }
}

impl State {
    #[inline]
    fn ring(&mut self, control: &Arc<RingControl>) -> Option<&mut RingCalls> {
        self.rings.iter_mut().find(|ring| Arc::ptr_eq(&ring.control, control))
    }

    fn take(&mut self, control: &Arc<RingControl>) -> Option<RingCalls> {
        self.rings.extract_if(.., |ring| Arc::ptr_eq(&ring.control, control)).next()
    }

    #[inline]
    fn take_event(&mut self, gpu: &ForeignGpu) -> Option<CudaEvent> {
        self.spare_events.pop().or_else(|| gpu.create_event().ok())
    }
}

impl ObservedRing {
    pub(crate) fn name(&self) -> &str {
        &self.control.name
    }

    /// Posts calls that the library is about to launch together. Ends the process if they differ from a
    /// peer's, and returns nothing if the ring is no longer checked.
    ///
    /// `order` grows with the process's launches, and is equal for those of one group.
    ///
    /// # Safety
    /// `stream` is 0 or a live stream of the ring's GPU.
    pub(crate) unsafe fn post(
        &self,
        entries: &[(Lane, Signature)],
        stream: usize,
        order: u64,
        site: Site,
    ) -> Option<PostedCall> {
        let (Observer { monitor, gpu, state: shared }, control) = (&*self.observer, &self.control);
        // SAFETY: the caller's.
        let (is_captured, id) = (unsafe { gpu.is_capturing(stream) }, StreamId::of(stream));
        let (needs_all, mut state) = (calls::needs_all_peers(entries), lock(shared));
        state.ring(control)?;
        let has_room = |&(lane, _): &(Lane, _)| control.has_room(lane, entries.len());
        if entries.len() > LANE_DEPTH || !entries.iter().all(has_room) {
            drop(state);
            state = self.make_room(entries)?;
        }
        // Any other call is known to run once those before it have ended.
        let may_wait_unseen = !needs_all
            || OBSERVER_COUNT.load(Relaxed) > 1
            || state.rings.iter().any(|ring| ring.may_hold_up(control, id));
        let mut start = None;
        if may_wait_unseen && !is_captured {
            let event = state.take_event(gpu);
            // The driver blocks this while the stream is full, so no lock is held.
            drop(state);
            // SAFETY: the caller's.
            start = event.filter(|event| unsafe { gpu.record(event, stream) });
            state = lock(shared);
        }

        let ring = state.ring(control)?;
        let (number, site) =
            (ring.next_number(), ring.sites.id_of(site, |site| monitor.table.publish_site(site)));
        for (lane, signature) in entries {
            if let Err(cause) = control.post(*lane, number, signature, &Label::default(), site) {
                drop(state);
                self.stop_checking(format_args!("{cause}"));
                return None;
            }
        }
        ring.calls.push_back(Call::new(number, order, id, start, needs_all));
        let end = if is_captured { None } else { state.take_event(gpu) };
        let is_plainly_right = matches!(entries, [(lane, _)] if control.is_last_entry_unopposed(*lane));
        if !is_plainly_right || control.check().is_err() {
            self.observer.react(control, control.compare_posted(number));
        }
        monitor.table.flush_relay();
        Some(PostedCall { number, stream, end })
    }

    /// Returns once the lanes can take these entries, unless the ring is no longer checked.
    #[cold]
    fn make_room(&self, entries: &[(Lane, Signature)]) -> Option<MutexGuard<'_, State>> {
        let count = |lane: Lane| entries.iter().filter(|entry| entry.0 == lane).count();
        let fits =
            |lane| self.control.has_room(lane, entries.len()) || self.control.has_room(lane, count(lane));
        if entries.len() > LANE_DEPTH && entries.iter().any(|&(lane, _)| count(lane) > LANE_DEPTH) {
            self.stop_checking(format_args!("a group holds more than {LANE_DEPTH} calls of one kind"));
        }
        let mut since = None;
        loop {
            let mut state = lock(&self.observer.state);
            state.ring(&self.control)?;
            if entries.iter().all(|&(lane, _)| fits(lane)) {
                return Some(state);
            }
            let State { rings, spare_events } = &mut *state;
            let ring = rings.iter_mut().find(|ring| Arc::ptr_eq(&ring.control, &self.control))?;
            self.observer.react(&self.control, ring.retire(spare_events));
            drop(state);
            // A program that has been told of a loss must get to act on it.
            match since.replace(since.unwrap_or_else(Instant::now)) {
                Some(_) if self.has_lost_a_peer() => return None,
                Some(since) if since.elapsed() > ROOM_LIMIT => {
                    self.stop_checking(format_args!(
                        "it has been {LANE_DEPTH} calls ahead for {ROOM_LIMIT:?}"
                    ));
                }
                Some(_) => thread::sleep(POLL_INTERVAL),
                None => {}
            }
        }
    }

    /// The library's function has returned, and another thread will queue the call.
    pub(crate) fn note_returned(&self, call: &PostedCall) {
        self.set_end(call.number, End::NotQueued);
    }

    /// The library has queued the call on its stream.
    ///
    /// # Safety
    /// That stream still lives.
    #[inline]
    pub(crate) unsafe fn note_queued(&self, PostedCall { number, stream, end }: PostedCall) {
        // SAFETY: the caller's.
        let end = end.filter(|event| unsafe { self.observer.gpu.record(event, stream) });
        self.set_end(number, end.map_or(End::Unobservable, End::Event));
    }

    /// Nothing will tell when the call ends, so it is only compared.
    pub(crate) fn note_unobservable(&self, call: PostedCall) {
        self.set_end(call.number, End::Unobservable);
    }

    #[inline]
    fn set_end(&self, number: u64, end: End) {
        let mut state = lock(&self.observer.state);
        let ring = state.ring(&self.control);
        if let Some(call) = ring.and_then(|ring| ring.calls.iter_mut().rfind(|call| call.number == number)) {
            call.end = end;
        }
    }

    /// Whether a call cannot end for want of a peer. The process then ends, unless the ring is closed soon.
    pub(crate) fn has_lost_a_peer(&self) -> bool {
        self.has_lost_a_peer.load(Relaxed)
    }

    /// Names the likely cause of an error of the library's, before the program acts on that error.
    pub(crate) fn explain_error(&self) {
        faults::explain_error(&self.observer, &self.control);
    }

    /// Lets the ring's calls go unchecked from now on, on all members.
    pub(crate) fn stop_checking(&self, reason: fmt::Arguments<'_>) {
        let (rank, name) = (self.observer.monitor.table.rank, self.name());
        if lock(&self.observer.state).take(&self.control).is_some() && self.control.check().is_ok() {
            print_notice(
                self.control
                    .fail(Error::new(GIVEN_UP, format!("rank {rank} stops checking {name}: {reason}"))),
            );
        }
    }

    /// The program will make no more calls on it, and waits for none.
    pub(crate) fn close(&self) {
        self.observer.settle(&self.control);
        // A program waits for success on a communicator that it has revoked or shrunk.
        self.has_lost_a_peer.store(false, Relaxed);
        self.control.close();
    }
}

impl Drop for ObservedRing {
    fn drop(&mut self) {
        self.close();
    }
}
