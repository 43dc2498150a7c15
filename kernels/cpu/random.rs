//! Random fills for the host; `cuda/random.cu` does the same arithmetic.

use std::f64::consts::TAU;

use super::math::Math;
use super::number::{Number, with_float};
use super::vectorised::vectorised;
use crate::error::Result;
use crate::kernels::arguments::random::{Distribution, Truncated, draw};
use crate::tensor::{DType, TensorViewMut};

pub(in crate::kernels) fn fill(
    distribution: Distribution,
    key: u64,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let dtype = output.view().dtype();
    match distribution {
        Distribution::Uniform { min, max } => {
            with_float!(dtype, T => uniform::<T>(key, min, max, output.into_slice()?))
        }
        Distribution::Normal { mean, deviation } => {
            with_float!(dtype, T => normal::<T>(key, mean, deviation, output.into_slice()?));
        }
        Distribution::Truncated(Truncated {
            mean,
            deviation,
            shares: [first, last],
            bounds: [low, high],
        }) => {
            let value = |index| {
                (mean + deviation * quantile(first + (last - first) * unit(key, index))).clamp(low, high)
            };
            with_float!(dtype, T => generate(output.into_slice()?, |index| T::rounded(value(index))));
        }
        Distribution::Integers { low, high } => {
            let span = u128::from(high.abs_diff(low));
            let value = |index| low.wrapping_add(((u128::from(draw(key, index)) * span) >> 64) as i64);
            match dtype {
                DType::I32 => generate(output.into_slice()?, |index| value(index) as i32),
                _ => generate(output.into_slice()?, value),
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn generate<T>(output: &mut [T], value: impl Fn(usize) -> T) {
    for (index, output) in output.iter_mut().enumerate() {
        *output = value(index);
    }
}

/// A multiple of 2^-52 in `[0, 1)`.
#[inline(always)]
fn unit(key: u64, index: usize) -> f64 {
    f64::from_bits(1f64.to_bits() | draw(key, index) >> 12) - 1.0
}

fn uniform<T: Number>(key: u64, min: f64, max: f64, output: &mut [T]) {
    let lowest = T::rounded(min);
    vectorised(
        output.len(),
        #[inline(always)]
        move || {
            generate(
                output,
                #[inline(always)]
                |index| {
                    let value = T::rounded(min + (max - min) * unit(key, index));
                    if value.double() < max { value } else { lowest }
                },
            );
        },
    );
}

/// The Box-Muller transform, which turns two uniform numbers into two normal ones.
fn normal<T: Number>(key: u64, mean: f64, deviation: f64, output: &mut [T]) {
    for (pair, values) in output.chunks_mut(2).enumerate() {
        let radius = deviation * (-2.0 * (1.0 - unit(key, 2 * pair)).ln()).sqrt();
        let (sine, cosine) = (TAU * unit(key, 2 * pair + 1)).sin_cos();
        for (value, side) in values.iter_mut().zip([sine, cosine]) {
            *value = T::rounded(mean + radius * side);
        }
    }
}

/// The inverse of the standard normal distribution function, and finite even at 0, 1 and NaN: formula
/// 26.2.23 of Abramowitz and Stegun, then a step of Halley's method.
fn quantile(share: f64) -> f64 {
    let tail = share.min(1.0 - share).max(1e-300);
    let t = (-2.0 * tail.ln()).sqrt();
    let rough = (2.515_517 + t * (0.802_853 + t * 0.010_328))
        / (1.0 + t * (1.432_788 + t * (0.189_269 + t * 0.001_308)))
        - t;
    let step = (rough.normal_cdf() - tail) * TAU.sqrt() * (0.5 * rough * rough).exp();
    let lower = rough - step / (1.0 + 0.5 * rough * step);
    if share > 0.5 { -lower } else { lower }
}
