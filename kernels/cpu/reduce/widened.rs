//! The less common reductions, which convert each element to a type that they accumulate in.

use std::array::from_fn;

use num_complex::Complex;

use super::partial::Partial;
use crate::kernels::Reduction;
use crate::kernels::cpu::simd::Float;
use crate::tensor::{DType, Float8Format};

/// An element type and its accumulator. The methods are those of [`Partial`], for one element.
pub(super) trait Accumulate: Copy {
    type Total: Copy;

    fn widen(self) -> Self::Total;
    fn combine(total: Self::Total, next: Self::Total, reduction: Reduction) -> Self::Total;
    fn divide(total: Self::Total, divisor: usize) -> Self::Total;
    fn narrow(total: Self::Total) -> Self;
}

/// The accumulators of `N` adjacent elements.
#[derive(Clone, Copy)]
pub(super) struct Totals<T: Accumulate, const N: usize>([T::Total; N]);

impl<T: Accumulate, const N: usize> Partial<T> for Totals<T, N> {
    const WIDTH: usize = N;

    #[inline(always)]
    unsafe fn load(from: *const T) -> Self {
        // SAFETY: the caller vouches for N elements.
        Self(unsafe { from.cast::<[T; N]>().read() }.map(T::widen))
    }

    #[inline(always)]
    fn combine(self, next: Self, reduction: Reduction) -> Self {
        Self(from_fn(|lane| T::combine(self.0[lane], next.0[lane], reduction)))
    }

    #[inline(always)]
    fn divide(self, divisor: usize) -> Self {
        Self(self.0.map(|total| T::divide(total, divisor)))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut T) {
        // SAFETY: the caller vouches for N elements.
        unsafe { to.cast::<[T; N]>().write(self.0.map(T::narrow)) }
    }
}

/// For `Avg` alone: the accumulator holds any ring's sum exactly.
macro_rules! integer_averages {
    ($($($type:ty),+ => $total:ty;)+) => {$($(
        impl Accumulate for $type {
            type Total = $total;

            #[inline(always)]
            fn widen(self) -> $total {
                self.into()
            }

            #[inline(always)]
            fn combine(total: $total, next: $total, _: Reduction) -> $total {
                total + next
            }

            #[inline(always)]
            fn divide(total: $total, divisor: usize) -> $total {
                total / divisor as $total
            }

            #[inline(always)]
            fn narrow(total: $total) -> Self {
                total as Self
            }
        }
    )+)+};
}

// No vector instruction divides integers. Below 2^53, an f64 truncates to the same quotient.
integer_averages! {
    i8, u8, i16, u16, i32, u32 => f64;
    i64, u64 => i128;
}

/// An element of the 8-bit float `DType::ALL[DTYPE]`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Float8<const DTYPE: usize>(u8);

impl<const DTYPE: usize> Float8<DTYPE> {
    const FORMAT: Float8Format = Float8Format::of(DType::ALL[DTYPE]);
}

impl<const DTYPE: usize> Accumulate for Float8<DTYPE> {
    type Total = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        Self::FORMAT.widen(self.0)
    }

    #[inline(always)]
    fn combine(total: f32, next: f32, reduction: Reduction) -> f32 {
        match reduction {
            Reduction::Max if next > total || next.is_nan() => next,
            Reduction::Min if next < total || next.is_nan() => next,
            Reduction::Max | Reduction::Min => total,
            Reduction::Prod => total * next,
            _ => total + next,
        }
    }

    #[inline(always)]
    fn divide(total: f32, divisor: usize) -> f32 {
        total / divisor as f32
    }

    #[inline(always)]
    fn narrow(total: f32) -> Self {
        Self(Self::FORMAT.narrow(total))
    }
}

/// For `Prod` alone: sums and averages treat the two parts as reals.
macro_rules! complex_products {
    ($($part:ty),+) => {$(
        impl Accumulate for Complex<$part> {
            type Total = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn combine(total: Self, next: Self, _: Reduction) -> Self {
                total * next
            }

            #[inline(always)]
            fn divide(total: Self, divisor: usize) -> Self {
                total / divisor as $part
            }

            #[inline(always)]
            fn narrow(total: Self) -> Self {
                Self::new(<$part as Float>::narrow(total.re), <$part as Float>::narrow(total.im))
            }
        }
    )+};
}

complex_products!(f32, f64);
