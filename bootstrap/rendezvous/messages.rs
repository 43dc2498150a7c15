//! What the rendezvous server and its clients send each other after the handshake.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::connection::{Deadline, Message};
use crate::bootstrap::RankConfig;
use crate::bootstrap::host::{HostId, host_id, host_name};
use crate::error::{Error, Result};

/// A client's first message. Its fields never change, so that any two releases can tell that they differ.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Names and values of what all ranks must agree on.
    pub(super) settings: Vec<(String, String)>,
    /// An encoded [`RankInfo`].
    pub(super) info: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RankInfo {
    pub(super) host: HostId,
    /// For messages.
    pub(super) process: String,
    /// Under `ringops --nproc`: the first rank of its node, and the process that started it.
    pub(super) node: Option<(usize, String)>,
    /// Its end of the connection to the server, and then that interface's other IP version. Empty on
    /// loopback. A host's name might resolve to neither.
    pub(super) addresses: Vec<IpAddr>,
    pub(super) timeout: Duration,
    pub(super) remaining: Duration,
}

impl RankInfo {
    pub(super) fn new(config: &RankConfig, addresses: Vec<IpAddr>, deadline: Deadline) -> Self {
        let describe = |pid| format!("pid {pid} on {}", host_name());
        Self {
            host: host_id(&config.host_label),
            process: describe(std::process::id()),
            node: config
                .launcher_pid
                .map(|pid| (config.rank.saturating_sub(config.local_rank), describe(pid))),
            addresses,
            timeout: deadline.timeout,
            remaining: deadline.remaining(),
        }
    }
}

/// A host, as the other hosts connect to it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct HostAddress {
    pub(super) host: usize,
    pub(super) leader: usize,
    pub(super) address: SocketAddr,
}

/// From the server. `Listen` and `Connect` go only to a host's first rank, which sends a [`Reply`].
#[derive(Serialize, Deserialize)]
pub(super) enum Command {
    /// It stays the first variant, for the same reason that [`Hello`] never changes.
    Fail(Error),
    /// To a rank that came over the Unix socket but counts as another host: links between hosts are TCP.
    Reconnect { address: SocketAddr, secret: String },
    /// Listen for the later hosts, and reply with the port.
    Listen { address: IpAddr, secret: String },
    /// Connect to the `earlier` hosts as `host`, and accept `later` others.
    Connect { secret: String, host: usize, earlier: Vec<HostAddress>, later: usize },
    /// `link` is the server's host, if this connection stays as the link to it.
    Start { session: String, host_of_rank: Vec<u16>, address: IpAddr, link: Option<usize> },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply(pub(super) Result<u16>);

/// The first message on a link between two hosts: the one that connects.
#[derive(Serialize, Deserialize)]
pub(super) struct FromHost(pub(super) usize);

impl Message for Hello {}
impl Message for Command {}
impl Message for Reply {}
impl Message for FromHost {}
