//! Finds the variables that belong in the arena that a host's ranks share.

use std::ops::RangeInclusive;

use super::Survey;
use crate::comm::control::Arena;
use crate::comm::{CallKind, Runtime};
use crate::graph::lower::Lowered;

/// The bytes of a step's input and output together. Above this, memory's bandwidth sets the pace
/// either way, and the arena's small pages cost the operators that come before and after.
const GAINS: RangeInclusive<usize> = 2 * Arena::WORTHWHILE..=64 << 20;

/// The steps that lend their inputs, each with whether peers write its outputs too.
pub(in crate::graph) fn lenders(lowered: &Lowered, survey: &Survey, runtime: &Runtime) -> Vec<(usize, bool)> {
    let gains = |&index: &usize| {
        let (step, facts) = (&lowered.steps[index], &survey.steps[index]);
        // A dynamic size is a guess, which is high for a tensor with long rows.
        let is_dynamic = facts.calls.iter().any(|call| call.count.is_none());
        step.is_plain_collective(facts)
            && step.has_peers(runtime)
            && (is_dynamic || GAINS.contains(&facts.bytes))
    };
    let pushes = |index: usize| {
        matches!(
            survey.steps[index].calls[0].kind,
            CallKind::AllReduce | CallKind::Reduce | CallKind::Broadcast
        )
    };
    let steps = (0..lowered.steps.len()).filter(|_| runtime.uses_shared_memory());
    steps.filter(gains).map(|index| (index, pushes(index))).collect()
}
