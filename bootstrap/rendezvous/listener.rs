//! Listening sockets that let in only the job's own ranks.
//!
//! Garbage and silent connections do not delay the job. An unproven client can send 128 bytes, and later
//! messages are at most 64 KiB.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::authentication::Key;
use super::connection::{Connection, Message, readable};
use crate::bootstrap::Endpoint;
use crate::bootstrap::unix::{is_same_user, socket_address};
use crate::error::{Error, Result};
use crate::monitor::CloseOnFork;

/// How many connections may wait besides one for each missing rank. A further one ends the oldest.
const SPARE_CONNECTIONS: usize = 64;
const BACKLOG: i32 = 4096;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn stream_socket(family: AddressFamily) -> Result<CloseOnFork, Errno> {
    CloseOnFork::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
}

fn bind(address: SocketAddr) -> Result<(CloseOnFork, SocketAddr), Errno> {
    let socket = stream_socket(if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET })?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::bind(&socket, &address)?;
    let bound = net::getsockname(&socket)?.try_into()?;
    Ok((socket, bound))
}

/// Takes a free port without opening it. A [`Listener`] can still listen there.
pub(in crate::bootstrap) fn reserve_port(address: IpAddr) -> io::Result<(CloseOnFork, SocketAddr)> {
    Ok(bind(SocketAddr::new(address, 0))?)
}

/// Binds each of the endpoint's addresses that this host has, and returns the sockets with their port.
///
/// Every address is bound only if the name says nothing of how others reach this host: if it is
/// loopback here, as Debian makes a host's own name, or is no address of this host, as behind NAT.
fn bind_endpoint(endpoint: &Endpoint) -> Result<(Vec<CloseOnFork>, u16), Errno> {
    let (mut sockets, mut port) = (Vec::new(), endpoint.port);
    let mut addresses = endpoint.resolve().unwrap_or_default();
    if !endpoint.is_loopback() && addresses.iter().any(|address| address.ip().is_loopback()) {
        addresses.clear();
    }
    for mut address in addresses {
        address.set_port(port);
        match bind(address) {
            Ok((socket, bound)) => {
                sockets.push(socket);
                port = bound.port();
            }
            Err(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT) => {}
            Err(cause) => return Err(cause),
        }
    }
    if !sockets.is_empty() {
        return Ok((sockets, port));
    } else if endpoint.is_loopback() {
        return Err(Errno::ADDRNOTAVAIL);
    }
    let (socket, bound) = match bind((Ipv6Addr::UNSPECIFIED, port).into()) {
        Err(Errno::AFNOSUPPORT) => bind((Ipv4Addr::UNSPECIFIED, port).into()),
        bound => bound,
    }?;
    Ok((vec![socket], bound.port()))
}

/// A connection that has not sent its first message yet.
struct Pending {
    connection: Connection,
    key: Arc<Key>,
    /// The server's nonce, until the client has proved itself.
    nonce: Option<String>,
}

/// Dropping it closes its ports.
#[derive(Default)]
pub(super) struct Listener {
    sockets: Vec<(CloseOnFork, Arc<Key>)>,
    pending: VecDeque<Pending>,
    /// How many clients knew the job but not the secret.
    pub(super) wrong_secrets: usize,
}

impl Listener {
    /// Also listens over TCP, and returns the port. The kernel picks one if the endpoint's is 0.
    pub(super) fn listen(&mut self, endpoint: &Endpoint, key: &Arc<Key>) -> io::Result<u16> {
        let (sockets, port) = bind_endpoint(endpoint)?;
        sockets.into_iter().try_for_each(|socket| self.add(socket, key)).map(|()| port)
    }

    /// As [`Listener::listen`], where a port that is taken is an error like any other.
    pub(super) fn open_port(&mut self, endpoint: &Endpoint, key: &Arc<Key>) -> Result<Endpoint> {
        let port = self.listen(endpoint, key);
        let port = port.map_err(|cause| Error::io(format_args!("listen at {endpoint}"), cause))?;
        Ok(Endpoint::new(&endpoint.host, port))
    }

    /// Also listens on this user's Unix socket of that name.
    pub(super) fn listen_local(&mut self, name: &str, key: &Arc<Key>) -> io::Result<()> {
        let socket = stream_socket(AddressFamily::UNIX)?;
        net::bind(&socket, &socket_address(name)?)?;
        self.add(socket, key)
    }

    fn add(&mut self, socket: CloseOnFork, key: &Arc<Key>) -> io::Result<()> {
        net::listen(&socket, BACKLOG)?;
        self.sockets.push((socket, Arc::clone(key)));
        Ok(())
    }

    /// Waits a moment, and returns the clients that have now proved themselves and sent a message.
    /// `expected` more are due.
    pub(super) fn accept<T: Message>(&mut self, expected: usize) -> Result<Vec<(T, Connection)>> {
        let clients = self.pending.iter().map(|client| client.connection.as_fd());
        let listening = self.sockets.iter().map(|(socket, _)| socket.as_fd());
        let ready = readable(clients.chain(listening), Duration::from_millis(20));
        let mut accepted = Vec::new();
        for (mut client, is_ready) in std::mem::take(&mut self.pending).into_iter().zip(ready) {
            match if is_ready { self.advance(&mut client) } else { Ok(None) } {
                Ok(Some(message)) => accepted.push((message, client.connection)),
                Ok(None) => self.pending.push_back(client),
                Err(_) => {}
            }
        }
        let limit = expected.saturating_sub(accepted.len()) + SPARE_CONNECTIONS;
        (0..self.sockets.len()).try_for_each(|index| self.accept_from(index, limit))?;
        Ok(accepted)
    }

    fn accept_from(&mut self, index: usize, limit: usize) -> Result<()> {
        // Few enough at a time that a rank's answer is read before strangers can push it out.
        for _ in 0..SPARE_CONNECTIONS / 4 {
            let (socket, key) = &self.sockets[index];
            let key = Arc::clone(key);
            match net::accept_with(socket, SocketFlags::CLOEXEC).map(Connection::new) {
                Ok(Ok(connection)) if connection.local_address.is_some() || is_same_user(&connection) => {
                    if self.pending.len() >= limit {
                        self.evict();
                    }
                    let nonce = Some(key.challenge(&connection)?);
                    self.pending.push_back(Pending { connection, key, nonce });
                }
                Ok(_) => {}
                Err(cause @ (Errno::MFILE | Errno::NFILE)) => {
                    self.evict().ok_or_else(|| Error::io("accept a rank", cause))?;
                }
                Err(_) => break,
            }
        }
        Ok(())
    }

    /// Closes the oldest connection, sparing those that have proved themselves if it can.
    fn evict(&mut self) -> Option<Pending> {
        self.pending.remove(self.pending.iter().position(|client| client.nonce.is_some()).unwrap_or(0))
    }

    /// Reads a client's proof, or after that its first message.
    fn advance<T: Message>(&mut self, client: &mut Pending) -> io::Result<Option<T>> {
        let Some(nonce) = &client.nonce else { return client.connection.try_receive() };
        let Some(answer) = client.connection.try_receive()? else { return Ok(None) };
        if !client.key.verify(&client.connection, nonce, &answer) {
            self.wrong_secrets += 1;
            return Err(ErrorKind::PermissionDenied.into());
        }
        client.nonce = None;
        Ok(None)
    }
}

/// The usual soft limit, 1,024 files, is too few for the largest jobs.
pub(super) fn allow_connections(count: usize) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = (count as u64 + 512).min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}
