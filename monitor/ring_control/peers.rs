//! Reads the other members' lanes: whether their calls match ours, and where they stand if we wait.

use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;

use super::RingControl;
use crate::error::{Result, error};
use crate::monitor::lanes::{CallRecord, Log};
use crate::monitor::{Lane, RankSet};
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
type Side = (usize, Lane, CallRecord);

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
            self.compare((self.position, lane, ours), side)?;
            if lane == Lane::Collective && shape != ours.signature.info.shape && shape != ShapeCode::FLAT {
                other_shapes.retain(|&(earlier, (.., other))| {
                    earlier == number && other.signature.info.shape != shape
                });
                other_shapes.iter().try_for_each(|&(_, other)| self.compare(other, side))?;
                other_shapes.push((number, side));
            }
        }
        Ok(all_have_posted)
    }

    fn compare(&self, first: Side, second: Side) -> Result<()> {
        let Some(field) = first.2.signature.disagreement(&second.2.signature) else { return Ok(()) };
        let sides = if first.0 < second.0 { [first, second] } else { [second, first] };
        let [first, second] = sides.map(|(position, lane, record)| {
            format!(
                "rank {} is in {}",
                self.rank_of(position),
                self.describe(lane, &record, field == "shape")
            )
        });
        Err(error!(Mismatch, "ranks disagree on the {field} on {}: {first}, but {second}", self.name))
    }

    fn describe(&self, lane: Lane, record: &CallRecord, with_shape: bool) -> String {
        let transfer = match lane {
            Lane::Collective => None,
            Lane::To(peer) => Some(format!("to rank {}", self.rank_of(peer))),
            Lane::From(peer) => Some(format!("from rank {}", self.rank_of(peer))),
        };
        let call = record.signature.describe(transfer.as_deref(), with_shape);
        if record.label.is_empty() { call } else { format!("{}, {call}", record.label) }
    }

    fn describe_own(&self, pairing: &Pairing<'_>) -> String {
        format!("{} on {}", self.describe(pairing.lane, &pairing.ours, false), self.name)
    }

    /// Looks for a reason why our unfinished calls cannot finish, and fails the ring with it.
    pub(in crate::monitor) fn find_fault(&self) -> Result<()> {
        self.check()?;
        self.agrees(u64::MAX).and_then(|_| self.find_lost_peer()).map_err(|cause| self.fail(cause))
    }

    fn find_lost_peer(&self) -> Result<()> {
        if self.engine.get().is_none() {
            return self.find_lost_member("waits to connect");
        }
        let mut present = RankSet::default();
        for pairing in self.pairings(u64::MAX) {
            if present.contains(pairing.peer) {
                continue;
            }
            let rank = self.rank_of(pairing.peer);
            let waiter =
                || format!("rank {} waits for it in {}", self.table.rank, self.describe_own(&pairing));
            let closed = self.memory.member(pairing.peer).closed.load(Acquire) != 0;
            let gone = self.table.absence(rank, waiter);
            match gone.or_else(|| closed.then(|| self.table.departure(rank, "closed the ring", &waiter()))) {
                Some(cause) if !pairing.theirs.has_finished(pairing.number) => return Err(cause),
                Some(_) => {}
                None => present.insert(pairing.peer),
            }
        }
        Ok(())
    }

    /// For a ring that needs every member, whatever calls are posted. One that has left has done its part.
    pub(in crate::monitor) fn find_lost_member(&self, activity: &str) -> Result<()> {
        let waiter = || format!("rank {} {activity} {}", self.table.rank, self.name);
        let members = (0..self.size).filter_map(|position| self.rank_at(position));
        let lost = |rank| self.table.absence(rank, waiter).filter(|_| !self.table.has_left(rank));
        members.filter(|&rank| rank != self.table.rank).find_map(lost).map_or(Ok(()), Err)
    }

    /// The call that is running on this ring, and the ranks that have not started their side.
    pub(in crate::monitor) fn running_call(&self) -> Option<(String, RankSet)> {
        let running =
            |pairing: &Pairing<'_>| self.has_started(self.log(self.position, pairing.lane), pairing.number);
        let (late, punctual): (Vec<_>, Vec<_>) = self
            .pairings(u64::MAX)
            .filter(running)
            .partition(|pairing| !self.has_started(pairing.theirs, pairing.number));
        let text = self.describe_own(late.first().or(punctual.first())?);
        Some((text, late.iter().map(|pairing| self.rank_of(pairing.peer)).collect()))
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

    /// The ranks that have not finished their side of our unfinished calls, each with what it last
    /// posted on this ring.
    pub(in crate::monitor) fn unfinished_peers(&self) -> Vec<(usize, String)> {
        let peers: RankSet = self.pairings(u64::MAX).map(|pairing| pairing.peer).collect();
        let last_call = |peer| {
            let Some(index) = self.memory.member(peer).last_lane.load(Acquire).checked_sub(1) else {
                return format!("has made no call on {}", self.name);
            };
            let lane = Lane::from_index(index as usize);
            // A send or a receive is copied only to the host of its other side.
            let is_local = |position| self.table.is_local(self.rank_of(position));
            if let Some(other) = lane.peer().filter(|&other| !is_local(peer) && !is_local(other)) {
                return format!("last had a transfer with rank {} on {}", self.rank_of(other), self.name);
            }
            let log = self.log(peer, lane);
            let number = log.posted.load(Acquire).saturating_sub(1);
            let state = if log.has_finished(number) { "last finished" } else { "last entered" };
            format!(
                "{state} {} on {}",
                self.describe(lane, &log.read(number, self.memory.depth(lane)), false),
                self.name
            )
        };
        peers.iter().map(|peer| (self.rank_of(peer), last_call(peer))).collect()
    }
}
