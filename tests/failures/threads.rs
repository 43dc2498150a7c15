//! A cycle of waits is a deadlock only if no other thread could break it.

use std::thread;
use std::time::Duration;

use ringops::{ErrorKind, Ring, RingId, RuntimeOptions};

use crate::assert_fails;
use crate::support::{TIMEOUT, assert_mentions, on_threads, processes};

/// Two rings of both ranks, from options that promise nothing about threads.
fn rings(options: RuntimeOptions) -> [Ring<'static>; 2] {
    let runtime = options.timeout(TIMEOUT).start().unwrap();
    [1, 2].map(|ring_id| runtime.create_ring(ring_id, &[0, 1]).and_then(|()| runtime.ring(ring_id)).unwrap())
}

#[test]
fn a_thread_that_has_yet_to_make_its_first_call_breaks_the_cycle() {
    on_threads(2, |options| {
        let [first, second] = rings(options);
        if first.rank() == 0 {
            let sender = thread::spawn(move || {
                thread::sleep(Duration::from_millis(700));
                second.send(&[7_i32], 1)
            });
            first.barrier().and(sender.join().unwrap()).unwrap();
        } else {
            let mut received = [0];
            second.recv(&mut received, 0).and(first.barrier()).unwrap();
            assert_eq!(received, [7]);
        }
    });
}

#[test]
fn a_cycle_beside_a_busy_thread_fails_at_the_deadline() {
    let errors = on_threads(2, |options| {
        let rings = rings(options);
        let own = rings[rings[0].rank()].clone();
        own.set_timeout(Duration::from_secs(1));
        let waiter = thread::spawn(move || own.barrier());
        while !waiter.is_finished() {
            thread::sleep(Duration::from_millis(10));
        }
        waiter.join().unwrap().unwrap_err()
    });
    // A rank that began to wait later may see the other leave first, and then quotes its error.
    assert!(errors.iter().any(|error| error.kind() == ErrorKind::Timeout), "{errors:?}");
    for error in errors {
        assert_mentions(error, &["timed out after 1s", "in barrier on ring 1", "in barrier on ring 2"]);
    }
}

#[test]
fn calls_that_are_queued_in_order_are_a_deadlock_beside_any_thread() {
    on_threads(2, |options| {
        let [ring, _] = rings(options);
        let sender = thread::spawn(move || ring.send(&[7_u8], 1 - ring.rank()));
        while !sender.is_finished() {
            thread::sleep(Duration::from_millis(10));
        }
        assert_fails(sender.join().unwrap(), ErrorKind::Deadlock, &["rank 0 waits for rank 1 in send"]);
    });
}

#[test]
fn a_cycle_beside_threads_that_only_wait_for_it_is_a_deadlock() {
    processes::run(2, false, |options| {
        let rings = rings(options);
        let own = rings[rings[0].rank()].clone();
        assert_fails(
            thread::spawn(move || own.barrier()).join().unwrap(),
            ErrorKind::Deadlock,
            &["on ring 2"],
        );
    });
}

#[test]
fn a_thread_that_waits_in_another_job_breaks_the_cycle_later() {
    processes::run(3, false, |options| {
        let runtime = options.timeout(TIMEOUT).start().unwrap();
        let (rank, mut id) = (runtime.rank(), RingId::new().unwrap().to_bytes());
        runtime.world().unwrap().broadcast(&mut id, 0).unwrap();
        let id = RingId::from_bytes(&id).unwrap();
        let other_job = (rank != 1).then(|| Ring::from_id(&id, rank / 2, 2).unwrap());
        if rank == 2 {
            thread::sleep(Duration::from_secs(1));
            return other_job.unwrap().barrier().unwrap();
        }
        let [first, second] = [1, 2].map(|ring_id| {
            runtime.create_ring(ring_id, &[0, 1]).and_then(|()| runtime.ring(ring_id)).unwrap()
        });
        match other_job {
            Some(other_job) => {
                let helper = thread::spawn(move || other_job.barrier().and_then(|()| second.barrier()));
                first.barrier().and(helper.join().unwrap()).unwrap();
            }
            None => second.barrier().and_then(|()| first.barrier()).unwrap(),
        }
    });
}

#[cfg(feature = "gloo")]
#[test]
fn the_thread_that_gloo_starts_is_not_the_programs() {
    processes::run(2, false, |options| {
        let rings = rings(options.engine("gloo"));
        assert_fails(rings[rings[0].rank()].barrier(), ErrorKind::Deadlock, &["on ring 2"]);
    });
}
