//! Gloo on a network that is slow or fails for a while.

use std::sync::Barrier;
use std::time::Duration;
use std::{fs, thread};

use ringops::{ErrorKind, Reduction, Ring};

use crate::rig::*;
use crate::support::hosts::Cluster;

/// Long enough to start a job on a busy machine.
const BRIEF: Duration = Duration::from_secs(3);
/// More than 4 s at the rate of [`Cluster::throttle`].
const BYTES: usize = 2 << 20;

fn pattern(rank: usize, bytes: usize) -> Vec<u8> {
    Vec::from_iter((0..bytes).map(|index| (index % 101 + rank) as u8))
}

#[test]
#[ignore = "needs root"]
fn root_no_deadline_passes_while_bytes_move() {
    let broadcast = |ring: &Ring<'_>| {
        let mut data = pattern(ring.rank(), BYTES);
        ring.broadcast(&mut data[..], 1).unwrap();
        assert!(data == pattern(1, BYTES));
    };
    let all_reduce = |ring: &Ring<'_>| {
        let mut data = pattern(ring.rank(), BYTES);
        ring.all_reduce(&mut data[..], Reduction::Max).unwrap();
        assert!(data == pattern(3, BYTES));
    };
    let all_to_all = |ring: &Ring<'_>| {
        let (input, mut output) = (pattern(ring.rank(), BYTES), vec![0; BYTES]);
        ring.all_to_all(&input[..], &mut output[..]).unwrap();
        assert_eq!(output[BYTES / 2], pattern(2, BYTES)[ring.rank() * BYTES / 4]);
    };
    // Rank 1 waits for a rank that is receiving from a third, and rank 3 for the end of the job.
    let pipeline = |ring: &Ring<'_>| {
        let mut data = pattern(ring.rank(), BYTES);
        match ring.rank() {
            0 => ring.send(&data[..], 2),
            2 => ring.recv(&mut data[..], 0).and_then(|()| ring.send(&data[BYTES - 9..], 1)),
            1 => ring.recv(&mut data[..9], 2).map(|()| assert_eq!(data[..9], pattern(0, BYTES)[BYTES - 9..])),
            _ => Ok(()),
        }
        .unwrap();
    };
    for call in [broadcast as fn(&Ring<'_>), all_reduce, all_to_all, pipeline] {
        let cluster = Cluster::build(EVEN);
        cluster.throttle();
        cluster.run(|options| {
            let runtime = start(options.timeout(BRIEF));
            call(&runtime.world().unwrap());
            runtime.finish().unwrap();
        });
    }
}

#[test]
#[ignore = "needs root"]
fn root_bytes_on_one_ring_do_not_put_off_the_deadline_of_another() {
    let (cluster, over) = (Cluster::build(EVEN), Barrier::new(4));
    cluster.throttle();
    cluster.run(|options| {
        let runtime = start(options.timeout(BRIEF));
        let (rank, mut data) = (runtime.rank(), pattern(0, 2 * BYTES));
        if rank < 2 {
            runtime.create_ring(1, &[0, 1]).unwrap();
        }
        let outcome = match rank {
            0 => runtime.world().unwrap().send(&data[..], 2).and_then(|()| sum(&runtime, 1, 1)),
            1 => sum(&runtime, 1, 1),
            2 => runtime.world().unwrap().recv(&mut data[..], 0),
            _ => Ok(()),
        };
        over.wait();
        if rank < 2 {
            assert_failure(&outcome.unwrap_err(), ErrorKind::Timeout, &["rank 1 waits for rank 0", "ring 1"]);
        }
    });
}

/// Calls go on across an outage of `busy`, and after one of `idle` between them.
fn check_outages(timeout: Duration, busy: Duration, idle: Duration) {
    let (cluster, step) = (Cluster::build(EVEN), Barrier::new(4));
    cluster.run(|options| {
        let runtime = start(options.timeout(timeout));
        for (outage, pause) in [(busy, Duration::ZERO), (idle, 5 * idle / 2)] {
            runtime.finish().unwrap();
            thread::scope(|scope| {
                if step.wait().is_leader() {
                    cluster.cut();
                    scope.spawn(|| (thread::sleep(outage), cluster.mend()));
                }
                step.wait();
                thread::sleep(pause);
                sum(&runtime, 0, 1000).and_then(|()| runtime.finish()).unwrap();
            });
        }
    });
}

#[test]
#[ignore = "needs root"]
fn root_a_short_outage_is_survived_and_a_longer_one_between_calls() {
    check_outages(Duration::from_secs(6), Duration::from_millis(1900), Duration::from_secs(6));
}

#[test]
#[ignore = "needs root, and takes half a minute"]
fn slow_root_an_outage_of_nearly_20_s_is_survived() {
    check_outages(Duration::from_secs(600), Duration::from_millis(19_500), Duration::ZERO);
}

#[test]
#[ignore = "needs root"]
fn root_no_port_stays_open_and_every_connection_is_on_the_jobs_network() {
    let step = Barrier::new(4);
    Cluster::build(EVEN).run(|options| {
        let runtime = start(options);
        runtime.finish().unwrap();
        let table = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/thread-self/net/{name}")));
        step.wait();
        let rows = table.iter().flatten().flat_map(|table| table.lines().skip(1));
        let sockets = Vec::from_iter(rows.map(|row| Vec::from_iter(row.split_whitespace())));
        // The columns are the local address, in reverse and in hex, and the state.
        let (established, listening) = ("01", "0A");
        assert!(sockets.iter().filter(|socket| socket[3] == established).count() >= 5, "{sockets:?}");
        assert!(
            sockets.iter().all(|socket| socket[3] != listening && socket[1].contains("0200C0:")),
            "{sockets:?}"
        );
    });
}
