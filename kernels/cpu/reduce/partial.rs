//! What a reduction keeps in registers while it visits the sources.

use half::{bf16, f16};

use crate::kernels::Reduction;
use crate::kernels::cpu::simd::{Float, Holds, Isa, Scalar};
use crate::tensor::Convert;

/// The result so far for `WIDTH` adjacent elements.
pub(super) trait Partial<T>: Copy {
    const WIDTH: usize;

    /// # Safety
    /// The processor has this type's instructions, and `from` is valid for `WIDTH` elements.
    unsafe fn load(from: *const T) -> Self;

    /// Takes in the next source. `Avg` adds.
    fn combine(self, next: Self, reduction: Reduction) -> Self;

    /// Ends an `Avg`. `divisor` is at least 1.
    fn divide(self, divisor: usize) -> Self;

    /// # Safety
    /// `to` is valid for `WIDTH` elements.
    unsafe fn store(self, to: *mut T);
}

/// An element type, with its partial results for the body of a buffer and for the tail.
pub(super) trait Reducible: Sized {
    type Block<I: Isa>: Partial<Self>;
    type Single: Partial<Self>;
}

#[derive(Clone, Copy)]
pub(super) struct Floats<V>(V);

impl<T, V: Holds<T>> Partial<T> for Floats<V> {
    const WIDTH: usize = V::WIDTH;

    #[inline(always)]
    unsafe fn load(from: *const T) -> Self {
        // SAFETY: the contracts are the same.
        Self(unsafe { V::load(from) })
    }

    #[inline(always)]
    fn combine(self, Self(next): Self, reduction: Reduction) -> Self {
        Self(match reduction {
            Reduction::Sum | Reduction::Avg => self.0 + next,
            Reduction::Prod => self.0 * next,
            Reduction::Max => next.where_nan(next, next.larger(self.0)),
            Reduction::Min => next.where_nan(next, next.smaller(self.0)),
            Reduction::BitAnd | Reduction::BitOr | Reduction::BitXor => {
                unreachable!("floats have no {reduction}")
            }
        })
    }

    #[inline(always)]
    fn divide(self, divisor: usize) -> Self {
        Self(self.0 / self.0.filled(Convert::from_f64(divisor as f64)))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut T) {
        // SAFETY: the contracts are the same.
        unsafe { self.0.store(to) }
    }
}

macro_rules! floats {
    ($($type:ty),+) => {$(
        impl Reducible for $type {
            type Block<I: Isa> = Floats<<$type as Float>::Lanes<I>>;
            type Single = Floats<<$type as Float>::Lanes<Scalar>>;
        }
    )+};
}

floats!(f16, bf16, f32, f64);

/// Integers are arrays of one cache line, which the compiler vectorises for each instruction set.
macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Reducible for $type {
            type Block<I: Isa> = [$type; 64 / size_of::<$type>()];
            type Single = [$type; 1];
        }

        impl<const N: usize> Partial<$type> for [$type; N] {
            const WIDTH: usize = N;

            #[inline(always)]
            unsafe fn load(from: *const $type) -> Self {
                // SAFETY: the caller vouches for N elements.
                unsafe { from.cast::<Self>().read() }
            }

            #[inline(always)]
            fn combine(mut self, next: Self, reduction: Reduction) -> Self {
                for lane in 0..N {
                    self[lane] = match reduction {
                        Reduction::Sum | Reduction::Avg => self[lane].wrapping_add(next[lane]),
                        Reduction::Prod => self[lane].wrapping_mul(next[lane]),
                        Reduction::Max => self[lane].max(next[lane]),
                        Reduction::Min => self[lane].min(next[lane]),
                        Reduction::BitAnd => self[lane] & next[lane],
                        Reduction::BitOr => self[lane] | next[lane],
                        Reduction::BitXor => self[lane] ^ next[lane],
                    };
                }
                self
            }

            fn divide(self, _: usize) -> Self {
                unreachable!("integers are averaged in a wider type")
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut $type) {
                // SAFETY: the caller vouches for N elements.
                unsafe { to.cast::<Self>().write(self) }
            }
        }
    )+};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);
