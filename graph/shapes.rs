//! What can be told of a program's variables and calls without running it.

use super::lower::{Lowered, Step, filled};
use crate::error::Result;
use crate::ops::{Attr, Inference, PerTensor, Traffic};
use crate::tensor::{DType, Shape, TensorSpec};

/// What is known of a variable.
#[derive(Clone, Copy)]
pub(super) struct Value {
    pub(super) spec: TensorSpec,
    /// False if `spec` only stands in for one that nothing states.
    pub(super) trusted: bool,
}

impl Value {
    pub(super) fn declared(spec: Option<TensorSpec>) -> Self {
        Self {
            spec: spec.unwrap_or(TensorSpec::new(DType::F32, Shape::flat(Shape::UNKNOWN))),
            trusted: spec.is_some(),
        }
    }
}

/// Every variable's value after the steps so far.
pub(super) struct Shapes<'a> {
    pub(super) lowered: &'a Lowered,
    pub(super) values: Vec<Value>,
    /// Those of the last step that made calls.
    pub(super) settings: Vec<(&'static str, Attr)>,
}

impl<'a> Shapes<'a> {
    pub(super) fn new(lowered: &'a Lowered, values: Vec<Value>) -> Self {
        Self { lowered, values, settings: Vec::new() }
    }

    /// Sets a step's outputs and returns its calls. `geometry` is that of its ring.
    ///
    /// An opaque step returns nothing, as does a `lenient` one whose operator refuses its inputs.
    /// Their outputs are as declared.
    pub(super) fn infer(
        &mut self,
        step: &Step,
        geometry: Option<(usize, usize)>,
        lenient: bool,
    ) -> Result<Option<Vec<Traffic>>> {
        let Some(op) = &step.op else { return Ok(self.skip(step)) };
        let inputs: PerTensor<_> =
            step.inputs.iter().map(|input| input.map(|variable| self.values[variable].spec)).collect();
        let trusted = step.inputs.iter().flatten().all(|&variable| self.values[variable].trusted);
        let mut cx = Inference::new(&op.def, &inputs, geometry, self.lowered.declared_output(step));
        let fills_outputs = |cx: &Inference<'_>| {
            filled(&step.outputs).try_for_each(|(slot, _)| op.stated_output(cx, slot).map(drop))
        };
        match op.infer(&mut cx).and_then(|()| fills_outputs(&cx)) {
            Err(_) if lenient => return Ok(self.skip(step)),
            Err(cause) if trusted => return Err(cause),
            _ => {}
        }
        for (variable, spec) in
            step.outputs.iter().zip(&cx.outputs).filter_map(|(variable, spec)| Some(((*variable)?, spec)))
        {
            self.values[variable] =
                Value { trusted: trusted && !cx.guessed && spec.is_some(), ..Value::declared(*spec) };
        }
        let mut traffic = op.operator.traffic(&cx)?;
        for call in traffic.iter_mut().filter(|_| !trusted) {
            (call.dtype, call.count) = (None, None);
        }
        if !traffic.is_empty() {
            self.settings = op.operator.settings(&cx);
        }
        Ok(Some(traffic))
    }

    fn skip(&mut self, step: &Step) -> Option<Vec<Traffic>> {
        for &variable in step.outputs.iter().flatten() {
            self.values[variable] = Value::declared(self.lowered.variables[variable].declared.spec);
        }
        None
    }
}
