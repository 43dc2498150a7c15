//! Finds the steps whose tensors belong in the arena that a host's ranks share.

use std::ops::RangeInclusive;

use super::Survey;
use crate::comm::Runtime;
use crate::comm::control::Arena;
use crate::graph::lower::Lowered;

/// The bytes of a step's input and output together. Above this, memory's bandwidth sets the pace
/// either way, and the arena's small pages cost the operators that come before and after.
const GAINS: RangeInclusive<usize> = 2 * Arena::WORTHWHILE..=64 << 20;

pub(in crate::graph) fn lenders(lowered: &Lowered, survey: &Survey, runtime: &Runtime) -> Vec<usize> {
    let gains = |&index: &usize| {
        let (step, facts) = (&lowered.steps[index], &survey.steps[index]);
        step.is_plain_collective(facts) && step.has_peers(runtime) && GAINS.contains(&facts.bytes)
    };
    (0..lowered.steps.len()).filter(|_| runtime.uses_shared_memory()).filter(gains).collect()
}
