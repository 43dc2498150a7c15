//! Turns a program's names into numbers and built operators, for the plan and the verifier.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Program;
use super::program::Variable;
use super::site::Site;
use super::support::may_be_opaque;
use crate::error::Result;
use crate::kernels::Reduction;
use crate::ops::{Op, Registry, RingUse};
use crate::tensor::TensorSpec;

/// One run of an operator.
#[derive(Clone)]
pub(super) struct Step {
    pub(super) site: Arc<Site>,
    /// Absent for an operator that we cannot run and that does not communicate.
    pub(super) op: Option<Op>,
    pub(super) ring: Option<RingUse>,
    /// The variable in each slot.
    pub(super) inputs: Vec<Option<usize>>,
    pub(super) outputs: Vec<Option<usize>>,
    /// The variable that the program names as its first output, whatever buffer that ends up in.
    pub(super) named_output: Option<usize>,
    /// Set if it stands for several all-reduces, with an input and an output for each.
    pub(super) bucket: Option<Reduction>,
}

impl Step {
    /// Its operator, if that is a `T`.
    pub(super) fn operator<T: Any>(&self) -> Option<&T> {
        (&*self.op.as_ref()?.operator as &dyn Any).downcast_ref()
    }

    /// The input and output slots that hold one variable, if the operator can overwrite that.
    pub(super) fn in_place(&self) -> Option<(usize, usize)> {
        self.op.as_ref()?.def.in_place.filter(|&(input, output)| {
            let variable = self.outputs[output];
            let readers = self.inputs.iter().filter(|&&input| input == variable).count();
            variable.is_some() && self.inputs[input] == variable && readers == 1
        })
    }
}

/// The slots that hold a variable, with that variable.
pub(super) fn filled(slots: &[Option<usize>]) -> impl Iterator<Item = (usize, usize)> {
    slots.iter().enumerate().filter_map(|(slot, variable)| Some((slot, (*variable)?)))
}

/// A variable, with how the steps use it.
#[derive(Default)]
pub(super) struct Slot {
    pub(super) name: String,
    pub(super) declared: Variable,
    /// It is read before it is written.
    pub(super) is_input: bool,
    pub(super) is_written: bool,
}

#[derive(Default)]
pub(super) struct Lowered {
    pub(super) steps: Vec<Step>,
    pub(super) variables: Vec<Slot>,
    /// The last variable of each name.
    pub(super) numbers: HashMap<String, usize>,
}

/// What to do with an operator that we cannot run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unsupported {
    Refuse,
    /// Keep it as a step without an operator, unless it is one of the `c_*` family.
    Opaque,
}

impl Lowered {
    pub(super) fn new(program: &Program, registry: &Registry, unsupported: Unsupported) -> Result<Self> {
        if unsupported == Unsupported::Refuse {
            program.check_supported(registry)?;
        }
        let mut lowered = Self::default();
        lowered.steps.reserve(program.ops.len());
        lowered.variables.reserve(program.ops.len());
        lowered.numbers.reserve(program.ops.len());
        for (index, desc) in program.ops.iter().enumerate() {
            let built = registry.build(desc, Some(index)).and_then(|op| Ok((op.def.bind(desc)?, op)));
            let site = |variable: Option<&str>| Arc::new(Site::new(index, desc, variable));
            match built {
                Ok((bindings, op)) => {
                    for binding in bindings {
                        let site =
                            site(binding.inputs.iter().chain(&binding.outputs).copied().flatten().next());
                        lowered.push(program, site, Some(op.clone()), binding.inputs, binding.outputs);
                    }
                }
                Err(_) if unsupported == Unsupported::Opaque && may_be_opaque(desc, registry) => {
                    lowered.push(program, site(None), None, names(&desc.inputs), names(&desc.outputs));
                }
                Err(cause) => return Err(cause.within(site(None))),
            }
        }
        Ok(lowered)
    }

    fn push(
        &mut self,
        program: &Program,
        site: Arc<Site>,
        op: Option<Op>,
        inputs: Vec<Option<&str>>,
        outputs: Vec<Option<&str>>,
    ) {
        let inputs = inputs.into_iter().map(|name| Some(self.read(program, name?))).collect();
        let outputs = outputs.into_iter().map(|name| Some(self.number(program, name?))).collect();
        let ring = op.as_ref().and_then(|op| op.operator.ring());
        let mut step = Step { site, ring, op, inputs, outputs, named_output: None, bucket: None };
        let overwrites = step.in_place().map(|(_, output)| output);
        for (slot, output) in step.outputs.iter_mut().enumerate() {
            let Some(variable) = output else { continue };
            let Slot { name, declared, .. } = &self.variables[*variable];
            // A result that cannot overwrite the operand of its name becomes a variable of its own.
            if step.op.is_some()
                && !declared.persistable
                && overwrites != Some(slot)
                && step.inputs.contains(&Some(*variable))
            {
                *variable = self.add(name.clone(), declared.clone());
            }
            self.variables[*variable].is_written = true;
        }
        step.named_output = step.outputs.first().copied().flatten();
        self.steps.push(step);
    }

    /// What the program declares for a step's first output.
    pub(super) fn declared_output(&self, step: &Step) -> Option<TensorSpec> {
        self.variables[step.named_output?].declared.spec
    }

    /// Notes a read of a variable after the steps so far, and returns its number.
    pub(super) fn read(&mut self, program: &Program, name: &str) -> usize {
        let number = self.number(program, name);
        let variable = &mut self.variables[number];
        variable.is_input |= !variable.is_written;
        number
    }

    fn number(&mut self, program: &Program, name: &str) -> usize {
        if let Some(&number) = self.numbers.get(name) {
            return number;
        }
        self.add(name.to_owned(), program.variables.get(name).cloned().unwrap_or_default())
    }

    fn add(&mut self, name: String, declared: Variable) -> usize {
        self.numbers.insert(name.clone(), self.variables.len());
        self.variables.push(Slot { name, declared, ..Slot::default() });
        self.variables.len() - 1
    }
}

fn names(slots: &BTreeMap<String, Vec<String>>) -> Vec<Option<&str>> {
    slots.values().flatten().map(|name| Some(name.as_str())).collect()
}
