//! Simulates a job with control flow once for each way that its ranks can take together.
//!
//! Conditions that follow from constants are worked out, run after run, until the counters repeat.
//! Of the others, all ranks are taken to give one answer, and both answers are tried.

use std::collections::HashSet;
use std::sync::Arc;

use indexmap::IndexSet;

use super::conditions::Scope;
use super::decisions::{Assumptions, Code, Run, Test};
use super::flow::Kind;
use super::script::{Instruction, Queue, Script};
use super::simulate::{self, Outcome, Scripts};
use super::{RankScript, VerifierReport};
use crate::error::{Error, Result};
use crate::graph::site::Site;

/// These bound the work, whatever the counts of passes and runs. What lies past them is undecided.
const MAX_SIMULATIONS: usize = 32;
const MAX_STATEMENTS: usize = 1 << 19;
const MAX_PASSES: usize = 4096;
/// Loops are cut short so that all ranks' scripts are about this long, but not below `MIN_PASSES`.
const UNROLLED_INSTRUCTIONS: usize = 1 << 21;
const MIN_PASSES: usize = 4;
/// The depth to which nested branches get answers of their own.
const MAX_LEVELS: usize = 3;

/// `repeats` is false for startup programs.
pub(super) fn run(
    scripts: Scripts<'_>,
    codes: &IndexSet<Code>,
    repeats: bool,
    report: &mut VerifierReport,
) -> Result<()> {
    let mut explorer = Explorer {
        scripts,
        codes,
        report,
        entered: scripts.ranks.iter().map(|rank| vec![false; rank.script.blocks.len()]).collect(),
        calls: 0,
        provisional: VerifierReport::default(),
        is_exhaustive: true,
    };
    if codes.iter().all(|code| code.body.is_empty()) {
        explorer.merge(simulate::run(scripts)?);
    } else {
        explorer.follow(repeats)?;
    }
    explorer.finish();
    Ok(())
}

struct Explorer<'a> {
    scripts: Scripts<'a>,
    /// Ranks that decide in one way share one.
    codes: &'a IndexSet<Code>,
    report: &'a mut VerifierReport,
    /// By rank and block, whether a simulation has run it.
    entered: Vec<Vec<bool>>,
    /// The most that one simulation matched.
    calls: usize,
    /// What is undecided unless the search is exhaustive.
    provisional: VerifierReport,
    /// Whether the conditions that can be worked out were, for every pass of every run.
    is_exhaustive: bool,
}

impl Explorer<'_> {
    fn assumptions(&self) -> Assumptions {
        // One rank may work out a condition, and send it to another that cannot.
        let is_mixed = |of_loops: bool| {
            let sorts = self.codes.iter().map(|code| {
                let tests = code.recorded_tests().filter(|test| (test.kind == Kind::Loop) == of_loops);
                tests.fold(0, |sorts, test| sorts | 1 << u8::from(test.variable.is_some()))
            });
            sorts.filter(|&sorts: &u8| sorts != 0).collect::<HashSet<_>>().len() > 1
        };
        let length: usize = self.scripts.ranks.iter().map(|rank| rank.script.host.len()).sum();
        let passes = (UNROLLED_INSTRUCTIONS / length.max(1)).clamp(MIN_PASSES, MAX_PASSES);
        let loops = self.codes.iter().map(|code| code.depth(|test| test.kind == Kind::Loop)).max();
        let mut assume = Assumptions {
            false_levels: 0,
            levels: 1,
            all_branches: is_mixed(false),
            all_loops: is_mixed(true),
            max_passes: (passes as f64).powf(1.0 / loops.unwrap_or(0).max(1) as f64) as usize,
        };
        // With more levels than one rank has, that rank would be taken to disagree with the others.
        let is_assumed = |test: &Test| matches!(test.kind, Kind::Branch(_)) && assume.covers(test);
        let levels = self.codes.iter().map(|code| code.depth(is_assumed)).filter(|&depth| depth > 0).min();
        assume.levels = levels.unwrap_or(1).min(MAX_LEVELS);
        assume
    }

    fn follow(&mut self, repeats: bool) -> Result<()> {
        let mut assume = self.assumptions();
        self.is_exhaustive = !assume.all_branches && !assume.all_loops;
        let guesses = self.codes.iter().flat_map(Code::recorded_tests).any(|test| assume.covers(test));
        let mut states: Vec<_> = self.codes.iter().map(|code| vec![0.0; code.variables]).collect();
        for (code, values) in self.codes.iter().zip(&mut states) {
            self.is_exhaustive &= !Run::new(&code.setup, values, &assume).is_cut_short;
        }
        let (mut seen, mut simulated, mut statements) = (HashSet::new(), HashSet::new(), 0);
        for number in 1.. {
            let start = states.clone();
            if !seen.insert(Vec::from_iter(start.iter().flatten().map(|value| value.to_bits()))) {
                break;
            }
            for false_levels in 0..if guesses { 1 << assume.levels } else { 1 } {
                assume.false_levels = false_levels;
                states.clone_from(&start);
                let codes = self.codes.iter().zip(&mut states);
                let runs: Vec<_> =
                    codes.map(|(code, values)| Run::new(&code.body, values, &assume)).collect();
                statements += runs.iter().map(|run| run.statements).sum::<usize>();
                self.is_exhaustive &= !runs.iter().any(|run| run.is_cut_short || run.is_endless);
                if simulated.insert(Vec::from_iter(runs.iter().map(|run| run.path.clone()))) {
                    self.simulate(&runs).map_err(|fault| in_context(fault, number, false_levels))?;
                }
            }
            let is_at_limit = statements > MAX_STATEMENTS || simulated.len() >= MAX_SIMULATIONS;
            if !repeats || is_at_limit {
                self.is_exhaustive &= !repeats || states == start;
                break;
            }
        }
        Ok(())
    }

    fn simulate(&mut self, runs: &[Run]) -> Result<()> {
        let mut ranks = Vec::<RankScript>::new();
        for (rank, RankScript { script, positions }) in self.scripts.ranks.iter().enumerate() {
            let is_as_last = rank > 0 && Arc::ptr_eq(script, &self.scripts.ranks[rank - 1].script);
            let unrolled = if is_as_last {
                self.entered[rank] = self.entered[rank - 1].clone();
                Arc::clone(&ranks[rank - 1].script)
            } else {
                match unroll(script, &runs[script.code].path, &mut self.entered[rank]) {
                    Ok(unrolled) => Arc::new(unrolled),
                    Err(fault) => return self.reach_fault(rank, script, fault),
                }
            };
            ranks.push(RankScript { script: unrolled, positions: positions.clone() });
        }
        match simulate::run(Scripts { ranks: &ranks, ..self.scripts }) {
            Ok(outcome) => self.merge(outcome),
            Err(fault) => {
                let (rank, site) = self.unevenly_cut_loop(runs).ok_or(fault)?;
                let reason =
                    "the ranks' calls differ within the passes that were followed, but it makes more";
                self.report.cannot_decide(rank, &site, reason);
            }
        }
        Ok(())
    }

    /// A loop whose limit of passes may be all that sets the ranks apart, as they count differently.
    fn unevenly_cut_loop(&self, runs: &[Run]) -> Option<(usize, Arc<Site>)> {
        let is_counted = |test: &Test| test.kind == Kind::Loop && test.variable.is_some();
        let counters = self.codes.iter().filter(|code| code.recorded_tests().any(is_counted));
        (counters.count() > 1).then_some(())?;
        self.scripts.ranks.iter().enumerate().find_map(|(rank, RankScript { script, .. })| {
            let block = script.blocks.iter().find(|block| block.kind == Kind::Loop && block.has_calls)?;
            runs[script.code].is_cut_short.then(|| (rank, Arc::clone(&block.site)))
        })
    }

    fn reach_fault(&mut self, rank: usize, script: &Script, fault: usize) -> Result<()> {
        let fault = &script.faults[fault];
        let block = &script.blocks[fault.block];
        // Such a block is meant for other ranks, so they do not all give one answer.
        if fault.is_own_peer && block.guard.scope != Scope::Fixed {
            let reason = "only other ranks can run its block, and which ranks do is not known";
            self.report.cannot_decide(rank, &block.site, reason);
            return Ok(());
        }
        Err(Error::new(fault.kind, fault.message.clone()).within(format_args!("rank {rank}")))
    }

    fn merge(&mut self, Outcome { report, provisional }: Outcome) {
        self.calls = self.calls.max(report.calls);
        self.report.add_undecided(report);
        self.provisional.add_undecided(provisional);
    }

    fn finish(self) {
        let Self { scripts, report, entered, calls, provisional, is_exhaustive, .. } = self;
        report.calls += calls;
        if !is_exhaustive {
            report.add_undecided(provisional);
        }
        for (rank, (RankScript { script, .. }, entered)) in scripts.ranks.iter().zip(entered).enumerate() {
            for (block, _) in script.blocks.iter().zip(&entered).filter(|(_, entered)| !**entered) {
                let is_dead = is_exhaustive && block.guard.scope == Scope::Fixed;
                if block.has_calls && !is_dead && block.parent.is_none_or(|parent| entered[parent]) {
                    report.cannot_decide(rank, &block.site, "no run that was followed reaches its calls");
                }
            }
        }
    }
}

fn in_context(fault: Error, run: usize, false_levels: usize) -> Error {
    let mut message = fault.to_string();
    if run > 1 {
        message += &format!("\n  --> in run {run} of the program");
    }
    if false_levels != 0 {
        message += "\n  --> when a condition that only running can tell is false";
    }
    Error::new(fault.kind(), message)
}

/// The script without blocks of a rank that takes this path, or the number of the fault that it reaches.
fn unroll(script: &Script, path: &[bool], entered: &mut [bool]) -> Result<Script, usize> {
    let (mut queues, mut host) = (vec![Vec::new(); script.queues.len()], Vec::new());
    // For each count of calls in a queue as written, the count in the unrolled one when it was last reached.
    let mut counts: Vec<_> = script.queues.iter().map(|queue| vec![0; queue.calls.len() + 1]).collect();
    let (mut path, mut at) = (path.iter().copied(), 0);
    while let Some(&instruction) = script.host.get(at) {
        match instruction {
            Instruction::Issue { queue, from, up_to } => {
                let calls = &mut queues[queue as usize];
                let start = calls.len() as u32;
                calls.extend_from_slice(&script.queues[queue as usize].calls[from as usize..up_to as usize]);
                counts[queue as usize][up_to as usize] = calls.len() as u32;
                host.push(Instruction::Issue { queue, from: start, up_to: calls.len() as u32 });
            }
            Instruction::Await { queue, up_to } => {
                host.push(Instruction::Await { queue, up_to: counts[queue as usize][up_to as usize] });
            }
            Instruction::Enter { block } if path.next() == Some(true) => entered[block as usize] = true,
            Instruction::Enter { block } => at = script.blocks[block as usize].exit,
            Instruction::Exit { block } => {
                let block = &script.blocks[block as usize];
                if block.kind == Kind::Loop && path.next() == Some(true) {
                    at = block.enter;
                }
            }
            Instruction::Fail { fault } => return Err(fault as usize),
        }
        at += 1;
    }
    let ends = (0..).zip(&queues).map(|(queue, calls)| (queue, calls.len() as u32));
    host.extend(ends.map(|(queue, up_to)| Instruction::Await { queue, up_to }));
    let queues = script
        .queues
        .iter()
        .zip(queues)
        .map(|(queue, calls)| Queue { ring_id: queue.ring_id, calls: calls.into() });
    Ok(Script {
        queues: queues.collect(),
        host: host.into(),
        blocks: script.blocks.clone(),
        ..Script::default()
    })
}
