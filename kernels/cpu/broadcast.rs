//! Functions of two tensors, and strided copies, on the host.

use super::elementwise::add_to_rows;
use super::math::Math;
use super::number::{Wide, with_float};
use super::tiles::{Cursor, Source, each, for_tiles};
use crate::error::Result;
use crate::kernels::arguments::broadcast::Binary;
use crate::kernels::arguments::walk::Walk;
use crate::tensor::{InOut, TensorView, TensorViewMut, with_element};

pub(in crate::kernels) fn binary(
    function: Binary,
    walk: &Walk,
    data: InOut<'_>,
    y: TensorView<'_>,
) -> Result<()> {
    if function == Binary::Add && y.numel() == walk.dims[0] && walk.strides[1][0] == 1 && walk.is_dense(0) {
        return add_to_rows(data, y);
    }
    with_element!(y.dtype(), T => {
        let (x, output) = Source::<T>::split(data, |x| Source::side(x, walk, 0))?;
        let sources = [x, Source::side(y.as_slice()?, walk, 1)];
        for_tiles(sources, output, |operands, outputs| values(function, operands, outputs));
    });
    Ok(())
}

#[inline(always)]
fn is_nan<W: Wide>(value: W) -> bool {
    value.partial_cmp(&value).is_none()
}

#[inline(never)]
fn values<W: Wide>(function: Binary, pairs: [&[W]; 2], out: &mut [W]) {
    let [no, yes] = [0.0, 1.0].map(W::of);
    match function {
        Binary::Add => each!(pairs, out, |[x, y]| x + y),
        Binary::Sub => each!(pairs, out, |[x, y]| x - y),
        Binary::Mul => each!(pairs, out, |[x, y]| x * y),
        Binary::Div => each!(pairs, out, |[x, y]| x / y),
        Binary::Max => each!(pairs, out, |[x, y]| if x > y || is_nan(x) { x } else { y }),
        Binary::Min => each!(pairs, out, |[x, y]| if x < y || is_nan(x) { x } else { y }),
        Binary::Pow => each!(pairs, out, |[x, y]| W::of(x.into_f64().powf(y.into_f64()))),
        Binary::Prelu => each!(pairs, out, |[x, y]| if x > no { x } else { x * y }),
        Binary::Equal => each!(pairs, out, |[x, y]| if x == y { yes } else { no }),
        Binary::NotEqual => each!(pairs, out, |[x, y]| if x == y { no } else { yes }),
        Binary::Less => each!(pairs, out, |[x, y]| if x < y { yes } else { no }),
        Binary::LessEqual => each!(pairs, out, |[x, y]| if x <= y { yes } else { no }),
    }
}

pub(in crate::kernels) fn binary_grad(
    function: Binary,
    side: usize,
    walk: &Walk,
    gradient: InOut<'_>,
    [x, y]: [TensorView<'_>; 2],
) -> Result<()> {
    with_float!(x.dtype(), T => {
        let (gradient, output) = Source::<T>::split(gradient, Source::Dense)?;
        let sources = [gradient, Source::side(x.as_slice()?, walk, 0), Source::side(y.as_slice()?, walk, 1)];
        for_tiles(sources, output, |operands, outputs| slopes(function, side, operands, outputs));
    });
    Ok(())
}

#[inline(never)]
fn slopes<W: Math>(function: Binary, side: usize, [gs, xs, ys]: [&[W]; 3], out: &mut [W]) {
    let [zero, half, one] = [0.0, 0.5, 1.0].map(W::of);
    let power = |base: W, exponent: W| W::of(base.into_f64().powf(exponent.into_f64()));
    match (function, side) {
        (Binary::Add, _) | (Binary::Sub, 0) => out.copy_from_slice(gs),
        (Binary::Sub, _) => each!([gs], out, |[g]| -g),
        (Binary::Mul, _) => each!([gs, [ys, xs][side]], out, |[g, other]| g * other),
        (Binary::Div, 0) => each!([gs, ys], out, |[g, y]| g / y),
        (Binary::Div, _) => each!([gs, xs, ys], out, |[g, x, y]| -g * (x / y) / y),
        (Binary::Max | Binary::Min, _) => {
            let wins_above = (function == Binary::Max) == (side == 0);
            let operands = if wins_above { [gs, xs, ys] } else { [gs, ys, xs] };
            each!(operands, out, |[g, high, low]| match () {
                () if high > low => g,
                () if high == low => half * g,
                () => zero,
            })
        }
        (Binary::Pow, 0) => {
            each!([gs, xs, ys], out, |[g, x, y]| if y == zero { zero } else { g * y * power(x, y - one) })
        }
        (Binary::Pow, _) => {
            each!([gs, xs, ys], out, |[g, x, y]| if x == zero && y >= zero {
                zero
            } else {
                g * x.ln() * power(x, y)
            })
        }
        (Binary::Prelu, 0) => each!([gs, xs, ys], out, |[g, x, y]| if x > zero { g } else { g * y }),
        (Binary::Prelu, _) => each!([gs, xs], out, |[g, x]| if x > zero { zero } else { g * x }),
        (Binary::Equal | Binary::NotEqual | Binary::Less | Binary::LessEqual, _) => out.fill(zero),
    }
}

pub(in crate::kernels) fn copy(walk: &Walk, from: TensorView<'_>, to: TensorViewMut<'_>) -> Result<()> {
    let (size, from, to) = (from.dtype().size(), from.as_bytes()?, to.into_bytes()?);
    match size {
        1 => copy_words(walk, from, to),
        2 => copy_words::<u16>(walk, bytemuck::cast_slice(from), bytemuck::cast_slice_mut(to)),
        4 => copy_words::<u32>(walk, bytemuck::cast_slice(from), bytemuck::cast_slice_mut(to)),
        _ => copy_words::<u64>(walk, bytemuck::cast_slice(from), bytemuck::cast_slice_mut(to)),
    }
    Ok(())
}

fn copy_words<T: Copy>(walk: &Walk, from: &[T], to: &mut [T]) {
    let (mut cursor, len, strides) =
        (Cursor::new(walk), walk.dims[0], walk.strides.map(|strides| strides[0]));
    for _ in 0..walk.count.checked_div(len).unwrap_or(0) {
        let ([source, target], _) = cursor.advance(len);
        let (from, to) = (&from[source..], &mut to[target..]);
        match strides {
            [1, 1] => to[..len].copy_from_slice(&from[..len]),
            [0, 1] => to[..len].fill(from[0]),
            [read, write] => (0..len).for_each(|index| to[index * write] = from[index * read]),
        }
    }
}
