//! What rank 0 and the other ranks say to each other, once through the gate.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::connection::{Deadline, Message};
use crate::bootstrap::RankConfig;
use crate::bootstrap::launchers::host_name;
use crate::error::{Error, Result};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) settings: Vec<(String, String)>,
    /// Equal for ranks that can share memory and watch each other's processes.
    pub(super) machine: [u8; 16],
    /// For messages.
    pub(super) process: String,
    /// This end of the connection to rank 0, which a host's name might not resolve to.
    pub(super) address: Option<IpAddr>,
    /// The rank's timeout, and what is left of it.
    pub(super) patience: [Duration; 2],
}

impl Hello {
    pub(super) fn new(seat: &RankConfig, settings: &[(String, String)], deadline: Deadline) -> Result<Self> {
        let machine = machine(&seat.host_label)?;
        let process = format!("pid {} on {}", std::process::id(), host_name());
        let (rank, size, settings) = (seat.rank, seat.size, settings.to_vec());
        Ok(Self { rank, size, settings, machine, process, address: None, patience: [deadline.length; 2] })
    }
}

/// The job's memory is passed over a socket that belongs to a network namespace, to the same user,
/// and ranks watch each other by pid.
pub(crate) fn machine(label: &str) -> Result<[u8; 16]> {
    read_machine(label).map_err(|cause| Error::io("identify this host in /proc", cause))
}

fn read_machine(label: &str) -> std::io::Result<[u8; 16]> {
    let mut digest = Sha256::new().chain_update(std::fs::read("/proc/sys/kernel/random/boot_id")?);
    for kind in ["net", "pid", "user"] {
        digest.update(std::fs::metadata(format!("/proc/thread-self/ns/{kind}"))?.ino().to_le_bytes());
    }
    let digest = digest.chain_update(rustix::process::geteuid().as_raw().to_le_bytes()).chain_update(label);
    let digest = digest.finalize();
    Ok(std::array::from_fn(|index| digest[index]))
}

/// From rank 0. Only a host's first rank gets the first two, and sends a [`Reply`] to each.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Listen for the later hosts. Reply with the port.
    Listen {
        address: IpAddr,
    },
    /// Call hosts 1 and on, whose first ranks and addresses these are, and admit the later ones.
    Link {
        session: String,
        earlier: Vec<(usize, SocketAddr)>,
        hosts: usize,
    },
    Start {
        session: String,
        of_rank: Vec<u16>,
        address: IpAddr,
    },
    Fail(Error),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply(pub(super) Result<u16>);

/// Opens a link between two hosts other than host 0, and names the caller.
#[derive(Serialize, Deserialize)]
pub(super) struct FromHost(pub(super) usize);

impl Message for Hello {}
impl Message for Order {}
impl Message for Reply {}
impl Message for FromHost {}
