//! Traces each block's condition to its sources, to tell which ranks are sure to agree on it.
//!
//! Every write of a variable is a node of a graph, as in SSA form. Where control flow joins, and
//! where one run follows another, a node stands for either value.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use indexmap::IndexSet;

use super::decisions::{Code, Statement, Test};
use super::flow::{END_OF_LOOP, Edge, Flow, Kind};
use super::scalars::{Function, bare_name};
use crate::graph::support::has_ring;
use crate::ops::{Attr, OpDesc, Registry};
use crate::tensor::DType;

/// The most nodes that two ranks' conditions are compared by.
const MAX_SOURCES: usize = 256;

/// Collectives whose result is the same on all members.
const REPLICATING: [&str; 11] = [
    "all_gather",
    "all_reduce",
    "broadcast",
    "c_allgather",
    "c_allreduce_avg",
    "c_allreduce_max",
    "c_allreduce_min",
    "c_allreduce_prod",
    "c_allreduce_sum",
    "c_broadcast",
    "mp_allreduce_sum",
];

/// Operators that the registry may lack, and whose results follow from their operands alone.
const DETERMINISTIC: &[&str] = &[
    END_OF_LOOP,
    "all",
    "any",
    "arg_max",
    "argmax",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "ceil",
    "check_finite_and_unscale",
    "elementwise_floordiv",
    "elementwise_mod",
    "floor",
    "floor_divide",
    "increment",
    "isfinite",
    "isfinite_v2",
    "isinf",
    "isinf_v2",
    "isnan",
    "isnan_v2",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "max",
    "memcpy",
    "memcpy_d2h",
    "memcpy_h2d",
    "min",
    "reduce_all",
    "reduce_any",
    "reduce_max",
    "reduce_min",
    "remainder",
    "select_input",
    "share_data",
    "where",
];

/// The built-in operators without a ring whose results may differ between ranks with equal operands.
const NONDETERMINISTIC: [&str; 7] = [
    "coalesce_tensor",
    "dropout",
    "feed",
    "gaussian_random",
    "randint",
    "truncated_gaussian_random",
    "uniform_random",
];

/// Which ranks are sure to hold the same value, of those that compute it in the same way.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// All of them, and the verifier can work it out.
    Fixed,
    Job,
    Ring(u32),
    /// It may differ on each rank.
    Rank,
}

impl Scope {
    /// The scope of a value that is computed from values of these two.
    fn meet(self, other: Self) -> Self {
        match (self, other) {
            (Self::Fixed, narrower) | (narrower, Self::Fixed) => narrower,
            (Self::Job, narrower) | (narrower, Self::Job) => narrower,
            _ if self == other => self,
            _ => Self::Rank,
        }
    }
}

/// What is known of the conditions that a block runs under, its parents' included.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Guard {
    pub(super) scope: Scope,
    /// Equal on two ranks if they compute the conditions in one way, under whatever names.
    pub(super) digest: Option<u64>,
}

struct Node {
    /// Stands for the operator and its attributes.
    label: u64,
    operands: Vec<usize>,
    scope: Scope,
    /// Its dtype, if it is a scalar.
    dtype: Option<DType>,
    /// The node that this is a copy or a negation of, and whether it is negated.
    truth: (usize, bool),
}

/// What the programs do, in order.
enum Event<'a> {
    Set { node: usize, target: &'a str, function: Function, operands: Vec<&'a str> },
    Enter { block: usize, condition: usize },
    Exit,
}

/// What a rank's check knows besides its programs.
pub(super) struct RankContext<'a> {
    /// Whether the user supplies this variable's value.
    pub(super) is_given: &'a dyn Fn(&str) -> bool,
    /// Whether all ranks are in this ring.
    pub(super) spans_job: &'a dyn Fn(u32) -> bool,
}

/// A guard for each block of `flow`, and the code that decides those that communicate. With
/// `startup`, that runs once before, and `flow` any number of times.
pub(super) fn analyse(startup: Option<&Flow>, flow: &Flow, context: &RankContext<'_>) -> (Vec<Guard>, Code) {
    let mut graph = Graph::default();
    let setup = startup.map(|startup| (startup, graph.walk(startup, context)));
    graph.initial = std::mem::take(&mut graph.current);
    graph.entries.clear();
    let events = graph.walk(flow, context);
    for (name, entry) in std::mem::take(&mut graph.entries).into_iter().filter(|_| startup.is_some()) {
        graph.nodes[entry].operands.extend(graph.current.get(name));
    }
    graph.narrow_scopes();

    let (mut guards, mut needed) = (Vec::<Guard>::new(), Vec::new());
    for event in &events {
        let &Event::Enter { block, condition } = event else { continue };
        let (block, scope) = (&flow.blocks[block], graph.nodes[condition].scope);
        let outer =
            block.parent.map_or(Guard { scope: Scope::Fixed, digest: Some(0) }, |parent| guards[parent]);
        let (source, negated) = graph.nodes[condition].truth;
        let kind =
            if let Kind::Branch(when) = block.kind { Kind::Branch(when != negated) } else { block.kind };
        let root = if block.kind == Kind::Loop { condition } else { source };
        let own = (block.communicates && scope != Scope::Rank).then(|| graph.digest(root)).flatten();
        let digest = outer.digest.zip(own).map(|digests| digest((digests, kind)));
        guards.push(Guard { scope: outer.scope.meet(scope), digest });
        needed.extend((block.communicates && scope == Scope::Fixed).then_some(condition));
    }
    let mut slicer = Slicer {
        graph: &graph,
        needed: graph.sources(needed, usize::MAX).unwrap_or_default(),
        variables: IndexSet::new(),
        tested: IndexSet::new(),
    };
    let setup = setup.map(|(startup, events)| slicer.statements(startup, &events, false)).unwrap_or_default();
    let body = slicer.statements(flow, &events, true);
    (guards, Code { setup, body, variables: slicer.variables.len() })
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[derive(Default)]
struct Graph<'a> {
    nodes: Vec<Node>,
    current: HashMap<&'a str, usize>,
    /// What the startup program has left.
    initial: HashMap<&'a str, usize>,
    /// The values that a run starts with.
    entries: Vec<(&'a str, usize)>,
    /// By ring id, how many [`REPLICATING`] collectives there have been. That count identifies a result
    /// across ranks.
    collectives: HashMap<u32, usize>,
}

impl<'a> Graph<'a> {
    fn add(&mut self, label: u64, operands: Vec<usize>, scope: Scope, dtype: Option<DType>) -> usize {
        self.nodes.push(Node { label, operands, scope, dtype, truth: (self.nodes.len(), false) });
        self.nodes.len() - 1
    }

    fn local(&mut self) -> usize {
        self.add(0, Vec::new(), Scope::Rank, None)
    }

    /// A node for `first`, or for what is added to its operands later.
    fn join(&mut self, label: impl Hash, first: usize) -> usize {
        self.add(digest(label), vec![first], Scope::Fixed, self.nodes[first].dtype)
    }

    fn read(&mut self, name: &'a str, flow: &Flow, context: &RankContext<'_>) -> usize {
        if let Some(&node) = self.current.get(name) {
            return node;
        }
        let entry = if flow.results.contains(name) {
            self.add(0, Vec::new(), Scope::Fixed, None)
        } else {
            let initial = self.initial.get(name).copied().filter(|_| !(context.is_given)(name));
            let initial = initial.unwrap_or_else(|| self.local());
            let entry = self.join("run", initial);
            self.entries.push((name, entry));
            entry
        };
        self.current.insert(name, entry);
        entry
    }

    fn walk(&mut self, flow: &'a Flow, context: &RankContext<'_>) -> Vec<Event<'a>> {
        let (ops, mut events, mut open) = (&flow.program.ops, Vec::new(), Vec::new());
        let outputs = |op: &'a OpDesc| op.outputs.values().flatten().map(String::as_str);
        // A write to a fused buffer changes its views too.
        let views: HashSet<_> =
            ops.iter().filter(|op| op.name == "coalesce_tensor").flat_map(outputs).collect();
        for (index, op) in ops.iter().enumerate() {
            events.extend(self.operator(op, flow, context, &views));
            match flow.edge(index) {
                Some(Edge::Enter(number)) => {
                    let block = &flow.blocks[number];
                    let written: IndexSet<_> = ops[block.ops.clone()].iter().flat_map(outputs).collect();
                    let mut joins = Vec::new();
                    for name in written {
                        let before = self.read(name, flow, context);
                        let join = self.join(block.kind, before);
                        self.current.extend((block.kind == Kind::Loop).then_some((name, join)));
                        joins.push((name, join));
                    }
                    let condition = match &block.condition {
                        Some(name) => self.read(name, flow, context),
                        None => self.local(),
                    };
                    events.push(Event::Enter { block: number, condition });
                    open.push((condition, joins));
                }
                Some(Edge::Exit(_)) => {
                    let (condition, joins) = open.pop().unwrap_or_default();
                    for (name, join) in joins {
                        let last = self.current.insert(name, join).unwrap_or(join);
                        self.nodes[join].operands.extend([last, condition]);
                        self.nodes[join].dtype = self.nodes[join].dtype.or(self.nodes[last].dtype);
                    }
                    events.push(Event::Exit);
                }
                None => {}
            }
        }
        events
    }

    fn operator(
        &mut self,
        op: &'a OpDesc,
        flow: &Flow,
        context: &RankContext<'_>,
        views: &HashSet<&str>,
    ) -> Option<Event<'a>> {
        let names: Vec<_> = op.inputs.values().flatten().map(String::as_str).collect();
        let mut outputs: Vec<_> = op.outputs.values().flatten().map(String::as_str).collect();
        let (name, def) = (bare_name(op), Registry::builtin().get(bare_name(op)));
        if name.starts_with("c_sync_") || name.starts_with("c_wait_") || ["nop", "depend"].contains(&name) {
            let passed = op.inputs.get("X").map_or(&[][..], Vec::as_slice);
            if passed.iter().eq(&outputs) {
                outputs.clear();
            }
        }
        let mut operands: Vec<_> = names.iter().map(|name| self.read(name, flow, context)).collect();
        let dtypes: Option<Vec<_>> = operands.iter().map(|&node| self.nodes[node].dtype).collect();
        let function = dtypes.filter(|_| outputs.len() == 1).and_then(|dtypes| Function::of(op, &dtypes));
        let (label, scope) = if let Some(function) = function {
            (digest(function), Scope::Fixed)
        } else if REPLICATING.contains(&name) {
            let ring = if let Some(&Attr::Int(id)) = op.attrs.get("ring_id") { id as u32 } else { 0 };
            let count = self.collectives.entry(ring).or_default();
            *count += 1;
            operands.clear();
            (digest((ring, *count)), if (context.spans_job)(ring) { Scope::Job } else { Scope::Ring(ring) })
        } else if let Some(def) = def.filter(|def| !has_ring(def) && !NONDETERMINISTIC.contains(&def.name)) {
            (digest(format!("{name}{:?}", Vec::from_iter(def.attrs_to_state(op)))), Scope::Job)
        } else if DETERMINISTIC.contains(&name) {
            (digest(format!("{name}{:?}", op.attrs)), Scope::Job)
        } else {
            (0, Scope::Rank)
        };
        let (first, mut event) = (operands.first().copied(), None);
        // Results share one node for the operands, which may be as many as they are.
        if outputs.len() > 1 {
            operands = vec![self.add(label, operands, scope, None)];
        }
        for (slot, target) in outputs.into_iter().enumerate() {
            let scope = if views.contains(target) { Scope::Rank } else { scope };
            let node = self.add(digest((label, slot)), operands.clone(), scope, function.map(|f| f.dtype));
            // The operand's dtype is often not known, and has no bearing on this.
            let negates = Function::of(op, &[DType::Bool]).filter(|_| names.len() == 1 && name != "cast");
            if let Some((negates, operand)) = negates.and_then(Function::negates).zip(first) {
                let (source, negated) = self.nodes[operand].truth;
                self.nodes[node].truth = (source, negated != negates);
            }
            self.current.insert(target, node);
            event = function.map(|function| Event::Set { node, target, function, operands: names.clone() });
        }
        event
    }

    /// Makes each node's scope no wider than its operands'. One narrows at most three times.
    fn narrow_scopes(&mut self) {
        let mut users = vec![Vec::new(); self.nodes.len()];
        for (user, node) in self.nodes.iter().enumerate() {
            node.operands.iter().for_each(|&operand| users[operand].push(user));
        }
        let mut changed: Vec<_> = (0..self.nodes.len()).rev().collect();
        while let Some(node) = changed.pop() {
            for &user in &users[node] {
                let scope = self.nodes[user].scope.meet(self.nodes[node].scope);
                if std::mem::replace(&mut self.nodes[user].scope, scope) != scope {
                    changed.push(user);
                }
            }
        }
    }

    /// These nodes and all that they are made from, breadth first; nothing if more than `limit`.
    fn sources(&self, roots: Vec<usize>, limit: usize) -> Option<IndexSet<usize>> {
        let (mut found, mut next) = (IndexSet::<usize>::from_iter(roots), 0);
        while let Some(&node) = found.get_index(next) {
            found.extend(self.nodes[node].operands.iter().take(limit));
            (found.len() < limit && self.nodes[node].operands.len() < limit).then_some(())?;
            next += 1;
        }
        Some(found)
    }

    fn digest(&self, root: usize) -> Option<u64> {
        let sources = self.sources(vec![root], MAX_SOURCES)?;
        let describe = |&node: &usize| {
            let Node { label, operands, .. } = &self.nodes[node];
            (*label, Vec::from_iter(operands.iter().map(|operand| sources.get_index_of(operand))))
        };
        Some(digest(Vec::from_iter(sources.iter().map(describe))))
    }
}

/// Keeps of the programs only what decides their calls. Names become numbers, in order of first
/// use, so that ranks which decide alike get equal code.
struct Slicer<'g, 'a> {
    graph: &'g Graph<'a>,
    needed: IndexSet<usize>,
    variables: IndexSet<&'a str>,
    tested: IndexSet<usize>,
}

impl<'a> Slicer<'_, 'a> {
    fn statements(&mut self, flow: &'a Flow, events: &[Event<'a>], records: bool) -> Vec<Statement> {
        let mut statements = Vec::new();
        // Each open block, with its place in `statements` once something in it is kept.
        let mut open = Vec::<(usize, usize, Option<usize>)>::new();
        for event in events {
            let is_kept = match *event {
                Event::Set { node, .. } => self.needed.contains(&node),
                Event::Enter { block, condition } => {
                    open.push((block, condition, None));
                    records && flow.blocks[block].communicates
                }
                Event::Exit => {
                    if let Some((.., Some(start))) = open.pop() {
                        let last = statements.len();
                        statements.push(Statement::Exit);
                        if let Statement::Enter(test) = &mut statements[start] {
                            test.exit = last;
                        }
                    }
                    false
                }
            };
            for (block, condition, start) in open.iter_mut().filter(|(.., start)| is_kept && start.is_none())
            {
                let (block, node) = (&flow.blocks[*block], &self.graph.nodes[*condition]);
                let fixed = block.condition.as_deref().filter(|_| node.scope == Scope::Fixed);
                *start = Some(statements.len());
                statements.push(Statement::Enter(Test {
                    kind: block.kind,
                    variable: fixed.map(|name| self.variables.insert_full(name).0),
                    value_id: self.tested.insert_full(node.truth.0).0,
                    is_negated: node.truth.1,
                    is_recorded: records && block.communicates,
                    exit: 0,
                }));
            }
            if let (true, Event::Set { target, function, operands, .. }) = (is_kept, event) {
                let operands = operands.iter().map(|name| self.variables.insert_full(name).0).collect();
                let target = self.variables.insert_full(target).0;
                statements.push(Statement::Set { target, function: *function, operands });
            }
        }
        statements
    }
}
