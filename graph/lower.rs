//! Turns a program's names into numbers and built operators, for the plan and the verifier.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Program;
use super::program::Variable;
use super::site::Site;
use super::support::may_be_opaque;
use crate::error::{Result, ensure, error};
use crate::kernels::Reduction;
use crate::ops::{Coalesce, NO_VARIABLE, Op, PerTensor, Registry, RingUse, Role};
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
    /// It may leave elements of its first output, which nothing has written before, so that starts as zeros.
    pub(super) clears_output: bool,
}

impl Step {
    /// Its operator, if that is a `T`.
    pub(super) fn operator<T: Any>(&self) -> Option<&T> {
        (&*self.op.as_ref()?.operator as &dyn Any).downcast_ref()
    }

    /// The input and output slots that hold one variable, where the operator can overwrite that.
    pub(super) fn in_place(&self) -> impl Iterator<Item = (usize, usize)> {
        self.op.iter().flat_map(|op| &op.def.in_place).copied().filter(|&(input, output)| {
            let variable = self.outputs[output];
            let readers = self.inputs.iter().filter(|&&input| input == variable).count();
            variable.is_some() && self.inputs[input] == variable && readers == 1
        })
    }

    /// Whether elements of its first output may keep the values that they had.
    pub(super) fn may_leave_output(&self) -> bool {
        self.op.as_ref().is_some_and(|op| op.def.may_leave_output(|input| self.inputs[input].is_some()))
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
    /// For a fused buffer, the variables that are views of it.
    pub(super) views: Vec<usize>,
    pub(super) is_view: bool,
}

impl Slot {
    /// Whether other variables have some of its memory.
    pub(super) fn is_aliased(&self) -> bool {
        self.is_view || !self.views.is_empty()
    }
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
                        let pushed = Arc::clone(&site);
                        lowered.push(program, pushed, Some(op.clone()), binding.inputs, binding.outputs);
                        lowered.note_views().map_err(|cause| cause.within(&site))?;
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
        let mut step =
            Step { site, ring, op, inputs, outputs, named_output: None, bucket: None, clears_output: false };
        let overwrites: PerTensor<_> = step.in_place().map(|(_, output)| output).collect();
        let keeps_variables = step.op.as_ref().is_none_or(|op| op.def.role == Role::Views);
        step.clears_output = step.may_leave_output()
            && step.outputs[0].map(|output| &self.variables[output]).is_some_and(|variable| {
                !variable.is_written && !variable.is_input && !variable.declared.persistable
            });
        for (slot, output) in step.outputs.iter_mut().enumerate() {
            let Some(variable) = output else { continue };
            let known @ Slot { name, declared, .. } = &self.variables[*variable];
            // A result that cannot overwrite the operand of its name becomes a variable of its own.
            if !keeps_variables
                && !known.is_aliased()
                && !declared.persistable
                && !overwrites.contains(&slot)
                && step.inputs.contains(&Some(*variable))
            {
                *variable = self.add(name.clone(), declared.clone());
            }
            self.variables[*variable].is_written = true;
        }
        step.named_output = step.outputs.first().copied().flatten();
        self.steps.push(step);
    }

    /// Records the views that the last step makes, and checks that its outputs lie apart.
    fn note_views(&mut self) -> Result<()> {
        let Self { steps, variables, .. } = self;
        let Some(step) = steps.last() else { return Ok(()) };
        let mut outputs = step.outputs.iter().flatten().copied();
        if step.operator::<Coalesce>().is_none() {
            let holder = outputs.clone().find(|&output| {
                let views = &variables[output].views;
                !views.is_empty() && outputs.clone().any(|other| views.contains(&other))
            });
            return holder.map_or(Ok(()), |holder| {
                Err(error!(Invalid, "it writes both `{}` and a view of that", variables[holder].name))
            });
        }
        let Some(fused) = outputs.next() else { return Ok(()) };
        let nested = outputs.clone().find(|&view| !variables[view].views.is_empty());
        if let Some(nested) = nested.or(variables[fused].is_view.then_some(fused)) {
            let name = &variables[nested].name;
            return Err(error!(Invalid, "`{name}` cannot be both a fused buffer and a view of another"));
        }
        ensure!(!step.inputs.contains(&Some(fused)), "FusedOutput is one of its own inputs");
        outputs.clone().for_each(|view| variables[view].is_view = true);
        variables[fused].views.extend(outputs);
        Ok(())
    }

    /// The variables in `slots`, and the views of those. Two steps use the same memory if these meet.
    pub(super) fn touched<'a>(&'a self, slots: &'a [Option<usize>]) -> impl Iterator<Item = usize> + Clone {
        let with_views = |variable: &'a usize| [variable].into_iter().chain(&self.variables[*variable].views);
        slots.iter().flatten().flat_map(with_views).copied()
    }

    /// Whether a step reads any of the memory of this variable.
    pub(super) fn reads(&self, step: &Step, variable: usize) -> bool {
        let views = &self.variables[variable].views;
        self.touched(&step.inputs).any(|input| input == variable || views.contains(&input))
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
    slots.values().flatten().map(|name| Some(name.as_str()).filter(|&name| name != NO_VARIABLE)).collect()
}
