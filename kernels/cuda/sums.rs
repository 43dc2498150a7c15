//! Launches `sums.cu`. Each function needs the checks of its namesake in `kernels::sums`.

use super::each::{WARP, launch_each};
use super::sources::SUMS;
use crate::device::Stream;
use crate::device::cuda::Argument;
use crate::error::Result;
use crate::kernels::arguments::sums::{Lines, PARTIAL_SUMS, Total};
use crate::kernels::arguments::walk::Walk;
use crate::tensor::{TensorView, TensorViewMut};

/// A thread adds at least this many terms, if a sum has them.
const TERMS_PER_THREAD: usize = 16;

pub(in crate::kernels) unsafe fn sum(
    stream: &Stream,
    total: Total,
    walk: &Walk,
    input: TensorView<'_>,
    output: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let (dtype, results, total) = (input.dtype().name(), output.view().numel(), total as u32);
    let [kept, summed] = match walk.count {
        // An empty input has no strides to tell its axes by.
        0 => [(results, [0, 1]), (0, [0, 0])].map(|axis| Walk::of([axis].into_iter())),
        _ => [true, false].map(|is_kept| Walk::of(walk.axes().filter(|(_, [_, to])| (*to != 0) == is_kept))),
    };
    // Neighbouring threads read neighbouring elements: the terms of one sum, or those of neighbouring sums.
    let team = if walk.strides[1][0] == 0 { WARP } else { 1 };
    let parts = (summed.count / (team * TERMS_PER_THREAD)).min(PARTIAL_SUMS / results).max(1);
    let finishers = if parts < WARP { 1 } else { WARP };
    let [input, sums, output] = [&input, scratch.view(), output.view()].map(TensorView::address);
    let first: [&dyn Argument; _] = [&kept, &summed, &total, &parts, &(team as u32), &input, &sums];
    let second: [&dyn Argument; _] =
        [&total, &summed.count, &parts, &(finishers as u32), &sums, &output, &results];
    // SAFETY: the two walks make up the one that was checked, and the scratch holds every partial sum.
    unsafe {
        launch_each(stream, &SUMS, &["partial_sums", dtype], kept.count * parts * team, &first)?;
        launch_each(stream, &SUMS, &["finish_sums", dtype], results * finishers, &second)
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
