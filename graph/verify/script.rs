//! Reduces one rank's program to the calls that it makes and the waits between them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::VerifierReport;
use super::calls::{Call, Calls, Detail};
use super::conditions::{Guard, Scope};
use super::flow::{Edge, Flow, Kind};
use super::prepared::Prepared;
use super::rings::{Memberships, Rings};
use super::shards::Lookups;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::graph::lower::Step;
use crate::graph::shapes::{Shapes, Value};
use crate::graph::site::Site;
use crate::kernels::Reduction;
use crate::ops::{Attr, CommInit, GenerateId, MAX_SLOTS, RingUse, Traffic};
use crate::tensor::TensorSpec;

#[derive(Default, PartialEq)]
pub(super) struct Script {
    pub(super) queues: Vec<Queue>,
    pub(super) host: Arc<[Instruction]>,
    pub(super) blocks: Vec<Block>,
    pub(super) faults: Vec<BlockError>,
    /// The number of the code that decides its blocks.
    pub(super) code: usize,
}

impl Script {
    /// Uses `other`'s copy of each part that is equal. Adjacent ranks often differ in one queue only.
    pub(super) fn share_with(&mut self, other: &Self) {
        if self.host == other.host {
            self.host = Arc::clone(&other.host);
        }
        for (own, theirs) in self.queues.iter_mut().zip(&other.queues).filter(|(own, theirs)| *own == *theirs)
        {
            own.calls = Arc::clone(&theirs.calls);
        }
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct Block {
    pub(super) kind: Kind,
    pub(super) site: Arc<Site>,
    pub(super) parent: Option<usize>,
    pub(super) guard: Guard,
    /// At any depth.
    pub(super) has_calls: bool,
    /// The places of its two instructions, which it has only if it communicates.
    pub(super) enter: usize,
    pub(super) exit: usize,
}

/// What is wrong with an operator in a block. It counts only if the rank can get there.
#[derive(PartialEq)]
pub(super) struct BlockError {
    pub(super) block: usize,
    pub(super) kind: ErrorKind,
    pub(super) message: String,
    /// It is a transfer whose peer is this rank.
    pub(super) is_own_peer: bool,
}

/// The rank's calls on one ring. They run in this order, whichever stream they name.
#[derive(PartialEq)]
pub(super) struct Queue {
    pub(super) ring_id: u32,
    pub(super) calls: Arc<[Call]>,
}

/// What the host does next. A simulation gets only the first two, which name a queue and count its calls.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Instruction {
    Issue { queue: u32, from: u32, up_to: u32 },
    Await { queue: u32, up_to: u32 },
    Enter { block: u32 },
    Exit { block: u32 },
    Fail { fault: u32 },
}

/// The variables that a program can start from: the given inputs, then the startup program's.
pub(super) struct Values(HashMap<String, Value>);

impl Values {
    pub(super) fn given<'n>(inputs: impl IntoIterator<Item = (&'n str, TensorSpec)>) -> Self {
        Self(
            inputs.into_iter().map(|(name, spec)| (name.to_owned(), Value { spec, trusted: true })).collect(),
        )
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }
}

/// What all ranks' scripts are written into.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) rings: Rings,
    pub(super) calls: Calls,
    pub(super) report: VerifierReport,
}

impl Prepared {
    /// With `is_startup`, the variables that the program writes are added to `start`. The blocks'
    /// guards are left to the caller.
    pub(super) fn script(
        &self,
        start: &mut Values,
        is_startup: bool,
        memberships: &mut Memberships,
        shared: &mut Shared,
    ) -> Result<Script> {
        let lowered = &self.lowered;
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
            flow: &self.flow,
            shapes: Shapes::new(lowered, values),
            memberships,
            shared,
            script: Script::default(),
            host: Vec::new(),
            calls: Vec::new(),
            queues: BTreeMap::new(),
            issued: vec![None; lowered.steps.len()],
            unique_ids: HashMap::new(),
            lookups: Lookups::default(),
            open: Vec::new(),
        };
        for (number, (step, waits)) in lowered.steps.iter().zip(&self.waits).enumerate() {
            writer.await_steps(waits);
            writer.note_writes(step);
            match self.flow.edge(step.site.index) {
                Some(Edge::Enter(block)) => writer.enter(block),
                Some(Edge::Exit(block)) => writer.exit(block),
                None => match writer.step(step, self.sites[number]) {
                    Ok(point) => writer.issued[number] = point,
                    Err(cause) => writer.fail(step, cause.within(&step.site))?,
                },
            }
        }
        writer.await_steps(&self.waits[lowered.steps.len()]);
        for (name, &variable) in is_startup.then_some(&lowered.numbers).into_iter().flatten() {
            if lowered.variables[variable].is_written {
                start.0.entry(name.clone()).or_insert(writer.shapes.values[variable]);
            }
        }
        let queues = writer.calls.into_iter().map(|(ring_id, calls)| Queue { ring_id, calls: calls.into() });
        Ok(Script { queues: queues.collect(), host: writer.host.into(), ..writer.script })
    }
}

struct Writer<'a> {
    flow: &'a Flow,
    shapes: Shapes<'a>,
    memberships: &'a mut Memberships,
    shared: &'a mut Shared,
    /// Its instructions and queues grow in the next two fields.
    script: Script,
    host: Vec<Instruction>,
    calls: Vec<(u32, Vec<Call>)>,
    /// By ring id.
    queues: BTreeMap<u32, u32>,
    /// For each step so far, its queue and how many calls that then held.
    issued: Vec<Option<(u32, u32)>>,
    /// The variables that a `c_gen_nccl_id` wrote.
    unique_ids: HashMap<usize, &'a GenerateId>,
    lookups: Lookups,
    open: Vec<OpenBlock<'a>>,
}

struct OpenBlock<'a> {
    number: usize,
    /// By name, the value before the block and the variable that has the name now.
    written: BTreeMap<&'a str, (Value, usize)>,
}

impl<'a> Writer<'a> {
    fn await_steps(&mut self, steps: &[usize]) {
        let points = steps.iter().filter_map(|&step| self.issued[step]);
        self.host.extend(points.map(|(queue, up_to)| Instruction::Await { queue, up_to }));
    }

    fn note_writes(&mut self, step: &Step) {
        let Some(block) = self.open.last_mut() else { return };
        let variables = &self.shapes.lowered.variables;
        for &output in step.outputs.iter().flatten() {
            let name = variables[output].name.as_str();
            // A result that cannot overwrite the operand of its name is a new variable.
            let mut operands = step.inputs.iter().flatten().filter(|_| step.op.is_some()).take(MAX_SLOTS);
            let old = operands.find(|&&input| variables[input].name == name).unwrap_or(&output);
            block.written.entry(name).or_insert((self.shapes.values[*old], output)).1 = output;
        }
    }

    fn enter(&mut self, number: usize) {
        let (block, enter) = (&self.flow.blocks[number], self.host.len());
        self.script.blocks.push(Block {
            kind: block.kind,
            site: Arc::clone(&block.site),
            parent: block.parent,
            guard: Guard { scope: Scope::Rank, digest: None },
            has_calls: false,
            enter,
            exit: enter,
        });
        self.host.extend(block.communicates.then_some(Instruction::Enter { block: number as u32 }));
        self.open.push(OpenBlock { number, written: BTreeMap::new() });
    }

    /// A variable whose shape depends on whether the block ran has only its declared one afterwards.
    fn exit(&mut self, number: usize) {
        let (block, has_calls) = (&self.flow.blocks[number], self.script.blocks[number].has_calls);
        self.script.blocks[number].exit = self.host.len();
        self.host.extend(block.communicates.then_some(Instruction::Exit { block: number as u32 }));
        for (name, (before, variable)) in self.open.pop().into_iter().flat_map(|block| block.written) {
            let after = self.shapes.values[variable];
            if before.trusted && after.trusted && before.spec != after.spec {
                let declared = self.shapes.lowered.variables[variable].declared.spec;
                self.shapes.values[variable] =
                    Value::declared(declared.filter(|spec| !spec.shape.is_known()));
                if block.kind == Kind::Loop && has_calls && before.spec.shape.is_known() {
                    let reason = format!("`{}` has another shape after the first pass", printable(name));
                    self.shared.report.cannot_decide(self.memberships.rank, &block.site, &reason);
                }
            }
            if let Some(outer) = self.open.last_mut() {
                outer.written.entry(name).or_insert((before, variable)).1 = variable;
            }
        }
    }

    /// The innermost open block that communicates.
    fn block(&self) -> Option<usize> {
        self.open.iter().rev().map(|block| block.number).find(|&block| self.flow.blocks[block].communicates)
    }

    fn fail(&mut self, step: &Step, cause: Error) -> Result<()> {
        let Some(block) = self.block() else { return Err(cause) };
        let position = step.ring.and_then(|ring| self.memberships.position(ring.id()));
        let peer = self.flow.program.ops[step.site.index].attrs.get("peer");
        let is_own_peer = position.is_some_and(|position| peer == Some(&Attr::Int(position as i64)));
        self.host.push(Instruction::Fail { fault: self.script.faults.len() as u32 });
        self.script.faults.push(BlockError {
            block,
            kind: cause.kind(),
            message: cause.to_string(),
            is_own_peer,
        });
        self.open.iter().for_each(|block| self.script.blocks[block.number].has_calls = true);
        Ok(())
    }

    /// Returns the step's queue, if it has one, and how many calls that then holds.
    fn step(&mut self, step: &'a Step, site: u32) -> Result<Option<(u32, u32)>> {
        let Shared { rings, calls, report } = &mut *self.shared;
        let geometry = step.ring.map(|ring| self.memberships.geometry(ring.id(), rings)).transpose()?;
        let desc = &self.flow.program.ops[step.site.index];
        // Paddle may use a local operator in a way that we do not implement.
        let lenient = step.ring.is_none() && desc.from_paddle;
        let mut traffic = self.shapes.infer(step, geometry, lenient)?.unwrap_or_else(|| {
            report.trust(&step.site.name);
            Vec::new()
        });
        let mut detail = 0;
        if let Some(first) = traffic.first() {
            let variables = &self.shapes.lowered.variables;
            let buffer = step.inputs.iter().chain(&step.outputs).flatten().next();
            let views = buffer.into_iter().flat_map(|&buffer| &variables[buffer].views);
            detail = calls.add_detail(Detail {
                settings: self
                    .shapes
                    .settings
                    .iter()
                    .map(|(name, value)| (*name, value.to_string()))
                    .collect(),
                shard: self.lookups.of_input(step).filter(|_| first.reduction == Some(Reduction::Sum)),
                members: views.map(|&view| variables[view].name.clone()).collect(),
            });
        }
        self.lookups.step(step, desc, &self.shapes.values)?;
        let mut ring = step.ring;
        if let (Some(members), Some(&Some(variable))) = (step.operator::<GenerateId>(), step.outputs.first())
        {
            self.unique_ids.insert(variable, members);
        } else if let (Some(init), Some(&Some(variable))) = (step.operator::<CommInit>(), step.inputs.first())
        {
            let members = init.check(self.unique_ids.get(&variable).copied())?;
            self.memberships.join_by_endpoints(rings, init.ring_id, members)?;
            // Making a ring holds each member until all have come.
            (ring, traffic) = (Some(RingUse::Calc(init.ring_id)), vec![Traffic::barrier()]);
        }
        let ring = ring.filter(|ring| matches!(ring, RingUse::Comm(_)) || !traffic.is_empty());
        Ok(ring.map(|ring| self.issue(ring, site, detail, traffic)))
    }

    fn issue(&mut self, ring: RingUse, site: u32, detail: u32, traffic: Vec<Traffic>) -> (u32, u32) {
        let block = self.block();
        let (queues, host, blocks) = (&mut self.calls, &mut self.host, &mut self.script.blocks);
        self.open.iter().for_each(|block| blocks[block.number].has_calls |= !traffic.is_empty());
        let queue = *self.queues.entry(ring.id()).or_insert_with(|| {
            queues.push((ring.id(), Vec::new()));
            queues.len() as u32 - 1
        });
        let calls = &mut queues[queue as usize].1;
        let from = calls.len() as u32;
        calls.extend(traffic.into_iter().map(|traffic| self.shared.calls.add(site, traffic, detail, block)));
        let up_to = calls.len() as u32;
        host.push(Instruction::Issue { queue, from, up_to });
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
