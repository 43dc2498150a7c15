//! A program, made ready to run on one rank.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::lower::{Lowered, Step, Unsupported};
use super::passes::buckets::Proposals;
use super::passes::{Survey, arena, buffers, losses, streams};
use super::{Program, schedule};
use crate::comm::{Issue, Ring};
use crate::device::{AllocatorKind, Place};
use crate::error::{Result, count_of_ranks, ensure, suggestion};
use crate::kernels;
use crate::monitor::{CallKind, JobBarrier, Label};
use crate::ops::{CommInit, Dropout, Inference, MAX_SLOTS, OpDesc, Registry, RingUse, Traffic};
use crate::runtime::Runtime;
use crate::tensor::{DType, Shape, Tensor, TensorSpec};

/// What ranks tell each other while they build a plan.
const USES_RING_ZERO: u32 = 1;
const MAKES_RING_ZERO: u32 = 2;
const SENDS_IN_BACKGROUND: u32 = 4;
const DROPS_OUT: u32 = 8;

/// How a [`Plan`] is built. Ranks may differ in them.
#[derive(Clone, Copy)]
pub struct PlanOptions<'a> {
    registry: &'a Registry,
    optimize: bool,
    replay: bool,
    spare_cores: Option<bool>,
}

impl Default for PlanOptions<'_> {
    fn default() -> Self {
        Self { registry: Registry::builtin(), optimize: true, replay: true, spare_cores: None }
    }
}

impl<'a> PlanOptions<'a> {
    /// The operators to use instead of the built-in ones.
    #[must_use]
    pub fn registry(self, registry: &'a Registry) -> Self {
        Self { registry, ..self }
    }

    /// If false, every operator runs as written, on the stream that it names, and every variable
    /// has a buffer of its own. No run is replayed.
    ///
    /// By default a plan makes these changes, with the sizes that follow from the inputs' declarations:
    ///
    /// - **Shared buffers.** Variables whose lives do not overlap share one, and operators work in place where
    ///   they can. A result never holds another variable's old values: elements that an operator does not
    ///   write, such as the rest of a `partial_recv`, are zeros in a variable that had no value yet.
    /// - **The arena.** On shm, if a collective's input and output take 1 to 64 MiB together, or have a dynamic
    ///   size, those that other ranks touch come from [`Runtime::shared_allocator`].
    /// - **Buckets.** Neighbouring all-reduces of up to 256 KiB (4 KiB on shm) become one call of up to 4 MiB
    ///   (256 KiB on shm), where every rank's program allows it. They need one ring, stream, dtype and
    ///   reduction, declared sizes and no `Cond`, and nothing between them may communicate, use their outputs
    ///   or overwrite their inputs.
    /// - **Overlap.** Where no other ring is used between a collective and the first operator that needs it,
    ///   the plan chooses its stream, whatever the program names. It takes the comm stream if the operators in
    ///   between touch 1 MiB or more. On shm the call must be that large too, and each rank needs two cores.
    ///   Sends and receives stay on their streams.
    /// - **Fused losses.** `c_softmax_with_cross_entropy` and `margin_cross_entropy` become their `fused_`
    ///   forms if nothing but their gradient reads `Softmax`, and it is neither fetched nor persistable.
    #[must_use]
    pub fn optimize(self, optimize: bool) -> Self {
        Self { optimize, ..self }
    }

    /// If false, a plan on a GPU is launched operator by operator, even where a CUDA graph could
    /// repeat it; see [`Executor::is_replaying`](super::Executor::is_replaying).
    #[must_use]
    pub fn replay(self, replay: bool) -> Self {
        Self { replay, ..self }
    }

    /// Whether a comm stream's thread finds a core that no rank computes on, which overlap on shared
    /// memory needs. By default it does if the process may use two cores for each rank.
    #[must_use]
    pub fn spare_cores(self, spare_cores: bool) -> Self {
        Self { spare_cores: Some(spare_cores), ..self }
    }
}

/// A program's operators, built and ordered for one rank. It prints as a list of its steps.
pub struct Plan<'rt> {
    pub(super) runtime: &'rt Runtime,
    pub(super) lowered: Arc<Lowered>,
    /// See [`schedule::waits`].
    pub(super) waits: Vec<Vec<usize>>,
    /// The variables that are fed, and those that can be fetched, by name.
    pub(super) inputs: HashMap<String, usize>,
    pub(super) results: HashMap<String, usize>,
    /// The variables whose buffers lie in the shared arena.
    lent: HashSet<usize>,
    pub(super) may_replay: bool,
}

impl<'rt> Plan<'rt> {
    /// Plans `program`, to compute the variables in `fetch`, and makes the rings that it declares.
    ///
    /// All of the job's ranks build their plans together, and run them together. Unless one of them
    /// has a ring 0 or makes rings with `c_comm_init`, ring 0 is made of all ranks.
    pub fn new(runtime: &'rt Runtime, program: &Program, fetch: &[impl AsRef<str>]) -> Result<Self> {
        Self::with_options(runtime, program, fetch, PlanOptions::default())
    }

    /// As [`Plan::new`], with the caller's own operators or without optimisation.
    pub fn with_options(
        runtime: &'rt Runtime,
        program: &Program,
        fetch: &[impl AsRef<str>],
        options: PlanOptions<'_>,
    ) -> Result<Self> {
        Self::build(runtime, program, &fetch.iter().map(AsRef::as_ref).collect::<Vec<_>>(), options)
    }

    fn build(
        runtime: &'rt Runtime,
        program: &Program,
        fetch: &[&str],
        options: PlanOptions<'_>,
    ) -> Result<Self> {
        let mut lowered = Lowered::new(program, options.registry, Unsupported::Refuse)?;
        program.check_fetch(fetch)?;
        let fetched: BTreeSet<_> = fetch.iter().map(|name| lowered.read(program, name)).collect();
        let mut results = std::mem::take(&mut lowered.numbers);
        results.retain(|_, variable| {
            fetched.contains(variable) || lowered.variables[*variable].declared.persistable
        });
        let inputs = lowered.variables.iter().enumerate().filter(|(_, variable)| variable.is_input);
        let inputs = inputs.map(|(number, variable)| (variable.name.clone(), number)).collect();

        kernels::cuda::preload(&runtime.calc_stream())?;
        meet_peers(runtime, program, &lowered.steps)?;
        let mut lent = HashSet::new();
        if options.optimize {
            losses::fuse(&mut lowered, program, &fetched)?;
            let mut survey = Survey::new(&lowered, runtime);
            let mut proposals = Proposals::new(&lowered, &survey, runtime);
            proposals.agree(runtime)?;
            proposals.apply(&mut lowered, &mut survey, runtime);
            let cores = || std::thread::available_parallelism().map_or(1, usize::from);
            let spare_cores = options.spare_cores.unwrap_or_else(|| cores() >= 2 * runtime.size());
            streams::choose(&mut lowered, &survey, runtime, spare_cores);
            let lenders = arena::lenders(&lowered, &survey, runtime);
            let hosts = buffers::share(&mut lowered, survey, &fetched);
            for (index, pushes) in lenders {
                let step = &lowered.steps[index];
                lent.extend(
                    step.inputs.iter().chain(step.outputs.iter().filter(|_| pushes)).flatten().copied(),
                );
            }
            results.values_mut().for_each(|variable| *variable = hosts[*variable]);
            lowered.steps.retain(|step| step.op.is_some());
        } else {
            Proposals::default().agree(runtime)?;
        }
        let (waits, may_replay) = (schedule::waits(&lowered), options.optimize && options.replay);
        let plan = Self { runtime, waits, lowered: Arc::new(lowered), inputs, results, lent, may_replay };
        tracing::debug!("rank {} planned:\n{plan}", runtime.rank());
        Ok(plan)
    }

    /// A variable's tensor, still empty. It grows from its allocator when a run first needs that.
    pub(super) fn new_buffer(&self, variable: usize) -> Tensor {
        Tensor::empty(match self.lent.contains(&variable) {
            true => self.runtime.shared_allocator(),
            false => self.runtime.calc_stream().allocator(AllocatorKind::Device),
        })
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
        let variable = self.inputs.get(name).map(|&number| &self.lowered.variables[number]);
        variable.is_some_and(|variable| variable.is_written && !variable.declared.persistable)
    }
}

impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut buffers = HashSet::<usize>::new();
        for step in &self.lowered.steps {
            buffers.extend(step.inputs.iter().chain(&step.outputs).flatten());
            match step.ring {
                Some(RingUse::Comm(ring_id)) => {
                    writeln!(f, "{}, on the comm stream of ring {ring_id}", step.site)?
                }
                _ => writeln!(f, "{}", step.site)?,
            }
        }
        if !self.lent.is_empty() {
            writeln!(f, "in the shared arena: {}", self.lent.len())?;
        }
        write!(f, "buffers: {}", buffers.len())
    }
}

/// Settles what ranks must have in common before any step runs: rings, seeds and connections.
fn meet_peers(runtime: &Runtime, program: &Program, steps: &[Step]) -> Result<()> {
    let declared = program.rings_of(runtime.rank(), runtime.size())?;
    let starts_up =
        runtime.ran_startup.load(Relaxed) || steps.iter().any(|step| step.operator::<CommInit>().is_some());
    let sends_in_background =
        |step: &Step| matches!(step.ring, Some(RingUse::Comm(_))) && step.peer().is_some();
    let facts = [
        (USES_RING_ZERO, steps.iter().any(|step| step.ring.is_some_and(|ring| ring.id() == 0))),
        (MAKES_RING_ZERO, starts_up || runtime.has_ring(0) || program.rings.contains_key(&0)),
        (SENDS_IN_BACKGROUND, steps.iter().any(sends_in_background)),
        (DROPS_OUT, steps.iter().any(|step| step.operator::<Dropout>().is_some())),
    ];
    let votes = runtime
        .monitor
        .job_barrier(JobBarrier::Plan, facts.iter().filter(|(_, holds)| *holds).map(|(bit, _)| bit).sum())?;
    if votes & DROPS_OUT != 0 {
        seed_dropouts(runtime, steps)?;
    }
    if votes & (USES_RING_ZERO | MAKES_RING_ZERO) == USES_RING_ZERO {
        runtime.world()?;
    }
    declared.into_iter().try_for_each(|(ring_id, members)| runtime.create_ring(ring_id, members))?;
    if votes & SENDS_IN_BACKGROUND != 0 && runtime.place() != Place::Cpu {
        greet_peers(runtime, steps)
    } else {
        Ok(())
    }
}

/// Ranks that hold copies of one activation must drop the same elements, so all take rank 0's seed.
fn seed_dropouts(runtime: &Runtime, steps: &[Step]) -> Result<()> {
    let own = if runtime.rank() == 0 { u32::from_le_bytes(kernels::random::entropy()?) } else { 0 };
    let seed = runtime.monitor.job_barrier(JobBarrier::Plan, own)?;
    for (number, dropout) in steps.iter().filter_map(Step::operator::<Dropout>).enumerate() {
        dropout.seed_with(seed, number);
    }
    Ok(())
}

/// NCCL connects two ranks at their first transfer, and blocks the host until both are there.
/// Neighbours that both start with a comm-stream send would never get there.
fn greet_peers(runtime: &Runtime, steps: &[Step]) -> Result<()> {
    let mut peers = BTreeMap::<u32, (Label, BTreeSet<usize>)>::new();
    for step in steps {
        if let (Some(op), Some(ring), Some(peer)) = (&step.op, step.ring, step.peer()) {
            peers.entry(ring.id()).or_insert((op.label, BTreeSet::new())).1.insert(peer);
        }
    }
    for (ring_id, (label, peers)) in peers.into_iter().filter(|(ring_id, _)| runtime.has_ring(*ring_id)) {
        let ring = Ring::new(runtime.resolve(ring_id, &label)?, Issue::Blocking, label);
        let mut replies = vec![[0_u8]; peers.len()];
        let mut exchange = ring.exchange();
        for (&peer, reply) in peers.iter().filter(|&&peer| peer < ring.size()).zip(&mut replies) {
            exchange.send(&[0_u8][..], peer)?.recv(&mut reply[..], peer)?;
        }
        exchange.run()?;
    }
    Ok(())
}

impl Step {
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
    /// With repeats.
    pub(crate) fn variable_names(&self) -> impl Iterator<Item = &str> {
        let used = OpDesc::with_nested(&self.ops)
            .flat_map(|op| op.inputs.values().chain(op.outputs.values()).flatten());
        used.chain(self.variables.keys()).map(String::as_str)
    }

    /// Checks that the program has these variables.
    pub(crate) fn check_fetch(&self, names: &[impl AsRef<str>]) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let known: HashSet<_> = self.variable_names().collect();
        for name in names.iter().map(AsRef::as_ref) {
            ensure!(
                known.contains(name),
                "the program has no variable `{name}` to fetch{}",
                suggestion(name, known)
            );
        }
        Ok(())
    }

    pub(super) fn check_rings(&self, size: usize) -> Result<()> {
        for (ring_id, groups) in &self.rings {
            let mut seen = HashSet::new();
            for &member in groups.iter().flatten() {
                ensure!(
                    member < size,
                    "ring {ring_id} lists rank {member}, but the job has {}",
                    count_of_ranks(size)
                );
                ensure!(seen.insert(member), "ring {ring_id} lists rank {member} twice");
            }
        }
        Ok(())
    }

    /// Checks the declared rings, and returns the id and members of each that `rank` is in.
    fn rings_of(&self, rank: usize, size: usize) -> Result<Vec<(u32, &[usize])>> {
        self.check_rings(size)?;
        let own = self.rings.iter().filter_map(|(&ring_id, groups)| {
            Some((ring_id, groups.iter().find(|group| group.contains(&rank))?.as_slice()))
        });
        Ok(own.collect())
    }
}
