//! What a runtime is started with.

#![deny(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Runtime;
use crate::bootstrap::{RankConfig, RingId, join};
use crate::comm::Ring;
use crate::device::cuda::{CudaDevice, gpu_count};
use crate::device::{Device, Place, Stream};
use crate::engine::Backend;
use crate::error::{Result, error};
use crate::flags::{Flag, Flags};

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
    config: RankConfig,
    pub(super) place: Place,
    pub(super) engine: Option<String>,
    timeout: Duration,
    flags: Option<Flags>,
    pub(super) is_single_threaded: bool,
    pub(super) devices: Devices,
    pub(super) engines: BTreeMap<String, Arc<dyn Backend>>,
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
        Self::with_config(RankConfig::local(job.into(), rank, size))
    }

    /// The rank that torchrun, Paddle's launcher, srun, Open MPI or MPICH has started, or that
    /// `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` describe, or else a job of one. A rank of
    /// another launcher is refused, unless `RINGOPS_ALONE=1` asks for a job of one.
    pub fn from_env() -> Result<Self> {
        RankConfig::from_env().map(Self::with_config)
    }

    /// One of the `size` ranks that have this id, on any hosts. They make a job of their own.
    pub fn from_id(id: &RingId, rank: usize, size: usize) -> Result<Self> {
        RankConfig::from_id(id, rank, size).map(Self::with_config)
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

    pub(crate) fn with_config(config: RankConfig) -> Self {
        let (place, engine, flags, is_single_threaded, devices, engines) = Default::default();
        Self {
            config,
            place,
            engine,
            timeout: Self::DEFAULT_TIMEOUT,
            flags,
            is_single_threaded,
            devices,
            engines,
        }
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> usize {
        self.config.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.config.size
    }

    /// This rank's number on its host, if the launcher says, and else its rank.
    pub fn local_rank(&self) -> usize {
        self.config.local_rank
    }

    /// The GPU that is meant for this rank: a host's ranks take the visible ones in turn.
    pub fn local_gpu(&self) -> Result<Place> {
        gpu_count().map(|visible| Place::Cuda(self.config.gpu_among(visible)))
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

    pub(crate) fn rendezvous_timeout(mut self, timeout: Duration) -> Self {
        self.config.rendezvous_timeout = Some(timeout);
        self
    }

    /// Promises that one thread at a time makes this rank's calls, so that a cycle of waits is a
    /// deadlock at once, whatever else the process runs.
    ///
    /// Otherwise a cycle is only printed, and left to the timeout, while some other thread of the
    /// process, a library's too, is running or waits for something outside it.
    #[must_use]
    pub fn single_threaded(mut self) -> Self {
        self.is_single_threaded = true;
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
        Runtime::new(join(&self.config, settings, self.timeout)?, self, flags)
    }

    /// What ranks must agree on. A GPU's default depends on where the ranks turn out to be.
    fn engine_name(&self) -> &str {
        self.engine.as_deref().unwrap_or(match self.place {
            Place::Cpu => "shm",
            Place::Cuda(_) => "peer or nccl",
            Place::Custom(name, _) => name,
        })
    }
}

impl Ring<'static> {
    /// Joins the ring with this id as member `rank` of `size`, on the CPU. Returns once all have.
    ///
    /// For another place or timeout, start [`RuntimeOptions::from_id`] and take its [`Runtime::world`].
    pub fn from_id(id: &RingId, rank: usize, size: usize) -> Result<Self> {
        RuntimeOptions::from_id(id, rank, size)?.start()?.world()
    }
}
