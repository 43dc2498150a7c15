//! Copies rings' members, lanes and failures between the hosts that have members.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use serde::{Deserialize, Serialize};

use super::Update;
use super::link::Links;
use crate::error::{Error, Result};
use crate::monitor::lanes::{Counters, LogCopy};
use crate::monitor::ring_memory::RingMemory;
use crate::monitor::{Lane, RankTable, RingShape};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Claim {
    pub(super) position: u16,
    pub(super) rank: u16,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct MemberState {
    last_lane: u32,
    closed: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) enum RingUpdate {
    Lane { position: usize, lane: Lane, copy: LogCopy },
    Member { position: usize, state: MemberState },
    Failure(Error),
}

/// A member on this host.
#[derive(Default)]
struct LocalMember {
    position: usize,
    observed: MemberState,
    told: MemberState,
    /// Each with the counters that the other hosts have been told.
    lanes: Vec<(Lane, Counters)>,
}

/// A ring that has members on this host.
struct Mirror {
    memory: RingMemory,
    name: String,
    members: Vec<LocalMember>,
    /// The other hosts that have members, and how many they have in all.
    hosts: Vec<usize>,
    remote_members: usize,
    committed: HashSet<(usize, usize)>,
    failure_sent: bool,
}

pub(super) struct Rings {
    table: Arc<RankTable>,
    /// Nobody knows a ring's members before they claim their positions, so every host hears every
    /// claim. They are kept, as the ring's id is in the store, to show up a later rival.
    claims: HashMap<u64, Vec<Claim>>,
    mirrors: HashMap<u64, Mirror>,
}

impl Rings {
    pub(super) fn new(table: &Arc<RankTable>) -> Self {
        Self { table: Arc::clone(table), claims: HashMap::new(), mirrors: HashMap::new() }
    }

    /// A rank of this host takes a position.
    pub(super) fn join(&mut self, shape: RingShape, name: String, claim: Claim) -> Result<()> {
        let claims = self.claims.entry(shape.offset).or_default();
        let member = LocalMember { position: claim.position.into(), ..Default::default() };
        if let Some(mirror) = self.mirrors.get_mut(&shape.offset) {
            mirror.members.push(member);
        } else {
            let (memory, members) = (RingMemory::open(&self.table, shape)?, vec![member]);
            let (hosts, remote_members, committed, failure_sent) = Default::default();
            let mut mirror = Mirror { memory, name, members, hosts, remote_members, committed, failure_sent };
            claims.iter().for_each(|&earlier| mirror.admit(&self.table, earlier));
            self.mirrors.insert(shape.offset, mirror);
            self.table.wakeup().notify_all();
        }
        claims.push(claim);
        Ok(())
    }

    /// A rank of another host takes a position.
    pub(super) fn admit(&mut self, ring: u64, claim: Claim) {
        self.claims.entry(ring).or_default().push(claim);
        self.mirrors.get_mut(&ring).into_iter().for_each(|mirror| mirror.admit(&self.table, claim));
    }

    pub(super) fn follow(&mut self, ring: u64, position: usize, lane: Lane) {
        let members = self.mirrors.get_mut(&ring).into_iter().flat_map(|mirror| &mut mirror.members);
        for member in members.filter(|member| member.position == position) {
            member.lanes.push((lane, Counters::default()));
        }
    }

    /// Reads the members' states, before the notices that name their lanes are read. They are sent
    /// after those lanes, so a member never seems to have closed the ring before its last call.
    pub(super) fn observe(&mut self) {
        for Mirror { memory, members, .. } in self.mirrors.values_mut() {
            for member in members {
                let shared = memory.member(member.position);
                let [closed, last_lane] = [&shared.closed, &shared.last_lane].map(|word| word.load(Acquire));
                member.observed = MemberState { last_lane, closed };
            }
        }
    }

    /// Sends what has changed, says whether anything had, and lets go of the rings that are over.
    pub(super) fn collect(&mut self, links: &mut Links) -> bool {
        let mut changed = false;
        self.mirrors.retain(|&ring, mirror| {
            mirror.collect(&self.table, &mut |hosts, update| {
                changed = true;
                links.send(hosts, &Update::Ring { ring, update });
            });
            let is_over = mirror.is_over();
            if is_over {
                mirror.memory.region.depart_for(mirror.remote_members);
            }
            !is_over
        });
        changed
    }

    pub(super) fn apply(&mut self, ring: u64, update: RingUpdate) -> Result<()> {
        self.mirrors.get_mut(&ring).map_or(Ok(()), |mirror| mirror.apply(&self.table, update))
    }
}

impl Mirror {
    fn admit(&mut self, table: &RankTable, Claim { position, rank }: Claim) {
        let (position, rank) = (usize::from(position), usize::from(rank));
        if position >= self.memory.shape.size {
            return;
        }
        let host = table.hosts.of(rank);
        if !table.is_local(rank) && !self.hosts.contains(&host) {
            self.hosts.push(host);
            self.failure_sent = false;
        }
        self.remote_members += 1;
        if let Err(cause) = self.memory.claim(&self.name, position, rank) {
            self.memory.failure().put(rank, &cause);
        }
    }

    fn is_over(&self) -> bool {
        let is_complete = self.members.len() + self.remote_members == self.memory.shape.size;
        is_complete && (self.remote_members == 0 || self.members.iter().all(|member| member.told.closed != 0))
    }

    fn collect(&mut self, table: &RankTable, send: &mut dyn FnMut(&[usize], RingUpdate)) {
        let memory = &self.memory;
        let failure = memory.failure().get().filter(|_| !self.failure_sent);
        for member in &mut self.members {
            let (position, state) = (member.position, member.observed);
            for (lane, sent) in &mut member.lanes {
                let lane = *lane;
                let Some(copy) = memory.log(position, lane).copy_since(sent, memory.depth(lane)) else {
                    continue;
                };
                let update = RingUpdate::Lane { position, lane, copy };
                match lane.peer().and_then(|peer| memory.rank_at(peer)) {
                    Some(peer) => send(&[table.hosts.of(peer)], update),
                    None => send(&self.hosts, update),
                }
            }
            if std::mem::replace(&mut member.told, state) != state {
                send(&self.hosts, RingUpdate::Member { position, state });
            }
        }
        if let Some(cause) = failure {
            self.failure_sent = true;
            send(&self.hosts, RingUpdate::Failure(cause));
        }
    }

    fn apply(&mut self, table: &RankTable, update: RingUpdate) -> Result<()> {
        let (memory, size) = (&self.memory, self.memory.shape.size);
        // Of two rivals for a position, the one on this host keeps it here.
        let is_remote =
            |position| position < size && memory.rank_at(position).is_some_and(|rank| !table.is_local(rank));
        match update {
            RingUpdate::Lane { position, lane, copy }
                if is_remote(position) && lane.peer().is_none_or(|peer| peer < size) =>
            {
                if self.committed.insert((position, lane.index())) {
                    memory.commit(position, lane)?;
                }
                memory.log(position, lane).replay(&copy, memory.depth(lane));
            }
            RingUpdate::Member { position, state }
                if is_remote(position) && state.last_lane as usize <= Lane::count(size) =>
            {
                memory.member(position).last_lane.store(state.last_lane, Release);
                memory.member(position).closed.store(state.closed, Release);
            }
            RingUpdate::Failure(cause) => {
                self.failure_sent = true;
                memory.failure().put(table.rank, &cause);
            }
            RingUpdate::Lane { .. } | RingUpdate::Member { .. } => {}
        }
        Ok(())
    }
}
