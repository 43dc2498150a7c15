//! Finds the ranks that often arrive last.
//!
//! Each member logs its own waits of some milliseconds, by the number of the collective. The last to
//! arrive is the one that waited least. That needs no common clock, and nothing of a quick call.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::monitor::{RankSet, RingControl};

/// How many waits a ring keeps, and how many rings a report has.
const KEPT: usize = 128;
const MAX_RINGS: usize = 8;
/// Ranks that arrive within this time of each other arrive together.
const TOGETHER: Duration = Duration::from_millis(2);
/// A straggler has come last this often, and has caused this share of the ring's lost time.
const FEWEST_CALLS: u64 = 3;
const LEAST_SHARE: f64 = 0.3;
/// In a small ring every rank has that share by chance, so it also needs this many times an even share.
const OVER_EVEN_SHARE: f64 = 1.5;
/// One that comes last in less than a tenth of the calls counts only from this cost.
const LEAST_RARE_COST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(in crate::monitor) struct WaitLog {
    waits: VecDeque<(u64, Duration)>,
    /// No wait from this call on has been forgotten.
    complete_from: u64,
    /// On a device, the call that was last seen to wait, and when.
    last_seen: Option<(u64, Instant)>,
}

impl WaitLog {
    pub(in crate::monitor) fn add(&mut self, number: u64, waited: Duration) {
        match self.waits.back_mut() {
            Some((last, total)) if *last == number => *total += waited,
            _ => self.waits.push_back((number, waited)),
        }
        if self.waits.len() > KEPT {
            self.complete_from = self.waits.pop_front().map_or(0, |(oldest, _)| oldest + 1);
        }
    }

    /// For a call that can only be looked at now and then: it waits at present.
    pub(in crate::monitor) fn sample(&mut self, number: u64) {
        if let Some((seen, since)) = self.last_seen.replace((number, Instant::now()))
            && seen == number
        {
            self.add(number, since.elapsed());
        }
    }
}

/// One member's [`WaitLog`], as a report has it.
#[derive(Serialize, Deserialize)]
pub(super) struct RecentWaits {
    ring: u64,
    name: String,
    members: RankSet,
    /// The finished collectives that it covers.
    calls: std::ops::Range<u64>,
    waits: Vec<(u64, Duration)>,
}

impl RecentWaits {
    /// Those of the rings that have waited longest.
    pub(super) fn of(rings: &[Arc<RingControl>]) -> Vec<Self> {
        let copy = |ring: &Arc<RingControl>| {
            let log = ring.wait_log();
            (!log.waits.is_empty()).then(|| Self {
                ring: ring.id(),
                name: ring.name.clone(),
                members: ring.members(),
                calls: log.complete_from..ring.finished_collectives(),
                waits: log.waits.iter().copied().collect(),
            })
        };
        let mut all: Vec<_> = rings.iter().filter_map(copy).collect();
        all.sort_by_key(|log| std::cmp::Reverse(log.waits.iter().map(|(_, time)| *time).sum::<Duration>()));
        all.truncate(MAX_RINGS);
        all
    }
}

pub(super) struct Straggler {
    pub(super) rank: usize,
    pub(super) ring: String,
    /// It came last in `times` of the ring's last `calls` collectives.
    pub(super) times: u64,
    pub(super) calls: u64,
    /// How long the first to arrive waited for it in those.
    pub(super) cost: Duration,
}

/// The costliest first. `logs` has those of each rank that has `answered`.
pub(super) fn find<'a>(
    logs: impl Iterator<Item = (usize, &'a RecentWaits)>,
    answered: RankSet,
) -> Vec<Straggler> {
    let mut rings = BTreeMap::<u64, Vec<_>>::new();
    logs.for_each(|(rank, log)| rings.entry(log.ring).or_default().push((rank, log)));
    let is_whole =
        |logs: &&Vec<(usize, &RecentWaits)>| logs[0].1.members.iter().all(|rank| answered.contains(rank));
    let mut found: Vec<_> = rings.values().filter(is_whole).flat_map(|logs| find_in_ring(logs)).collect();
    found.sort_by_key(|straggler| std::cmp::Reverse(straggler.cost));
    found
}

fn find_in_ring(logs: &[(usize, &RecentWaits)]) -> Vec<Straggler> {
    let RecentWaits { name, members, .. } = logs[0].1;
    let calls = logs
        .iter()
        .fold(0..u64::MAX, |all, (_, log)| all.start.max(log.calls.start)..all.end.min(log.calls.end));
    let mut by_call = BTreeMap::<u64, BTreeMap<usize, Duration>>::new();
    for (rank, log) in logs {
        for &(number, waited) in log.waits.iter().filter(|(number, _)| calls.contains(number)) {
            by_call.entry(number).or_default().insert(*rank, waited);
        }
    }
    let (mut by_rank, mut total) = (BTreeMap::<usize, (u64, Duration)>::new(), Duration::ZERO);
    for waits in by_call.values() {
        let all: Vec<_> =
            members.iter().map(|rank| (rank, waits.get(&rank).copied().unwrap_or_default())).collect();
        let times = || all.iter().map(|&(_, waited)| waited);
        let (least, most) = (times().min().unwrap_or_default(), times().max().unwrap_or_default());
        let last: Vec<_> = all.iter().filter(|(_, waited)| *waited < least + TOGETHER).collect();
        // Otherwise a few were early, or all waited for the data.
        if 2 * last.len() <= all.len() {
            total += most - least;
            for (rank, _) in last {
                let (times, cost) = by_rank.entry(*rank).or_default();
                (*times, *cost) = (*times + 1, *cost + (most - least));
            }
        }
    }
    let calls = calls.end.saturating_sub(calls.start);
    let all = by_rank.into_iter().map(|(rank, (times, cost))| Straggler {
        rank,
        ring: name.clone(),
        times,
        calls,
        cost,
    });
    let least_cost = total.mul_f64(LEAST_SHARE.max(OVER_EVEN_SHARE / members.len() as f64));
    all.filter(|found| found.times >= FEWEST_CALLS && found.cost >= least_cost)
        .filter(|found| 10 * found.times >= calls || found.cost >= LEAST_RARE_COST)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stragglers of 100 calls, in each of which `late` may name a rank and its delay in milliseconds.
    fn stragglers(size: usize, late: impl Fn(usize) -> Option<(usize, u64)>) -> Vec<usize> {
        let members = RankSet::from_iter(0..size);
        let log_of = |rank| {
            let wait = |call| late(call).filter(|&(last, _)| last != rank).map(|(_, delay)| (call, delay));
            let waits = (0..100).filter_map(wait).map(|(call, ms)| (call as u64, Duration::from_millis(ms)));
            RecentWaits { ring: 0, name: String::new(), members, calls: 0..100, waits: waits.collect() }
        };
        let logs = Vec::from_iter((0..size).map(log_of));
        find(logs.iter().enumerate(), members).iter().map(|found| found.rank).collect()
    }

    #[test]
    fn a_straggler_is_later_than_chance_makes_it() {
        for size in [2, 3, 8] {
            assert_eq!(stragglers(size, |call| Some((call % 7 % size, 5))), [0; 0]);
            assert_eq!(stragglers(size, |call| Some((usize::from(call % 7 > 0), 5))), [1]);
            assert_eq!(stragglers(size, |call| (call % 25 == 0).then_some((1, 5))), [0; 0]);
            assert_eq!(stragglers(size, |call| (call % 25 == 0).then_some((1, 500))), [1]);
        }
    }
}
