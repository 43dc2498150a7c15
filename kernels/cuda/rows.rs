//! Launches `rows.cu`. Each function needs the checks of its namesake in `kernels::rows`.

use super::each::{launch_each, word_name};
use super::sources::ROWS;
use crate::device::Stream;
use crate::device::cuda::{Argument, CudaDevice};
use crate::error::Result;
use crate::kernels::arguments::rows::{BadIndex, Columns, Table, gather_grad_scratch};
use crate::tensor::{TensorView, TensorViewMut};

/// The largest word, up to 16 bytes, that divides all these addresses and sizes.
fn widest_word(multiples: &[usize]) -> usize {
    1 << multiples.iter().fold(16, |bits, multiple| bits | multiple).trailing_zeros()
}

/// The kernels' `Indices`.
fn indices_argument(stream: &Stream, indices: &TensorView<'_>, bad_index: BadIndex) -> Result<[u64; 5]> {
    let [record, code]: [u64; 2] = bytemuck::cast(CudaDevice::behind(stream)?.status.fault(bad_index));
    Ok([indices.address(), indices.dtype().size() as u64, indices.numel() as u64, record, code])
}

pub(in crate::kernels) unsafe fn copy_columns(
    stream: &Stream,
    from: TensorView<'_>,
    from_columns: Columns,
    to: TensorViewMut<'_>,
    to_columns: Columns,
    rows: usize,
    width: usize,
) -> Result<()> {
    let size = from.dtype().size();
    let from = from.address() as usize + from_columns.offset * size;
    let to = to.view().address() as usize + to_columns.offset * size;
    let bytes = [from_columns.stride, to_columns.stride, width].map(|elements| elements * size);
    let word = widest_word(&[from, to]).min(widest_word(&bytes));
    let [from_stride, to_stride, width] = bytes.map(|bytes| bytes / word);
    let arguments: [&dyn Argument; _] = [&from, &from_stride, &to, &to_stride, &rows, &width];
    // SAFETY: both bands lie within their views, and are made of whole, aligned words.
    unsafe { launch_each(stream, &ROWS, &["copy_columns", word_name(word)], rows * width, &arguments) }
}

pub(in crate::kernels) unsafe fn gather(
    stream: &Stream,
    layout: Table,
    bad_index: BadIndex,
    table: TensorView<'_>,
    indices: TensorView<'_>,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let (from, to) = (table.address() as usize, output.view().address() as usize);
    let row_bytes = layout.width * table.dtype().size();
    let word = widest_word(&[from, to, row_bytes]);
    let layout = Table { width: row_bytes / word, ..layout };
    // Indices are checked even if rows are empty.
    let count = indices.numel() * layout.width.max(1);
    let indices = indices_argument(stream, &indices, bad_index)?;
    // SAFETY: the output has a row for each index, and the kernel reads only rows of the table.
    unsafe {
        launch_each(stream, &ROWS, &["gather", word_name(word)], count, &[&layout, &indices, &from, &to])
    }
}

pub(in crate::kernels) unsafe fn gather_grad(
    stream: &Stream,
    layout: Table,
    bad_index: BadIndex,
    gradient: TensorView<'_>,
    indices: TensorView<'_>,
    table: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let count = indices.numel();
    let indices = indices_argument(stream, &indices, bad_index)?;
    let mut entries = scratch.view().address();
    let mut spare = entries + gather_grad_scratch(count) as u64 / 2;
    // SAFETY: each half of the scratch holds `count` entries, which name only rows of the table
    // and of the gradient.
    unsafe {
        launch_each(stream, &ROWS, &["list_rows"], count, &[&layout, &indices, &entries])?;
        for run in (0..count.next_power_of_two().ilog2()).map(|pass| 1usize << pass) {
            launch_each(stream, &ROWS, &["merge_rows"], count, &[&entries, &spare, &count, &run])?;
            std::mem::swap(&mut entries, &mut spare);
        }
        let arguments: [&dyn Argument; _] =
            [&entries, &count, &layout.width, &gradient.address(), &table.view().address()];
        launch_each(stream, &ROWS, &["sum_rows", gradient.dtype().name()], gradient.numel(), &arguments)
    }
}

pub(in crate::kernels) unsafe fn one_hot(
    stream: &Stream,
    layout: Table,
    bad_index: BadIndex,
    indices: TensorView<'_>,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let arguments: [&dyn Argument; _] =
        [&layout, &indices_argument(stream, &indices, bad_index)?, &output.view().address()];
    // SAFETY: for each index, the output has an element for each of the layout's rows.
    unsafe { launch_each(stream, &ROWS, &["one_hot"], indices.numel(), &arguments) }
}
