//! Results that every engine must give under default settings, on four ranks.

use bytemuck::{Pod, cast_slice};
use ringops::Reduction::{Avg, BitAnd, BitOr, BitXor, Max, Min, Prod, Sum};
use ringops::{Complex, DType, Element, ErrorKind, Place, Reduction, Ring, Tensor, bf16, f16};

use crate::collectives::RARE;
use crate::support::{TIMEOUT, assert_mentions, noise, on_ranks, processes};

const RANKS: usize = 4;

/// The ranks hold `inputs` in an order that rotates with the index. The large count is cut into shares.
#[track_caller]
fn check_as<T: Pod>(
    ring: &Ring<'_>,
    dtype: DType,
    reduction: Reduction,
    inputs: [T; RANKS],
    is_right: &dyn Fn(T) -> bool,
) {
    for count in [RANKS, 48_000 / dtype.size() + RANKS] {
        let own = Vec::from_iter((0..count).map(|index| inputs[(ring.rank() + index) % RANKS]));
        let input = Tensor::from_bytes(dtype, &[count], cast_slice(&own)).unwrap();
        let mut outputs = [count, count / RANKS, count].map(|count| Tensor::zeros(dtype, &[count]).unwrap());
        ring.all_reduce((&input, &mut outputs[0]), reduction).unwrap();
        ring.reduce_scatter(&input, &mut outputs[1], reduction).unwrap();
        ring.reduce((&input, &mut outputs[2]), reduction, 1).unwrap();
        for (call, output) in outputs.iter().enumerate().take(if ring.rank() == 1 { 3 } else { 2 }) {
            let results: &[T] = cast_slice(output.view().as_bytes().unwrap());
            let wrong = results.iter().position(|&result| !is_right(result));
            assert_eq!(wrong, None, "call {call}: {reduction} of {count} {dtype}");
        }
    }
}

#[track_caller]
fn check<T: Element + Pod>(ring: &Ring<'_>, reduction: Reduction, inputs: [T; RANKS], expected: T) {
    check_as(ring, T::DTYPE, reduction, inputs, &|result| result == expected);
}

fn integer_averages_are_exact(ring: &Ring<'_>) {
    macro_rules! extremes {
        ($($type:ty),+) => {$({
            let (low, high) = (<$type>::MIN, <$type>::MAX);
            for inputs in [[high, high, high - 1, high], [low, low, low + 1, low], [low, high, low, 2]] {
                check(ring, Avg, inputs, (inputs.map(i128::from).iter().sum::<i128>() / 4) as $type);
            }
        })+};
    }
    extremes!(i8, u8, i16, u16, i32, u32, i64, u64);
}

fn narrow_floats_round_once(ring: &Ring<'_>) {
    let halves = |values: [f32; RANKS]| values.map(f16::from_f32);
    check(ring, Sum, halves([40000.0, 40000.0, -40000.0, -39968.0]), f16::from_f32(32.0));
    check(ring, Prod, halves([512.0, 1024.0, 1.0 / 256.0, 1.0 / 128.0]), f16::from_f32(16.0));
    check(ring, Avg, halves([60000.0, 60032.0, 60064.0, 59904.0]), f16::from_f32(60000.0));
    check(ring, Avg, [1, 1, 1, 1].map(f16::from_bits), f16::from_bits(1));
    check(ring, Sum, [256.0, 1.0, -256.0, 0.0].map(bf16::from_f32), bf16::ONE);
    check(ring, Avg, [256.0, 1.0, -256.0, 0.0].map(bf16::from_f32), bf16::from_f32(0.25));
    // The largest value twice, less twice the one below it, is twice their spacing.
    for (dtype, largest, sum) in [
        (DType::F8E4M3FN, 0x7e_u8, 0x68),
        (DType::F8E4M3FNUZ, 0x7f, 0x68),
        (DType::F8E5M2, 0x7b, 0x74),
        (DType::F8E5M2FNUZ, 0x7f, 0x78),
    ] {
        let inputs = [largest, largest, 0x80 | (largest - 1), 0x80 | (largest - 1)];
        check_as(ring, dtype, Sum, inputs, &|result| result == sum);
        check_as(ring, dtype, Min, inputs, &|result| result == inputs[2]);
    }
}

fn max_and_min_keep_nan(ring: &Ring<'_>) {
    let inputs = [1.0, f32::NAN, -2.0, f32::INFINITY];
    for reduction in [Max, Min] {
        check_as(ring, DType::F16, reduction, inputs.map(f16::from_f32), &f16::is_nan);
        check_as(ring, DType::BF16, reduction, inputs.map(bf16::from_f32), &bf16::is_nan);
        check_as(ring, DType::F32, reduction, inputs, &f32::is_nan);
        check_as(ring, DType::F64, reduction, inputs.map(f64::from), &f64::is_nan);
        check_as(ring, DType::F8E4M3FNUZ, reduction, [0x40_u8, 0x80, 0xc0, 0x7f], &|result| result == 0x80);
    }
}

fn unsigned_complex_and_bitwise(ring: &Ring<'_>) {
    check(ring, Max, [1, u64::MAX, 1 << 63, 7], u64::MAX);
    check(ring, Min, [3, u32::MAX, 1 << 31, 7], 3);
    check(ring, Min, [3, i16::MIN, -1, 7], i16::MIN);
    check(ring, Sum, [u16::MAX, 2, 300, 5], 306);
    check(ring, Prod, [-3_i16, 200, 200, 1], 11_072);
    let masks = [0x10f_i64, 0x133, 0x155 | -1 << 40, 0x101];
    for (reduction, expected) in [(BitAnd, 0x101), (BitOr, 0x17f | -1 << 40), (BitXor, 0x68 | -1 << 40)] {
        check(ring, reduction, masks, expected);
        check(ring, reduction, masks.map(|mask| mask as u16), expected as u16);
        check_as(ring, DType::Bool, reduction, [1_u8, 1, 0, 1], &|result| {
            result == u8::from(reduction != BitAnd)
        });
    }
    let numbers = [(1_i8, 2), (3, -1), (0, 1), (-2, 4)];
    for (reduction, (real, imaginary)) in
        [(Sum, (2.0_f32, 6.0_f32)), (Avg, (0.5, 1.5)), (Prod, (-10.0, -30.0))]
    {
        let singles = numbers.map(|(re, im): (i8, i8)| Complex::<f32>::new(re.into(), im.into()));
        check(ring, reduction, singles, Complex::new(real, imaginary));
        let doubles = singles.map(|number| Complex::<f64>::new(number.re.into(), number.im.into()));
        check(ring, reduction, doubles, Complex::new(real.into(), imaginary.into()));
    }
}

fn every_dtype_moves(ring: &Ring<'_>) {
    for dtype in RARE {
        let block =
            |rank| Vec::from_iter((0..3 * dtype.size()).map(|index| (256.0 * noise(rank, index)) as u8));
        let tensor = |bytes: &[u8]| Tensor::from_bytes(dtype, &[bytes.len() / dtype.size()], bytes).unwrap();
        let (mut own, mut all) = (tensor(&block(ring.rank())), Tensor::zeros(dtype, &[3 * RANKS]).unwrap());
        ring.all_gather((&own, &mut all)).unwrap();
        assert_eq!(all.view().as_bytes().unwrap(), [0, 1, 2, 3].map(block).concat());
        let mut swapped = Tensor::zeros(dtype, &[3 * RANKS]).unwrap();
        ring.all_to_all(&all, &mut swapped).unwrap();
        assert_eq!(swapped.view().as_bytes().unwrap(), block(ring.rank()).repeat(RANKS));
        ring.broadcast(&mut own, 2).unwrap();
        assert_eq!(own.view().as_bytes().unwrap(), block(2));
    }
}

fn check_all(ring: &Ring<'_>) {
    for (dtype, reduction, reason) in
        [(DType::Complex64, Max, "no order"), (DType::F32, BitOr, "integers and bools")]
    {
        let cause = ring.all_reduce(&mut Tensor::zeros(dtype, &[2]).unwrap(), reduction).unwrap_err();
        assert_eq!(cause.kind(), ErrorKind::Invalid);
        assert_mentions(cause, &[dtype.name(), reason]);
    }
    integer_averages_are_exact(ring);
    narrow_floats_round_once(ring);
    max_and_min_keep_nan(ring);
    unsigned_complex_and_bitwise(ring);
    every_dtype_moves(ring);
}

crate::on_each_device! {
    #[vendor]
    fn reductions_are_right(place) {
        on_ranks(place, RANKS, |runtime| check_all(&runtime.world().unwrap()));
    }
}

#[test]
#[cfg(feature = "gloo")]
fn reductions_are_right_across_hosts() {
    for hosts in [[0, 0, 1, 1], [0, 0, 0, 1], [0, 1, 2, 3]] {
        crate::on_hosts(&hosts, |options| {
            let runtime = options.start().unwrap();
            check_all(&runtime.world().unwrap());
            runtime.finish().unwrap();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_reductions_are_right_on_nccl() {
    processes::run(RANKS, true, |options| {
        let runtime = options.timeout(TIMEOUT).place(Place::Cuda(0)).engine("nccl").start().unwrap();
        check_all(&runtime.world().unwrap());
        runtime.finish().unwrap();
    });
}

/// Such numbers are aligned only to their parts, and a large output is written in blocks.
#[test]
fn complex_numbers_may_start_between_two_others() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let (ring, count) = (runtime.world().unwrap(), 20_000);
        let number = |rank: usize, index: usize| Complex::new((index % 50) as f32, rank as f32 + 1.0);
        let mut parts = Tensor::zeros_in(&runtime.shared_allocator(), DType::F32, &[2 * count + 1]).unwrap();
        let numbers: &mut [Complex<f32>] =
            bytemuck::cast_slice_mut(&mut parts.as_mut_slice::<f32>().unwrap()[1..]);
        // The first call is staged, and the second works on the peer's buffer.
        for _ in 0..2 {
            numbers.iter_mut().enumerate().for_each(|(index, own)| *own = number(ring.rank(), index));
            ring.all_reduce(&mut *numbers, Prod).unwrap();
            assert!((0..count).all(|index| numbers[index] == number(0, index) * number(1, index)));
        }
    });
}
