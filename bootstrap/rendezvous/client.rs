//! The rendezvous client: every rank but the server reports to it, and follows its commands.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use super::authentication::{ConnectError, Key};
use super::connection::{Connection, Deadline, readable};
use super::listener::{Listener, allow_connections};
use super::messages::{Command, FromHost, Hello, HostAddress, RankInfo, Reply};
use super::{GRACE, Rendezvous, Topology};
use crate::bootstrap::Endpoint;
use crate::bootstrap::host::other_version;
use crate::error::{Result, error};
use crate::monitor::{Hosts, interrupt};

/// The most that connecting to a host which is known to listen may take.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

struct Client {
    server: Connection,
    /// Later than the server's, which has more to say about who is missing.
    deadline: Deadline,
    /// For the later hosts.
    listener: Listener,
    /// By host.
    links: BTreeMap<usize, Connection>,
}

impl Rendezvous<'_> {
    /// Takes part over an authenticated connection to the server.
    pub(super) fn run_client(&self, server: Connection) -> Result<Topology> {
        let (config, rank, server_name) = (self.config, self.config.rank, self.server_name());
        let lost = || {
            error!(
                PeerLost,
                "{server_name} died, gave up or went on without rank {rank}, which waits for it to start the job"
            )
        };
        self.send_hello(&server);
        let deadline = Deadline::new(self.deadline.remaining().saturating_add(GRACE));
        let mut client = Client { server, deadline, listener: Listener::default(), links: BTreeMap::new() };
        loop {
            interrupt::check(rank)?;
            let reply = match client.server.receive(deadline.remaining().min(interrupt::CHECK_EVERY)) {
                Ok(Command::Fail(cause)) => return Err(cause),
                Ok(Command::Reconnect { address, secret }) => {
                    let reconnected = Key::of_fresh(config, &secret).connect(&address.into(), deadline);
                    client.server = reconnected.map_err(|_| lost())?;
                    self.send_hello(&client.server);
                    continue;
                }
                Ok(Command::Listen { address, secret }) => {
                    let (endpoint, key) =
                        (SocketAddr::new(address, 0).into(), Key::of_fresh(config, &secret));
                    client.listener.open_port(&endpoint, &key).map(|opened| opened.port)
                }
                Ok(Command::Connect { secret, host, earlier, later }) => {
                    client.link(&Key::of_fresh(config, &secret), host, &earlier, later).map(|()| 0)
                }
                Ok(Command::Start { session, host_of_rank, address, link })
                    if host_of_rank.len() == config.size =>
                {
                    client.links.extend(link.map(|host| (host, client.server)));
                    return Ok(Topology::new(
                        &session,
                        rank,
                        Hosts::new(host_of_rank, address),
                        client.links,
                    ));
                }
                Err(cause) if cause.kind() == ErrorKind::TimedOut && !deadline.has_passed() => continue,
                Err(cause) if cause.kind() == ErrorKind::TimedOut => {
                    return Err(self.timed_out("to start the job, which is stopped or cut off"));
                }
                _ => return Err(lost()),
            };
            client.server.send(&Reply(reply));
        }
    }

    fn send_hello(&self, server: &Connection) {
        let own = server.local_address.filter(|address| !address.is_loopback());
        let addresses = own.into_iter().chain(own.into_iter().flat_map(other_version)).collect();
        let info = postcard::to_stdvec(&RankInfo::new(self.config, addresses, self.deadline));
        let (rank, size, settings) = (self.config.rank, self.config.size, self.settings.to_vec());
        server.send(&Hello { rank, size, settings, info: info.unwrap_or_default() });
    }
}

impl Client {
    /// While a client connects, the server sends only that the job has failed.
    fn has_failed(&self) -> bool {
        readable([self.server.as_fd()], Duration::ZERO)[0]
    }

    fn connect(&self, endpoint: &Endpoint, key: &Key) -> Result<Connection, ConnectError> {
        // A failure must reach the server before its deadline.
        let deadline =
            Deadline::new(CONNECT_TIMEOUT.min(self.deadline.remaining().saturating_sub(GRACE) / 2));
        loop {
            match key.connect(endpoint, deadline) {
                Err(_) if !deadline.has_passed() && !self.has_failed() => deadline.back_off(),
                outcome => return outcome,
            }
        }
    }

    fn link(&mut self, key: &Key, own: usize, earlier: &[HostAddress], later: usize) -> Result<()> {
        allow_connections(earlier.len() + later);
        for &HostAddress { host, leader, address } in earlier {
            let link = self.connect(&address.into(), key).map_err(|cause| {
                error!(Io, "cannot link to the host of rank {leader} at {address}, {cause}")
            })?;
            link.send(&FromHost(own));
            self.links.insert(host, link);
        }
        let mut listener = std::mem::take(&mut self.listener);
        while let missing @ 1.. = (earlier.len() + later).saturating_sub(self.links.len()) {
            if self.deadline.has_passed() || self.has_failed() {
                return Err(error!(Timeout, "not all hosts have linked to this one"));
            }
            let accepted = listener.accept(missing)?.into_iter().map(|(FromHost(host), link)| (host, link));
            self.links.extend(accepted.filter(|&(host, _)| host > own));
        }
        Ok(())
    }
}
