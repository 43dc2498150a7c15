//! Lanes as plain arrays, which the compiler vectorises for whatever it targets.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use super::{Float, Holds, Isa, Lanes, Real};

/// The instruction set that every processor has, with `N` lanes.
pub(crate) struct Arrays<const N: usize>;

pub(crate) type Portable = Arrays<8>;

/// One lane, for the elements that do not fill a vector.
pub(crate) type Scalar = Arrays<1>;

impl<const N: usize> Isa for Arrays<N> {
    type F32 = Array<f32, N>;
    type F64 = Array<f64, N>;

    #[inline(always)]
    unsafe fn enable<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Array<R, const N: usize>([R; N]);

impl<R: Real, const N: usize> Array<R, N> {
    #[inline(always)]
    fn zip(mut self, other: Self, combine: impl Fn(R, R) -> R) -> Self {
        for lane in 0..N {
            self.0[lane] = combine(self.0[lane], other.0[lane]);
        }
        self
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),+) => {$(
        impl<R: Real, const N: usize> $trait for Array<R, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, R::$method)
            }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<R: Real, const N: usize> Lanes for Array<R, N> {
    type Real = R;
    const WIDTH: usize = N;

    #[inline(always)]
    unsafe fn splat(value: R) -> Self {
        Self([value; N])
    }

    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    fn where_nan(self, then: Self, otherwise: Self) -> Self {
        Self(from_fn(|lane| if self.0[lane].is_nan() { then.0[lane] } else { otherwise.0[lane] }))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(self.0.map(R::low_bits_as_exponent))
    }

    #[inline(always)]
    fn lanes(&self) -> &[R] {
        &self.0
    }
}

impl<T: Float, const N: usize> Holds<T> for Array<T::Wide, N> {
    #[inline(always)]
    unsafe fn load(from: *const T) -> Self {
        // SAFETY: the caller vouches for N elements.
        Self(unsafe { from.cast::<[T; N]>().read() }.map(T::widen))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut T) {
        // SAFETY: as above.
        unsafe { to.cast::<[T; N]>().write(self.0.map(T::narrow)) }
    }
}
