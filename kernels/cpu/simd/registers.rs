//! Lanes that are two SIMD registers, made from the names of an instruction set's intrinsics.

/// Keeps a branch from becoming a blend.
#[cold]
#[inline(always)]
pub(super) fn rarely() {}

/// The vector whose registers are `$body` of the named vectors' registers.
macro_rules! each {
    ($($vector:ident),+ => $body:expr) => {
        // SAFETY: a vector exists, so its instructions do.
        unsafe { Self({ $(let $vector = $vector.0;)+ $body }, { $(let $vector = $vector.1;)+ $body }) }
    };
}
pub(super) use each;

/// Methods of two vectors that are one instruction.
macro_rules! binary {
    ($($method:ident $instruction:ident),+) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self {
            let this = self;
            each!(this, other => $instruction(this, other))
        }
    )+};
}
pub(super) use binary;

/// Defines a vector. It uses the rest of this file, the traits of the lanes and those of the four operations.
macro_rules! vector {
    (
        $name:ident($register:ty) of $real:ty:
        $splat:ident $load:ident $store:ident
        $add:ident $sub:ident $mul:ident $div:ident $max:ident $min:ident,
        $mul_add:ident $bits:ident $left:ident $floats:ident,
        where_nan($test:ident, $then:ident, $otherwise:ident) = $where_nan:expr,
        has_nan($low:ident, $high:ident) = $has_nan:expr,
    ) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub(crate) struct $name($register, $register);

        impl $name {
            /// NaN is rare, so one test of both registers beats a blend of each.
            #[inline(always)]
            fn with_nan_as(self, nan: $real) -> Self {
                let Self($low, $high) = self;
                // SAFETY: a vector exists, so its instructions do.
                if unsafe { $has_nan } {
                    rarely();
                    return self.where_nan(self.filled(nan), self);
                }
                self
            }
        }

        impl Add for $name { type Output = Self; binary!(add $add); }
        impl Sub for $name { type Output = Self; binary!(sub $sub); }
        impl Mul for $name { type Output = Self; binary!(mul $mul); }
        impl Div for $name { type Output = Self; binary!(div $div); }

        impl Lanes for $name {
            type Real = $real;
            const WIDTH: usize = size_of::<Self>() / size_of::<$real>();

            #[inline(always)]
            unsafe fn splat(value: $real) -> Self {
                // SAFETY: the caller vouches for the instructions.
                unsafe { Self($splat(value), $splat(value)) }
            }

            binary!(larger $max, smaller $min);

            #[inline(always)]
            fn where_nan(self, $then: Self, $otherwise: Self) -> Self {
                let $test = self;
                each!($test, $then, $otherwise => $where_nan)
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                let this = self;
                each!(this, factor, addend => $mul_add(this, factor, addend))
            }

            #[inline(always)]
            fn low_bits_as_exponent(self) -> Self {
                let this = self;
                each!(this => $floats($left::<{ <$real>::FRACTION_BITS as _ }>($bits(this))))
            }

            #[inline(always)]
            fn lanes(&self) -> &[$real] {
                // SAFETY: the two registers are `WIDTH` floats with no padding.
                unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), Self::WIDTH) }
            }
        }

        impl Holds<$real> for $name {
            #[inline(always)]
            unsafe fn load(from: *const $real) -> Self {
                // SAFETY: the caller vouches for the instructions and the elements.
                unsafe { Self($load(from), $load(from.add(Self::WIDTH / 2))) }
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut $real) {
                let Self(low, high) = self.with_nan_as(Float::NAN);
                // SAFETY: the caller vouches for the elements.
                unsafe {
                    $store(to, low);
                    $store(to.add(Self::WIDTH / 2), high);
                }
            }
        }
    };
}
pub(super) use vector;
