//! What the link between hosts takes from a job.

use std::time::Duration;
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
    /// The rank naps as a busy relay does, so that a loaded machine slows both alike.
    const NAPS: u64 = 150;
    let body = |runtime: &Runtime| {
        // A thread has no name until it has first run.
        let before = relay_sleeps().into_iter().chain([0]);
        (0..NAPS).for_each(|_| thread::sleep(Duration::from_millis(20)));
        say(Vec::from_iter(relay_sleeps().into_iter().zip(before).map(|(after, before)| after - before)));
        runtime.finish().unwrap();
    };
    for (layout, relays) in [(EVEN, [1; 4]), (&[0; 4], [0; 4])] {
        let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(layout), mute, TIMEOUT, body) else {
            continue;
        };
        let sleeps = [0, 1, 2, 3].map(|rank| puppets.hear::<Vec<u64>>(rank));
        assert_eq!(sleeps.each_ref().map(Vec::len), relays);
        // A busy relay would wake once for each nap, and a standby thread does twice for five.
        assert!(sleeps.iter().flatten().all(|&count| count < NAPS * 4 / 5), "{sleeps:?}");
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
            Footprint::measure(runtime).unwrap()
        };
        let (before, after) = (churn(10), churn(2000));
        say([after.kib - before.kib, after.shared_kib - before.shared_kib]);
    };
    if let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(EVEN), mute, TIMEOUT, body) {
        // Their ids in the store alone would take 375 KiB of shared memory.
        let growth = [0, 1, 2, 3].map(|rank| puppets.hear::<[i64; 2]>(rank));
        assert!(growth.iter().all(|&[kib, shared_kib]| kib < 500 && shared_kib < 150), "{growth:?}");
    }
}

#[test]
fn a_relay_forgets_the_rings_of_other_hosts() {
    let body = |runtime: &Runtime| {
        let churn = |rounds| {
            for _ in 0..rounds {
                let own = if runtime.rank() == 3 { 1..=50 } else { 1..=1 };
                own.clone().for_each(|ring_id| runtime.create_ring(ring_id, &[runtime.rank()]).unwrap());
                runtime.finish().unwrap();
                own.for_each(|ring_id| runtime.destroy_ring(ring_id));
            }
            Footprint::measure(runtime).unwrap().kib
        };
        let before = churn(4);
        say(churn(200) - before);
    };
    if let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(UNEVEN), mute, TIMEOUT, body) {
        // Were their claims kept, rank 0, the relay, would grow by 1,000 KiB more than rank 1.
        let growth = [0, 1, 2, 3].map(|rank| puppets.hear::<i64>(rank));
        assert!(growth[0] - growth[1] < 400, "{growth:?}");
    }
}
