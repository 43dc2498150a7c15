//! A ring's calls in words, for errors and reports.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use super::RingControl;
use super::peers::Side;
use crate::device::lock;
use crate::error::{Error, error};
use crate::monitor::lanes::CallRecord;
use crate::monitor::report::{LastCall, Mark, Notes, WaitLog};
use crate::monitor::{Lane, RankSet, SiteId};

impl RingControl {
    pub(in crate::monitor) fn members(&self) -> RankSet {
        self.joined().collect()
    }

    fn describe(&self, lane: Lane, record: &CallRecord) -> String {
        let transfer = match lane {
            Lane::Collective => None,
            Lane::To(peer) => Some(format!("to rank {}", self.rank_of(peer))),
            Lane::From(peer) => Some(format!("from rank {}", self.rank_of(peer))),
        };
        let call = record.signature.describe(transfer.as_deref());
        if record.label.is_empty() { call } else { format!("{}, {call}", record.label) }
    }

    /// One of our calls, with the ring's members and the line that made it.
    pub(super) fn describe_own(&self, lane: Lane, record: &CallRecord) -> String {
        let (ring, at) = (self.members().of(&self.name), self.table.at_site(self.table.rank, record.site));
        format!("{} on {ring}{at}", self.describe(lane, record))
    }

    /// The error for two members' entries with this `number`, which differ in `field`.
    #[cold]
    pub(super) fn mismatch(&self, field: &str, number: u64, mut sides: [Side; 2]) -> Error {
        sides.sort_by_key(|&(position, ..)| position);
        let [first, second] = sides.map(|(position, lane, record)| {
            format!("rank {} is in {}", self.rank_of(position), self.describe(lane, &record))
        });
        let sites = match sides[0].1 {
            Lane::Collective => self.sides_of(number),
            _ => sides.map(|(at, _, record)| (record.site, RankSet::from_iter([self.rank_of(at)]))).into(),
        };
        let mut notes = Notes::new(&self.table);
        notes.sides(&sites, Mark::Now);
        notes.line(format!("{} has {}", self.name, self.members()));
        self.partings().iter().for_each(|parting| notes.parting(parting));
        notes
            .below(&error!(Mismatch, "ranks disagree on the {field} on {}: {first}, but {second}", self.name))
    }

    /// Adds where `peer` last was to the error for its loss, unless that has its own account of the cause.
    pub(super) fn explain_loss(&self, loss: Error, own: SiteId, peer: usize) -> Error {
        let record = self.table.record(self.rank_of(peer));
        if record.failure.is_set() || record.first_error.is_set() {
            return loss;
        }
        let (mut notes, last) = (Notes::new(&self.table), self.last_call(peer));
        notes.line(format!("rank {} {}", last.rank, last.text));
        notes.mark(RankSet::from_iter([last.rank]), last.site, Mark::LastCall);
        notes.mark(RankSet::from_iter([self.table.rank]), own, Mark::Now);
        self.partings().iter().for_each(|parting| notes.parting(parting));
        notes.below(&loss)
    }

    /// What the member at `position` last posted.
    pub(in crate::monitor) fn last_call(&self, position: usize) -> LastCall {
        let (rank, name) = (self.rank_of(position), &self.name);
        let without_site = |text| LastCall { rank, text, site: SiteId::UNKNOWN };
        let Some(index) = self.memory.member(position).last_lane.load(Acquire).checked_sub(1) else {
            return without_site(format!("has made no call on {name}"));
        };
        let lane = Lane::from_index(index as usize);
        // A send or a receive is copied only to the host of its other side.
        let is_local = |position| self.table.is_local(self.rank_of(position));
        if let Some(other) = lane.peer().filter(|&other| !is_local(position) && !is_local(other)) {
            return without_site(format!("last had a transfer with rank {} on {name}", self.rank_of(other)));
        }
        let log = self.log(position, lane);
        let number = log.posted.load(Acquire).saturating_sub(1);
        let state = if log.has_finished(number) { "last finished" } else { "last entered" };
        let record = log.read(number, self.memory.depth(lane));
        let (call, at) = (self.describe(lane, &record), self.table.at_site(rank, record.site));
        LastCall { rank, text: format!("{state} {call} on {name}{at}"), site: record.site }
    }

    /// Whether this rank's last call was on this ring.
    pub(in crate::monitor) fn has_last_call(&self) -> bool {
        self.table.last_ring.load(Relaxed) == self.id()
    }

    pub(in crate::monitor) fn is_on_device(&self) -> bool {
        self.memory.shape.queued
    }

    /// Grows whenever one of our calls ends.
    pub(in crate::monitor) fn finished_entries(&self) -> u64 {
        self.used_lanes().map(|lane| self.log(self.position, lane).finished.load(Acquire)).sum()
    }

    pub(in crate::monitor) fn finished_collectives(&self) -> u64 {
        self.log(self.position, Lane::Collective).finished.load(Acquire)
    }

    pub(in crate::monitor) fn wait_log(&self) -> MutexGuard<'_, WaitLog> {
        lock(&self.wait_log)
    }

    /// Our oldest unfinished collective.
    fn running_collective(&self) -> Option<u64> {
        let is_used = self.used[Lane::Collective.index()].load(Acquire);
        is_used.then(|| self.log(self.position, Lane::Collective).unfinished().next()).flatten()
    }

    /// Notes that the running collective, if there is one, has waited this long.
    pub(in crate::monitor) fn log_wait(&self, waited: Duration) {
        self.running_collective().inspect(|&number| self.wait_log().add(number, waited));
    }

    /// On a device, notes whether the running collective waits for a peer to launch its own.
    pub(in crate::monitor) fn sample_wait(&self) {
        let is_late = |position, number| self.log(position, Lane::Collective).posted.load(Acquire) <= number;
        let waits = |&number: &u64| (0..self.size).any(|position| is_late(position, number));
        self.running_collective().filter(waits).inspect(|&number| self.wait_log().sample(number));
    }
}
