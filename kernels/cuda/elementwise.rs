//! Launches `elementwise.cu`. Each function needs the checks of its namesake in `kernels::elementwise`.

use arrayvec::ArrayVec;

use super::each::{launch_each, untyped, word_name};
use super::sources::ELEMENTWISE;
use crate::device::Stream;
use crate::device::cuda::Argument;
use crate::error::Result;
use crate::kernels::arguments::elementwise::Affine;
use crate::tensor::{InOut, TensorView, TensorViewMut};

/// Launches a kernel whose parameters are an input, an output, the output's size, and `rest`.
unsafe fn launch(stream: &Stream, name: &str, data: &InOut<'_>, rest: &[&dyn Argument]) -> Result<()> {
    let (input, output, count) = (data.input().address(), data.output().address(), data.output().numel());
    let mut arguments = ArrayVec::<&dyn Argument, 6>::new();
    arguments.extend([&input as &dyn Argument, &output, &count].iter().chain(rest).copied());
    // SAFETY: the caller vouches for the views and for `rest`.
    unsafe { launch_each(stream, &ELEMENTWISE, &[name, data.output().dtype().name()], count, &arguments) }
}

pub(in crate::kernels) unsafe fn fill(stream: &Stream, bits: u64, output: TensorViewMut<'_>) -> Result<()> {
    let output = output.view();
    let word = output.dtype().real_part().size();
    let (name, count) = (["fill", word_name(word)], output.byte_len() / word);
    // SAFETY: it writes the view's `count` words.
    unsafe { launch_each(stream, &ELEMENTWISE, &name, count, &[&bits, &output.address(), &count]) }
}

pub(in crate::kernels) unsafe fn scale(
    stream: &Stream,
    affine: &Affine,
    factor: Option<&TensorView<'_>>,
    data: InOut<'_>,
) -> Result<()> {
    // SAFETY: the factor is one element, or null.
    unsafe { launch(stream, "scale", &data, &[affine, &factor.map_or([0; 2], untyped)]) }
}

pub(in crate::kernels) unsafe fn relu(stream: &Stream, data: InOut<'_>) -> Result<()> {
    // SAFETY: input and output are alike.
    unsafe { launch(stream, "relu", &data, &[]) }
}

pub(in crate::kernels) unsafe fn relu_grad(
    stream: &Stream,
    gradient: InOut<'_>,
    activation: TensorView<'_>,
) -> Result<()> {
    // SAFETY: the three views are alike.
    unsafe { launch(stream, "relu_grad", &gradient, &[&activation.address()]) }
}

pub(in crate::kernels) unsafe fn sgd(
    stream: &Stream,
    parameter: InOut<'_>,
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    // SAFETY: the rate is one element, and the other views are alike.
    unsafe { launch(stream, "sgd", &parameter, &[&gradient.address(), &untyped(&rate)]) }
}
