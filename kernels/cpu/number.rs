//! Element types with the type that their arithmetic is done in. Every conversion vectorises.

use std::num::Wrapping;

use half::{bf16, f16};

use super::simd::Arithmetic;
use crate::error::Result;
use crate::tensor::{Convert, TensorView, with_element};

/// A type to compute in.
pub(super) trait Wide: Arithmetic + Default + PartialOrd + bytemuck::Pod {
    fn of(value: f64) -> Self;
    fn into_f64(self) -> f64;
}

macro_rules! wide {
    ($($type:ty: $of:expr, $into:expr;)+) => {$(
        impl Wide for $type {
            #[inline(always)]
            fn of(value: f64) -> Self {
                $of(value)
            }

            #[inline(always)]
            fn into_f64(self) -> f64 {
                $into(self)
            }
        }
    )+};
}

wide! {
    f32: |value| value as f32, f64::from;
    f64: f64::from, f64::from;
    Wrapping<i64>: |value| Wrapping(value as i64), |value: Self| value.0 as f64;
}

pub(super) trait Number: Convert {
    type Wide: Wide;

    fn widen(self) -> Self::Wide;

    /// Floats round to nearest; integers wrap.
    fn narrow(value: Self::Wide) -> Self;

    #[inline(always)]
    fn double(self) -> f64 {
        self.widen().into_f64()
    }

    /// Whether the wide type has the same bits, so that a slice can be read as the other.
    const IS_WIDE: bool = size_of::<Self>() == size_of::<Self::Wide>();

    /// Rounds by way of the wide type, as the GPU does.
    #[inline(always)]
    fn rounded(value: f64) -> Self {
        Self::narrow(Wide::of(value))
    }
}

macro_rules! numbers {
    ($($($type:ty),+ => $wide:ty: $widen:expr, $narrow:expr;)+) => {$($(
        impl Number for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(value: $wide) -> Self {
                $narrow(value)
            }
        }
    )+)+};
}

numbers! {
    i8, u8, i32 => Wrapping<i64>: |value| Wrapping(i64::from(value)), |value: Wrapping<i64>| value.0 as Self;
    i64 => Wrapping<i64>: Wrapping, |value: Wrapping<i64>| value.0;
    f16 => f32: widen_f16, narrow_f16;
    bf16 => f32: bf16::to_f32, bf16::from_f32;
    f32 => f32: f32::from, f32::from;
    f64 => f64: f64::from, f64::from;
}

/// The one element of a tensor of any dtype.
pub(super) fn only_element(view: &TensorView<'_>) -> Result<f64> {
    with_element!(view.dtype(), T => Ok(view.as_slice::<T>()?[0].to_f64()))
}

/// The difference between the exponent biases of f32 and f16, in f32's exponent field.
const REBIAS: u32 = (127 - 15) << 23;

/// `half` looks for F16C at each element, which keeps loops scalar; this has only selects.
#[inline(always)]
fn widen_f16(value: f16) -> f32 {
    let bits = u32::from(value.to_bits());
    let magnitude = bits & 0x7fff;
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
    f32::from_bits((bits & 0x8000) << 16 | if magnitude < 0x400 { subnormal } else { normal })
}

#[inline(always)]
fn narrow_f16(value: f32) -> f16 {
    let magnitude = value.abs().to_bits();
    // Next to 0.5 the spacing of f32 is that of f16's subnormals, so the addition rounds.
    let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let to_even = 0xfff + (magnitude >> 13 & 1);
    let normal = ((magnitude + to_even).wrapping_sub(REBIAS) >> 13).min(0x7c00);
    let finite = if magnitude < REBIAS + (1 << 23) { subnormal } else { normal };
    f16::from_bits((value.to_bits() >> 16 & 0x8000 | if value.is_nan() { 0x7e00 } else { finite }) as u16)
}

/// Evaluates `$body` with `$alias` naming the element of a dtype that is known to be a float.
macro_rules! with_float {
    ($dtype:expr, $alias:ident => $body:expr) => {
        with_float!(@match $dtype, $alias, $body, DType::F16 => half::f16, DType::BF16 => half::bf16,
            DType::F32 => f32, _ => f64)
    };
    (@match $dtype:expr, $alias:ident, $body:expr, $($case:pat => $type:ty),+) => {{
        use $crate::tensor::DType;
        match $dtype {$(
            $case => {
                type $alias = $type;
                $body
            }
        )+}
    }};
}
pub(super) use with_float;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f16_conversions_agree_with_half_at_every_value_and_tie() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        for value in (0..=u16::MAX).map(f16::from_bits) {
            let wide = value.to_f32();
            assert!(same(widen_f16(value), wide), "{value}");
            let tie = (wide + f16::from_bits(value.to_bits().wrapping_add(1)).to_f32()) / 2.0;
            for near in [wide, tie, tie.next_up(), tie.next_down(), wide * 1e9, wide * 1e-9, wide + 16.0] {
                assert!(same(narrow_f16(near).to_f32(), f16::from_f32(near).to_f32()), "{near:e}");
            }
        }
    }
}
