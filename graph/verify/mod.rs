//! Checks all ranks' programs against each other, with no device and no processes.
//!
//! `script` reduces each rank's program to the calls that it makes and waits for, `rings` works
//! out who is in which ring, and `simulate` steps the scripts together.

mod rings;
mod script;
mod simulate;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use rings::{Memberships, Rings};
use script::{Prepared, Script, Values};

use super::Program;
use super::site::Site;
use crate::error::{Result, count_of_ranks, ensure};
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
    rings: Rings,
    /// The startup programs, then the main ones. All ranks finish one before any starts the next.
    phases: [Phase; 2],
    report: VerifierReport,
}

#[derive(Default)]
struct Phase {
    /// The last ranks' programs, newest first. The next one is often like one of them.
    prepared: Vec<Prepared>,
    ranks: Vec<RankScript>,
    /// Scripts outlive their programs. Ranks share these, which would otherwise litter the heap.
    sites: HashSet<Arc<Site>>,
}

/// A script, with the ring that each of its queues is on and the rank's position there.
struct RankScript {
    script: Arc<Script>,
    seats: Vec<(usize, usize)>,
}

/// What a check that found no fault has to say.
#[derive(Clone, Debug, Default)]
pub struct VerifierReport {
    calls: usize,
    undecided: BTreeMap<(usize, String), usize>,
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
        self.undecided.entry((site.index, format!("{site}: {reason}"))).or_insert(rank);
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
            rings: Rings::default(),
            phases: Default::default(),
            report: VerifierReport::default(),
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
        let mut memberships = Memberships::new(rank, self.size);
        let nothing = Arc::default();
        for (phase, program, name) in
            [(0, startup.unwrap_or(&nothing), ", startup program"), (1, program, "")]
        {
            let scripted = self.add_script(phase, program, &mut values, &mut memberships);
            scripted.map_err(|cause| cause.within(format_args!("rank {rank}{name}")))?;
        }
        Ok(())
    }

    fn add_script(
        &mut self,
        phase: usize,
        program: &Arc<Program>,
        values: &mut Values,
        memberships: &mut Memberships,
    ) -> Result<()> {
        let Phase { prepared, ranks, sites } = &mut self.phases[phase];
        match prepared.iter_mut().position(|recent| recent.adapt(program, self.registry)) {
            Some(alike) => prepared[..=alike].rotate_right(1),
            None => {
                prepared.truncate(RECENT_PROGRAMS - 1);
                prepared.insert(
                    0,
                    Prepared::new(program, self.registry, memberships.rank, sites, &mut self.report)?,
                );
            }
        }
        let script =
            prepared[0].script(values, phase == 0, memberships, &mut self.rings, &mut self.report)?;
        let seats = script.queues.iter().map(|queue| memberships.seat(queue.ring_id)).collect();
        let shared = ranks.last().map(|last| &last.script).filter(|last| ***last == script).cloned();
        ranks.push(RankScript { script: shared.unwrap_or_else(|| Arc::new(script)), seats });
        Ok(())
    }

    /// Steps all ranks against each other, and returns the first fault.
    pub fn finish(mut self) -> Result<VerifierReport> {
        let added = self.phases[1].ranks.len();
        ensure!(added == self.size, "only {added} of {} ranks have been added", self.size);
        let rings = self.rings.complete(self.size)?;
        let [startup, main] = &self.phases;
        simulate::run(&startup.ranks, &rings, &mut self.report)
            .map_err(|cause| cause.within("startup program"))?;
        simulate::run(&main.ranks, &rings, &mut self.report)?;
        Ok(self.report)
    }
}
