//! Launches `picks.cu`, after the checks of `kernels::picks`.

use super::each::{WARP, launch_each, untyped, word_name};
use super::sources::PICKS;
use crate::device::Stream;
use crate::device::cuda::{Argument, CudaDevice};
use crate::error::Result;
use crate::kernels::arguments::picks::Labelled;
use crate::kernels::arguments::rows::BadIndex;
use crate::kernels::arguments::sums::Lines;
use crate::tensor::{TensorView, TensorViewMut};

pub(in crate::kernels) unsafe fn copy_labelled(
    stream: &Stream,
    layout: Labelled,
    bad_label: BadIndex,
    labels: TensorView<'_>,
    is_to_matrix: bool,
    from: TensorView<'_>,
    to: TensorViewMut<'_>,
) -> Result<()> {
    let (name, rows) = (["copy_labelled", word_name(from.dtype().size())], labels.numel());
    let fault = CudaDevice::behind(stream)?.status.fault(bad_label);
    let [labels, from, to] = [&labels, &from, to.view()].map(TensorView::address);
    let arguments: [&dyn Argument; _] =
        [&layout, &fault, &labels, &rows, &u64::from(is_to_matrix), &from, &to];
    // SAFETY: the views have a row and a number for each label, and the kernel skips labels out of range.
    unsafe { launch_each(stream, &PICKS, &name, rows, &arguments) }
}

pub(in crate::kernels) unsafe fn top(
    stream: &Stream,
    lines: Lines,
    count: usize,
    is_largest: bool,
    input: TensorView<'_>,
    outputs: [TensorViewMut<'_>; 2],
    _scratch: TensorViewMut<'_>,
) -> Result<()> {
    let (name, flip) = (["top", word_name(input.dtype().size())], -i64::from(is_largest));
    let [values, indices] = outputs.map(|view| view.view().address());
    let arguments: [&dyn Argument; _] = [&lines, &count, &flip, &untyped(&input), &values, &indices];
    // SAFETY: both outputs have `count` elements for each line, and no line is shorter than that.
    unsafe { launch_each(stream, &PICKS, &name, lines.count * WARP, &arguments) }
}
