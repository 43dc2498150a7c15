//! Checks all ranks' programs against each other, with no device and no processes.
//!
//! `flow` lays a program's blocks out in line, `script` reduces it to the calls that a rank makes and
//! waits for, and `rings` works out who is in which ring. `conditions` finds what decides the blocks,
//! `explore` picks the ways through them, and `simulate` steps the scripts together along each.

mod calls;
mod conditions;
mod decisions;
mod explore;
mod flow;
mod outline;
mod prepared;
mod rings;
mod scalars;
mod script;
mod shards;
mod simulate;
mod swaps;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use conditions::RankContext;
use decisions::Code;
use flow::Flow;
use indexmap::IndexSet;
use prepared::Prepared;
use rings::{Memberships, RingTable};
use script::{Script, Shared, Values};

use super::Program;
use super::site::Site;
use crate::error::{Error, Result, count_of_ranks, ensure};
use crate::ops::Registry;
use crate::tensor::TensorSpec;

/// The most ranks that can be checked.
const MAX_RANKS: usize = 1 << 16;
const RECENT_PROGRAMS: usize = 4;

/// Finds what would make a job hang or go wrong: ranks that disagree on a call, a missing call, a
/// cycle of waits, an unknown ring. Every send is taken to block until it is received.
///
/// ```
/// use std::sync::Arc;
/// use ringops::{OpDesc, Program, Verifier};
///
/// let mut verifier = Verifier::new(2)?;
/// for peer in [1, 0] {
///     let mut program = Program::new();
///     program.push(OpDesc::new("p_recv").output("out", "x").attr("peer", peer).attr("out_shape", vec![4]));
///     verifier.add_rank(&Arc::new(program), None, [])?;
/// }
/// assert!(verifier.finish().unwrap_err().to_string().starts_with("deadlock"));
/// # Ok::<(), ringops::Error>(())
/// ```
pub struct Verifier<'a> {
    registry: &'a Registry,
    size: usize,
    shared: Shared,
    /// The startup program of a rank that has none.
    empty: Arc<Program>,
    /// The last rank's startup and main programs, and those with their blocks laid out.
    last: Option<[(Arc<Program>, Arc<Flow>); 2]>,
    /// The startup programs, then the main ones. All ranks finish one before any starts the next.
    phases: [Phase; 2],
}

#[derive(Default)]
struct Phase {
    /// The last ranks' programs, newest first. The next one is often like one of them.
    prepared: Vec<Prepared>,
    ranks: Vec<RankScript>,
    /// For the last rank's `[rings]` table.
    ring_table: RingTable,
    codes: IndexSet<Code>,
}

/// A script, with the ring that each of its queues is on and the rank's position there.
struct RankScript {
    script: Arc<Script>,
    positions: Vec<(usize, usize)>,
}

/// What a check that found no fault has to say.
#[derive(Clone, Debug, Default)]
pub struct VerifierReport {
    calls: usize,
    undecided: BTreeMap<((usize, usize), String), usize>,
    opaque: BTreeSet<String>,
}

impl VerifierReport {
    /// How many collectives and transfers were matched.
    pub fn calls(&self) -> usize {
        self.calls
    }

    /// A sentence for each thing that only running can tell, such as a dynamic size.
    pub fn undecided(&self) -> impl Iterator<Item = String> {
        self.undecided.iter().map(|((_, text), rank)| format!("rank {rank}, {text}"))
    }

    /// The operator types that were taken on trust, with the shapes that the program declares.
    pub fn opaque_operators(&self) -> impl Iterator<Item = &str> {
        self.opaque.iter().map(String::as_str)
    }

    fn cannot_decide(&mut self, rank: usize, site: &Site, reason: &str) {
        self.undecided.entry((site.order(), format!("{site}: {reason}"))).or_insert(rank);
    }

    fn add_undecided(&mut self, other: Self) {
        for (note, rank) in other.undecided {
            self.undecided.entry(note).or_insert(rank);
        }
    }
}

impl<'a> Verifier<'a> {
    /// A verifier for a job of `size` ranks.
    pub fn new(size: usize) -> Result<Self> {
        Self::with_registry(size, Registry::builtin())
    }

    /// As [`Verifier::new`], with the caller's own operators.
    pub fn with_registry(size: usize, registry: &'a Registry) -> Result<Self> {
        ensure!((1..=MAX_RANKS).contains(&size), "1 to {MAX_RANKS} ranks can be checked, not {size}");
        Ok(Self {
            registry,
            size,
            shared: Shared::default(),
            empty: Arc::default(),
            last: None,
            phases: Default::default(),
        })
    }

    /// Adds the next rank, and checks what needs no other. `inputs` settles dynamic shapes.
    pub fn add_rank<'n>(
        &mut self,
        program: &Arc<Program>,
        startup: Option<&Arc<Program>>,
        inputs: impl IntoIterator<Item = (&'n str, TensorSpec)>,
    ) -> Result<()> {
        let rank = self.phases[1].ranks.len();
        ensure!(rank < self.size, "the job has {}, and no more can be added", count_of_ranks(self.size));
        let mut values = Values::given(inputs);
        let given: HashSet<_> = values.names().cloned().collect();
        let mut memberships = Memberships::new(rank, self.size);
        let programs = [Arc::clone(startup.unwrap_or(&self.empty)), Arc::clone(program)];
        let place = |phase: usize, cause: Error| {
            cause.within(format_args!("rank {rank}{}", [", startup program", ""][phase]))
        };
        let first = self.flow(0, &programs).map_err(|cause| place(0, cause))?;
        let flows = [first, self.flow(1, &programs).map_err(|cause| place(1, cause))?];
        self.last = Some([0, 1].map(|phase| (Arc::clone(&programs[phase]), Arc::clone(&flows[phase]))));
        for (phase, flow) in flows.iter().enumerate() {
            let script = self.script(phase, (&programs[phase], flow), &mut values, &mut memberships);
            let mut script = script.map_err(|cause| place(phase, cause))?;
            let mut code = Code::default();
            if flow.has_calls_in_blocks() {
                let context = RankContext {
                    is_given: &|name| given.contains(name),
                    spans_job: &|ring_id| memberships.spans_job(ring_id),
                };
                let guards;
                (guards, code) = conditions::analyse((phase == 1).then_some(&*flows[0]), flow, &context);
                script.blocks.iter_mut().zip(guards).for_each(|(block, guard)| block.guard = guard);
            }
            let Phase { ranks, codes, .. } = &mut self.phases[phase];
            script.code = codes.insert_full(code).0;
            let positions =
                script.queues.iter().map(|queue| memberships.ring_position(queue.ring_id)).collect();
            if let Some(last) = ranks.last() {
                script.share_with(&last.script);
            }
            let same = ranks.last().map(|last| &last.script).filter(|last| ***last == script).cloned();
            ranks.push(RankScript { script: same.unwrap_or_else(|| Arc::new(script)), positions });
        }
        Ok(())
    }

    /// The program of one phase, with its blocks laid out.
    fn flow(&self, phase: usize, programs: &[Arc<Program>; 2]) -> Result<Arc<Flow>> {
        let is_as_last = |last: &&[(Arc<Program>, _); 2]| {
            (0..=phase).all(|phase| Arc::ptr_eq(&last[phase].0, &programs[phase]))
        };
        if let Some(last) = self.last.as_ref().filter(is_as_last) {
            return Ok(Arc::clone(&last[phase].1));
        }
        let with_views =
            (phase == 1).then(|| programs[1].with_views_of(&programs[0])).flatten().map(Arc::new);
        Flow::new(with_views.as_ref().unwrap_or(&programs[phase]), self.registry).map(Arc::new)
    }

    fn script(
        &mut self,
        phase: usize,
        (program, flow): (&Arc<Program>, &Arc<Flow>),
        values: &mut Values,
        memberships: &mut Memberships,
    ) -> Result<Script> {
        let (Phase { prepared, ring_table, .. }, shared) = (&mut self.phases[phase], &mut self.shared);
        match prepared.iter_mut().position(|recent| recent.adapt(flow, self.registry)) {
            Some(alike) => prepared[..=alike].rotate_right(1),
            None => {
                prepared.truncate(RECENT_PROGRAMS - 1);
                prepared.insert(0, Prepared::new(flow, self.registry, memberships.rank, shared)?);
            }
        }
        if program.rings.contains_key(&0) || prepared[0].makes_rings {
            memberships.drop_default_ring(&mut shared.rings);
        }
        ring_table.join_all(program, memberships, &mut shared.rings)?;
        prepared[0].script(values, phase == 0, memberships, shared)
    }

    /// Steps all ranks against each other, and returns the first fault.
    pub fn finish(self) -> Result<VerifierReport> {
        let added = self.phases[1].ranks.len();
        ensure!(added == self.size, "only {added} of {} ranks have been added", self.size);
        let Shared { rings, calls, mut report } = self.shared;
        let rings = rings.complete(self.size)?;
        let mut run = |phase: &Phase, repeats| {
            let scripts = simulate::Scripts { ranks: &phase.ranks, rings: &rings, calls: &calls };
            explore::run(scripts, &phase.codes, repeats, &mut report)
        };
        run(&self.phases[0], false).map_err(|cause| cause.within("startup program"))?;
        run(&self.phases[1], true)?;
        Ok(report)
    }
}
