//! Jobs of processes that lose ranks at random moments, on one host or several, and shrink each time.

use std::convert::identity;
use std::thread;
use std::time::Duration;

use ringops::{ErrorKind, Reduction, Result, Ring, Runtime};
use rustix::process::Signal;

use crate::puppets::{Puppets, await_line, say, send_signal};
use crate::rig::*;
use crate::support::hosts::{Cluster, Site};
use crate::support::noise;

const SIZE: usize = 6;
const KILLS_PER_JOB: usize = 4;
const ONE_HOST: &[usize] = &[0; SIZE];
/// Most jobs lose a whole host, and the others only the rank that is a host's relay.
const FOUR_HOSTS: &[usize] = &[0, 1, 2, 1, 3, 1];

/// One job. Its ranks die in `order`, and the last two survive.
struct Story {
    seed: usize,
    order: Vec<usize>,
    moves_data: bool,
}

impl Story {
    fn new(seed: usize, moves_data: bool) -> Self {
        let mut order = Vec::from_iter(0..SIZE);
        order.sort_by(|&a, &b| noise(seed, a).total_cmp(&noise(seed, b)));
        Self { seed, order, moves_data }
    }

    fn survivors(&self) -> Vec<usize> {
        Vec::from_iter((0..SIZE).filter(|rank| self.order[KILLS_PER_JOB..].contains(rank)))
    }

    /// A victim's timer starts when those before it have been left out. For two in three, it already
    /// starts with the shrink that leaves out the last of those.
    fn start_timer(&self, rank: usize, ring: &Ring<'_>, is_shrinking: bool) {
        let Some(turn) = self.order[..KILLS_PER_JOB].iter().position(|&victim| victim == rank) else {
            return;
        };
        let is_early = is_shrinking && noise(self.seed, 10 + turn) < 2.0 / 3.0;
        if ring.size() + turn <= SIZE + usize::from(is_early) {
            // From 10 µs to 20 ms.
            let delay = Duration::from_secs_f64(1e-5 * 2000_f64.powf(noise(self.seed, 20 + turn)));
            thread::spawn(move || {
                thread::sleep(delay);
                send_signal(std::process::id(), Signal::KILL);
            });
        }
    }

    fn sum(&self, rank: usize, ring: &Ring<'_>) -> Result<()> {
        let count = [1, 1000, 100_000][self.seed % 3];
        let value = |rank: usize, index: usize| (index as i64 + 1) << (4 * rank);
        let mut data = Vec::from_iter((0..count).map(|index| value(rank, index)));
        ring.all_reduce(&mut data, Reduction::Sum)?;
        let members = ring.members();
        let expected = (0..count).map(|index| members.iter().map(|&rank| value(rank, index)).sum::<i64>());
        assert!(!self.moves_data || data.into_iter().eq(expected));
        Ok(())
    }

    /// Returns the members of each ring that the rank has been in.
    fn live(&self, runtime: &Runtime) -> Vec<Vec<usize>> {
        let (rank, mut ring) = (runtime.rank(), runtime.world().unwrap());
        let mut history = vec![ring.members()];
        while ring.members() != self.survivors() {
            self.start_timer(rank, &ring, false);
            let cause = std::iter::repeat_with(|| self.sum(rank, &ring)).find_map(Result::err).unwrap();
            assert_eq!(cause.kind(), ErrorKind::PeerLost, "{cause}");
            self.start_timer(rank, &ring, true);
            ring = runtime.shrink(&ring).unwrap().ring();
            history.push(ring.members());
        }
        self.sum(rank, &ring).and_then(|()| runtime.finish()).unwrap();
        history
    }

    fn play(&self, cluster: impl FnOnce() -> Cluster, engine: Setup) {
        let body = |_| {
            let site: Site = serde_json::from_str(&await_line()).unwrap();
            let options = crate::support::with_flag(site.enter(), self.seed.is_multiple_of(2));
            let runtime = start(engine(options));
            say(());
            await_line();
            say(self.live(&runtime));
        };
        let Some(mut puppets) = Puppets::spawn(SIZE, false, body) else { return };
        println!("seed {}: ranks die in the order {:?}", self.seed, &self.order[..KILLS_PER_JOB]);
        let cluster = cluster();
        puppets.cue(0..SIZE);
        for (rank, site) in cluster.sites.iter().enumerate() {
            puppets.tell(rank, &serde_json::to_string(site).unwrap());
        }
        (0..SIZE).for_each(|rank| puppets.hear(rank));
        // The first victim starts last, so that no rank has died before its cue.
        puppets.cue(self.order.iter().rev().copied());
        let [first, second] = [0, 1].map(|index| puppets.hear::<Vec<Vec<usize>>>(self.survivors()[index]));
        assert_eq!(first, second);
    }
}

fn kill_at_random(kills: usize, cluster: fn(&[usize]) -> Cluster, layout: &[usize]) {
    let moves_data = cfg!(feature = "gloo") || layout == ONE_HOST;
    for seed in 0..kills / KILLS_PER_JOB {
        Story::new(seed, moves_data).play(|| cluster(layout), if moves_data { identity } else { mute });
    }
}

#[test]
fn survivors_agree_on_one_host() {
    kill_at_random(24, Cluster::pretend, ONE_HOST);
}

#[test]
fn survivors_agree_across_hosts() {
    kill_at_random(24, Cluster::pretend, FOUR_HOSTS);
}

#[test]
#[ignore = "takes a minute"]
fn slow_survivors_agree_after_500_kills_on_one_host() {
    kill_at_random(500, Cluster::pretend, ONE_HOST);
}

#[test]
#[ignore = "takes a minute"]
fn slow_survivors_agree_after_500_kills_across_hosts() {
    kill_at_random(500, Cluster::pretend, FOUR_HOSTS);
}

#[test]
fn an_error_that_was_recovered_from_is_no_cause_of_the_next() {
    let body = |runtime: &Runtime| {
        let mut ring = runtime.world().unwrap();
        for victim in [0, 3] {
            if runtime.rank() == victim {
                await_line();
            }
            say(ring.barrier().unwrap_err());
            ring = runtime.shrink(&ring).unwrap().ring();
            say(ring.members());
        }
        await_line();
    };
    let Some((_cluster, mut puppets)) =
        launch(|| Cluster::pretend(EVEN), mute, crate::support::TIMEOUT, body)
    else {
        return;
    };
    for (victim, survivors) in [(0, vec![1, 2, 3]), (3, vec![1, 2])] {
        send_signal(puppets.pid(victim), Signal::KILL);
        for &rank in &survivors {
            let cause = puppets.hear::<ringops::Error>(rank).to_string();
            assert!(cause.starts_with(&format!("rank {victim} died")), "{cause}");
            assert_eq!(puppets.hear::<Vec<usize>>(rank), survivors);
        }
    }
}

#[cfg(feature = "gloo")]
mod gloo {
    use std::sync::Barrier;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn root_survivors_agree_between_namespaces() {
        kill_at_random(24, Cluster::build, &[0, 0, 1, 1, 0, 1]);
    }

    #[test]
    #[ignore = "needs root"]
    fn root_only_one_side_of_a_cut_link_goes_on() {
        for (layout, winners) in [(EVEN, [0, 1].as_slice()), (&[0, 1, 1, 1], &[1, 2, 3])] {
            let (cluster, step) = (Cluster::build(layout), Barrier::new(4));
            cluster.run(|options| {
                let runtime = start(options.timeout(Duration::from_secs(4)));
                if step.wait().is_leader() {
                    cluster.cut();
                }
                step.wait();
                assert_failure(&sum(&runtime, 0, 1).unwrap_err(), ErrorKind::PeerLost, &["does not answer"]);
                let outcome = runtime.shrink(&runtime.world().unwrap()).and_then(|group| {
                    group.register(0);
                    sum(&runtime, 0, 1).map(|()| group.ring().members())
                });
                if step.wait().is_leader() {
                    cluster.mend();
                }
                if winners.contains(&runtime.rank()) {
                    assert_eq!(outcome.unwrap(), winners);
                } else {
                    assert_failure(&outcome.unwrap_err(), ErrorKind::PeerLost, &["which may go on instead"]);
                }
            });
        }
    }
}
