//! Launches `functions.cu`. Each function needs the checks of its namesake in `kernels::functions`.

use super::each::{launch_each, untyped};
use super::sources::FUNCTIONS;
use crate::device::Stream;
use crate::device::cuda::Argument;
use crate::error::Result;
use crate::kernels::arguments::functions::Unary;
use crate::tensor::{InOut, TensorView, TensorViewMut};

pub(in crate::kernels) unsafe fn apply(stream: &Stream, unary: Unary, data: InOut<'_>) -> Result<()> {
    let (input, output, count) = (data.input().address(), data.output().address(), data.output().numel());
    let arguments: [&dyn Argument; _] = [&(unary.function as u32), &unary.terms, &input, &output, &count];
    // SAFETY: input and output are alike.
    unsafe { launch_each(stream, &FUNCTIONS, &["apply", data.input().dtype().name()], count, &arguments) }
}

pub(in crate::kernels) unsafe fn derive(
    stream: &Stream,
    unary: Unary,
    gradient: InOut<'_>,
    saved: TensorView<'_>,
) -> Result<()> {
    let (name, count) = (["derive", saved.dtype().name()], saved.numel());
    let [input, output, saved] = [gradient.input(), gradient.output(), &saved].map(TensorView::address);
    let arguments: [&dyn Argument; _] =
        [&(unary.function as u32), &unary.terms, &input, &output, &count, &saved];
    // SAFETY: the three views are alike.
    unsafe { launch_each(stream, &FUNCTIONS, &name, count, &arguments) }
}

pub(in crate::kernels) unsafe fn cast(
    stream: &Stream,
    from: TensorView<'_>,
    to: TensorViewMut<'_>,
) -> Result<()> {
    let (name, count) = (["cast", to.view().dtype().name()], from.numel());
    // SAFETY: both views have `count` elements, of the dtypes that the kernel is told.
    unsafe { launch_each(stream, &FUNCTIONS, &name, count, &[&untyped(&from), &to.view().address(), &count]) }
}
