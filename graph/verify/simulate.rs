//! Steps all ranks' scripts together, in time linear in their length.

use std::collections::HashMap;
use std::fmt::Write;

use super::calls::{Call, Calls};
use super::conditions::{Guard, Scope};
use super::rings::Ring;
use super::script::Instruction;
use super::shards::{self, Defect};
use super::swaps::{RankPair, Swaps};
use super::{RankScript, VerifierReport};
use crate::error::{Error, ErrorKind, Result, error, printable};
use crate::graph::site::Site;
use crate::monitor::CallKind;
use crate::ops::Traffic;
use crate::tensor::ShapeCode;

/// The most waits of a cycle that a message shows.
const WAITS_SHOWN: usize = 16;

/// A rank as a member of one ring: `queue` holds its calls there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Member {
    rank: usize,
    queue: usize,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    issued: u32,
    done: u32,
    /// Its running call has been offered to its peers for a match.
    has_arrived: bool,
}

/// A ring's members, and those that are in its next collective.
struct RingState {
    /// By position; absent for a member that makes no call on the ring.
    members: Vec<Option<Member>>,
    arrived: Vec<Member>,
    /// The arrival whose count and dtype are best known, which the others are compared with.
    reference: Option<Member>,
    /// One arrival for each shape that is not flat.
    shaped: Vec<(ShapeCode, Member)>,
}

/// All ranks' startup scripts, or all their main ones, with the tables that they refer to.
#[derive(Clone, Copy)]
pub(super) struct Scripts<'a> {
    pub(super) ranks: &'a [RankScript],
    pub(super) rings: &'a [Ring],
    pub(super) calls: &'a Calls,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub(super) report: VerifierReport,
    /// Calls under conditions that differ by rank, but can be evaluated. They are undecided only if
    /// some runs are not simulated.
    pub(super) provisional: VerifierReport,
}

struct Simulation<'a> {
    ranks: &'a [RankScript],
    rings: &'a [Ring],
    calls: &'a Calls,
    outcome: Outcome,
    swaps: Swaps<'a>,
    states: Vec<RingState>,
    /// For each rank, its next instruction and its queues' progress.
    hosts: Vec<(usize, Vec<Progress>)>,
    /// Ranks that may be able to go on, and queues whose first call has yet to look for its peers.
    runnable: Vec<usize>,
    arriving: Vec<Member>,
}

pub(super) fn run(Scripts { ranks, rings, calls }: Scripts<'_>) -> Result<Outcome> {
    let state = |ring: &Ring| RingState {
        members: vec![None; ring.members.len()],
        arrived: Vec::new(),
        reference: None,
        shaped: Vec::new(),
    };
    let mut states: Vec<_> = rings.iter().map(state).collect();
    for (rank, script) in ranks.iter().enumerate() {
        for (queue, &(ring, position)) in script.positions.iter().enumerate() {
            states[ring].members[position] = Some(Member { rank, queue });
        }
    }
    let hosts = ranks.iter().map(|script| (0, vec![Progress::default(); script.positions.len()])).collect();
    let runnable = (0..ranks.len()).rev().collect();
    let (outcome, swaps, arriving) = Default::default();
    let mut simulation =
        Simulation { ranks, rings, calls, outcome, swaps, states, hosts, runnable, arriving };
    loop {
        if let Some(member) = simulation.arriving.pop() {
            simulation.arrive(member)?;
        } else if let Some(rank) = simulation.runnable.pop() {
            simulation.advance_host(rank);
        } else {
            let stuck = (0..ranks.len()).find_map(|rank| simulation.awaited(rank));
            let fault = stuck.map(|member| simulation.explain(member)).or_else(|| simulation.swapped());
            return fault.map_or(Ok(simulation.outcome), Err);
        }
    }
}

impl<'a> Simulation<'a> {
    fn progress(&self, member: Member) -> Progress {
        self.hosts[member.rank].1[member.queue]
    }

    /// The member's next call, whether or not it has been issued.
    fn call(&self, member: Member) -> Option<Call> {
        self.ranks[member.rank].script.queues[member.queue]
            .calls
            .get(self.progress(member).done as usize)
            .copied()
    }

    fn next_call(&self, member: Member) -> Option<(&'a Site, &'a Traffic)> {
        self.call(member).map(|call| (self.calls.site(call), self.calls.traffic(call)))
    }

    fn running_call(&self, member: Member) -> Option<(&'a Site, &'a Traffic)> {
        let Progress { issued, done, .. } = self.progress(member);
        self.next_call(member).filter(|_| done < issued)
    }

    /// The member's ring, by number, and its position there.
    fn ring_position(&self, member: Member) -> (usize, usize) {
        self.ranks[member.rank].positions[member.queue]
    }

    fn advance_host(&mut self, rank: usize) {
        let (next, queues) = &mut self.hosts[rank];
        while let Some(&instruction) = self.ranks[rank].script.host.get(*next) {
            match instruction {
                Instruction::Issue { queue, up_to, .. } => {
                    let progress = &mut queues[queue as usize];
                    if progress.done == progress.issued && up_to > progress.issued {
                        self.arriving.push(Member { rank, queue: queue as usize });
                    }
                    progress.issued = up_to;
                }
                Instruction::Await { queue, up_to } if queues[queue as usize].done < up_to => return,
                _ => {}
            }
            *next += 1;
        }
    }

    /// The queue that a rank's host is blocked on.
    fn awaited(&self, rank: usize) -> Option<Member> {
        match *self.ranks[rank].script.host.get(self.hosts[rank].0)? {
            Instruction::Await { queue, .. } => Some(Member { rank, queue: queue as usize }),
            _ => None,
        }
    }

    fn arrive(&mut self, member: Member) -> Result<()> {
        let Some((_, traffic)) = self.running_call(member) else { return Ok(()) };
        self.hosts[member.rank].1[member.queue].has_arrived = true;
        let (ring, _) = self.ring_position(member);
        if traffic.kind.is_point_to_point() {
            // A peer that has yet to arrive makes the match when it does.
            let peer = self.peer_in_transfer(member, traffic).filter(|&peer| self.progress(peer).has_arrived);
            let Some(peer) = peer else { return Ok(()) };
            self.compare(member, peer)?;
            let (sender, receiver) =
                if traffic.kind == CallKind::Send { (member, peer) } else { (peer, member) };
            self.record_names(sender, receiver);
            self.complete(&[member, peer]);
            return Ok(());
        }
        let reference = self.states[ring].reference.unwrap_or(member);
        self.compare(reference, member)?;
        // Two shapes that both agree with a third can still disagree with each other.
        let (shape, shaped) = (traffic.shape, &self.states[ring].shaped);
        if shape != ShapeCode::FLAT && shaped.iter().all(|&(other, _)| other != shape) {
            shaped.iter().try_for_each(|&(_, other)| self.compare(other, member))?;
            self.states[ring].shaped.push((shape, member));
        }
        let known = |traffic: &Traffic| (traffic.count.is_some(), traffic.dtype.is_some());
        let is_better_known =
            self.running_call(reference).is_some_and(|(_, other)| known(traffic) > known(other));
        let state = &mut self.states[ring];
        state.reference = Some(if is_better_known { member } else { reference });
        state.arrived.push(member);
        if state.arrived.len() == state.members.len() {
            state.reference = None;
            state.shaped.clear();
            let arrived = std::mem::take(&mut state.arrived);
            for position in 1..arrived.len() {
                if let [Some(one), Some(other)] = self.states[ring].members[position - 1..=position] {
                    self.record_names(one, other);
                }
            }
            self.compare_shards(&arrived)?;
            self.complete(&arrived);
        }
        Ok(())
    }

    /// The peer of a send or receive, if it is in the opposite call.
    fn peer_in_transfer(&self, member: Member, traffic: &Traffic) -> Option<Member> {
        let (ring, position) = self.ring_position(member);
        let peer = (*self.states[ring].members.get(traffic.member?)?)?;
        let (_, theirs) = self.running_call(peer)?;
        (theirs.kind == traffic.kind.counterpart() && theirs.member == Some(position)).then_some(peer)
    }

    fn record_names(&mut self, one: Member, other: Member) {
        let Some((ours, theirs)) = self.call(one).zip(self.call(other)).filter(|(a, b)| a != b) else {
            return;
        };
        let pair = RankPair {
            ring: self.ring_position(one).0,
            ranks: [one.rank, other.rank],
            traffic: *self.calls.traffic(ours),
        };
        self.swaps.record(pair, [ours, theirs], self.calls);
    }

    fn swapped(&self) -> Option<Error> {
        let (RankPair { ring, ranks, .. }, matches) = self.swaps.find()?;
        let mut message = format!("ranks disagree on the order of variables on ring {}", self.rings[ring].id);
        for matched in matches {
            for (side, verb) in ["", "meets "].into_iter().enumerate() {
                let (site, name) = (self.calls.site(matched.calls[side]), matched.names[side]);
                let _ = write!(message, "\n  --> {verb}rank {}, {site}", ranks[side]);
                if site.variable.as_deref() != Some(name) {
                    let _ = write!(message, ", where it holds `{}`", printable(name));
                }
            }
        }
        Some(Error::new(ErrorKind::Mismatch, message))
    }

    fn compare_shards(&mut self, members: &[Member]) -> Result<()> {
        let calls = self.calls;
        let shard =
            |&member: &Member| calls.detail(self.call(member)?).shard.map(|shard| (shard, (member, shard)));
        let Some((defect, sides)) =
            members.iter().map(shard).collect::<Option<_>>().and_then(shards::worst_defect)
        else {
            return Ok(());
        };
        let first = sides[0].0;
        let verdict = match defect {
            Defect::Overlap => Err("overlap"),
            Defect::Gap if members.len() == self.ranks.len() => Err("leave a gap"),
            Defect::MissingEnd if members.len() == self.ranks.len() => {
                Err("leave out the first or the last ids")
            }
            Defect::Gap | Defect::MissingEnd => {
                Ok("the embedding shards that it sums leave a gap, which other ranks may fill")
            }
            Defect::UnknownSize => Ok("the sizes of the embedding shards that it sums are not known"),
        };
        let reason = verdict.map_err(|fault| {
            let [one, other] =
                sides.map(|(member, shard)| format!("{}, from {shard}", self.describe(member)));
            let ring = self.rings[self.ring_position(first).0].id;
            error!(Mismatch, "the embedding shards that ring {ring} sums {fault}{one}{other}")
        })?;
        if let Some((site, _)) = self.next_call(first) {
            self.outcome.report.cannot_decide(first.rank, site, reason);
        }
        Ok(())
    }

    /// Notes it if calls that met here may not always run together.
    fn compare_guards(&mut self, members: &[Member]) {
        let ranks = self.ranks;
        let block = |member: Member| Some(&ranks[member.rank].script.blocks[self.call(member)?.block()?]);
        let Some((member, first)) = members.iter().find_map(|&member| Some((member, block(member)?))) else {
            return;
        };
        let Guard { scope, digest } = first.guard;
        let is_shared = match scope {
            Scope::Fixed | Scope::Job => true,
            Scope::Ring(id) => id == self.rings[self.ring_position(member).0].id,
            Scope::Rank => false,
        };
        let mut guards = members.iter().map(|&member| block(member).map(|block| block.guard));
        if is_shared && digest.is_some() && guards.clone().all(|guard| guard == Some(first.guard)) {
            return;
        }
        let (notes, reason) = if guards.all(|guard| guard.is_none_or(|guard| guard.scope == Scope::Fixed)) {
            (
                &mut self.outcome.provisional,
                "ranks decide it differently, and agree as far as that was followed",
            )
        } else {
            (
                &mut self.outcome.report,
                "its calls match only if the ranks' conditions agree, which they may not",
            )
        };
        notes.cannot_decide(member.rank, &first.site, reason);
    }

    fn complete(&mut self, members: &[Member]) {
        self.outcome.report.calls += 1;
        if members.len() > 1 {
            self.compare_guards(members);
        }
        let undecided = members
            .iter()
            .filter_map(|&member| Some((member.rank, self.running_call(member)?)))
            .find(|(_, (_, traffic))| traffic.count.is_none());
        if let Some((rank, (site, traffic))) = undecided.filter(|_| members.len() > 1) {
            let reason = if traffic.dtype.is_some() {
                "its size is dynamic"
            } else {
                "its dtype and size are not declared"
            };
            self.outcome.report.cannot_decide(rank, site, reason);
        }
        for &member in members.iter().rev() {
            let progress = &mut self.hosts[member.rank].1[member.queue];
            progress.done += 1;
            progress.has_arrived = false;
            if progress.done < progress.issued {
                self.arriving.push(member);
            }
            self.runnable.push(member.rank);
        }
    }

    fn compare(&self, one: Member, other: Member) -> Result<()> {
        fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
            a.zip(b).is_some_and(|(a, b)| a != b)
        }
        let Some((ours, theirs)) = self.call(one).zip(self.call(other)) else { return Ok(()) };
        let (a, b) = (self.calls.traffic(ours), self.calls.traffic(theirs));
        if ours == theirs && !a.kind.is_point_to_point() {
            return Ok(());
        }
        let settings = |call: Call| {
            let own = self.calls.traffic(call).setting.map(|(name, value)| (name, value.to_string()));
            own.into_iter().chain(self.calls.detail(call).settings.iter().cloned())
        };
        let value =
            |call: Call, name: &str| settings(call).find(|(other, _)| *other == name).map(|(_, value)| value);
        let setting = settings(ours).find(|(name, own)| differ(Some(own), value(theirs, name).as_ref()));
        let setting = setting.map(|(name, _)| name);
        let fields = [
            ("operator", a.kind.counterpart() != b.kind),
            (setting.unwrap_or_default(), setting.is_some()),
            ("dtype", differ(a.dtype, b.dtype)),
            ("count", differ(a.count, b.count)),
            ("reduction", a.reduction != b.reduction),
            ("root", !a.kind.is_point_to_point() && a.member != b.member),
            ("shape", !a.shape.agrees_with(b.shape)),
        ];
        let Some((field, _)) = fields.into_iter().find(|(_, differs)| *differs) else { return Ok(()) };
        let sides = if one.rank < other.rank { [one, other] } else { [other, one] };
        let [first, second] = sides.map(|member| {
            let value =
                setting.and_then(|name| Some(format!(", {name} = {}", value(self.call(member)?, name)?)));
            let shape = self.next_call(member).and_then(|(_, traffic)| traffic.shape.shape(traffic.count?));
            let shape = shape.filter(|_| field == "shape").map(|shape| format!(", in shape {shape}"));
            self.describe(member) + &value.or(shape).unwrap_or_default()
        });
        Err(error!(
            Mismatch,
            "ranks disagree on the {field} on ring {}{first}{second}",
            self.rings[self.ring_position(one).0].id
        ))
    }

    /// A line of a report, for the member's next call.
    fn describe(&self, member: Member) -> String {
        let Some((site, traffic)) = self.next_call(member) else { return String::new() };
        let mut line = format!("\n  --> rank {}, {site}: {}", member.rank, traffic.kind);
        let _ = traffic.reduction.map(|reduction| write!(line, "({reduction})"));
        if traffic.kind != CallKind::Barrier {
            let count = traffic.count.map_or("a dynamic number of".to_owned(), |count| count.to_string());
            let _ = write!(line, " of {count} {}", traffic.dtype.map_or("elements", |dtype| dtype.name()));
        }
        let peer = |position: usize| {
            self.rings[self.ring_position(member).0].members.get(position).copied().unwrap_or(position)
        };
        let _ = traffic.member.map(|position| match traffic.kind {
            CallKind::Send => write!(line, " to rank {}", peer(position)),
            CallKind::Recv => write!(line, " from rank {}", peer(position)),
            _ => write!(line, " with root {position}"),
        });
        line
    }

    /// The position of a member that keeps the member's running call from completing.
    fn blocker(&self, member: Member) -> Option<usize> {
        let (_, traffic) = self.running_call(member)?;
        if traffic.kind.is_point_to_point() {
            return traffic.member;
        }
        let in_collective = |member: &Option<Member>| {
            member
                .and_then(|member| self.running_call(member))
                .is_some_and(|(_, call)| !call.kind.is_point_to_point())
        };
        self.states[self.ring_position(member).0].members.iter().position(|member| !in_collective(member))
    }

    /// Follows the waits from a stuck call, to a call that is missing or round a cycle.
    fn explain(&self, mut member: Member) -> Error {
        let (mut visited, mut waits) = (HashMap::new(), Vec::new());
        let start = loop {
            if let Some(start) = visited.insert(member, waits.len()) {
                break start;
            }
            let (number, _) = self.ring_position(member);
            let (ring, position) = (&self.rings[number], self.blocker(member).unwrap_or(0));
            let Some(&rank) = ring.members.get(position) else {
                return error!(
                    Invalid,
                    "ring {} has no position {position}{}",
                    ring.id,
                    self.describe(member)
                );
            };
            let peer = self.states[number].members[position].filter(|&peer| self.next_call(peer).is_some());
            let Some(next) =
                peer.and_then(|peer| self.running_call(peer).map(|_| peer).or_else(|| self.awaited(rank)))
            else {
                return error!(
                    Mismatch,
                    "a call on ring {} is missing{}\n  --> rank {rank} makes no more calls on that ring",
                    ring.id,
                    self.describe(member)
                );
            };
            waits.push(format!("{} on ring {}, waits for rank {rank}", self.describe(member), ring.id));
            member = next;
        };
        let cycle = &waits[start..];
        let more = cycle
            .len()
            .checked_sub(WAITS_SHOWN + 1)
            .map(|rest| format!("\n  and {} more", rest + 1))
            .unwrap_or_default();
        let shown: String = cycle.iter().take(WAITS_SHOWN).map(String::as_str).collect();
        Error::new(ErrorKind::Deadlock, format!("deadlock: ranks wait for each other{shown}{more}"))
    }
}
