//! Operators by name.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use lazy_static::lazy_static;

use super::def::{Role, Slot};
use super::{Attrs, MAX_SLOTS, Op, OpDef, OpDesc};
use crate::error::{Error, Result, ensure, error, list, suggestion};
use crate::monitor::Label;

/// In a list, Paddle's name for a gradient that nothing needs.
pub(crate) const NO_VARIABLE: &str = "@EMPTY@";

lazy_static! {
    static ref BUILTIN: Registry = Registry(super::builtin().map(|def| (def.name, Arc::new(def))).collect());
}

/// A table of operator types. Clone the built-in one to add your own.
#[derive(Clone)]
pub struct Registry(BTreeMap<&'static str, Arc<OpDef>>);

impl Registry {
    /// The operators that come with this crate.
    pub fn builtin() -> &'static Self {
        &BUILTIN
    }

    /// Adds an operator type under a name that is not taken.
    pub fn register(&mut self, def: OpDef) -> Result<()> {
        let (name, inputs, outputs) = (def.name, def.inputs.len(), def.outputs.len());
        ensure!(!self.0.contains_key(name), "operator `{name}` is already registered");
        ensure!(
            inputs.max(outputs) <= MAX_SLOTS,
            "operator `{name}` has more than {MAX_SLOTS} inputs or outputs"
        );
        ensure!(
            def.in_place.iter().all(|&(input, output)| input < inputs && output < outputs),
            "operator `{name}` works in place on a slot that it lacks"
        );
        self.0.insert(name, Arc::new(def));
        Ok(())
    }

    /// The definition of one operator type.
    pub fn get(&self, name: &str) -> Option<&OpDef> {
        self.0.get(name).map(|def| &**def)
    }

    /// Every definition, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = &OpDef> {
        self.0.values().map(|def| &**def)
    }

    /// Builds an operator from its type and attributes, checking both.
    pub fn create(&self, desc: &OpDesc) -> Result<Op> {
        self.build(desc, None)
            .map_err(|cause| if self.get(&desc.name).is_some() { cause.within(&desc.name) } else { cause })
    }

    /// As [`Registry::create`], for the operator with this index in a program.
    pub(crate) fn build(&self, desc: &OpDesc, index: Option<usize>) -> Result<Op> {
        let def = self.0.get(desc.name.as_str()).ok_or_else(|| self.unknown(&desc.name))?;
        let known = || def.attrs.iter().map(|attr| attr.name);
        if let Some(name) =
            desc.attrs.keys().find(|name| !desc.from_paddle && !known().any(|known| known == *name))
        {
            return Err(error!(Invalid, "unknown attribute `{name}`{}", suggestion(name, known())));
        }
        let operator = (def.build)(&Attrs { def, desc })?;
        Ok(Op { def: Arc::clone(def), operator, label: Label::new(def.name, index) })
    }

    pub(crate) fn unknown(&self, name: &str) -> Error {
        error!(Unavailable, "unknown operator `{name}`{}", suggestion(name, self.0.keys().copied()))
    }
}

#[inline]
pub(super) fn slot_number(side: &str, slots: &[Slot], name: &str) -> Result<usize> {
    slots.iter().position(|slot| slot.name == name).ok_or_else(|| match slots {
        [] => error!(Invalid, "there is no {side} slot `{name}`; the operator has no {side}s"),
        _ => error!(Invalid, "there is no {side} slot `{name}`; the operator has {}", list(slots)),
    })
}

/// The variable in each slot, for one run of an operator.
pub(crate) struct Binding<'d> {
    pub(crate) inputs: Vec<Option<&'d str>>,
    pub(crate) outputs: Vec<Option<&'d str>>,
}

/// One entry for each slot, and then for the rest of a list.
fn spread<'d>(slots: &[Slot], lists: &[&'d [String]]) -> Vec<Option<&'d str>> {
    let mut variables = Vec::with_capacity(slots.len());
    for &names in &lists[..slots.len()] {
        variables.extend(names.is_empty().then_some(None));
        variables.extend(names.iter().map(|name| Some(name.as_str()).filter(|&name| name != NO_VARIABLE)));
    }
    variables
}

impl OpDef {
    /// Checks `desc`'s slots, and returns the runs that it stands for: nearly always one.
    pub(crate) fn bind<'d>(&self, desc: &'d OpDesc) -> Result<Vec<Binding<'d>>> {
        let (inputs, outputs) = (
            self.lists("input", &self.inputs, &desc.inputs)?,
            self.lists("output", &self.outputs, &desc.outputs)?,
        );
        // Only the first slots pair up; what the others name is not touched.
        let nth = |lists: &[&'d [String]], run: usize| {
            let paired = lists.iter().enumerate().map(|(slot, names)| names.get(run).filter(|_| slot == 0));
            paired.map(|name| name.map(String::as_str)).collect()
        };
        let binding = |run| Binding {
            inputs: nth(&inputs[..self.inputs.len()], run),
            outputs: nth(&outputs[..self.outputs.len()], run),
        };
        let bindings: Vec<_> = match self.role {
            Role::Ordinary | Role::Views => {
                // Such inputs only stand for sizes that the attributes give too, and may not exist yet.
                let is_unread = self.role == Role::Views && super::coalesce::states_sizes(desc);
                let inputs = if is_unread { Vec::new() } else { spread(&self.inputs, &inputs) };
                vec![Binding { inputs, outputs: spread(&self.outputs, &outputs) }]
            }
            Role::Marker => Vec::new(),
            Role::Pairwise => {
                let (from, to) = (inputs[0], outputs[0]);
                ensure!(from.len() == to.len(), "it has {} inputs but {} outputs", from.len(), to.len());
                // A variable that passes through under its own name is not touched, so nothing
                // has to wait for it. A run past the lists' end has no tensors.
                let renamed: Vec<_> =
                    (0..from.len()).filter(|&run| from[run] != to[run]).map(binding).collect();
                if renamed.is_empty() { vec![binding(from.len())] } else { renamed }
            }
        };
        for outputs in bindings.iter().map(|binding| &binding.outputs) {
            let mut seen = HashSet::new();
            let repeated = outputs.iter().flatten().find(|&name| outputs.len() > 1 && !seen.insert(name));
            repeated.map_or(Ok(()), |name| Err(error!(Invalid, "`{name}` is in two output slots")))?;
        }
        Ok(bindings)
    }

    fn lists<'d>(
        &self,
        side: &str,
        slots: &[Slot],
        given: &'d BTreeMap<String, Vec<String>>,
    ) -> Result<[&'d [String]; MAX_SLOTS]> {
        let mut lists: [&[String]; MAX_SLOTS] = Default::default();
        for (name, variables) in given.iter().filter(|(_, variables)| !variables.is_empty()) {
            if side == "input" && self.unread.contains(&name.as_str()) {
                continue;
            }
            let slot = slot_number(side, slots, name)?;
            ensure!(
                variables.len() == 1 || slots[slot].is_list || self.role == Role::Pairwise,
                "{side} {name} takes one variable, not {}",
                variables.len()
            );
            lists[slot] = variables;
        }
        let missing =
            slots.iter().zip(&lists).find(|(slot, variables)| !slot.optional && variables.is_empty());
        missing.map_or(Ok(()), |(slot, _)| Err(error!(Invalid, "{side} {} is missing", slot.name)))?;
        Ok(lists)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_give_a_built_in_name_whole_and_mark_a_longer_one_as_cut() {
        for def in Registry::builtin().iter() {
            assert_eq!(Label::new(def.name, Some(3)).to_string(), format!("op 3 ({})", def.name));
        }
        assert_eq!(Label::new(&"é".repeat(17), None).to_string(), "é".repeat(14) + "...");
    }
}
