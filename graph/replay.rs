//! Runs a plan as one CUDA graph, for as long as its runs queue the same work.
//!
//! What a run queues follows from its buffers and its rings, unless it reads data on the host. So
//! after a run that needed nothing of the host, the next that starts alike is recorded.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Plan;
use super::step::Cell;
use crate::comm::CommHandle;
use crate::device::Stream;
use crate::device::cuda::{CudaDevice, Graph};
use crate::error::Result;
use crate::ops::{Dropout, Op, Registry};
use crate::runtime::Runtime;
use crate::tensor::{Tensor, TensorSpec};

/// CUDA drops a recording if another thread waits for the whole GPU meanwhile.
const MOST_REFUSALS: u32 = 3;

pub(super) struct Replay {
    stage: Stage,
    refusals: u32,
    /// The variables that callers can change between runs, as the last run found them.
    buffers: Vec<(usize, Buffer)>,
    /// The rings that served the last run, if a graph can repeat their calls.
    rings: Vec<(u32, Option<CommHandle>)>,
    cells: Arc<[Cell]>,
    calc: Stream,
}

/// What to do with a run that starts as the last one did.
enum Stage {
    Watch,
    Record,
    /// With the dtype and shape that each of `buffers` ends up with.
    Launch(Graph, Vec<TensorSpec>),
}

#[derive(Clone, Copy, PartialEq)]
struct Buffer {
    address: u64,
    capacity: usize,
    spec: TensorSpec,
}

impl Buffer {
    fn of(tensor: &Tensor) -> Self {
        Self { address: tensor.view().address(), capacity: tensor.capacity(), spec: *tensor.spec() }
    }
}

/// Another operator may do anything on the host, which a graph would leave out.
fn is_builtin(op: &Op) -> bool {
    Registry::builtin().get(op.def.name).is_some_and(|def| std::ptr::eq(def, &*op.def))
}

impl Replay {
    /// None if no run of `plan` could be replayed.
    pub(super) fn new(plan: &Plan<'_>, cells: &Arc<[Cell]>) -> Option<Self> {
        let (calc, steps) = (plan.runtime.calc_stream(), &plan.lowered.steps);
        calc.device().and_then(CudaDevice::of).filter(|_| plan.may_replay)?;
        let ring_ids: BTreeSet<_> = steps.iter().filter_map(|step| Some(step.ring?.id())).collect();
        let mut handles = ring_ids.iter().filter_map(|&ring_id| plan.runtime.find_ring(ring_id));
        // The host counts the runs of a dropout.
        let is_possible = steps.iter().flat_map(|step| &step.op).all(is_builtin)
            && steps.iter().all(|step| step.operator::<Dropout>().is_none())
            && handles.all(|handle| handle.communicator().is_recordable());
        let exposed: BTreeSet<_> = plan.inputs.values().chain(plan.results.values()).collect();
        is_possible.then(|| Self {
            stage: Stage::Watch,
            refusals: 0,
            buffers: exposed.into_iter().map(|&at| (at, Buffer::of(&cells[at].read()))).collect(),
            rings: ring_ids.iter().map(|&ring_id| (ring_id, None)).collect(),
            cells: Arc::clone(cells),
            calc,
        })
    }

    pub(super) fn has_graph(&self) -> bool {
        matches!(self.stage, Stage::Launch(..))
    }

    /// Queues a run, as `steps` would.
    pub(super) fn queue(&mut self, runtime: &Runtime, steps: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.notice_changes(runtime);
        if matches!(self.stage, Stage::Record) && self.refusals < MOST_REFUSALS {
            self.record(steps)?;
        }
        match &self.stage {
            Stage::Launch(graph, ends) => self.reshape(ends.iter()).and_then(|()| graph.launch(&self.calc)),
            Stage::Watch | Stage::Record => {
                let gpu = CudaDevice::behind(&self.calc)?;
                let before = gpu.host_steps();
                steps()?;
                if gpu.host_steps() == before && self.rings.iter().all(|(_, handle)| handle.is_some()) {
                    self.stage = Stage::Record;
                }
                Ok(())
            }
        }
    }

    fn notice_changes(&mut self, runtime: &Runtime) {
        for (variable, seen) in &mut self.buffers {
            let now = Buffer::of(&self.cells[*variable].read());
            if now != *seen {
                (self.stage, *seen) = (Stage::Watch, now);
            }
        }
        let identity =
            |handle: &Option<CommHandle>| handle.as_ref().map(|handle| Arc::as_ptr(handle.communicator()));
        for (ring_id, seen) in &mut self.rings {
            let now = runtime.find_ring(*ring_id).filter(|handle| handle.communicator().is_recordable());
            if identity(&now) != identity(seen) {
                // The graph goes first, since NCCL waits for it before it ends a communicator.
                self.stage = Stage::Watch;
                *seen = now;
            }
        }
    }

    /// Runs nothing, and leaves the variables as they were.
    fn record(&mut self, steps: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        match Graph::record(&self.calc, steps) {
            Ok(graph) => {
                let end = |&(variable, _): &(usize, _)| *self.cells[variable].read().spec();
                (self.stage, self.refusals) =
                    (Stage::Launch(graph, self.buffers.iter().map(end).collect()), 0);
            }
            Err(cause) => {
                tracing::debug!("a plan is not replayed: {cause}");
                self.refusals += 1;
            }
        }
        self.reshape(self.buffers.iter().map(|(_, start)| &start.spec))
    }

    fn reshape<'a>(&self, specs: impl Iterator<Item = &'a TensorSpec>) -> Result<()> {
        let mut pairs = self.buffers.iter().zip(specs);
        pairs.try_for_each(|((variable, _), spec)| self.cells[*variable].write().resize(spec).map(drop))
    }
}
