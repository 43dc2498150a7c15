//! Chooses each collective's stream, so that it overlaps compute where that pays.
//!
//! A collective can run on either stream if no other ring is used before something waits for it:
//! then the host has nothing to do meanwhile that another rank could be waiting for.
//! On a device, a call that has peers and names the comm stream stays there.

use std::collections::HashMap;

use super::Survey;
use crate::device::Place;
use crate::graph::lower::Lowered;
use crate::graph::schedule;
use crate::ops::RingUse;
use crate::runtime::Runtime;

/// Handing a call to another stream costs about as much as touching this many bytes.
const HANDOVER_BYTES: usize = 1 << 20;

/// `spare_cores` says whether a comm stream's thread finds a core that no rank computes on.
pub(in crate::graph) fn choose(lowered: &mut Lowered, survey: &Survey, runtime: &Runtime, spare_cores: bool) {
    let stated: Vec<_> = lowered.steps.iter().map(|step| step.ring).collect();
    for (step, facts) in lowered.steps.iter_mut().zip(&survey.steps) {
        if let Some(ring) = step.ring.filter(|_| step.is_plain_collective(facts) && step.has_peers(runtime)) {
            step.ring = Some(RingUse::Comm(ring.id()));
        }
    }
    let (awaited, foreign) = (schedule::done_before(lowered), next_on_another_ring(lowered));
    let mut computed = vec![0_usize];
    for (step, facts) in lowered.steps.iter().zip(&survey.steps) {
        let bytes = if step.involves_peers() { 0 } else { facts.bytes };
        computed.push(computed[computed.len() - 1].saturating_add(bytes));
    }

    // Shared memory moves data with the CPU; other engines mostly wait for a link.
    let pays = |bytes, beside| {
        beside >= HANDOVER_BYTES
            && (!runtime.uses_shared_memory() || (spare_cores && bytes >= HANDOVER_BYTES))
    };
    // For each ring, the step up to which its comm stream is busy. A call on the calc stream would wait for it.
    let mut busy_until = HashMap::new();
    for (index, (step, facts)) in lowered.steps.iter_mut().zip(&survey.steps).enumerate() {
        let Some(RingUse::Comm(ring_id)) = step.ring else { continue };
        let (end, is_stated) = (awaited[index], stated[index] == step.ring);
        let is_collective =
            !facts.calls.is_empty() && facts.calls.iter().all(|call| !call.kind.is_point_to_point());
        let stays = is_stated && runtime.place() != Place::Cpu && step.has_peers(runtime);
        let is_free = is_collective && foreign[index] >= end && !stays;
        let busy_until = busy_until.entry(ring_id).or_insert(0);
        let overlaps =
            (index < *busy_until && index + 1 < end) || pays(facts.bytes, computed[end] - computed[index]);
        let on_comm_stream = if is_free { overlaps } else { is_stated };
        *busy_until = if on_comm_stream { end.max(*busy_until) } else { 0 };
        if !on_comm_stream {
            step.ring = Some(RingUse::Calc(ring_id));
        }
    }
}

/// For each step that involves peers, the next that does so on another ring, or the end.
fn next_on_another_ring(lowered: &Lowered) -> Vec<usize> {
    let mut next = vec![lowered.steps.len(); lowered.steps.len()];
    let mut following = None;
    for (index, step) in lowered.steps.iter().enumerate().rev().filter(|(_, step)| step.involves_peers()) {
        let ring_id = step.ring.map(RingUse::id);
        if let Some((later, later_ring)) = following.replace((index, ring_id)) {
            next[index] = if later_ring == ring_id { next[later] } else { later };
        }
    }
    next
}
