//! Float lanes, so that a kernel is written once and compiled for every [`Level`](super::Level).
//!
//! A kernel is generic over an [`Isa`] and runs inside [`Isa::enable`]. Everything that it calls
//! there must be `#[inline(always)]`: any other function is compiled without the instruction set.

mod arrays;
mod exp;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod registers;
mod twice;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

pub(crate) use self::arrays::{Portable, Scalar};
pub(crate) use self::exp::{add_exp, exp, exp_times};
#[cfg(target_arch = "aarch64")]
pub(crate) use self::neon::{Neon, transpose_block};
pub(crate) use self::twice::Twice;
#[cfg(target_arch = "x86_64")]
pub(crate) use self::x86::{Avx2, Avx512, transpose_block};
use crate::tensor::Convert;

/// An instruction set and its vectors.
pub(crate) trait Isa {
    type F32: Holds<f32> + Holds<f16> + Holds<bf16> + Lanes<Real = f32>;
    type F64: Holds<f64> + Lanes<Real = f64>;

    /// Runs `kernel`, an `#[inline(always)]` closure, compiled for this instruction set.
    ///
    /// # Safety
    /// The processor has it.
    unsafe fn enable<R>(kernel: impl FnOnce() -> R) -> R;
}

/// Evaluates `$body` with `$alias` naming the [`Isa`] of a level.
macro_rules! with_isa {
    ($level:expr, $alias:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::cpu::Level::Avx512 => {
                type $alias = $crate::kernels::cpu::simd::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::cpu::Level::Avx2 => {
                type $alias = $crate::kernels::cpu::simd::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::kernels::cpu::Level::Neon => {
                type $alias = $crate::kernels::cpu::simd::Neon;
                $body
            }
            _ => {
                type $alias = $crate::kernels::cpu::simd::Portable;
                $body
            }
        }
    };
}
pub(crate) use with_isa;

/// Asks for the cache lines of `count` elements a while after `at`, which need not exist.
///
/// A loop with much arithmetic for each load keeps too few loads in flight by itself. That is measured only
/// on x86-64, so elsewhere this does nothing.
#[inline(always)]
pub(crate) fn prefetch_ahead<T>(at: *const T, count: usize) {
    const DISTANCE: usize = 4 << 10;
    for offset in (0..count * size_of::<T>() / 64).map(|line| DISTANCE + 64 * line) {
        let _line = at.cast::<i8>().wrapping_add(offset);
        // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line);
        }
    }
}

/// The four operations, rounded as IEEE 754 says.
pub(crate) trait Arithmetic:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
}

impl<T: Copy + Add<Output = T> + Sub<Output = T> + Mul<Output = T> + Div<Output = T>> Arithmetic for T {}

/// A vector of floats. Making one is unsafe, so having one proves that its instructions exist.
pub(crate) trait Lanes: Arithmetic {
    type Real: Real;
    const WIDTH: usize;

    /// # Safety
    /// The processor has this vector's instruction set.
    unsafe fn splat(value: Self::Real) -> Self;

    /// Another vector, with `value` in every lane.
    #[inline(always)]
    fn filled(self, value: Self::Real) -> Self {
        // SAFETY: `self` exists.
        unsafe { Self::splat(value) }
    }

    /// `self` where it is greater than `other`; else, ties and NaN included, `other`.
    fn larger(self, other: Self) -> Self;

    /// `self` where it is less than `other`; else, ties and NaN included, `other`.
    fn smaller(self, other: Self) -> Self;

    /// `then` where `self` is NaN, else `otherwise`.
    fn where_nan(self, then: Self, otherwise: Self) -> Self;

    /// `self * factor + addend`. Levels differ in whether the product is rounded.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// [`Real::low_bits_as_exponent`] of each lane.
    fn low_bits_as_exponent(self) -> Self;

    /// The lanes, in any order.
    fn lanes(&self) -> &[Self::Real];
}

/// Lanes that `WIDTH` elements of `T` are read into and written from. Which lane holds which
/// element is unspecified, but both directions agree.
pub(crate) trait Holds<T>: Lanes {
    /// # Safety
    /// As for [`Lanes::splat`], and `from` is valid for `WIDTH` elements.
    unsafe fn load(from: *const T) -> Self;

    /// Rounds to nearest, ties to even. Every NaN becomes [`Float::NAN`].
    ///
    /// # Safety
    /// `to` is valid for `WIDTH` elements.
    unsafe fn store(self, to: *mut T);
}

/// An element type of floats.
pub(crate) trait Float: Convert {
    /// The type that arithmetic on it is done in.
    type Wide: Real;
    type Lanes<I: Isa>: Holds<Self> + Lanes<Real = Self::Wide>;
    /// The one NaN that kernels write: every bit but the sign, as on NVIDIA's GPUs.
    const NAN: Self;

    fn widen(self) -> Self::Wide;
    fn narrow(value: Self::Wide) -> Self;
}

/// `f32` or `f64`.
pub(crate) trait Real: Float<Wide = Self> + Arithmetic + PartialOrd {
    const ZERO: Self;
    /// The least finite value.
    const LOWEST: Self;
    const FRACTION_BITS: u32;

    fn is_nan(self) -> bool;

    /// Shifts the bits left by `FRACTION_BITS`.
    fn low_bits_as_exponent(self) -> Self;
}

macro_rules! floats {
    ($($type:ty: $wide:ty, $lanes:ident, $nan:expr, $narrow:expr;)+) => {$(
        impl Float for $type {
            type Wide = $wide;
            type Lanes<I: Isa> = I::$lanes;
            const NAN: Self = <$type>::from_bits($nan);

            #[inline(always)]
            fn widen(self) -> $wide {
                self.into()
            }

            #[inline(always)]
            fn narrow(value: $wide) -> Self {
                if value.is_nan() { <Self as Float>::NAN } else { $narrow(value) }
            }
        }
    )+};
}

floats! {
    f16: f32, F32, u16::MAX >> 1, f16::from_f32;
    bf16: f32, F32, u16::MAX >> 1, bf16::from_f32;
    f32: f32, F32, u32::MAX >> 1, f32::from;
    f64: f64, F64, u64::MAX >> 1, f64::from;
}

macro_rules! reals {
    ($($type:ty),+) => {$(
        impl Real for $type {
            const ZERO: Self = 0.0;
            const LOWEST: Self = Self::MIN;
            const FRACTION_BITS: u32 = Self::MANTISSA_DIGITS - 1;

            #[inline(always)]
            fn low_bits_as_exponent(self) -> Self {
                Self::from_bits(self.to_bits() << Self::FRACTION_BITS)
            }

            #[inline(always)]
            fn is_nan(self) -> bool {
                self.is_nan()
            }
        }
    )+};
}

reals!(f32, f64);
