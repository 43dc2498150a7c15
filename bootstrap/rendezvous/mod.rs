//! Start-up across hosts: who shares a host with whom, and a link between every two hosts.
//!
//! Every rank calls rank 0 over TCP. Rank 0 checks that the ranks agree, sorts them into hosts, and
//! has each host's first rank call the others. It lets no rank go before all links stand, so every
//! rank hears of any failure. After that no port stays open.

mod authentication;
mod client;
mod connection;
mod messages;
pub(super) mod pmi;
mod server;
mod torch;

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use authentication::{Gate, Key, Rebuff, knock, listen, listen_anywhere};
use connection::{Deadline, Wire};
use messages::Hello;
pub(crate) use messages::machine;

use super::rank_config::RendezvousAddress;
use super::{Endpoint, RankConfig};
use crate::error::{Error, Result, ensure, error};
use crate::monitor::{Hosts, MAX_HOST_RANKS, interrupt};

/// How long rank 0 waits for its port to be freed, or stays to tell latecomers why the job was
/// refused, and how long past its deadline a rank listens for rank 0's explanation.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Arrival {
    /// Names this host's share of the job, and nothing else on the host.
    pub(crate) job: String,
    pub(crate) hosts: Hosts,
    /// On a host's first rank, an authenticated, blocking stream to each other host, in their order.
    pub(crate) links: Vec<(usize, TcpStream)>,
}

impl Arrival {
    fn new(session: &str, rank: usize, hosts: Hosts, links: Vec<(usize, TcpStream)>) -> Self {
        Self { job: format!("{session}/{}", hosts.of(rank)), hosts, links }
    }
}

/// Returns once all ranks have come and agree on `settings`, or at once, having opened no port, if
/// they are known to be on this host.
pub(crate) fn meet(seat: &RankConfig, settings: &[(String, String)], timeout: Duration) -> Result<Arrival> {
    let deadline = Deadline::new(timeout);
    let meeting = || Hello::new(seat, settings, deadline).map(|hello| Meeting { seat, hello, deadline });
    match &seat.rendezvous {
        RendezvousAddress::ThisHost => {
            let size = seat.size;
            ensure!(size <= MAX_HOST_RANKS, "a host has at most {MAX_HOST_RANKS} ranks, not {size}");
            Ok(Arrival { job: seat.job.clone(), hosts: Hosts::one(size), links: Vec::new() })
        }
        RendezvousAddress::Address(endpoint) => meeting()?.at(endpoint, Key::new(seat, "")),
        RendezvousAddress::TorchStore(store) => meeting()?.through_torch(store),
        RendezvousAddress::Pmi(socket, host) => match pmi::locate(*socket, host, seat.rank, deadline)? {
            (_, job, Some(listener)) => meeting()?.preside(listener, Key::new(seat, &job)),
            (endpoint, job, None) => meeting()?.at(&endpoint, Key::new(seat, &job)),
        },
    }
}

/// Names the first setting in which two ranks differ.
pub(super) fn disagreement(
    (rank, ours): (usize, &[(String, String)]),
    (other, theirs): (usize, &[(String, String)]),
) -> Option<Error> {
    let ((name, ours), (_, theirs)) = ours.iter().zip(theirs).find(|(ours, theirs)| ours != theirs)?;
    Some(error!(Mismatch, "ranks disagree on {name}: rank {rank} has {ours}, but rank {other} has {theirs}"))
}

struct Meeting<'a> {
    seat: &'a RankConfig,
    hello: Hello,
    deadline: Deadline,
}

impl Meeting<'_> {
    fn preside(self, listener: TcpListener, key: Key) -> Result<Arrival> {
        server::preside(Gate::new(listener, key, self.seat.size - 1), self.hello, self.deadline)
    }

    fn attend(self, chair: Wire) -> Result<Arrival> {
        client::attend(self.seat, chair, self.hello, self.deadline)
    }

    fn at(self, endpoint: &Endpoint, key: Key) -> Result<Arrival> {
        if self.seat.rank > 0 {
            let deadline = self.deadline;
            return self
                .seek(|| Ok(knock(endpoint, &key, deadline).map_err(|rebuff| Miss::at(endpoint, rebuff))));
        }
        let grace = Deadline::new(GRACE.min(self.deadline.rest()));
        loop {
            match listen(endpoint) {
                Ok(listener) => return self.preside(listener, key),
                Err(cause) if cause.kind() == ErrorKind::AddrInUse => {}
                Err(cause) => return Err(Error::io(format_args!("listen at {endpoint}"), cause)),
            }
            let holder = match knock(endpoint, &key, grace) {
                // The job has another rank 0, which will tell every rank so.
                Ok(chair) => return self.attend(chair),
                Err(Rebuff::Unreachable(_)) => Rebuff::OtherProgram,
                Err(rebuff) => rebuff,
            };
            if grace.has_passed() {
                return Err(error!(Io, "rank 0 cannot listen at {endpoint}, {holder}"));
            }
            grace.pause();
        }
    }

    /// The store outlives a restart, so what it says counts only if rank 0 knows the nonce beside it.
    fn through_torch(self, store: &Endpoint) -> Result<Arrival> {
        let (seat, deadline) = (self.seat, self.deadline);
        let mut slot = torch::Slot::open(store, &seat.job, deadline)?;
        if seat.rank == 0 {
            let ((listener, port), nonce) = (listen_anywhere(&store.host)?, RankConfig::new_job()?);
            slot.set(&format!("{port} {nonce}"))?;
            return self.preside(listener, Key::new(seat, &nonce));
        }
        self.seek(|| {
            let notice = slot.get()?.unwrap_or_default();
            let Some((Ok(port), nonce)) = notice.split_once(' ').map(|(port, nonce)| (port.parse(), nonce))
            else {
                return Ok(Err(Miss::Yet(format!("to put its address in torchrun's store at {store}"))));
            };
            let endpoint = Endpoint::new(&store.host, port);
            Ok(knock(&endpoint, &Key::new(seat, nonce), deadline).map_err(|rebuff| {
                match Miss::at(&endpoint, rebuff) {
                    Miss::Yet(place) => Miss::Yet(format!(
                        "{place}; that address, from torchrun's store, may be stale after a restart"
                    )),
                    refused => refused,
                }
            }))
        })
    }

    /// Makes attempts to reach rank 0 until the deadline: it may be late, or its port not yet freed.
    fn seek(self, mut attempt: impl FnMut() -> Result<Result<Wire, Miss>>) -> Result<Arrival> {
        let (rank, timeout) = (self.seat.rank, self.deadline.length);
        loop {
            interrupt::check(rank)?;
            match attempt()? {
                Ok(chair) => return self.attend(chair),
                Err(Miss::Refused(place)) => {
                    return Err(error!(Mismatch, "rank {rank} cannot join rank 0 {place}"));
                }
                Err(Miss::Yet(place)) if self.deadline.has_passed() => {
                    return Err(error!(
                        Timeout,
                        "timed out after {timeout:?}: rank {rank} waits for rank 0 {place}"
                    ));
                }
                Err(Miss::Yet(_)) => self.deadline.pause(),
            }
        }
    }
}

/// A failed attempt to reach rank 0, with words that complete "... rank 0 ...".
enum Miss {
    Yet(String),
    Refused(String),
}

impl Miss {
    fn at(endpoint: &Endpoint, rebuff: Rebuff) -> Self {
        let place = format!("at {endpoint}, {rebuff}");
        if matches!(rebuff, Rebuff::OtherToken) { Self::Refused(place) } else { Self::Yet(place) }
    }
}
