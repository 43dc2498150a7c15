//! What rings cost. Each rank is a process, so that nothing else is counted.

use std::ops::Range;
use std::sync::Arc;

use ringops::internal::{LazyRing, LazyRingOptions};
use ringops::{Place, Reduction, Ring, Runtime, Tensor};

use crate::support::footprint::Footprint;
use crate::support::*;

const MEMBERS: [usize; 2] = [0, 1];

fn on_processes(body: impl Fn(&Runtime)) {
    for unified in [true, false] {
        processes::run(MEMBERS.len(), false, |options| {
            // They belong to the process, and their number depends on the machine's idle cores.
            processes::set_helper_threads("0");
            body(&with_flag(options, unified).start().unwrap());
        });
    }
}

fn measure(runtime: &Runtime) -> Footprint {
    Footprint::measure(runtime).unwrap()
}

#[track_caller]
fn assert_within(before: Footprint, after: Footprint, kib: i64) {
    let same = (after.threads, after.descriptors) == (before.threads, before.descriptors);
    assert!(same && after.kib - before.kib < kib, "from {before:?} to {after:?}");
}

/// A key in the store takes 128 bytes of shared memory or more. Private memory grows a little, as malloc's
/// caches fill.
#[track_caller]
fn assert_flat(before: Footprint, after: Footprint) {
    assert_within(before, after, 256);
    assert!(after.shared_kib - before.shared_kib < 16, "from {before:?} to {after:?}");
}

#[test]
fn an_unused_ring_takes_under_64_kib_and_no_thread_or_descriptor() {
    on_processes(|runtime| {
        let before = measure(runtime);
        for ring_id in 0..32 {
            runtime.create_ring(ring_id, &MEMBERS).unwrap();
        }
        // Even if one rank were charged for both.
        assert_within(before, measure(runtime), 32 * 64 / 2);
    });
}

#[test]
fn a_used_ring_takes_no_more_for_larger_messages() {
    on_processes(|runtime| {
        let (ring, input, mut output) =
            (runtime.world().unwrap(), vec![1_u8; 32 << 20], vec![2_u8; 32 << 20]);
        let unused = measure(runtime);
        let [_, before, after] = [64, 4 << 20, 32 << 20].map(|bytes| {
            ring.all_reduce((&input[..bytes], &mut output[..bytes]), Reduction::Sum).unwrap();
            ring.all_to_all(&input[..bytes], &mut output[..bytes]).unwrap();
            measure(runtime)
        });
        assert_within(before, after, 64);
        assert_within(unused, after, 2 << 10);
    });
}

#[test]
fn a_thousand_rings_of_a_framework_leave_nothing_in_the_store() {
    for unified in [true, false] {
        processes::run(MEMBERS.len(), false, |options| {
            let runtime = Arc::new(with_flag(options, unified).start().unwrap());
            let cycles = |keys: Range<i32>| {
                for key in keys {
                    let (name, members, place) = (format!("group {key}"), MEMBERS.into(), Place::Cpu);
                    let options = LazyRingOptions {
                        key: name.clone(),
                        name,
                        members,
                        place,
                        engine: None,
                        timeout: TIMEOUT,
                    };
                    let ring = LazyRing::new(&runtime, options).unwrap();
                    let sum = |ring: &Ring<'_>| {
                        let mut total = [key + ring.rank() as i32];
                        ring.all_reduce(&mut total, Reduction::Sum).map(|()| assert_eq!(total, [2 * key + 1]))
                    };
                    ring.run("sum", None, &sum).unwrap();
                    ring.close();
                }
                measure(&runtime)
            };
            assert_flat(cycles(0..10), cycles(10..1010));
        });
    }
}

#[test]
fn two_thousand_rings_and_groups_come_and_go_without_a_trace() {
    on_processes(|runtime| {
        let cycles = |count| {
            for _ in 0..count {
                runtime.create_ring(1, &MEMBERS).unwrap();
                runtime.ring(1).unwrap().all_to_all(&[1_i32; 2][..], &mut [0_i32; 2][..]).unwrap();
                runtime.destroy_ring(1);
                let (group, one) =
                    (runtime.new_group(&MEMBERS).unwrap(), Tensor::from_slice(&[1_i32], &[]).unwrap());
                assert_eq!(values(&group.all_reduce(one, Reduction::Sum).unwrap().wait().unwrap()), [2.0]);
            }
            // The kernel lists a thread for a moment after it has been joined.
            (0..20).map(|_| measure(runtime)).min_by_key(|footprint| footprint.threads).unwrap()
        };
        assert_flat(cycles(10), cycles(1000));
    });
}
