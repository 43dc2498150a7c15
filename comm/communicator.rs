//! An engine under the control channel's watch. Both paths hold one of these for each ring.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex, Weak};

use crate::device::{Stream, lock};
use crate::engine::fallback::FallbackEngine;
use crate::engine::{Backend, Call, Engine, Interrupter, Transfer};
use crate::error::{Result, count_of_ranks, ensure, error};
use crate::monitor::{
    Abortable, CallKind, LANE_DEPTH, Label, Lane, Monitor, RankSet, RingControl, RingShape, Signature,
    WaitKind,
};
use crate::runtime::RingSpec;

pub(crate) struct Communicator {
    pub(crate) control: Arc<RingControl>,
    pub(crate) monitor: Arc<Monitor>,
    /// The calc stream of the ring's place.
    pub(crate) calc: Stream,
    spans_hosts: bool,
    shared: Arc<Shared>,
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
    /// On a device, the stream of the last call.
    last_stream: Option<Stream>,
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

/// What a call posts on the control channel.
#[derive(Clone, Copy)]
pub(super) enum Posted<'a> {
    Collective(&'a Signature),
    Transfers(&'a [Transfer]),
}

/// Who makes a call, and where it runs.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    pub(super) stream: &'a Stream,
    pub(super) label: &'a Label,
    /// From a CPU comm stream's thread.
    pub(super) background: bool,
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
        monitor: &Arc<Monitor>,
        backend: &dyn Backend,
        calc: Stream,
        id: &[u8],
        spec: &RingSpec<'_>,
    ) -> Result<Self> {
        let &RingSpec { position, size, .. } = spec;
        check_position(monitor, position, size)?;
        let (header, engine_id) = id
            .split_first_chunk::<24>()
            .ok_or_else(|| error!(Invalid, "{} bytes are no ring's id", id.len()))?;
        let [offset, made_for, in_rank_order]: [u64; 3] = bytemuck::cast(*header);
        if made_for != size as u64 {
            let (name, rank) = (&spec.name, monitor.table.rank);
            return Err(error!(
                Mismatch,
                "ranks disagree on the size of {name}: its first member has {made_for}, but rank {rank} has {size}"
            ));
        }
        let shape = RingShape { offset, size, queued: calc.device().is_some() };
        let control = Arc::new(RingControl::join(&monitor.table, shape, spec.name.clone(), position)?);
        monitor.watch(&control);
        let joined = || (0..size).filter_map(|position| control.rank_at(position));
        let waiting_for = || {
            let present: RankSet = joined().collect();
            spec.candidates(monitor).iter().filter(|&rank| !present.contains(rank)).collect()
        };
        let what = || format!("to join {}", spec.name);
        let all_needed = spec.is_known(monitor);
        monitor.wait_at(
            monitor.table.wakeup(),
            WaitKind::Ranks { what: &what, waiting_for: &waiting_for, all_needed },
            || joined().count() == size || control.check().is_err(),
        )?;
        // Once all have joined, a failure concerns a quicker member's call, and so ours too.
        if joined().count() < size {
            control.check()?;
        }

        let call = Call { stream: &calc, monitor, kind: WaitKind::Connecting(&control), digest: None };
        let engine = backend.connect(&call, engine_id, position, size);
        let engine = engine.map_err(|cause| monitor.fail_with_root_cause(&control, cause))?;
        let engine = FallbackEngine::wrap(engine, &call, position, size, in_rank_order != 0);
        let interrupter = engine.interrupter();
        let state = Mutex::new(State { engine: Some(engine), calls: 0, last_stream: None });
        let shared = Arc::new(Shared { state, interrupter });
        let _ = control.engine.set(Arc::downgrade(&shared) as Weak<dyn Abortable>);
        let spans_hosts = joined().any(|rank| !monitor.table.is_local(rank));
        Ok(Self { control, monitor: Arc::clone(monitor), calc, spans_hosts, shared })
    }

    /// Whether a CUDA graph can repeat its calls. Peers would miss their signatures.
    pub(crate) fn is_recordable(&self) -> bool {
        self.control.size == 1 && self.control.check().is_ok()
    }

    /// On a device, blocks until the stream of the last call is idle.
    pub(crate) fn settle(&self) -> Result<()> {
        let last_stream = lock(&self.shared.state).last_stream.clone();
        last_stream.map_or(Ok(()), |stream| self.monitor.synchronize(&stream))
    }

    /// Posts a call and has the engine run it. On a device it is only queued.
    #[inline(always)]
    pub(super) fn submit(
        &self,
        origin: Origin<'_>,
        posted: Posted<'_>,
        run: impl FnOnce(&mut dyn Engine, &Call<'_>) -> Result<()>,
    ) -> Result<()> {
        let (control, monitor, stream) = (&self.control, &self.monitor, origin.stream);
        let mut state = lock(&self.shared.state);
        control.check()?;
        let State { engine: Some(engine), calls, last_stream } = &mut *state else {
            return Err(error!(Invalid, "{} was aborted", control.name));
        };
        let on_device = stream.device().is_some();
        if on_device || matches!(posted, Posted::Transfers(_)) {
            self.make_room(posted)?;
        }
        *calls += 1;
        let digest = self.post(posted, *calls, origin.label).map_err(|cause| control.fail(cause))?;
        // In a scatter, only the root's peers hear from it, and it hears from none.
        let compared = engine.compares_digests()
            && !matches!(posted, Posted::Collective(Signature { kind: CallKind::Scatter, .. }));
        if self.spans_hosts && (on_device || !compared) {
            // The peers will wait for this signature, so it travels beside the data.
            monitor.table.flush_relay();
        }
        if on_device {
            // A ring's calls run in the order issued, whichever stream they name.
            if last_stream.as_ref().is_none_or(|last| !last.is(stream))
                && let Some(last) = last_stream.replace(stream.clone())
            {
                monitor.follow(stream, &last, &stream.event()?)?;
            }
            let call = Call { stream, monitor, kind: WaitKind::Launch(control), digest };
            let launch =
                || run(&mut **engine, &call).map_err(|cause| monitor.fail_with_root_cause(control, cause));
            return if control.size == 1 {
                launch()
            } else {
                monitor.track_launch(stream, control, *calls, launch)
            };
        }
        let kind = if origin.background { WaitKind::Background(control) } else { WaitKind::Call(control) };
        let call = Call { stream, monitor, kind, digest };
        run(&mut **engine, &call).map_err(|cause| control.fail(cause))?;
        if !compared {
            call.wait(|| control.agrees(*calls)).map_err(|cause| control.fail(cause))?;
        }
        match posted {
            Posted::Collective(_) => control.finish_collective(),
            Posted::Transfers(_) => control.finish(*calls),
        }
        Ok(())
    }

    /// Lets earlier calls finish until the lanes can take this one.
    fn make_room(&self, posted: Posted<'_>) -> Result<()> {
        let wait = |lane, entries| {
            let room = || self.control.has_room(lane, entries);
            if self.control.size == 1 || room() { Ok(()) } else { self.monitor.wait_for_room(room) }
        };
        let Posted::Transfers(transfers) = posted else {
            return wait(Lane::Collective, 1);
        };
        transfers.iter().try_for_each(|transfer| {
            let mut entries = transfers.len();
            if entries > LANE_DEPTH {
                entries = transfers.iter().filter(|other| other.lane() == transfer.lane()).count();
                ensure!(entries <= LANE_DEPTH, "an exchange holds at most {LANE_DEPTH} sends to a rank and as many receives, not {entries}");
            }
            wait(transfer.lane(), entries)
        })
    }

    /// Returns a collective's digest.
    #[inline(always)]
    fn post(&self, posted: Posted<'_>, call: u64, label: &Label) -> Result<Option<u64>> {
        match posted {
            Posted::Collective(signature) => {
                self.control.post(Lane::Collective, call, signature, label).map(|()| Some(signature.digest()))
            }
            Posted::Transfers(transfers) => {
                let post = |transfer: &Transfer| {
                    self.control.post(transfer.lane(), call, &transfer.signature(), label)
                };
                transfers.iter().try_for_each(post).map(|()| None)
            }
        }
    }
}

pub(crate) fn check_position(monitor: &Monitor, position: usize, size: usize) -> Result<()> {
    let ranks = monitor.table.size;
    ensure!((1..=ranks).contains(&size), "a job of {} cannot have a ring of {size}", count_of_ranks(ranks));
    ensure!(position < size, "there is no position {position} in a ring of {size}");
    Ok(())
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.calc.device().is_some() {
            let healthy = self.control.check().is_ok()
                && self.settle().inspect_err(|cause| self.monitor.report_later(cause)).is_ok();
            if !healthy {
                // Its calls are quarantined before the engine's own buffers are dropped.
                self.monitor.check_in_flight();
            }
            // Ending an engine can wait for its peers, which may drop their rings in another order.
            let shared = Arc::clone(&self.shared);
            self.monitor.spawn_cleanup(move || {
                if healthy { drop(lock(&shared.state).engine.take()) } else { shared.abort() }
            });
        }
        self.control.close();
    }
}
