//! Start-up across hosts: who shares a host with whom, and a link between every two hosts.
//!
//! One rank is the server, usually rank 0. It checks that the ranks agree, sorts them into hosts, and
//! has each host's first rank connect to the others. It lets no rank go before all links stand, so
//! every rank learns of any failure. After that no port stays open.
//!
//! The same user's ranks on the server's machine come over a Unix socket. Any other comes over TCP and
//! must know a secret. The `via_*` modules are the ways of finding the server and that secret.

mod authentication;
mod client;
mod connection;
mod listener;
mod messages;
pub(super) mod pmi;
mod server;
mod token_file;
mod torchrun_store;
mod via_endpoint;
mod via_ring_id;
mod via_store;

use std::collections::BTreeMap;
use std::time::Duration;

use authentication::ConnectError;
pub(super) use connection::readable;
use connection::{Connection, Deadline};
pub(super) use listener::reserve_port;
use torchrun_store::TorchrunStore;

use super::RankConfig;
use super::rank_config::RendezvousAddress;
use crate::error::{Error, Result, ensure, error};
use crate::monitor::{CloseOnFork, Hosts, MAX_HOST_RANKS, StartNotice, interrupt};

/// How long the server waits for its port to be freed, or stays to tell latecomers why the job was
/// refused, and how long past its deadline a client waits for the server's explanation.
pub(super) const GRACE: Duration = Duration::from_secs(2);

/// What a rank knows after the rendezvous.
pub(crate) struct Topology {
    /// Names this host's share of the job, and nothing else on the host.
    pub(crate) job: String,
    pub(crate) hosts: Hosts,
    /// On a host's first rank, an authenticated, blocking stream to each other host, in their order.
    pub(crate) links: Vec<(usize, CloseOnFork)>,
}

impl Topology {
    fn new(session: &str, rank: usize, hosts: Hosts, links: BTreeMap<usize, Connection>) -> Self {
        let links = links.into_iter().map(|(host, link)| (host, link.into_socket())).collect();
        Self { job: format!("{session}/{}", hosts.of(rank)), hosts, links }
    }
}

/// Returns once all ranks have come and agree on `settings`, or at once if they are known to be on
/// this host.
pub(crate) fn rendezvous(
    config: &RankConfig,
    settings: &[(String, String)],
    timeout: Duration,
) -> Result<Topology> {
    let rendezvous = Rendezvous { config, settings, deadline: Deadline::new(timeout) };
    match &config.rendezvous {
        RendezvousAddress::ThisHost => {
            let size = config.size;
            ensure!(size <= MAX_HOST_RANKS, "a host has at most {MAX_HOST_RANKS} ranks, not {size}");
            Ok(Topology { job: config.job.clone(), hosts: Hosts::one(size), links: Vec::new() })
        }
        RendezvousAddress::Endpoint(endpoint) => rendezvous.via_endpoint(endpoint),
        RendezvousAddress::TorchrunStore(endpoint) => {
            let store = TorchrunStore::connect(endpoint, rendezvous.deadline)?;
            rendezvous.via_store(
                &store,
                &format!("torchrun's store at {endpoint}"),
                Some(&endpoint.host),
                None,
            )
        }
        RendezvousAddress::FrameworkStore { store, host, master } => {
            rendezvous.via_store(&**store, "the framework's store", host.as_deref(), master.as_ref())
        }
        RendezvousAddress::Pmi(pmi, host) => rendezvous.via_pmi(pmi, host),
        RendezvousAddress::RingId(id) => rendezvous.via_ring_id(id),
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

/// One rank's part in the rendezvous.
struct Rendezvous<'a> {
    config: &'a RankConfig,
    settings: &'a [(String, String)],
    deadline: Deadline,
}

/// The outcome of one attempt to reach the server. The text completes "... waits for rank 0 ...".
enum Attempt {
    Connected(Connection),
    Retry(String),
    Refused(String),
}

impl Attempt {
    /// `place` is such as "at node0:29500".
    fn new(place: impl std::fmt::Display, outcome: Result<Connection, ConnectError>) -> Self {
        match outcome {
            Ok(server) => Self::Connected(server),
            Err(cause @ ConnectError::WrongSecret(_)) => Self::Refused(format!("{place}, {cause}")),
            Err(cause) => Self::Retry(format!("{place}, {cause}")),
        }
    }
}

impl Rendezvous<'_> {
    fn server_name(&self) -> &'static str {
        match self.config.rendezvous {
            RendezvousAddress::RingId(_) => "the rank on the host that made the ring's id",
            _ => "rank 0",
        }
    }

    fn timed_out(&self, detail: &str) -> Error {
        let (timeout, rank, server) = (self.deadline.timeout, self.config.rank, self.server_name());
        error!(Timeout, "timed out after {timeout:?}: rank {rank} waits for {server} {detail}")
    }

    /// Tries to reach the server until the deadline, since it may be late, and then takes part.
    fn find_server(&self, mut attempt: impl FnMut() -> Result<Attempt>) -> Result<Topology> {
        let (rank, mut notice) = (self.config.rank, StartNotice::new(self.config.rank));
        loop {
            interrupt::check(rank)?;
            match attempt()? {
                Attempt::Connected(server) => return self.run_client(server),
                Attempt::Refused(detail) => {
                    return Err(error!(Mismatch, "rank {rank} cannot join {} {detail}", self.server_name()));
                }
                Attempt::Retry(detail) if self.deadline.has_passed() => return Err(self.timed_out(&detail)),
                Attempt::Retry(detail) => {
                    // All other ranks wait alike.
                    if rank == 1 {
                        notice.check(|| format!("{} {detail}", self.server_name()));
                    }
                    self.deadline.back_off();
                }
            }
        }
    }
}
