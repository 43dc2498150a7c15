//! A program with its blocks laid out in line, each between two marker operators.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use super::outline::Outline;
use crate::error::{Result, error};
use crate::graph::Program;
use crate::graph::format::limits::check_block_depth;
use crate::graph::site::Site;
use crate::graph::support::{has_ring, hidden_calls};
use crate::ops::{Attr, OpDesc, Position, Registry};

/// The marker that ends a `while`. Its output stands for the passes made, which `while_grad` repeats.
pub(super) const END_OF_LOOP: &str = "end of loop";

/// How a block's condition governs it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// It runs once if the condition has this value.
    Branch(bool),
    /// It runs while the condition is true.
    Loop,
    /// The rule of its operator is not known, so it is taken to run once.
    Other,
}

#[derive(PartialEq)]
pub(super) struct Block {
    pub(super) kind: Kind,
    /// Absent unless one variable's value decides.
    pub(super) condition: Option<String>,
    /// The site of the operator that controls it.
    pub(super) site: Arc<Site>,
    pub(super) parent: Option<usize>,
    /// Its operators, with both markers.
    pub(super) ops: Range<usize>,
    /// Whether an operator in it, at any depth, uses a ring.
    pub(super) communicates: bool,
}

/// What a marker does, to the block of this number.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Edge {
    Enter(usize),
    Exit(usize),
}

pub(super) struct Flow {
    /// None of its operators has blocks.
    pub(super) program: Arc<Program>,
    pub(super) outline: Outline,
    /// In the order in which they start.
    pub(super) blocks: Vec<Block>,
    /// By operator; empty if there are no blocks.
    edges: Vec<Option<Edge>>,
    /// The results of branches, which are read only after the branch that was taken has set them.
    pub(super) results: HashSet<String>,
}

impl Flow {
    pub(super) fn new(program: &Arc<Program>, registry: &Registry) -> Result<Self> {
        let (blocks, edges, results) = Default::default();
        if program.ops.iter().all(|op| op.blocks.is_empty() && own_condition(op, registry).is_none()) {
            return Ok(Self {
                program: Arc::clone(program),
                outline: Outline::new(&program.ops),
                blocks,
                edges,
                results,
            });
        }
        let mut layout = Layout { registry, ops: Vec::new(), blocks, edges, results, open: Vec::new() };
        for (index, op) in program.ops.iter().enumerate() {
            let position = Position { outermost: index, index, within: "".into() };
            layout.operator(op, op.position.clone().unwrap_or(position))?;
        }
        let Layout { ops, blocks, edges, results, .. } = layout;
        let program = Arc::new(Program { ops, variables: program.variables.clone(), ..Program::new() });
        Ok(Self { outline: Outline::new(&program.ops), program, blocks, edges, results })
    }

    pub(super) fn edge(&self, op: usize) -> Option<Edge> {
        self.edges.get(op).copied().flatten()
    }

    pub(super) fn has_calls_in_blocks(&self) -> bool {
        self.blocks.iter().any(|block| block.communicates)
    }
}

/// The `Cond` of an all-reduce, which makes it a block of one operator.
fn own_condition<'a>(op: &'a OpDesc, registry: &Registry) -> Option<&'a String> {
    let takes_one = || registry.get(&op.name).is_some_and(has_ring);
    (op.inputs.len() > 1 && op.name.starts_with("c_")).then(|| only(op, "Cond"))?.filter(|_| takes_one())
}

fn only<'a>(op: &'a OpDesc, slot: &str) -> Option<&'a String> {
    op.inputs.get(slot).filter(|names| names.len() == 1)?.first()
}

struct Layout<'a> {
    registry: &'a Registry,
    ops: Vec<OpDesc>,
    blocks: Vec<Block>,
    edges: Vec<Option<Edge>>,
    results: HashSet<String>,
    open: Vec<usize>,
}

impl Layout<'_> {
    fn operator(&mut self, op: &OpDesc, position: Position) -> Result<()> {
        if !op.blocks.is_empty() {
            return self.control_flow(op, &position);
        }
        let op = OpDesc { position: Some(position), ..op.clone() };
        if op.name == "select_input" {
            self.results.extend(op.inputs.get("X").into_iter().flatten().cloned());
        }
        let condition = own_condition(&op, self.registry).cloned();
        let is_conditional = condition.is_some();
        if is_conditional {
            self.enter(Kind::Branch(true), condition, Arc::new(Site::new(0, &op, None)));
        }
        if self.registry.get(&op.name).map_or_else(|| hidden_calls(&op).is_some(), has_ring) {
            self.open.iter().for_each(|&block| self.blocks[block].communicates = true);
        }
        self.push(op, None);
        if is_conditional {
            self.exit(OpDesc::new("end of block"));
        }
        Ok(())
    }

    fn control_flow(&mut self, op: &OpDesc, position: &Position) -> Result<()> {
        let placed = OpDesc { line: op.line, position: Some(position.clone()), ..OpDesc::new(&op.name) };
        let site = Arc::new(Site::new(0, &placed, None));
        check_block_depth(self.open.len() + 1).map_err(|cause| cause.within(&site))?;
        if self.registry.get(&op.name).is_some() {
            return Err(error!(Invalid, "{site}: it takes no block"));
        }
        // Otherwise Paddle asks whether the tensors have elements.
        let is_scalar = op.attrs.get("is_scalar_condition") != Some(&Attr::Bool(false));
        let (kinds, condition): (&[Kind], _) = match (op.name.as_str(), op.blocks.len()) {
            ("while", 1) => (&[Kind::Loop], only(op, "Condition")),
            ("while_grad", 1) => (&[Kind::Loop], only(op, "StepScopes")),
            ("if", 1 | 2) | ("conditional_block" | "conditional_block_grad", 1) => {
                (&[Kind::Branch(true), Kind::Branch(false)], only(op, "Cond").filter(|_| is_scalar))
            }
            _ => (&[], None),
        };
        let mut condition = condition.cloned();
        if op.name == "if" && op.blocks.len() == 2 {
            self.results.extend(op.outputs.values().flatten().cloned());
            // The first branch may overwrite the variable.
            let kept = format!("condition of marker {}", self.ops.len());
            let copy = OpDesc { name: "assign".to_owned(), ..placed.clone() }.output("Out", &kept);
            match condition.replace(kept) {
                Some(stated) => self.push(copy.input("X", stated), None),
                None => self.push(OpDesc { name: "unstated".to_owned(), ..copy }, None),
            }
        }
        for (number, ops) in op.blocks.iter().enumerate() {
            let which = if op.blocks.len() > 1 { format!("block {number} of ") } else { String::new() };
            let within: Arc<str> = format!(" in {which}{site}").into();
            let kind = kinds.get(number).copied().unwrap_or(Kind::Other);
            self.enter(kind, condition.clone(), Arc::clone(&site));
            for (index, inner) in ops.iter().enumerate() {
                let within = Arc::clone(&within);
                self.operator(inner, Position { outermost: position.outermost, index, within })?;
            }
            self.exit(last_marker(op));
        }
        Ok(())
    }

    fn push(&mut self, op: OpDesc, edge: Option<Edge>) {
        self.ops.push(op);
        self.edges.push(edge);
    }

    /// The marker reads the condition, so that the host waits for a call that makes it.
    fn enter(&mut self, kind: Kind, condition: Option<String>, site: Arc<Site>) {
        let marker = condition.iter().fold(OpDesc::new("start of block"), |op, name| op.input("X", name));
        let (number, parent, ops) = (self.blocks.len(), self.open.last().copied(), self.ops.len()..0);
        self.blocks.push(Block { kind, condition, site, parent, ops, communicates: false });
        self.open.push(number);
        self.push(marker, Some(Edge::Enter(number)));
    }

    fn exit(&mut self, marker: OpDesc) {
        let Some(number) = self.open.pop() else { return };
        let block = &mut self.blocks[number];
        block.ops.end = self.ops.len() + 1;
        let read_again = block.condition.iter().filter(|_| block.kind == Kind::Loop);
        let marker = read_again.fold(marker, |op, name| op.input("X", name));
        self.push(marker, Some(Edge::Exit(number)));
    }
}

/// It writes those outputs of `op` that the block's own operators may not.
fn last_marker(op: &OpDesc) -> OpDesc {
    match op.name.as_str() {
        "while" => {
            let scopes = op.outputs.get("StepScopes").into_iter().flatten();
            scopes.fold(OpDesc::new(END_OF_LOOP), |marker, name| marker.output("Out", name))
        }
        "if" | "conditional_block" => OpDesc::new("end of block"),
        _ => OpDesc { outputs: op.outputs.clone(), ..OpDesc::new("end of block") },
    }
}
