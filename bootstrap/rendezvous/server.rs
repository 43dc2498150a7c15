//! The rendezvous server: it gathers and checks the ranks, sorts them into hosts, and has the hosts linked.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use super::authentication::Key;
use super::connection::{Connection, Deadline, readable};
use super::listener::{Listener, allow_connections};
use super::messages::{Command, Hello, HostAddress, RankInfo, Reply};
use super::{GRACE, Rendezvous, Topology, disagreement};
use crate::bootstrap::RankConfig;
use crate::bootstrap::host::other_version;
use crate::bootstrap::launchers::JOB_VARIABLE;
use crate::bootstrap::rank_config::{TOKEN_VARIABLE, random_hex};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::monitor::{Hosts, MAX_HOST_RANKS, RankSet, StartNotice, interrupt};

/// Is called again and again while ranks are missing, and may open a port for them.
pub(super) type WhileWaiting<'a> = &'a mut dyn FnMut(&mut Listener) -> Result<()>;

struct Server<'a> {
    config: &'a RankConfig,
    settings: &'a [(String, String)],
    /// By rank. The server has its own `info`, but no connection.
    info: BTreeMap<usize, RankInfo>,
    clients: BTreeMap<usize, Connection>,
    /// The earliest of any rank's, so that every rank learns who is missing by its own deadline.
    deadline: Deadline,
    /// The timeout that it came from.
    timeout: Duration,
    /// Admits ranks to the ports that they learn of from the server.
    secret: String,
    /// The port of [`Command::Reconnect`], once it is open.
    loopback_port: Option<u16>,
}

impl Rendezvous<'_> {
    pub(super) fn run_server(&self, listener: Listener, while_waiting: WhileWaiting<'_>) -> Result<Topology> {
        let Self { config, settings, deadline } = *self;
        allow_connections(config.size);
        let mut server = Server {
            config,
            settings,
            info: BTreeMap::from([(config.rank, RankInfo::new(config, Vec::new(), deadline))]),
            clients: BTreeMap::new(),
            deadline,
            timeout: deadline.timeout,
            secret: random_hex()?,
            loopback_port: None,
        };
        server.gather(listener, while_waiting)?;
        server.start().inspect_err(|cause| server.fail_all(cause))
    }
}

impl Server<'_> {
    fn fail_all(&self, cause: &Error) {
        self.clients.values().for_each(|client| client.send(&Command::Fail(cause.clone())));
    }

    /// Closes the listener once all have come, or once those who are expected know why the job fails.
    fn gather(&mut self, mut listener: Listener, while_waiting: WhileWaiting<'_>) -> Result<()> {
        let mut refused = Vec::new();
        let Err(cause) = self.accept_all(&mut listener, while_waiting, &mut refused) else { return Ok(()) };
        self.fail_all(&cause);
        let grace = Deadline::new(GRACE.min(self.deadline.remaining()));
        let (mut informed, mut expected) = (BTreeSet::from_iter(self.info.keys().copied()), self.config.size);
        loop {
            for (hello, client) in refused {
                client.send(&Command::Fail(cause.clone()));
                informed.insert(hello.rank);
                expected = expected.max(hello.size);
            }
            // After any other failure, a latecomer may belong to the launcher's next attempt.
            if cause.kind() != ErrorKind::Mismatch || informed.len() >= expected || grace.has_passed() {
                return Err(cause);
            }
            let _ = while_waiting(&mut listener);
            refused = listener.accept(self.config.size.saturating_sub(informed.len()))?;
        }
    }

    fn accept_all(
        &mut self,
        listener: &mut Listener,
        while_waiting: WhileWaiting<'_>,
        refused: &mut Vec<(Hello, Connection)>,
    ) -> Result<()> {
        let mut notice = StartNotice::new(self.config.rank);
        while self.info.len() < self.config.size {
            self.receive_replies(Duration::ZERO)?;
            let missing =
                || (0..self.config.size).filter(|rank| !self.info.contains_key(rank)).collect::<RankSet>();
            notice.check(|| format!("{} to start the job", missing()));
            if self.deadline.has_passed() {
                let hint = match listener.wrong_secrets {
                    0 => String::new(),
                    count => format!(
                        "; connections refused for a wrong secret: {count}; set {TOKEN_VARIABLE} to the same \
                         secret on every rank"
                    ),
                };
                return Err(self.timed_out(missing(), &format!("start the job{hint}")));
            }
            while_waiting(listener)?;
            let mut failure = None;
            for (hello, client) in listener.accept::<Hello>(self.config.size - self.info.len())? {
                match failure.take().map_or_else(|| self.check(&hello), Err) {
                    Ok(info) => self.admit(listener, hello.rank, info, client)?,
                    Err(cause) => {
                        failure = Some(cause);
                        refused.push((hello, client));
                    }
                }
            }
            failure.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    fn check(&self, hello: &Hello) -> Result<RankInfo> {
        let (own, rank) = (self.config.rank, hello.rank);
        let count = |size: usize| [("the rank count".to_owned(), size.to_string())];
        disagreement((own, self.settings), (rank, &hello.settings))
            .or_else(|| disagreement((own, &count(self.config.size)), (rank, &count(hello.size))))
            .or_else(|| (rank >= hello.size).then(|| error!(Mismatch, "the job has no rank {rank}")))
            .map_or(Ok(()), Err)?;
        let info: RankInfo = postcard::from_bytes(&hello.info)
            .map_err(|_| error!(Mismatch, "rank {rank} sent a message that makes no sense"))?;
        if let Some((node, launcher)) = &info.node
            && let Some((_, rival)) = (self.info.values().filter_map(|other| other.node.as_ref()))
                .find(|(other_node, other_launcher)| other_node == node && other_launcher != launcher)
        {
            return Err(error!(
                Mismatch,
                "two commands have started rank {node} and its node: {rival}, and {launcher}; give each node its \
                 own --node-rank, and each job its own port or {JOB_VARIABLE}"
            ));
        }
        match self.info.get(&rank) {
            Some(RankInfo { process: first, .. }) => Err(error!(
                Mismatch,
                "two processes are rank {rank} of the job: {first}, and {}", info.process
            )),
            None => Ok(info),
        }
    }

    fn admit(
        &mut self,
        listener: &mut Listener,
        rank: usize,
        info: RankInfo,
        client: Connection,
    ) -> Result<()> {
        if client.local_address.is_none() && info.host != self.info[&self.config.rank].host {
            let mut address = SocketAddr::from((Ipv4Addr::LOCALHOST, self.loopback_port.unwrap_or(0)));
            if self.loopback_port.is_none() {
                let key = Key::of_fresh(self.config, &self.secret);
                address.set_port(*self.loopback_port.insert(listener.open_port(&address.into(), &key)?.port));
            }
            client.send(&Command::Reconnect { address, secret: self.secret.clone() });
            return Ok(());
        }
        if info.remaining < self.deadline.remaining() {
            (self.timeout, self.deadline) = (info.timeout, Deadline::new(info.remaining));
        }
        self.info.insert(rank, info);
        self.clients.insert(rank, client);
        Ok(())
    }

    fn timed_out(&self, missing: RankSet, action: &str) -> Error {
        let (timeout, rank) = (self.timeout, self.config.rank);
        error!(Timeout, "timed out after {timeout:?}: rank {rank} waits for {missing} to {action}")
    }

    /// Returns the replies that have come. A rank that has gone is an error.
    fn receive_replies(&mut self, timeout: Duration) -> Result<Vec<(usize, u16)>> {
        interrupt::check(self.config.rank)?;
        let ready = readable(self.clients.values().map(Connection::as_fd), timeout);
        let mut replies = Vec::new();
        for ((&rank, client), _) in self.clients.iter_mut().zip(ready).filter(|(_, is_ready)| *is_ready) {
            match client.try_receive() {
                Ok(Some(Reply(reply))) => {
                    replies.push((rank, reply.map_err(|cause| cause.within(format_args!("rank {rank}")))?));
                }
                Ok(None) => {}
                Err(_) => return Err(error!(PeerLost, "rank {rank} died or gave up while the job starts")),
            }
        }
        Ok(replies)
    }

    /// Sends each rank its command, and returns their replies by rank.
    fn request(&mut self, commands: Vec<(usize, Command)>) -> Result<BTreeMap<usize, u16>> {
        commands.iter().for_each(|(rank, command)| self.clients[rank].send(command));
        let mut replies = BTreeMap::new();
        loop {
            let missing: RankSet =
                commands.iter().map(|&(rank, _)| rank).filter(|rank| !replies.contains_key(rank)).collect();
            if missing.is_empty() {
                return Ok(replies);
            } else if self.deadline.has_passed() {
                return Err(self.timed_out(missing, "link to the other hosts"));
            }
            replies.extend(self.receive_replies(self.deadline.remaining().min(interrupt::CHECK_EVERY))?);
        }
    }

    /// Each rank's host, and each host's first rank.
    fn sort_into_hosts(&self) -> Result<(Vec<u16>, Vec<usize>)> {
        let (mut hosts, mut host_of_rank, mut leaders) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (&rank, info) in &self.info {
            let (host, count) = hosts.entry(info.host).or_insert_with(|| {
                leaders.push(rank);
                (leaders.len() as u16 - 1, 0)
            });
            *count += 1;
            ensure!(
                *count <= MAX_HOST_RANKS,
                "a host has at most {MAX_HOST_RANKS} ranks, and rank {rank} ({}) is one more",
                info.process
            );
            host_of_rank.push(*host);
        }
        Ok((host_of_rank, leaders))
    }

    /// Where each host is reached, all in one IP version: Gloo cannot connect IPv4 to IPv6. A host that
    /// came over loopback is a container on the server's network.
    fn addresses(&self, leaders: &[usize]) -> Result<Vec<IpAddr>> {
        let mut own: Vec<_> =
            leaders.iter().filter_map(|rank| self.clients.get(rank)?.local_address).collect();
        if own.iter().all(IpAddr::is_loopback) {
            return Ok(vec![own.first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into()); leaders.len()]);
        }
        own.retain(|address| !address.is_loopback());
        own.dedup();
        own.extend(own.clone().into_iter().flat_map(other_version));
        let in_version = |is_ipv4: bool| {
            let address_of = |rank: &usize| {
                let known =
                    Some(&self.info[rank].addresses).filter(|known| !known.is_empty()).unwrap_or(&own);
                known.iter().copied().find(|address| address.is_ipv4() == is_ipv4).ok_or(*rank)
            };
            leaders.iter().map(address_of).collect::<Result<Vec<_>, _>>()
        };
        match (in_version(true), in_version(false)) {
            (Ok(_), Ok(addresses)) if own[0].is_ipv6() => Ok(addresses),
            (Ok(addresses), _) | (_, Ok(addresses)) => Ok(addresses),
            (Err(no_ipv4), Err(no_ipv6)) => Err(error!(
                Mismatch,
                "the hosts have no IP version in common on the job's network: that of rank {no_ipv4} has only \
                 IPv6, and that of rank {no_ipv6} only IPv4"
            )),
        }
    }

    /// Has each of `hosts`, given with its first rank and its address, connect to those before it.
    fn link(&mut self, hosts: &[(usize, usize, IpAddr)]) -> Result<()> {
        let (secret, listening) = (self.secret.clone(), &hosts[..hosts.len().saturating_sub(1)]);
        let listen = |&(_, leader, address)| (leader, Command::Listen { address, secret: secret.clone() });
        let ports = self.request(listening.iter().map(listen).collect())?;
        let with_port = |&(host, leader, address): &(usize, usize, IpAddr)| HostAddress {
            host,
            leader,
            address: SocketAddr::new(address, ports[&leader]),
        };
        let connect = |(index, &(host, leader, _)): (usize, &(usize, usize, IpAddr))| {
            let (earlier, later) = (hosts[..index].iter().map(with_port).collect(), listening.len() - index);
            (leader, Command::Connect { secret: secret.clone(), host, earlier, later })
        };
        self.request(hosts.iter().enumerate().map(connect).collect()).map(drop)
    }

    fn start(&mut self) -> Result<Topology> {
        let (session, (host_of_rank, leaders)) = (random_hex()?, self.sort_into_hosts()?);
        let (own_rank, addresses) = (self.config.rank, self.addresses(&leaders)?);
        let own_host = usize::from(host_of_rank[own_rank]);
        // If the server is its host's first rank, that host's links are the connections that it has.
        let unlinked = leaders.iter().enumerate().filter(|&(_, &leader)| leader != own_rank);
        self.link(&Vec::from_iter(unlinked.map(|(host, &leader)| (host, leader, addresses[host]))))?;
        let mut links = BTreeMap::new();
        for (rank, client) in std::mem::take(&mut self.clients) {
            let host = usize::from(host_of_rank[rank]);
            let link = (leaders[own_host] == own_rank && leaders[host] == rank).then_some(own_host);
            let (session, host_of_rank) = (session.clone(), host_of_rank.clone());
            client.send(&Command::Start { session, host_of_rank, address: addresses[host], link });
            links.extend(link.map(|_| (host, client)));
        }
        Ok(Topology::new(&session, own_rank, Hosts::new(host_of_rank, addresses[own_host]), links))
    }
}
