//! Finds the collectives that members made from different lines, and that matched all the same.

use std::sync::atomic::Ordering::Acquire;

use serde::{Deserialize, Serialize};

use super::RingControl;
use crate::device::lock;
use crate::monitor::history::{BLOCK, LENGTH};
use crate::monitor::{Lane, RankSet, SiteId};

/// The most pairs of lines that a ring remembers.
const MAX_PARTINGS: usize = 64;

/// Ranks, by the line that they made a call from.
pub(in crate::monitor) type Sides = Vec<(SiteId, RankSet)>;

/// The first call in which two lines met.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(in crate::monitor) struct Parting {
    pub(in crate::monitor) ring: String,
    /// Counts the ring's collectives, from 0.
    pub(in crate::monitor) number: u64,
    pub(in crate::monitor) sides: Sides,
    /// No rank has ever used another side's line, as with the branches of `if rank == 0`.
    pub(in crate::monitor) has_own_branches: bool,
}

#[derive(Default)]
pub(super) struct Partings {
    /// The calls before this one have been compared.
    compared: u64,
    /// Each with its lowest and highest site.
    found: Vec<([SiteId; 2], u64, Sides)>,
}

impl RingControl {
    /// Compares the blocks that all members have filled, before their entries are reused.
    #[cold]
    pub(super) fn end_block(&self) {
        self.table.wake_relay();
        self.compare_histories(&mut lock(&self.partings), self.calls_in_common() / BLOCK * BLOCK);
    }

    /// How many collectives have matched.
    fn calls_in_common(&self) -> u64 {
        let posted = (0..self.size).map(|position| self.log(position, Lane::Collective).posted.load(Acquire));
        posted.fold(self.log(self.position, Lane::Collective).finished.load(Acquire), u64::min)
    }

    fn compare_histories(&self, partings: &mut Partings, end: u64) {
        let histories = || (0..self.size).map(|position| self.memory.history(position));
        let mut start = partings.compared.max(end.saturating_sub(LENGTH));
        while start < end {
            let block = start..end.min((start + 1).next_multiple_of(BLOCK));
            let own = self.memory.history(self.position).entry(block.end - 1);
            (start, partings.compared) = (block.end, block.end);
            if histories().all(|history| history.entry(block.end - 1) == own) {
                continue;
            }
            for number in block {
                let sites = || histories().filter_map(|history| history.site(number));
                let known = || sites().filter(|&site| site != SiteId::UNKNOWN);
                let pair = [known().min(), known().max()].map(Option::unwrap_or_default);
                if pair[0] != pair[1]
                    && partings.found.len() < MAX_PARTINGS
                    && partings.found.iter().all(|(earlier, ..)| *earlier != pair)
                {
                    partings.found.push((pair, number, self.sides_of(number)));
                }
            }
        }
    }

    /// The members that have made the collective with this number, from a known line.
    pub(super) fn sides_of(&self, number: u64) -> Sides {
        let mut sides = Sides::new();
        for position in 0..self.size {
            let site = self.memory.history(position).site(number).unwrap_or_default();
            match sides.iter_mut().find(|(known, _)| *known == site) {
                _ if site == SiteId::UNKNOWN => {}
                Some((_, ranks)) => ranks.insert(self.rank_of(position)),
                None => sides.push((site, RankSet::from_iter([self.rank_of(position)]))),
            }
        }
        sides
    }

    /// The first parting, and if that looks intended, also the first that does not.
    pub(in crate::monitor) fn partings(&self) -> Vec<Parting> {
        if !self.used[Lane::Collective.index()].load(Acquire) {
            return Vec::new();
        }
        let mut partings = lock(&self.partings);
        self.compare_histories(&mut partings, self.calls_in_common());
        let mut all = partings.found.iter().map(|(_, number, sides)| {
            let is_own = |(site, ranks): &(SiteId, RankSet)| {
                let others = sides.iter().filter(|(_, others)| others != ranks);
                others
                    .flat_map(|(_, others)| others.iter())
                    .all(|other| self.table.site(other, *site).is_empty())
            };
            let has_own_branches = sides.iter().all(is_own);
            Parting { ring: self.name.clone(), number: *number, sides: sides.clone(), has_own_branches }
        });
        let Some(first) = all.next() else { return Vec::new() };
        let next = first.has_own_branches.then(|| all.find(|parting| !parting.has_own_branches)).flatten();
        [first].into_iter().chain(next).collect()
    }
}
