//! What is usable after a failure, and how a failed rank ends.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Barrier, Mutex, mpsc};

use ringops::{DType, Error, ErrorKind, Place, Reduction, Result, Runtime};

use crate::support::{TIMEOUT, on_bare_ranks, vendor};
use crate::{assert_fails, under_both_flags};

/// Makes the ring unless it exists, and sums `count` copies of each member's rank plus one.
fn sum_on(runtime: &Runtime, ring_id: u32, members: &[usize], count: usize) -> Result<Vec<i32>> {
    runtime.create_ring(ring_id, members)?;
    let mut data = vec![runtime.rank() as i32 + 1; count];
    runtime.ring(ring_id)?.all_reduce(&mut data[..], Reduction::Sum).map(|()| data)
}

#[test]
fn a_failed_ring_stays_failed_until_it_is_made_again() {
    let both = Barrier::new(2);
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        let sum = |ring_id, count| sum_on(runtime, ring_id, &[0, 1], count);
        assert_eq!([sum(0, 1).unwrap(), sum(1, 1).unwrap()], [[3], [3]]);
        let first = sum(1, 1 + runtime.rank()).unwrap_err().to_string();
        assert_fails(sum(1, 1), ErrorKind::Mismatch, &[&first]);
        assert_fails(runtime.finish(), ErrorKind::Mismatch, &[&first]);
        assert_eq!(sum(0, 2).unwrap(), [3, 3]);
        runtime.destroy_ring(1);
        assert_eq!(sum(1, 1).unwrap(), [3]);
        runtime.finish().unwrap();
        both.wait();
    });
}

#[test]
fn a_ring_outlives_ranks_that_are_not_in_it() {
    let (made, done) = (Barrier::new(3), Barrier::new(2));
    under_both_flags(3, |options| {
        let runtime = options.start().unwrap();
        let ring = runtime.world().unwrap();
        if runtime.rank() == 2 {
            made.wait();
            return runtime.abort(&Error::new(ErrorKind::Io, "the disk is full"));
        }
        sum_on(&runtime, 1, &[0, 1], 1).unwrap();
        made.wait();
        assert_fails(ring.barrier(), ErrorKind::PeerLost, &["rank 2 failed: the disk is full"]);
        assert_eq!(sum_on(&runtime, 1, &[0, 1], 2).unwrap(), [3, 3]);
        done.wait();
    });
}

#[test]
fn a_rank_that_leaves_or_panics_is_named() {
    type Wait = fn(&Runtime) -> Result<()>;
    let waits: [Wait; 3] =
        [|runtime| runtime.ring(0)?.barrier(), |runtime| runtime.create_ring(1, &[0, 1, 2]), Runtime::finish];
    for (wait, leaver) in waits.into_iter().flat_map(|wait| (0..3).map(move |rank| (wait, rank))) {
        for (panics, how) in [(false, ["left the job", "closed the ring"].as_slice()), (true, &["panicked"])]
        {
            let errors = under_both_flags(3, |options| {
                let runtime = options.start().unwrap();
                let made = runtime.world().map(drop);
                if runtime.rank() != leaver {
                    return made.and_then(|()| wait(&runtime)).err();
                }
                let _ = panic::catch_unwind(AssertUnwindSafe(move || {
                    let _dropped_either_way = runtime;
                    if panics {
                        panic::resume_unwind(Box::new(()));
                    }
                }));
                None
            });
            let names_it = |error: &&Error| {
                how.iter().any(|how| error.to_string().starts_with(&format!("rank {leaver} {how}")))
            };
            assert_eq!(errors.iter().flatten().filter(names_it).count(), 4, "{errors:?}");
        }
    }
}

#[test]
fn survivors_that_leave_pass_the_first_cause_on() {
    let rank_0_has_left = Barrier::new(2);
    under_both_flags(3, |options| {
        let runtime = options.start().unwrap();
        if runtime.rank() == 0 {
            assert_fails(runtime.create_ring(1, &[0, 2]), ErrorKind::PeerLost, &["rank 2 left the job"]);
            drop(runtime);
            rank_0_has_left.wait();
        } else if runtime.rank() == 1 {
            rank_0_has_left.wait();
            assert_fails(runtime.create_ring(2, &[0, 1]), ErrorKind::PeerLost, &["rank 2 left the job"]);
        }
    });
}

#[test]
fn dropping_a_failed_runtime_waits_for_nobody() {
    for (place, failing) in [Place::Cpu, vendor::PLACE].into_iter().flat_map(|place| [(place, 1), (place, 2)])
    {
        let ((dropped, has_dropped), fabric) = (mpsc::channel(), vendor::Fabric::default());
        let has_dropped = Mutex::new(has_dropped);
        under_both_flags(2, |options| {
            // So no deadline of its own can end rank 0's wait.
            let options = options.timeout(100 * TIMEOUT);
            let runtime = vendor::register(options, &fabric).place(place).start().unwrap();
            let group = runtime.new_group(&[0, 1]).unwrap();
            [1, 2].into_iter().for_each(|ring_id| drop(sum_on(&runtime, ring_id, &[0, 1], 1).unwrap()));
            sum_on(&runtime, failing, &[0, 1], 1 + runtime.rank()).unwrap_err();
            if runtime.rank() == 0 {
                // Nothing will ever be sent, and rank 1 stays until this one has gone.
                std::mem::forget(group.recv(DType::F32, &[1], 1).unwrap());
                drop(group);
                drop(runtime);
                dropped.send(()).unwrap();
            } else {
                has_dropped.lock().unwrap().recv_timeout(TIMEOUT).expect("rank 0 waits for rank 1");
            }
        });
    }
}
