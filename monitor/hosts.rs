//! Which ranks share a host.

use std::net::{IpAddr, Ipv4Addr};

/// A job's hosts, numbered in the order of their first ranks. Ranks of one host can share memory.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Hosts {
    /// Each rank's host.
    of_rank: Vec<u16>,
    /// Where the other hosts reach this one.
    pub(crate) address: IpAddr,
}

impl Hosts {
    pub(crate) fn new(of_rank: Vec<u16>, address: IpAddr) -> Self {
        Self { of_rank, address }
    }

    /// A job of `size` ranks that is all on this host.
    pub(crate) fn one(size: usize) -> Self {
        Self::new(vec![0; size], Ipv4Addr::LOCALHOST.into())
    }

    /// The number of ranks on all hosts.
    pub(crate) fn ranks(&self) -> usize {
        self.of_rank.len()
    }

    pub(crate) fn count(&self) -> usize {
        self.of_rank.iter().max().map_or(0, |&last| usize::from(last) + 1)
    }

    pub(crate) fn of(&self, rank: usize) -> usize {
        self.of_rank[rank].into()
    }

    pub(crate) fn ranks_on(&self, host: usize) -> impl Iterator<Item = usize> + Clone {
        (0..self.of_rank.len()).filter(move |&rank| self.of(rank) == host)
    }

    /// The first rank on `rank`'s host, which sets its shared memory and its connections up.
    pub(crate) fn leader_of(&self, rank: usize) -> usize {
        self.ranks_on(self.of(rank)).next().unwrap_or(rank)
    }
}
