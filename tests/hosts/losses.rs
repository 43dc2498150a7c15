//! Ranks as processes, which are killed, stopped or cut off.

use std::time::Duration;

use ringops::{Error, ErrorKind, Runtime};
use rustix::process::Signal;

use crate::mistakes::Engine;
use crate::puppets::{Puppets, await_line, say, send_signal};
use crate::rig::*;
use crate::support::TIMEOUT;
use crate::support::hosts::{Cluster, Site};

/// Long enough to start four processes on a busy machine.
const BRIEF: Duration = Duration::from_secs(6);

/// Returns once every rank has made ring 0 and gone on to `body`.
fn launch(
    cluster: impl FnOnce() -> Cluster,
    engine: Engine,
    timeout: Duration,
    body: impl FnOnce(&Runtime),
) -> Option<(Cluster, Puppets)> {
    let mut puppets = Puppets::spawn(4, false, |_| {
        let site: Site = serde_json::from_str(&await_line()).unwrap();
        let runtime = start(engine(site.enter().timeout(timeout)));
        say(());
        body(&runtime);
    })?;
    let cluster = cluster();
    puppets.cue(0..4);
    for (rank, site) in cluster.sites.iter().enumerate() {
        puppets.tell(rank, &serde_json::to_string(site).unwrap());
    }
    (0..4).for_each(|rank| puppets.hear(rank));
    Some((cluster, puppets))
}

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

fn check_deaths(cluster: fn(&[usize]) -> Cluster, engine: Engine) {
    let cases: [(_, &[usize], _); 4] = [
        (EVEN, &[2, 3], "the link to the host of ranks 2, 3 closed, as rank 2 died"),
        (UNEVEN, &[0, 1, 2], "the link to the host of ranks 0, 1, 2 closed, as rank 0 died"),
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

#[test]
fn a_ring_without_the_first_rank_still_needs_it() {
    let body = |runtime: &Runtime| {
        if runtime.rank() % 2 == 1 {
            runtime.create_ring(1, &[1, 3]).unwrap();
            say(());
            say(std::iter::repeat_with(|| sum(runtime, 1, 8)).find_map(Result::err));
        }
        await_line();
    };
    let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(EVEN), mute, TIMEOUT, body) else {
        return;
    };
    [1, 3].into_iter().for_each(|rank| puppets.hear(rank));
    kill(&puppets, &[2]);
    assert_failure(&puppets.hear(1), ErrorKind::PeerLost, &["rank 3 was lost", "as rank 2 died"]);
    let parts = ["rank 1 was lost", "rank 2, which linked this host to the others, died"];
    assert_failure(&puppets.hear(3), ErrorKind::PeerLost, &parts);
}

#[test]
fn a_stopped_rank_is_named_at_the_deadline() {
    for layout in [EVEN, UNEVEN] {
        let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(layout), mute, BRIEF, keep_summing)
        else {
            continue;
        };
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
