use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::ops::OpDesc;
use crate::tensor::TensorSpec;

/// One rank's static graph: operators that run in order over named variables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Program {
    pub(crate) ops: Vec<OpDesc>,
    pub(crate) variables: BTreeMap<String, Variable>,
    /// What to return when the caller names nothing: the `fetch` key, or the `fetch` operators'
    /// variables by column.
    pub(crate) fetch: Vec<String>,
    /// Each ring's groups of ranks, from the `[rings]` table.
    pub(crate) rings: BTreeMap<u32, Vec<Vec<usize>>>,
    /// What printing lost, if it was read from `str(program)`. It can then be checked, but not run.
    pub(crate) lost_in_print: Option<&'static str>,
}

/// What a program declares about a variable.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Variable {
    /// Absent unless it is a dense tensor of one of our dtypes.
    pub(crate) spec: Option<TensorSpec>,
    /// It keeps its value from one run to the next.
    pub(crate) persistable: bool,
}

impl Program {
    /// A program with no operators.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares an input. If the program overwrites it, it must be fed before each run.
    pub fn declare_input(&mut self, name: impl Into<String>, spec: TensorSpec) -> &mut Self {
        self.variables.insert(name.into(), Variable { spec: Some(spec), persistable: false });
        self
    }

    /// Declares a persistable input, which carries its value from one run to the next.
    pub fn declare_parameter(&mut self, name: impl Into<String>, spec: TensorSpec) -> &mut Self {
        self.variables.insert(name.into(), Variable { spec: Some(spec), persistable: true });
        self
    }

    /// The variables that the file names as its results.
    pub fn default_fetch(&self) -> &[String] {
        &self.fetch
    }

    /// The variables that this startup program writes, and that `main` reads or is asked for.
    pub(crate) fn hands_on_to(&self, main: &Program, fetch: &[String]) -> Vec<String> {
        let read: HashSet<_> =
            main.ops.iter().flat_map(|op| op.inputs.values().flatten()).chain(fetch).collect();
        let written = self.ops.iter().flat_map(|op| op.outputs.values().flatten());
        written.filter(|name| read.contains(name)).collect::<BTreeSet<_>>().into_iter().cloned().collect()
    }

    /// Appends an operator.
    pub fn push(&mut self, op: OpDesc) -> &mut Self {
        self.ops.push(op);
        self
    }

    /// Declares a ring; each rank joins the group that holds it, in the order given.
    pub fn declare_ring(&mut self, id: u32, groups: Vec<Vec<usize>>) -> &mut Self {
        self.rings.insert(id, groups);
        self
    }
}
