//! The work on a program that does not depend on the rank, which ranks with like programs share.

use std::sync::Arc;

use super::flow::{Edge, Flow};
use super::script::Shared;
use crate::error::Result;
use crate::graph::lower::{Lowered, Step, Unsupported};
use crate::graph::schedule;
use crate::graph::support::hidden_calls;
use crate::ops::{CommInit, Op, Registry};

pub(super) struct Prepared {
    pub(super) flow: Arc<Flow>,
    pub(super) lowered: Lowered,
    pub(super) waits: Vec<Vec<usize>>,
    /// For each step with a ring, the number of its site.
    pub(super) sites: Vec<u32>,
    pub(super) makes_rings: bool,
}

impl Prepared {
    pub(super) fn new(
        flow: &Arc<Flow>,
        registry: &Registry,
        rank: usize,
        shared: &mut Shared,
    ) -> Result<Self> {
        let lowered = Lowered::new(&flow.program, registry, Unsupported::Opaque)?;
        for Step { site, .. } in lowered.steps.iter().filter(|step| step.op.is_none()) {
            if let Some(reason) = hidden_calls(&flow.program.ops[site.index]) {
                shared.report.cannot_decide(rank, site, reason);
            }
        }
        let makes_a_ring = |step: &Step| step.operator::<CommInit>().is_some();
        let calls = |step: &Step| step.ring.is_some() || makes_a_ring(step);
        let sites =
            lowered.steps.iter().map(|step| if calls(step) { shared.calls.add_site(&step.site) } else { 0 });
        let ends_a_block = |step: &Step| matches!(flow.edge(step.site.index), Some(Edge::Exit(_)));
        Ok(Self {
            flow: Arc::clone(flow),
            waits: schedule::waits_across(&lowered, ends_a_block),
            sites: sites.collect(),
            makes_rings: lowered.steps.iter().any(makes_a_ring),
            lowered,
        })
    }

    /// Serves `flow` from now on, and says so, if that differs only as ranks' programs usually
    /// do: in attributes such as a peer or a rank, which leave the variables and the waits alone.
    pub(super) fn adapt(&mut self, flow: &Arc<Flow>, registry: &Registry) -> bool {
        let Some(rebuilt) = self.rebuild_for(flow, registry) else { return false };
        rebuilt.into_iter().for_each(|(step, op)| self.lowered.steps[step].op = Some(op));
        self.flow = Arc::clone(flow);
        true
    }

    fn rebuild_for(&self, flow: &Arc<Flow>, registry: &Registry) -> Option<Vec<(usize, Op)>> {
        let mut rebuilt = Vec::new();
        if Arc::ptr_eq(&self.flow, flow) {
            return Some(rebuilt);
        }
        let (known, program) = (&self.flow, &flow.program);
        (known.blocks == flow.blocks && known.program.variables == program.variables).then_some(())?;
        let mut steps = self.lowered.steps.iter().enumerate().peekable();
        for index in known.outline.changed_in(&flow.outline)? {
            while let Some((number, step)) = steps.next_if(|(_, step)| step.site.index <= index) {
                if step.site.index == index {
                    let op = registry.build(&program.ops[index], Some(index)).ok()?;
                    (step.op.is_some() && op.operator.ring() == step.ring).then_some(())?;
                    rebuilt.push((number, op));
                }
            }
        }
        Some(rebuilt)
    }
}
