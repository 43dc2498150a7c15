//! Launches `sums.cu`. Each function needs the checks of its namesake in `kernels::sums`.

use super::each::{THREADS, launch_each};
use super::sources::SUMS;
use crate::device::Stream;
use crate::device::cuda::Argument;
use crate::error::Result;
use crate::kernels::arguments::sums::{Lines, MEAN_SCRATCH};
use crate::tensor::{TensorView, TensorViewMut};

pub(in crate::kernels) unsafe fn mean(
    stream: &Stream,
    input: TensorView<'_>,
    output: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let (dtype, count, sums) = (input.dtype().name(), input.numel(), scratch.view().address());
    let blocks = count.div_ceil(THREADS).min(MEAN_SCRATCH / size_of::<f64>());
    // SAFETY: the scratch holds a sum for each block of the first launch; the second is one block.
    unsafe {
        launch_each(
            stream,
            &SUMS,
            &["partial_sums", dtype],
            blocks * THREADS,
            &[&input.address(), &count, &sums],
        )?;
        launch_each(
            stream,
            &SUMS,
            &["mean", dtype],
            THREADS,
            &[&sums, &blocks, &count, &output.view().address()],
        )
    }
}

/// The threads for each line: a warp, unless neighbouring lines already make loads coalesce.
fn team(lines: Lines) -> u32 {
    if lines.step < 8 { 32 } else { 1 }
}

pub(in crate::kernels) unsafe fn norm(
    stream: &Stream,
    lines: Lines,
    input: TensorView<'_>,
    epsilon: f64,
    output: TensorViewMut<'_>,
    norms: TensorViewMut<'_>,
) -> Result<()> {
    let (team, output, norms) = (team(lines), output.view().address(), norms.view().address());
    let arguments: [&dyn Argument; _] = [&lines, &team, &input.address(), &epsilon, &output, &norms];
    // SAFETY: `lines` describes the input and the output, and there is a norm for each.
    unsafe {
        launch_each(stream, &SUMS, &["norm", input.dtype().name()], lines.count * team as usize, &arguments)
    }
}

pub(in crate::kernels) unsafe fn norm_grad(
    stream: &Stream,
    lines: Lines,
    input: TensorView<'_>,
    norms: TensorView<'_>,
    gradient: TensorView<'_>,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let (team, name) = (team(lines), ["norm_grad", input.dtype().name()]);
    let [input, norms, gradient, output] =
        [&input, &norms, &gradient, output.view()].map(TensorView::address);
    let arguments: [&dyn Argument; _] = [&lines, &team, &input, &norms, &gradient, &output];
    // SAFETY: as in `norm`, and the gradient is like the input.
    unsafe { launch_each(stream, &SUMS, &name, lines.count * team as usize, &arguments) }
}
