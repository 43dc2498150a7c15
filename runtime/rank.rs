//! One rank's share of a job.

#![forbid(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::legacy::LegacyComms;
use super::manager::{ContextState, Contexts};
use super::options::Devices;
use super::{CommContextManager, LegacyTable, RuntimeOptions};
use crate::bootstrap::IdChecksum;
use crate::bootstrap::{JobStore, Store};
use crate::device::{Allocator, AllocatorKind, DeviceContext, Place, Stream};
use crate::engine::Backend;
use crate::error::{Error, Result, error};
use crate::flags::{Flag, Flags};
use crate::monitor::{JobBarrier, Monitor};
use crate::tensor::{Tensor, TensorView};

/// How long dropping a runtime waits for device engines to end: after a failure, and otherwise.
const TEARDOWN: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20)];

/// One rank of a job: its place, its flags, and both stores of rings.
///
/// One thread at a time issues a rank's calls, which is what lets a cycle of waits be told from a
/// slow rank. So a runtime can move between threads but not be shared.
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
    pub(crate) monitor: Arc<Monitor>,
    pub(super) backend: Arc<dyn Backend>,
    pub(super) checksum: IdChecksum,
    pub(super) legacy: RefCell<LegacyComms>,
    pub(super) contexts: RefCell<Contexts>,
    pub(super) groups: RefCell<BTreeMap<u32, Arc<ContextState>>>,
    /// How many rings this rank has made under each key of a store.
    pub(super) generations: RefCell<HashMap<String, u64>>,
    /// Whether a program has made rings of its own, so that ring 0 is not implied.
    pub(crate) ran_startup: Cell<bool>,
    /// Temporaries of operators that are called outside a plan.
    pub(crate) scratch: RefCell<Vec<Tensor>>,
    pub(super) store: Arc<JobStore>,
    flags: Cell<Flags>,
    devices: Devices,
    /// The calc stream of each open place; the first is the current one.
    calc_streams: RefCell<Vec<Stream>>,
}

impl Runtime {
    /// Joins the job that the environment describes, on the CPU; see [`RuntimeOptions::from_env`].
    pub fn from_env() -> Result<Self> {
        RuntimeOptions::from_env()?.start()
    }

    pub(super) fn assemble(
        monitor: Arc<Monitor>,
        store: Arc<JobStore>,
        checksum: IdChecksum,
        flags: Flags,
        backend: Arc<dyn Backend>,
        devices: Devices,
        calc: Stream,
    ) -> Self {
        let (legacy, contexts, groups, generations, ran_startup, scratch) = Default::default();
        let (flags, calc_streams) = (Cell::new(flags), RefCell::new(vec![calc]));
        Self {
            monitor,
            backend,
            checksum,
            legacy,
            contexts,
            groups,
            generations,
            ran_startup,
            scratch,
            store,
            flags,
            devices,
            calc_streams,
        }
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
        self.calc_streams.borrow()[0].place()
    }

    /// The value of a flag.
    #[inline]
    pub fn flag(&self, flag: Flag) -> bool {
        self.flags.get().get(flag)
    }

    /// Changes a flag for this rank. Rings stay where they were made.
    pub fn set_flag(&self, flag: Flag, value: bool) {
        self.flags.set(self.flags.get().with(flag, value));
    }

    /// The store that all of the job's ranks share.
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
    /// in which all ranks use such tensors works on them directly, without staging.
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
        self.calc_streams.borrow()[0].clone()
    }

    pub(super) fn select_device(&self, index: u32) -> Result<()> {
        let place = self.place().with_index(index);
        let mut streams = self.calc_streams.borrow_mut();
        let known = streams.iter().position(|stream| stream.place() == place).unwrap_or(streams.len());
        if known == streams.len() {
            streams.push(self.devices.open(place)?);
        }
        streams.swap(0, known);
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

    /// Returns once every rank has called it, which shows that none has failed. It uses no ring.
    pub fn finish(&self) -> Result<()> {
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
        let panic = std::thread::panicking().then(|| error!(PeerLost, "rank {} panicked", self.rank()));
        let failure = self.monitor.first_failure().or(panic);
        failure.iter().for_each(|cause| self.abort(cause));
        drop((self.legacy.take(), self.contexts.take(), self.groups.take()));
        self.monitor.table.leave();
        self.monitor.shut_down(TEARDOWN[usize::from(failure.is_none())]);
    }
}
