use ringops::{DType, Flag, Reduction, RuntimeOptions, Tensor, internal};

use crate::collectives::{Comparison, deterministic, random, special};
use crate::on_hosts;
use crate::support::{NUMBERS, assert_same, noise, on_threads, tensor, values, with_flag};

/// Even, uneven, interleaved, and with enough hosts to cut data into shares.
const LAYOUTS: [&[usize]; 5] = [&[0, 0, 1, 1], &[0, 0, 0, 1], &[0, 1, 1, 0, 1], &[0, 1, 2, 0, 1, 2], &[0, 1]];
/// As f64: none, one exchange, shares or stripes with a rest, and more than the staging memory.
const COUNTS: [usize; 5] = [0, 1, 1000, 40_001, 600_001];

fn compare(
    hosts: &[usize],
    adapt: fn(RuntimeOptions) -> RuntimeOptions,
    body: &(dyn Fn(&Comparison) + Sync),
) {
    let job = internal::new_job().unwrap();
    on_hosts(hosts, |options| body(&Comparison::start(adapt(options), &job)));
}

fn check_bits(rings: &Comparison) {
    for count in COUNTS {
        rings.check_reductions(DType::F64, count, Reduction::Sum, random);
    }
    for dtype in [DType::BF16, DType::F32] {
        rings.check_reductions(dtype, 70_001, Reduction::Sum, random);
    }
    rings.check_every_reduction(67, random);
    rings.check_every_reduction(67, special);
}

fn check_copies(rings: &Comparison, dtype: DType, count: usize) {
    let (rank, size) = (rings.shm.rank(), rings.shm.size());
    let blocks = tensor(dtype, &[size * count], |index| random(rank, index));
    let block = blocks.view().partial(rank * count, count).unwrap();
    let copy = || Tensor::from_bytes(dtype, blocks.dims(), blocks.view().as_bytes().unwrap()).unwrap();
    rings.check("all_gather", dtype, size * count, &|ring, output| ring.all_gather((block, output)).unwrap());
    rings.check("all_gather in place", dtype, size * count, &|ring, output| {
        *output = copy();
        ring.all_gather(output).unwrap();
    });
    rings.check("all_to_all", dtype, size * count, &|ring, output| ring.all_to_all(&blocks, output).unwrap());
    for root in 0..size {
        rings
            .check("broadcast", dtype, count, &|ring, output| ring.broadcast((block, output), root).unwrap());
        rings.check("scatter", dtype, count, &|ring, output| ring.scatter(&blocks, output, root).unwrap());
    }
    rings.check("broadcast in place", dtype, size * count, &|ring, output| {
        *output = copy();
        ring.broadcast(output, count % size).unwrap();
    });
    rings.check("two sends to each rank", dtype, size * count, &|ring, output| {
        let (mut exchange, mut output) = (ring.exchange(), output.view_mut());
        for peer in 0..size {
            for (offset, part) in [(0, count / 2), (count / 2, count - count / 2)] {
                exchange.send(blocks.view().partial(peer * count + offset, part).unwrap(), peer).unwrap();
                exchange.recv(output.take_front(part).unwrap(), peer).unwrap();
            }
        }
        exchange.run().unwrap();
        ring.barrier().unwrap();
    });
}

fn check_every_copy(rings: &Comparison) {
    NUMBERS.into_iter().chain([DType::Bool]).for_each(|dtype| check_copies(rings, dtype, 5));
    [0, 1, 40_001].into_iter().for_each(|count| check_copies(rings, DType::F32, count));
}

#[test]
fn gloo_alone_has_the_bits_of_shm() {
    for size in 1..=4 {
        compare(&vec![0; size], |options| options.engine("gloo"), &|rings| {
            check_bits(rings);
            check_every_copy(rings);
        });
    }
}

#[test]
fn any_hosts_have_the_bits_of_shm_under_the_flag() {
    LAYOUTS.into_iter().for_each(|hosts| compare(hosts, deterministic, &check_bits));
}

#[test]
fn hosts_have_the_bits_of_shm_in_every_dtype_under_the_flag() {
    compare(&[0, 0, 1], deterministic, &|rings| rings.check_any_bits(67));
}

#[test]
fn hosts_copy_as_shm_does() {
    LAYOUTS.into_iter().for_each(|hosts| compare(hosts, |options| options, &check_every_copy));
}

#[test]
fn hosts_reduce_in_two_levels() {
    /// Multiples of 6, so that every sum, and every host's average, is exact in any order.
    fn exact(rank: usize, index: usize) -> f64 {
        6.0 * (3.0 * noise(rank, index)).floor()
    }
    for hosts in LAYOUTS {
        compare(hosts, |options| options, &|rings| {
            for count in COUNTS {
                rings.check_reductions(DType::F64, count, Reduction::Sum, exact);
            }
            rings.check_reductions(DType::F32, 40_001, Reduction::Avg, exact);
            rings.check_reductions(DType::I32, 40_001, Reduction::Avg, random);
            rings.check_every_reduction(67, |rank, index| exact(rank, index) / 6.0 + 1.0);
        });
    }
}

#[test]
fn hosts_of_three_ranks_keep_their_partial_sums_of_halves_in_float32() {
    /// Each host's sum overflows float16 or loses its odd part, and float32 holds every sum.
    fn cancelling(rank: usize, index: usize) -> f64 {
        let sign = if rank < 3 { 1.0 } else { -1.0 };
        if rank % 3 == 2 { (9.0 * noise(rank, index)).floor() } else { sign * 49_152.0 }
    }
    compare(&[0, 0, 0, 1, 1, 1], |options| options, &|rings| {
        for (dtype, count) in
            [(DType::F16, 0), (DType::F16, 1000), (DType::BF16, 1000), (DType::BF16, 530_001)]
        {
            rings.check_reductions(dtype, count, Reduction::Sum, cancelling);
        }
        rings.check_reductions(DType::F16, 1000, Reduction::Avg, |rank, index| {
            3.0 * cancelling(rank, index) / 4.0
        });
    });
}

#[test]
fn a_ring_keeps_the_flag_that_its_first_member_had() {
    // 2^53 + 1 is no f64, so rank order loses what the second host's partial sum keeps.
    let sums = on_hosts(&[0, 0, 1, 1], |options| {
        let runtime = options.start().unwrap();
        runtime.create_ring(1, &[0, 1, 2, 3]).unwrap();
        runtime.set_flag(Flag::DeterministicReduce, runtime.rank() == 0);
        runtime.create_ring(2, &[0, 1, 2, 3]).unwrap();
        [1, 2].map(|ring_id| {
            let mut data =
                tensor(DType::F64, &[1], |_| [2_f64.powi(53), 0.0, 1.0, -(2_f64.powi(53))][runtime.rank()]);
            runtime.ring(ring_id).unwrap().all_reduce(&mut data, Reduction::Sum).unwrap();
            values(&data)[0]
        })
    });
    assert_eq!(sums, [[1.0, 0.0]; 4]);
}

#[test]
fn both_paths_and_process_groups_make_gloo_rings_again_and_again() {
    for unified in [true, false] {
        on_threads(3, |options| {
            let runtime = with_flag(options, unified).engine("gloo").start().unwrap();
            let input = || tensor(DType::I64, &[9], |index| (index * 10 + runtime.rank()) as f64);
            let expected = tensor(DType::I64, &[9], |index| (index * 30 + 3) as f64);
            for members in [[0, 1, 2], [2, 0, 1], [0, 1, 2]] {
                let group = runtime.new_group(&members).unwrap();
                let task = group.all_reduce(input(), Reduction::Sum).unwrap();
                runtime.create_ring(1, &members).unwrap();
                assert_eq!(runtime.context_manager().has("1"), unified);
                let mut data = input();
                runtime.ring(1).unwrap().all_reduce(&mut data, Reduction::Sum).unwrap();
                assert_same(&data, &expected);
                assert_same(&task.wait().unwrap(), &expected);
                runtime.destroy_ring(1);
            }
            // A ring that is never used, and that its members leave at once.
            runtime.world().unwrap();
        });
    }
}
