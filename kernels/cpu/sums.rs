//! Sums and L2 norms on the host.

use super::number::{Number, Wide, with_float};
use super::tiles::Cursor;
use super::vectorised::vectorised;
use crate::error::Result;
use crate::kernels::arguments::sums::{Lines, Total};
use crate::kernels::arguments::walk::Walk;
use crate::tensor::{TensorView, TensorViewMut};

/// Running sums per contiguous line. The same at every SIMD level, and so are the results.
const LANES: usize = 16;
/// The interleaved lines that are summed at a time, on the stack.
const TILE: usize = 256;

/// The sum of `term` over pairs of elements.
#[inline(always)]
fn sum_pairs<T: Number>(left: &[T], right: &[T], term: impl Fn(f64, f64) -> f64) -> f64 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            lanes[lane] += term(left[lane].double(), right[lane].double());
        }
    }
    let rest = left_rest.iter().zip(right_rest).map(|(left, right)| term(left.double(), right.double()));
    lanes.into_iter().chain(rest).sum()
}

pub(in crate::kernels) fn sum(
    total: Total,
    walk: &Walk,
    input: TensorView<'_>,
    output: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let (sums, terms) =
        (&mut scratch.into_slice::<f64>()?[..output.view().numel()], walk.count / output.view().numel());
    sums.fill(0.0);
    with_float!(input.dtype(), T => {
        let (values, output) = (input.as_slice::<T>()?, output.into_slice::<T>()?);
        vectorised(values.len(), #[inline(always)] move || {
            match total {
                Total::Sum | Total::Mean => accumulate(walk, values, sums, |value| value),
                Total::Squares | Total::RootOfSquares => accumulate(walk, values, sums, |value| value * value),
            }
            match total {
                Total::Mean => sums.iter_mut().for_each(|sum| *sum /= terms as f64),
                Total::RootOfSquares => sums.iter_mut().for_each(|sum| *sum = sum.sqrt()),
                Total::Sum | Total::Squares => {}
            }
            for (output, &sum) in output.iter_mut().zip(&*sums) {
                *output = T::rounded(sum);
            }
        });
    });
    Ok(())
}

/// Adds the `term` of each value to the sum that the walk's second side names.
#[inline(always)]
fn accumulate<T: Number>(walk: &Walk, values: &[T], sums: &mut [f64], term: impl Fn(f64) -> f64) {
    let mut cursor = Cursor::new(walk);
    for row in values.chunks(walk.dims[0].max(1)) {
        let ([_, first], _) = cursor.advance(row.len());
        if walk.strides[1][0] == 0 {
            sums[first] += sum_pairs(row, row, |value, _| term(value));
        } else {
            for (sum, value) in sums[first..].iter_mut().zip(row) {
                *sum += term(value.double());
            }
        }
    }
}

/// Gives `summarise` each line's number and the dot product of `left` and `right` along it, then
/// sets the line's outputs to `combine` of their two elements and that summary.
#[inline(always)]
fn along_lines<T: Number, S: Copy + Default>(
    Lines { count, len, step }: Lines,
    [left, right]: [&[T]; 2],
    output: &mut [T],
    mut summarise: impl FnMut(usize, f64) -> S,
    combine: impl Fn(T::Wide, T::Wide, S) -> T::Wide,
) {
    if step == 1 {
        for line in 0..count {
            let (left, right) = (&left[line * len..][..len], &right[line * len..][..len]);
            let summary = summarise(line, sum_pairs(left, right, |left, right| left * right));
            for ((output, left), right) in output[line * len..].iter_mut().zip(left).zip(right) {
                *output = T::narrow(combine(left.widen(), right.widen(), summary));
            }
        }
        return;
    }
    let (mut dots, mut summaries) = ([0.0; TILE], [S::default(); TILE]);
    let mut line = 0;
    while line < count {
        let width = TILE.min(step - line % step);
        let starts = (0..len).map(|index| (line / step * len + index) * step + line % step);
        let dots = &mut dots[..width];
        dots.fill(0.0);
        for start in starts.clone() {
            for ((dot, left), right) in dots.iter_mut().zip(&left[start..]).zip(&right[start..]) {
                *dot += left.double() * right.double();
            }
        }
        for (offset, &dot) in dots.iter().enumerate() {
            summaries[offset] = summarise(line + offset, dot);
        }
        for start in starts {
            let inputs = left[start..].iter().zip(&right[start..]).zip(&summaries[..width]);
            for (output, ((left, right), &summary)) in output[start..].iter_mut().zip(inputs) {
                *output = T::narrow(combine(left.widen(), right.widen(), summary));
            }
        }
        line += width;
    }
}

pub(in crate::kernels) fn norm(
    lines: Lines,
    input: TensorView<'_>,
    epsilon: f64,
    output: TensorViewMut<'_>,
    norms: TensorViewMut<'_>,
) -> Result<()> {
    with_float!(input.dtype(), T => {
        let (input, output, norms) = (input.as_slice::<T>()?, output.into_slice()?, norms.into_slice()?);
        let keep_norm = |line: usize, squares: f64| {
            let norm = <T as Number>::Wide::of((squares + epsilon).sqrt());
            norms[line] = T::narrow(norm);
            norm
        };
        vectorised(input.len(), #[inline(always)] || {
            along_lines(lines, [input, input], output, keep_norm, |value, _, norm| value / norm);
        });
    });
    Ok(())
}

pub(in crate::kernels) fn norm_grad(
    lines: Lines,
    input: TensorView<'_>,
    norms: TensorView<'_>,
    gradient: TensorView<'_>,
    output: TensorViewMut<'_>,
) -> Result<()> {
    with_float!(input.dtype(), T => {
        let (inputs, output) = ([input.as_slice::<T>()?, gradient.as_slice()?], output.into_slice()?);
        let norms = norms.as_slice::<T>()?;
        let project = |line: usize, dot: f64| {
            let norm = norms[line].double();
            [dot / (norm * norm), norm].map(<T as Number>::Wide::of)
        };
        vectorised(input.numel(), #[inline(always)] || {
            along_lines(lines, inputs, output, project, |value, slope, [along, norm]| (slope - value * along) / norm);
        });
    });
    Ok(())
}
