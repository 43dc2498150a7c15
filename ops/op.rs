//! A built operator, and running it on any place.

use std::sync::Arc;

use super::def::Slot;
use super::{Args, Inference, OpContext, OpDef, Operator, Output};
use crate::device::{Allocator, Stream};
use crate::error::{Result, ensure, error};
use crate::monitor::Label;
use crate::tensor::{Tensor, TensorSpec, TensorView};

/// An operator that the [`Registry`](super::Registry) has built from a name and attributes.
#[derive(Clone)]
pub struct Op {
    pub(crate) def: Arc<OpDef>,
    pub(crate) operator: Arc<dyn Operator>,
    pub(crate) label: Label,
}

impl Op {
    /// Its type name.
    pub fn name(&self) -> &'static str {
        self.def.name
    }

    /// Runs [`Operator::infer`], and checks that it has stated every output.
    pub(crate) fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        self.operator.infer(cx)?;
        for (slot, spec) in self.def.outputs.iter().zip(&cx.outputs) {
            ensure!(slot.optional || spec.is_some(), "the operator does not state its output {}", slot.name);
        }
        Ok(())
    }

    /// Checks that it can fill the output of this number, and returns what goes there.
    pub(crate) fn stated_output(&self, cx: &Inference<'_>, number: usize) -> Result<TensorSpec> {
        cx.outputs.get(number).copied().flatten().ok_or_else(|| match Slot::of(&self.def.outputs, number) {
            Some(Slot { name, is_list: true, .. }) => {
                error!(Invalid, "output {name} names more variables than the operator has results")
            }
            slot => error!(Invalid, "output {} gets no value", slot.map_or("?", |slot| slot.name)),
        })
    }

    #[inline]
    pub(crate) fn execute(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        if self.def.runs_on(cx.place()) {
            self.operator.run(cx, args)
        } else {
            self.execute_on_host(cx, args)
        }
    }

    /// Runs the CPU kernel on copies of the tensors.
    #[cold]
    fn execute_on_host(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let blank = |spec: &TensorSpec| Tensor::allocate(&Allocator::HOST, *spec);
        let download = |view: TensorView<'_>| {
            let mut copy = blank(view.spec())?;
            cx.copy(view, &mut copy).map(|()| copy)
        };
        let is_overwritten = |slot| {
            self.def
                .in_place
                .iter()
                .any(|&(input, output)| output == slot && args.optional_input(input).is_none())
        };
        let inputs: Vec<_> =
            args.inputs.iter().map(|input| input.map(download).transpose()).collect::<Result<_>>()?;
        let prepare = |slot, view: TensorView<'_>| {
            if is_overwritten(slot) { download(view) } else { blank(view.spec()) }
        };
        let outputs = args
            .outputs
            .iter()
            .enumerate()
            .map(|(slot, output)| output.as_ref().map(|output| prepare(slot, output.view())).transpose());
        let mut outputs: Vec<_> = outputs.collect::<Result<_>>()?;

        let cpu = Stream::cpu();
        let mut scratch = Args::new_scratch(&cpu);
        let mut host_args = Args::new(&self.def, &cpu, &mut scratch);
        host_args.inputs.extend(inputs.iter().map(|input| input.as_ref().map(Tensor::view)));
        host_args.outputs.extend(outputs.iter_mut().map(|output| output.as_mut().map(Output::Tensor)));
        let mut host_cx = *cx;
        host_cx.stream = &cpu;
        self.operator.run(&host_cx, &mut host_args)?;
        drop(host_args);

        for (slot, output) in
            outputs.iter().enumerate().filter_map(|(slot, output)| Some((slot, output.as_ref()?)))
        {
            cx.copy(output, args.sized_output(slot, *output.spec())?)?;
        }
        Ok(())
    }
}
