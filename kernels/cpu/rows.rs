//! Moves rows on the host.

use super::number::{Number, with_float};
use super::vectorised::vectorised;
use crate::error::Result;
use crate::kernels::arguments::rows::{BadIndex, Columns, Table};
use crate::tensor::{DType, TensorView, TensorViewMut};

/// The columns that are summed at a time, on the stack.
const TILE: usize = 128;

pub(in crate::kernels) fn copy_columns(
    from: TensorView<'_>,
    from_columns: Columns,
    to: TensorViewMut<'_>,
    to_columns: Columns,
    rows: usize,
    width: usize,
) -> Result<()> {
    let size = from.dtype().size();
    let sources = from.as_bytes()?[from_columns.offset * size..].chunks(from_columns.stride * size);
    let targets = to.into_bytes()?[to_columns.offset * size..].chunks_mut(to_columns.stride * size);
    for (target, source) in targets.zip(sources).take(rows) {
        target[..width * size].copy_from_slice(&source[..width * size]);
    }
    Ok(())
}

/// Calls `visit` with the position of each index, and its row if the table has it.
fn locate(
    layout: Table,
    bad_index: BadIndex,
    indices: TensorView<'_>,
    mut visit: impl FnMut(usize, Option<usize>),
) -> Result<()> {
    let check = |(position, given): (usize, i64)| {
        let index = if given < 0 { given + layout.wrap } else { given };
        if index < 0 || (0..=index).contains(&layout.limit) {
            return Err(bad_index([given, position as i64, layout.limit]));
        }
        visit(position, usize::try_from(index - layout.start).ok().filter(|&row| row < layout.rows));
        Ok(())
    };
    match indices.dtype() {
        DType::I32 => {
            indices.as_slice::<i32>()?.iter().map(|&index| index.into()).enumerate().try_for_each(check)
        }
        _ => indices.as_slice::<i64>()?.iter().copied().enumerate().try_for_each(check),
    }
}

pub(in crate::kernels) fn gather(
    layout: Table,
    bad_index: BadIndex,
    table: TensorView<'_>,
    indices: TensorView<'_>,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let bytes = layout.width * table.dtype().size();
    let (table, output) = (table.as_bytes()?, output.into_bytes()?);
    locate(layout, bad_index, indices, |position, row| {
        let target = &mut output[position * bytes..][..bytes];
        match row {
            Some(row) => target.copy_from_slice(&table[row * bytes..][..bytes]),
            None => target.fill(0),
        }
    })
}

pub(in crate::kernels) fn gather_grad(
    layout: Table,
    bad_index: BadIndex,
    gradient: TensorView<'_>,
    indices: TensorView<'_>,
    table: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let scratch = &mut scratch.into_bytes()?[..indices.numel() * size_of::<[usize; 2]>()];
    let entries: &mut [[usize; 2]] = bytemuck::cast_slice_mut(scratch);
    let mut found = 0;
    locate(layout, bad_index, indices, |position, row| {
        if let Some(row) = row {
            entries[found] = [row, position];
            found += 1;
        }
    })?;
    let entries = &mut entries[..found];
    entries.sort_unstable();
    with_float!(gradient.dtype(), T => sum_rows::<T>(entries, layout.width, gradient.as_slice()?, table.into_slice()?));
    Ok(())
}

/// `entries` are sorted pairs of a row in `table` and one in `gradient`.
fn sum_rows<T: Number>(entries: &[[usize; 2]], width: usize, gradient: &[T], table: &mut [T]) {
    vectorised(
        width,
        #[inline(always)]
        move || {
            let mut sums = [T::Wide::default(); TILE];
            for group in entries.chunk_by(|a, b| a[0] == b[0]) {
                for (tile, target) in table[group[0][0] * width..][..width].chunks_mut(TILE).enumerate() {
                    let sums = &mut sums[..target.len()];
                    sums.fill(T::Wide::default());
                    for [_, position] in group {
                        for (sum, value) in sums.iter_mut().zip(&gradient[position * width + tile * TILE..]) {
                            *sum = *sum + value.widen();
                        }
                    }
                    for (target, sum) in target.iter_mut().zip(sums) {
                        *target = T::narrow(*sum);
                    }
                }
            }
        },
    );
}

pub(in crate::kernels) fn one_hot(
    layout: Table,
    bad_index: BadIndex,
    indices: TensorView<'_>,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let output = output.into_slice::<f32>()?;
    locate(layout, bad_index, indices, |position, row| {
        if let Some(row) = row {
            output[position * layout.rows + row] = 1.0;
        }
    })
}
