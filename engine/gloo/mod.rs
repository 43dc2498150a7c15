//! The Gloo engine, for CPU ranks on several hosts.
//!
//! Gloo carries sends and receives, and the collectives are built from those in two levels. The
//! members on a host combine their data through a *local* engine (shm). For each block one of them,
//! its *gateway*, exchanges with the other hosts, so a byte crosses the network once per host.
//! With no local engine every member counts as a host.
//!
//! In every collective each member receives from every other, directly or through gateways, and
//! each message carries the call's digest. So it ends on no rank unless all made the same call.

mod addresses;
mod bridge;
mod copies;
mod halves;
mod layout;
mod mesh;
mod reductions;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::thread;

use bridge::Device;
use layout::Layout;
use mesh::Mesh;

use super::pairwise::Staging;
use super::spanning::Network;
use super::{Buffers, Call, Engine, Transfer};
use crate::error::{Result, error};
use crate::kernels::Reduction;
use crate::tensor::DType;

/// Opens no port and starts no thread until a ring needs it.
pub(super) fn network(address: IpAddr) -> Box<Network> {
    let device = OnceLock::new();
    Box::new(move |setup, hosts, local| {
        let device = device.get_or_init(|| open_device(address)).clone();
        let device = device.map_err(|cause| error!(Io, "Gloo cannot use the address {address}: {cause}"))?;
        let layout = Layout::new(hosts, setup.position, setup.size);
        let mesh = Mesh::connect(device, setup, |member| layout.locations[member].host != layout.own.host)?;
        let (blocks, partials) = Default::default();
        Ok(Box::new(GlooEngine { layout, transport: Transport { mesh, local }, blocks, partials }))
    })
}

/// Gloo's thread inherits the name of the one that starts it, which marks it as not the program's.
fn open_device(address: IpAddr) -> Result<Arc<Device>, String> {
    let opener = thread::Builder::new().name("ringops-gloo".into()).spawn(move || Device::open(address));
    opener.map_err(|cause| cause.to_string())?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

struct GlooEngine {
    layout: Layout,
    transport: Transport,
    /// What peers send to be reduced here, and what this host has combined.
    blocks: Staging,
    partials: Staging,
}

/// The ways to the other members: Gloo between hosts, and the local engine within one.
struct Transport {
    mesh: Mesh,
    /// Absent if this rank is the only member on its host.
    local: Option<Box<dyn Engine>>,
}

impl Transport {
    fn exchange(&mut self, call: &Call<'_>, layout: &Layout, transfers: &[Transfer]) -> Result<()> {
        let within_host = |transfer: &Transfer| {
            let location = layout.locations[transfer.peer];
            (location.host == layout.own.host).then_some(Transfer { peer: location.index, ..*transfer })
        };
        self.mesh.exchange(call, transfers, || {
            let transfers: Vec<_> = transfers.iter().filter_map(within_host).collect();
            let local = self.local.as_mut().filter(|_| !transfers.is_empty());
            local.map_or(Ok(()), |local| local.exchange(call, &transfers))
        })
    }

    /// Makes a call among the members on this host, if there are several.
    fn locally(&mut self, step: impl FnOnce(&mut dyn Engine) -> Result<()>) -> Result<()> {
        self.local.as_mut().map_or(Ok(()), |local| step(&mut **local))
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
        if halves::suits(self, buffers.dtype, reduction) {
            return halves::reduce(self, call, buffers, reduction, root);
        }
        reductions::reduce(self, call, buffers, reduction, root)
    }

    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        if halves::suits(self, buffers.dtype, reduction) {
            return halves::reduce_scatter(self, call, buffers, reduction);
        }
        reductions::reduce_scatter(self, call, buffers, reduction)
    }

    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
        copies::all_gather(self, call, buffers)
    }

    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()> {
        copies::broadcast(self, call, buffers, root)
    }

    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        self.transport.exchange(call, &self.layout, transfers)
    }

    fn barrier(&mut self, call: &Call<'_>) -> Result<()> {
        let nowhere = std::ptr::dangling::<u64>() as u64;
        self.broadcast(call, &Buffers { input: nowhere, output: nowhere, dtype: DType::U8, count: 0 }, 0)
    }

    fn abort(&mut self) {
        self.transport.mesh.close();
        self.transport.local.iter_mut().for_each(|local| local.abort());
    }

    fn supports(&self, _: DType, _: Reduction) -> bool {
        true
    }

    fn reduces_in_rank_order(&self) -> bool {
        self.layout.hosts.len() == self.layout.size()
    }

    fn compares_digests(&self) -> bool {
        self.transport.local.as_ref().is_none_or(|local| local.compares_digests())
    }
}
