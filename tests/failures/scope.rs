//! A failure stays with the ring that it concerns, and its first cause is passed on.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use ringops::{Error, ErrorKind, Reduction, Ring};

use crate::{assert_fails, under_both_flags};

const SHORT: Duration = Duration::from_millis(300);

fn assert_sums(ring: &Ring<'_>) {
    let mut total = [1 << ring.rank()];
    ring.all_reduce(&mut total, Reduction::Sum).unwrap();
    assert_eq!(total, [(1 << ring.size()) - 1]);
}

#[test]
fn a_ring_is_made_after_an_outsider_has_failed() {
    let has_failed = Barrier::new(3);
    under_both_flags(3, |options| {
        let runtime = options.start().unwrap();
        if runtime.rank() == 2 {
            runtime.abort(&Error::new(ErrorKind::Io, "its disk is full"));
        }
        has_failed.wait();
        if runtime.rank() < 2 {
            thread::sleep(SHORT * runtime.rank() as u32);
            runtime.create_ring(1, &[0, 1]).unwrap();
            assert_sums(&runtime.ring(1).unwrap());
        }
    });
}

#[test]
fn a_ring_that_is_not_made_in_time_spares_the_others_and_can_be_made_again() {
    for late in [0, 1] {
        let has_timed_out = Barrier::new(2);
        under_both_flags(2, |options| {
            let runtime = options.timeout(10 * SHORT).start().unwrap();
            let world = runtime.world().unwrap();
            if runtime.rank() == late {
                has_timed_out.wait();
            }
            assert_fails(
                runtime.create_ring(1, &[0, 1]),
                ErrorKind::Timeout,
                &[&format!("waits for rank {late}")],
            );
            if runtime.rank() != late {
                has_timed_out.wait();
            }
            assert_sums(&world);
            runtime.create_ring(1, &[0, 1]).unwrap();
            assert_sums(&runtime.ring(1).unwrap());
        });
    }
}

#[test]
fn a_deadline_starts_when_someone_waits() {
    under_both_flags(2, |options| {
        let runtime = options.start().unwrap();
        let group = runtime.new_group(&[0, 1]).unwrap();
        if runtime.rank() == 1 {
            runtime.world().unwrap().barrier().unwrap();
            group.ring().send(&[7_i32], 0).unwrap();
            return;
        }
        group.ring().set_timeout(SHORT);
        let receive = group.recv(ringops::DType::I32, &[1], 1).unwrap();
        thread::sleep(3 * SHORT);
        runtime.world().unwrap().barrier().unwrap();
        group.ring().set_timeout(100 * SHORT);
        assert_eq!(receive.wait().unwrap().as_slice::<i32>().unwrap(), [7]);
    });
}

#[test]
fn the_first_cause_passes_through_ranks_that_destroy_their_rings() {
    let connected = Barrier::new(4);
    under_both_flags(4, |options| {
        let runtime = options.start().unwrap();
        let rank = runtime.rank();
        // Ring r joins rank r to the one before.
        for ring_id in [rank, rank + 1].into_iter().filter(|id| (1..4).contains(id)) {
            runtime.create_ring(ring_id as u32, &[ring_id - 1, ring_id]).unwrap();
        }
        connected.wait();
        if rank == 0 {
            return runtime.abort(&Error::new(ErrorKind::Io, "its disk is full"));
        }
        let outcome = runtime.ring(rank as u32).unwrap().recv(&mut [0_u8], 0);
        (0..4).for_each(|ring_id| runtime.destroy_ring(ring_id));
        assert_fails(outcome, ErrorKind::PeerLost, &["rank 0 failed: its disk is full"]);
    });
}
