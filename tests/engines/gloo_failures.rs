use std::io::{BufRead, BufReader};
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use ringops::{Error, ErrorKind, Reduction, Result, Ring, Runtime, RuntimeOptions};

use crate::on_hosts;
use crate::support::hosts::Cluster;
use crate::support::{TIMEOUT, assert_mentions, processes};

/// Long enough to start a job on a busy machine.
const BRIEF: Duration = Duration::from_secs(5);

fn sum(ring: &Ring<'_>, count: usize) -> Result<()> {
    ring.all_reduce(&mut vec![1_f32; count][..], Reduction::Sum)
}

/// Every rank's call must fail, on Gloo alone and with shm within two hosts.
#[track_caller]
fn assert_all_fail(kind: ErrorKind, parts: &[&str], call: fn(&Runtime, &Ring<'_>) -> Result<()>) {
    for hosts in [[0; 4], [0, 0, 1, 1]] {
        let outcomes = on_hosts(&hosts, |options| {
            let runtime = if hosts == [0; 4] { options.engine("gloo") } else { options }.start()?;
            call(&runtime, &runtime.world()?)
        });
        for cause in outcomes.into_iter().map(Result::unwrap_err) {
            assert_eq!(cause.kind(), kind, "{cause}");
            assert_mentions(cause, parts);
        }
    }
}

#[test]
fn one_rank_that_disagrees_fails_the_call_on_all() {
    fn odd(ring: &Ring<'_>) -> usize {
        usize::from(ring.rank() == 3)
    }
    let check = |field, call| assert_all_fail(ErrorKind::Mismatch, &[field, "rank 3"], call);
    check("count", |_, ring| sum(ring, 4 + odd(ring)));
    check("count", |_, ring| sum(ring, 1_000_000 * (1 - odd(ring))));
    check("root", |_, ring| ring.broadcast(&mut [0_u8; 4][..], 2 * odd(ring)));
    check("root", |_, ring| ring.reduce(&mut [0_u8; 4][..], Reduction::Sum, 2 * odd(ring)));
    check("reduction", |_, ring| {
        ring.reduce_scatter(&[0_u8; 4][..], &mut [0_u8][..], [Reduction::Sum, Reduction::Max][odd(ring)])
    });
    check(
        "operator",
        |_, ring| if odd(ring) == 1 { ring.barrier() } else { ring.all_gather(&mut [0_u8; 4][..]) },
    );
}

#[test]
fn receives_in_another_order_do_not_meet_the_sends() {
    let outcomes = on_hosts(&[0, 1], |options| {
        let runtime = options.start().unwrap();
        let (ring, mut floats, mut integers) = (runtime.world()?, [1_f32; 2], [2_i32; 2]);
        match ring.rank() {
            0 => ring.exchange().send(&floats[..], 1)?.send(&integers[..], 1)?.run(),
            _ => ring.exchange().recv(&mut integers[..], 0)?.recv(&mut floats[..], 0)?.run(),
        }
    });
    outcomes
        .into_iter()
        .for_each(|outcome| assert_mentions(outcome.unwrap_err(), &["disagree on the dtype"]));
}

#[test]
fn a_cycle_of_sends_is_a_deadlock() {
    assert_all_fail(ErrorKind::Deadlock, &["rank 1 waits for rank 2", "send"], |_, ring| {
        ring.send(&[0_u8][..], (ring.rank() + 1) % ring.size())
    });
}

#[test]
fn a_rank_that_gives_up_is_named_with_its_reason() {
    assert_all_fail(ErrorKind::PeerLost, &["the disk is full"], |runtime, ring| {
        if ring.rank() == 2 {
            runtime.abort(&Error::new(ErrorKind::PeerLost, "the disk is full"));
        }
        sum(ring, 1000)
    });
}

#[test]
fn after_its_deadline_a_receive_leaves_the_buffer_alone() {
    let (started, failed, sent) = (Barrier::new(2), Barrier::new(2), Barrier::new(2));
    on_hosts(&[0, 0], |options| {
        let timeout = if options.rank() == 0 { BRIEF } else { TIMEOUT };
        started.wait();
        let runtime = options.engine("gloo").timeout(timeout).start().unwrap();
        let (ring, mut data) = (runtime.world().unwrap(), [runtime.rank() as u8; 64]);
        let received = (ring.rank() == 0).then(|| ring.recv(&mut data[..], 1));
        failed.wait();
        let cause = received.unwrap_or_else(|| ring.send(&data[..], 0)).unwrap_err();
        sent.wait();
        assert_eq!(cause.kind(), ErrorKind::Timeout);
        assert_mentions(cause, &["rank 0 waits for rank 1 in recv"]);
        assert_eq!(data, [runtime.rank() as u8; 64]);
    });
}

#[test]
fn a_rank_that_is_killed_in_a_call_is_named() {
    let rank = |options: RuntimeOptions| {
        let runtime = options.engine("gloo").timeout(TIMEOUT).start().unwrap();
        let ring = runtime.world().unwrap();
        sum(&ring, 1).unwrap();
        println!("running");
        let cause = std::iter::repeat_with(|| sum(&ring, 1 << 20)).find_map(Result::err).unwrap();
        assert_eq!(cause.kind(), ErrorKind::PeerLost);
        assert_mentions(cause, &["rank 3 died"]);
    };
    let Some(mut ranks) = processes::spawn(4, false, rank) else { return };
    for rank in &mut ranks {
        let mut lines = BufReader::new(rank.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "running"));
    }
    thread::sleep(Duration::from_millis(50));
    ranks[3].kill().unwrap();
    for (rank, child) in ranks.into_iter().enumerate() {
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.success(), rank != 3, "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
#[ignore = "needs root"]
fn root_a_firewall_between_the_hosts_is_named_at_the_deadline() {
    let (cluster, step) = (Cluster::build(&[0, 1]), Barrier::new(2));
    let outcomes = cluster.run(|options| {
        let runtime = options.timeout(BRIEF).start();
        if step.wait().is_leader() {
            cluster.close_ports();
        }
        step.wait();
        runtime?.world().map(drop)
    });
    for cause in outcomes.into_iter().map(Result::unwrap_err) {
        assert_eq!(cause.kind(), ErrorKind::Timeout);
        assert_mentions(cause, &["Gloo cannot connect rank", "waits to connect ring 0"]);
    }
}
