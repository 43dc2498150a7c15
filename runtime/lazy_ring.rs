//! A ring that its first call connects, without holding up a caller who does not wait.
//!
//! Frameworks make many groups that they never use, and learn a group's device from its first tensor.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::Runtime;
use crate::bootstrap::{Store, TemporaryKey};
use crate::comm::{CommHandle, Issue, Ring, RingSpec, Work, WorkSource};
use crate::device::cuda::RelaxedCapture;
use crate::device::{Place, Stream, lock};
use crate::error::{Error, Result, error};
use crate::monitor::{Label, Monitor, PendingWait, RankSet, Site, WaitKind, quoted};
use crate::tensor::TensorSpec;

/// How often a call that waits at its gate looks at its own ring.
const GATE_NAP: Duration = Duration::from_millis(20);

/// What a call on the CPU needs before it can read its inputs. If any of it fails, so does the ring.
pub struct Gate {
    /// Calls that write those inputs, on any ring.
    pub earlier: Vec<Work>,
    /// Runs once they have succeeded.
    pub prepare: Box<dyn FnOnce() -> Result<()> + Send>,
}

/// What a [`LazyRing`] is made of.
#[derive(Clone)]
pub struct LazyRingOptions {
    /// For messages, such as "group 0".
    pub name: String,
    /// The same on all members, and on no other ring of the job.
    pub key: String,
    /// Their ranks in the job, in ring order.
    pub members: Vec<usize>,
    /// Where its tensors lie.
    pub place: Place,
    /// As [`RuntimeOptions::engine`](crate::RuntimeOptions::engine).
    pub engine: Option<String>,
    /// How long its calls may wait without progress.
    pub timeout: Duration,
}

/// A ring with a place, an engine and a timeout of its own. Its calls run in the order issued.
pub struct LazyRing {
    runtime: Arc<Runtime>,
    options: LazyRingOptions,
    /// Its comm stream on the CPU.
    queue: Stream,
    timeout: Mutex<Duration>,
    stage: Mutex<Stage>,
    /// Held while connecting.
    connecting: Mutex<()>,
    /// What its first call carries, for messages. That call posts no signature until all members have come.
    first_data: OnceLock<Option<TensorSpec>>,
}

#[derive(Clone)]
enum Stage {
    Unused,
    /// This member has put its key in the store, and waits for those of the others.
    Announced(Arc<PendingWait>),
    Connected(CommHandle),
    Ended(Error),
}

impl LazyRing {
    /// It takes no memory or thread, and the other members do not hear of it, until its first call.
    pub fn new(runtime: &Arc<Runtime>, mut options: LazyRingOptions) -> Result<Arc<Self>> {
        options.name = quoted(&options.name);
        RingSpec::listed(&runtime.monitor, options.name.clone(), &options.members)?;
        Ok(Arc::new(Self {
            runtime: Arc::clone(runtime),
            queue: Stream::cpu().sibling(),
            timeout: Mutex::new(options.timeout),
            stage: Mutex::new(Stage::Unused),
            connecting: Mutex::default(),
            first_data: OnceLock::new(),
            options,
        }))
    }

    /// Before a call: gives its tensor, for messages while the ring is not yet made.
    #[inline]
    pub fn note_data(&self, data: impl FnOnce() -> Option<TensorSpec>) {
        self.first_data.get_or_init(data);
    }

    /// As [`Ring::set_timeout`].
    pub fn set_timeout(&self, timeout: Duration) {
        *lock(&self.timeout) = timeout;
        self.handle().into_iter().for_each(|handle| Ring::blocking(handle).set_timeout(timeout));
    }

    /// Makes `calls` on this thread, naming them `label` in messages. On a GPU they are only queued
    /// on `stream`, so their tensors must outlast that.
    pub fn run(
        &self,
        label: &str,
        stream: Option<Stream>,
        calls: &dyn Fn(&Ring<'_>) -> Result<()>,
    ) -> Result<()> {
        let _relaxed =
            stream.as_ref().filter(|stream| stream.is_capturing()).map(|_| RelaxedCapture::begin());
        let (handle, issue) = match stream {
            Some(stream) => {
                self.monitor().take_unreported()?;
                (self.connect(label)?.on_stream(stream), Issue::Comm)
            }
            None => {
                self.monitor().synchronize(&self.queue)?;
                (self.connect(label)?, Issue::Blocking)
            }
        };
        calls(&Ring::new(handle, issue, Label::new(label, None).at(Site::current())))
    }

    /// As [`LazyRing::run`] on the CPU, but on the ring's own thread, and behind `gate`.
    pub fn start(
        self: &Arc<Self>,
        label: &str,
        gate: Option<Gate>,
        calls: impl FnOnce(&Ring<'_>) -> Result<()> + Send + 'static,
    ) -> Result<Work> {
        let lazy = Arc::clone(self);
        let gated =
            move |ring: &Ring<'_>| gate.map_or(Ok(()), |gate| lazy.pass(gate)).and_then(|()| calls(ring));
        Work::submit(self.clone(), &self.queue, self.prepare(label, gated)?)
    }

    /// As [`ProcessGroup::register`](crate::ProcessGroup::register). It connects the ring, as a call
    /// named `label` would.
    pub fn register(&self, label: &str, ring_id: u32) -> Result<()> {
        self.drain()?;
        let handle = self.connect(label)?;
        let _replaced = lock(&self.runtime.rings).groups.insert(ring_id, handle);
        Ok(())
    }

    /// Waits on the ring's thread. The earlier calls' deadlines start, since this ring depends on them.
    fn pass(&self, Gate { earlier, prepare }: Gate) -> Result<()> {
        let handle = self.handle().ok_or_else(|| self.destroyed())?;
        earlier.iter().for_each(Work::start_deadline);
        for work in earlier {
            let (held_by, awaited) = (&handle.communicator().control.is_held_up, work.clone());
            *lock(held_by) = Some(Box::new(move || awaited.outcome().is_none()));
            while self.check_is_usable().is_ok() && !work.sleep_for(GATE_NAP) {}
            *lock(held_by) = None;
            work.outcome().unwrap_or_else(|| self.check_is_usable())?;
        }
        prepare()
    }

    /// What the ring's own thread runs to make `calls`.
    pub(super) fn prepare<F: FnOnce(&Ring<'_>) -> Result<()> + Send + 'static>(
        self: &Arc<Self>,
        label: &str,
        calls: F,
    ) -> Result<impl FnOnce() -> Result<()> + Send + use<F>> {
        self.announce(label)?;
        let (ring, label) = (Arc::clone(self), Label::new(label, None).at(Site::current()));
        Ok(move || {
            // The label is only for announcing, which has been done.
            let handle = ring.connect("")?;
            handle.in_background(|| calls(&Ring::new(handle.clone(), Issue::Background, label)))
        })
    }

    pub(super) fn queue(&self) -> &Stream {
        &self.queue
    }

    /// Stands for the work that a GPU stream has queued.
    pub fn mark(self: &Arc<Self>, stream: &Stream) -> Result<Work> {
        Work::issued_on(self.clone(), stream)
    }

    /// Blocks until its thread has nothing left to do, which is a moment after its last work has ended.
    pub fn drain(&self) -> Result<()> {
        self.monitor().synchronize(&self.queue)
    }

    /// Blocks until its calls have ended, and returns the ring's error if it has one.
    pub fn synchronize(&self) -> Result<()> {
        self.drain()?;
        self.check_is_usable()?;
        self.handle().map_or(Ok(()), |handle| handle.communicator().synchronize())
    }

    /// Ends it. Calls that have not ended fail, so [`LazyRing::synchronize`] comes first if they matter.
    pub fn close(&self) {
        let (monitor, mut stage) = (self.monitor(), lock(&self.stage));
        if let Stage::Announced(_) = &*stage {
            // The other members wait for this one. This comes before the ring's thread can send them a vaguer error.
            RingSpec::share_failure(self.runtime.store(), &self.id_key(), &self.cut_short());
        }
        let last = std::mem::replace(&mut *stage, Stage::Ended(self.destroyed()));
        drop(stage);
        if let Stage::Connected(handle) = &last
            && let control = &handle.communicator().control
            && (self.queue.has_host_work() || monitor.is_in_flight(control))
        {
            if self.options.place != Place::Cpu && control.only_receives() {
                control.withdraw();
            }
            monitor.abort_in_flight(&control.fail(self.cut_short()));
            // The caller has asked for this abort, so no later call on a device should report it.
            let _ = monitor.take_unreported();
        }
        if let Stage::Connected(handle) = &last
            && let Err(cause) = handle.communicator().check()
        {
            monitor.mark_reported(&cause);
        }
        let _ended_anyway = monitor.synchronize(&self.queue);
    }

    /// On a ring of two, whether the other member has posted a send that no call here receives.
    pub(super) fn has_unmatched_send(&self) -> Result<bool> {
        let sender = if self.options.members[0] == self.monitor().table.rank { 1 } else { 0 };
        self.check_is_usable()?;
        match self.stage() {
            // The other member announces itself only when it sends.
            Stage::Unused => {
                let key = self.member_key(self.options.members[sender]);
                Ok(self.runtime.store.get(&key, Duration::ZERO)?.is_some())
            }
            Stage::Connected(handle) => {
                Ok(!self.queue.has_host_work() && handle.communicator().control.has_unmatched_send(sender))
            }
            _ => Ok(false),
        }
    }

    /// Returns the ring's error, or why it could not be made.
    pub fn check_is_usable(&self) -> Result<()> {
        if let Stage::Ended(cause) = self.stage() { Err(cause) } else { self.check() }
    }

    fn destroyed(&self) -> Error {
        error!(Invalid, "{} has been destroyed", self.options.name)
    }

    /// What the other members hear if this one closes the ring in the middle of a call.
    fn cut_short(&self) -> Error {
        let (table, name) = (&self.monitor().table, &self.options.name);
        let cause = error!(PeerLost, "rank {} destroyed {name} before its calls had ended", table.rank);
        table.after_first_error(table.rank, cause)
    }

    fn id_key(&self) -> String {
        format!("lazy/{}/id", self.options.key)
    }

    fn stage(&self) -> Stage {
        lock(&self.stage).clone()
    }

    fn handle(&self) -> Option<CommHandle> {
        if let Stage::Connected(handle) = self.stage() { Some(handle) } else { None }
    }

    fn member_key(&self, rank: usize) -> String {
        format!("lazy/{}/{rank}", self.options.key)
    }

    /// Tells the other members that this one has come. Returns `Announced` or `Connected`.
    fn announce(&self, label: &str) -> Result<Stage> {
        let mut stage = lock(&self.stage);
        if let Stage::Unused = &*stage {
            let (runtime, LazyRingOptions { name, members, place, engine, .. }) =
                (&self.runtime, &self.options);
            let location = runtime.engines.location(engine.as_deref(), &runtime.open(*place)?)?;
            runtime.store.set(&self.member_key(runtime.rank()), &location.unwrap_or_default())?;
            let store = Arc::clone(&runtime.store);
            let keys: Vec<_> = members.iter().map(|&rank| (rank, self.member_key(rank))).collect();
            let waiting_for = move || {
                let absent =
                    keys.iter().filter(|(_, key)| matches!(store.get(key, Duration::ZERO), Ok(None)));
                absent.map(|(rank, _)| *rank).collect()
            };
            let (table, ring) =
                (&runtime.monitor.table, RankSet::from_iter(members.iter().copied()).of(name));
            let site = table.publish_site(Site::current());
            let data = self.first_data.get().copied().flatten().map(|data| format!(" with {data}"));
            let (data, at) = (data.unwrap_or_default(), table.at_site(table.rank, site));
            let what = format!("in {label}, the first call on {ring}{data}{at}");
            let pending = PendingWait { what, site, waiting_for: Box::new(waiting_for) };
            *stage = Stage::Announced(runtime.monitor.register_wait(pending));
        }
        if let Stage::Ended(cause) = &*stage { Err(cause.clone()) } else { Ok(stage.clone()) }
    }

    fn connect(&self, label: &str) -> Result<CommHandle> {
        if let Some(handle) = self.handle() {
            return Ok(handle);
        }
        let _connecting = lock(&self.connecting);
        let Stage::Announced(pending) = self.announce(label)? else {
            return self.handle().ok_or_else(|| self.destroyed());
        };
        let made = self.make(&pending);
        let mut stage = lock(&self.stage);
        if let Stage::Ended(cause) = &*stage {
            return Err(cause.clone());
        }
        made.iter().for_each(|handle| Ring::blocking(handle.clone()).set_timeout(*lock(&self.timeout)));
        *stage = made.clone().map_or_else(Stage::Ended, Stage::Connected);
        made
    }

    /// Waits for all members' keys, chooses the engine from their values, and connects it.
    fn make(&self, pending: &PendingWait) -> Result<CommHandle> {
        let (runtime, LazyRingOptions { name, key, members, place, engine, .. }) =
            (&self.runtime, &self.options);
        let (monitor, store, id_key) = (self.monitor(), runtime.store(), self.id_key());
        let check = || RingSpec::check_for_failure(store, &id_key);
        let mut spec = RingSpec::listed(monitor, name.clone(), members)?;
        spec.check = &check;
        spec.timeout = Some(*lock(&self.timeout));
        let (backend, calc) = RingSpec::sharing_failure(store, &id_key, |check_others| {
            let (what, mut locations) = (|| pending.what.clone(), Vec::new());
            monitor.wait(
                WaitKind::Members(&spec.wait_for(monitor, &what, &pending.waiting_for)),
                &mut |nap| {
                    self.check_is_usable().and_then(|()| check_others())?;
                    while let Some(&rank) = members.get(locations.len())
                        && let Some(location) = store.get(&self.member_key(rank), nap)?
                    {
                        locations.push(location);
                    }
                    if let Some(&late) = members.get(locations.len()).filter(|_| !nap.is_zero()) {
                        runtime.check_will_join(late, key, &pending.what)?;
                    }
                    Ok(locations.len() == members.len())
                },
            )?;
            let calc = runtime.open(*place)?;
            Ok((runtime.engines.select(engine.as_deref(), &calc, members, &locations)?, calc))
        })?;
        let id = spec.share_id(monitor, store, &id_key, || runtime.unique_id(&*backend, members.len()))?;
        let mut communicator = runtime.connect(&*backend, calc, &id, &spec)?;
        let keys =
            [self.member_key(runtime.rank())].into_iter().chain((spec.position == 0).then_some(id_key));
        communicator.store_keys.extend(keys.map(|key| TemporaryKey(Arc::clone(&runtime.store), key)));
        Ok(CommHandle::new(communicator, self.queue.clone(), None))
    }
}

impl WorkSource for LazyRing {
    fn monitor(&self) -> &Monitor {
        &self.runtime.monitor
    }

    fn check(&self) -> Result<()> {
        self.handle().map_or(Ok(()), |handle| handle.communicator().check())
    }

    fn overdue(&self, timeout: Duration) -> Error {
        match self.stage() {
            Stage::Announced(pending) => self.monitor().overdue_behind(&pending, timeout),
            Stage::Connected(handle) => handle.communicator().overdue(timeout),
            Stage::Ended(cause) => cause,
            Stage::Unused => error!(Timeout, "timed out after {timeout:?} on {}", self.options.name),
        }
    }
}
