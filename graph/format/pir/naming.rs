//! Naming a PIR program's variables, which has to wait until every write to them is known.

use std::collections::{BTreeMap, HashMap};

use crate::error::{Result, ensure};
use crate::graph::format::limits::NameBudget;
use crate::graph::program::{Program, Variable};
use crate::ops::{Attr, OpDesc};
use crate::tensor::TensorSpec;

/// A variable, which stands for one value and for what in-place operators make of it.
#[derive(Default)]
pub(super) struct Storage {
    name: String,
    /// Its name is one that the file gave, and cannot change.
    is_named: bool,
    pub variable: Variable,
    /// Its present contents, where they can be folded into an attribute.
    pub constant: Option<Attr>,
    pub is_read: bool,
    /// The number of steps up to the last that writes it.
    written_until: usize,
}

impl Storage {
    pub(super) fn new(name: String, spec: Option<TensorSpec>) -> Self {
        Self { name, variable: Variable { spec, persistable: false }, ..Self::default() }
    }
}

/// Slots, with indices into [`Draft::storage`].
type Slots = Vec<(&'static str, Vec<usize>)>;

pub(super) struct Call {
    pub desc: OpDesc,
    pub inputs: Slots,
    pub outputs: Slots,
}

/// Makes what a variable holds at this point available under a name.
pub(super) struct Publication {
    pub storage: usize,
    pub name: String,
    /// Its place among the fetched results. Without one, it sets a persistable variable.
    pub column: Option<i64>,
}

pub(super) enum Step {
    Call(Call),
    /// A call that only makes this constant, and is left out if all its uses were folded.
    Constant(Call, usize),
    Publish(Publication),
    /// Control flow, whose blocks follow.
    Open(Call),
    /// Starts the next block of the innermost open call.
    Block,
    Close,
}

#[derive(Default)]
pub(super) struct Draft {
    pub storage: Vec<Storage>,
    pub steps: Vec<Step>,
    named: HashMap<String, usize>,
}

impl Draft {
    pub(super) fn add(&mut self, storage: Storage) -> usize {
        self.storage.push(storage);
        self.storage.len() - 1
    }

    /// The variable of this name, which is declared if it is new.
    pub(super) fn input(&mut self, name: String, variable: Variable) -> usize {
        self.named.get(&name).copied().unwrap_or_else(|| {
            let index = self.add(Storage { variable, ..Storage::default() });
            self.give_name(index, name);
            index
        })
    }

    fn give_name(&mut self, index: usize, name: String) {
        self.named.insert(name.clone(), index);
        (self.storage[index].name, self.storage[index].is_named) = (name, true);
    }

    /// Appends a call; `constant` is what its first result holds, if that is known.
    pub(super) fn push(&mut self, call: Call, constant: Option<Attr>) {
        members(&call.inputs).for_each(|index| self.storage[index].is_read = true);
        for index in members(&call.outputs) {
            (self.storage[index].constant, self.storage[index].written_until) = (None, self.steps.len() + 1);
        }
        let result = members(&call.outputs).next().filter(|_| constant.is_some());
        self.steps.push(match result {
            Some(index) => {
                self.storage[index].constant = constant;
                Step::Constant(call, index)
            }
            None => Step::Call(call),
        });
    }

    pub(super) fn into_program(mut self) -> Result<Program> {
        let (mut calls, mut last_calls, mut fetch) = (Vec::new(), Vec::new(), Vec::new());
        for (position, step) in std::mem::take(&mut self.steps).into_iter().enumerate() {
            match step {
                Step::Constant(_, index) if !self.storage[index].is_read => {}
                Step::Publish(publication) => {
                    fetch.extend(publication.column.map(|column| (column, publication.name.clone())));
                    self.publish(publication, position, &mut calls, &mut last_calls)?;
                }
                step => calls.push(step),
            }
        }
        let mut program = Program::new();
        fetch.sort_by_key(|&(column, _)| column);
        program.fetch = fetch.into_iter().map(|(_, name)| name).collect();
        let mut budget = NameBudget::default();
        let mut open = Vec::<OpDesc>::new();
        for step in calls.into_iter().chain(last_calls) {
            let finished = match step {
                Step::Call(call) | Step::Constant(call, _) => Some(self.describe(call, &mut budget)?),
                Step::Open(call) => {
                    open.push(self.describe(call, &mut budget)?);
                    None
                }
                Step::Block => {
                    open.last_mut().into_iter().for_each(|op| op.blocks.push(Vec::new()));
                    None
                }
                Step::Close => open.pop(),
                Step::Publish(_) => None,
            };
            open.last_mut().and_then(|op| op.blocks.last_mut()).unwrap_or(&mut program.ops).extend(finished);
        }
        for Storage { name, variable, .. } in self.storage {
            ensure!(!program.variables.contains_key(&name), "two values are named `{name}`");
            program.variables.insert(name, variable);
        }
        Ok(program)
    }

    /// Renames the variable where that is safe, and copies it otherwise.
    fn publish(
        &mut self,
        what: Publication,
        position: usize,
        calls: &mut Vec<Step>,
        last_calls: &mut Vec<Step>,
    ) -> Result<()> {
        let Publication { storage: source, name, column } = what;
        let is_final = self.storage[source].written_until <= position;
        let spec = self.storage[source].variable.spec;
        let target = match self.named.get(&name).copied() {
            Some(target) if target == source && (is_final || column.is_none()) => target,
            // The name's owner may be in use until the program ends.
            Some(target) if column.is_some() => {
                ensure!(
                    !self.storage[target].variable.persistable,
                    "`{name}` names both a parameter and a fetched result that differs from it"
                );
                let kept = self.add(Storage::new(format!("%fetch{position}"), spec));
                calls.push(Step::Call(assign(source, kept)));
                last_calls.push(Step::Call(assign(kept, target)));
                target
            }
            None if is_final && !self.storage[source].is_named => {
                self.give_name(source, name);
                source
            }
            _ => {
                let target = self.input(name, Variable { spec, persistable: false });
                calls.push(Step::Call(assign(source, target)));
                target
            }
        };
        self.storage[target].variable.persistable |= column.is_none();
        Ok(())
    }

    fn describe(&self, Call { desc, inputs, outputs }: Call, budget: &mut NameBudget) -> Result<OpDesc> {
        Ok(OpDesc { inputs: self.spell(inputs, budget)?, outputs: self.spell(outputs, budget)?, ..desc })
    }

    fn spell(&self, slots: Slots, budget: &mut NameBudget) -> Result<BTreeMap<String, Vec<String>>> {
        members(&slots).try_for_each(|index| budget.spend(&self.storage[index].name))?;
        let names =
            |indices: Vec<usize>| indices.into_iter().map(|index| self.storage[index].name.clone()).collect();
        let filled = slots.into_iter().filter(|(_, indices)| !indices.is_empty());
        Ok(filled.map(|(slot, indices)| (slot.to_owned(), names(indices))).collect())
    }
}

fn members(slots: &Slots) -> impl Iterator<Item = usize> {
    slots.iter().flat_map(|(_, indices)| indices).copied()
}

pub(super) fn assign(from: usize, to: usize) -> Call {
    let desc = OpDesc { from_paddle: true, ..OpDesc::new("assign") };
    Call { desc, inputs: vec![("X", vec![from])], outputs: vec![("Out", vec![to])] }
}
