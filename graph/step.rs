//! Running one step on the executor's variables, on whichever thread.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use arrayvec::ArrayVec;

use super::lower::{Lowered, Step};
use crate::device::AllocatorKind;
use crate::error::{Result, error};
use crate::ops::{Args, Inference, MAX_SLOTS, Op, OpContext, Output};
use crate::tensor::{Tensor, TensorSpec};

/// A variable's tensor. The schedule keeps steps that conflict apart, so its lock never waits.
pub(super) struct Cell(pub(super) RwLock<Tensor>);

impl Cell {
    #[inline]
    pub(super) fn read(&self) -> RwLockReadGuard<'_, Tensor> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(super) fn write(&self) -> RwLockWriteGuard<'_, Tensor> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a step keeps between runs: the inputs that it last saw, and what followed from them.
#[derive(Default)]
pub(super) struct Layout {
    inputs: Option<Vec<Option<TensorSpec>>>,
    targets: Vec<Option<Target>>,
    /// The input slot whose tensor the operator gets as an output instead.
    overwritten: Option<usize>,
}

/// Where one output goes.
struct Target {
    variable: usize,
    /// Absent if only running can size it.
    spec: Option<TensorSpec>,
    /// Stands in for a variable that the step also reads, and is swapped with it afterwards.
    spare: Option<Tensor>,
}

impl Layout {
    /// `geometry` gives this rank's position in the step's ring and the ring's size.
    pub(super) fn run(
        &mut self,
        (lowered, step, cells): (&Lowered, &Step, &[Cell]),
        cx: &OpContext<'_>,
        scratch: &mut [Tensor],
        geometry: impl FnOnce() -> Result<Option<(usize, usize)>>,
    ) -> Result<()> {
        let Some(op) = &step.op else { return Ok(()) };
        let mut inputs = ArrayVec::<_, MAX_SLOTS>::new();
        inputs.extend(step.inputs.iter().map(|input| input.map(|variable| cells[variable].read())));
        let specs = || inputs.iter().map(|input| input.as_ref().map(|tensor| tensor.spec()));
        if !self.inputs.as_ref().is_some_and(|seen| seen.iter().map(Option::as_ref).eq(specs())) {
            self.infer(lowered, step, op, specs().map(Option::<&_>::copied).collect(), geometry()?, cx)?;
        }
        if let Some(slot) = self.overwritten {
            inputs[slot] = None;
        }

        let mut outputs = ArrayVec::<_, MAX_SLOTS>::new();
        outputs.extend(self.targets.iter().map(|target| {
            target
                .as_ref()
                .filter(|target| target.spare.is_none())
                .map(|target| cells[target.variable].write())
        }));
        let mut args = Args::new(&op.def, cx.stream(), scratch);
        args.inputs.extend(inputs.iter().map(|input| input.as_ref().map(|tensor| tensor.view())));
        for (target, guard) in self.targets.iter_mut().zip(&mut outputs) {
            let Some(Target { spec, spare, .. }) = target else {
                args.outputs.push(None);
                continue;
            };
            let mut tensor = spare.as_mut().or(guard.as_deref_mut());
            if let (Some(tensor), Some(spec)) = (&mut tensor, &spec)
                && tensor.spec() != spec
                && tensor.resize(spec)?
            {
                cx.stream().after_allocation()?;
            }
            args.outputs.push(tensor.map(Output::Tensor));
        }
        op.execute(cx, &mut args)?;
        drop(args);
        drop(inputs);

        for Target { variable, spare, .. } in self.targets.iter_mut().flatten() {
            if let Some(spare) = spare {
                std::mem::swap(spare, &mut *cells[*variable].write());
            }
        }
        Ok(())
    }

    #[cold]
    fn infer(
        &mut self,
        lowered: &Lowered,
        step: &Step,
        op: &Op,
        inputs: Vec<Option<TensorSpec>>,
        geometry: Option<(usize, usize)>,
        cx: &OpContext<'_>,
    ) -> Result<()> {
        self.inputs = None;
        let mut inference = Inference::new(&op.def, &inputs, geometry, lowered.declared_output(step));
        op.infer(&mut inference)?;
        let readers = |variable| step.inputs.iter().filter(|&&input| input == Some(variable)).count();
        let in_place = op.def.in_place.filter(|&(input, output)| {
            let same = step.outputs[output]
                .is_some_and(|variable| step.inputs[input] == Some(variable) && readers(variable) == 1);
            same && inputs[input] == inference.outputs[output]
        });
        self.overwritten = in_place.map(|(input, _)| input);
        self.targets.resize_with(step.outputs.len(), || None);
        for (slot, variable) in
            step.outputs.iter().enumerate().filter_map(|(slot, variable)| Some((slot, (*variable)?)))
        {
            let spec = inference.outputs[slot]
                .ok_or_else(|| error!(Invalid, "output {} gets no value", op.def.outputs[slot].name))?;
            let needs_spare = readers(variable) > 0 && in_place.is_none_or(|(_, output)| output != slot);
            let kept = self.targets[slot].take().and_then(|target| target.spare);
            let spare = needs_spare
                .then(|| kept.unwrap_or_else(|| Tensor::empty(cx.stream().allocator(AllocatorKind::Device))));
            self.targets[slot] =
                Some(Target { variable, spec: spec.shape.is_known().then_some(spec), spare });
        }
        self.inputs = Some(inputs);
        Ok(())
    }
}

impl Lowered {
    /// What the program declares for a step's first output.
    pub(super) fn declared_output(&self, step: &Step) -> Option<TensorSpec> {
        self.variables[(*step.outputs.first()?)?].declared.spec
    }
}
