//! The passes over class centres on the host. Sums run in the order of `cuda/centres.cu`.

use super::number::{Number, Wide, with_float};
use super::vectorised::vectorised;
use crate::error::Result;
use crate::kernels::arguments::centres::{Descent, LEAST_LENGTH, RowGradient, Selection, bad_index};
use crate::tensor::{DType, TensorView, TensorViewMut};

/// A GPU's warp, whose threads each keep the sums of four neighbouring columns.
const WARP: usize = 32;
const LANES: usize = 4 * WARP;

/// Indices that lie below `limit`.
fn checked(indices: TensorView<'_>, limit: usize) -> Result<&[i64]> {
    let indices = indices.as_slice::<i64>()?;
    match indices.iter().position(|&index| index as u64 >= limit as u64) {
        Some(position) => Err(bad_index([indices[position], position as i64, limit as i64])),
        None => Ok(indices),
    }
}

#[inline(always)]
fn dot<W: Wide, T: Number<Wide = W>>(left: &[W], right: &[T]) -> W {
    let mut lanes = [W::default(); LANES];
    for (left, right) in left.chunks(LANES).zip(right.chunks(LANES)) {
        for (lane, (&left, right)) in lanes.iter_mut().zip(left.iter().zip(right)) {
            *lane = *lane + left * right.widen();
        }
    }
    let mut threads = [W::default(); WARP];
    for (thread, &[a, b, c, d]) in threads.iter_mut().zip(lanes.as_chunks().0) {
        *thread = (a + b) + (c + d);
    }
    for distance in [16, 8, 4, 2, 1] {
        for thread in 0..distance {
            threads[thread] = threads[thread] + threads[thread + distance];
        }
    }
    threads[0]
}

/// Calls `visit` with the position of each selected row, the row, one over its length, and whether
/// that length is [`LEAST_LENGTH`] instead.
#[inline(always)]
fn each_row<W: Wide + Number<Wide = W>>(
    Selection { indices, count, table_rows, width }: Selection<'_>,
    table: TensorView<'_>,
    mut visit: impl FnMut(usize, &[W], W, bool),
) -> Result<()> {
    let (table, least) = (table.as_slice::<W>()?, W::of(LEAST_LENGTH));
    let indices = indices.map(|indices| checked(indices, table_rows)).transpose()?;
    vectorised(
        width,
        #[inline(always)]
        move || {
            for position in 0..count {
                let row = indices.map_or(position, |indices| indices[position] as usize);
                let row = &table[row * width..][..width];
                let length = W::of(dot(row, row).into_f64().sqrt());
                let is_short = length < least;
                visit(position, row, W::of(1.0) / if is_short { least } else { length }, is_short);
            }
        },
    );
    Ok(())
}

pub(in crate::kernels) fn normalise(
    selection: Selection<'_>,
    table: TensorView<'_>,
    units: TensorViewMut<'_>,
) -> Result<()> {
    with_float!(units.view().dtype(), T => {
        let units = units.into_slice::<T>()?;
        each_row::<<T as Number>::Wide>(selection, table, #[inline(always)] |position, row, inverse, _| {
            for (unit, value) in units[position * row.len()..].iter_mut().zip(row) {
                *unit = T::narrow(value * inverse);
            }
        })
    })
}

pub(in crate::kernels) fn normalise_grad(
    selection: Selection<'_>,
    table: TensorView<'_>,
    units_grad: TensorView<'_>,
    rows_grad: TensorViewMut<'_>,
) -> Result<()> {
    with_float!(units_grad.dtype(), T => {
        type W = <T as Number>::Wide;
        let (units_grad, rows_grad) = (units_grad.as_slice::<T>()?, rows_grad.into_slice::<W>()?);
        each_row::<W>(selection, table, #[inline(always)] |position, row, inverse, is_short| {
            let slopes = &units_grad[position * row.len()..][..row.len()];
            let along = if is_short { 0.0 } else { dot(row, slopes) * inverse * inverse };
            for ((output, value), slope) in rows_grad[position * row.len()..].iter_mut().zip(row).zip(slopes) {
                *output = (slope.widen() - value * along) * inverse;
            }
        })
    })
}

pub(in crate::kernels) fn descend(
    selection: Selection<'_>,
    descent: Descent,
    gradient: RowGradient<'_>,
    table: TensorViewMut<'_>,
    velocity: Option<TensorViewMut<'_>>,
) -> Result<()> {
    match table.view().dtype() {
        DType::F32 => descend_as::<f32>(selection, descent, gradient, table, velocity),
        _ => descend_as::<f64>(selection, descent, gradient, table, velocity),
    }
}

fn descend_as<W: Wide + Number>(
    Selection { count, table_rows, width, .. }: Selection<'_>,
    descent: Descent,
    gradient: RowGradient<'_>,
    table: TensorViewMut<'_>,
    velocity: Option<TensorViewMut<'_>>,
) -> Result<()> {
    let (rows, mut positions) = (checked(gradient.rows, table_rows)?, checked(gradient.positions, count)?);
    let (values, table) = (gradient.values.as_slice::<W>()?, table.into_slice::<W>()?);
    let mut velocity = velocity.map(TensorViewMut::into_slice::<W>).transpose()?;
    let [rate, momentum, decay] = [descent.rate, descent.momentum, descent.weight_decay].map(W::of);
    let mut slopes = vec![W::default(); width];
    vectorised(
        width,
        #[inline(always)]
        move || {
            for entries in rows.chunk_by(i64::eq) {
                let start = entries[0] as usize * width;
                let row = &mut table[start..][..width];
                slopes.iter_mut().zip(&*row).for_each(|(slope, &value)| *slope = decay * value);
                for &position in positions.split_off(..entries.len()).unwrap_or_default() {
                    for (slope, &part) in slopes.iter_mut().zip(&values[position as usize * width..]) {
                        *slope = *slope + part;
                    }
                }
                if let Some(velocity) = &mut velocity {
                    for (slope, speed) in slopes.iter_mut().zip(&mut velocity[start..]) {
                        *speed = momentum * *speed + *slope;
                        *slope = if descent.nesterov == 0 { *speed } else { momentum * *speed + *slope };
                    }
                }
                row.iter_mut().zip(&slopes).for_each(|(value, &slope)| *value = *value - rate * slope);
            }
        },
    );
    Ok(())
}
