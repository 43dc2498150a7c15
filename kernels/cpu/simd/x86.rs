//! Lanes for AVX2 and AVX-512.
//!
//! A vector is two registers. One register of bf16 widens into them without a shuffle, the even
//! elements into the first and the odd ones into the second.

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::registers::{binary, each, rarely, vector};
use super::{Float, Holds, Isa, Lanes, Real};

pub(crate) struct Avx2;
pub(crate) struct Avx512;

impl Isa for Avx2 {
    type F32 = F32x16;
    type F64 = F64x8;

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enable<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

impl Isa for Avx512 {
    type F32 = F32x32;
    type F64 = F64x16;

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn enable<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

/// Writes eight runs of eight floats as the columns of a block whose rows lie `step` apart.
///
/// # Safety
/// The processor has AVX, and the runs and the rows are valid.
#[inline(always)]
pub(crate) unsafe fn transpose_block(run: impl Fn(usize) -> *const f32, to: *mut f32, step: usize) {
    for top in [0, 4] {
        // SAFETY: the caller's.
        unsafe {
            let mut pairs = [_mm256_setzero_ps(); 4];
            for (index, pair) in pairs.iter_mut().enumerate() {
                *pair = _mm256_loadu2_m128(run(index + 4).add(top), run(index).add(top));
            }
            let [a, b, c, d] = pairs;
            let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            _mm256_storeu_ps(to.add(top * step), _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
            _mm256_storeu_ps(to.add((top + 1) * step), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
            _mm256_storeu_ps(to.add((top + 2) * step), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
            _mm256_storeu_ps(to.add((top + 3) * step), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
        }
    }
}

vector! {
    F32x16(__m256) of f32:
    _mm256_set1_ps _mm256_loadu_ps _mm256_storeu_ps
    _mm256_add_ps _mm256_sub_ps _mm256_mul_ps _mm256_div_ps _mm256_max_ps _mm256_min_ps,
    _mm256_fmadd_ps _mm256_castps_si256 _mm256_slli_epi32 _mm256_castsi256_ps,
    where_nan(x, a, b) = _mm256_blendv_ps(b, a, _mm256_cmp_ps::<_CMP_UNORD_Q>(x, x)),
    has_nan(a, b) = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(a, b)) != 0,
}

vector! {
    F64x8(__m256d) of f64:
    _mm256_set1_pd _mm256_loadu_pd _mm256_storeu_pd
    _mm256_add_pd _mm256_sub_pd _mm256_mul_pd _mm256_div_pd _mm256_max_pd _mm256_min_pd,
    _mm256_fmadd_pd _mm256_castpd_si256 _mm256_slli_epi64 _mm256_castsi256_pd,
    where_nan(x, a, b) = _mm256_blendv_pd(b, a, _mm256_cmp_pd::<_CMP_UNORD_Q>(x, x)),
    has_nan(a, b) = _mm256_movemask_pd(_mm256_cmp_pd::<_CMP_UNORD_Q>(a, b)) != 0,
}

vector! {
    F32x32(__m512) of f32:
    _mm512_set1_ps _mm512_loadu_ps _mm512_storeu_ps
    _mm512_add_ps _mm512_sub_ps _mm512_mul_ps _mm512_div_ps _mm512_max_ps _mm512_min_ps,
    _mm512_fmadd_ps _mm512_castps_si512 _mm512_slli_epi32 _mm512_castsi512_ps,
    where_nan(x, a, b) = _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_UNORD_Q>(x, x), b, a),
    has_nan(a, b) = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, b) != 0,
}

vector! {
    F64x16(__m512d) of f64:
    _mm512_set1_pd _mm512_loadu_pd _mm512_storeu_pd
    _mm512_add_pd _mm512_sub_pd _mm512_mul_pd _mm512_div_pd _mm512_max_pd _mm512_min_pd,
    _mm512_fmadd_pd _mm512_castpd_si512 _mm512_slli_epi64 _mm512_castsi512_pd,
    where_nan(x, a, b) = _mm512_mask_blend_pd(_mm512_cmp_pd_mask::<_CMP_UNORD_Q>(x, x), b, a),
    has_nan(a, b) = _mm512_cmp_pd_mask::<_CMP_UNORD_Q>(a, b) != 0,
}

/// The 16-bit floats, for a vector of `f32`.
macro_rules! halves {
    (
        $name:ident, f16 in $halves:ty: $widen:ident $narrow:ident,
        bf16 in $words:ty: $floats:ident $bits:ident $splat:ident $and:ident $and_not:ident
        $left:ident $right:ident, $add_16:ident $lower_16:ident $right_16:ident,
        interleave($even:ident, $odd:ident) = $interleave:expr,
    ) => {
        impl Holds<f16> for $name {
            #[inline(always)]
            unsafe fn load(from: *const f16) -> Self {
                // SAFETY: the caller vouches for the instructions and the elements.
                unsafe {
                    let [low, high] = from.cast::<[$halves; 2]>().read_unaligned();
                    Self($widen(low), $widen(high))
                }
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut f16) {
                const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
                let Self(low, high) = self.with_nan_as(Float::NAN);
                // SAFETY: the caller vouches for the elements.
                unsafe {
                    to.cast::<$halves>().write_unaligned($narrow::<NEAREST>(low));
                    to.cast::<$halves>().add(1).write_unaligned($narrow::<NEAREST>(high));
                }
            }
        }

        impl Holds<bf16> for $name {
            #[inline(always)]
            unsafe fn load(from: *const bf16) -> Self {
                // SAFETY: the caller vouches for the instructions and the elements.
                unsafe {
                    let pairs = from.cast::<$words>().read_unaligned();
                    Self($floats($left::<16>(pairs)), $floats($and(pairs, $splat(!0xffff))))
                }
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut bf16) {
                // The low half of this NaN is clear, so rounding does not carry out of it.
                let Self(even, odd) = self.with_nan_as(f32::from_bits(0x7fff_0000));
                // SAFETY: a vector exists, and the caller vouches for the elements.
                unsafe {
                    let (even, odd) = ($bits(even), $bits(odd));
                    let ($even, $odd) = ($right::<16>(even), odd);
                    let kept = $interleave;
                    let ($even, $odd) = (even, $left::<16>(odd));
                    // Lowering the rest by one where the kept half is even sends ties down there.
                    let rest = $lower_16($interleave, $and_not(kept, $splat(0x1_0001)));
                    to.cast::<$words>().write_unaligned($add_16(kept, $right_16::<15>(rest)));
                }
            }
        }
    };
}

halves! {
    F32x16, f16 in __m128i: _mm256_cvtph_ps _mm256_cvtps_ph,
    bf16 in __m256i: _mm256_castsi256_ps _mm256_castps_si256 _mm256_set1_epi32 _mm256_and_si256
    _mm256_andnot_si256 _mm256_slli_epi32 _mm256_srli_epi32, _mm256_add_epi16 _mm256_subs_epu16 _mm256_srli_epi16,
    interleave(even, odd) = _mm256_blend_epi16::<0xaa>(even, odd),
}

halves! {
    F32x32, f16 in __m256i: _mm512_cvtph_ps _mm512_cvtps_ph,
    bf16 in __m512i: _mm512_castsi512_ps _mm512_castps_si512 _mm512_set1_epi32 _mm512_and_si512
    _mm512_andnot_si512 _mm512_slli_epi32 _mm512_srli_epi32, _mm512_add_epi16 _mm512_subs_epu16 _mm512_srli_epi16,
    interleave(even, odd) = _mm512_mask_blend_epi16(0xaaaa_aaaa, even, odd),
}
