//! Steps all ranks' scripts together, in time linear in their length.

use std::collections::HashMap;
use std::fmt::Write;

use super::rings::Ring;
use super::script::Instruction;
use super::{RankScript, VerifierReport};
use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::site::Site;
use crate::monitor::CallKind;
use crate::ops::Traffic;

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
}

struct Simulation<'a> {
    ranks: &'a [RankScript],
    rings: &'a [Ring],
    report: &'a mut VerifierReport,
    meetings: Vec<Meeting>,
    /// For each rank, its next instruction and its queues' progress.
    hosts: Vec<(usize, Vec<Progress>)>,
    /// Ranks that may be able to go on, and queues whose first call has yet to look for its peers.
    runnable: Vec<usize>,
    arriving: Vec<Seat>,
}

pub(super) fn run(ranks: &[RankScript], rings: &[Ring], report: &mut VerifierReport) -> Result<()> {
    let meeting =
        |ring: &Ring| Meeting { seats: vec![None; ring.members.len()], arrived: Vec::new(), witness: None };
    let mut meetings: Vec<_> = rings.iter().map(meeting).collect();
    for (rank, script) in ranks.iter().enumerate() {
        for (queue, &(ring, position)) in script.seats.iter().enumerate() {
            meetings[ring].seats[position] = Some(Seat { rank, queue });
        }
    }
    let hosts = ranks.iter().map(|script| (0, vec![Progress::default(); script.seats.len()])).collect();
    let runnable = (0..ranks.len()).rev().collect();
    let mut simulation = Simulation { ranks, rings, report, meetings, hosts, runnable, arriving: Vec::new() };
    loop {
        if let Some(seat) = simulation.arriving.pop() {
            simulation.arrive(seat)?;
        } else if let Some(rank) = simulation.runnable.pop() {
            simulation.advance_host(rank);
        } else {
            let stuck = (0..ranks.len()).find_map(|rank| simulation.awaited(rank));
            return stuck.map_or(Ok(()), |seat| Err(simulation.explain(seat)));
        }
    }
}

impl<'a> Simulation<'a> {
    fn progress(&self, seat: Seat) -> Progress {
        self.hosts[seat.rank].1[seat.queue]
    }

    /// The seat's next call, whether or not it has been issued.
    fn next_call(&self, seat: Seat) -> Option<(&'a Site, &'a Traffic)> {
        let (site, traffic) =
            self.ranks[seat.rank].script.queues[seat.queue].calls.get(self.progress(seat).done as usize)?;
        Some((site, traffic))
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
                Instruction::Issue { queue, up_to } => {
                    let progress = &mut queues[queue as usize];
                    if progress.done == progress.issued && up_to > progress.issued {
                        self.arriving.push(Seat { rank, queue: queue as usize });
                    }
                    progress.issued = up_to;
                }
                Instruction::Await { queue, up_to } if queues[queue as usize].done < up_to => return,
                Instruction::Await { .. } => {}
            }
            *next += 1;
        }
    }

    /// The queue that a rank's host is blocked on.
    fn awaited(&self, rank: usize) -> Option<Seat> {
        let (Instruction::Await { queue, .. } | Instruction::Issue { queue, .. }) =
            self.ranks[rank].script.host.get(self.hosts[rank].0)?;
        Some(Seat { rank, queue: *queue as usize })
    }

    fn arrive(&mut self, seat: Seat) -> Result<()> {
        let Some((_, traffic)) = self.running_call(seat) else { return Ok(()) };
        self.hosts[seat.rank].1[seat.queue].has_arrived = true;
        let (ring, _) = self.place(seat);
        if traffic.kind.is_point_to_point() {
            // A peer that has yet to arrive makes the match when it does.
            let peer = self.peer_in_transfer(seat, traffic).filter(|&peer| self.progress(peer).has_arrived);
            return peer
                .map_or(Ok(()), |peer| self.compare(seat, peer).map(|()| self.complete(&[seat, peer])));
        }
        let witness = self.meetings[ring].witness.unwrap_or(seat);
        self.compare(witness, seat)?;
        let stated = |traffic: &Traffic| (traffic.count.is_some(), traffic.dtype.is_some());
        let states_more =
            self.running_call(witness).is_some_and(|(_, known)| stated(traffic) > stated(known));
        let meeting = &mut self.meetings[ring];
        meeting.witness = Some(if states_more { seat } else { witness });
        meeting.arrived.push(seat);
        if meeting.arrived.len() == meeting.seats.len() {
            meeting.witness = None;
            let arrived = std::mem::take(&mut meeting.arrived);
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

    fn complete(&mut self, seats: &[Seat]) {
        self.report.calls += 1;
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
            self.report.cannot_decide(rank, site, reason);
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
        let Some(((_, a), (_, b))) = self.running_call(one).zip(self.running_call(other)) else {
            return Ok(());
        };
        let setting = a.setting.zip(b.setting).filter(|(a, b)| a.0 == b.0 && a.1 != b.1).map(|(a, _)| a.0);
        let fields = [
            ("operator", a.kind.counterpart() != b.kind),
            (setting.unwrap_or_default(), setting.is_some()),
            ("dtype", differ(a.dtype, b.dtype)),
            ("count", differ(a.count, b.count)),
            ("reduction", a.reduction != b.reduction),
            ("root", !a.kind.is_point_to_point() && a.member != b.member),
        ];
        let Some((field, _)) = fields.into_iter().find(|(_, differs)| *differs) else { return Ok(()) };
        let sides = if one.rank < other.rank { [one, other] } else { [other, one] };
        let [first, second] = sides.map(|seat| {
            let value = self
                .running_call(seat)
                .and_then(|(_, traffic)| traffic.setting)
                .filter(|_| setting.is_some());
            self.describe(seat)
                + &value.map(|(name, value)| format!(", {name} = {value}")).unwrap_or_default()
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
