//! Rings of CPU ranks that do not all share memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Backend, Call, Engine};
use crate::bootstrap::JobStore;
use crate::error::{Result, error};
use crate::monitor::Hosts;

/// Makes the engine of a ring that lies on several hosts. It gets the members' positions by host,
/// and the engine of those on this host unless this rank is alone there.
pub(crate) type Network =
    dyn Fn(&RingSetup<'_>, Vec<Vec<usize>>, Option<Box<dyn Engine>>) -> Result<Box<dyn Engine>> + Send + Sync;

pub(crate) struct SpanningBackend {
    /// The engine within a host. Without one, each rank counts as a host.
    local: Option<(Arc<dyn Backend>, Hosts)>,
    /// Its absence matters only to a ring that leaves its host.
    network: Result<Box<Network>>,
    store: Arc<JobStore>,
    /// The next ring's id. Ranks start far apart, so that no two make the same.
    next_id: AtomicU64,
}

impl SpanningBackend {
    pub(crate) fn new(
        local: Option<(Arc<dyn Backend>, Hosts)>,
        network: Result<Box<Network>>,
        store: Arc<JobStore>,
        rank: usize,
    ) -> Self {
        Self { local, network, store, next_id: AtomicU64::new((rank as u64) << 40) }
    }
}

// SAFETY: it is chosen only for the CPU, and its parts together have the size.
unsafe impl Backend for SpanningBackend {
    fn unique_id(&self, _size: usize) -> Result<Vec<u8>> {
        Ok(self.next_id.fetch_add(1, Relaxed).to_le_bytes().to_vec())
    }

    fn connect(&self, call: &Call<'_>, id: &[u8], position: usize, size: usize) -> Result<Box<dyn Engine>> {
        let id = id.try_into().map_err(|_| error!(Invalid, "the ring's id is not this engine's"))?;
        let setup = RingSetup { call, position, size, id: u64::from_le_bytes(id), store: &self.store };
        let host_at =
            |member| self.local.as_ref().map_or(member, |(_, hosts)| hosts.of(call.rank_at(member)));
        let mut by_host = BTreeMap::<_, Vec<_>>::new();
        (0..size).for_each(|member| by_host.entry(host_at(member)).or_default().push(member));

        let local_members = &by_host[&host_at(position)];
        let local = self.local.as_ref().map(|(local, _)| &**local);
        if let Some(local) = local.filter(|_| local_members.len() == size) {
            return setup.connect_among(local, local_members);
        }
        let network = self.network.as_ref().map_err(|cause| {
            cause.clone().within(format_args!("a ring of CPU ranks spans {} hosts", by_host.len()))
        })?;
        let local = local.filter(|_| local_members.len() > 1);
        let local = local.map(|local| setup.connect_among(local, local_members)).transpose()?;
        network(&setup, by_host.into_values().collect(), local)
    }
}

/// One member of a ring that is connecting. The members exchange addresses through the store.
pub(crate) struct RingSetup<'a> {
    pub(super) call: &'a Call<'a>,
    pub(super) position: usize,
    #[cfg_attr(not(feature = "gloo"), expect(dead_code))]
    pub(super) size: usize,
    id: u64,
    store: &'a JobStore,
}

impl RingSetup<'_> {
    fn key(&self, topic: &str, member: usize) -> String {
        format!("engine/{:x}/{topic}/{member}", self.id)
    }

    /// Each of `readers` must read it once, which frees it.
    pub(super) fn post(&self, topic: &str, value: &[u8], readers: impl Iterator<Item = usize>) -> Result<()> {
        let readers = readers.map(|member| self.call.rank_at(member)).collect();
        self.store.set_for(&self.key(topic, self.position), value, readers)
    }

    /// Waits for what `member` posts.
    pub(super) fn read(&self, topic: &str, member: usize) -> Result<Vec<u8>> {
        let (key, mut value) = (self.key(topic, member), None);
        self.call.monitor.wait(self.call.kind, &mut |nap| {
            value = self.store.take(&key, nap)?;
            Ok(value.is_some())
        })?;
        Ok(value.unwrap_or_default())
    }

    /// Makes an engine for some members, this one among them.
    fn connect_among(&self, backend: &dyn Backend, members: &[usize]) -> Result<Box<dyn Engine>> {
        let index = members.partition_point(|&member| member < self.position);
        if index == 0 {
            self.post("local", &backend.unique_id(members.len())?, members.iter().copied())?;
        }
        backend.connect(self.call, &self.read("local", members[0])?, index, members.len())
    }
}
