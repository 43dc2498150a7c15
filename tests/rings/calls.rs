//! Typed calls on a ring.

use ringops::{ErrorKind, Place, Reduction, Ring};

use crate::on_each_device;
use crate::support::*;

/// The job's ranks in the ring, as an all-gather on it finds them.
pub fn gathered(ring: &Ring<'_>, own_rank: usize) -> Vec<usize> {
    let mut all = vec![-1_i64; ring.size()];
    ring.all_gather((&[own_rank as i64][..], &mut all[..])).unwrap();
    all.into_iter().map(|rank| rank as usize).collect()
}

on_each_device! {
    #[vendor]
    fn slices_of_the_host_work_on_any_place(place) {
        on_ranks(place, 2, |runtime| {
            let (ring, rank) = (runtime.world().unwrap(), runtime.rank());
            let inputs = [[1, 2, 3, 4], [10, 20, 30, 40]];
            let own = &inputs[rank][..];
            let (mut whole, mut half) = ([0_i32; 4], [0_i32; 2]);
            ring.all_reduce((own, &mut whole[..]), Reduction::Sum).unwrap();
            assert_eq!(whole, [11, 22, 33, 44]);
            ring.reduce_scatter(own, &mut half[..], Reduction::Max).unwrap();
            assert_eq!(half, [[10, 20], [30, 40]][rank]);
            ring.scatter(own, &mut half[..], 0).unwrap();
            assert_eq!(half, [[1, 2], [3, 4]][rank]);
            ring.all_to_all(own, &mut whole[..]).unwrap();
            assert_eq!(whole, [[1, 2, 10, 20], [3, 4, 30, 40]][rank]);
            whole = inputs[rank];
            ring.all_gather(&mut whole[..]).unwrap();
            assert_eq!(whole, [1, 2, 30, 40]);
            ring.broadcast((own, &mut whole[..]), 1).unwrap();
            assert_eq!(whole, inputs[1]);

            let (mut exchange, peer) = (ring.exchange(), 1 - rank);
            exchange.send(own, peer).unwrap().send(&own[2..], rank).unwrap();
            exchange.recv(&mut whole[..], peer).unwrap().recv(&mut half[..], rank).unwrap().run().unwrap();
            drop(exchange);
            assert_eq!((whole, &half[..]), (inputs[peer], &own[2..]));
        });
    }
}

#[test]
fn bad_arguments_leave_the_ring_usable() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let (ring, rank) = (runtime.world().unwrap(), runtime.rank());
        let (x, mut y) = ([1_i32; 3], [0_i32; 3]);
        let mut crowded = ring.exchange();
        for _ in 0..257 {
            crowded.send(&x[..], 1 - rank).unwrap();
        }
        for (outcome, words) in [
            (ring.broadcast(&mut y[..], 2), "the root is 2"),
            (ring.send(&x[..], 2), "the peer is 2"),
            (ring.send(&x[..], rank), "must pair up"),
            (ring.all_gather((&x[..], &mut y[..])), "an output of 6 int32"),
            (ring.all_reduce((&x[..], &mut [0.0_f32; 3][..]), Reduction::Sum), "not 3 float32"),
            (ring.all_to_all(&x[..], &mut y[..]), "2 equal blocks"),
            (crowded.run(), "at most 256"),
        ] {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert_mentions(error, &[words]);
        }
        assert_eq!(gathered(&ring, rank), [0, 1]);
    });
}

#[test]
fn a_ring_needs_distinct_members_that_include_the_caller() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let error = |ring_id, members: &[usize]| runtime.create_ring(ring_id, members).unwrap_err();
        assert_mentions(error(1, &[0, 1, 2]), &["lists rank 2", "2 ranks"]);
        assert_mentions(error(1, &[0, 1, 0]), &["rank 0 twice"]);
        assert_mentions(error(1, &[1 - runtime.rank()]), &["does not list this rank"]);
        assert_mentions(error(0, &[1, 0]), &["ring 0 already exists"]);
        runtime.create_ring(0, &[0, 1]).unwrap();
    });
}
