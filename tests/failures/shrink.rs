//! What a shrink does with ranks that leave, fail or are stuck. `tests/hosts/shrink.rs` kills processes.

use std::sync::Barrier;
use std::time::Duration;

use ringops::{DType, Error, ErrorKind, Place, Reduction, Result, Ring, Runtime};

use crate::support::{TIMEOUT, vendor};
use crate::{assert_fails, under_both_flags};

#[track_caller]
fn assert_sums(runtime: &Runtime, ring: &Ring<'_>, members: &[usize]) {
    assert_eq!(ring.members(), members);
    let mut data = [1 << runtime.rank(), 10 * runtime.rank() as i64];
    ring.all_reduce(&mut data, Reduction::Sum).unwrap();
    assert_eq!(
        data,
        [0, 1].map(|at| members.iter().map(|&rank| [1 << rank, 10 * rank as i64][at]).sum::<i64>())
    );
}

#[test]
fn survivors_keep_their_order_and_finish_without_the_others() {
    for place in [Place::Cpu, vendor::PLACE] {
        let (fabric, made) = (vendor::Fabric::default(), Barrier::new(5));
        under_both_flags(5, |options| {
            let runtime = vendor::register(options, &fabric).place(place).start().unwrap();
            let (world, group) = (runtime.world().unwrap(), runtime.new_group(&[4, 0, 3, 1, 2]).unwrap());
            made.wait();
            if runtime.rank() == 0 {
                return;
            }
            assert_fails(world.barrier(), ErrorKind::PeerLost, &["rank 0"]);
            if runtime.rank() == 3 {
                runtime.abort(&Error::new(ErrorKind::Io, "the disk is full"));
                return assert_fails(runtime.shrink(&world), ErrorKind::Io, &["the disk is full"]);
            }
            runtime.shrink(&group.ring()).unwrap().register(0);
            assert_sums(&runtime, &runtime.ring(0).unwrap(), &[4, 1, 2]);
            assert!(group.ring().barrier().is_err());
            runtime.finish().unwrap();
        });
    }
}

#[test]
fn a_shrink_frees_those_who_wait_for_a_survivor_and_ends_its_own_tasks() {
    let made = Barrier::new(4);
    under_both_flags(4, |options| {
        let runtime = options.start().unwrap();
        let group = runtime.new_group(&[0, 1, 2, 3]).unwrap();
        made.wait();
        let task = (runtime.rank() == 1).then(|| group.recv(DType::F32, &[1], 2).unwrap());
        match runtime.rank() {
            2 => assert_fails(group.ring().recv(&mut [0_u8], 0), ErrorKind::PeerLost, &[]),
            3 => return,
            _ => {}
        }
        assert_sums(&runtime, &runtime.shrink(&group.ring()).unwrap().ring(), &[0, 1, 2]);
        task.into_iter().for_each(|task| assert_fails(task.wait(), ErrorKind::PeerLost, &[]));
    });
}

#[test]
fn a_ring_that_has_lost_nobody_is_made_again() {
    under_both_flags(3, |options| {
        let runtime = options.start().unwrap();
        let mut ring = runtime.world().unwrap();
        assert_fails(ring.broadcast(&mut [0_u8], runtime.rank()), ErrorKind::Mismatch, &["root"]);
        for _ in 0..20 {
            let old = ring;
            ring = runtime.shrink(&old).unwrap().ring();
            assert_sums(&runtime, &ring, &[0, 1, 2]);
        }
        let last = runtime.shrink(&ring).unwrap();
        assert_fails(ring.barrier(), ErrorKind::Invalid, &["has been shrunk"]);
        assert_sums(&runtime, &last.ring(), &[0, 1, 2]);
        runtime.finish().unwrap();
    });
}

/// On a busy machine, one of the others may miss a short deadline too.
#[track_caller]
fn assert_waited_for_rank_0<T>(outcome: Result<T>) {
    let Err(error) = outcome else { panic!("it succeeded without rank 0") };
    let names = |late: &str| error.to_string().contains(&format!("waits for {late} to shrink ring 0"));
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
    assert!(names("rank 0") || names("ranks 0, 1") || names("ranks 0, 2"), "{error}");
}

#[test]
fn a_stuck_rank_is_named_and_can_be_left_out() {
    let step = Barrier::new(3);
    under_both_flags(3, |options| {
        let runtime = options.start().unwrap();
        let world = runtime.world().unwrap();
        step.wait();
        if runtime.rank() == 0 {
            step.wait();
            assert_waited_for_rank_0(runtime.shrink(&world));
            return assert_fails(runtime.shrink(&world), ErrorKind::PeerLost, &["have left rank 0 out"]);
        }
        world.set_timeout(Duration::from_millis(200));
        assert_waited_for_rank_0(runtime.shrink(&world));
        world.set_timeout(TIMEOUT);
        assert_fails(runtime.shrink_excluding(&world, &[3]), ErrorKind::Invalid, &["ring 0 has 3 ranks"]);
        assert_fails(runtime.shrink_excluding(&world, &[runtime.rank()]), ErrorKind::Invalid, &["itself"]);
        assert_sums(&runtime, &runtime.shrink_excluding(&world, &[0]).unwrap().ring(), &[1, 2]);
        runtime.finish().unwrap();
        step.wait();
    });
}

#[test]
fn a_rank_that_was_left_out_does_not_go_on_once_the_others_have_ended() {
    let step = Barrier::new(3);
    under_both_flags(3, |options| {
        let runtime = options.start().unwrap();
        let world = runtime.world().unwrap();
        step.wait();
        if runtime.rank() == 2 {
            step.wait();
            return assert_fails(runtime.shrink(&world), ErrorKind::PeerLost, &["have left rank 2 out"]);
        }
        assert_sums(&runtime, &runtime.shrink_excluding(&world, &[2]).unwrap().ring(), &[0, 1]);
        runtime.finish().unwrap();
        drop((world, runtime));
        step.wait();
    });
}
