//! Which comm-stream steps each step must wait for. The executor and the verifier share this.
//!
//! A comm-stream step starts after the calc stream's earlier work. The reverse waits follow from
//! the variables, and from the rule that a ring's calls run in order, so a program needs no
//! `c_sync_*` or `c_wait_*` to be right.

use std::collections::{HashMap, VecDeque};

use super::lower::{Lowered, Step};
use crate::ops::RingUse;

/// A step on the comm stream of a ring.
#[derive(Clone, Copy)]
struct InFlight {
    ring_id: u32,
    step: usize,
}

#[derive(Clone, Default)]
struct Uses {
    writer: Option<InFlight>,
    readers: Vec<InFlight>,
}

/// For each step, and then for the end of the run, the steps that must be done first.
pub(super) fn waits(lowered: &Lowered) -> Vec<Vec<usize>> {
    waits_across(lowered, |_| false)
}

/// As [`waits`], where the steps up to one that `ends_a_block` may have been skipped, with their waits.
pub(super) fn waits_across(lowered: &Lowered, ends_a_block: impl Fn(&Step) -> bool) -> Vec<Vec<usize>> {
    let mut uses = vec![Uses::default(); lowered.variables.len()];
    // For each ring, the last step on its comm stream, and the last one that has been waited for.
    let (mut last, mut joined) = (HashMap::<u32, InFlight>::new(), HashMap::<u32, usize>::new());
    let mut join = |mut needed: Vec<InFlight>, forgets: bool| {
        needed.sort_by_key(|flight| std::cmp::Reverse(flight.step));
        needed.retain(|flight| {
            let is_new = joined.get(&flight.ring_id).is_none_or(|&step| step < flight.step);
            is_new.then(|| joined.insert(flight.ring_id, flight.step)).is_some()
        });
        if forgets {
            joined.clear();
        }
        needed.into_iter().rev().map(|flight| flight.step).collect::<Vec<_>>()
    };
    let mut waits = Vec::with_capacity(lowered.steps.len() + 1);
    for (index, step) in lowered.steps.iter().enumerate() {
        let own = if let Some(RingUse::Comm(ring_id)) = step.ring {
            Some(InFlight { ring_id, step: index })
        } else {
            None
        };
        let mut needed = Vec::new();
        for input in lowered.touched(&step.inputs) {
            needed.extend(uses[input].writer);
            uses[input].readers.extend(own);
        }
        for output in lowered.touched(&step.outputs) {
            let earlier = std::mem::replace(&mut uses[output], Uses { writer: own, readers: Vec::new() });
            needed.extend(earlier.writer.into_iter().chain(earlier.readers));
        }
        if let Some(RingUse::Calc(ring_id)) = step.ring {
            needed.extend(last.get(&ring_id));
        }
        if let Some(own) = own {
            needed.retain(|flight| flight.ring_id != own.ring_id);
            last.insert(own.ring_id, own);
        }
        waits.push(join(needed, ends_a_block(step)));
    }
    waits.push(join(last.into_values().collect(), false));
    waits
}

/// For each step, the first later one that starts only once it is done; or the end of the run.
pub(super) fn done_before(lowered: &Lowered) -> Vec<usize> {
    let mut done: Vec<_> = (1..=lowered.steps.len()).collect();
    let mut in_flight = HashMap::<Option<RingUse>, VecDeque<usize>>::new();
    for (index, waits) in waits(lowered).into_iter().enumerate() {
        for awaited in waits {
            let stream = in_flight.entry(lowered.steps[awaited].ring).or_default();
            let count = stream.partition_point(|&step| step <= awaited);
            stream.drain(..count).for_each(|step| done[step] = index);
        }
        if let Some(ring @ Some(RingUse::Comm(_))) = lowered.steps.get(index).map(|step| step.ring) {
            in_flight.entry(ring).or_default().push_back(index);
        }
    }
    done
}
