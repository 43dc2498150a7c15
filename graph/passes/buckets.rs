//! Fuses neighbouring small all-reduces into one call, where all of a ring's members can.
//!
//! A bucket runs where its last member stood. Between its members no rank communicates or waits for
//! another ring, so a rank that reaches the first is sure to reach the last, and none waits anew.

use std::collections::{BTreeMap, HashSet};

use super::{Facts, Survey};
use crate::comm::Ring;
use crate::error::Result;
use crate::graph::lower::{Lowered, Step};
use crate::graph::schedule;
use crate::monitor::{CallKind, JobBarrier, RankSet};
use crate::ops::RingUse;
use crate::runtime::Runtime;

/// The most bytes in a member, beyond which two copies cost more than a call, and in a bucket.
struct Limits {
    member: usize,
    bucket: usize,
}

const SHARED_MEMORY: Limits = Limits { member: 4 << 10, bucket: 256 << 10 };
const OTHER_ENGINES: Limits = Limits { member: 256 << 10, bucket: 4 << 20 };

/// What a rank says of one all-reduce: its shape, size, dtype and reduction, or 0 if it cannot be a
/// member. A bucket is flat, so all-reduces whose shapes differ stay apart, for the ring to compare.
type Offer = u64;
/// Set in an offer that can share a bucket with the ring's all-reduce before it.
const LINKED: Offer = 1;
/// The bits from here up hold the bytes, and those from 32 up a hash of the shape.
const SIZE_SHIFT: u32 = 10;

/// A rank's all-reduces on one ring, in order.
#[derive(Default)]
struct Proposal {
    steps: Vec<usize>,
    offers: Vec<Offer>,
}

/// By ring id, for the rings on which a rank would fuse something.
#[derive(Default)]
pub(in crate::graph) struct Proposals(BTreeMap<u32, Proposal>);

/// The all-reduces that the next one could join.
struct Run {
    ring: RingUse,
    /// The dtype and reduction of their offers.
    kind: Offer,
    inputs: HashSet<usize>,
    outputs: HashSet<usize>,
}

fn limits(runtime: &Runtime) -> Limits {
    if runtime.uses_shared_memory() { SHARED_MEMORY } else { OTHER_ENGINES }
}

fn offer(step: &Step, facts: &Facts, largest: usize) -> Option<Offer> {
    let call = facts.calls.first().filter(|call| call.kind == CallKind::AllReduce)?;
    let (dtype, reduction) = (call.dtype?, call.reduction?);
    let bytes = call.count? * dtype.size();
    let fits = bytes <= largest && step.is_plain_collective(facts);
    let shape = call.shape.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32 << 32;
    fits.then(|| shape | (bytes as u64) << SIZE_SHIFT | (dtype as u64 + 1) << 4 | (reduction as u64) << 1)
}

impl Proposals {
    pub(in crate::graph) fn new(lowered: &Lowered, survey: &Survey, runtime: &Runtime) -> Self {
        let (waits, largest) = (schedule::waits(lowered), limits(runtime).member);
        let (mut proposals, mut open) = (BTreeMap::<u32, Proposal>::new(), None::<Run>);
        for (index, (step, facts)) in lowered.steps.iter().zip(&survey.steps).enumerate() {
            let (inputs, outputs) = (lowered.touched(&step.inputs), lowered.touched(&step.outputs));
            // A fused buffer is a bucket already, and two members must not overlap.
            let is_fused =
                inputs.clone().chain(outputs.clone()).any(|at| !lowered.variables[at].views.is_empty());
            let offer = offer(step, facts, largest).filter(|_| !is_fused);
            let kind = offer.map(|offer| offer % (1 << SIZE_SHIFT));
            open.take_if(|run| {
                let is_foreign =
                    |&earlier: &usize| lowered.steps[earlier].ring.map(RingUse::id) != Some(run.ring.id());
                let disturbs = match step.involves_peers() {
                    true => (step.ring, kind) != (Some(run.ring), Some(run.kind)),
                    false => outputs
                        .clone()
                        .any(|output| run.inputs.contains(&output) || run.outputs.contains(&output)),
                };
                disturbs
                    || inputs.clone().any(|input| run.outputs.contains(&input))
                    || waits[index].iter().any(is_foreign)
            });
            let Some(ring) = step.ring else { continue };
            for _ in facts.calls.iter().filter(|call| call.kind == CallKind::AllReduce) {
                let proposal = proposals.entry(ring.id()).or_default();
                proposal.steps.push(index);
                proposal
                    .offers
                    .push(offer.map_or(0, |offer| if open.is_some() { offer | LINKED } else { offer }));
            }
            if let Some(kind) = kind {
                let run = open.get_or_insert_with(|| Run {
                    ring,
                    kind,
                    inputs: HashSet::new(),
                    outputs: HashSet::new(),
                });
                run.inputs.extend(inputs);
                run.outputs.extend(outputs);
            }
        }
        proposals.retain(|&ring_id, proposal| {
            proposal.offers.iter().any(|offer| offer & LINKED != 0) && members(runtime, ring_id).len() > 1
        });
        Self(proposals)
    }

    /// Withdraws each link that some member does not offer too. All of the job's ranks call this.
    pub(in crate::graph) fn agree(&mut self, runtime: &Runtime) -> Result<()> {
        if runtime.monitor.job_barrier(JobBarrier::Plan, u32::from(!self.0.is_empty()))? == 0 {
            return Ok(());
        }
        let own: BTreeMap<_, _> =
            self.0.iter().map(|(&id, proposal)| (id, proposal.offers.clone())).collect();
        let peers: RankSet = own.keys().flat_map(|&ring_id| members(runtime, ring_id)).collect();
        let notes = runtime.store_all_gather("buckets", &own, peers)?;
        for (ring_id, Proposal { offers, .. }) in &mut self.0 {
            let own = &own[ring_id];
            for member in members(runtime, *ring_id) {
                let theirs = notes[&member].get(ring_id).filter(|theirs| theirs.len() == own.len());
                for (at, offer) in offers.iter_mut().enumerate().skip(1) {
                    let agrees = |theirs: &Vec<Offer>| {
                        theirs[at] == own[at] && theirs[at - 1] | LINKED == own[at - 1] | LINKED
                    };
                    if !theirs.is_some_and(agrees) {
                        *offer &= !LINKED;
                    }
                }
            }
        }
        Ok(())
    }

    /// Makes the last member of each bucket stand for all, and leaves the others without an operator.
    pub(in crate::graph) fn apply(self, lowered: &mut Lowered, survey: &mut Survey, runtime: &Runtime) {
        let capacity = limits(runtime).bucket;
        for Proposal { steps, offers } in self.0.into_values() {
            let (mut start, mut filled) = (0, 0);
            for (at, offer) in offers.into_iter().chain([0]).enumerate() {
                let bytes = (offer as u32 >> SIZE_SHIFT) as usize;
                filled += bytes;
                if offer & LINKED == 0 || filled > capacity {
                    merge(&steps[start..at], lowered, survey);
                    (start, filled) = (at, bytes);
                }
            }
        }
    }
}

fn members(runtime: &Runtime, ring_id: u32) -> Vec<usize> {
    runtime.ring(ring_id).as_ref().map(Ring::members).unwrap_or_default()
}

fn merge(members: &[usize], lowered: &mut Lowered, survey: &mut Survey) {
    let &[first, .., last] = members else { return };
    let mut bucket = Step { inputs: Vec::new(), outputs: Vec::new(), ..lowered.steps[first].clone() };
    let mut facts = Facts { calls: survey.steps[first].calls.clone(), bytes: 0 };
    for &member in members {
        let step = &mut lowered.steps[member];
        (step.op, step.ring) = (None, None);
        bucket.inputs.push(std::mem::take(&mut step.inputs)[0]);
        bucket.outputs.append(&mut step.outputs);
        facts.bytes += std::mem::take(&mut survey.steps[member]).bytes;
    }
    bucket.bucket = facts.calls[0].reduction;
    bucket.rename(format!("{} and {} more", bucket.site.name, members.len() - 1));
    (lowered.steps[last], survey.steps[last]) = (bucket, facts);
}
