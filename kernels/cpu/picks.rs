//! Picks elements on the host.

use super::number::Number;
use super::vectorised::vectorised;
use crate::error::Result;
use crate::kernels::arguments::picks::Labelled;
use crate::kernels::arguments::rows::BadIndex;
use crate::kernels::arguments::sums::Lines;
use crate::tensor::{TensorView, TensorViewMut, with_element};

pub(in crate::kernels) fn copy_labelled(
    Labelled { classes, stride, ignored }: Labelled,
    bad_label: BadIndex,
    labels: TensorView<'_>,
    is_to_matrix: bool,
    from: TensorView<'_>,
    to: TensorViewMut<'_>,
) -> Result<()> {
    let (size, from, to) = (from.dtype().size(), from.as_bytes()?, to.into_bytes()?);
    for (row, &label) in labels.as_slice::<i64>()?.iter().enumerate().filter(|&(_, &label)| label != ignored)
    {
        if !(0..classes as i64).contains(&label) {
            return Err(bad_label([label, row as i64, classes as i64]));
        }
        let element = row * stride + label as usize;
        let (source, target) = if is_to_matrix { (row, element) } else { (element, row) };
        to[target * size..][..size].copy_from_slice(&from[source * size..][..size]);
    }
    Ok(())
}

/// An integer that is ordered as the number is. Both zeros have one, and NaN has the largest.
#[inline(always)]
fn key<T: Number>(value: T) -> i64 {
    if !T::DTYPE.is_float() {
        return bytemuck::cast_slice(&[value.widen()])[0];
    }
    let (value, magnitude) = (value.double(), value.double().abs().to_bits() as i64);
    match () {
        () if value.is_nan() => i64::MAX,
        () if value < 0.0 => -magnitude,
        () => magnitude,
    }
}

pub(in crate::kernels) fn top(
    Lines { count: lines, len, step }: Lines,
    count: usize,
    is_largest: bool,
    input: TensorView<'_>,
    [values, indices]: [TensorViewMut<'_>; 2],
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    // Keys and indices, which sort into the order that is wanted.
    let entries = &mut scratch.into_slice::<i64>()?.as_chunks_mut::<2>().0[..len];
    let (indices, flip) = (indices.into_slice::<i64>()?, -i64::from(is_largest));
    let (size, bytes, values) = (input.dtype().size(), input.as_bytes()?, values.into_bytes()?);
    for line in 0..lines {
        let [from, to] = [len, count].map(|len| line / step * len * step + line % step);
        with_element!(input.dtype(), T => list(&input.as_slice::<T>()?[from..], step, flip, entries));
        entries.select_nth_unstable(count - 1).0.sort_unstable();
        for (rank, &[_, index]) in entries[..count].iter().enumerate() {
            let (source, target) = (from + index as usize * step, to + rank * step);
            values[target * size..][..size].copy_from_slice(&bytes[source * size..][..size]);
            indices[target] = index;
        }
    }
    Ok(())
}

fn list<T: Number>(line: &[T], step: usize, flip: i64, entries: &mut [[i64; 2]]) {
    vectorised(
        entries.len(),
        #[inline(always)]
        move || {
            for (index, entry) in entries.iter_mut().enumerate() {
                *entry = [key(line[index * step]) ^ flip, index as i64];
            }
        },
    );
}
