//! Finds ranks that wait for each other in a cycle.
//!
//! A rank is *stalled* while its issuing thread waits and each of its running calls lacks a peer.
//! It then posts whom it lacks, under an epoch that changes whenever it gets any further, and
//! counts a beat each time that it looks again. If all the ranks that it depends on beat twice in
//! one epoch, none of them can move first. A stopped rank does not beat, so it is left to the
//! deadline.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::board::Note;
use super::{Board, MAX_RANKS, RankSet};
use crate::error::{Error, error};

/// The most ranks that a message describes.
pub(super) const RANKS_SHOWN: usize = 8;

#[repr(C)]
pub(super) struct StallRecord {
    /// Odd while the rank is stalled.
    epoch: AtomicU64,
    beats: AtomicU64,
    lacks: [AtomicU64; MAX_RANKS / 64],
    calls: Note<500>,
}

impl StallRecord {
    fn lacks(&self) -> RankSet {
        RankSet(self.lacks.each_ref().map(|word| word.load(Relaxed)))
    }
}

/// What a stalled rank is stalled on.
#[derive(PartialEq)]
pub(super) struct Stall {
    pub(super) lacks: RankSet,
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
    board: &'a Board,
    posted: Option<Stall>,
    suspects: Vec<Sighting>,
}

impl<'a> CycleSearch<'a> {
    pub(super) fn new(board: &'a Board) -> Self {
        Self { board, posted: None, suspects: Vec::new() }
    }

    /// Posts this rank's state, and returns the cycle once it is certain.
    pub(super) fn look(&mut self, stall: Option<Stall>) -> Option<Error> {
        self.post(stall);
        self.board.beat();
        let seen = self.dependencies().unwrap_or_default();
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
        if stall == self.posted {
            return;
        }
        let record = &self.board.record(self.board.rank).stall;
        if self.posted.is_some() {
            record.epoch.fetch_add(1, SeqCst);
        }
        if let Some(stall) = &stall {
            record.lacks.iter().zip(stall.lacks.0).for_each(|(to, from)| to.store(from, Relaxed));
            record.calls.write(&stall.calls);
            record.epoch.fetch_add(1, SeqCst);
        }
        self.posted = stall;
    }

    /// This rank and all that it waits for, directly or not, if every one of them is stalled.
    fn dependencies(&self) -> Option<Vec<Sighting>> {
        let mut ranks = vec![self.board.rank];
        let mut sightings = Vec::new();
        while let Some(&rank) = ranks.get(sightings.len()) {
            let record = &self.board.record(rank).stall;
            let (beats, epoch) = (record.beats.load(SeqCst), record.epoch.load(SeqCst));
            if epoch.is_multiple_of(2) {
                return None;
            }
            sightings.push(Sighting { rank, epoch, beats });
            for lacked in record.lacks().iter() {
                if !ranks.contains(&lacked) {
                    ranks.push(lacked);
                }
            }
        }
        Some(sightings)
    }

    fn report(&self) -> Error {
        let shown: RankSet = self.suspects.iter().take(RANKS_SHOWN).map(|suspect| suspect.rank).collect();
        let lines = shown
            .iter()
            .map(|rank| format!("\n  rank {rank} {}", self.board.record(rank).stall.calls.read()));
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

impl Board {
    /// Whom a rank says that it waits for, and in what, if it is stalled.
    pub(super) fn stall_of(&self, rank: usize) -> Option<(RankSet, String)> {
        let record = &self.record(rank).stall;
        (record.epoch.load(SeqCst) % 2 == 1).then(|| (record.lacks(), record.calls.read()))
    }

    pub(super) fn beat(&self) {
        self.record(self.rank).stall.beats.fetch_add(1, SeqCst);
    }

    /// Grows while the rank is in a long wait, and stands still if it is stopped or elsewhere.
    pub(super) fn beats_of(&self, rank: usize) -> u64 {
        self.record(rank).stall.beats.load(SeqCst)
    }
}
