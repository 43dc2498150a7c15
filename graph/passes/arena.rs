//! Finds the variables that belong in the arena that a host's ranks share.

use std::ops::RangeInclusive;

use super::Survey;
use crate::graph::lower::Lowered;
use crate::monitor::CallKind;
use crate::runtime::Runtime;

/// The bytes of a step's input and output together. Outside this range, the operators before and
/// after pay for what the call saves: below, by fetching their lines from a peer's cache, and
/// above, through the arena's small pages.
const GAINS: RangeInclusive<usize> = 1 << 20..=64 << 20;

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
