//! Elementary functions. Those of f32 have only arithmetic and selects, so that loops over them vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};
use std::ops::Neg;

use super::number::Wide;

/// A float type to compute in.
pub(super) trait Math: Wide + Neg<Output = Self> {
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn exp(self) -> Self;
    fn ln(self) -> Self;
    fn tanh(self) -> Self;
    /// The standard normal distribution function.
    fn normal_cdf(self) -> Self;

    #[inline(always)]
    fn sigmoid(self) -> Self {
        Self::of(1.0) / (Self::of(1.0) + (-self).exp())
    }

    /// `ln(1 + self)`, where the quotient makes up for the rounding of the sum.
    #[inline(always)]
    fn ln_1p(self) -> Self {
        let one = Self::of(1.0);
        let rounded = (one + self) - one;
        match () {
            () if rounded == Self::of(0.0) => self,
            () if rounded == self => (one + self).ln(),
            () => (one + self).ln() * (self / rounded),
        }
    }
}

impl Math for f64 {
    #[inline(always)]
    fn abs(self) -> Self {
        self.abs()
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        self.sqrt()
    }

    fn exp(self) -> Self {
        self.exp()
    }

    fn ln(self) -> Self {
        self.ln()
    }

    fn tanh(self) -> Self {
        self.tanh()
    }

    fn normal_cdf(self) -> Self {
        0.5 * libm::erfc(-self * std::f64::consts::FRAC_1_SQRT_2)
    }
}

/// `terms[0] + terms[1] * x + ...`
#[inline(always)]
fn polynomial<const N: usize>(x: f32, terms: [f32; N]) -> f32 {
    let mut sum = terms[N - 1];
    for degree in (0..N - 1).rev() {
        sum = sum * x + terms[degree];
    }
    sum
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

impl Math for f32 {
    #[inline(always)]
    fn abs(self) -> Self {
        self.abs()
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        self.sqrt()
    }

    #[inline(always)]
    fn exp(self) -> Self {
        // Adding this leaves the nearest integer in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        // The part of ln 2 whose product with any exponent is exact, and the rest.
        const HIGH: f32 = 355.0 / 512.0;
        const LOW: f32 = (std::f64::consts::LN_2 - HIGH as f64) as f32;
        let x = self.clamp(-105.0, 89.0);
        let rounded = x * LOG2_E + ROUNDER;
        let (whole, exponent) = (rounded - ROUNDER, rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32);
        let taylor = [1.0, 1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
        // Two factors reach both subnormal numbers and infinity.
        let half = exponent >> 1;
        polynomial(x - whole * HIGH - whole * LOW, taylor)
            * power_of_two(half)
            * power_of_two(exponent - half)
    }

    #[inline(always)]
    fn ln(self) -> Self {
        let (normal, shift) =
            if self < Self::MIN_POSITIVE { (self * power_of_two(24), 24) } else { (self, 0) };
        // The mantissa is taken between the roots of 1/2 and 2, where the series of atanh is short.
        let exponent = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
        let mantissa = Self::from_bits(normal.to_bits().wrapping_sub((exponent as u32) << 23));
        let ratio = (mantissa - 1.0) / (mantissa + 1.0);
        let series = polynomial(ratio * ratio, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
        let finite = (exponent - shift) as f32 * LN_2 + ratio * series;
        let edge = if self == 0.0 { Self::NEG_INFINITY } else { self.sqrt() };
        if self > 0.0 && self < Self::INFINITY { finite } else { edge }
    }

    #[inline(always)]
    fn tanh(self) -> Self {
        let taylor = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];
        let decay = Math::exp(-2.0 * self.abs());
        let far = ((1.0 - decay) / (1.0 + decay)).copysign(self);
        if self.abs() < 0.3 { self * polynomial(self * self, taylor) } else { far }
    }

    /// Formula 7.1.26 of Abramowitz and Stegun, which errs by less than the rounding of 1.
    #[inline(always)]
    fn normal_cdf(self) -> Self {
        let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * self.abs());
        let series = polynomial(t, [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152, 1.061_405_4]);
        let tail = 0.5 * t * series * Math::exp(-0.5 * self * self);
        if self < 0.0 { tail } else { 1.0 - tail }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn singles_agree_with_doubles_over_the_whole_range() {
        type Case = (&'static str, fn(f32) -> f32, fn(f64) -> f64, f64);
        let cases: [Case; 4] = [
            ("exp", Math::exp, Math::exp, 2e-45),
            ("ln", Math::ln, Math::ln, 0.0),
            ("tanh", Math::tanh, Math::tanh, 0.0),
            ("normal_cdf", Math::normal_cdf, Math::normal_cdf, 3e-7),
        ];
        let edges = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN_POSITIVE];
        for x in (0..=u32::MAX).step_by(10_007).map(f32::from_bits).chain(edges) {
            for (name, single, double, slack) in cases {
                let (got, wanted) = (single(x), double(x.into()));
                let is_near = (f64::from(got) - wanted).abs() <= 4e-7 * wanted.abs() + slack;
                let is_same = got == wanted as f32 || (got.is_nan() && wanted.is_nan());
                assert!(
                    is_same || (is_near && wanted.is_finite()),
                    "{name}({x:e}) = {got:e}, not {wanted:e}"
                );
            }
        }
    }
}
