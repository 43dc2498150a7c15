//! A program, made ready to run on one rank.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::lower::{Lowered, Step, Unsupported};
use super::{Program, schedule};
use crate::comm::control::{Label, Purpose};
use crate::comm::{CallKind, Issue, Ring, Runtime};
use crate::device::Place;
use crate::error::{Result, ensure, suggestion};
use crate::kernels;
use crate::ops::{CommInit, Inference, MAX_SLOTS, Registry, RingUse, Traffic};
use crate::tensor::{DType, Shape, TensorSpec};

/// What ranks tell each other while they build a plan.
const USES_RING_ZERO: u32 = 1;
const MAKES_RING_ZERO: u32 = 2;
const SENDS_IN_BACKGROUND: u32 = 4;

/// A program's operators, built and ordered for one rank.
pub struct Plan<'rt> {
    pub(super) runtime: &'rt Runtime,
    pub(super) lowered: Arc<Lowered>,
    /// See [`schedule::waits`].
    pub(super) waits: Vec<Vec<usize>>,
    /// For each step, the ring on whose comm stream it runs.
    pub(super) comm_streams: Vec<Option<u32>>,
    pub(super) fetch: BTreeSet<usize>,
}

impl<'rt> Plan<'rt> {
    /// Plans `program`, to compute the variables in `fetch`, and makes the rings that it declares.
    ///
    /// All of the job's ranks build their plans together. Unless one of them has a ring 0 or makes
    /// rings with `c_comm_init`, ring 0 is made of all ranks.
    pub fn new(runtime: &'rt Runtime, program: &Program, fetch: &[impl AsRef<str>]) -> Result<Self> {
        Self::with_registry(runtime, program, fetch, Registry::builtin())
    }

    /// As [`Plan::new`], with the caller's own operators.
    pub fn with_registry(
        runtime: &'rt Runtime,
        program: &Program,
        fetch: &[impl AsRef<str>],
        registry: &Registry,
    ) -> Result<Self> {
        let mut lowered = Lowered::new(program, registry, Unsupported::Refuse)?;
        program.check_fetch(fetch)?;
        let mut fetched = BTreeSet::new();
        for name in fetch.iter().map(AsRef::as_ref) {
            fetched.insert(lowered.read(program, name));
        }
        let comm_streams = comm_streams(&lowered, &schedule::waits(&lowered), runtime.place());
        for (step, stream) in lowered.steps.iter_mut().zip(&comm_streams) {
            if let (Some(RingUse::Comm(ring_id)), None) = (step.ring, stream) {
                step.ring = Some(RingUse::Calc(ring_id));
            }
        }
        let waits = schedule::waits(&lowered);
        let plan = Self { runtime, lowered: Arc::new(lowered), waits, comm_streams, fetch: fetched };
        kernels::cuda::preload(&runtime.calc_stream())?;
        plan.make_rings(program)?;
        Ok(plan)
    }

    /// The variables that must be fed: those read before they are written, or only fetched.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.lowered
            .variables
            .iter()
            .filter(|variable| variable.is_input)
            .map(|variable| variable.name.as_str())
    }

    /// Whether a run overwrites this input, so that it must be fed again before the next.
    pub(crate) fn consumes(&self, name: &str) -> bool {
        let variable = self.lowered.numbers.get(name).map(|&number| &self.lowered.variables[number]);
        variable.is_some_and(|variable| variable.is_written && !variable.declared.persistable)
    }

    fn make_rings(&self, program: &Program) -> Result<()> {
        let (runtime, steps) = (self.runtime, &self.lowered.steps);
        let declared = program.rings_of(runtime.rank(), runtime.size())?;
        let starts_up =
            runtime.ran_startup.get() || steps.iter().any(|step| step.operator::<CommInit>().is_some());
        let facts = [
            (USES_RING_ZERO, steps.iter().any(|step| step.ring.is_some_and(|ring| ring.id() == 0))),
            (MAKES_RING_ZERO, starts_up || runtime.has_ring(0) || program.rings.contains_key(&0)),
            (
                SENDS_IN_BACKGROUND,
                steps
                    .iter()
                    .zip(&self.comm_streams)
                    .any(|(step, ring)| ring.is_some() && step.peer().is_some()),
            ),
        ];
        let votes = runtime
            .monitor
            .meet(Purpose::Plan, facts.iter().filter(|(_, holds)| *holds).map(|(bit, _)| bit).sum())?;
        if votes & (USES_RING_ZERO | MAKES_RING_ZERO) == USES_RING_ZERO {
            runtime.world()?;
        }
        declared.into_iter().try_for_each(|(ring_id, members)| runtime.create_ring(ring_id, members))?;
        if votes & SENDS_IN_BACKGROUND != 0 && runtime.place() != Place::Cpu {
            self.greet_peers()
        } else {
            Ok(())
        }
    }

    /// NCCL connects two ranks at their first transfer, and blocks the host until both are there.
    /// Neighbours that both start with a comm-stream send would never get there.
    fn greet_peers(&self) -> Result<()> {
        let mut peers = BTreeMap::<u32, (Label, BTreeSet<usize>)>::new();
        for step in &self.lowered.steps {
            if let (Some(op), Some(ring), Some(peer)) = (&step.op, step.ring, step.peer()) {
                peers.entry(ring.id()).or_insert((op.label, BTreeSet::new())).1.insert(peer);
            }
        }
        for (ring_id, (label, peers)) in
            peers.into_iter().filter(|(ring_id, _)| self.runtime.has_ring(*ring_id))
        {
            let ring = Ring::new(self.runtime.resolve(ring_id, &label)?, Issue::Blocking, label);
            let mut replies = vec![[0_u8]; peers.len()];
            let mut exchange = ring.exchange();
            for (&peer, reply) in peers.iter().filter(|&&peer| peer < ring.size()).zip(&mut replies) {
                exchange.send(&[0_u8][..], peer)?.recv(&mut reply[..], peer)?;
            }
            exchange.run()?;
        }
        Ok(())
    }
}

/// On the CPU, a collective that the very next step waits for runs inline: nothing could overlap it.
fn comm_streams(lowered: &Lowered, waits: &[Vec<usize>], place: Place) -> Vec<Option<u32>> {
    let mut streams = vec![None; lowered.steps.len()];
    let mut next_inline = None;
    for (index, step) in lowered.steps.iter().enumerate().rev() {
        let Some(RingUse::Comm(ring_id)) = step.ring else {
            next_inline = None;
            continue;
        };
        let awaited_at_once = waits[index + 1].contains(&index) || next_inline == Some(ring_id);
        let inline = place == Place::Cpu && awaited_at_once && step.peer().is_none();
        (streams[index], next_inline) = if inline { (None, Some(ring_id)) } else { (Some(ring_id), None) };
    }
    streams
}

impl Step {
    /// Its operator, if that is a `T`.
    pub(super) fn operator<T: Any>(&self) -> Option<&T> {
        (&*self.op.as_ref()?.operator as &dyn Any).downcast_ref()
    }

    /// The position that it sends to or receives from, which does not depend on its tensors.
    fn peer(&self) -> Option<usize> {
        let op = self.op.as_ref()?;
        let empty = Some(TensorSpec::new(DType::F32, Shape::flat(0)));
        let traffic = op.operator.traffic(&Inference::new(&op.def, &[empty; MAX_SLOTS], None, empty)).ok()?;
        let peer = |traffic: &Traffic| traffic.member.filter(|_| CallKind::is_point_to_point(traffic.kind));
        traffic.iter().find_map(peer)
    }
}

impl Program {
    /// Checks that the program has these variables.
    pub(crate) fn check_fetch(&self, names: &[impl AsRef<str>]) -> Result<()> {
        let used = self.ops.iter().flat_map(|op| op.inputs.values().chain(op.outputs.values()).flatten());
        let known: HashSet<_> = used.chain(self.variables.keys()).map(String::as_str).collect();
        for name in names.iter().map(AsRef::as_ref) {
            ensure!(
                known.contains(name),
                "the program has no variable `{name}` to fetch{}",
                suggestion(name, known)
            );
        }
        Ok(())
    }

    /// Checks the declared rings, and returns the id and members of each that `rank` is in.
    pub(super) fn rings_of(&self, rank: usize, size: usize) -> Result<Vec<(u32, &[usize])>> {
        let mut own = Vec::new();
        for (&ring_id, groups) in &self.rings {
            let mut seen = vec![false; size];
            for &member in groups.iter().flatten() {
                ensure!(member < size, "ring {ring_id} lists rank {member}, but the job has {size} ranks");
                ensure!(
                    !std::mem::replace(&mut seen[member], true),
                    "ring {ring_id} lists rank {member} twice"
                );
            }
            own.extend(
                groups.iter().find(|group| group.contains(&rank)).map(|group| (ring_id, group.as_slice())),
            );
        }
        Ok(own)
    }
}
