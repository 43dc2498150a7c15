//! Lanes for NEON, which every 64-bit ARM processor has. They use nothing later than ARMv8.0.
//!
//! A vector is two registers, which one register of 16-bit floats widens into.

use std::arch::aarch64::*;
use std::arch::asm;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::registers::{binary, each, rarely, vector};
use super::{Float, Holds, Isa, Lanes, Real};

pub(crate) struct Neon;

impl Isa for Neon {
    type F32 = F32x8;
    type F64 = F64x4;

    #[inline(always)]
    unsafe fn enable<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

/// Writes eight runs of eight floats as the columns of a block whose rows lie `step` apart.
///
/// # Safety
/// The runs and the rows are valid.
#[inline(always)]
pub(crate) unsafe fn transpose_block(run: impl Fn(usize) -> *const f32, to: *mut f32, step: usize) {
    for (top, left) in [(0, 0), (0, 4), (4, 0), (4, 4)] {
        // SAFETY: the caller's.
        unsafe {
            let [a, b, c, d] = [0, 1, 2, 3].map(|index| vld1q_f32(run(left + index).add(top)));
            let (ac_low, ac_high) = (vzip1q_f32(a, c), vzip2q_f32(a, c));
            let (bd_low, bd_high) = (vzip1q_f32(b, d), vzip2q_f32(b, d));
            let to = to.add(top * step + left);
            vst1q_f32(to, vzip1q_f32(ac_low, bd_low));
            vst1q_f32(to.add(step), vzip2q_f32(ac_low, bd_low));
            vst1q_f32(to.add(2 * step), vzip1q_f32(ac_high, bd_high));
            vst1q_f32(to.add(3 * step), vzip2q_f32(ac_high, bd_high));
        }
    }
}

/// The methods of [`Lanes`] that no intrinsic matches. NEON's own maximum and minimum order the two zeros
/// and pass on either side's NaN, and its multiply-add takes the addend first.
macro_rules! adapters {
    ($register:ty: $larger:ident $smaller:ident $mul_add:ident from $select:ident $greater:ident $fused:ident) => {
        #[inline]
        #[target_feature(enable = "neon")]
        fn $larger(a: $register, b: $register) -> $register {
            $select($greater(a, b), a, b)
        }

        #[inline]
        #[target_feature(enable = "neon")]
        fn $smaller(a: $register, b: $register) -> $register {
            $select($greater(b, a), a, b)
        }

        #[inline]
        #[target_feature(enable = "neon")]
        fn $mul_add(a: $register, factor: $register, addend: $register) -> $register {
            $fused(addend, a, factor)
        }
    };
}

adapters!(float32x4_t: larger_f32 smaller_f32 mul_add_f32 from vbslq_f32 vcgtq_f32 vfmaq_f32);
adapters!(float64x2_t: larger_f64 smaller_f64 mul_add_f64 from vbslq_f64 vcgtq_f64 vfmaq_f64);

vector! {
    F32x8(float32x4_t) of f32:
    vdupq_n_f32 vld1q_f32 vst1q_f32
    vaddq_f32 vsubq_f32 vmulq_f32 vdivq_f32 larger_f32 smaller_f32,
    mul_add_f32 vreinterpretq_u32_f32 vshlq_n_u32 vreinterpretq_f32_u32,
    where_nan(x, a, b) = vbslq_f32(vceqq_f32(x, x), b, a),
    has_nan(a, b) = vmaxvq_f32(vmaxq_f32(a, b)).is_nan(),
}

vector! {
    F64x4(float64x2_t) of f64:
    vdupq_n_f64 vld1q_f64 vst1q_f64
    vaddq_f64 vsubq_f64 vmulq_f64 vdivq_f64 larger_f64 smaller_f64,
    mul_add_f64 vreinterpretq_u64_f64 vshlq_n_u64 vreinterpretq_f64_u64,
    where_nan(x, a, b) = vbslq_f64(vceqq_f64(x, x), b, a),
    has_nan(a, b) = vmaxvq_f64(vmaxq_f64(a, b)).is_nan(),
}

// The intrinsics for these conversions need a later compiler than `rust-version`.
impl Holds<f16> for F32x8 {
    #[inline(always)]
    unsafe fn load(from: *const f16) -> Self {
        let (low, high);
        // SAFETY: the caller vouches for the elements, and the instructions touch only these registers.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) vld1q_u16(from.cast()), low = out(vreg) low, high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        Self(low, high)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f16) {
        let Self(low, high) = self.with_nan_as(Float::NAN);
        // SAFETY: as above.
        unsafe {
            let halves;
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                low = in(vreg) low, high = in(vreg) high, halves = out(vreg) halves,
                options(pure, nomem, nostack),
            );
            vst1q_u16(to.cast(), halves);
        }
    }
}

impl Holds<bf16> for F32x8 {
    #[inline(always)]
    unsafe fn load(from: *const bf16) -> Self {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            let halves = vld1q_u16(from.cast());
            let (low, high) = (vshll_n_u16::<16>(vget_low_u16(halves)), vshll_high_n_u16::<16>(halves));
            Self(vreinterpretq_f32_u32(low), vreinterpretq_f32_u32(high))
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut bf16) {
        // The low half of this NaN is clear, so rounding does not carry out of it.
        let Self(low, high) = self.with_nan_as(f32::from_bits(0x7fff_0000));
        // SAFETY: the caller vouches for the elements.
        unsafe {
            let (low, high) = (vreinterpretq_u32_f32(low), vreinterpretq_u32_f32(high));
            // A tie carries into the kept half only where that is odd.
            let bias = |bits| vsraq_n_u32::<16>(vdupq_n_u32(0x7fff), vandq_u32(bits, vdupq_n_u32(1 << 16)));
            vst1q_u16(to.cast(), vaddhn_high_u32(vaddhn_u32(low, bias(low)), high, bias(high)));
        }
    }
}
