//! The one place that chooses an engine for a set of ranks.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use super::nccl::NcclBackend;
use super::peer::PeerBackend;
use super::shm::ShmBackend;
use super::spanning::SpanningBackend;
use super::{Backend, gloo_network};
use crate::bootstrap::JobStore;
use crate::device::{Place, Stream, lock};
use crate::error::{Result, ensure, error, list};
use crate::monitor::Monitor;

pub(crate) const BUILT_IN_ENGINES: [&str; 4] = ["shm", "gloo", "nccl", "peer"];

/// The engines that one rank can use.
pub(crate) struct Engines {
    monitor: Arc<Monitor>,
    store: Arc<JobStore>,
    registered: BTreeMap<String, Arc<dyn Backend>>,
    /// Backends have state that their rings share, so each is opened once for the name asked for.
    cpu: Mutex<HashMap<Option<String>, Arc<dyn Backend>>>,
    /// By GPU, the engine for processes that share it.
    peers: Mutex<HashMap<Place, Arc<PeerBackend>>>,
}

impl Engines {
    pub(crate) fn new(
        monitor: Arc<Monitor>,
        store: Arc<JobStore>,
        registered: BTreeMap<String, Arc<dyn Backend>>,
    ) -> Self {
        Self { monitor, store, registered, cpu: Mutex::default(), peers: Mutex::default() }
    }

    /// Which process and GPU this rank is, if members must know that of each other to choose alike.
    pub(crate) fn location(&self, name: Option<&str>, calc: &Stream) -> Result<Option<Vec<u8>>> {
        let may_share_gpu = matches!((name, calc.place()), (None | Some("peer"), Place::Cuda(_)));
        may_share_gpu.then(|| self.peer(calc).map(|peer| peer.location())).transpose()
    }

    /// The engine with this name, or else the one that suits `members` on the place of `calc`.
    /// `locations` has each member's [`Self::location`].
    pub(crate) fn select(
        &self,
        name: Option<&str>,
        calc: &Stream,
        members: &[usize],
        locations: &[Vec<u8>],
    ) -> Result<Arc<dyn Backend>> {
        let (table, place) = (&self.monitor.table, calc.place());
        // A registered engine replaces a built-in one of its name, and a vendor's has its device's name.
        let registered_as = match place {
            Place::Cpu => name.or(Some("shm")),
            Place::Cuda(_) => name,
            Place::Custom(device, _) => name.or(Some(device)),
        };
        if let Some(backend) = registered_as.and_then(|name| self.registered.get(name)) {
            return Ok(Arc::clone(backend));
        }
        match (registered_as, place) {
            (Some("shm" | "gloo"), Place::Cpu) => self.on_cpu(name),
            (Some("nccl"), Place::Cuda(_)) => Ok(Arc::new(NcclBackend::open(table.hosts.address)?)),
            (None | Some("peer"), Place::Cuda(_)) => {
                let obstacle = match members.iter().all(|&rank| table.is_local(rank)) {
                    true => PeerBackend::obstacle(members, locations),
                    false => Some(format!("the job spans {} hosts", table.hosts.count())),
                };
                match (obstacle, name) {
                    (None, _) => Ok(self.peer(calc)?),
                    (Some(_), None) => Ok(Arc::new(NcclBackend::open(table.hosts.address)?)),
                    (Some(obstacle), Some(_)) => Err(error!(
                        Invalid,
                        "the peer engine needs separate processes on one GPU, but {obstacle}"
                    )),
                }
            }
            (name, _) => {
                let name = name.unwrap_or_default();
                ensure!(!BUILT_IN_ENGINES.contains(&name), "the {name} engine does not run on {place}");
                let known =
                    list(BUILT_IN_ENGINES.into_iter().chain(self.registered.keys().map(String::as_str)));
                Err(error!(Unavailable, "there is no engine `{name}`; there are {known}"))
            }
        }
    }

    /// Without a name: shared memory within a host, and Gloo between hosts.
    fn on_cpu(&self, name: Option<&str>) -> Result<Arc<dyn Backend>> {
        let (table, mut opened) = (&self.monitor.table, lock(&self.cpu));
        let key = name.map(str::to_owned);
        if let Some(backend) = opened.get(&key) {
            return Ok(Arc::clone(backend));
        }
        let (hosts, store) = (&table.hosts, Arc::clone(&self.store));
        let shm = Arc::new(ShmBackend(Arc::clone(&table.file)));
        let backend: Arc<dyn Backend> = match name {
            Some("gloo") => {
                Arc::new(SpanningBackend::new(None, Ok(gloo_network(hosts.address)?), store, table.rank))
            }
            _ if hosts.count() == 1 => shm,
            _ => {
                // An error here is kept for the first ring that spans hosts.
                let between_hosts = match name {
                    None => gloo_network(hosts.address),
                    Some(_) => {
                        Err(error!(Invalid, "the shm engine stays on one host; name no engine, or gloo"))
                    }
                };
                Arc::new(SpanningBackend::new(Some((shm, hosts.clone())), between_hosts, store, table.rank))
            }
        };
        Ok(Arc::clone(opened.entry(key).or_insert(backend)))
    }

    fn peer(&self, calc: &Stream) -> Result<Arc<PeerBackend>> {
        let mut peers = lock(&self.peers);
        if let Some(peer) = peers.get(&calc.place()) {
            return Ok(Arc::clone(peer));
        }
        let peer = Arc::new(PeerBackend::new(&self.monitor, calc)?);
        Ok(Arc::clone(peers.entry(calc.place()).or_insert(peer)))
    }

    /// Lets go of the backends, which frees what ended rings have left on a GPU.
    pub(crate) fn close(&self) {
        lock(&self.cpu).clear();
        lock(&self.peers).clear();
    }
}
