//! Paddle 3's PIR programs. Their operators make numbered values, which become our variables.

mod calls;
mod control_flow;
mod json;
mod naming;
mod signatures;

use std::collections::HashMap;

use json::Op;
use naming::{Draft, Publication, Step, Storage};

use super::limits::{self, NameBudget};
use crate::error::{Result, ensure, error};
use crate::graph::program::{Program, Variable};
use crate::graph::support::has_ring;
use crate::ops::{Attr, OpDesc, Registry};
use crate::tensor::TensorSpec;

pub(super) fn parse(bytes: Vec<u8>) -> Result<Program> {
    let ops = json::read(&bytes)?;
    drop(bytes);
    let mut translator = Translator::default();
    for (index, op) in ops.into_iter().enumerate() {
        translator.translate_at(index, &op)?;
    }
    translator.draft.into_program()
}

/// Indices into [`Draft::storage`]: one for a tensor, any number for a vector, none if absent.
type Value = Vec<usize>;

#[derive(Default)]
struct Translator {
    draft: Draft,
    values: HashMap<i64, Value>,
    budget: NameBudget,
    operators: usize,
}

impl Translator {
    /// Translates the operator with this index in its block.
    fn translate_at(&mut self, index: usize, op: &Op) -> Result<()> {
        self.operators += 1;
        limits::check_operators(self.operators)?;
        self.translate(op).map_err(|error| error.within(format_args!("operator {index} ({})", op.name())))
    }

    fn operands(&mut self, op: &Op) -> Result<Vec<Value>> {
        op.operands.iter().map(|operand| self.value(operand.id)).collect()
    }

    fn translate(&mut self, op: &Op) -> Result<()> {
        let operands = self.operands(op)?;
        let text = |value: Option<Attr>| match value {
            Some(Attr::Str(name)) => Ok(name),
            _ => Err(error!(Invalid, "it has no name")),
        };
        let name = |key| text(op.attribute(key));
        // Dialect 0's `split` takes a vector apart; dialect 1's is an operator on tensors.
        match op.kind.as_str() {
            "p" => self.input(op, text(op.attrs.get(3).and_then(json::Data::scalar))?, true),
            "0.parameter" => self.input(op, name("parameter_name")?, true),
            "1.data" | "1.feed" => self.input(op, name("name")?, op.result_is_persistable()),
            "1.fetch" => {
                let column = if let Some(Attr::Int(column)) = op.attribute("col") { column } else { 0 };
                self.publish(op, &operands, name("name")?, Some(column))
            }
            "0.set_parameter" => self.publish(op, &operands, name("parameter_name")?, None),
            "0.shadow_output" => self.publish(op, &operands, name("output_name")?, None),
            "0.combine" => self.alias(op, vec![operands.concat()]),
            "0.split" => self.alias(op, operands.concat().into_iter().map(|member| vec![member]).collect()),
            _ if !op.regions.is_empty() => self.control_flow(op, &operands),
            _ => self.operator(op, &operands),
        }
    }

    fn value(&mut self, id: i64) -> Result<Value> {
        if id == 0 {
            return Ok(Value::new());
        }
        let value =
            self.values.get(&id).ok_or_else(|| error!(Invalid, "no earlier operator makes value %{id}"))?;
        value.iter().try_for_each(|_| self.budget.spend(""))?;
        Ok(value.clone())
    }

    fn define(&mut self, id: i64, value: Value) -> Result<()> {
        ensure!(self.values.insert(id, value).is_none(), "value %{id} is made twice");
        Ok(())
    }

    /// Makes an operator's results other ids for existing values.
    fn alias(&mut self, op: &Op, values: Vec<Value>) -> Result<()> {
        op.results().zip(values).try_for_each(|((id, _), value)| self.define(id, value))
    }

    fn input(&mut self, op: &Op, name: String, persistable: bool) -> Result<()> {
        let (id, declared) = op.results().next().ok_or_else(|| error!(Invalid, "it has no result"))?;
        let storage = self.draft.input(name, Variable { spec: declared.spec()?, persistable });
        self.define(id, vec![storage])
    }

    fn publish(&mut self, op: &Op, operands: &[Value], name: String, column: Option<i64>) -> Result<()> {
        let &[storage] = &operands.concat()[..] else {
            return Err(error!(Invalid, "`{name}` is not one tensor"));
        };
        self.draft.storage[storage].is_read = true;
        self.draft.steps.push(Step::Publish(Publication { storage, name, column }));
        self.alias(op, vec![vec![storage]])
    }

    fn operator(&mut self, op: &Op, operands: &[Value]) -> Result<()> {
        let results = self.results(op, operands)?;
        let mut desc = OpDesc { from_paddle: true, ..OpDesc::new(op.name()) };
        let attrs = op.attributes().filter(|(name, _)| *name != "struct_name" && !name.starts_with("op_"));
        desc.attrs =
            attrs.map(|(name, value)| (signatures::attribute_name(name).to_owned(), value)).collect();

        let signature = signatures::find(op.name());
        let known = signature.and_then(|signature| self.in_our_terms(signature, &desc, operands, &results));
        let call = known.unwrap_or_else(|| {
            // Paddle 2's collectives have one form in both.
            let is_ours = Registry::builtin().get(op.name()).is_some_and(|def| !has_ring(def));
            if signature.is_some() || (is_ours && !op.name().starts_with("c_")) {
                // A form that the registry's operator of this name would misread.
                desc.name.insert_str(0, "pd_op.");
            }
            naming::Call {
                desc,
                inputs: vec![("X", operands.concat())],
                outputs: vec![("Out", results.concat())],
            }
        });
        let constant = self.spec(results.first()).and_then(|spec| calls::constant(op, spec));
        self.draft.push(call, constant);
        Ok(())
    }

    fn results(&mut self, op: &Op, operands: &[Value]) -> Result<Vec<Value>> {
        let mut results = Vec::new();
        for (result, (id, declared)) in op.results().enumerate() {
            let members = declared.members();
            limits::check_variables(self.draft.storage.len() + members.len())?;
            let specs = members.iter().map(json::Data::spec).collect::<Result<Vec<_>>>()?;
            let overwritten =
                signatures::overwritten_operand(op.name(), result).and_then(|index| operands.get(index));
            let value = match overwritten.filter(|operand| !operand.is_empty()) {
                // `reshape_` and its like declare another shape, which needs a variable of its own.
                Some(operand) if self.fits(operand, &specs) => operand.clone(),
                _ => {
                    let mut value = Value::new();
                    for (index, &spec) in specs.iter().enumerate() {
                        let name =
                            if members.len() == 1 { format!("%{id}") } else { format!("%{id}.{index}") };
                        value.push(self.draft.add(Storage::new(name, spec)));
                    }
                    value
                }
            };
            self.define(id, value.clone())?;
            results.push(value);
        }
        Ok(results)
    }

    /// Whether a result declares no specs, or those of this value's members.
    fn fits(&self, value: &Value, declared: &[Option<TensorSpec>]) -> bool {
        let specs = value.iter().map(|&member| self.draft.storage[member].variable.spec);
        declared.iter().all(Option::is_none) || specs.eq(declared.iter().copied())
    }

    fn spec(&self, value: Option<&Value>) -> Option<TensorSpec> {
        self.draft.storage[*value?.first()?].variable.spec
    }
}
