//! Reads the other members' lanes: whether their calls match ours, and where they stand if we wait.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::RingControl;
use crate::error::Result;
use crate::monitor::lanes::{CallRecord, Log};
use crate::monitor::report::{LastCall, WaitingCall};
use crate::monitor::{Lane, RankSet, SiteId};
use crate::tensor::ShapeCode;

/// One of our unfinished entries, beside the log of a peer that must meet it.
struct Pairing<'a> {
    lane: Lane,
    number: u64,
    ours: CallRecord,
    peer: usize,
    their_lane: Lane,
    theirs: &'a Log,
}

/// Whose side of a call is waited for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Peers {
    All,
    OnThisHost,
}

/// A member's position, and what it has posted in one of its lanes.
pub(super) type Side = (usize, Lane, CallRecord);

impl RingControl {
    /// Our unfinished entries up to `call`, each with every peer that has not finished its own.
    fn pairings(&self, call: u64) -> impl Iterator<Item = Pairing<'_>> {
        self.pairings_between(0, call)
    }

    /// As [`Self::pairings`], without the calls before `first`.
    fn pairings_between(&self, first: u64, call: u64) -> impl Iterator<Item = Pairing<'_>> {
        self.used_lanes().flat_map(move |lane| {
            let log = self.log(self.position, lane);
            let mut numbers = log.unfinished();
            let is_earlier = |&number: &u64| log.read(number, self.memory.depth(lane)).call < first;
            if first > 0
                && let Some(earlier) = numbers.clone().rfind(is_earlier)
            {
                numbers.start = earlier + 1;
            }
            let entries = numbers.map(move |number| (number, log.read(number, self.memory.depth(lane))));
            // A comm stream's thread may finish an entry, and reuse it, while we read it.
            let entries = entries.filter(|&(number, _)| !log.has_finished(number));
            entries.take_while(move |(_, ours)| ours.call <= call).flat_map(move |(number, ours)| {
                let peers = lane.facing(self.position, self.size);
                let pairings = peers.map(move |(peer, their_lane)| Pairing {
                    lane,
                    number,
                    ours,
                    peer,
                    their_lane,
                    theirs: self.log(peer, their_lane),
                });
                pairings.filter(|pairing| !pairing.theirs.has_finished(pairing.number))
            })
        })
    }

    /// Whether every peer has posted its side of our calls up to `call`. A difference is an error.
    pub(crate) fn agrees(&self, call: u64) -> Result<bool> {
        self.agrees_with(call, Peers::All)
    }

    /// As [`Self::agrees`], but only `peers` need to have posted.
    pub(crate) fn agrees_with(&self, call: u64, peers: Peers) -> Result<bool> {
        self.compare_calls(0, call, peers)
    }

    /// Compares the call that was just posted with the sides that peers have posted so far. Of two ranks
    /// on one host that both do this, at least one sees the other's side.
    pub(in crate::monitor) fn compare_posted(&self, call: u64) -> Result<()> {
        fence(SeqCst);
        self.compare_calls(call, call, Peers::All).map(drop)
    }

    /// Whether a live peer, which has not closed the ring, may be running its side of one of our calls.
    pub(in crate::monitor) fn has_peer_in_flight(&self) -> bool {
        let is_active = |peer| {
            self.memory.member(peer).closed.load(Acquire) == 0
                && self.table.absence(self.rank_of(peer), String::new).is_none()
        };
        if self.is_in_graph.load(Acquire) {
            return (0..self.size).any(is_active);
        }
        self.pairings(u64::MAX)
            .any(|pairing| pairing.theirs.posted.load(Acquire) > pairing.number && is_active(pairing.peer))
    }

    /// Whether a peer has closed the ring without finishing its side of our calls up to `call`.
    pub(in crate::monitor) fn was_given_up(&self, call: u64) -> bool {
        self.pairings(call).any(|Pairing { number, peer, theirs, .. }| {
            self.memory.member(peer).closed.load(Acquire) != 0 && !theirs.has_finished(number)
        })
    }

    /// Whether all our unfinished calls are plain receives.
    pub(crate) fn only_receives(&self) -> bool {
        self.used_lanes().all(|lane| {
            matches!(lane, Lane::From(_)) || self.log(self.position, lane).unfinished().is_empty()
        })
    }

    fn compare_calls(&self, first: u64, call: u64, peers: Peers) -> Result<bool> {
        let mut all_have_posted = true;
        // Two shapes that both agree with ours can still disagree with each other.
        let mut other_shapes = Vec::<(u64, Side)>::new();
        for Pairing { lane, number, ours, peer, their_lane, theirs } in self.pairings_between(first, call) {
            if theirs.posted.load(Acquire) <= number {
                all_have_posted &= peers == Peers::OnThisHost && !self.table.is_local(self.rank_of(peer));
                continue;
            }
            let record = theirs.read(number, self.memory.depth(lane));
            if theirs.has_finished(number) {
                continue;
            }
            let (side, shape) = ((peer, their_lane, record), record.signature.info.shape);
            self.compare(number, (self.position, lane, ours), side)?;
            if lane == Lane::Collective && shape != ours.signature.info.shape && shape != ShapeCode::FLAT {
                other_shapes.retain(|&(earlier, (.., other))| {
                    earlier == number && other.signature.info.shape != shape
                });
                other_shapes.iter().try_for_each(|&(_, other)| self.compare(number, other, side))?;
                other_shapes.push((number, side));
            }
        }
        Ok(all_have_posted)
    }

    /// Compares two members' entries with this `number`.
    fn compare(&self, number: u64, first: Side, second: Side) -> Result<()> {
        let sites = [first.2.site, second.2.site];
        let lines_differ =
            first.1 == Lane::Collective && sites[0] != sites[1] && !sites.contains(&SiteId::UNKNOWN);
        let line = (lines_differ && self.table.is_strict.load(Relaxed)).then_some("line");
        let field = first.2.signature.disagreement(&second.2.signature).or(line);
        field.map_or(Ok(()), |field| Err(self.mismatch(field, number, [first, second])))
    }

    /// Looks for a reason why our unfinished calls cannot finish, and fails the ring with it.
    pub(in crate::monitor) fn find_fault(&self) -> Result<()> {
        self.check()?;
        if self.is_on_device() {
            self.sample_wait();
        }
        self.agrees(u64::MAX).and_then(|_| self.find_lost_peer()).map_err(|cause| self.fail(cause))
    }

    fn find_lost_peer(&self) -> Result<()> {
        if self.engine.get().is_none() {
            return self.find_lost_member("waits to connect");
        }
        self.find_lost_peer_if(|_, _, _| true)
    }

    /// `is_needed` gets a call of ours, and whether a peer that has gone has posted its side and closed the ring.
    pub(super) fn find_lost_peer_if(&self, is_needed: impl Fn(u64, bool, bool) -> bool) -> Result<()> {
        let mut present = RankSet::default();
        for pairing in self.pairings(u64::MAX) {
            if present.contains(pairing.peer) {
                continue;
            }
            let rank = self.rank_of(pairing.peer);
            let waiter = || {
                format!(
                    "rank {} waits for it in {}",
                    self.table.rank,
                    self.describe_own(pairing.lane, &pairing.ours)
                )
            };
            let closed = self.memory.member(pairing.peer).closed.load(Acquire) != 0;
            let gone = self.table.absence(rank, waiter);
            match gone.or_else(|| closed.then(|| self.table.departure(rank, "closed the ring", &waiter()))) {
                Some(cause)
                    if !pairing.theirs.has_finished(pairing.number)
                        && is_needed(
                            pairing.ours.call,
                            pairing.theirs.posted.load(Acquire) > pairing.number,
                            closed,
                        ) =>
                {
                    return Err(self.explain_loss(cause, pairing.ours.site, pairing.peer));
                }
                Some(_) => {}
                None => present.insert(pairing.peer),
            }
        }
        Ok(())
    }

    /// For a ring that needs every member, whatever calls are posted. One that has left has done its part.
    pub(in crate::monitor) fn find_lost_member(&self, activity: &str) -> Result<()> {
        let waiter = || format!("rank {} {activity} {}", self.table.rank, self.name);
        let lost = |rank| self.table.absence(rank, waiter).filter(|_| !self.table.has_left(rank));
        self.joined().filter(|&rank| rank != self.table.rank).find_map(lost).map_or(Ok(()), Err)
    }

    /// The call that is running on this ring, and the ranks that have not started their side.
    pub(in crate::monitor) fn running_call(&self) -> Option<WaitingCall> {
        let running =
            |pairing: &Pairing<'_>| self.has_started(self.log(self.position, pairing.lane), pairing.number);
        let (late, punctual): (Vec<_>, Vec<_>) = self
            .pairings(u64::MAX)
            .filter(|pairing| pairing.ours.call > self.ended.load(Relaxed))
            .filter(running)
            .partition(|pairing| !self.has_started(pairing.theirs, pairing.number));
        let Pairing { lane, ours, .. } = late.first().or(punctual.first())?;
        let rank_of = |pairing: &Pairing<'_>| self.rank_of(pairing.peer);
        Some(WaitingCall {
            what: format!("in {}", self.describe_own(*lane, ours)),
            site: ours.site,
            late: late.iter().map(rank_of).collect(),
            unfinished: late.iter().chain(&punctual).map(rank_of).collect(),
        })
    }

    /// Whether each of these ranks has an unfinished call on this ring. Whatever its other threads
    /// issue here then queues behind that call.
    pub(in crate::monitor) fn are_all_in_calls(&self, ranks: RankSet) -> bool {
        (0..self.size).filter(|&position| ranks.contains(self.rank_of(position))).all(|position| {
            let last_lane = self.memory.member(position).last_lane.load(Acquire).checked_sub(1);
            last_lane.is_some_and(|lane| {
                !self.log(position, Lane::from_index(lane as usize)).unfinished().is_empty()
            })
        })
    }

    /// What the member with this rank in the job last posted on this ring.
    pub(in crate::monitor) fn last_call_of(&self, rank: usize) -> Option<LastCall> {
        (0..self.size)
            .find(|&position| self.rank_at(position) == Some(rank))
            .map(|position| self.last_call(position))
    }
}
