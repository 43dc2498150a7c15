//! A ring that is made by its first call, without holding up a caller who does not wait.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::AcqRel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::ticket::Job;
use super::{Hub, Ticket};
use crate::bootstrap::Store;
use crate::comm::Communicator;
use crate::comm::{CommHandle, Issue, Ring};
use crate::device::{Stream, lock};
use crate::error::{Error, Result, error};
use crate::monitor::{Label, PendingWait, RankSet, WaitKind};
use crate::runtime::RingSpec;

/// What a [`Link`] is made of.
pub struct LinkOptions {
    /// For messages, such as "group 0".
    pub name: String,
    /// The same on all members, and on no other link of the job.
    pub key: String,
    /// Their ranks in the job, in ring order.
    pub members: Vec<usize>,
    /// Absent on the CPU.
    pub gpu: Option<u32>,
    /// How long its calls may wait.
    pub timeout: Duration,
}

/// One of a hub's rings. Its calls run in the order issued.
pub struct Link {
    pub(super) hub: Arc<Hub>,
    options: LinkOptions,
    /// The CPU's comm stream.
    queue: Stream,
    state: Mutex<State>,
    /// Held while connecting.
    connecting: Mutex<()>,
}

struct State {
    stage: Stage,
    timeout: Duration,
    /// Jobs that were queued before the ring was made.
    early_jobs: u64,
}

#[derive(Clone)]
enum Stage {
    Unused,
    /// The other members have been told that this one has come.
    Announced(Arc<PendingWait>),
    Connected(Arc<Communicator>),
    Ended(Error),
}

impl Link {
    /// It takes nothing, and the other members do not hear of it, until its first call.
    pub fn new(hub: &Arc<Hub>, options: LinkOptions) -> Result<Arc<Self>> {
        RingSpec::listed(&hub.monitor, options.name.clone(), &options.members)?;
        let state = Mutex::new(State { stage: Stage::Unused, timeout: options.timeout, early_jobs: 0 });
        let (hub, queue) = (Arc::clone(hub), Stream::cpu().sibling());
        Ok(Arc::new(Self { hub, options, queue, state, connecting: Mutex::default() }))
    }

    /// Changes how long its calls may wait.
    pub fn set_timeout(&self, timeout: Duration) {
        let mut state = lock(&self.state);
        state.timeout = timeout;
        if let Stage::Connected(communicator) = &state.stage {
            *lock(&communicator.control.timeout) = Some(timeout);
        }
    }

    /// Makes the calls in `work` on this thread, naming them `label` in messages. On a GPU they are
    /// only queued on `stream`, so their tensors must outlast that.
    pub fn run(
        &self,
        label: &str,
        stream: Option<Stream>,
        work: &dyn Fn(&Ring<'_>) -> Result<()>,
    ) -> Result<()> {
        let (stream, issue) = match stream {
            Some(stream) => self.hub.monitor.take_unreported().map(|()| (stream, Issue::Comm))?,
            None => {
                self.hub.monitor.synchronize(&self.queue).map(|()| (self.queue.clone(), Issue::Blocking))?
            }
        };
        let home = CommHandle::Linked(self.connect(label, false)?, stream);
        work(&Ring::new(home, issue, Label::new(label, None)))
    }

    /// As [`Link::run`] on the CPU, but on the link's own thread.
    pub fn start(
        self: &Arc<Self>,
        label: &str,
        work: impl Fn(&Ring<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Ticket> {
        let mut state = lock(&self.state);
        match self.announce(&mut state, label)? {
            Stage::Connected(communicator) => drop(communicator.control.jobs.fetch_add(1, AcqRel)),
            _ => state.early_jobs += 1,
        }
        drop(state);
        let (link, label) = (Arc::clone(self), Label::new(label, None));
        let job = Job::new(move || {
            let home = CommHandle::Linked(link.connect("", true)?, link.queue.clone());
            home.in_background(|| work(&Ring::new(home.clone(), Issue::Background, label)))
        });
        let marker =
            self.hub.monitor.submit(&self.queue, job.clone()).inspect_err(|cause| self.hub.abort(cause))?;
        Ok(Ticket { link: Arc::clone(self), marker, job: Some(job) })
    }

    /// Stands for the work that a GPU stream has queued.
    pub fn mark(self: &Arc<Self>, stream: &Stream) -> Result<Ticket> {
        Ok(Ticket { link: Arc::clone(self), marker: self.hub.monitor.mark(stream)?, job: None })
    }

    /// Blocks until its calls have ended, and returns the ring's error if it has one.
    pub fn settle(&self) -> Result<()> {
        self.hub.monitor.synchronize(&self.queue)?;
        self.check()?;
        self.communicator().map_or(Ok(()), |communicator| communicator.settle())
    }

    /// Ends it. Calls that have not ended fail, so [`Link::settle`] comes first if they matter.
    pub fn close(&self) {
        let (rank, name) = (self.hub.monitor.table.rank, &self.options.name);
        let stage = std::mem::replace(&mut lock(&self.state).stage, Stage::Ended(self.destroyed()));
        if let Stage::Connected(communicator) = &stage
            && (!self.queue_is_idle() || self.hub.monitor.is_in_flight(&communicator.control))
        {
            let cause = error!(PeerLost, "rank {rank} destroyed {name} before its calls had ended");
            self.hub.monitor.abort_in_flight(&communicator.control.fail(cause));
            let _ours = self.hub.monitor.take_unreported();
        }
        let _ended_anyway = self.hub.monitor.synchronize(&self.queue);
    }

    /// Waits until the other member of one of these CPU links of two ranks sends what nothing here
    /// receives yet, and returns that link's index.
    pub fn await_offer(links: &[&Self], what: &str, timeout: Duration) -> Result<usize> {
        let first = links.first().ok_or_else(|| error!(Invalid, "there is no rank to receive from"))?;
        let (monitor, mut found) = (&first.hub.monitor, None);
        let members = links.iter().flat_map(|link| link.options.members.iter().copied());
        let senders: RankSet = members.filter(|&rank| rank != monitor.table.rank).collect();
        let pending = PendingWait {
            what: what.to_owned(),
            waiting_for: Box::new(move || senders),
            all_needed: false,
            timeout,
        };
        monitor.wait_polling(WaitKind::PendingWait { pending: &pending, background: true }, || {
            for (index, link) in links.iter().enumerate() {
                found = found.or(link.has_offer()?.then_some(index));
            }
            Ok(found.is_some())
        })?;
        Ok(found.unwrap_or_default())
    }

    fn has_offer(&self) -> Result<bool> {
        let sender = usize::from(self.options.members[0] == self.hub.monitor.table.rank);
        match self.stage() {
            Stage::Ended(cause) => Err(cause),
            Stage::Unused => Ok(self.hub.stored(&self.seat_key(self.options.members[sender]))?.is_some()),
            Stage::Connected(communicator) if self.queue_is_idle() => {
                communicator.control.check().map(|()| communicator.control.has_offer_from(sender))
            }
            _ => Ok(false),
        }
    }

    /// Returns the ring's error, or why it could not be made.
    fn check(&self) -> Result<()> {
        match self.stage() {
            Stage::Ended(cause) => Err(cause),
            Stage::Connected(communicator) => communicator.control.check(),
            _ => Ok(()),
        }
    }

    /// On a GPU, a call that was abandoned ends too, and only its ring says so.
    pub(super) fn check_device(&self) -> Result<()> {
        self.communicator().map_or(Ok(()), |communicator| communicator.control.check())
    }

    /// The error for a caller who has waited `timeout` for its calls.
    pub(super) fn overdue(&self, timeout: Duration) -> Error {
        match self.stage() {
            Stage::Announced(pending) => self.hub.monitor.wait_overdue(&pending, timeout),
            Stage::Connected(communicator) => self.hub.monitor.overdue(&communicator.control, timeout),
            Stage::Ended(cause) => cause,
            Stage::Unused => error!(Timeout, "timed out after {timeout:?} on {}", self.options.name),
        }
    }

    fn destroyed(&self) -> Error {
        error!(Invalid, "{} has been destroyed", self.options.name)
    }

    fn stage(&self) -> Stage {
        lock(&self.state).stage.clone()
    }

    fn communicator(&self) -> Option<Arc<Communicator>> {
        if let Stage::Connected(communicator) = self.stage() { Some(communicator) } else { None }
    }

    fn queue_is_idle(&self) -> bool {
        self.queue.host_queue().is_none_or(|queue| queue.is_idle())
    }

    fn seat_key(&self, rank: usize) -> String {
        format!("link/{}/{rank}", self.options.key)
    }

    /// Returns the stage, which is then `Announced` or `Connected`.
    fn announce(&self, state: &mut State, label: &str) -> Result<Stage> {
        match &state.stage {
            Stage::Ended(cause) => return Err(cause.clone()),
            Stage::Unused => {}
            stage => return Ok(stage.clone()),
        }
        let (hub, LinkOptions { name, members, gpu, .. }) = (Arc::clone(&self.hub), &self.options);
        hub.store.set(&self.seat_key(hub.monitor.table.rank), &hub.seat(*gpu)?)?;
        let keys: Vec<_> = members.iter().map(|&rank| (rank, self.seat_key(rank))).collect();
        let waiting_for = move || {
            keys.iter()
                .filter(|(_, key)| matches!(hub.stored(key), Ok(None)))
                .map(|(rank, _)| *rank)
                .collect()
        };
        state.stage = Stage::Announced(self.hub.monitor.register_wait(PendingWait {
            what: format!("in {label}, the first call on {name}"),
            waiting_for: Box::new(waiting_for),
            all_needed: true,
            timeout: state.timeout,
        }));
        Ok(state.stage.clone())
    }

    fn connect(&self, label: &str, background: bool) -> Result<Arc<Communicator>> {
        if let Some(communicator) = self.communicator() {
            return Ok(communicator);
        }
        let _turn = lock(&self.connecting);
        let stage = self.announce(&mut lock(&self.state), label)?;
        let pending = match stage {
            Stage::Announced(pending) => pending,
            _ => return self.communicator().ok_or_else(|| self.destroyed()),
        };
        let made = self.await_members(&pending, background).and_then(|()| {
            // The other members may be waiting for this one, and no ring is there to tell them.
            self.make_ring().inspect_err(|cause| self.hub.abort(cause))
        });
        let mut state = lock(&self.state);
        match (&state.stage, &made) {
            (Stage::Ended(cause), _) => return Err(cause.clone()),
            (_, Err(cause)) => state.stage = Stage::Ended(cause.clone()),
            (_, Ok(communicator)) => {
                communicator.control.jobs.fetch_add(state.early_jobs, AcqRel);
                *lock(&communicator.control.timeout) = Some(state.timeout);
                state.stage = Stage::Connected(Arc::clone(communicator));
            }
        }
        made
    }

    fn await_members(&self, pending: &PendingWait, background: bool) -> Result<()> {
        let mut absent = self.options.members.iter().map(|&rank| self.seat_key(rank)).peekable();
        self.hub.monitor.wait(WaitKind::PendingWait { pending, background }, &mut |nap| {
            self.check()?;
            while let Some(key) = absent.peek()
                && self.hub.store.get(key, nap)?.is_some()
            {
                absent.next();
            }
            Ok(absent.peek().is_none())
        })
    }

    fn make_ring(&self) -> Result<Arc<Communicator>> {
        let (hub, LinkOptions { name, key, members, gpu, .. }) = (&self.hub, &self.options);
        let seat = |&rank| hub.stored(&self.seat_key(rank)).map(Option::unwrap_or_default);
        let seats: Vec<_> = members.iter().map(seat).collect::<Result<_>>()?;
        let (backend, calc) = hub.engine(*gpu, members, &seats)?;
        let spec = RingSpec::listed(&hub.monitor, name.clone(), members)?;
        let id = spec.pass_id(&hub.monitor, &*hub.store, &format!("link/{key}/id"), || {
            Communicator::unique_id(&hub.monitor, &*backend, members.len(), hub.in_rank_order)
        })?;
        Communicator::connect(&hub.monitor, &*backend, calc, &id, &spec).map(Arc::new)
    }
}
