//! The waits of a rank that have lasted long enough to be worth a report.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::device::lock;
use crate::monitor::deadline::Stopwatch;
use crate::monitor::ring_control::Parting;
use crate::monitor::{MemberWait, Monitor, RankSet, RingControl, Site, SiteId, WaitKind};

/// A thread lists its wait once it has lasted this long.
const LISTED_AFTER: Duration = Duration::from_millis(50);
/// A wait that lasts this long counts in a verdict.
pub(super) const LONG: Duration = Duration::from_millis(500);
const MAX_WAITS: usize = 8;

/// What a rank last posted on a ring.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::monitor) struct LastCall {
    pub(in crate::monitor) rank: usize,
    /// Completes "it ...".
    pub(in crate::monitor) text: String,
    pub(in crate::monitor) site: SiteId,
}

/// What a rank waits for, on a ring or elsewhere.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::monitor) struct WaitingCall {
    /// Completes "waits for rank 1 ...".
    pub(in crate::monitor) what: String,
    pub(in crate::monitor) site: SiteId,
    /// The ranks that have not started their side, and those that have not finished it.
    pub(in crate::monitor) late: RankSet,
    pub(in crate::monitor) unfinished: RankSet,
}

impl WaitingCall {
    pub(in crate::monitor) fn to_connect(ring: &RingControl) -> Self {
        Self { what: format!("to connect {}", ring.name), unfinished: ring.members(), ..Self::default() }
    }
}

/// A wait, as a report has it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Wait {
    pub(super) call: WaitingCall,
    /// Without progress.
    pub(super) waited: Duration,
    /// For the first few peers that it waits for, which may be unable to say so themselves.
    pub(super) last_calls: Vec<LastCall>,
    pub(super) partings: Vec<Parting>,
}

#[derive(Clone)]
enum Subject {
    /// The running call of the ring with this id.
    Ring(u64),
    /// Queued calls, whose threads do not know that they are waited for.
    Queued,
    Other(Box<WaitingCall>),
}

/// The waits of a rank's threads, each under the thread's id.
#[derive(Default)]
pub(in crate::monitor) struct WaitList(Mutex<Vec<(std::thread::ThreadId, Subject, Duration)>>);

/// One thread's place in a [`WaitList`], until it is dropped.
pub(in crate::monitor) struct WaitEntry<'a> {
    monitor: &'a Monitor,
    kind: WaitKind<'a>,
    start: Instant,
    is_listed: bool,
}

impl<'a> WaitEntry<'a> {
    pub(in crate::monitor) fn new(monitor: &'a Monitor, kind: WaitKind<'a>, start: Instant) -> Self {
        Self { monitor, kind, start, is_listed: false }
    }

    pub(in crate::monitor) fn update(&mut self, waited: Duration) {
        self.list((waited >= LISTED_AFTER).then(|| self.subject()).flatten(), waited);
    }

    fn subject(&self) -> Option<Subject> {
        let other = |wait| Some(Subject::Other(Box::new(wait)));
        match self.kind {
            WaitKind::Call(ring) | WaitKind::Launch(ring) => Some(Subject::Ring(ring.id())),
            WaitKind::WorkWithLimit => Some(Subject::Queued),
            WaitKind::Connecting(ring) => other(WaitingCall::to_connect(ring)),
            WaitKind::Ranks { what, waiting_for, .. }
            | WaitKind::Members(&MemberWait { what, waiting_for, .. }) => {
                other(self.monitor.wait_outside_call(what(), waiting_for()))
            }
            // The thread that runs the work lists its wait, and the reporter watches devices itself.
            WaitKind::Work | WaitKind::Device { .. } => None,
        }
    }

    fn list(&mut self, subject: Option<Subject>, waited: Duration) {
        if std::mem::replace(&mut self.is_listed, subject.is_some()) || self.is_listed {
            let (own, mut list) = (std::thread::current().id(), lock(&self.monitor.waits.0));
            list.retain(|(thread, ..)| *thread != own);
            list.extend(subject.map(|subject| (own, subject, waited)));
        }
    }
}

impl Drop for WaitEntry<'_> {
    fn drop(&mut self) {
        self.list(None, Duration::ZERO);
        if let WaitKind::Call(ring) = self.kind {
            ring.log_wait(self.start.elapsed());
        }
    }
}

/// For each ring whose call on a device waits for a peer: its id, and for how long.
///
/// The host may be anywhere meanwhile, so no thread lists such a wait.
#[derive(Default)]
pub(super) struct DeviceWaits(Vec<(u64, Stopwatch)>);

impl DeviceWaits {
    fn look(&mut self, rings: &[Arc<RingControl>]) -> Vec<(Subject, Duration)> {
        let mut before = std::mem::take(&mut self.0);
        let mut found = Vec::new();
        for ring in rings.iter().filter(|ring| ring.is_on_device() && ring.check().is_ok()) {
            if ring.running_call().is_some_and(|call| !call.late.is_empty()) {
                let known = before.extract_if(.., |(id, _)| *id == ring.id()).next();
                let mut watch = known.map_or_else(|| Stopwatch::since(Instant::now()), |(_, watch)| watch);
                watch.restart_on_change(ring.finished_entries());
                found.push((Subject::Ring(ring.id()), watch.lap()));
                self.0.push((ring.id(), watch));
            }
        }
        found
    }
}

impl Monitor {
    /// Describes the current thread's wait for `late`. `what` completes "waits for rank 1 ...".
    pub(in crate::monitor) fn wait_outside_call(&self, what: String, late: RankSet) -> WaitingCall {
        // The call that it is for may have been issued by another thread.
        let pending =
            lock(&self.pending).iter().filter_map(Weak::upgrade).find(|pending| pending.what == what);
        if let Some(pending) = pending {
            return WaitingCall { what, site: pending.site, late, unfinished: late };
        }
        let site = self.table.publish_site(Site::current());
        WaitingCall { what: what + &self.table.at_site(self.table.rank, site), site, late, unfinished: late }
    }

    fn subjects(&self, devices: &mut DeviceWaits) -> Vec<(Subject, Duration)> {
        let mut subjects = devices.look(&self.rings());
        subjects.extend(lock(&self.waits.0).iter().map(|(_, subject, waited)| (subject.clone(), *waited)));
        subjects
    }

    pub(super) fn longest_wait(&self, devices: &mut DeviceWaits) -> Duration {
        self.subjects(devices).into_iter().map(|(_, waited)| waited).max().unwrap_or_default()
    }

    /// The longest first.
    pub(super) fn long_waits(&self, devices: &mut DeviceWaits) -> Vec<Wait> {
        let (rings, mut subjects, mut waits) = (self.rings(), self.subjects(devices), Vec::<Wait>::new());
        subjects.sort_by_key(|&(_, waited)| std::cmp::Reverse(waited));
        for (subject, waited) in subjects {
            let on_ring = |ring: &Arc<RingControl>| {
                let call = ring.running_call()?;
                let peers = if call.late.is_empty() { call.unfinished } else { call.late };
                let last_calls = peers.iter().take(4).filter_map(|rank| ring.last_call_of(rank)).collect();
                Some(Wait { call, waited, last_calls, partings: ring.partings() })
            };
            let elsewhere = |call| Wait { call, waited, last_calls: Vec::new(), partings: Vec::new() };
            let found: Vec<_> = match subject {
                Subject::Ring(id) => {
                    rings.iter().filter(|ring| ring.id() == id).filter_map(on_ring).collect()
                }
                Subject::Queued => {
                    let calls = rings.iter().filter(|ring| ring.check().is_ok()).filter_map(on_ring);
                    let pending = self.pending_waits().into_iter().filter(|call| !call.late.is_empty());
                    calls.chain(pending.map(elsewhere)).collect()
                }
                Subject::Other(call) => vec![elsewhere(*call)],
            };
            for wait in found {
                if waits.len() < MAX_WAITS && waits.iter().all(|known| known.call.what != wait.call.what) {
                    waits.push(wait);
                }
            }
        }
        waits
    }
}
