//! Rank 0's side: it gathers and checks the ranks, sorts them into hosts, and has the hosts linked.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use super::authentication::Gate;
use super::connection::{Deadline, Wire, readable};
use super::messages::{Hello, Order, Reply};
use super::{Arrival, GRACE, disagreement};
use crate::bootstrap::RankConfig;
use crate::bootstrap::rank_config::TOKEN_VARIABLE;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::monitor::{Hosts, MAX_HOST_RANKS, RankSet, interrupt};

struct Guest {
    hello: Hello,
    wire: Wire,
}

struct Chair {
    own: Hello,
    guests: BTreeMap<usize, Guest>,
    /// The earliest of any rank's, so that every rank learns who is missing by its own deadline.
    deadline: Deadline,
    /// The timeout that it came from.
    timeout: Duration,
}

pub(super) fn preside(gate: Gate, own: Hello, deadline: Deadline) -> Result<Arrival> {
    let mut chair = Chair { own, guests: BTreeMap::new(), deadline, timeout: deadline.length };
    chair.gather(gate)?;
    chair.arrange().inspect_err(|cause| chair.dismiss(cause))
}

impl Chair {
    fn dismiss(&self, cause: &Error) {
        self.guests.values().for_each(|guest| guest.wire.send(&Order::Fail(cause.clone())));
    }

    /// Closes the gate once all have come, or once those who are expected know why the job fails.
    fn gather(&mut self, mut gate: Gate) -> Result<()> {
        let mut refused = Vec::new();
        let Err(cause) = self.seat_all(&mut gate, &mut refused) else { return Ok(()) };
        self.dismiss(&cause);
        let grace = Deadline::new(GRACE.min(self.deadline.rest()));
        let (mut told, mut expected) = (self.guests.keys().copied().collect::<BTreeSet<_>>(), self.own.size);
        told.insert(0);
        loop {
            for (hello, wire) in refused {
                wire.send(&Order::Fail(cause.clone()));
                told.insert(hello.rank);
                expected = expected.max(hello.size);
            }
            // After any other failure, a latecomer may belong to the launcher's next attempt.
            if cause.kind() != ErrorKind::Mismatch || told.len() >= expected || grace.has_passed() {
                return Err(cause);
            }
            refused = gate.admit()?;
        }
    }

    fn seat_all(&mut self, gate: &mut Gate, refused: &mut Vec<(Hello, Wire)>) -> Result<()> {
        while self.guests.len() + 1 < self.own.size {
            self.hear(Duration::ZERO)?;
            if self.deadline.has_passed() {
                let missing = (1..self.own.size).filter(|rank| !self.guests.contains_key(rank));
                let hint = match gate.wrong_tokens {
                    0 => String::new(),
                    count => format!("; callers turned away for a wrong {TOKEN_VARIABLE}: {count}"),
                };
                return Err(self.late(missing.collect(), &format!("start the job{hint}")));
            }
            let mut objection = None;
            for (hello, wire) in gate.admit::<Hello>()? {
                objection = objection.or_else(|| self.objection(&hello));
                if objection.is_some() {
                    refused.push((hello, wire));
                    continue;
                }
                let [timeout, rest] = hello.patience;
                if rest < self.deadline.rest() {
                    (self.timeout, self.deadline) = (timeout, Deadline::new(rest));
                }
                self.guests.insert(hello.rank, Guest { hello, wire });
            }
            objection.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    fn late(&self, missing: RankSet, action: &str) -> Error {
        error!(Timeout, "timed out after {:?}: rank 0 waits for {missing} to {action}", self.timeout)
    }

    fn hello(&self, rank: usize) -> Option<&Hello> {
        if rank == 0 { Some(&self.own) } else { self.guests.get(&rank).map(|guest| &guest.hello) }
    }

    fn objection(&self, hello: &Hello) -> Option<Error> {
        let count = |hello: &Hello| [("the rank count".to_owned(), hello.size.to_string())];
        let Hello { rank, process, .. } = hello;
        disagreement((0, &count(&self.own)), (*rank, &count(hello)))
            .or_else(|| disagreement((0, &self.own.settings), (*rank, &hello.settings)))
            .or_else(|| (*rank >= hello.size).then(|| error!(Mismatch, "the job has no rank {rank}")))
            .or_else(|| {
                let first = &self.hello(*rank)?.process;
                Some(error!(Mismatch, "two processes are rank {rank} of the job: {first}, and {process}"))
            })
    }

    /// Returns the replies that have come. A rank that has gone is an error.
    fn hear(&mut self, patience: Duration) -> Result<Vec<(usize, u16)>> {
        interrupt::check(0)?;
        let ready = readable(self.guests.values().map(|guest| guest.wire.stream.as_fd()), patience);
        let mut replies = Vec::new();
        for ((&rank, guest), _) in self.guests.iter_mut().zip(ready).filter(|(_, is_ready)| *is_ready) {
            match guest.wire.try_receive() {
                Ok(Some(Reply(reply))) => {
                    replies.push((rank, reply.map_err(|cause| cause.within(format_args!("rank {rank}")))?));
                }
                Ok(None) => {}
                Err(_) => return Err(error!(PeerLost, "rank {rank} died or gave up while the job starts")),
            }
        }
        Ok(replies)
    }

    /// Gives each of `ranks` the order made for its index, and returns their replies in that order.
    fn ask(&mut self, ranks: &[usize], order: impl Fn(usize) -> Order) -> Result<Vec<u16>> {
        ranks.iter().enumerate().for_each(|(index, rank)| self.guests[rank].wire.send(&order(index)));
        let mut replies = BTreeMap::new();
        loop {
            let missing: RankSet = ranks.iter().copied().filter(|rank| !replies.contains_key(rank)).collect();
            if missing.is_empty() {
                return Ok(ranks.iter().map(|rank| replies[rank]).collect());
            } else if self.deadline.has_passed() {
                return Err(self.late(missing, "link to the other hosts"));
            }
            replies.extend(self.hear(self.deadline.rest().min(interrupt::CHECK_EVERY))?);
        }
    }

    /// Each rank's host, and the first rank of each host but host 0.
    fn sort_into_hosts(&self) -> Result<(Vec<u16>, Vec<usize>)> {
        let mut machines = BTreeMap::from([(self.own.machine, (0, 1))]);
        let (mut of_rank, mut leaders) = (vec![0], Vec::new());
        for (&rank, Guest { hello, .. }) in &self.guests {
            let (host, count) = machines.entry(hello.machine).or_insert_with(|| {
                leaders.push(rank);
                (leaders.len() as u16, 0)
            });
            *count += 1;
            ensure!(
                *count <= MAX_HOST_RANKS,
                "a host has at most {MAX_HOST_RANKS} ranks, and rank {rank} ({}) is one more",
                hello.process
            );
            of_rank.push(*host);
        }
        Ok((of_rank, leaders))
    }

    /// Where each host is reached. One that came over loopback is a container on rank 0's network.
    fn addresses(&self, leaders: &[usize]) -> Vec<IpAddr> {
        let guests = || leaders.iter().map(|rank| &self.guests[rank]);
        let near_ends =
            guests().filter_map(|guest| Some(guest.wire.stream.local_addr().ok()?.ip().to_canonical()));
        let own = near_ends.min_by_key(IpAddr::is_loopback).unwrap_or(Ipv4Addr::LOCALHOST.into());
        let far_ends = guests().map(|guest| guest.hello.address.filter(|address| !address.is_loopback()));
        [own].into_iter().chain(far_ends.map(|address| address.unwrap_or(own))).collect()
    }

    fn arrange(&mut self) -> Result<Arrival> {
        let (session, (of_rank, leaders)) = (RankConfig::new_job()?, self.sort_into_hosts()?);
        let addresses = self.addresses(&leaders);
        // Host 0's links are the connections that it has, and the last host only calls.
        let listeners = &leaders[..leaders.len().saturating_sub(1)];
        let ports = self.ask(listeners, |index| Order::Listen { address: addresses[index + 1] })?;
        let sockets = addresses[1..].iter().zip(ports).map(|(&address, port)| SocketAddr::new(address, port));
        let doors: Vec<_> = leaders.iter().copied().zip(sockets).collect();
        self.ask(&leaders, |index| Order::Link {
            session: session.clone(),
            earlier: doors[..index].to_vec(),
            hosts: addresses.len(),
        })?;
        let mut links = Vec::new();
        for (rank, Guest { wire, .. }) in std::mem::take(&mut self.guests) {
            let host = usize::from(of_rank[rank]);
            wire.send(&Order::Start {
                session: session.clone(),
                of_rank: of_rank.clone(),
                address: addresses[host],
            });
            if host > 0 && leaders[host - 1] == rank {
                links.push((host, wire.into_stream()));
            }
        }
        Ok(Arrival::new(&session, 0, Hosts::new(of_rank, addresses[0]), links))
    }
}
