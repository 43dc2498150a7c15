//! Which rank of which job this process is, and where it finds the others.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::rendezvous::pmi::PmiAddress;
use super::{Endpoint, RingId, Store};
use crate::error::{Result, ensure};
use crate::kernels::random::entropy;
use crate::monitor::MAX_RANKS;

/// Holds the secret that admits a rank to the job.
pub(super) const TOKEN_VARIABLE: &str = "RINGOPS_TOKEN";

/// Where a job's ranks meet.
#[derive(Clone)]
pub(super) enum RendezvousAddress {
    /// All ranks are known to be on this host, so the job's name is enough.
    ThisHost,
    /// Rank 0 listens there.
    Endpoint(Endpoint),
    /// torchrun's agent keeps a store there.
    TorchrunStore(Endpoint),
    /// A store that a framework lends.
    FrameworkStore {
        store: Arc<dyn Store + Send + Sync>,
        /// The host that serves it, as this rank names it.
        host: Option<String>,
        /// Where rank 0 listens if the job spans hosts, instead of on a free port.
        master: Option<Endpoint>,
    },
    /// MPICH's launcher, and its name for this host.
    Pmi(PmiAddress, String),
    /// A rank on the host that made the id listens.
    RingId(RingId),
}

/// One rank's place in a job.
#[derive(Clone)]
pub(crate) struct RankConfig {
    /// The same on all ranks. It keeps this job apart from others at the same address.
    pub(crate) job: String,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) local_rank: usize,
    /// The GPU that the launcher means for this rank, if that many are visible.
    pub(super) gpu: usize,
    /// Completes "started by ...".
    pub(super) launcher: &'static str,
    /// Under `ringops --nproc`, that process.
    pub(super) launcher_pid: Option<u32>,
    pub(super) rendezvous: RendezvousAddress,
    /// Replaces the rank's timeout until all ranks have met.
    pub(crate) rendezvous_timeout: Option<std::time::Duration>,
    /// Empty if it is not set.
    pub(super) token: String,
    /// The folder with the user's token file, if not the process's home.
    pub(super) home: Option<PathBuf>,
    /// Ranks that differ in it count as being on different hosts.
    pub(super) host_label: String,
}

/// 128 random bits, in hex.
pub(super) fn random_hex() -> Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(entropy()?)))
}

impl RankConfig {
    /// A rank of a job that is all on this host.
    pub(crate) fn local(job: String, rank: usize, size: usize) -> Self {
        Self {
            job,
            rank,
            size,
            local_rank: rank,
            gpu: rank,
            launcher: "this program",
            launcher_pid: None,
            rendezvous: RendezvousAddress::ThisHost,
            rendezvous_timeout: None,
            token: String::new(),
            home: None,
            host_label: String::new(),
        }
    }

    /// A name that no other job has.
    pub(crate) fn new_job() -> Result<String> {
        random_hex()
    }

    /// A launcher may show each rank only its own GPU, which is then device 0.
    pub(crate) fn gpu_among(&self, visible: u32) -> u32 {
        (self.gpu % visible as usize) as u32
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Self { rank, size, .. } = *self;
        ensure!((1..=MAX_RANKS).contains(&size), "a job has 1 to {MAX_RANKS} ranks, not {size}");
        ensure!(rank < size, "there is no rank {rank} in a job of {size}");
        Ok(())
    }
}

impl fmt::Display for RankConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, size, local_rank, launcher, .. } = self;
        write!(f, "rank {rank} of {size}, local rank {local_rank}, started by {launcher}; ranks meet ")?;
        match &self.rendezvous {
            RendezvousAddress::ThisHost => return write!(f, "on this host"),
            RendezvousAddress::Endpoint(endpoint) => write!(f, "at {endpoint}")?,
            RendezvousAddress::TorchrunStore(store) => write!(f, "through torchrun's store at {store}")?,
            RendezvousAddress::FrameworkStore { .. } => write!(f, "through the framework's store")?,
            RendezvousAddress::Pmi(..) => write!(f, "through PMI")?,
            RendezvousAddress::RingId(_) => write!(f, "through a ring's id")?,
        }
        f.write_str(match &self.rendezvous {
            _ if !self.token.is_empty() => ", with a token",
            RendezvousAddress::Endpoint(endpoint) if endpoint.is_loopback() => {
                ", as one user and with no port"
            }
            RendezvousAddress::Endpoint(_) => ", with the user's token file",
            _ => ", with a fresh secret",
        })
    }
}
