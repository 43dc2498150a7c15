//! Reduces one rank's program to the calls that it makes and the waits between them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::VerifierReport;
use super::rings::{Memberships, Rings};
use crate::error::Result;
use crate::graph::lower::{Lowered, Step, Unsupported};
use crate::graph::shapes::{Shapes, Value};
use crate::graph::site::Site;
use crate::graph::support::names_a_ring;
use crate::graph::{Program, schedule};
use crate::ops::{CommInit, GenerateId, Op, Registry, RingUse, Traffic};
use crate::tensor::TensorSpec;

#[derive(Default, PartialEq)]
pub(super) struct Script {
    pub(super) queues: Vec<Queue>,
    pub(super) host: Vec<Instruction>,
}

/// The rank's calls on one ring. They run in this order, whichever stream they name.
#[derive(PartialEq)]
pub(super) struct Queue {
    pub(super) ring_id: u32,
    pub(super) calls: Vec<(Arc<Site>, Traffic)>,
}

/// What the host does next about one queue, up to a number of its calls.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Instruction {
    Issue { queue: u32, up_to: u32 },
    Await { queue: u32, up_to: u32 },
}

/// The variables that a program can start from: the given inputs, then the startup program's.
pub(super) struct Values(HashMap<String, Value>);

impl Values {
    pub(super) fn given<'n>(inputs: impl IntoIterator<Item = (&'n str, TensorSpec)>) -> Self {
        Self(
            inputs.into_iter().map(|(name, spec)| (name.to_owned(), Value { spec, trusted: true })).collect(),
        )
    }
}

/// What does not depend on the rank.
pub(super) struct Prepared {
    program: Arc<Program>,
    lowered: Lowered,
    waits: Vec<Vec<usize>>,
}

impl Prepared {
    pub(super) fn new(
        program: &Arc<Program>,
        registry: &Registry,
        rank: usize,
        sites: &mut HashSet<Arc<Site>>,
        report: &mut VerifierReport,
    ) -> Result<Self> {
        let mut lowered = Lowered::new(program, registry, Unsupported::Opaque)?;
        for Step { site, .. } in lowered.steps.iter_mut().filter(|step| step.ring.is_some()) {
            match sites.get(site) {
                Some(known) => *site = Arc::clone(known),
                None => drop(sites.insert(Arc::clone(site))),
            }
        }
        let communicates = |name: &String| {
            registry.get(name).is_some_and(|def| def.attrs.iter().any(|attr| attr.name == "ring_id"))
        };
        for step in lowered.steps.iter().filter(|step| step.op.is_none()) {
            let desc = &program.ops[step.site.index];
            if names_a_ring(desc) {
                report.cannot_decide(rank, &step.site, "it has a ring, but its calls are not known");
            } else if let Some(inner) = desc.nested.iter().find(|name| communicates(name)) {
                report.cannot_decide(
                    rank,
                    &step.site,
                    &format!("its block has {inner}, and blocks are not checked"),
                );
            }
        }
        Ok(Self { program: Arc::clone(program), waits: schedule::waits(&lowered), lowered })
    }

    /// Serves `program` from now on, and says so, if that differs only as ranks' programs usually
    /// do: in attributes such as a peer or a rank, which leave the variables and the waits alone.
    pub(super) fn adapt(&mut self, program: &Arc<Program>, registry: &Registry) -> bool {
        let Some(rebuilt) = self.rebuild_for(program, registry) else { return false };
        rebuilt.into_iter().for_each(|(step, op)| self.lowered.steps[step].op = Some(op));
        self.program = Arc::clone(program);
        true
    }

    fn rebuild_for(&self, program: &Arc<Program>, registry: &Registry) -> Option<Vec<(usize, Op)>> {
        let mut rebuilt = Vec::new();
        if Arc::ptr_eq(&self.program, program) {
            return Some(rebuilt);
        }
        let mut pairs = self.program.ops.iter().zip(&program.ops);
        let is_alike = self.program.ops.len() == program.ops.len()
            && pairs.all(|(old, new)| old.equals_but_for_attributes(new))
            && self.program.variables == program.variables;
        for (number, step) in is_alike.then_some(&self.lowered.steps)?.iter().enumerate() {
            let (index, desc) = (step.site.index, &program.ops[step.site.index]);
            if self.program.ops[index].attrs != desc.attrs {
                let op = registry.build(desc, Some(index)).ok()?;
                (step.op.is_some() && op.operator.ring() == step.ring).then_some(())?;
                rebuilt.push((number, op));
            }
        }
        Some(rebuilt)
    }

    /// With `hand_on`, the variables that the program writes are added to `start`.
    pub(super) fn script(
        &self,
        start: &mut Values,
        hand_on: bool,
        memberships: &mut Memberships,
        rings: &mut Rings,
        report: &mut VerifierReport,
    ) -> Result<Script> {
        let (lowered, program) = (&self.lowered, &self.program);
        if program.rings.contains_key(&0)
            || lowered.steps.iter().any(|step| step.operator::<CommInit>().is_some())
        {
            memberships.forgo_ring_zero(rings);
        }
        for (ring_id, members) in program.rings_of(memberships.rank, memberships.job_size())? {
            memberships.join_listed(rings, ring_id, members)?;
        }
        let mut values = Vec::with_capacity(lowered.variables.len());
        for variable in &lowered.variables {
            let given = variable
                .is_input
                .then(|| start.0.get(&variable.name))
                .flatten()
                .filter(|value| value.trusted);
            given.map_or(Ok(()), |given| variable.accept(&given.spec))?;
            values.push(given.copied().unwrap_or(Value::declared(variable.declared.spec)));
        }
        let mut writer = Writer {
            program,
            shapes: Shapes { lowered, values },
            memberships,
            rings,
            report,
            script: Script::default(),
            queues: BTreeMap::new(),
            issued: Vec::new(),
            invitations: HashMap::new(),
        };
        for (step, waits) in lowered.steps.iter().zip(&self.waits) {
            writer.await_steps(waits);
            writer.step(step).map_err(|cause| cause.within(&step.site))?;
        }
        writer.await_steps(&self.waits[lowered.steps.len()]);
        for (name, &variable) in lowered.numbers.iter().filter(|_| hand_on) {
            if lowered.variables[variable].is_written {
                start.0.entry(name.clone()).or_insert(writer.shapes.values[variable]);
            }
        }
        writer.script.queues.iter_mut().for_each(|queue| queue.calls.shrink_to_fit());
        writer.script.host.shrink_to_fit();
        Ok(writer.script)
    }
}

struct Writer<'a> {
    program: &'a Program,
    shapes: Shapes<'a>,
    memberships: &'a mut Memberships,
    rings: &'a mut Rings,
    report: &'a mut VerifierReport,
    script: Script,
    /// By ring id.
    queues: BTreeMap<u32, u32>,
    /// For each step so far, its queue and how many calls that then held.
    issued: Vec<Option<(u32, u32)>>,
    /// The variables that a `c_gen_nccl_id` wrote.
    invitations: HashMap<usize, &'a GenerateId>,
}

impl<'a> Writer<'a> {
    fn await_steps(&mut self, steps: &[usize]) {
        let points = steps.iter().filter_map(|&step| self.issued[step]);
        self.script.host.extend(points.map(|(queue, up_to)| Instruction::Await { queue, up_to }));
    }

    fn step(&mut self, step: &'a Step) -> Result<()> {
        let geometry = step.ring.map(|ring| self.memberships.geometry(ring.id(), self.rings)).transpose()?;
        // Paddle may use a local operator in a way that we do not implement.
        let lenient = step.ring.is_none() && self.program.ops[step.site.index].from_paddle;
        let mut traffic = self.shapes.infer(step, geometry, lenient)?.unwrap_or_else(|| {
            self.report.trust(&step.site.name);
            Vec::new()
        });
        let mut ring = step.ring;
        if let (Some(members), Some(&Some(variable))) = (step.operator::<GenerateId>(), step.outputs.first())
        {
            self.invitations.insert(variable, members);
        } else if let (Some(init), Some(&Some(variable))) = (step.operator::<CommInit>(), step.inputs.first())
        {
            let members = init.check(self.invitations.get(&variable).copied())?;
            self.memberships.join_labelled(self.rings, init.ring_id, members)?;
            // Making a ring holds each member until all have come.
            (ring, traffic) = (Some(RingUse::Calc(init.ring_id)), vec![Traffic::barrier()]);
        }
        let point = ring
            .filter(|ring| matches!(ring, RingUse::Comm(_)) || !traffic.is_empty())
            .map(|ring| self.issue(ring, &step.site, traffic));
        self.issued.push(point);
        Ok(())
    }

    fn issue(&mut self, ring: RingUse, site: &Arc<Site>, traffic: Vec<Traffic>) -> (u32, u32) {
        let Script { queues, host } = &mut self.script;
        let queue = *self.queues.entry(ring.id()).or_insert_with(|| {
            queues.push(Queue { ring_id: ring.id(), calls: Vec::new() });
            queues.len() as u32 - 1
        });
        let calls = &mut queues[queue as usize].calls;
        calls.extend(traffic.into_iter().map(|traffic| (Arc::clone(site), traffic)));
        let up_to = calls.len() as u32;
        host.push(Instruction::Issue { queue, up_to });
        if !matches!(ring, RingUse::Comm(_)) {
            host.push(Instruction::Await { queue, up_to });
        }
        (queue, up_to)
    }
}

impl VerifierReport {
    fn trust(&mut self, name: &str) {
        if !self.opaque.contains(name) {
            self.opaque.insert(name.to_owned());
        }
    }
}
