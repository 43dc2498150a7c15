//! Many ranks, many rounds and very large messages.

use std::thread;
use std::time::Duration;

use ringops::{Place, Reduction, Ring};

use crate::support::{noise, on_ranks, on_threads};

/// What `rank` holds at `index` in `round`.
fn value(round: usize, rank: usize, index: usize) -> i64 {
    ((round + 1) as i64 * 1_000_003 + rank as i64).wrapping_mul(index as i64 * 7919 + 13)
}

/// One call of a kind that `round` picks, on blocks of `block` elements, with its result checked.
fn checked_call(ring: &Ring<'_>, round: usize, block: usize) {
    let (rank, size) = (ring.rank(), ring.size());
    let (root, total) = (round % size, block * size);
    let of = |rank, index| value(round, rank, index);
    let sum = |index| (0..size).map(|rank| of(rank, index)).sum::<i64>();
    let input: Vec<_> = (0..total).map(|index| of(rank, index)).collect();
    let (input, mut output) = (&input[..], vec![0_i64; total]);
    let expected: &dyn Fn(usize) -> i64 = match round % 7 {
        0 => {
            ring.all_reduce((input, &mut output[..]), Reduction::Sum).unwrap();
            &sum
        }
        1 => {
            ring.all_gather((&input[..block], &mut output[..])).unwrap();
            &|index| of(index / block, index % block)
        }
        2 => {
            ring.all_to_all(input, &mut output[..]).unwrap();
            &|index| of(index / block, rank * block + index % block)
        }
        3 => {
            ring.broadcast((input, &mut output[..]), root).unwrap();
            &|index| of(root, index)
        }
        4 => {
            output.truncate(block);
            ring.reduce_scatter(input, &mut output[..], Reduction::Sum).unwrap();
            &|index| sum(rank * block + index)
        }
        5 => {
            output.truncate(block);
            ring.scatter(input, &mut output[..], root).unwrap();
            &|index| of(root, rank * block + index)
        }
        _ => {
            let mut exchange = ring.exchange();
            exchange.send(input, (rank + root) % size).unwrap();
            exchange.recv(&mut output[..], (rank + size - root) % size).unwrap().run().unwrap();
            &|index| of((rank + size - root) % size, index)
        }
    };
    let wrong = (0..output.len()).find(|&index| output[index] != expected(index));
    assert_eq!(wrong, None, "round {round}, rank {rank}, blocks of {block}");
}

#[test]
fn eight_ranks_with_fresh_data_each_round() {
    on_ranks(Place::Cpu, 8, |runtime| {
        let ring = runtime.ring(0).unwrap();
        for round in 0..1500 {
            // Now and then a rank is late enough for the others to sleep and look for faults.
            if noise(runtime.rank() + 1, round) < 0.002 {
                thread::sleep(Duration::from_millis(10));
            }
            checked_call(&ring, round, 2_f64.powf(14.0 * noise(0, round).powi(3)) as usize);
        }
    });
}

#[test]
fn sixty_four_ranks() {
    on_ranks(Place::Cpu, 64, |runtime| {
        (0..14).for_each(|round| checked_call(&runtime.ring(0).unwrap(), round, [1, 300][round / 7]));
        runtime.finish().unwrap();
    });
}

const HUGE: usize = (1 << 31) + 7;

/// The bytes of a huge block that are not 0: the tail, and one in each MiB. Untouched pages
/// between them take no memory.
fn marks() -> impl Iterator<Item = usize> {
    (0..HUGE - 5000).step_by((1 << 20) + 1).chain(HUGE - 5000..HUGE)
}

fn mark(stream: usize, index: usize) -> u8 {
    1 + (100.0 * noise(stream, index)) as u8
}

fn huge_blocks(streams: &[usize]) -> Vec<u8> {
    let mut data = vec![0; streams.len() * HUGE];
    for (block, &stream) in data.chunks_mut(HUGE).zip(streams) {
        marks().for_each(|index| block[index] = mark(stream, index));
    }
    data
}

/// Checks every byte, and leaves zeros.
fn check_huge(data: &mut [u8], expected: impl Fn(usize, usize) -> u8) {
    for (number, block) in data.chunks_mut(HUGE).enumerate() {
        marks().for_each(|index| assert_eq!(std::mem::take(&mut block[index]), expected(number, index)));
        assert!(block.chunks(4096).all(|page| *page == [0; 4096][..page.len()]));
    }
}

#[test]
#[ignore = "takes 9 GiB"]
fn slow_more_than_2_gib_from_each_rank_to_each() {
    on_threads(2, |options| {
        let runtime = options.start().unwrap();
        let (rank, ring) = (runtime.rank(), runtime.world().unwrap());
        let input = huge_blocks(&[2 * rank, 2 * rank + 1]);
        let mut output = vec![0; 2 * HUGE];
        ring.all_reduce((&input[..HUGE], &mut output[..HUGE]), Reduction::Sum).unwrap();
        check_huge(&mut output[..HUGE], |_, index| mark(0, index) + mark(2, index));
        ring.all_gather((&input[..HUGE], &mut output[..])).unwrap();
        check_huge(&mut output, |from, index| mark(2 * from, index));
        ring.all_to_all(&input[..], &mut output[..]).unwrap();
        check_huge(&mut output, |from, index| mark(2 * from + rank, index));
    });
}
