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

/// The Taylor series' coefficients, times 2^HEADROOM.
const SERIES: [f64; 14] = {
    let mut series = [(1 << HEADROOM) as f64; 14];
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
    let (exponent_bias, degree) = if size_of::<V::Real>() == 4 { (127, 6) } else { (1023, 13) };
    let bias = f64::from(exponent_bias - HEADROOM);
    let x = constant(x, -bias * LN_2).larger(x);

    // x = n ln 2 + r. Adding `rounder` leaves the integer n + bias in the low bits.
    let rounder = constant(x, (3u64 << (V::Real::FRACTION_BITS - 1)) as f64 + bias);
    let rounded = x.mul_add(constant(x, LOG2_E), rounder);
    let n = rounded - rounder;
    let r = n.mul_add(constant(x, -LN_2_LOW), n.mul_add(constant(x, -LN_2_HIGH), x));

    let mut series = constant(x, SERIES[degree]) * factor;
    for &coefficient in SERIES[..degree].iter().rev() {
        series = series.mul_add(r, constant(x, coefficient) * factor);
    }
    series * rounded.low_bits_as_exponent()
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
