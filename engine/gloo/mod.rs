//! The Gloo engine, for CPU ranks on several hosts.
//!
//! Gloo carries sends and receives, and the collectives are built from those. The members on a
//! host, the *neighbours*, combine their data through a *near* engine, and for each block one of
//! them, its *agent*, deals with the other hosts. So a byte crosses the network once per host.
//! With no near engine every member is a host of its own.
//!
//! A collective starts and ends with a step among neighbours, or is one in which all hear from
//! all. So it ends on no rank unless every member has made the same call.

mod addresses;
mod bridge;
mod copies;
mod layout;
mod mesh;
mod reductions;

use std::net::IpAddr;
use std::sync::OnceLock;

use bridge::Device;
use layout::Layout;
use mesh::Mesh;

use super::spanning::Network;
use super::team::Staging;
use super::{Buffers, Call, Engine, Transfer};
use crate::error::{Result, error};
use crate::kernels::Reduction;
use crate::tensor::DType;

/// Opens no port and starts no thread until a ring needs it.
pub(super) fn network(address: IpAddr) -> Box<Network> {
    let device = OnceLock::new();
    Box::new(move |meeting, hosts, near| {
        let device = device.get_or_init(|| Device::open(address)).clone();
        let device = device.map_err(|cause| error!(Io, "Gloo cannot use the address {address}: {cause}"))?;
        let layout = Layout::new(hosts, meeting.position, meeting.size);
        let mesh = Mesh::connect(device, meeting, |member| layout.seats[member].host != layout.own.host)?;
        let (blocks, partials) = Default::default();
        Ok(Box::new(GlooEngine { layout, links: Links { mesh, near }, blocks, partials }))
    })
}

struct GlooEngine {
    layout: Layout,
    links: Links,
    /// What peers send to be reduced here, and what this host has combined.
    blocks: Staging,
    partials: Staging,
}

struct Links {
    mesh: Mesh,
    /// Absent if this rank has no neighbours.
    near: Option<Box<dyn Engine>>,
}

impl Links {
    fn exchange(&mut self, call: &Call<'_>, layout: &Layout, transfers: &[Transfer]) -> Result<()> {
        let among_neighbours = |transfer: &Transfer| {
            let seat = layout.seats[transfer.peer];
            (seat.host == layout.own.host).then_some(Transfer { peer: seat.index, ..*transfer })
        };
        self.mesh.exchange(call, transfers, || {
            let transfers: Vec<_> = transfers.iter().filter_map(among_neighbours).collect();
            let near = self.near.as_mut().filter(|_| !transfers.is_empty());
            near.map_or(Ok(()), |near| near.exchange(call, &transfers))
        })
    }

    /// Makes a call with the neighbours, if there are any.
    fn nearby(&mut self, step: impl FnOnce(&mut dyn Engine) -> Result<()>) -> Result<()> {
        self.near.as_mut().map_or(Ok(()), |near| step(&mut **near))
    }
}

// SAFETY: Gloo works on the described elements, and is done with them when a call returns.
unsafe impl Engine for GlooEngine {
    fn reduce(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()> {
        reductions::reduce(self, call, buffers, reduction, root)
    }

    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        reductions::reduce_scatter(self, call, buffers, reduction)
    }

    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
        copies::all_gather(self, call, buffers)
    }

    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()> {
        copies::broadcast(self, call, buffers, root)
    }

    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        self.links.exchange(call, &self.layout, transfers)
    }

    fn barrier(&mut self, call: &Call<'_>) -> Result<()> {
        let nowhere = std::ptr::dangling::<u64>() as u64;
        self.broadcast(call, &Buffers { input: nowhere, output: nowhere, dtype: DType::U8, count: 0 }, 0)
    }

    fn abort(&mut self) {
        self.links.mesh.close();
        self.links.near.iter_mut().for_each(|near| near.abort());
    }

    fn reduces_in_rank_order(&self) -> bool {
        self.layout.hosts.len() == self.layout.size()
    }

    fn compares_digests(&self) -> bool {
        self.links.near.as_ref().is_none_or(|near| near.compares_digests())
    }
}
