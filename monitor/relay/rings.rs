//! Replicates rings' members, lanes and failures.
//!
//! Nobody knows a ring's members before they claim their positions, so claims go to every host. The
//! rest goes only to the hosts that have members.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::monitor::lanes::{Counters, LogCopy};
use crate::monitor::ring_memory::RingMemory;
use crate::monitor::{Lane, RankSet, RankTable, RingShape};

/// A set of hosts' numbers.
type HostSet = RankSet;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Claim {
    position: usize,
    rank: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct MemberState {
    last_lane: u32,
    closed: u32,
    data_progress: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum RingUpdate {
    Claim(Claim),
    Lane {
        position: usize,
        lane: Lane,
        copy: LogCopy,
    },
    Member {
        position: usize,
        state: MemberState,
        /// Its rank's, if it has closed the ring. The rank's own record may come later.
        first_error: Option<Error>,
    },
    Failure(Error),
    /// The sender's members have all closed the ring, so their claims can be forgotten.
    Retired,
}

/// What one other host has been sent of this host's rings.
#[derive(Default)]
pub(super) struct SentRings {
    /// The [`Rings::generation`] whose claims it has.
    generation: u64,
    rings: HashMap<u64, SentRing>,
    /// The rings whose last updates wait for a frame.
    ending: Vec<u64>,
}

#[derive(Default)]
struct SentRing {
    /// In the order of [`LocalRing::members`].
    members: Vec<SentMember>,
    has_failure: bool,
    /// The frame with its last updates.
    final_frame: Option<u64>,
}

#[derive(Default)]
struct SentMember {
    state: MemberState,
    lanes: Vec<(Lane, Counters)>,
}

impl SentRings {
    /// Notes the frame that carries all that has been collected.
    pub(super) fn were_sent_in(&mut self, frame: u64) {
        for ring in self.ending.drain(..) {
            self.rings.entry(ring).and_modify(|sent| sent.final_frame = Some(frame));
        }
    }

    pub(super) fn final_frame(&self, ring: u64) -> Option<u64> {
        self.rings.get(&ring)?.final_frame
    }
}

/// A ring that has members on this host.
struct LocalRing {
    memory: RingMemory,
    /// Its index in the host's list of rings.
    slot: usize,
    /// Those on this host, in the order in which they were found.
    members: Vec<Claim>,
    /// The other hosts that have claimed a position.
    hosts: HostSet,
    is_complete: bool,
    /// The remote members' lanes that are backed with memory.
    committed: HashSet<(usize, usize)>,
}

/// Rings are known by their offsets in the shared file.
pub(super) struct Rings<'a> {
    table: &'a RankTable,
    local: HashMap<u64, LocalRing>,
    /// The claims of other hosts' ranks, until they have closed the ring.
    claims: HashMap<u64, Vec<Claim>>,
    /// The version of the host's list that `local` has. Absent if a claim has come since.
    version: Option<u64>,
    /// Grows whenever `local` may have changed.
    generation: u64,
}

impl<'a> Rings<'a> {
    pub(super) fn new(table: &'a RankTable) -> Self {
        Self { table, local: HashMap::new(), claims: HashMap::new(), version: None, generation: 0 }
    }

    /// Catches up with the host's list of rings, and with their members.
    fn refresh(&mut self) {
        let (table, version) = (self.table, self.table.relay().rings_version.load(Acquire));
        if self.version.replace(version) == Some(version) {
            return;
        }
        self.generation += 1;
        let slots = table.relay().ring_slots();
        self.local.retain(|_, ring| slots[ring.slot].load(Acquire) == ring.memory.shape.pack());
        for (slot, packed) in slots.iter().map(|slot| slot.load(Acquire)).enumerate() {
            let shape = RingShape::unpack(packed);
            if packed != 0 && !self.local.contains_key(&shape.offset) {
                self.open(slot, shape).unwrap_or_else(|cause| table.post_failure(&cause));
            }
        }
        self.local.values_mut().filter(|ring| !ring.is_complete).for_each(|ring| ring.find_members(table));
    }

    fn open(&mut self, slot: usize, shape: RingShape) -> Result<()> {
        let (members, hosts, is_complete, committed) = Default::default();
        let memory = RingMemory::observe(self.table, shape)?;
        let mut ring = LocalRing { memory, slot, members, hosts, is_complete, committed };
        self.claims.get(&shape.offset).into_iter().flatten().for_each(|&claim| ring.admit(self.table, claim));
        self.local.insert(shape.offset, ring);
        self.table.wakeup().notify_all();
        Ok(())
    }

    /// Adds what `host` has not been sent to `updates`.
    pub(super) fn collect(
        &mut self,
        host: usize,
        sent: &mut SentRings,
        updates: &mut Vec<(u64, RingUpdate)>,
    ) {
        self.refresh();
        if std::mem::replace(&mut sent.generation, self.generation) != self.generation {
            let retired = sent.rings.extract_if(|id, _| !self.local.contains_key(id));
            updates.extend(retired.map(|(id, _)| (id, RingUpdate::Retired)));
            for (&id, ring) in &self.local {
                let members = &mut sent.rings.entry(id).or_default().members;
                updates.extend(
                    ring.members.iter().skip(members.len()).map(|&claim| (id, RingUpdate::Claim(claim))),
                );
                members.resize_with(ring.members.len(), Default::default);
            }
        }
        for (&id, ring) in self.local.iter().filter(|(_, ring)| ring.hosts.contains(host)) {
            let (is_over, sent_ring) = (ring.is_over(self.table), sent.rings.entry(id).or_default());
            ring.collect(self.table, host, sent_ring, &mut |update| updates.push((id, update)));
            if is_over && sent_ring.final_frame.is_none() && !sent.ending.contains(&id) {
                sent.ending.push(id);
            }
        }
    }

    /// Takes the rings that are over off the host's list, once their other hosts have the last updates.
    pub(super) fn retire(&mut self, is_acknowledged: impl Fn(u64, &HostSet) -> bool) {
        self.refresh();
        let (table, relay) = (self.table, self.table.relay());
        for (_, ring) in
            self.local.extract_if(|&id, ring| ring.is_over(table) && is_acknowledged(id, &ring.hosts))
        {
            let shape = ring.memory.shape;
            if relay.ring_slots()[ring.slot].compare_exchange(shape.pack(), 0, AcqRel, Acquire).is_ok() {
                // For the members on other hosts, and for the list.
                ring.memory.region.depart_for(shape.size - ring.members.len() + 1);
            }
            relay.rings_version.fetch_add(1, Release);
        }
    }

    pub(super) fn forget_claims_of(&mut self, host: usize) {
        self.claims.retain(|_, claims| drop_claims(self.table, claims, host));
    }

    /// Applies an update from `host`.
    pub(super) fn apply(&mut self, host: usize, id: u64, update: RingUpdate) {
        let table = self.table;
        if !self.local.contains_key(&id) {
            self.refresh();
        }
        match (update, self.local.get_mut(&id)) {
            (RingUpdate::Claim(claim), ring)
                if claim.rank < table.size && table.hosts.of(claim.rank) == host =>
            {
                self.claims.entry(id).or_default().push(claim);
                if let Some(ring) = ring {
                    ring.admit(table, claim);
                    self.version = None;
                }
            }
            (RingUpdate::Retired, _) => {
                if self.claims.get_mut(&id).is_some_and(|claims| !drop_claims(table, claims, host)) {
                    self.claims.remove(&id);
                }
            }
            (update, Some(ring)) => {
                ring.apply(table, host, update)
                    .unwrap_or_else(|cause| ring.memory.failure().put(table.rank, &cause));
            }
            (_, None) => {}
        }
    }
}

/// Drops the claims of `host`'s ranks, and says whether any others are left.
fn drop_claims(table: &RankTable, claims: &mut Vec<Claim>, host: usize) -> bool {
    claims.retain(|claim| table.hosts.of(claim.rank) != host);
    !claims.is_empty()
}

impl LocalRing {
    /// Gives a rank of another host its position. If another rank has it, the ring fails.
    fn admit(&mut self, table: &RankTable, Claim { position, rank }: Claim) {
        self.hosts.insert(table.hosts.of(rank));
        if position < self.memory.shape.size
            && let Err(cause) = self.memory.claim(&self.memory.name(), position, rank)
            && self.memory.rank_at(position) != Some(rank)
        {
            self.memory.failure().put(rank, &cause);
        }
    }

    fn find_members(&mut self, table: &RankTable) {
        self.is_complete = true;
        for position in 0..self.memory.shape.size {
            match self.memory.rank_at(position) {
                None => self.is_complete = false,
                Some(rank) if !table.is_local(rank) => self.hosts.insert(table.hosts.of(rank)),
                Some(_) if self.members.iter().any(|known| known.position == position) => {}
                Some(rank) => self.members.push(Claim { position, rank }),
            }
        }
    }

    /// Whether this host's members will publish nothing more. A ring that lacks a member is never over,
    /// since that one must still learn why the others gave up.
    fn is_over(&self, table: &RankTable) -> bool {
        let has_ended = |claim: &Claim| {
            self.memory.member(claim.position).closed.load(Acquire) != 0 || !table.is_present(claim.rank)
        };
        self.is_complete && self.members.iter().all(has_ended)
    }

    fn state_of(&self, position: usize) -> MemberState {
        let member = self.memory.member(position);
        let [closed, last_lane] = [&member.closed, &member.last_lane].map(|word| word.load(Acquire));
        MemberState { last_lane, closed, data_progress: member.data_progress.load(Acquire) }
    }

    /// A member posts its calls, then meets a failure, then closes the ring. These are read in the opposite
    /// order and sent in that one, so that no host sees one of them without those before it.
    fn collect(&self, table: &RankTable, host: usize, sent: &mut SentRing, send: &mut dyn FnMut(RingUpdate)) {
        let memory = &self.memory;
        let states = Vec::from_iter(self.members.iter().map(|claim| self.state_of(claim.position)));
        let failure = (!sent.has_failure).then(|| memory.failure().get()).flatten();
        let is_on_host = |peer| memory.rank_at(peer).is_some_and(|rank| table.hosts.of(rank) == host);
        for (&Claim { position, .. }, sent) in self.members.iter().zip(&mut sent.members) {
            let known = sent.lanes.last().map(|(lane, _)| *lane);
            let new = Vec::from_iter(memory.open_lanes(position).take_while(|&lane| Some(lane) != known));
            sent.lanes.extend(new.into_iter().rev().map(|lane| (lane, Counters::default())));
            for (lane, counters) in
                sent.lanes.iter_mut().filter(|(lane, _)| lane.peer().is_none_or(is_on_host))
            {
                let (depth, history) = (memory.depth(*lane), memory.history_of(position, *lane));
                if let Some(copy) = memory.log(position, *lane).copy_since(counters, depth, history) {
                    send(RingUpdate::Lane { position, lane: *lane, copy });
                }
            }
        }
        if let Some(cause) = failure {
            sent.has_failure = true;
            send(RingUpdate::Failure(cause));
        }
        for ((&Claim { position, rank }, sent), state) in
            self.members.iter().zip(&mut sent.members).zip(states)
        {
            if std::mem::replace(&mut sent.state, state) != state {
                let first_error = (state.closed != 0).then(|| table.record(rank).first_error.get()).flatten();
                send(RingUpdate::Member { position, state, first_error });
            }
        }
    }

    fn apply(&mut self, table: &RankTable, host: usize, update: RingUpdate) -> Result<()> {
        let (memory, size) = (&self.memory, self.memory.shape.size);
        // Of two ranks that claim a position, the first that this host saw keeps it here.
        let is_theirs = |position| {
            position < size && memory.rank_at(position).is_some_and(|rank| table.hosts.of(rank) == host)
        };
        match update {
            RingUpdate::Lane { position, lane, copy }
                if is_theirs(position) && lane.peer().is_none_or(|peer| peer < size) =>
            {
                let history = memory.history_of(position, lane);
                if self.committed.insert((position, lane.index())) {
                    memory.commit(position, lane)?;
                    history.map_or(Ok(()), |_| memory.commit_history(position))?;
                }
                memory.log(position, lane).replay(&copy, memory.depth(lane), history);
            }
            RingUpdate::Member { position, state, first_error }
                if is_theirs(position) && state.last_lane as usize <= Lane::count(size) =>
            {
                if let Some((rank, cause)) = memory.rank_at(position).zip(first_error) {
                    table.record(rank).first_error.put(rank, &cause);
                }
                let member = memory.member(position);
                member.data_progress.fetch_max(state.data_progress, Release);
                member.last_lane.store(state.last_lane, Release);
                member.closed.fetch_max(state.closed, Release);
            }
            RingUpdate::Failure(cause) => return Err(cause),
            _ => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::sync::Arc;

    use super::*;
    use crate::error::error;
    use crate::monitor::{Hosts, RingControl};
    use crate::shmem::SharedFile;

    /// One of two ranks that each have a host, and its side of their ring.
    fn member(rank: usize) -> (Arc<RankTable>, RingControl) {
        let (file, hosts) =
            (SharedFile::create().unwrap(), Hosts::new(vec![0, 1], Ipv4Addr::LOCALHOST.into()));
        file.reserve(RankTable::bytes(2)).unwrap();
        let shape = RingShape { offset: file.reserve(RingShape::bytes(2)).unwrap(), size: 2, queued: false };
        let table = Arc::new(RankTable::open(file, rank, hosts).unwrap());
        let ring = RingControl::join(&table, shape, "ring 0".to_owned(), rank).unwrap();
        (table, ring)
    }

    fn updates_for(host: usize, rings: &mut Rings<'_>) -> Vec<(u64, RingUpdate)> {
        let mut updates = Vec::new();
        rings.collect(host, &mut SentRings::default(), &mut updates);
        updates
    }

    #[test]
    fn another_host_learns_why_a_member_closed_a_ring_before_that_it_did() {
        let [(near_table, near), (far_table, far)] = [0, 1].map(member);
        let (mut near_rings, mut far_rings) = (Rings::new(&near_table), Rings::new(&far_table));
        updates_for(1, &mut near_rings).into_iter().for_each(|(id, update)| far_rings.apply(0, id, update));
        let cause = far.fail(error!(Mismatch, "the roots differ")).to_string();
        far.close();

        let known = updates_for(0, &mut far_rings).into_iter().find_map(|(id, update)| {
            near_rings.apply(1, id, update);
            let is_closed = near_rings.local[&id].state_of(1).closed != 0;
            is_closed.then(|| [near.check().err(), near_table.record(1).first_error.get()])
        });
        assert_eq!(known.unwrap().map(|error| error.unwrap().to_string()), [cause.as_str(); 2]);
    }
}
