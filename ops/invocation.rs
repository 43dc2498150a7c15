//! Running one operator on the caller's own buffers.

use arrayvec::ArrayVec;

use super::def::Slot;
use super::registry::slot_number;
use super::{Args, Inference, MAX_SLOTS, Op, OpContext, Output, PerTensor, RingUse};
use crate::device::{Stream, lock};
use crate::error::{Error, Result, ensure};
use crate::monitor::Site;
use crate::runtime::Runtime;
use crate::tensor::{Shape, TensorSpec, TensorView, TensorViewMut};

/// One call of an [`Op`], with tensors bound to its slots by name.
///
/// ```
/// use ringops::{OpDesc, Registry, Runtime};
///
/// let runtime = Runtime::from_env()?;
/// let ranks = runtime.world()?.size();
/// let gather = Registry::builtin().create(&OpDesc::new("c_allgather").attr("ring_id", 0))?;
/// let (own, mut all) = ([7_i64, 8], vec![0_i64; 2 * ranks]);
/// gather.call(&runtime).input("X", &own).output("Out", &mut all).run()?;
/// assert_eq!(all[..2], own);
/// # Ok::<(), ringops::Error>(())
/// ```
#[must_use = "nothing happens until it is run"]
pub struct Invocation<'a> {
    op: &'a Op,
    runtime: &'a Runtime,
    inputs: Bound<TensorView<'a>>,
    outputs: Bound<Output<'a>>,
    in_place: bool,
    mistake: Option<Error>,
}

/// The tensors on one side of a call. A `SmallVec` would keep callers from shortening `'a`.
struct Bound<T> {
    slots: ArrayVec<Option<T>, MAX_SLOTS>,
    /// The members of a list after its first.
    rest: Vec<Option<T>>,
}

impl<T> Bound<T> {
    #[inline]
    fn new(slots: &[Slot]) -> Self {
        Self { slots: slots.iter().map(|_| None).collect(), rest: Vec::new() }
    }

    #[inline]
    fn bind(&mut self, slots: &[Slot], number: usize, tensor: T) {
        if slots[number].is_list && self.slots[number].is_some() {
            self.rest.push(Some(tensor));
        } else {
            self.slots[number] = Some(tensor);
        }
    }

    #[inline]
    fn iter(&self) -> impl Iterator<Item = &Option<T>> {
        self.slots.iter().chain(&self.rest)
    }
}

/// The shapes of a call's outputs, which for some operators only running can tell.
#[derive(Clone, Debug)]
pub struct OutputShapes(PerTensor<(&'static str, Shape)>);

impl OutputShapes {
    /// The shape of the output in this slot.
    pub fn get(&self, slot: &str) -> Option<Shape> {
        self.0.iter().rev().find(|(name, _)| *name == slot).map(|&(_, shape)| shape)
    }
}

impl Op {
    /// Starts a call on tensors that lie on the runtime's place.
    #[inline]
    pub fn call<'a>(&'a self, runtime: &'a Runtime) -> Invocation<'a> {
        let (inputs, outputs) = (Bound::new(&self.def.inputs), Bound::new(&self.def.outputs));
        Invocation { op: self, runtime, inputs, outputs, in_place: false, mistake: None }
    }
}

impl<'a> Invocation<'a> {
    /// Binds an input, or the next one of a slot that takes a list.
    #[inline]
    pub fn input(mut self, slot: &str, tensor: impl Into<TensorView<'a>>) -> Self {
        match slot_number("input", &self.op.def.inputs, slot) {
            Ok(slot) => self.inputs.bind(&self.op.def.inputs, slot, tensor.into()),
            Err(mistake) => self.mistake = Some(mistake),
        }
        self
    }

    /// Binds an output, or the next one of a slot that takes a list.
    #[inline]
    pub fn output(mut self, slot: &str, output: impl Into<Output<'a>>) -> Self {
        match slot_number("output", &self.op.def.outputs, slot) {
            Ok(slot) => self.outputs.bind(&self.op.def.outputs, slot, output.into()),
            Err(mistake) => self.mistake = Some(mistake),
        }
        self
    }

    /// Binds one tensor to the input and the output that the operator can run in place.
    #[inline]
    pub fn in_place(mut self, tensor: impl Into<TensorViewMut<'a>>) -> Self {
        match self.op.def.in_place.first() {
            Some(&(_, output)) => {
                (self.outputs.slots[output], self.in_place) = (Some(Output::View(tensor.into())), true)
            }
            None => self.mistake = Some(crate::error::error!(Invalid, "it does not work in place")),
        }
        self
    }

    /// Runs the operator and waits for it.
    #[track_caller]
    pub fn run(mut self) -> Result<OutputShapes> {
        self.execute().map_err(|cause| cause.within(self.op.def.name))
    }

    #[track_caller]
    fn execute(&mut self) -> Result<OutputShapes> {
        self.mistake.take().map_or(Ok(()), Err)?;
        let (op, runtime, calc) = (self.op, self.runtime, self.runtime.calc_stream());
        let (ring_use, label) = (op.operator.ring(), op.label.at(Site::here()));
        let handle = ring_use.map(|ring| runtime.resolve(ring.id(), &op.label)).transpose()?;
        let inputs = self.input_specs()?;
        let declared = self.outputs.slots.first().and_then(|output| Some(*output.as_ref()?.view().spec()));
        let mut inference =
            Inference::new(&op.def, &inputs, handle.as_ref().map(|handle| handle.geometry()), declared);
        op.infer(&mut inference)?;

        let mut scratch = std::mem::take(&mut *lock(&runtime.scratch));
        if scratch.first().is_none_or(|tensor| tensor.place() != calc.place()) {
            scratch = Args::new_scratch(&calc);
        }
        // On the CPU, or with no peers, the comm stream would only add a handover.
        let cx = match (ring_use, &handle) {
            (Some(RingUse::Comm(ring_id)), Some(handle))
                if calc.device().is_some() && handle.geometry().1 > 1 =>
            {
                handle.wait_compute()?;
                OpContext::on_comm_stream(ring_id, handle, &label)
            }
            _ => OpContext::on_calc_stream(runtime, &calc, &label),
        };
        let mut args = Args::new(&op.def, cx.stream(), &mut scratch);
        let mut shapes = PerTensor::new();
        args.inputs.extend(self.inputs.iter().copied());
        for (index, output) in self.outputs.slots.iter_mut().chain(&mut self.outputs.rest).enumerate() {
            let slot = &op.def.outputs[index.min(op.def.outputs.len() - 1)];
            let spec = match slot.is_list {
                true => Some(op.stated_output(&inference, index)?),
                false => inference.outputs[index],
            };
            args.outputs.push(fit(slot, output.take(), spec, cx.stream())?);
            shapes.push((slot.name, spec.map(|spec| spec.shape)));
        }
        let outcome = op.execute(&cx, &mut args).and(cx.synchronize());
        args.sized.iter().for_each(|&(index, shape)| shapes[index].1 = Some(shape));
        drop(args);
        *lock(&runtime.scratch) = scratch;
        let known = shapes.into_iter().filter_map(|(name, shape)| Some((name, shape?)));
        outcome.map(|()| OutputShapes(known.collect()))
    }

    fn input_specs(&self) -> Result<PerTensor<Option<TensorSpec>>> {
        let place = self.runtime.place();
        let outputs = self.outputs.iter().flatten().map(Output::view);
        for tensor in self.inputs.iter().flatten().copied().chain(outputs) {
            ensure!(
                tensor.place() == place,
                "a tensor lies on {}, but the runtime is on {place}",
                tensor.place()
            );
        }
        let mut specs: PerTensor<_> =
            self.inputs.iter().map(|input| input.map(|input| *input.spec())).collect();
        if let Some(&(input, output)) = self.op.def.in_place.first().filter(|_| self.in_place) {
            ensure!(specs[input].is_none(), "input {} is bound twice", self.op.def.inputs[input].name);
            specs[input] = self.outputs.slots[output].as_ref().map(|output| *output.view().spec());
        }
        Ok(specs)
    }
}

/// Gives a bound output the inferred spec, unless only running can size it.
fn fit<'a>(
    slot: &Slot,
    output: Option<Output<'a>>,
    spec: Option<TensorSpec>,
    stream: &Stream,
) -> Result<Option<Output<'a>>> {
    ensure!(slot.optional || output.is_some(), "output {} is missing", slot.name);
    match (output, spec) {
        (Some(output), Some(spec)) if spec.shape.is_known() => {
            if let Output::View(view) = &output {
                let given = view.view().spec();
                ensure!(
                    given.shape.numel() == spec.shape.numel(),
                    "output {} is {spec}, but its buffer is {given}",
                    slot.name
                );
            }
            Ok(Some(Output::View(output.fit(&spec, stream)?)))
        }
        (output, _) => Ok(output),
    }
}
