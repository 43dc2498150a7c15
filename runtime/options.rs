//! What a runtime is started with.

#![deny(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Runtime;
use crate::bootstrap::{RankConfig, join};
use crate::device::cuda::{CudaDevice, gpu_count};
use crate::device::{Device, Place, Stream};
use crate::engine::nccl::NcclBackend;
use crate::engine::peer::PeerBackend;
use crate::engine::shm::ShmBackend;
use crate::engine::spanning::{SharedStore, SpanningBackend};
use crate::engine::{Backend, gloo_network};
use crate::error::{Result, ensure, error, list};
use crate::flags::{Flag, Flags};
use crate::monitor::Monitor;

pub(crate) const BUILT_IN_ENGINES: [&str; 4] = ["shm", "gloo", "nccl", "peer"];
/// Stands for the engine that suits where the ranks turn out to be.
const GPU_DEFAULT: &str = "peer or nccl";

type OpenDevice = dyn Fn(u32) -> Result<Arc<dyn Device>> + Send + Sync;

/// Settings for one rank's [`Runtime`].
///
/// ```no_run
/// let options = ringops::RuntimeOptions::from_env()?;
/// let gpu = options.local_gpu()?;
/// let runtime = options.place(gpu).timeout(std::time::Duration::from_secs(60)).start()?;
/// # Ok::<(), ringops::Error>(())
/// ```
#[derive(Clone)]
pub struct RuntimeOptions {
    seat: RankConfig,
    place: Place,
    engine: Option<String>,
    timeout: Duration,
    flags: Option<Flags>,
    devices: Devices,
    engines: BTreeMap<String, Arc<dyn Backend>>,
}

/// Other vendors' devices, by name.
#[derive(Clone, Default)]
pub(super) struct Devices(BTreeMap<&'static str, Arc<OpenDevice>>);

impl Devices {
    /// Opens a place and returns its calc stream.
    pub(super) fn open(&self, place: Place) -> Result<Stream> {
        let device: Arc<dyn Device> = match place {
            Place::Cpu => return Ok(Stream::cpu()),
            Place::Cuda(index) => Arc::new(CudaDevice::open(index)?),
            Place::Custom(name, index) => {
                self.0.get(name).ok_or_else(|| error!(Unavailable, "no device is registered as `{name}`"))?(
                    index,
                )?
            }
        };
        Ok(Stream::calc(place, device))
    }
}

impl RuntimeOptions {
    /// How long any wait may last, unless [`RuntimeOptions::timeout`] says otherwise.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

    /// One of `size` ranks on this host. They find each other by `job`, which no other job of
    /// this user may start under at the same time.
    pub fn new(job: impl Into<String>, rank: usize, size: usize) -> Self {
        Self::seated(RankConfig::local(job.into(), rank, size))
    }

    /// The rank that torchrun, Paddle's launcher, srun, Open MPI or MPICH has started, or that
    /// `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` describe, or else a job of one.
    pub fn from_env() -> Result<Self> {
        RankConfig::from_env().map(Self::seated)
    }

    /// One of the `size` ranks that have this id, on any hosts. They make a job of their own.
    pub fn from_id(id: &crate::RingId, rank: usize, size: usize) -> Result<Self> {
        RankConfig::from_id(id, rank, size).map(Self::seated)
    }

    /// Options for every rank of a new job, to start on a thread each.
    ///
    /// ```
    /// use ringops::{Reduction, RuntimeOptions};
    ///
    /// let count = |options: RuntimeOptions| {
    ///     let mut ranks = [1_i32];
    ///     options.start()?.world()?.all_reduce(&mut ranks, Reduction::Sum).map(|()| ranks)
    /// };
    /// let job = RuntimeOptions::local_job(3)?.into_iter();
    /// for thread in Vec::from_iter(job.map(|options| std::thread::spawn(move || count(options)))) {
    ///     assert_eq!(thread.join().unwrap()?, [3]);
    /// }
    /// # Ok::<(), ringops::Error>(())
    /// ```
    pub fn local_job(size: usize) -> Result<Vec<Self>> {
        let job = RankConfig::new_job()?;
        RankConfig::local(job.clone(), 0, size).validate()?;
        Ok((0..size).map(|rank| Self::new(&job, rank, size)).collect())
    }

    pub(crate) fn seated(seat: RankConfig) -> Self {
        let (place, engine, flags, devices, engines) = Default::default();
        Self { seat, place, engine, timeout: Self::DEFAULT_TIMEOUT, flags, devices, engines }
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> usize {
        self.seat.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.seat.size
    }

    /// This rank's number on its host, if the launcher says, and else its rank.
    pub fn local_rank(&self) -> usize {
        self.seat.local_rank
    }

    /// The GPU that is meant for this rank: a host's ranks take the visible ones in turn.
    pub fn local_gpu(&self) -> Result<Place> {
        gpu_count().map(|visible| Place::Cuda(self.seat.gpu_among(visible)))
    }

    /// Where tensors live. The default is the CPU.
    #[must_use]
    pub fn place(mut self, place: Place) -> Self {
        self.place = place;
        self
    }

    /// The engine's name. On the CPU the default is `shm` within a host and `gloo` between hosts,
    /// and naming either uses it alone. On a GPU it is `peer` if the ranks are separate processes
    /// on the same one, and else `nccl`. On another vendor's device it has the device's name.
    #[must_use]
    pub fn engine(mut self, name: impl Into<String>) -> Self {
        self.engine = Some(name.into());
        self
    }

    /// How long any wait may go without progress.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Flag values to use instead of the environment's.
    #[must_use]
    pub fn flags(mut self, flags: Flags) -> Self {
        self.flags = Some(flags);
        self
    }

    /// Adds the devices that [`Place::Custom`] names as `name`. `open` gets the index.
    ///
    /// # Safety
    /// Tensors can pass between runtimes, so all devices that this process opens for one name and
    /// index must take each other's addresses.
    #[must_use]
    #[expect(unsafe_code, reason = "it only states a contract")]
    pub unsafe fn register_device(
        mut self,
        name: &'static str,
        open: impl Fn(u32) -> Result<Arc<dyn Device>> + Send + Sync + 'static,
    ) -> Self {
        self.devices.0.insert(name, Arc::new(open));
        self
    }

    /// Adds an engine.
    #[must_use]
    pub fn register_engine(mut self, name: impl Into<String>, backend: Arc<dyn Backend>) -> Self {
        self.engines.insert(name.into(), backend);
        self
    }

    /// Joins the job. Returns once all its ranks have, and agree on the settings.
    pub fn start(self) -> Result<Runtime> {
        let flags = self.flags.map_or_else(Flags::from_env, Ok)?;
        let mut settings = vec![("the engine".to_owned(), self.engine_name().to_owned())];
        settings.extend(Flag::all().map(|flag| (flag.name().to_owned(), flags.get(flag).to_string())));
        let (monitor, store, checksum) = join(&self.seat, settings, self.timeout)?;
        let store = Arc::new(store);

        let opened = self
            .devices
            .open(self.place)
            .and_then(|calc| Ok((self.backend(&monitor, store.clone(), &calc)?, calc)));
        let (backend, calc) = opened.inspect_err(|cause| monitor.abort(cause))?;
        Ok(Runtime::assemble(monitor, store, checksum, flags, backend, self.devices, calc))
    }

    fn engine_name(&self) -> &str {
        self.engine.as_deref().unwrap_or(match self.place {
            Place::Cpu => "shm",
            Place::Cuda(_) => GPU_DEFAULT,
            Place::Custom(name, _) => name,
        })
    }

    fn backend(&self, monitor: &Monitor, store: SharedStore, calc: &Stream) -> Result<Arc<dyn Backend>> {
        let (engine, table, hosts) = (self.engine_name(), &monitor.table, &monitor.table.hosts);
        if let Some(registered) = self.engines.get(engine) {
            return Ok(Arc::clone(registered));
        }
        let shm = || Arc::new(ShmBackend(Arc::clone(&table.file)));
        Ok(match (engine, self.place) {
            ("shm", Place::Cpu) if hosts.count() == 1 => shm(),
            ("shm", Place::Cpu) => {
                let far = match self.engine {
                    None => gloo_network(hosts.address),
                    Some(_) => {
                        Err(error!(Invalid, "the shm engine stays on one host; name no engine, or gloo"))
                    }
                };
                Arc::new(SpanningBackend::new(Some((shm(), hosts.clone())), far, store, table.rank))
            }
            ("gloo", Place::Cpu) => {
                Arc::new(SpanningBackend::new(None, Ok(gloo_network(hosts.address)?), store, table.rank))
            }
            ("nccl", Place::Cuda(_)) => Arc::new(NcclBackend::open(hosts.address)?),
            ("peer" | GPU_DEFAULT, Place::Cuda(_)) => match PeerBackend::open(monitor, &*store, calc)? {
                Ok(peer) => Arc::new(peer),
                Err(_) if engine == GPU_DEFAULT => Arc::new(NcclBackend::open(hosts.address)?),
                Err(obstacle) => {
                    return Err(error!(
                        Invalid,
                        "the peer engine needs separate processes on one GPU, but {obstacle}"
                    ));
                }
            },
            _ => {
                ensure!(
                    !BUILT_IN_ENGINES.contains(&engine),
                    "the {engine} engine does not run on {}",
                    self.place
                );
                let known = list(BUILT_IN_ENGINES.into_iter().chain(self.engines.keys().map(String::as_str)));
                return Err(error!(Unavailable, "there is no engine `{engine}`; there are {known}"));
            }
        })
    }
}
