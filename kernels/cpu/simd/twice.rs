//! Two vectors as one, for long chains of arithmetic: the processor then has enough independent
//! instructions in sight to keep its units busy.

use std::ops::{Add, Div, Mul, Sub};

use super::{Holds, Lanes};

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Twice<V>(V, V);

/// Methods that take further vectors and work on each half.
macro_rules! halfwise {
    ($($method:ident($($other:ident),*)),+) => {$(
        #[inline(always)]
        fn $method(self, $($other: Self),*) -> Self {
            Self(self.0.$method($($other.0),*), self.1.$method($($other.1),*))
        }
    )+};
}

macro_rules! operators {
    ($($trait:ident $method:ident),+) => {$(
        impl<V: Lanes> $trait for Twice<V> {
            type Output = Self;
            halfwise!($method(other));
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<V: Lanes> Lanes for Twice<V> {
    type Real = V::Real;
    const WIDTH: usize = 2 * V::WIDTH;

    #[inline(always)]
    unsafe fn splat(value: V::Real) -> Self {
        // SAFETY: the caller's.
        unsafe { Self(V::splat(value), V::splat(value)) }
    }

    halfwise!(larger(other), smaller(other), where_nan(then, otherwise));
    halfwise!(mul_add(factor, addend), low_bits_as_exponent());

    #[inline(always)]
    fn lanes(&self) -> &[V::Real] {
        const { assert!(size_of::<Self>() == Self::WIDTH * size_of::<V::Real>()) };
        // SAFETY: the halves are nothing but their lanes, as the size shows.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), Self::WIDTH) }
    }
}

impl<T, V: Holds<T>> Holds<T> for Twice<V> {
    #[inline(always)]
    unsafe fn load(from: *const T) -> Self {
        // SAFETY: the caller's.
        unsafe { Self(V::load(from), V::load(from.add(V::WIDTH))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut T) {
        // SAFETY: the caller's.
        unsafe {
            self.0.store(to);
            self.1.store(to.add(V::WIDTH));
        }
    }
}
