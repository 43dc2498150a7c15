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
        (EVEN, &[2, 3], "the link to the host of ranks 2, 3 closed, so rank 2 probably died"),
        (UNEVEN, &[0, 1, 2], "the link to the host of ranks 0, 1, 2 closed, so rank 0 probably died"),
        (EVEN, &[3], "rank 3 died"),
        (EVEN, &[2], "rank 2"),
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

/// What ranks 1 and 3, which have a ring of their own, say after rank 2 gets `signal`.
fn pair_after(signal: Signal, timeout: Duration) -> Option<[Error; 2]> {
    let body = |runtime: &Runtime| {
        if runtime.rank() % 2 == 1 {
            runtime.create_ring(1, &[1, 3]).unwrap();
            say(());
            say(std::iter::repeat_with(|| sum(runtime, 1, 8)).find_map(Result::err));
        }
        await_line();
    };
    let (_cluster, mut puppets) = launch(|| Cluster::pretend(EVEN), mute, timeout, body)?;
    [1, 3].into_iter().for_each(|rank| puppets.hear(rank));
    send_signal(puppets.pid(2), signal);
    Some([1, 3].map(|rank| puppets.hear(rank)))
}

#[test]
fn a_first_rank_is_named_by_a_ring_that_it_only_links() {
    if let Some([far, near]) = pair_after(Signal::KILL, TIMEOUT) {
        assert_failure(&far, ErrorKind::PeerLost, &["rank 3 was lost", "rank 2 probably died"]);
        let parts = ["rank 1 was lost", "rank 2, which linked this host to the others, died"];
        assert_failure(&near, ErrorKind::PeerLost, &parts);
    }
    for failure in pair_after(Signal::STOP, BRIEF).iter().flatten() {
        assert_failure(
            failure,
            ErrorKind::Timeout,
            &["rank 2, which links its host to the others, is stopped"],
        );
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
