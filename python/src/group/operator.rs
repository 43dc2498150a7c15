//! One run of an operator on a framework's tensors.

use ringops::internal::in_place_slots;
use ringops::{DType, Op, Place, Result, Runtime, Tensor, TensorView};

use super::call::Span;

fn overlap(one: &TensorView<'_>, other: &TensorView<'_>) -> bool {
    let end = |view: &TensorView<'_>| view.address() + view.byte_len() as u64;
    one.address().max(other.address()) < end(one).min(end(other))
}

/// Returns the dimensions and the bytes of each output that has no span. An input may share memory with
/// an output: the operator then runs in place if it can, and else on a copy.
///
/// # Safety
/// The spans lie on the CPU and stay valid until this returns. No two outputs overlap.
pub unsafe fn run(
    op: &Op,
    runtime: &Runtime,
    inputs: &[(String, Span)],
    outputs: &[(String, Option<Span>)],
) -> Result<Vec<(Vec<usize>, Vec<u8>)>> {
    // SAFETY: the caller vouches for the spans. No view from here is used once the operator writes to it.
    let read = |span: &Span| unsafe { span.read(Place::Cpu) };
    let written =
        outputs.iter().filter_map(|(slot, span)| Some(read(span.as_ref()?).map(|view| (slot, view))));
    let written = written.collect::<Result<Vec<_>>>()?;

    let (mut copies, mut made, mut in_place) = (Vec::new(), Vec::new(), None);
    let mut call = op.call(runtime);
    for (slot, span) in inputs {
        let input = read(span)?;
        match written.iter().find(|(_, output)| overlap(&input, output)) {
            None => call = call.input(slot, input),
            Some((shared, output))
                if in_place_slots(op) == Some((slot, shared))
                    && (input.address(), input.spec()) == (output.address(), output.spec()) =>
            {
                in_place = Some(*shared)
            }
            Some(_) => copies.push((slot, runtime.upload(input)?)),
        }
    }
    call = copies.iter().fold(call, |call, (slot, copy)| call.input(slot, copy));

    for (slot, span) in outputs {
        // SAFETY: the caller vouches for the span, and no input overlaps it any longer.
        match span.as_ref().map(|span| unsafe { span.write(Place::Cpu) }).transpose()? {
            Some(output) if in_place == Some(slot) => call = call.in_place(output),
            Some(output) => call = call.output(slot, output),
            None => made.push((slot, Tensor::zeros(DType::U8, &[0])?)),
        }
    }
    made.iter_mut().fold(call, |call, (slot, tensor)| call.output(slot, tensor)).run()?;
    made.iter().map(|(_, tensor)| Ok((tensor.dims().to_vec(), tensor.view().as_bytes()?.to_vec()))).collect()
}
