//! Ranks as processes, which are killed, stopped or cut off.

use std::time::Duration;

use ringops::{Error, ErrorKind, Runtime};
use rustix::process::Signal;

use crate::puppets::{Puppets, await_line, say, send_signal};
use crate::rig::*;
use crate::support::TIMEOUT;
use crate::support::hosts::Cluster;

/// Long enough to start four processes on a busy machine.
const BRIEF: Duration = Duration::from_secs(6);

/// Sums on ring 0 until that fails, and says why.
fn keep_summing(runtime: &Runtime) {
    say(std::iter::repeat_with(|| sum(runtime, 0, 100_000)).find_map(Result::err));
    await_line();
}

/// Stopping them all first makes them die at once, as when their host goes.
fn kill(puppets: &Puppets, ranks: &[usize]) {
    for signal in [Signal::STOP, Signal::KILL] {
        ranks.iter().for_each(|&rank| send_signal(puppets.pid(rank), signal));
    }
}

fn check_deaths(cluster: fn(&[usize]) -> Cluster, engine: Setup) {
    let cases: [(_, &[usize], _); 4] = [
        (EVEN, &[2, 3], "the link to the host of ranks 2, 3 closed, so ranks 2, 3 probably died"),
        (UNEVEN, &[0, 1, 2], "the link to the host of ranks 0, 1, 2 closed, so ranks 0, 1, 2 probably died"),
        (EVEN, &[3], "rank 3 died"),
        (EVEN, &[2], "rank 2 died"),
    ];
    for (layout, victims, words) in cases {
        let Some((_cluster, mut puppets)) = launch(|| cluster(layout), engine, TIMEOUT, keep_summing) else {
            continue;
        };
        kill(&puppets, victims);
        for survivor in (0..4).filter(|rank| !victims.contains(rank)) {
            assert_failure(&puppets.hear(survivor), ErrorKind::PeerLost, &[words, "died"]);
        }
    }
}

#[test]
fn a_killed_rank_or_host_is_named() {
    check_deaths(Cluster::pretend, mute);
}

#[test]
fn a_death_is_named_while_a_forked_child_lives() {
    let body = |runtime: &Runtime| {
        // SAFETY: the child only sleeps and exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: as above.
            unsafe { libc::_exit(libc::sleep(2 * TIMEOUT.as_secs() as u32) as i32) }
        }
        say(child);
        keep_summing(runtime);
    };
    let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(UNEVEN), mute, TIMEOUT, body) else {
        return;
    };
    let children = [0, 1, 2, 3].map(|rank| puppets.hear::<u32>(rank));
    kill(&puppets, &[3]);
    let failures = [0, 1, 2].map(|rank| puppets.hear::<Error>(rank));
    children.into_iter().for_each(|child| send_signal(child, Signal::KILL));
    failures
        .iter()
        .for_each(|failure| assert_failure(failure, ErrorKind::PeerLost, &["rank 3 probably died"]));
}

#[test]
fn a_stopped_host_is_named_at_the_deadline() {
    if let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(EVEN), mute, BRIEF, keep_summing) {
        [2, 3].into_iter().for_each(|rank| send_signal(puppets.pid(rank), Signal::STOP));
        for rank in 0..2 {
            assert_failure(&puppets.hear(rank), ErrorKind::Timeout, &["the host of ranks 2, 3 is stopped"]);
        }
    }
}

#[test]
fn a_stopped_rank_is_named_at_the_deadline() {
    if let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(EVEN), mute, BRIEF, keep_summing) {
        send_signal(puppets.pid(3), Signal::STOP);
        for rank in 0..3 {
            assert_failure(&puppets.hear(rank), ErrorKind::Timeout, &["rank 3 is busy or stopped"]);
        }
    }
}

#[test]
fn a_process_may_exit_as_soon_as_it_has_finished() {
    let body = |runtime: &Runtime| {
        say(runtime.finish().err());
        std::process::exit(0);
    };
    for _ in 0..5 {
        if let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(&[0, 1, 2, 1]), mute, TIMEOUT, body)
        {
            let failures = Vec::from_iter((0..4).filter_map(|rank| puppets.hear::<Option<Error>>(rank)));
            assert!(failures.is_empty(), "{failures:?}");
        }
    }
}

#[cfg(feature = "gloo")]
mod gloo {
    use std::convert::identity;

    use super::*;

    #[test]
    fn a_rank_that_dies_while_a_ring_connects_is_named() {
        let body = |runtime: &Runtime| {
            let make = |ring_id| runtime.create_ring(ring_id, &[0, 1, 2, 3]);
            say((1..).map(make).find_map(Result::err));
            await_line();
        };
        for trial in 0..12 {
            let cluster = || Cluster::pretend(&[0, 1, 2, 1]);
            let Some((_cluster, mut puppets)) = launch(cluster, identity, TIMEOUT, body) else { continue };
            let victim = trial % 4;
            std::thread::sleep(Duration::from_millis(7 * trial as u64));
            send_signal(puppets.pid(victim), Signal::KILL);
            let died = format!("rank {victim} {}died", if victim % 2 == 0 { "probably " } else { "" });
            for survivor in (0..4).filter(|&rank| rank != victim) {
                assert_failure(&puppets.hear(survivor), ErrorKind::PeerLost, &[&died]);
            }
        }
    }

    #[test]
    #[ignore = "needs root"]
    fn root_a_killed_rank_or_host_is_named() {
        check_deaths(Cluster::build, identity);
    }

    #[test]
    #[ignore = "needs root"]
    fn root_a_cut_link_is_named_on_both_sides() {
        for (layout, lost) in [(EVEN, ["ranks 2, 3", "ranks 0, 1"]), (UNEVEN, ["rank 3", "ranks 0, 1, 2"])] {
            let Some((cluster, mut puppets)) =
                launch(|| Cluster::build(layout), identity, BRIEF, keep_summing)
            else {
                continue;
            };
            cluster.cut();
            for (rank, &host) in layout.iter().enumerate() {
                let words = format!("the host of {} does not answer", lost[host]);
                assert_failure(&puppets.hear(rank), ErrorKind::PeerLost, &[&words]);
            }
        }
    }
}
