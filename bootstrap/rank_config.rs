//! Which rank of which job this process is, and where it finds the others.

use std::fmt;
use std::os::fd::RawFd;

use super::Endpoint;
use crate::error::{Result, ensure};
use crate::kernels::random::entropy;
use crate::monitor::MAX_RANKS;

/// Holds the secret that admits a host to the job.
pub(super) const TOKEN_VARIABLE: &str = "RINGOPS_TOKEN";

/// Where a job's ranks meet.
#[derive(Clone)]
pub(super) enum RendezvousAddress {
    /// All ranks are known to be here, so the job's name is enough.
    ThisHost,
    /// Rank 0 listens there.
    Address(Endpoint),
    /// torchrun's agent keeps a store there, on rank 0's host.
    TorchStore(Endpoint),
    /// MPICH's launcher answers on this inherited socket, and knows this host by this name.
    Pmi(RawFd, String),
}

/// One rank's place in a job.
#[derive(Clone)]
pub(crate) struct RankConfig {
    /// The same on all ranks. It keeps this job apart from others at the same venue.
    pub(crate) job: String,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) local_rank: usize,
    /// The GPU that the launcher means for this rank, if that many are visible.
    pub(super) gpu: usize,
    /// Completes "started by ...".
    pub(super) launcher: &'static str,
    pub(super) rendezvous: RendezvousAddress,
    /// The secret that a peer must know, or nothing.
    pub(super) token: String,
    /// Ranks that differ in it count as being on different hosts.
    pub(super) host_label: String,
}

impl RankConfig {
    /// A rank of a job that is all on this host.
    pub(crate) fn local(job: String, rank: usize, size: usize) -> Self {
        let (token, host_label) = Default::default();
        let (launcher, rendezvous) = ("this program", RendezvousAddress::ThisHost);
        Self { job, rank, size, local_rank: rank, gpu: rank, launcher, rendezvous, token, host_label }
    }

    /// A name that no other job has.
    pub(crate) fn new_job() -> Result<String> {
        Ok(format!("{:032x}", u128::from_le_bytes(entropy()?)))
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
            RendezvousAddress::Address(endpoint) => write!(f, "at {endpoint}")?,
            RendezvousAddress::TorchStore(endpoint) => write!(f, "through torchrun's store at {endpoint}")?,
            RendezvousAddress::Pmi(..) => write!(f, "through PMI")?,
        }
        write!(f, ", {} a token", if self.token.is_empty() { "without" } else { "with" })
    }
}
