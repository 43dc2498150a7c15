//! What the link between hosts takes from a job.

use std::time::{Duration, Instant};
use std::{fs, thread};

use ringops::Runtime;

use crate::puppets::say;
use crate::rig::*;
use crate::support::TIMEOUT;
use crate::support::footprint::Footprint;
use crate::support::hosts::Cluster;

/// How often each relay thread of this process has gone to sleep.
fn relay_sleeps() -> Vec<u64> {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses = threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
    let sleeps = |status: String| {
        let mut words = status.split_whitespace().skip_while(|&word| word != "voluntary_ctxt_switches:");
        words.nth(1).unwrap().parse().unwrap()
    };
    statuses.filter(|status| status.contains("ringops-relay")).map(sleeps).collect()
}

#[test]
fn only_a_job_on_several_hosts_has_relay_threads_and_idle_ones_sleep() {
    let body = |runtime: &Runtime| {
        let (start, before) = (Instant::now(), relay_sleeps());
        thread::sleep(Duration::from_secs(3));
        let rate = |(after, before): (u64, u64)| (after - before) as f64 / start.elapsed().as_secs_f64();
        say(Vec::from_iter(relay_sleeps().into_iter().zip(before).map(rate)));
        runtime.finish().unwrap();
    };
    for (layout, relays) in [(EVEN, [1; 4]), (&[0; 4], [0; 4])] {
        let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(layout), mute, TIMEOUT, body) else {
            continue;
        };
        let rates = [0, 1, 2, 3].map(|rank| puppets.hear::<Vec<f64>>(rank));
        assert_eq!(rates.each_ref().map(Vec::len), relays);
        // A busy relay polls 50 times a second, and a standby thread 20 times.
        assert!(rates.iter().flatten().all(|&rate| rate < 40.0), "{rates:?}");
    }
}

#[test]
fn rings_give_their_memory_back_on_every_host() {
    let body = |runtime: &Runtime| {
        let churn = |rounds| {
            for round in 0..rounds {
                let members = if round % 2 == 0 {
                    vec![0, 1, 2, 3]
                } else {
                    vec![runtime.rank() & 2, runtime.rank() | 1]
                };
                runtime.create_ring(1, &members).and_then(|()| sum(runtime, 1, 8)).unwrap();
                runtime.destroy_ring(1);
            }
            Footprint::measure(runtime).unwrap().kib
        };
        let before = churn(10);
        say(churn(400) - before);
    };
    if let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(EVEN), mute, TIMEOUT, body) {
        // Were they kept, they would take more than 1,500 KiB for each rank.
        let growth = [0, 1, 2, 3].map(|rank| puppets.hear::<i64>(rank));
        assert!(growth.iter().all(|&kib| kib < 500), "{growth:?}");
    }
}
