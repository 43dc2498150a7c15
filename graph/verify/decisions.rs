//! Runs the part of a program that decides which of its blocks run, and how often.

use std::collections::HashMap;

use super::flow::Kind;
use super::scalars::Function;

/// The passes of a loop whose count cannot be worked out. The second meets what the first leaves.
const ASSUMED_PASSES: usize = 2;

#[derive(Default, PartialEq, Eq, Hash)]
pub(super) struct Code {
    /// From the startup program.
    pub(super) setup: Vec<Statement>,
    pub(super) body: Vec<Statement>,
    pub(super) variables: usize,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Statement {
    Set { target: usize, function: Function, operands: Vec<usize> },
    Enter(Test),
    Exit,
}

/// The start of a block.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Test {
    pub(super) kind: Kind,
    /// The condition, if it can be worked out.
    pub(super) variable: Option<usize>,
    /// Equal for tests of the same value, which are assumed to come out alike.
    pub(super) value_id: usize,
    pub(super) is_negated: bool,
    /// Whether the block communicates, and so is in the rank's script.
    pub(super) is_recorded: bool,
    /// The place of its [`Statement::Exit`].
    pub(super) exit: usize,
}

impl Code {
    pub(super) fn recorded_tests(&self) -> impl Iterator<Item = &Test> {
        self.body.iter().filter_map(|statement| match statement {
            Statement::Enter(test) if test.is_recorded => Some(test),
            _ => None,
        })
    }

    /// How deep the blocks nest whose tests `count`.
    pub(super) fn depth(&self, counts: impl Fn(&Test) -> bool) -> usize {
        let (mut open, mut deepest) = (vec![0], 0);
        for statement in self.setup.iter().chain(&self.body) {
            match statement {
                Statement::Enter(test) => open.push(open[open.len() - 1] + usize::from(counts(test))),
                Statement::Exit => deepest = deepest.max(open.pop().unwrap_or(0)),
                Statement::Set { .. } => {}
            }
        }
        deepest
    }
}

/// How all ranks treat what cannot be worked out.
#[derive(Clone, Copy)]
pub(super) struct Assumptions {
    /// Bit `n` is set if conditions within `n` assumed branches are false. The last of `levels`
    /// bits serves for deeper ones too.
    pub(super) false_levels: usize,
    pub(super) levels: usize,
    /// Whether even the branches, and the loops, that can be worked out are assumed.
    pub(super) all_branches: bool,
    pub(super) all_loops: bool,
    pub(super) max_passes: usize,
}

impl Assumptions {
    pub(super) fn covers(&self, test: &Test) -> bool {
        let all = if test.kind == Kind::Loop { self.all_loops } else { self.all_branches };
        test.variable.is_none() || (all && test.is_recorded)
    }
}

/// One rank's way through its blocks.
#[derive(Default)]
pub(super) struct Run {
    /// For the recorded blocks: at each start whether it is entered, and at a loop's end whether it repeats.
    pub(super) path: Vec<bool>,
    /// A loop was left at the limit of passes.
    pub(super) is_cut_short: bool,
    /// A loop was left that nothing ends.
    pub(super) is_endless: bool,
    pub(super) statements: usize,
    assumed: HashMap<usize, bool>,
}

impl Run {
    pub(super) fn new(statements: &[Statement], values: &mut [f64], assumptions: &Assumptions) -> Self {
        let mut run = Self::default();
        run.block(statements, 0, 0, values, assumptions);
        run
    }

    /// Runs from `at` to the end of its block. `level` counts the assumed branches around that.
    fn block(
        &mut self,
        code: &[Statement],
        mut at: usize,
        level: usize,
        values: &mut [f64],
        assume: &Assumptions,
    ) {
        loop {
            self.statements += 1;
            match code.get(at) {
                Some(Statement::Set { target, function, operands }) => {
                    values[*target] = function.apply(|index| Some(values[*operands.get(index)?]));
                }
                Some(Statement::Enter(test)) => {
                    let is_assumed_branch = matches!(test.kind, Kind::Branch(_)) && assume.covers(test);
                    let inside = &code[at + 1..test.exit];
                    for passes in 0.. {
                        let enters = self.decide(test, (level, passes), inside, values, assume);
                        self.path.extend(test.is_recorded.then_some(enters));
                        if enters {
                            self.block(code, at + 1, level + usize::from(is_assumed_branch), values, assume);
                        }
                        if !enters || test.kind != Kind::Loop {
                            break;
                        }
                    }
                    at = test.exit;
                }
                Some(Statement::Exit) | None => return,
            }
            at += 1;
        }
    }

    fn decide(
        &mut self,
        test: &Test,
        (level, passes): (usize, usize),
        inside: &[Statement],
        values: &[f64],
        assume: &Assumptions,
    ) -> bool {
        let known = test.variable.filter(|_| !assume.covers(test)).map(|variable| values[variable] != 0.0);
        let assumed = assume.false_levels >> level.min(assume.levels - 1) & 1 == 0;
        match (test.kind, known) {
            (Kind::Other, _) => true,
            (Kind::Branch(when), Some(value)) => value == when,
            (Kind::Branch(when), None) => {
                (*self.assumed.entry(test.value_id).or_insert(assumed) != test.is_negated) == when
            }
            (Kind::Loop, None) if assume.false_levels == 0 => passes < ASSUMED_PASSES.min(assume.max_passes),
            (Kind::Loop, None) => passes == 0,
            (Kind::Loop, Some(false)) => false,
            (Kind::Loop, Some(true)) => {
                let sets_it = |statement: &Statement| matches!(*statement, Statement::Set { target, .. } if Some(target) == test.variable);
                let is_endless = passes == ASSUMED_PASSES && !inside.iter().any(sets_it);
                let is_cut_short = !is_endless && passes == assume.max_passes;
                self.is_endless |= is_endless;
                self.is_cut_short |= is_cut_short;
                !is_endless && !is_cut_short
            }
        }
    }
}
