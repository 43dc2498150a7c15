//! One rank's share of a job.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use super::options::Devices;
use super::resolver::RingStores;
use super::store_all_gather::all_gather;
use super::survivors::PostedKeys;
use super::{CommContextManager, LegacyTable, RuntimeOptions};
use crate::bootstrap::{IdChecksum, JobStore, Store};
use crate::device::{Allocator, AllocatorKind, DeviceContext, Place, Stream, lock};
use crate::engine::{Backend, Engines};
use crate::error::{Error, Result, ensure};
use crate::flags::{Flag, Flags};
use crate::monitor::{JobBarrier, Membership, Monitor, Site};
use crate::tensor::{Tensor, TensorView};

/// One rank of a job: its place, its flags, and both stores of rings.
///
/// Any thread can use it. Calls on one ring run in the order issued, so threads that communicate at
/// the same time each need a ring of their own. Plans are built by one thread at a time.
///
/// ```
/// use ringops::{Reduction, Runtime};
///
/// let runtime = Runtime::from_env()?;
/// let mut gradients = [runtime.rank() as f32 + 1.0; 4];
/// runtime.world()?.all_reduce(&mut gradients, Reduction::Sum)?;
/// assert_eq!(gradients[0], (1..=runtime.size()).sum::<usize>() as f32);
/// # Ok::<(), ringops::Error>(())
/// ```
pub struct Runtime {
    /// Dropped first, so that engines end before their backends and devices.
    pub(super) membership: Arc<Membership>,
    pub(crate) monitor: Arc<Monitor>,
    pub(super) store: Arc<JobStore>,
    pub(super) checksum: IdChecksum,
    pub(super) engines: Engines,
    /// The engine of the rings in both stores, which is chosen for the whole job.
    pub(super) backend: Arc<dyn Backend>,
    pub(super) rings: Arc<Mutex<RingStores>>,
    /// Held while ring 0 is made on demand.
    pub(super) making_world: Mutex<()>,
    /// How often this rank has used each key of a store.
    pub(super) generations: Mutex<HashMap<String, u64>>,
    /// The key of each id that this rank has put in the job's store, until that ring is connected.
    pub(super) id_keys: Mutex<HashMap<Vec<u8>, String>>,
    /// Held while this rank shrinks a group.
    pub(super) shrink_keys: Mutex<PostedKeys>,
    /// Whether a program has made rings of its own, so that ring 0 is not implied.
    pub(crate) ran_startup: AtomicBool,
    /// Temporaries of operators that are called outside a plan.
    pub(crate) scratch: Mutex<Vec<Tensor>>,
    /// By GPU and handle.
    pub(super) framework_streams: Mutex<HashMap<(u32, usize), Stream>>,
    flags: [AtomicBool; Flag::COUNT],
    devices: Devices,
    /// The calc stream of the place that it started on, and those of places opened since.
    first_calc_stream: Stream,
    other_calc_streams: Mutex<Vec<Stream>>,
    device_index: AtomicU32,
}

impl Runtime {
    /// Joins the job that the environment describes, on the CPU; see [`RuntimeOptions::from_env`].
    pub fn from_env() -> Result<Self> {
        RuntimeOptions::from_env()?.start()
    }

    /// Opens the place and chooses the engine of a rank that has joined its job.
    pub(super) fn new(
        (monitor, store, checksum): (Arc<Monitor>, JobStore, IdChecksum),
        options: RuntimeOptions,
        flags: Flags,
    ) -> Result<Self> {
        monitor.is_single_threaded.store(options.is_single_threaded, Relaxed);
        let (membership, store) = (Membership::new(Arc::clone(&monitor)), Arc::new(store));
        let engines = Engines::new(Arc::clone(&monitor), store.clone(), options.engines);
        let (name, everyone) = (options.engine.as_deref(), Vec::from_iter(0..monitor.table.size));
        let opened = options.devices.open(options.place).and_then(|calc| {
            let locations = match engines.location(name, &calc)?.filter(|_| !monitor.table.spans_hosts()) {
                Some(own) => {
                    all_gather(&monitor, &*store, "the engine", 0, &own, everyone.iter().copied().collect())?
                }
                None => Default::default(),
            };
            Ok((engines.select(name, &calc, &everyone, &Vec::from_iter(locations.into_values()))?, calc))
        });
        let (backend, calc) = opened.inspect_err(|cause| monitor.abort(cause))?;
        let runtime = Self {
            membership,
            monitor,
            store,
            checksum,
            engines,
            backend,
            rings: Arc::default(),
            making_world: Mutex::default(),
            generations: Mutex::default(),
            id_keys: Mutex::default(),
            shrink_keys: Mutex::default(),
            ran_startup: AtomicBool::default(),
            scratch: Mutex::default(),
            framework_streams: Mutex::default(),
            flags: Default::default(),
            devices: options.devices,
            device_index: calc.place().index().into(),
            first_calc_stream: calc,
            other_calc_streams: Mutex::default(),
        };
        Flag::all().for_each(|flag| runtime.set_flag(flag, flags.get(flag)));
        Ok(runtime)
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> usize {
        self.monitor.table.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.monitor.table.size
    }

    /// Where its tensors live.
    #[inline]
    pub fn place(&self) -> Place {
        self.first_calc_stream.place().with_index(self.device_index.load(Relaxed))
    }

    /// The value of a flag.
    #[inline]
    pub fn flag(&self, flag: Flag) -> bool {
        self.flags[flag as usize].load(Relaxed)
    }

    /// Changes a flag for this rank. Rings stay where they were made.
    ///
    /// ```
    /// use ringops::{Flag, Runtime};
    ///
    /// let runtime = Runtime::from_env()?;
    /// runtime.set_flag(Flag::DynamicStaticUnifiedComm, true);
    /// runtime.context_manager().create_comm_context(runtime.store(), "3", runtime.rank(), runtime.size())?;
    /// runtime.ring(3)?.barrier()?;
    ///
    /// runtime.set_flag(Flag::DynamicStaticUnifiedComm, false);
    /// assert_eq!(
    ///     runtime.ring(3).err().unwrap().to_string(),
    ///     "ring 3 is in the context manager, but FLAGS_dynamic_static_unified_comm is false, \
    ///      which selects the legacy table",
    /// );
    /// # Ok::<(), ringops::Error>(())
    /// ```
    pub fn set_flag(&self, flag: Flag, value: bool) {
        self.flags[flag as usize].store(value, Relaxed);
        if flag == Flag::StrictCheck {
            self.monitor.table.is_strict.store(value, Relaxed);
        }
    }

    /// The store that all of the job's ranks share.
    ///
    /// Each host has a copy. `set` returns before the other hosts have the value, so give `get` a timeout. If two
    /// hosts set a key at once, all keep the same one of the two values. After [`Runtime::finish`], every rank
    /// sees every earlier `set`, and any process may exit. Dropping a runtime waits for at most 2 s until the
    /// other hosts have all that the rank posted.
    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    /// The rings of the unified path.
    pub fn context_manager(&self) -> CommContextManager<'_> {
        CommContextManager(self)
    }

    /// The rings of the legacy path.
    pub fn legacy_table(&self) -> LegacyTable<'_> {
        LegacyTable(self)
    }

    /// The calc stream and the allocators of its place.
    pub fn device_context(&self) -> DeviceContext {
        DeviceContext::new(self.calc_stream())
    }

    /// Memory on the runtime's place for tensors that are communicated again and again.
    ///
    /// On the CPU, tensors from 32 KiB on lie in an arena that the host's ranks share. A collective
    /// in which all ranks use such tensors works on them directly, without staging, from its second
    /// call on. No peer writes a tensor after the call has returned, even if it failed.
    ///
    /// ```
    /// use ringops::{DType, Reduction, Runtime, Tensor};
    ///
    /// let runtime = Runtime::from_env()?;
    /// let mut gradients = Tensor::zeros_in(&runtime.shared_allocator(), DType::F32, &[1 << 18])?;
    /// runtime.world()?.all_reduce(&mut gradients, Reduction::Sum)?;
    /// # Ok::<(), ringops::Error>(())
    /// ```
    pub fn shared_allocator(&self) -> Allocator {
        match self.place() {
            Place::Cpu => Allocator::drawing_on(self.monitor.arena.clone()),
            _ => self.calc_stream().allocator(AllocatorKind::Device),
        }
    }

    pub(crate) fn uses_shared_memory(&self) -> bool {
        self.backend.is_shared_memory()
    }

    pub(crate) fn calc_stream(&self) -> Stream {
        self.find_calc_stream(self.place()).unwrap_or_else(|| self.first_calc_stream.clone())
    }

    #[inline]
    fn find_calc_stream(&self, place: Place) -> Option<Stream> {
        if place == self.first_calc_stream.place() {
            return Some(self.first_calc_stream.clone());
        }
        lock(&self.other_calc_streams).iter().find(|stream| stream.place() == place).cloned()
    }

    /// The calc stream of any place, which is opened at first use.
    pub(super) fn open(&self, place: Place) -> Result<Stream> {
        ensure!(!self.membership.has_left(), "this rank has left its job");
        if let Some(known) = self.find_calc_stream(place) {
            return Ok(known);
        }
        let opened = self.devices.open(place)?;
        lock(&self.other_calc_streams).push(opened.clone());
        // Another thread may have been quicker.
        Ok(self.find_calc_stream(place).unwrap_or(opened))
    }

    pub(super) fn select_device(&self, index: u32) -> Result<()> {
        let place = self.open(self.place().with_index(index))?.place();
        self.device_index.store(place.index(), Relaxed);
        Ok(())
    }

    /// Copies a tensor to the runtime's place.
    pub fn upload<'a>(&self, tensor: impl Into<TensorView<'a>>) -> Result<Tensor> {
        self.copy_to(tensor.into(), AllocatorKind::Device)
    }

    /// Copies a tensor to the CPU, once the calc stream's work is done.
    pub fn download<'a>(&self, tensor: impl Into<TensorView<'a>>) -> Result<Tensor> {
        self.synchronize()?;
        self.copy_to(tensor.into(), AllocatorKind::Host)
    }

    fn copy_to(&self, tensor: TensorView<'_>, kind: AllocatorKind) -> Result<Tensor> {
        let stream = self.calc_stream();
        let mut copy = Tensor::allocate(&stream.allocator(kind), *tensor.spec())?;
        stream.copy(tensor, copy.view_mut())?;
        // The borrow ends here, and a copy within the device has only been queued.
        if tensor.place() != Place::Cpu && copy.place() != Place::Cpu {
            self.synchronize()?;
        }
        Ok(copy)
    }

    /// Waits for the calc stream's work.
    pub fn synchronize(&self) -> Result<()> {
        self.monitor.synchronize(&self.calc_stream())
    }

    /// Returns once every rank has called it, which shows that none has failed. It uses no ring,
    /// and does not wait for ranks that this one's [`Runtime::shrink`] has left out.
    #[track_caller]
    pub fn finish(&self) -> Result<()> {
        let _site = Site::here().enter();
        self.synchronize()?;
        self.monitor.first_failure().map_or(Ok(()), Err)?;
        self.monitor.job_barrier(JobBarrier::Finish, 0).map(drop)
    }

    /// Gives up: fails this rank's rings, so that ranks that wait for it get `cause` as their error.
    pub fn abort(&self, cause: &Error) {
        self.monitor.abort(cause);
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.membership.abort_if_failed();
        let rings = std::mem::take(&mut *lock(&self.rings));
        drop(rings);
    }
}
