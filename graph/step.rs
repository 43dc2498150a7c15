//! Running one step on the executor's variables, on whichever thread.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::lower::{Lowered, Step, filled};
use super::views;
use crate::device::AllocatorKind;
use crate::error::Result;
use crate::kernels::Reduction;
use crate::kernels::copies::Copies;
use crate::kernels::elementwise::fill;
use crate::ops::{Args, Coalesce, Inference, Op, OpContext, Output, PerTensor};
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
    is_inferred: bool,
    /// Whether a spare is copied into its variable instead, since a CUDA graph cannot swap buffers.
    keeps_addresses: bool,
    /// For `coalesce_tensor`, which runs on the variables themselves.
    makes_views: bool,
    /// Leaves out the input that the operator gets as an output instead.
    sources: Vec<Source>,
    targets: Vec<Target>,
    /// For [`Layout::run_unlocked`]: the sources and the targets by variable, unless one needs more
    /// than a shape or a variable occurs twice.
    operands: Option<Vec<Operand>>,
    /// On a device's comm stream, buffers that outputs have outgrown. Earlier steps there may still
    /// use them, so they are kept until the next run.
    pub(super) outgrown: Option<Vec<Tensor>>,
}

/// Where one input comes from.
struct Source {
    slot: usize,
    variable: usize,
    spec: TensorSpec,
}

/// Where one output goes.
struct Target {
    slot: usize,
    variable: usize,
    /// Absent if only running can size it.
    spec: Option<TensorSpec>,
    in_place: bool,
    /// The operator may leave some of it as it was.
    is_partial: bool,
    /// Stands in for a variable that the step also reads, and is swapped with it afterwards.
    spare: Option<Box<Tensor>>,
}

struct Operand {
    slot: usize,
    variable: usize,
    spec: TensorSpec,
    is_read: bool,
    is_written: bool,
}

/// As `==`, without the unused dimensions.
#[inline]
fn same(a: &TensorSpec, b: &TensorSpec) -> bool {
    a.dtype == b.dtype && a.shape.dims().iter().eq(b.shape.dims())
}

/// Gives an output its dtype and shape.
fn fit(
    tensor: &mut Tensor,
    spec: &TensorSpec,
    outgrown: &mut Option<Vec<Tensor>>,
    cx: &OpContext<'_>,
) -> Result<()> {
    if let Some(outgrown) = outgrown {
        outgrown.extend(tensor.take_if_too_small(spec));
    }
    if tensor.resize(spec)? { cx.stream().after_allocation() } else { Ok(()) }
}

impl Layout {
    pub(super) fn new(step: &Step, keeps_addresses: bool) -> Self {
        Self { keeps_addresses, makes_views: step.operator::<Coalesce>().is_some(), ..Self::default() }
    }

    /// `geometry` gives this rank's position in the step's ring and the ring's size.
    #[inline]
    pub(super) fn run(
        &mut self,
        (lowered, step, cells): (&Lowered, &Step, &[Cell]),
        cx: &OpContext<'_>,
        scratch: &mut [Tensor],
        geometry: impl Fn() -> Result<Option<(usize, usize)>>,
    ) -> Result<()> {
        let Some(op) = &step.op else { return Ok(()) };
        self.outgrown.iter_mut().for_each(Vec::clear);
        if let (Some(reduction), Some(ring)) = (step.bucket, step.ring) {
            return self.run_bucket(step, (ring.id(), reduction), cells, cx, &mut scratch[0]);
        }
        if let Some(coalesce) = self.makes_views.then(|| step.operator::<Coalesce>()).flatten() {
            return views::coalesce(coalesce, step, cells, cx);
        }
        while !(self.is_inferred && self.run_if_unchanged(step, op, cells, cx, scratch)?) {
            self.infer((lowered, step, cells), op, geometry()?, cx)?;
        }
        Ok(())
    }

    /// As [`Layout::run`] without locks, for a step that has run on such inputs before. For any
    /// other it returns false.
    #[inline]
    pub(super) fn run_unlocked(
        &self,
        step: &Step,
        op: &Op,
        cells: &mut [Cell],
        cx: &OpContext<'_>,
        scratch: &mut [Tensor],
    ) -> Result<bool> {
        let Some(operands) = &self.operands else { return Ok(false) };
        let mut args = Args::new(&op.def, cx.stream(), scratch);
        step.inputs.iter().for_each(|_| args.inputs.push(None));
        step.outputs.iter().for_each(|_| args.outputs.push(None));
        let (inputs, outputs) = (&mut *args.inputs, &mut *args.outputs);
        let (mut rest, mut passed) = (cells.iter_mut(), 0);
        for operand in operands {
            let Some(Cell(lock)) = rest.nth(operand.variable - passed) else { return Ok(false) };
            let tensor = lock.get_mut().unwrap_or_else(PoisonError::into_inner);
            passed = operand.variable + 1;
            if !same(tensor.spec(), &operand.spec) {
                if operand.is_read || operand.spec.bytes() > tensor.capacity() {
                    return Ok(false);
                }
                tensor.resize(&operand.spec)?;
            }
            if operand.is_written {
                outputs[operand.slot] = Some(Output::Tensor(tensor));
            } else {
                tensor.put_view(&mut inputs[operand.slot]);
            }
        }
        op.execute(cx, &mut args).map(|()| true)
    }

    fn sorted_operands(&self) -> Option<Vec<Operand>> {
        let read = self.sources.iter().map(|&Source { slot, variable, spec }| {
            Some(Operand { slot, variable, spec, is_read: true, is_written: false })
        });
        let written = self.targets.iter().map(|target @ &Target { slot, variable, in_place, .. }| {
            let spec = target.spec.filter(|_| target.spare.is_none() && !target.is_partial)?;
            Some(Operand { slot, variable, spec, is_read: in_place, is_written: true })
        });
        let mut operands: Vec<_> = read.chain(written).collect::<Option<_>>()?;
        operands.sort_by_key(|operand| operand.variable);
        operands.windows(2).all(|pair| pair[0].variable != pair[1].variable).then_some(operands)
    }

    /// Returns false, without running, if an input's dtype or shape is new.
    fn run_if_unchanged(
        &mut self,
        step: &Step,
        op: &Op,
        cells: &[Cell],
        cx: &OpContext<'_>,
        scratch: &mut [Tensor],
    ) -> Result<bool> {
        {
            let mut inputs = PerTensor::new();
            for source in &self.sources {
                let tensor = cells[source.variable].read();
                if !same(tensor.spec(), &source.spec) {
                    return Ok(false);
                }
                inputs.push(tensor);
            }
            let mut outputs = PerTensor::new();
            for target in self.targets.iter().filter(|target| target.spare.is_none()) {
                outputs.push(cells[target.variable].write());
            }
            let mut args = Args::new(&op.def, cx.stream(), scratch);
            step.inputs.iter().for_each(|_| args.inputs.push(None));
            step.outputs.iter().for_each(|_| args.outputs.push(None));
            for (source, tensor) in self.sources.iter().zip(&inputs) {
                tensor.put_view(&mut args.inputs[source.slot]);
            }
            let mut outputs = outputs.iter_mut().map(|guard| &mut **guard);
            for Target { slot, spec, in_place, is_partial, spare, .. } in &mut self.targets {
                let Some(tensor) = spare.as_deref_mut().or_else(|| outputs.next()) else { break };
                let changed = spec.as_ref().filter(|spec| !same(tensor.spec(), spec));
                if let Some(spec) = changed {
                    if *in_place {
                        return Ok(false);
                    }
                    fit(tensor, spec, &mut self.outgrown, cx)?;
                }
                if *is_partial && (step.clears_output || changed.is_some()) {
                    fill(cx.stream(), 0, tensor.view_mut())?;
                }
                args.outputs[*slot] = Some(Output::Tensor(tensor));
            }
            op.execute(cx, &mut args)?;
        }
        for Target { variable, spare, .. } in &mut self.targets {
            let Some(spare) = spare else { continue };
            let mut tensor = cells[*variable].write();
            if self.keeps_addresses || tensor.is_shared() {
                fit(&mut tensor, spare.spec(), &mut self.outgrown, cx)?;
                cx.stream().copy(spare.view(), tensor.view_mut())?;
            } else {
                std::mem::swap(&mut **spare, &mut *tensor);
            }
        }
        Ok(true)
    }

    /// Notes the inputs as they are now.
    fn look_at(&mut self, step: &Step, cells: &[Cell]) {
        self.sources.clear();
        self.sources.reserve_exact(step.inputs.len());
        for (slot, variable) in filled(&step.inputs) {
            self.sources.push(Source { slot, variable, spec: *cells[variable].read().spec() });
        }
    }

    #[cold]
    fn infer(
        &mut self,
        (lowered, step, cells): (&Lowered, &Step, &[Cell]),
        op: &Op,
        geometry: Option<(usize, usize)>,
        cx: &OpContext<'_>,
    ) -> Result<()> {
        (self.is_inferred, self.operands) = (false, None);
        self.look_at(step, cells);
        let mut inputs: PerTensor<_> = step.inputs.iter().map(|_| None).collect();
        self.sources.iter().for_each(|source| inputs[source.slot] = Some(source.spec));
        let mut inference = Inference::new(&op.def, &inputs, geometry, lowered.declared_output(step));
        op.infer(&mut inference)?;
        let in_place: PerTensor<_> =
            step.in_place().filter(|&(input, output)| inputs[input] == inference.outputs[output]).collect();
        self.sources.retain(|source| in_place.iter().all(|&(input, _)| input != source.slot));
        let mut spares: PerTensor<_> = self.targets.drain(..).filter_map(|target| target.spare).collect();
        self.targets.reserve_exact(step.outputs.len());
        for (slot, variable) in filled(&step.outputs) {
            let spec = op.stated_output(&inference, slot)?;
            let in_place = in_place.iter().any(|&(_, output)| output == slot);
            let spare = (!in_place && lowered.reads(step, variable)).then(|| {
                let new = || Box::new(Tensor::empty(cx.stream().allocator(AllocatorKind::Device)));
                if spares.is_empty() { new() } else { spares.remove(0) }
            });
            self.targets.push(Target {
                slot,
                variable,
                spec: spec.shape.is_known().then_some(spec),
                in_place,
                is_partial: slot == 0 && step.may_leave_output(),
                spare,
            });
        }
        (self.is_inferred, self.operands) = (true, self.sorted_operands());
        Ok(())
    }

    /// Packs the inputs into `staging`, reduces that, and unpacks it.
    fn run_bucket(
        &mut self,
        step: &Step,
        (ring_id, reduction): (u32, Reduction),
        cells: &[Cell],
        cx: &OpContext<'_>,
        staging: &mut Tensor,
    ) -> Result<()> {
        self.look_at(step, cells);
        let total = self.sources.iter().filter_map(|source| source.spec.shape.numel()).sum();
        fit(staging, &TensorSpec::sized(self.sources[0].spec.dtype, &[total])?, &mut self.outgrown, cx)?;

        let (mut rest, mut copies) = (staging.view_mut(), Copies::new(cx.stream()));
        for source in &self.sources {
            let input = cells[source.variable].read();
            copies.add(input.view(), rest.take_front(input.view().numel())?)?;
        }
        copies.flush()?;
        cx.ring(ring_id)?.all_reduce(&mut *staging, reduction)?;
        let mut rest = staging.view_mut();
        for (Source { spec, .. }, &output) in self.sources.iter().zip(step.outputs.iter().flatten()) {
            let mut output = cells[output].write();
            if !same(output.spec(), spec) {
                // An earlier member may have the same output, which is about to lose its memory.
                if spec.bytes() > output.capacity() {
                    copies.flush()?;
                }
                fit(&mut output, spec, &mut self.outgrown, cx)?;
            }
            copies.add(rest.take_front(output.view().numel())?.into_view(), output.view_mut())?;
        }
        copies.flush()
    }
}
