//! Finds ranks that wait for each other in a cycle.
//!
//! A rank is *stalled* while its issuing thread waits and each of its running calls lacks a peer.
//! It then posts whom it lacks, under an epoch that changes whenever it gets any further, and
//! counts a beat each time that it looks again. If all the ranks that it depends on beat twice in
//! one epoch, none of them can move first. A stopped rank does not beat, so it is left to the
//! deadline.
//!
//! A rank on another host may only seem to lack us, because our news is still on its way. So each
//! also posts in which epochs it has seen those that it lacks, and these must be their present ones.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard};

use super::{RankSet, RankTable};
use crate::error::{Error, error};

/// The most ranks that a message describes.
pub(super) const RANKS_SHOWN: usize = 8;

/// A hash of the epochs of some ranks.
fn view(ranks: RankSet, epoch: impl Fn(usize) -> u64) -> u64 {
    ranks
        .iter()
        .fold(1, |hash: u64, rank| (hash.rotate_left(29) ^ epoch(rank)).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// What a stalled rank is stalled on.
#[derive(PartialEq)]
pub(super) struct Stall {
    pub(super) waiting_for: RankSet,
    /// Completes "rank 0 ...".
    pub(super) calls: String,
    pub(super) progress: u64,
}

#[derive(Clone, Copy)]
struct Sighting {
    rank: usize,
    epoch: u64,
    beats: u64,
}

/// One wait's search for a cycle. Dropping it ends the stall.
pub(super) struct CycleSearch<'a> {
    table: &'a RankTable,
    /// A rank has one record, which only the holder of this lock writes.
    turns: &'a Mutex<()>,
    turn: Option<MutexGuard<'a, ()>>,
    posted: Option<Stall>,
    /// Taken at the last look, so before the wait's last attempt.
    view: u64,
    suspects: Vec<Sighting>,
}

impl<'a> CycleSearch<'a> {
    pub(super) fn new(table: &'a RankTable, turns: &'a Mutex<()>) -> Self {
        Self { table, turns, turn: None, posted: None, view: 0, suspects: Vec::new() }
    }

    /// Posts this rank's state, and returns the cycle once it is certain.
    pub(super) fn look(&mut self, stall: Option<Stall>) -> Option<Error> {
        if stall.is_some() && self.turn.is_none() {
            self.turn = self.turns.try_lock().ok();
        }
        self.post(stall);
        self.table.beat();
        let waiting_for = self.posted.as_ref().map(|stall| stall.waiting_for).unwrap_or_default();
        self.view = view(waiting_for, |rank| self.table.record(rank).stall.epoch.load(SeqCst));
        let seen = self.posted.as_ref().and_then(|_| self.dependencies()).unwrap_or_default();
        let same =
            |(now, before): (&Sighting, &Sighting)| (now.rank, now.epoch) == (before.rank, before.epoch);
        if seen.len() != self.suspects.len() || !seen.iter().zip(&self.suspects).all(same) {
            self.suspects = seen;
            return None;
        }
        let certain = seen.iter().zip(&self.suspects).all(|(now, before)| now.beats >= before.beats + 2);
        (certain && !seen.is_empty()).then(|| self.report())
    }

    fn post(&mut self, stall: Option<Stall>) {
        let record = &self.table.record(self.table.rank).stall;
        if self.turn.is_none() {
            return;
        } else if stall == self.posted {
            return record.view.store(self.view, SeqCst);
        }
        if self.posted.is_some() {
            record.epoch.fetch_add(1, SeqCst);
        }
        if let Some(stall) = &stall {
            record.describe(stall.waiting_for, &stall.calls);
            record.epoch.fetch_add(1, SeqCst);
        }
        self.posted = stall;
    }

    /// This rank and all that it waits for, directly or not, if every one of them is stalled and
    /// has seen that those it lacks are.
    fn dependencies(&self) -> Option<Vec<Sighting>> {
        let mut ranks = vec![self.table.rank];
        let mut known = RankSet::from_iter([self.table.rank]);
        let (mut sightings, mut views) = (Vec::new(), Vec::new());
        let mut epochs = vec![0; self.table.size];
        while let Some(&rank) = ranks.get(sightings.len()) {
            let (seen_in, record) = (epochs.get_mut(rank)?, &self.table.record(rank).stall);
            let (beats, epoch) = (record.beats.load(SeqCst), record.epoch.load(SeqCst));
            *seen_in = epoch;
            if epoch.is_multiple_of(2) {
                return None;
            }
            sightings.push(Sighting { rank, epoch, beats });
            let waiting_for = record.waiting_for();
            views.push((waiting_for, record.view.load(SeqCst)));
            let first_new = ranks.len();
            ranks.extend(waiting_for.iter().filter(|&lacked| !known.contains(lacked)));
            known.extend(ranks[first_new..].iter().copied());
        }
        views
            .into_iter()
            .all(|(waiting_for, seen)| seen == view(waiting_for, |rank| epochs[rank]))
            .then_some(sightings)
    }

    fn report(&self) -> Error {
        let shown: RankSet = self.suspects.iter().take(RANKS_SHOWN).map(|suspect| suspect.rank).collect();
        let lines = shown
            .iter()
            .map(|rank| format!("\n  rank {rank} {}", self.table.record(rank).stall.calls.read()));
        let rest = self.suspects.len().saturating_sub(RANKS_SHOWN);
        let more = if rest > 0 { format!("\n  and {rest} more") } else { String::new() };
        error!(Deadlock, "deadlock: ranks wait for each other{}{more}", lines.collect::<String>())
    }
}

impl Drop for CycleSearch<'_> {
    fn drop(&mut self) {
        self.post(None);
    }
}

impl RankTable {
    /// Whom a rank says that it waits for, and in what, if it is stalled.
    pub(super) fn stall_of(&self, rank: usize) -> Option<(RankSet, String)> {
        let record = &self.record(rank).stall;
        (record.epoch.load(SeqCst) % 2 == 1).then(|| (record.waiting_for(), record.calls.read()))
    }

    pub(super) fn beat(&self) {
        self.record(self.rank).stall.beats.fetch_add(1, SeqCst);
        self.wake_relay();
    }

    /// Grows while the rank is in a long wait, and stands still if it is stopped or elsewhere.
    pub(super) fn beats_of(&self, rank: usize) -> u64 {
        self.record(rank).stall.beats.load(SeqCst)
    }
}
