//! Kernels that move rows: by index, or between matrices of different widths.

use super::arguments::rows::{BadIndex, Table};
pub(crate) use super::arguments::rows::{Columns, gather_grad_scratch};
use super::operands::{dispatch, expect, expect_float, expect_place, expect_scratch};
use crate::device::Stream;
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, TensorView, TensorViewMut};

impl Columns {
    /// Checks that `rows` rows of `width` elements, neither of them 0, lie apart within `view`.
    fn expect_within(self, view: &TensorView<'_>, rows: usize, width: usize) -> Result<()> {
        let Self { offset, stride } = self;
        let end = (rows - 1).saturating_mul(stride).saturating_add(offset).saturating_add(width);
        ensure!(
            end <= view.numel() && (width..=view.numel()).contains(&stride),
            "{rows} rows of {width} elements, {stride} apart from {offset} on, do not fit {}",
            view.spec()
        );
        Ok(())
    }
}

/// Copies `rows` rows of `width` elements of any dtype.
pub(crate) fn copy_columns(
    stream: &Stream,
    from: TensorView<'_>,
    from_columns: Columns,
    to: TensorViewMut<'_>,
    to_columns: Columns,
    rows: usize,
    width: usize,
) -> Result<()> {
    expect_place(stream, &from)?;
    expect(stream, to.view(), from.dtype(), to.view().numel())?;
    if rows == 0 || width == 0 {
        return Ok(());
    }
    from_columns.expect_within(&from, rows, width)?;
    to_columns.expect_within(to.view(), rows, width)?;
    dispatch!(stream, rows::copy_columns(from, from_columns, to, to_columns, rows, width))
}

/// How indices name the rows of a table.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lookup {
    /// Each index is a row; negative ones count from the end.
    Gather,
    /// The table holds the ids from `start` on. Other ids of the vocabulary have no row here.
    Embedding { start: i64, vocabulary: Option<i64> },
}

impl Lookup {
    /// Checks that `picked` has a row of `table` for each index.
    fn check(
        self,
        stream: &Stream,
        table: &TensorView<'_>,
        indices: &TensorView<'_>,
        picked: &TensorView<'_>,
    ) -> Result<(Table, BadIndex)> {
        expect_place(stream, table)?;
        expect_indices(stream, indices)?;
        let (&rows, row) =
            table.dims().split_first().ok_or_else(|| error!(Invalid, "{} has no rows", table.spec()))?;
        let width = row.iter().product();
        expect(stream, picked, table.dtype(), indices.numel().saturating_mul(width))?;
        Ok(match self {
            Self::Gather => (Table { rows, width, start: 0, limit: rows as i64, wrap: rows as i64 }, bad_row),
            Self::Embedding { start, vocabulary } => {
                ensure!(start >= 0, "a table cannot start at id {start}");
                (Table { rows, width, start, limit: vocabulary.unwrap_or(-1), wrap: 0 }, bad_id)
            }
        })
    }
}

fn expect_indices(stream: &Stream, indices: &TensorView<'_>) -> Result<()> {
    let integers = matches!(indices.dtype(), DType::I32 | DType::I64);
    ensure!(integers, "expected indices of int32 or int64, got {}", indices.spec());
    expect_place(stream, indices)
}

fn bad_row([index, position, rows]: [i64; 3]) -> Error {
    error!(Invalid, "gather index {index} at position {position} is out of range for {rows} rows")
}

fn bad_id([id, position, vocabulary]: [i64; 3]) -> Error {
    match id {
        ..0 => error!(Invalid, "c_embedding id {id} at position {position} is out of range: it is negative"),
        _ => error!(
            Invalid,
            "c_embedding id {id} at position {position} is out of range for vocab_size {vocabulary}"
        ),
    }
}

/// Writes each index's row of `table`, or zeros if it has none there.
pub(crate) fn gather(
    stream: &Stream,
    lookup: Lookup,
    table: TensorView<'_>,
    indices: TensorView<'_>,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let (layout, bad_index) = lookup.check(stream, &table, &indices, output.view())?;
    dispatch!(stream, rows::gather(layout, bad_index, table, indices, output))
}

/// Sets each row of `table` to the sum of the rows of `gradient` whose index names it.
///
/// The indices are sorted first, so every sum runs in their order, on the GPU too.
pub(crate) fn gather_grad(
    stream: &Stream,
    lookup: Lookup,
    gradient: TensorView<'_>,
    indices: TensorView<'_>,
    mut table: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let (layout, bad_index) = lookup.check(stream, table.view(), &indices, &gradient)?;
    expect_float(&gradient)?;
    expect_scratch(stream, scratch.view(), gather_grad_scratch(indices.numel()))?;
    super::elementwise::fill(stream, 0, table.reborrow())?;
    if indices.numel() == 0 {
        return Ok(());
    }
    dispatch!(stream, rows::gather_grad(layout, bad_index, gradient, indices, table, scratch))
}

/// Writes `depth` float32s for each index, with a 1 at that place and 0 at the others.
pub(crate) fn one_hot(
    stream: &Stream,
    depth: usize,
    indices: TensorView<'_>,
    mut output: TensorViewMut<'_>,
) -> Result<()> {
    let bad_index: BadIndex = |[index, position, depth]| {
        error!(Invalid, "one_hot_v2 index {index} at position {position} is out of range for depth {depth}")
    };
    expect_indices(stream, &indices)?;
    expect(stream, output.view(), DType::F32, indices.numel().saturating_mul(depth))?;
    super::elementwise::fill(stream, 0, output.reborrow())?;
    let layout = Table { rows: depth, width: 1, start: 0, limit: depth as i64, wrap: 0 };
    dispatch!(stream, rows::one_hot(layout, bad_index, indices, output))
}
