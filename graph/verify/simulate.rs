//! Steps all ranks' scripts together, in time linear in their length.

use std::collections::HashMap;
use std::fmt::Write;

use super::calls::{Call, Calls};
use super::conditions::{Guard, Scope};
use super::rings::Ring;
use super::script::Instruction;
use super::shards::{self, Misfit};
use super::swaps::{Pair, Swaps};
use super::{RankScript, VerifierReport};
use crate::error::{Error, ErrorKind, Result, error, printable};
use crate::graph::site::Site;
use crate::monitor::CallKind;
use crate::ops::Traffic;
use crate::tensor::ShapeCode;

/// The most links of a cycle that a message shows.
const LINKS_SHOWN: usize = 16;

/// One rank's queue on one ring.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Seat {
    rank: usize,
    queue: usize,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    issued: u32,
    done: u32,
    /// Its running call has looked for its peers.
    has_arrived: bool,
}

/// A ring's members, and those that are in its next collective.
struct Meeting {
    /// By position; absent for a member that makes no call on the ring.
    seats: Vec<Option<Seat>>,
    arrived: Vec<Seat>,
    /// The arrival that states the most, which the others are compared with.
    witness: Option<Seat>,
    /// One of them for each shape that is not flat.
    shaped: Vec<(ShapeCode, Seat)>,
}

/// Every rank's script of one phase.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub(super) ranks: &'a [RankScript],
    pub(super) rings: &'a [Ring],
    pub(super) calls: &'a Calls,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub(super) report: VerifierReport,
    /// Calls under conditions that differ by rank, but can be worked out. Following all runs decides them.
    pub(super) doubts: VerifierReport,
}

struct Simulation<'a> {
    ranks: &'a [RankScript],
    rings: &'a [Ring],
    calls: &'a Calls,
    outcome: Outcome,
    swaps: Swaps<'a>,
    meetings: Vec<Meeting>,
    /// For each rank, its next instruction and its queues' progress.
    hosts: Vec<(usize, Vec<Progress>)>,
    /// Ranks that may be able to go on, and queues whose first call has yet to look for its peers.
    runnable: Vec<usize>,
    arriving: Vec<Seat>,
}

pub(super) fn run(Job { ranks, rings, calls }: Job<'_>) -> Result<Outcome> {
    let meeting = |ring: &Ring| Meeting {
        seats: vec![None; ring.members.len()],
        arrived: Vec::new(),
        witness: None,
        shaped: Vec::new(),
    };
    let mut meetings: Vec<_> = rings.iter().map(meeting).collect();
    for (rank, script) in ranks.iter().enumerate() {
        for (queue, &(ring, position)) in script.seats.iter().enumerate() {
            meetings[ring].seats[position] = Some(Seat { rank, queue });
        }
    }
    let hosts = ranks.iter().map(|script| (0, vec![Progress::default(); script.seats.len()])).collect();
    let runnable = (0..ranks.len()).rev().collect();
    let (outcome, swaps, arriving) = Default::default();
    let mut simulation =
        Simulation { ranks, rings, calls, outcome, swaps, meetings, hosts, runnable, arriving };
    loop {
        if let Some(seat) = simulation.arriving.pop() {
            simulation.arrive(seat)?;
        } else if let Some(rank) = simulation.runnable.pop() {
            simulation.advance_host(rank);
        } else {
            let stuck = (0..ranks.len()).find_map(|rank| simulation.awaited(rank));
            let fault = stuck.map(|seat| simulation.explain(seat)).or_else(|| simulation.swapped());
            return fault.map_or(Ok(simulation.outcome), Err);
        }
    }
}

impl<'a> Simulation<'a> {
    fn progress(&self, seat: Seat) -> Progress {
        self.hosts[seat.rank].1[seat.queue]
    }

    /// The seat's next call, whether or not it has been issued.
    fn call(&self, seat: Seat) -> Option<Call> {
        self.ranks[seat.rank].script.queues[seat.queue].calls.get(self.progress(seat).done as usize).copied()
    }

    fn next_call(&self, seat: Seat) -> Option<(&'a Site, &'a Traffic)> {
        self.call(seat).map(|call| (self.calls.site(call), self.calls.traffic(call)))
    }

    fn running_call(&self, seat: Seat) -> Option<(&'a Site, &'a Traffic)> {
        let Progress { issued, done, .. } = self.progress(seat);
        self.next_call(seat).filter(|_| done < issued)
    }

    /// The seat's ring, by number, and its position there.
    fn place(&self, seat: Seat) -> (usize, usize) {
        self.ranks[seat.rank].seats[seat.queue]
    }

    fn advance_host(&mut self, rank: usize) {
        let (next, queues) = &mut self.hosts[rank];
        while let Some(&instruction) = self.ranks[rank].script.host.get(*next) {
            match instruction {
                Instruction::Issue { queue, up_to, .. } => {
                    let progress = &mut queues[queue as usize];
                    if progress.done == progress.issued && up_to > progress.issued {
                        self.arriving.push(Seat { rank, queue: queue as usize });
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
    fn awaited(&self, rank: usize) -> Option<Seat> {
        match *self.ranks[rank].script.host.get(self.hosts[rank].0)? {
            Instruction::Await { queue, .. } => Some(Seat { rank, queue: queue as usize }),
            _ => None,
        }
    }

    fn arrive(&mut self, seat: Seat) -> Result<()> {
        let Some((_, traffic)) = self.running_call(seat) else { return Ok(()) };
        self.hosts[seat.rank].1[seat.queue].has_arrived = true;
        let (ring, _) = self.place(seat);
        if traffic.kind.is_point_to_point() {
            // A peer that has yet to arrive makes the match when it does.
            let peer = self.peer_in_transfer(seat, traffic).filter(|&peer| self.progress(peer).has_arrived);
            let Some(peer) = peer else { return Ok(()) };
            self.compare(seat, peer)?;
            let (sender, receiver) = if traffic.kind == CallKind::Send { (seat, peer) } else { (peer, seat) };
            self.note_names(sender, receiver);
            self.complete(&[seat, peer]);
            return Ok(());
        }
        let witness = self.meetings[ring].witness.unwrap_or(seat);
        self.compare(witness, seat)?;
        // Two shapes that both agree with a third can still disagree with each other.
        let (shape, shaped) = (traffic.shape, &self.meetings[ring].shaped);
        if shape != ShapeCode::FLAT && shaped.iter().all(|&(other, _)| other != shape) {
            shaped.iter().try_for_each(|&(_, other)| self.compare(other, seat))?;
            self.meetings[ring].shaped.push((shape, seat));
        }
        let stated = |traffic: &Traffic| (traffic.count.is_some(), traffic.dtype.is_some());
        let states_more =
            self.running_call(witness).is_some_and(|(_, known)| stated(traffic) > stated(known));
        let meeting = &mut self.meetings[ring];
        meeting.witness = Some(if states_more { seat } else { witness });
        meeting.arrived.push(seat);
        if meeting.arrived.len() == meeting.seats.len() {
            meeting.witness = None;
            meeting.shaped.clear();
            let arrived = std::mem::take(&mut meeting.arrived);
            for position in 1..arrived.len() {
                if let [Some(one), Some(other)] = self.meetings[ring].seats[position - 1..=position] {
                    self.note_names(one, other);
                }
            }
            self.compare_shards(&arrived)?;
            self.complete(&arrived);
        }
        Ok(())
    }

    /// The peer of a send or receive, if it is in the opposite call.
    fn peer_in_transfer(&self, seat: Seat, traffic: &Traffic) -> Option<Seat> {
        let (ring, position) = self.place(seat);
        let peer = (*self.meetings[ring].seats.get(traffic.member?)?)?;
        let (_, theirs) = self.running_call(peer)?;
        (theirs.kind == traffic.kind.counterpart() && theirs.member == Some(position)).then_some(peer)
    }

    fn note_names(&mut self, one: Seat, other: Seat) {
        let Some((ours, theirs)) = self.call(one).zip(self.call(other)).filter(|(a, b)| a != b) else {
            return;
        };
        let pair = Pair {
            ring: self.place(one).0,
            ranks: [one.rank, other.rank],
            traffic: *self.calls.traffic(ours),
        };
        self.swaps.note(pair, [ours, theirs], self.calls);
    }

    fn swapped(&self) -> Option<Error> {
        let (Pair { ring, ranks, .. }, meetings) = self.swaps.find()?;
        let mut message = format!("ranks disagree on the order of variables on ring {}", self.rings[ring].id);
        for meeting in meetings {
            for (side, verb) in ["", "meets "].into_iter().enumerate() {
                let (site, name) = (self.calls.site(meeting.calls[side]), meeting.names[side]);
                let _ = write!(message, "\n  --> {verb}rank {}, {site}", ranks[side]);
                if site.variable.as_deref() != Some(name) {
                    let _ = write!(message, ", where it holds `{}`", printable(name));
                }
            }
        }
        Some(Error::new(ErrorKind::Mismatch, message))
    }

    fn compare_shards(&mut self, seats: &[Seat]) -> Result<()> {
        let calls = self.calls;
        let shard = |&seat: &Seat| calls.detail(self.call(seat)?).shard.map(|shard| (shard, (seat, shard)));
        let Some((misfit, sides)) = seats.iter().map(shard).collect::<Option<_>>().and_then(shards::misfit)
        else {
            return Ok(());
        };
        let first = sides[0].0;
        let verdict = match misfit {
            Misfit::Overlap => Err("overlap"),
            Misfit::Gap if seats.len() == self.ranks.len() => Err("leave a gap"),
            Misfit::Gap => Ok("the embedding shards that it sums leave a gap, which other ranks may fill"),
            Misfit::UnknownSize => Ok("the sizes of the embedding shards that it sums are not known"),
        };
        let reason = verdict.map_err(|fault| {
            let [one, other] = sides.map(|(seat, shard)| format!("{}, from {shard}", self.describe(seat)));
            let ring = self.rings[self.place(first).0].id;
            error!(Mismatch, "the embedding shards that ring {ring} sums {fault}{one}{other}")
        })?;
        if let Some((site, _)) = self.next_call(first) {
            self.outcome.report.cannot_decide(first.rank, site, reason);
        }
        Ok(())
    }

    /// Notes it if calls that met here may not always run together.
    fn compare_guards(&mut self, seats: &[Seat]) {
        let ranks = self.ranks;
        let block = |seat: Seat| Some(&ranks[seat.rank].script.blocks[self.call(seat)?.block()?]);
        let Some((seat, first)) = seats.iter().find_map(|&seat| Some((seat, block(seat)?))) else { return };
        let Guard { scope, digest } = first.guard;
        let is_shared = match scope {
            Scope::Fixed | Scope::Job => true,
            Scope::Ring(id) => id == self.rings[self.place(seat).0].id,
            Scope::Rank => false,
        };
        let mut guards = seats.iter().map(|&seat| block(seat).map(|block| block.guard));
        if is_shared && digest.is_some() && guards.clone().all(|guard| guard == Some(first.guard)) {
            return;
        }
        let (notes, reason) = if guards.all(|guard| guard.is_none_or(|guard| guard.scope == Scope::Fixed)) {
            (&mut self.outcome.doubts, "ranks decide it differently, and agree as far as that was followed")
        } else {
            (
                &mut self.outcome.report,
                "its calls match only if the ranks' conditions agree, which they may not",
            )
        };
        notes.cannot_decide(seat.rank, &first.site, reason);
    }

    fn complete(&mut self, seats: &[Seat]) {
        self.outcome.report.calls += 1;
        if seats.len() > 1 {
            self.compare_guards(seats);
        }
        let undecided = seats
            .iter()
            .filter_map(|&seat| Some((seat.rank, self.running_call(seat)?)))
            .find(|(_, (_, traffic))| traffic.count.is_none());
        if let Some((rank, (site, traffic))) = undecided.filter(|_| seats.len() > 1) {
            let reason = if traffic.dtype.is_some() {
                "its size is dynamic"
            } else {
                "its dtype and size are not declared"
            };
            self.outcome.report.cannot_decide(rank, site, reason);
        }
        for &seat in seats.iter().rev() {
            let progress = &mut self.hosts[seat.rank].1[seat.queue];
            progress.done += 1;
            progress.has_arrived = false;
            if progress.done < progress.issued {
                self.arriving.push(seat);
            }
            self.runnable.push(seat.rank);
        }
    }

    fn compare(&self, one: Seat, other: Seat) -> Result<()> {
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
        let [first, second] = sides.map(|seat| {
            let stated =
                setting.and_then(|name| Some(format!(", {name} = {}", value(self.call(seat)?, name)?)));
            let shape = self.next_call(seat).and_then(|(_, traffic)| traffic.shape.shape(traffic.count?));
            let shape = shape.filter(|_| field == "shape").map(|shape| format!(", in shape {shape}"));
            self.describe(seat) + &stated.or(shape).unwrap_or_default()
        });
        Err(error!(
            Mismatch,
            "ranks disagree on the {field} on ring {}{first}{second}",
            self.rings[self.place(one).0].id
        ))
    }

    /// A line of a report, for the seat's next call.
    fn describe(&self, seat: Seat) -> String {
        let Some((site, traffic)) = self.next_call(seat) else { return String::new() };
        let mut line = format!("\n  --> rank {}, {site}: {}", seat.rank, traffic.kind);
        let _ = traffic.reduction.map(|reduction| write!(line, "({reduction})"));
        if traffic.kind != CallKind::Barrier {
            let count = traffic.count.map_or("a dynamic number of".to_owned(), |count| count.to_string());
            let _ = write!(line, " of {count} {}", traffic.dtype.map_or("elements", |dtype| dtype.name()));
        }
        let peer = |position: usize| {
            self.rings[self.place(seat).0].members.get(position).copied().unwrap_or(position)
        };
        let _ = traffic.member.map(|member| match traffic.kind {
            CallKind::Send => write!(line, " to rank {}", peer(member)),
            CallKind::Recv => write!(line, " from rank {}", peer(member)),
            _ => write!(line, " with root {member}"),
        });
        line
    }

    /// The position of a member that keeps the seat's running call from completing.
    fn lacked(&self, seat: Seat) -> Option<usize> {
        let (_, traffic) = self.running_call(seat)?;
        if traffic.kind.is_point_to_point() {
            return traffic.member;
        }
        let in_collective = |seat: &Option<Seat>| {
            seat.and_then(|seat| self.running_call(seat))
                .is_some_and(|(_, call)| !call.kind.is_point_to_point())
        };
        self.meetings[self.place(seat).0].seats.iter().position(|seat| !in_collective(seat))
    }

    /// Follows the waits from a stuck call, to a call that is missing or round a cycle.
    fn explain(&self, mut seat: Seat) -> Error {
        let (mut visited, mut links) = (HashMap::new(), Vec::new());
        let start = loop {
            if let Some(start) = visited.insert(seat, links.len()) {
                break start;
            }
            let (number, _) = self.place(seat);
            let (ring, position) = (&self.rings[number], self.lacked(seat).unwrap_or(0));
            let Some(&rank) = ring.members.get(position) else {
                return error!(Invalid, "ring {} has no position {position}{}", ring.id, self.describe(seat));
            };
            let peer = self.meetings[number].seats[position].filter(|&peer| self.next_call(peer).is_some());
            let Some(next) =
                peer.and_then(|peer| self.running_call(peer).map(|_| peer).or_else(|| self.awaited(rank)))
            else {
                return error!(
                    Mismatch,
                    "a call on ring {} is missing{}\n  --> rank {rank} makes no more calls on that ring",
                    ring.id,
                    self.describe(seat)
                );
            };
            links.push(format!("{} on ring {}, waits for rank {rank}", self.describe(seat), ring.id));
            seat = next;
        };
        let cycle = &links[start..];
        let more = cycle
            .len()
            .checked_sub(LINKS_SHOWN + 1)
            .map(|rest| format!("\n  and {} more", rest + 1))
            .unwrap_or_default();
        let shown: String = cycle.iter().take(LINKS_SHOWN).map(String::as_str).collect();
        Error::new(ErrorKind::Deadlock, format!("deadlock: ranks wait for each other{shown}{more}"))
    }
}
