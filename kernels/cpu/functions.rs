//! Functions of one number on the host.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::math::Math;
use super::number::{Number, with_float};
use super::tiles::{Source, each, for_tiles};
use super::vectorised::vectorised;
use crate::error::Result;
use crate::kernels::arguments::functions::{Function, Unary};
use crate::tensor::{DType, InOut, TensorView, TensorViewMut, with_element};

/// The root of 2 / pi, and the weight of the cube in GELU's approximation.
const GELU: [f64; 2] = [FRAC_2_SQRT_PI * FRAC_1_SQRT_2, 0.044715];

pub(in crate::kernels) fn apply(unary: Unary, data: InOut<'_>) -> Result<()> {
    with_float!(data.input().dtype(), T => {
        let (input, output) = Source::<T>::split(data, Source::Dense)?;
        for_tiles([input], output, |inputs, outputs| values(unary, inputs, outputs));
    });
    Ok(())
}

fn power<W: Math>(base: W, exponent: f64) -> W {
    W::of(base.into_f64().powf(exponent))
}

#[inline(always)]
fn clip<W: Math>(x: W, low: W, high: W) -> W {
    match () {
        () if x < low => low,
        () if x > high => high,
        () => x,
    }
}

#[inline(never)]
fn values<W: Math>(Unary { function, terms }: Unary, xs: [&[W]; 1], out: &mut [W]) {
    let ([a, b], [root, cubic], [zero, half, one, six]) =
        (terms.map(W::of), GELU.map(W::of), [0.0, 0.5, 1.0, 6.0].map(W::of));
    match function {
        Function::Sigmoid => each!(xs, out, |[x]| x.sigmoid()),
        Function::Tanh => each!(xs, out, |[x]| x.tanh()),
        Function::Sqrt => each!(xs, out, |[x]| x.sqrt()),
        Function::Rsqrt => each!(xs, out, |[x]| one / x.sqrt()),
        Function::Exp => each!(xs, out, |[x]| x.exp()),
        Function::Reciprocal => each!(xs, out, |[x]| one / x),
        Function::Relu6 => each!(xs, out, |[x]| clip(x, zero, six)),
        Function::Gelu => each!(xs, out, |[x]| x * x.normal_cdf()),
        Function::GeluTanh => {
            each!(xs, out, |[x]| half * x * (one + (root * (x + cubic * x * x * x)).tanh()))
        }
        Function::Silu => each!(xs, out, |[x]| x * x.sigmoid()),
        Function::Log => each!(xs, out, |[x]| x.ln()),
        Function::Abs => each!(xs, out, |[x]| x.abs()),
        Function::Square => each!(xs, out, |[x]| x * x),
        Function::Sign => each!(xs, out, |[x]| match () {
            () if x > zero => one,
            () if x < zero => -one,
            () => x.abs(),
        }),
        Function::Cos => each!(xs, out, |[x]| W::of(x.into_f64().cos())),
        Function::Acos => each!(xs, out, |[x]| W::of(x.into_f64().acos())),
        Function::HardSwish => each!(xs, out, |[x]| x * clip(x + half * six, zero, six) / six),
        Function::Elu => each!(xs, out, |[x]| if x > zero { x } else { a * (x.exp() - one) }),
        Function::Softplus => each!(xs, out, |[x]| if a * x > b { x } else { (a * x).exp().ln_1p() / a }),
        Function::LeakyRelu => each!(xs, out, |[x]| if x < zero { a * x } else { x }),
        Function::Pow => each!(xs, out, |[x]| power(x, terms[0])),
        Function::Clip => each!(xs, out, |[x]| clip(x, a, b)),
        Function::Divide => each!(xs, out, |[x]| x / a),
    }
}

pub(in crate::kernels) fn derive(unary: Unary, gradient: InOut<'_>, saved: TensorView<'_>) -> Result<()> {
    with_float!(saved.dtype(), T => {
        let (gradient, output) = Source::<T>::split(gradient, Source::Dense)?;
        let sources = [gradient, Source::Dense(saved.as_slice()?)];
        for_tiles(sources, output, |inputs, outputs| slopes(unary, inputs, outputs));
    });
    Ok(())
}

/// Each formula takes the gradient, and the argument `x` or the value `y`.
#[inline(never)]
fn slopes<W: Math>(Unary { function, terms }: Unary, pairs: [&[W]; 2], out: &mut [W]) {
    let ([a, b], [root, cubic]) = (terms.map(W::of), GELU.map(W::of));
    let [zero, half, one, two, three, six] = [0.0, 0.5, 1.0, 2.0, 3.0, 6.0].map(W::of);
    match function {
        Function::Sigmoid => each!(pairs, out, |[g, y]| g * y * (one - y)),
        Function::Tanh => each!(pairs, out, |[g, y]| g * (one - y * y)),
        Function::Sqrt => each!(pairs, out, |[g, y]| half * g / y),
        Function::Rsqrt => each!(pairs, out, |[g, y]| -half * g * y * y * y),
        Function::Exp => each!(pairs, out, |[g, y]| g * y),
        Function::Reciprocal => each!(pairs, out, |[g, y]| -g * y * y),
        Function::Relu6 => each!(pairs, out, |[g, y]| if y > zero && y < six { g } else { zero }),
        Function::Gelu => {
            each!(pairs, out, |[g, x]| g * (x.normal_cdf() + half * root * x * (-half * x * x).exp()))
        }
        Function::GeluTanh => each!(pairs, out, |[g, x]| {
            let tanh = (root * (x + cubic * x * x * x)).tanh();
            half * g * (one + tanh + x * (one - tanh * tanh) * root * (one + three * cubic * x * x))
        }),
        Function::Silu => each!(pairs, out, |[g, x]| {
            let sigmoid = x.sigmoid();
            g * sigmoid * (one + x * (one - sigmoid))
        }),
        Function::Log => each!(pairs, out, |[g, x]| g / x),
        Function::Abs => each!(pairs, out, |[g, x]| if x == zero { zero } else { g * (x / x.abs()) }),
        Function::Square => each!(pairs, out, |[g, x]| two * g * x),
        Function::Sign => out.fill(zero),
        Function::Cos => each!(pairs, out, |[g, x]| -g * W::of(x.into_f64().sin())),
        Function::Acos => each!(pairs, out, |[g, x]| -g / (one - x * x).sqrt()),
        Function::HardSwish => each!(pairs, out, |[g, x]| match () {
            () if x <= -three => zero,
            () if x >= three => g,
            () => g * (x / three + half),
        }),
        Function::Elu => each!(pairs, out, |[g, x]| if x > zero { g } else { g * a * x.exp() }),
        Function::Softplus => each!(pairs, out, |[g, x]| if a * x > b { g } else { g * (a * x).sigmoid() }),
        Function::LeakyRelu => each!(pairs, out, |[g, x]| match () {
            () if x < zero => a * g,
            () if x >= zero => g,
            () => zero,
        }),
        Function::Pow if a == zero => out.fill(zero),
        Function::Pow => each!(pairs, out, |[g, x]| g * a * power(x, terms[0] - 1.0)),
        Function::Clip => each!(pairs, out, |[g, x]| if x >= a && x <= b { g } else { zero }),
        Function::Divide => each!(pairs, out, |[g, _]| g / a),
    }
}

/// Elements pass through a tile of i64 or f64, which needs two loops for each dtype and not one for each pair.
pub(in crate::kernels) fn cast(from: TensorView<'_>, mut to: TensorViewMut<'_>) -> Result<()> {
    const TILE: usize = 256;
    let (target, mut tile) = (to.view().dtype(), [0_i64; TILE]);
    let is_whole = !from.dtype().is_float() && !target.is_float() && target != DType::Bool;
    for start in (0..from.numel()).step_by(TILE) {
        let len = TILE.min(from.numel() - start);
        let (from, to, tile) = (from.partial(start, len)?, to.take_front(len)?, &mut tile[..len]);
        with_element!(from.dtype(), T => load::<T>(from.as_slice()?, tile, is_whole));
        if target == DType::Bool {
            convert(bytemuck::cast_slice(tile), to.into_slice()?, |value: f64| u8::from(value != 0.0));
        } else {
            with_element!(target, T => store::<T>(tile, to.into_slice()?, is_whole));
        }
    }
    Ok(())
}

#[inline(always)]
fn convert<A: Copy, B>(from: &[A], to: &mut [B], change: impl Fn(A) -> B) {
    vectorised(
        to.len(),
        #[inline(always)]
        move || {
            for (to, &from) in to.iter_mut().zip(from) {
                *to = change(from);
            }
        },
    );
}

fn load<T: Number>(from: &[T], tile: &mut [i64], is_whole: bool) {
    if is_whole && !T::DTYPE.is_float() {
        convert(from, bytemuck::cast_slice_mut(tile), T::widen);
    } else {
        convert(from, bytemuck::cast_slice_mut(tile), T::double);
    }
}

fn store<T: Number>(tile: &[i64], to: &mut [T], is_whole: bool) {
    if is_whole && !T::DTYPE.is_float() {
        convert(bytemuck::cast_slice(tile), to, T::narrow);
    } else {
        convert(bytemuck::cast_slice(tile), to, T::rounded);
    }
}
