//! Ranks that disagree, wait for each other, leave, fail or dawdle, on different hosts.

use std::sync::Barrier;
use std::time::Duration;

use ringops::{Error, ErrorKind, OpDesc, Registry, Result, Runtime, Tensor};

use crate::rig::*;
use crate::support::hosts::Cluster;
use crate::support::{values, vendor, with_flag};

/// Asserts that `body` fails alike on all ranks, under both values of the flag.
fn all_fail(
    cluster: &Cluster,
    engine: Setup,
    body: fn(&Runtime) -> Result<()>,
    kind: ErrorKind,
    parts: &[&str],
) {
    for unified in [true, false] {
        let rank = |options| {
            let runtime = engine(with_flag(options, unified)).start()?;
            runtime.world()?;
            body(&runtime).and_then(|()| runtime.finish())
        };
        cluster.run(rank).into_iter().for_each(|outcome| assert_failure(&outcome.unwrap_err(), kind, parts));
    }
}

/// For four ranks, of which the last is not on the first's host.
fn check_mismatches(cluster: &Cluster, engine: Setup) {
    let count = |runtime: &Runtime| {
        (0..3).try_for_each(|count| sum(runtime, 0, count))?;
        sum(runtime, 0, if runtime.rank() == 3 { 9 } else { 8 })
    };
    let parts =
        ["disagree on the count on ring 0", "of 8 float32", "rank 3 is in all_reduce(sum) of 9 float32"];
    all_fail(cluster, engine, count, ErrorKind::Mismatch, &parts);

    let operator =
        |runtime: &Runtime| if runtime.rank() == 3 { runtime.world()?.barrier() } else { sum(runtime, 0, 8) };
    all_fail(cluster, engine, operator, ErrorKind::Mismatch, &["the operator", "rank 3 is in barrier"]);

    let dtype = |runtime: &Runtime| match runtime.rank() {
        1 => runtime.world()?.send(&[1.0_f32; 4][..], 3),
        3 => runtime.world()?.recv(&mut [0_i32; 4][..], 1),
        _ => Ok(()),
    };
    let parts = ["the dtype", "send of 4 float32 to rank 3", "recv of 4 int32 from rank 1"];
    all_fail(cluster, engine, dtype, ErrorKind::Mismatch, &parts);
}

fn check_cycles(cluster: &Cluster, engine: Setup) {
    let receives = |runtime: &Runtime| runtime.world()?.recv(&mut [0_u8; 1][..], (runtime.rank() + 1) % 4);
    let parts = ["rank 0 waits for rank 1 in recv", "rank 3 waits for rank 0 in recv"];
    all_fail(cluster, engine, receives, ErrorKind::Deadlock, &parts);

    let crossed = |runtime: &Runtime| {
        runtime.create_ring(1, &[0, 1, 2, 3])?;
        sum(runtime, u32::from(runtime.rank() == 3), 8)
    };
    let parts = ["rank 0 waits for rank 3 in all_reduce", "rank 3 waits for ranks 0, 1, 2", "on ring 1"];
    all_fail(cluster, engine, crossed, ErrorKind::Deadlock, &parts);
}

#[test]
fn a_mismatch_is_named_on_every_host() {
    check_mismatches(&Cluster::pretend(EVEN), mute);
    check_mismatches(&Cluster::pretend(&[0, 1, 2, 3]), mute);
}

#[test]
fn a_cycle_is_named_on_every_host() {
    check_cycles(&Cluster::pretend(UNEVEN), mute);
    check_cycles(&Cluster::pretend(&[0, 1, 2, 1]), mute);
}

#[test]
#[cfg(feature = "gloo")]
#[ignore = "needs root"]
fn root_mismatches_and_cycles_on_gloo_are_named() {
    for cluster in [EVEN, UNEVEN].map(Cluster::build) {
        check_mismatches(&cluster, std::convert::identity);
        check_cycles(&cluster, std::convert::identity);
    }
}

#[test]
fn calls_that_a_device_queues_are_compared_across_hosts() {
    let fabric = vendor::Fabric::default();
    Cluster::pretend(EVEN).run(|options| {
        let runtime = start(vendor::register(options, &fabric).place(vendor::PLACE));
        let op = Registry::builtin().create(&OpDesc::new("c_allreduce_max")).unwrap();
        let queue = |data: &mut Tensor| op.call(&runtime).in_place(data).run().map(drop);
        // More calls than a lane holds, with no wait between them.
        let upload = |count| runtime.upload(&vec![runtime.rank() as i32; count][..]).unwrap();
        let mut tensors = Vec::from_iter((1..600).map(upload));
        tensors.iter_mut().try_for_each(queue).unwrap();
        assert_eq!(values(&runtime.download(&tensors[598]).unwrap()), [3.0; 599]);
        runtime.finish().unwrap();

        let failure =
            queue(&mut tensors[runtime.rank() / 3]).and_then(|()| runtime.synchronize()).unwrap_err();
        assert_failure(&failure, ErrorKind::Mismatch, &["the count", "rank 3 is in c_allreduce_max"]);
    });
}

#[test]
fn rivals_for_a_position_are_named() {
    let rivals = |runtime: &Runtime| {
        runtime.context_manager().create_comm_context(runtime.store(), "rivals", runtime.rank().min(2), 4)
    };
    let parts = ["rank 2", "rank 3", "both claim position 2 in ring rivals"];
    all_fail(&Cluster::pretend(UNEVEN), mute, rivals, ErrorKind::Mismatch, &parts);
}

#[test]
fn a_rank_that_leaves_closes_or_fails_is_named() {
    let gives_up: fn(&Runtime) = |runtime| runtime.abort(&Error::new(ErrorKind::Io, "the disk is full"));
    let leaves: fn(&Runtime) = |_| {};
    let cases = [
        (3, leaves, "rank 3 "),
        (2, leaves, "rank 2 "),
        (3, gives_up, "rank 3 failed: the disk is full"),
        (2, gives_up, "rank 2 failed: the disk is full"),
        (2, |runtime| drop((runtime.destroy_ring(0), runtime.finish())), "rank 2 closed the ring"),
    ];
    for (culprit, deed, words) in cases {
        let started = Barrier::new(4);
        Cluster::pretend(EVEN).run(|options| {
            let runtime = start(mute(options));
            started.wait();
            if runtime.rank() == culprit {
                deed(&runtime);
            } else {
                assert_failure(&sum(&runtime, 0, 8).unwrap_err(), ErrorKind::PeerLost, &[words]);
            }
        });
    }
}

#[test]
fn a_busy_rank_is_named_at_the_deadline_with_its_last_call() {
    let over = Barrier::new(4);
    let outcomes = Cluster::pretend(EVEN).run(|options| {
        let runtime = start(mute(options.timeout(Duration::from_secs(4))));
        sum(&runtime, 0, 7).unwrap();
        let failure = (runtime.rank() != 3).then(|| sum(&runtime, 0, 8).unwrap_err());
        over.wait();
        failure
    });
    for failure in outcomes.iter().flatten() {
        let parts = ["waits for rank 3 in all_reduce(sum) of 8", "it last finished all_reduce(sum) of 7"];
        assert_failure(failure, ErrorKind::Timeout, &parts);
    }
}
