//! The thread that follows a rank's observed calls, and looks for mismatches, lost peers and cycles.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::calls::{Call, End, Loss, RingCalls};
use super::{GIVEN_UP, Observer, State, summary};
use crate::device::cuda::RelaxedCapture;
use crate::device::{DeviceEvent, lock};
use crate::error::{Error, Result};
use crate::monitor::stall::CycleSearch;
use crate::monitor::stall_record::Stall;
use crate::monitor::threads::{StalledThread, another_thread_may_call};
use crate::monitor::{Monitor, RingControl, print_notice};

const INTERVAL: Duration = Duration::from_millis(50);
/// A call that has run this long does not end on what the library buffers.
const STUCK_AFTER: Duration = Duration::from_secs(1);
/// A call that seems to need a lost peer gets this long to end all the same.
const LOSS_DELAY: Duration = Duration::from_millis(200);
/// How long a program has to close a ring that has lost a peer, as one that recovers does.
const RECOVERY_LIMIT: Duration = Duration::from_secs(5);
/// A library sees a dying peer's sockets close a moment before its process ends.
const ROOT_CAUSE_LIMIT: Duration = Duration::from_millis(300);

/// What is known of whether a rank can go on.
#[derive(Default)]
struct Waiting {
    stall: Option<Stall>,
    /// Threads that the library has long held, if no call of the rank can start without a peer.
    blocked_threads: Vec<i32>,
}

/// The thread ends with the observer.
pub(super) fn start_thread(observer: &Arc<Observer>) -> Result<()> {
    let (observer, monitor) = (Arc::downgrade(observer), Arc::clone(&observer.monitor));
    let thread = thread::Builder::new().name("ringops-exec".into());
    thread
        .spawn(move || watch(&observer, &monitor))
        .map(drop)
        .map_err(|cause| Error::io("start a thread", cause))
}

fn watch(observer: &Weak<Observer>, monitor: &Monitor) {
    let (_relaxed, mut search) = (RelaxedCapture::begin(), None);
    while let Some(observer) = observer.upgrade() {
        let mut state = lock(&observer.state);
        state.inspect(&observer);
        let progress = state.rings.iter().map(|ring| ring.control.progress()).sum();
        let Waiting { stall, blocked_threads } = state.waiting().unwrap_or_default();
        drop(state);
        if let Some(mut stall) = stall {
            let search = search.get_or_insert_with(|| CycleSearch::new(monitor));
            let _stalled = Vec::from_iter(blocked_threads.iter().copied().map(StalledThread::with_id));
            stall.is_only_caller =
                !blocked_threads.is_empty() && search.suspects_a_cycle() && !another_thread_may_call(monitor);
            if let Some(cause) = search.check(Some((stall, progress))) {
                observer.end_process(&cause, &cause);
            }
        } else {
            search = None;
        }
        drop(observer);
        thread::sleep(INTERVAL);
    }
}

impl State {
    fn inspect(&mut self, observer: &Observer) {
        let is_given_up = |cause: Error| cause.kind() == GIVEN_UP;
        self.rings.retain(|ring| !ring.control.check().is_err_and(is_given_up));
        for ring in &mut self.rings {
            let outcome = ring.retire(&mut self.spare_events).and_then(|()| ring.control.agrees(u64::MAX));
            observer.react(&ring.control, outcome);
        }
        for index in 0..self.rings.len() {
            let Some(first) = self.rings[index].calls.front() else { continue };
            let is_running = first.running_since.is_some()
                || (!self.is_behind_another(first)
                    && first.start.as_ref().is_none_or(|start| start.is_done().unwrap_or(true)));
            let RingCalls { calls, control, .. } = &mut self.rings[index];
            calls.back_mut().map(|last| last.seen_since.get_or_insert_with(Instant::now));
            if is_running {
                calls[0].running_since.get_or_insert_with(Instant::now);
                control.start(calls[0].number);
                control.sample_wait();
            }
            observer.monitor.table.wake_relay();
        }
        self.rings.iter_mut().for_each(|ring| ring.look_for_loss(observer));
    }

    /// Whether another ring's call is before this one in its stream.
    fn is_behind_another(&self, call: &Call) -> bool {
        let is_earlier = |other: &&Call| other.order < call.order;
        let mut earlier = self.rings.iter().flat_map(|ring| ring.calls.iter().take_while(is_earlier));
        earlier.any(|other| other.stream == call.stream)
    }

    /// Absent unless every running call has long waited for a peer to start its own.
    fn waiting(&self) -> Option<Waiting> {
        let (mut waits, mut are_all_queued, mut have_peers_posted) = (Vec::new(), true, true);
        for RingCalls { calls, control, .. } in &self.rings {
            let Some(first) = calls.front() else { continue };
            if first.running_since.is_none() {
                // A call that is behind nothing but compute will start by itself.
                are_all_queued &= self.is_behind_another(first);
                continue;
            }
            let wait = control.running_call().filter(|wait| first.is_stuck() && !wait.late.is_empty())?;
            // Without an event, it may have ended long ago.
            are_all_queued &= !matches!(first.end, End::NotQueued);
            have_peers_posted &= control.agrees(first.number).unwrap_or(false);
            // It is not known which peer a call waits for that needs only some.
            waits.push((if first.needs_all_peers { wait.late } else { wait.unfinished }, wait));
        }
        let calls: Vec<_> =
            waits.iter().map(|(_, wait)| format!("for {} {}", wait.late, wait.what)).collect();
        let stall = Stall {
            waiting_for: waits.iter().flat_map(|(ranks, _)| ranks.iter()).collect(),
            calls: format!("waits {}", calls.join(", and ")),
            site: waits.first()?.1.site,
            is_only_caller: false,
            is_behind_queued_calls: are_all_queued && have_peers_posted,
        };
        let blocked = self.rings.iter().filter_map(|ring| ring.calls.back()?.blocked_thread());
        let blocked_threads = blocked.filter(|_| are_all_queued).collect();
        Some(Waiting { stall: Some(stall), blocked_threads })
    }
}

impl Call {
    fn is_stuck(&self) -> bool {
        self.running_since.is_some_and(|since| since.elapsed() > STUCK_AFTER)
    }

    fn blocked_thread(&self) -> Option<i32> {
        let End::InLibrary(thread) = self.end else { return None };
        self.seen_since.filter(|since| since.elapsed() > STUCK_AFTER).map(|_| thread)
    }
}

impl RingCalls {
    fn look_for_loss(&mut self, observer: &Observer) {
        let found = self.calls.front().and_then(|first| {
            let is_stuck = first.is_stuck() && !matches!(first.end, End::NotQueued);
            Some((first.number, self.control.find_needed_peer(is_stuck.then_some(first.number)).err()?))
        });
        let Some((call, cause)) = found.filter(|(_, cause)| cause.kind() != GIVEN_UP) else {
            self.loss = None;
            return;
        };
        let loss = self.loss.filter(|loss| loss.call == call).unwrap_or(Loss { call, since: Instant::now() });
        self.loss = Some(loss);
        if loss.since.elapsed() < LOSS_DELAY {
            return;
        }
        self.explain(&cause);
        // A program may post a receive that is never met, and not wait for it.
        if self.control.only_receives() && self.control.find_lost_member("").is_ok() {
            return;
        }
        self.has_lost_a_peer.store(true, Relaxed);
        if loss.since.elapsed() > RECOVERY_LIMIT {
            let rank = observer.monitor.table.rank;
            observer.end_process(&cause, format_args!("rank {rank} ends here: {}", summary(&cause)));
        }
    }

    fn explain(&mut self, cause: &Error) {
        if !std::mem::replace(&mut self.is_explained, true) {
            print_notice(cause);
        }
    }
}

/// Prints the loss of a member, if there is one, for a ring on which the library has met an error.
pub(super) fn explain_error(observer: &Observer, control: &Arc<RingControl>) {
    let (start, mut is_last_try) = (Instant::now(), false);
    while !is_last_try {
        is_last_try = start.elapsed() > ROOT_CAUSE_LIMIT;
        // The driver may block the lock's holder until the program has seen the error, and aborted.
        if let Ok(mut state) = observer.state.try_lock() {
            let Some(ring) = state.ring(control).filter(|ring| !ring.is_explained) else { return };
            observer.react(control, control.agrees(u64::MAX));
            if let Err(cause) = control.find_needed_peer(None).and_then(|()| control.find_lost_member("uses"))
            {
                return ring.explain(&cause);
            }
            ring.is_explained = is_last_try;
        }
        thread::sleep(INTERVAL / 10);
    }
}
