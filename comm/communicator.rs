//! One rank's end of a ring: an engine whose every call is posted for the other ranks to compare.
//!
//! A *ring* is any group of ranks, whatever the algorithm, and a member's *position* is its rank within it.
//! A call's *signature* (kind, dtype, count, shape, reduction, root) is posted in a *lane*, a log in the
//! ring's shared memory. A member has one lane for collectives, and one for each direction with each peer.
//! Most engines also carry a digest of the signature with the data, so a healthy call reads no lane.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::time::Duration;

use super::launch::LastStreams;
use super::{RingSpec, WorkSource, check_position};
use crate::bootstrap::TemporaryKey;
use crate::device::{Stream, lock};
use crate::engine::fallback::FallbackEngine;
use crate::engine::{Backend, Call, Engine, Interrupter, Transfer};
use crate::error::{Error, Result, ensure, error};
use crate::monitor::{
    Abortable, LANE_DEPTH, Label, Lane, Membership, Monitor, Peers, RingControl, RingShape, Signature, Site,
    SiteCache, SiteId, WaitKind,
};
use crate::tensor::ShapeCode;

pub(crate) struct Communicator {
    pub(crate) control: Arc<RingControl>,
    pub(crate) monitor: Arc<Monitor>,
    /// The rank's compute stream, on the CPU or the device where the ring's tensors lie.
    pub(crate) calc: Stream,
    /// The store's keys that this member set to make the ring. They stay as long as the ring, so that a
    /// second rank that claims a position still finds the ring, and gets an error that says so.
    pub(crate) store_keys: Vec<TemporaryKey>,
    spans_hosts: bool,
    /// [`Engine::compares_digests`], which is too slow to ask in each call.
    compares_digests: bool,
    shared: Arc<Shared>,
    /// Keeps the rank in its job. It is dropped last.
    _membership: Arc<Membership>,
}

/// What the monitor's threads reach too.
struct Shared {
    state: Mutex<State>,
    /// Frees a thread that holds `state` and is stuck in the device's driver, behind a full stream.
    interrupter: Option<Interrupter>,
}

struct State {
    /// Absent once aborted.
    engine: Option<Box<dyn Engine>>,
    calls: u64,
    sites: SiteCache,
    streams: LastStreams,
}

impl Abortable for Shared {
    fn poll(&self) -> Result<()> {
        self.state.try_lock().ok().and_then(|mut state| Some(state.engine.as_mut()?.poll())).unwrap_or(Ok(()))
    }

    fn abort(&self) {
        self.interrupter.iter().for_each(|interrupt| interrupt());
        let engine = lock(&self.state).engine.take();
        engine.into_iter().for_each(|mut engine| engine.abort());
    }
}

/// What a call posts for the other ranks to compare. A ragged collective has both parts.
#[derive(Clone, Copy)]
pub(super) struct Posted<'a> {
    pub(super) collective: Option<&'a Signature>,
    pub(super) transfers: &'a [Transfer],
}

impl Communicator {
    /// A ring's id: where its control lies, its size, whether it must reduce in rank order, and the
    /// engine's own id.
    pub(crate) fn unique_id(
        monitor: &Monitor,
        backend: &dyn Backend,
        size: usize,
        in_rank_order: bool,
    ) -> Result<Vec<u8>> {
        check_position(monitor, 0, size)?;
        let control = monitor.table.file.reserve(RingShape::bytes(size))?;
        let header = [control, size as u64, in_rank_order.into()];
        Ok([bytemuck::bytes_of(&header), &backend.unique_id(size)?].concat())
    }

    /// Returns once every member has joined.
    pub(crate) fn connect(
        membership: &Arc<Membership>,
        backend: &dyn Backend,
        calc: Stream,
        id: &[u8],
        spec: &RingSpec<'_>,
    ) -> Result<Self> {
        let (monitor, &RingSpec { position, size, .. }) = (&membership.monitor, spec);
        check_position(monitor, position, size)?;
        let (header, engine_id) = id
            .split_first_chunk::<24>()
            .ok_or_else(|| error!(Invalid, "{} bytes are no ring's id", id.len()))?;
        let [offset, made_for, in_rank_order]: [u64; 3] = bytemuck::cast(*header);
        if made_for != size as u64 {
            let (name, rank) = (&spec.name, monitor.table.rank);
            let cause = error!(
                Mismatch,
                "ranks disagree on the size of {name}: its first member has {made_for}, but rank {rank} has {size}"
            );
            // The other members are waiting for this one, and it has no ring to tell them through.
            monitor.abort(&cause);
            return Err(cause);
        }
        let control = spec.join(monitor, RingShape { offset, size, queued: calc.device().is_some() })?;

        let call = Call {
            stream: &calc,
            monitor,
            kind: WaitKind::Connecting(&control),
            digest: None,
            shapes: Cell::default(),
        };
        let engine = backend.connect(&call, engine_id, position, size);
        let engine = engine.map_err(|cause| monitor.fail_with_root_cause(&control, cause))?;
        let engine = FallbackEngine::wrap(engine, &call, position, size, in_rank_order != 0);
        let (interrupter, compares_digests) = (engine.interrupter(), engine.compares_digests());
        let state = Mutex::new(State {
            engine: Some(engine),
            calls: 0,
            sites: SiteCache::default(),
            streams: LastStreams::default(),
        });
        let shared = Arc::new(Shared { state, interrupter });
        let _ = control.engine.set(Arc::downgrade(&shared) as Weak<dyn Abortable>);
        let spans_hosts = control.joined().any(|rank| !monitor.table.is_local(rank));
        Ok(Self {
            control,
            monitor: Arc::clone(monitor),
            calc,
            store_keys: Vec::new(),
            spans_hosts,
            compares_digests,
            shared,
            _membership: Arc::clone(membership),
        })
    }

    /// Whether a plan may replay its calls as a CUDA graph. A replay posts no signatures, so only without peers.
    /// A framework that captures calls itself accepts that they go unchecked.
    pub(crate) fn is_recordable(&self) -> bool {
        self.control.size == 1 && self.control.check().is_ok()
    }

    /// On a device, blocks until the stream of the last call is idle.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let last_stream = lock(&self.shared.state).streams.queued.clone();
        last_stream.map_or(Ok(()), |stream| self.monitor.synchronize(&stream))
    }

    /// Posts a call and has the engine run it. On a device it is only queued on `stream`.
    #[inline(always)]
    pub(super) fn submit(
        &self,
        stream: &Stream,
        label: &Label,
        site: Site,
        posted: Posted<'_>,
        run: impl FnOnce(&mut dyn Engine, &Call<'_>) -> Result<()>,
    ) -> Result<()> {
        let (control, monitor) = (&self.control, &self.monitor);
        let mut state = match self.try_lock() {
            Some(state) => state,
            None => self.wait_for_lock()?,
        };
        control.check()?;
        let State { engine: Some(engine), calls, sites, streams } = &mut *state else {
            return Err(error!(Invalid, "{} was aborted", control.name));
        };
        let on_device = stream.device().is_some();
        let is_captured = on_device && stream.is_capturing();
        if is_captured {
            self.check_is_capturable(&**engine)?;
        }
        if on_device || !posted.transfers.is_empty() {
            self.make_room(posted)?;
        }
        *calls += 1;
        let site = sites.id_of(site, |site| monitor.table.publish_site(site));
        self.post(posted, *calls, label, site).map_err(|cause| control.fail(cause))?;
        let is_compared = || self.compares_digests && !monitor.table.is_strict.load(Relaxed);
        if self.spans_hosts && (on_device || !is_compared()) {
            // The peers will wait for this signature, so it travels beside the data.
            monitor.table.flush_relay();
        }
        let kind = if on_device { WaitKind::Launch(control) } else { WaitKind::Call(control) };
        let digest = posted.collective.map(Signature::digest);
        let shapes = Cell::new(posted.collective.map_or(ShapeCode::FLAT, |signature| signature.info.shape));
        let call = Call { stream, monitor, kind, digest, shapes };
        if on_device {
            return self.launch(streams, stream, *calls, is_captured, || run(&mut **engine, &call));
        }
        run(&mut **engine, &call).map_err(|cause| control.fail(cause))?;
        // The engine has merged the ranks' shapes. Different ones may still agree, which the lanes tell.
        if !is_compared() || call.shapes.get() == ShapeCode::MIXED {
            self.compare_lanes(&call, *calls, Peers::All)?;
        } else if posted.transfers.iter().any(|transfer| transfer.info.shape != ShapeCode::FLAT) {
            // Within a host, a transfer's shape travels only in the lanes.
            self.compare_lanes(&call, *calls, Peers::OnThisHost)?;
        }
        if posted.transfers.is_empty() {
            control.finish_collective()
        } else {
            control.finish(*calls)
        }
        Ok(())
    }

    /// Waits until `peers` have posted their side of the ring's call `number`, and compares them.
    #[inline(never)]
    fn compare_lanes(&self, call: &Call<'_>, number: u64, peers: Peers) -> Result<()> {
        if self.spans_hosts && peers == Peers::All {
            self.monitor.table.flush_relay();
        }
        call.wait(|| self.control.agrees_with(number, peers)).map_err(|cause| self.control.fail(cause))
    }

    #[inline(always)]
    fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        match self.shared.state.try_lock() {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(state)) => Some(state.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Waits for another thread's call on the ring, which has a deadline.
    #[cold]
    fn wait_for_lock(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = None;
        self.monitor.wait_polling(WaitKind::Work, || {
            state = self.try_lock();
            self.control.check().map(|()| state.is_some())
        })?;
        Ok(state.unwrap_or_else(|| lock(&self.shared.state)))
    }

    /// Lets earlier calls finish until the lanes can take this one.
    fn make_room(&self, Posted { collective, transfers }: Posted<'_>) -> Result<()> {
        let wait = |lane, entries| {
            let room = || self.control.has_room(lane, entries);
            if self.control.size == 1 || room() { Ok(()) } else { self.monitor.wait_for_room(room) }
        };
        collective.map_or(Ok(()), |_| wait(Lane::Collective, 1))?;
        transfers.iter().try_for_each(|transfer| {
            let mut entries = transfers.len();
            if entries > LANE_DEPTH {
                entries = transfers.iter().filter(|other| other.lane() == transfer.lane()).count();
                ensure!(entries <= LANE_DEPTH, "an exchange holds at most {LANE_DEPTH} sends to a rank and as many receives, not {entries}");
            }
            wait(transfer.lane(), entries)
        })
    }

    #[inline(always)]
    fn post(
        &self,
        Posted { collective, transfers }: Posted<'_>,
        call: u64,
        label: &Label,
        site: SiteId,
    ) -> Result<()> {
        if let Some(signature) = collective {
            self.control.post(Lane::Collective, call, signature, label, site)?;
        }
        for transfer in transfers {
            self.control.post(transfer.lane(), call, &transfer.signature(collective), label, site)?;
        }
        Ok(())
    }
}

impl WorkSource for Communicator {
    fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    fn check(&self) -> Result<()> {
        self.control.check()
    }

    fn overdue(&self, timeout: Duration) -> Error {
        self.monitor.overdue(&self.control, timeout)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.calc.device().is_some() {
            let healthy = self.control.check().is_ok()
                && self.synchronize().inspect_err(|cause| self.monitor.report_later(cause)).is_ok();
            if !healthy {
                // Notes that its calls may still write memory, so that the engine's buffers are not freed.
                self.monitor.check_in_flight();
            }
            let shared = Arc::clone(&self.shared);
            if !healthy {
                self.monitor.abort_engine(Arc::clone(&self.control), shared);
            } else if self.control.size > 1 && lock(&self.shared.state).streams.captured.is_some() {
                // Graphs may outlive the ring. They use its engine's memory, and NCCL would wait for their end.
                std::mem::forget(shared);
            } else {
                // Ending an engine can wait for its peers, which may drop their rings in another order.
                self.monitor.spawn_cleanup(move || drop(lock(&shared.state).engine.take()));
            }
        }
        self.control.close();
    }
}
