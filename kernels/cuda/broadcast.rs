//! Launches `broadcast.cu`. Each function needs the checks of its namesake in `kernels::broadcast`.

use super::each::{launch_each, word_name};
use super::sources::BROADCAST;
use crate::device::Stream;
use crate::device::cuda::Argument;
use crate::error::Result;
use crate::kernels::arguments::broadcast::Binary;
use crate::kernels::arguments::walk::Walk;
use crate::tensor::{InOut, TensorView, TensorViewMut};

pub(in crate::kernels) unsafe fn binary(
    stream: &Stream,
    function: Binary,
    walk: &Walk,
    data: InOut<'_>,
    y: TensorView<'_>,
) -> Result<()> {
    let name = ["binary", y.dtype().name()];
    let [x, y, output] = [data.input(), &y, data.output()].map(TensorView::address);
    // SAFETY: the walk stays within both operands, and the output has an element for each step.
    unsafe {
        launch_each(stream, &BROADCAST, &name, walk.count, &[walk, &(function as u32), &x, &y, &output])
    }
}

pub(in crate::kernels) unsafe fn binary_grad(
    stream: &Stream,
    function: Binary,
    side: usize,
    walk: &Walk,
    gradient: InOut<'_>,
    [x, y]: [TensorView<'_>; 2],
) -> Result<()> {
    let name = ["binary_grad", y.dtype().name()];
    let [gradient, x, y, output] = [gradient.input(), &x, &y, gradient.output()].map(TensorView::address);
    let arguments: [&dyn Argument; _] = [walk, &(function as u32), &side, &gradient, &x, &y, &output];
    // SAFETY: as in `binary`, and the gradient is like the output.
    unsafe { launch_each(stream, &BROADCAST, &name, walk.count, &arguments) }
}

pub(in crate::kernels) unsafe fn copy(
    stream: &Stream,
    walk: &Walk,
    from: TensorView<'_>,
    to: TensorViewMut<'_>,
) -> Result<()> {
    let name = ["copy_strided", word_name(from.dtype().size())];
    // SAFETY: the walk stays within both views.
    unsafe {
        launch_each(stream, &BROADCAST, &name, walk.count, &[walk, &from.address(), &to.view().address()])
    }
}
