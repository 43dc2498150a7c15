//! The exponential, as softmax needs it.

use std::f64::consts::{LN_2, LOG2_E};

use super::{Lanes, Real};
use crate::tensor::Convert;

/// ln 2 in two parts. The first is so short that its product with any exponent is exact.
const LN_2_HIGH: f64 = 355.0 / 512.0;
const LN_2_LOW: f64 = -2.121_944_400_546_905_8e-4;

/// Results below 2 to this power times the least normal number are zero. That keeps them, and
/// their products with small gradients, from being subnormal, which is slow on many processors.
const HEADROOM: u32 = 26;

/// The polynomial that starts with 1 and is nearest to e^r, relatively, for |r| <= ln 2 / 2.
const SINGLE_SERIES: [f64; 6] = [1.0, 0.999_999_7, 0.499_991_48, 0.166_676_37, 0.041_898_023, 0.008_290_297];

/// Taylor's.
const DOUBLE_SERIES: [f64; 14] = {
    let mut series = [1.0; 14];
    let mut degree = 1;
    while degree < series.len() {
        series[degree] = series[degree - 1] / degree as f64;
        degree += 1;
    }
    series
};

#[inline(always)]
fn constant<V: Lanes>(like: V, value: f64) -> V {
    like.filled(Convert::from_f64(value))
}

/// e^x for x <= 0, to a few ulps. It is exactly 1 at 0, 0 at -inf, and NaN at NaN.
#[inline(always)]
pub(crate) fn exp<V: Lanes>(x: V) -> V {
    exp_times(x, constant(x, 1.0))
}

/// [`exp`] times a factor under 2^100, which costs nothing if it is the same throughout a loop.
#[inline(always)]
pub(crate) fn exp_times<V: Lanes>(x: V, factor: V) -> V {
    let (series, power) = exp_parts(x, factor);
    series * power
}

/// `sum` plus [`exp`].
#[inline(always)]
pub(crate) fn add_exp<V: Lanes>(sum: V, x: V) -> V {
    let (series, power) = exp_parts(x, constant(x, 1.0));
    series.mul_add(power, sum)
}

/// Two factors of [`exp_times`], of which the second is a power of two.
#[inline(always)]
fn exp_parts<V: Lanes>(x: V, factor: V) -> (V, V) {
    let (exponent_bias, coefficients): (_, &[f64]) =
        if size_of::<V::Real>() == 4 { (127, &SINGLE_SERIES) } else { (1023, &DOUBLE_SERIES) };
    let bias = f64::from(exponent_bias - HEADROOM);
    let x = constant(x, -bias * LN_2).larger(x);

    // x = n ln 2 + r. Adding `rounder` leaves the integer n + bias in the low bits.
    let rounder = constant(x, (3u64 << (V::Real::FRACTION_BITS - 1)) as f64 + bias);
    let rounded = x.mul_add(constant(x, LOG2_E), rounder);
    let n = rounded - rounder;
    let r = n.mul_add(constant(x, -LN_2_LOW), n.mul_add(constant(x, -LN_2_HIGH), x));

    // Terms go in pairs, since the length of the chain of products sets the pace.
    let (square, factor) = (r * r, factor * constant(x, f64::from(1 << HEADROOM)));
    let mut series = pair(coefficients, coefficients.len() - 2, r, factor);
    for first in (0..coefficients.len() / 2 - 1).rev() {
        series = series.mul_add(square, pair(coefficients, 2 * first, r, factor));
    }
    (series, rounded.low_bits_as_exponent())
}

/// `(coefficients[first] + coefficients[first + 1] * r) * factor`
#[inline(always)]
fn pair<V: Lanes>(coefficients: &[f64], first: usize, r: V, factor: V) -> V {
    (constant(r, coefficients[first + 1]) * factor).mul_add(r, constant(r, coefficients[first]) * factor)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::cpu::Level;
    use crate::kernels::cpu::simd::{Isa, with_isa};

    /// `V` is of a level that this processor runs.
    fn check<V: Lanes>(level: Level, epsilon: f64, least: f64) {
        // SAFETY: as said above.
        let at = |x: f64| exp(unsafe { V::splat(Convert::from_f64(x)) }).lanes()[V::WIDTH - 1].to_f64();
        for step in 0..=10_000 {
            let x = V::Real::from_f64(least * (f64::from(step) / 1e4).powi(2)).to_f64();
            assert!((at(x) / x.exp() - 1.0).abs() < 3.0 * epsilon, "{level:?}: exp({x}) = {}", at(x));
        }
        assert_eq!([0.0, 2.0 * least, -1e30, f64::NEG_INFINITY].map(at), [1.0, 0.0, 0.0, 0.0], "{level:?}");
        assert!(at(f64::NAN).is_nan(), "{level:?}");
    }

    #[test]
    fn every_level_is_within_three_ulps() {
        for level in Level::supported() {
            with_isa!(level, I => {
                check::<<I as Isa>::F32>(level, f32::EPSILON.into(), -69.0);
                check::<<I as Isa>::F64>(level, f64::EPSILON, -690.0);
            });
        }
    }
}
