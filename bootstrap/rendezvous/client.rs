//! The side of every rank but 0: it reports, and does as rank 0 says.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::Duration;

use super::authentication::{Gate, Key, knock, listen_anywhere};
use super::connection::{Deadline, Wire, readable};
use super::messages::{FromHost, Hello, Order, Reply};
use super::{Arrival, GRACE};
use crate::bootstrap::{Endpoint, RankConfig};
use crate::error::{Result, error};
use crate::monitor::{Hosts, interrupt};

/// The most that calling a host which is known to listen may take.
const CALL: Duration = Duration::from_secs(30);

struct Guest<'a> {
    seat: &'a RankConfig,
    chair: Wire,
    /// Later than rank 0's, which has more to say about who is missing.
    deadline: Deadline,
    listener: Option<TcpListener>,
    /// To the hosts from 1 on.
    links: BTreeMap<usize, Wire>,
}

/// `chair` leads to rank 0, through its gate.
pub(super) fn attend(
    seat: &RankConfig,
    chair: Wire,
    mut hello: Hello,
    deadline: Deadline,
) -> Result<Arrival> {
    hello.address = chair.stream.local_addr().ok().map(|address| address.ip().to_canonical());
    hello.patience[1] = deadline.rest();
    chair.send(&hello);
    let (rank, timeout) = (seat.rank, deadline.length);
    let deadline = Deadline::new(deadline.rest().saturating_add(GRACE));
    let mut guest = Guest { seat, chair, deadline, listener: None, links: BTreeMap::new() };
    loop {
        interrupt::check(rank)?;
        let reply = match guest.chair.receive(deadline.rest().min(interrupt::CHECK_EVERY)) {
            Ok(Order::Listen { address }) => listen_anywhere(&address.to_string()).map(|(listener, port)| {
                guest.listener = Some(listener);
                port
            }),
            Ok(Order::Link { session, earlier, hosts }) => {
                guest.link(&Key::new(seat, &session), &earlier, hosts).map(|()| 0)
            }
            Ok(Order::Start { session, of_rank, address }) if of_rank.len() == seat.size => {
                return Ok(guest.arrive(&session, Hosts::new(of_rank, address)));
            }
            Ok(Order::Fail(cause)) => return Err(cause),
            Err(cause) if cause.kind() == ErrorKind::TimedOut && !deadline.has_passed() => continue,
            Err(cause) if cause.kind() == ErrorKind::TimedOut => {
                return Err(error!(
                    Timeout,
                    "timed out after {timeout:?}: rank {rank} waits for rank 0 to start the job, which is \
                     stopped or cut off"
                ));
            }
            _ => {
                return Err(error!(
                    PeerLost,
                    "rank 0 died, gave up or went on without rank {rank}, which waits for it to start the job"
                ));
            }
        };
        guest.chair.send(&Reply(reply));
    }
}

impl Guest<'_> {
    /// While hosts link, rank 0 speaks only to say that the job has failed.
    fn is_interrupted(&self) -> bool {
        readable([self.chair.stream.as_fd()], Duration::ZERO)[0]
    }

    fn link(&mut self, key: &Key, earlier: &[(usize, SocketAddr)], hosts: usize) -> Result<()> {
        let own = earlier.len() + 1;
        for (host, &(rank, address)) in (1..).zip(earlier) {
            let endpoint = Endpoint::new(&address.ip().to_string(), address.port());
            // The failure must reach rank 0 before its deadline.
            let deadline = Deadline::new(CALL.min(self.deadline.rest().saturating_sub(GRACE) / 2));
            let wire = loop {
                match knock(&endpoint, key, deadline) {
                    Ok(wire) => break wire,
                    Err(rebuff) if deadline.has_passed() || self.is_interrupted() => {
                        return Err(error!(
                            Io,
                            "cannot link to the host of rank {rank} at {endpoint}, {rebuff}"
                        ));
                    }
                    Err(_) => deadline.pause(),
                }
            };
            wire.send(&FromHost(own));
            self.links.insert(host, wire);
        }
        let Some(listener) = self.listener.take() else { return Ok(()) };
        let mut gate = Gate::new(listener, key.clone(), hosts);
        while self.links.len() + 2 < hosts {
            if self.deadline.has_passed() || self.is_interrupted() {
                return Err(error!(Timeout, "not all hosts have linked to this one"));
            }
            let callers = gate.admit()?.into_iter().map(|(FromHost(host), wire)| (host, wire));
            self.links.extend(callers.filter(|(host, _)| (own + 1..hosts).contains(host)));
        }
        Ok(())
    }

    fn arrive(mut self, session: &str, hosts: Hosts) -> Arrival {
        let rank = self.seat.rank;
        if hosts.leader_of(rank) == rank {
            self.links.insert(0, self.chair);
        }
        let links = self.links.into_iter().map(|(host, wire)| (host, wire.into_stream())).collect();
        Arrival::new(session, rank, hosts, links)
    }
}
