//! Gather, scatter, and the all-to-all with blocks of any size.

use ringops::{DType, ErrorKind, Place, Runtime};

use crate::on_each_device;
use crate::support::{assert_mentions, assert_same, on_bare_ranks, on_ranks, tensor};

/// The rows that `from` has for `to`. Some are empty, and rank 0's are equal.
fn rows(from: usize, to: usize) -> usize {
    if from == 0 || to == 0 { 2 } else { (3 * from + to) % 4 * 20_000 }
}

fn moves_blocks(runtime: &Runtime) {
    let (rank, size) = (runtime.rank(), runtime.size());
    let group = runtime.new_group(&Vec::from_iter(0..size)).unwrap();
    let download =
        |task: ringops::Result<ringops::Task<'_>>| runtime.download(&task.unwrap().wait().unwrap()).unwrap();
    let upload = |dims: &[usize], value: &dyn Fn(usize) -> f64| {
        runtime.upload(&tensor(DType::I32, dims, value)).unwrap()
    };

    let block = |from, to| (0..3 * rows(from, to)).map(move |index| (100 * index + 10 * from + to) as f64);
    let (sent, expected): (Vec<_>, Vec<_>) = (
        (0..size).flat_map(|to| block(rank, to)).collect(),
        (0..size).flat_map(|from| block(from, rank)).collect(),
    );
    let (send_rows, recv_rows): (Vec<_>, Vec<_>) =
        (0..size).map(|peer| (rows(rank, peer), rows(peer, rank))).unzip();
    let task =
        group.all_to_all_ragged(upload(&[sent.len() / 3, 3], &|index| sent[index]), &send_rows, &recv_rows);
    assert_same(&download(task), &tensor(DType::I32, &[expected.len() / 3, 3], |index| expected[index]));

    for root in 0..size {
        let gathered = download(group.gather(upload(&[2, 3], &|index| (6 * rank + index) as f64), root));
        let length = if rank == root { 2 * size } else { 0 };
        assert_same(&gathered, &tensor(DType::I32, &[length, 3], |index| index as f64));
        let scattered =
            download(group.scatter(upload(&[size, 2], &|index| (100 * rank + index) as f64), root));
        assert_same(&scattered, &tensor(DType::I32, &[1, 2], |index| (100 * root + 2 * rank + index) as f64));

        let (input, mut own) = (Vec::from_iter((0..size as i64).filter(|_| rank == root)), [-1_i64]);
        group.ring().scatter(&input, &mut own, root).unwrap();
        assert_eq!(own, [rank as i64]);
    }
}

on_each_device! {
    #[vendor]
    fn blocks_reach_their_ranks(place) {
        [1, 3].into_iter().for_each(|size| on_bare_ranks(place, size, moves_blocks));
    }
}

#[cfg(feature = "gloo")]
#[test]
fn blocks_reach_their_ranks_between_hosts() {
    crate::support::hosts::Cluster::pretend(&[0, 1, 0])
        .run(|options| moves_blocks(&options.start().unwrap()));
}

#[test]
fn every_rank_hears_of_a_block_that_two_disagree_on() {
    on_ranks(Place::Cpu, 3, |runtime| {
        let recv_rows = [1, 1 + usize::from(runtime.rank() == 2), 1];
        let mut output = vec![0_u8; recv_rows.iter().sum()];
        let error = runtime
            .ring(0)
            .unwrap()
            .all_to_all_ragged(&[0_u8; 3], &[1; 3], &mut output, &recv_rows)
            .unwrap_err();
        assert_mentions(
            error,
            &["on the count", "all_to_all of 1 uint8 to rank 2", "all_to_all of 2 uint8 from rank 1"],
        );
    });
}

#[test]
fn a_gather_meets_no_other_call() {
    for other in ["scatter", "recv"] {
        on_ranks(Place::Cpu, 2, |runtime| {
            let (ring, mut block) = (runtime.ring(0).unwrap(), [0_i32]);
            let outcome = match other {
                _ if ring.rank() == 1 => ring.gather(&[1_i32], &mut [0_i32; 0], 0),
                "scatter" => ring.scatter(&[1_i32, 2], &mut block, 0),
                _ => ring.recv(&mut block, 1),
            };
            assert_mentions(outcome.unwrap_err(), &["on the operator", "gather", other]);
        });
    }
}

#[test]
fn bad_row_counts_are_refused_and_leave_the_ring_usable() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let (ring, mut output) = (runtime.ring(0).unwrap(), [0_u8; 2]);
        for rows in [&[2][..], &[1, 2], &[usize::MAX, 3]] {
            let error = ring.all_to_all_ragged(&[1_u8, 2], rows, &mut output, &[1, 1]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        }
        ring.all_to_all_ragged(&[ring.rank() as u8; 2], &[1, 1], &mut output, &[1, 1]).unwrap();
        assert_eq!(output, [0, 1]);
    });
}
