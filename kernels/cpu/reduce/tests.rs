use bytemuck::{bytes_of, cast_slice, pod_read_unaligned};
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::{Level, Reduction, select_at};
use crate::tensor::{Convert, DType, Element};

/// One element's reduction, written as plainly as possible.
trait Reference: Element {
    fn reduce(column: &[Self], reduction: Reduction) -> Self;
    fn special() -> Vec<Self>;
    fn nearest(value: f64) -> Self;
}

macro_rules! float_references {
    ($($type:ty: $wide:ty, $narrow:expr, $bits:ty;)+) => {$(
        impl Reference for $type {
            fn reduce(column: &[Self], reduction: Reduction) -> Self {
                if let [only] = *column {
                    return only;
                }
                let step = |total: $wide, next: $wide| match reduction {
                    Reduction::Sum | Reduction::Avg => total + next,
                    Reduction::Prod => total * next,
                    Reduction::Max if next > total || next.is_nan() => next,
                    Reduction::Min if next < total || next.is_nan() => next,
                    _ => total,
                };
                let mut total = column.iter().map(|&value| <$wide>::from(value)).reduce(step).unwrap();
                if reduction == Reduction::Avg {
                    total /= column.len() as $wide;
                }
                if total.is_nan() { Self::from_bits(<$bits>::MAX >> 1) } else { $narrow(total) }
            }

            fn special() -> Vec<Self> {
                let signalling = Self::from_bits(Self::INFINITY.to_bits() + 1);
                let (zero, subnormal) = (Self::from_bits(0), Self::from_bits(1));
                let positive =
                    [zero, subnormal, Self::EPSILON, Self::MAX, Self::INFINITY, Self::NAN, signalling];
                positive.into_iter().flat_map(|value| [value, -value]).collect()
            }

            fn nearest(value: f64) -> Self {
                Convert::from_f64(value)
            }
        }
    )+};
}

float_references! {
    f16: f32, f16::from_f32, u16;
    bf16: f32, bf16::from_f32, u16;
    f32: f32, f32::from, u32;
    f64: f64, f64::from, u64;
}

macro_rules! integer_references {
    ($($type:ty),+) => {$(
        impl Reference for $type {
            fn reduce(column: &[Self], reduction: Reduction) -> Self {
                let values = column.iter().copied();
                match reduction {
                    Reduction::Sum => values.fold(0, Self::wrapping_add),
                    Reduction::Avg => (values.map(i128::from).sum::<i128>() / column.len() as i128) as Self,
                    Reduction::Prod => values.fold(1, Self::wrapping_mul),
                    Reduction::Max => values.max().unwrap(),
                    Reduction::Min => values.min().unwrap(),
                    Reduction::BitAnd => values.fold(!0, |total, next| total & next),
                    Reduction::BitOr => values.fold(0, |total, next| total | next),
                    Reduction::BitXor => values.fold(0, |total, next| total ^ next),
                }
            }

            fn special() -> Vec<Self> {
                vec![0, 1, !0, Self::MIN, Self::MAX]
            }

            fn nearest(value: f64) -> Self {
                value as Self
            }
        }
    )+};
}

integer_references!(i8, u8, i16, u16, i32, u32, i64, u64);

#[derive(Debug)]
struct Case {
    sources: usize,
    count: usize,
    /// Elements before the first one reduced, in every buffer.
    offset: usize,
    /// The source to overwrite, if any.
    in_place: Option<usize>,
}

/// Columns take turns: ordinary numbers, zeros of either sign, special values, any bits.
fn draw<T: Reference>(random: &mut TestRng, length: usize) -> Vec<T> {
    let special = T::special();
    let value = |index| match index % 5 {
        0 => special[random.next_u32() as usize % 2],
        1 => special[random.next_u32() as usize % special.len()],
        2 => pod_read_unaligned(&random.next_u64().to_le_bytes()[..size_of::<T>()]),
        _ => T::nearest(f64::from(random.next_u32() as i32) / f64::from(1 << 29)),
    };
    (0..length).map(value).collect()
}

fn check<T: Reference>(case: &Case, random: &mut TestRng) {
    let reduced = case.offset..case.offset + case.count;
    let buffers: Vec<Vec<T>> = (0..=case.sources).map(|_| draw(random, reduced.end + 3)).collect();
    let target = case.in_place.map_or(case.sources, |source| source % case.sources);
    for reduction in Reduction::ALL.into_iter().filter(|reduction| reduction.applied_to(T::DTYPE).is_ok()) {
        let mut expected = buffers[target].clone();
        for index in reduced.clone() {
            let column: Vec<T> = buffers[..case.sources].iter().map(|source| source[index]).collect();
            expected[index] = T::reduce(&column, reduction);
        }
        for level in Level::supported() {
            let mut buffers = buffers.clone();
            let starts: Vec<*const u8> = buffers
                .iter_mut()
                .map(|buffer| buffer[case.offset..].as_mut_ptr().cast_const().cast())
                .collect();
            let kernel = select_at(level, T::DTYPE, reduction);
            // SAFETY: the buffers are distinct and hold `count` elements from `offset` on.
            unsafe { kernel(&starts[..case.sources], starts[target].cast_mut(), case.count) };
            for (index, (got, wanted)) in buffers[target].iter().zip(&expected).enumerate() {
                assert_eq!(bytes_of(got), bytes_of(wanted), "{level:?} {} {reduction} at {index}", T::DTYPE);
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_level_gives_the_bits_of_the_reference(
        sources in prop_oneof![12 => 1..6usize, 2 => 6..20usize, 1 => Just(256)],
        count in 0..200usize,
        offset in 0..9usize,
        in_place: Option<usize>,
        seed: [u8; 32],
    ) {
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
        let signed = [check::<i8>, check::<i16>, check::<i32>, check::<i64>];
        let unsigned = [check::<u8>, check::<u16>, check::<u32>, check::<u64>];
        let floats = [check::<f16>, check::<bf16>, check::<f32>, check::<f64>];
        for check in [signed, unsigned, floats].concat() {
            check(&Case { sources, count, offset, in_place }, &mut random);
        }
    }
}

/// Adding a fixed value to every bit pattern meets each tie, overflow and subnormal.
#[test]
fn every_half_rounds_like_the_reference() {
    fn check_all<T: Reference>() {
        let bits: Vec<u16> = (0..=u16::MAX).collect();
        let all: &[T] = cast_slice(&bits);
        for (level, addend) in Level::supported().flat_map(|level| [1.0, -3e-5, 48.0].map(|x| (level, x))) {
            let addend = T::nearest(addend);
            let mut sums = vec![addend; all.len()];
            let target = sums.as_mut_ptr().cast::<u8>();
            let kernel = select_at(level, T::DTYPE, Reduction::Sum);
            // SAFETY: both buffers hold that many elements.
            unsafe { kernel(&[all.as_ptr().cast(), target], target, all.len()) };
            for (&value, sum) in all.iter().zip(&sums) {
                let expected = T::reduce(&[value, addend], Reduction::Sum);
                assert_eq!(bytes_of(sum), bytes_of(&expected), "{level:?} {} {value} + {addend}", T::DTYPE);
            }
        }
    }
    check_all::<f16>();
    check_all::<bf16>();
}

#[test]
fn every_reduction_that_a_dtype_has_finds_its_kernel() {
    for (dtype, reduction) in
        DType::ALL.into_iter().flat_map(|dtype| Reduction::ALL.map(|each| (dtype, each)))
    {
        let Ok(applied) = reduction.applied_to(dtype) else { continue };
        let (zeros, mut target) = ([0_u64; 2], [u64::MAX; 3]);
        let kernel = super::select(dtype, applied);
        // SAFETY: each buffer holds an element of any dtype.
        unsafe { kernel(&[zeros.as_ptr().cast(); 2], target.as_mut_ptr().cast(), 1) };
        let written = bytes_of(&target).iter().take_while(|&&byte| byte == 0).count();
        assert_eq!(written, dtype.size(), "{reduction} of {dtype}");
    }
}
