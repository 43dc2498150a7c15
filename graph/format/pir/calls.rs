//! Restates a PIR operator as a call to the registry's operator that does the same.

use super::json::Op;
use super::signatures::{self, Signature};
use super::{Translator, Value, naming};
use crate::ops::{Attr, OpDesc};
use crate::tensor::{Shape, TensorSpec};

/// What a dtype attribute holds where the input decides.
const UNSET_DTYPE: &str = "Undefined(ALL_DTYPE)";

impl Translator {
    /// The call to a registry's operator that does the same, if there is one.
    pub(super) fn in_our_terms(
        &self,
        signature: Signature,
        desc: &OpDesc,
        operands: &[Value],
        results: &[Value],
    ) -> Option<naming::Call> {
        if operands.len() > signature.operands.len() || results.len() > signature.results.len() {
            return None;
        }
        let mut desc = OpDesc { name: signature.name.to_owned(), ..desc.clone() };
        let mut inputs = Vec::new();
        for (&slot, operand) in signature.operands.iter().zip(operands) {
            let constant = operand.first().and_then(|&storage| self.draft.storage[storage].constant.clone());
            match (slot.strip_prefix('='), constant) {
                _ if slot == signatures::UNREAD || operand.is_empty() => {}
                (None, _) => inputs.push((slot, operand.clone())),
                (Some(name), Some(constant)) => desc = desc.attr(name, constant),
                (Some("scale"), None) => inputs.push(("ScaleTensor", operand.clone())),
                (Some(_), None) => return None,
            }
        }
        for &(theirs, ours) in signatures::renamed_attributes(signature.name) {
            let value = desc.attrs.remove(theirs).filter(|value| *value != Attr::from(UNSET_DTYPE));
            desc.attrs.extend(value.map(|value| (ours.to_owned(), value)));
        }
        let result = self.spec(results.first());
        let known_result = result.filter(|spec| spec.shape.is_known());
        if signature.name == "fill_any_like" && known_result.is_some() {
            (desc.name, inputs) = ("fill_constant".to_owned(), Vec::new());
        }
        match desc.name.as_str() {
            "fill_any_like" => desc = desc.attr("dtype", result?.dtype.name()),
            "fill_constant" | "assign_value" => {
                let spec = known_result?;
                let dims: Vec<_> = spec.shape.dims().iter().map(|&dim| dim as i64).collect();
                desc = desc.attr("shape", dims).attr("dtype", spec.dtype.name());
            }
            "reduce_mean" | "reduce_mean_grad" | "reduce_sum" | "reduce_sum_grad" => {
                let axes = if let Some(Attr::List(axes)) = desc.attrs.get("dim") { axes.len() } else { 1 };
                let rank = self.spec(operands.first())?.shape.dims().len();
                desc = desc.attr("reduce_all", axes == 0 || axes >= rank);
            }
            _ => {}
        }
        let outputs = signature.results.iter().copied().zip(results.iter().cloned()).collect();
        Some(naming::Call { desc, inputs, outputs })
    }
}

/// The value of an operator's result, if it is a number or a short list that can be an attribute.
pub(super) fn constant(op: &Op, spec: TensorSpec) -> Option<Attr> {
    match (op.name(), op.attribute("value")?) {
        ("full_int_array", Attr::List(values)) => {
            let integers = values.iter().all(|value| matches!(value, Attr::Int(_)));
            (integers && values.len() <= Shape::MAX_DIMS).then_some(Attr::List(values))
        }
        ("full", Attr::Float(value)) if spec.shape.numel() == Some(1) => {
            let stored = spec.dtype.round(value).ok()?;
            Some(if spec.dtype.is_float() { Attr::Float(stored) } else { Attr::Int(stored as i64) })
        }
        _ => None,
    }
}
