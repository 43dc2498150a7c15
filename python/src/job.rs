//! This process's part in a job, on which the package's functions work, and the flags.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringops::internal::{Launched, check_peers};
use ringops::{
    Executor, Flag, Flags, ParallelContext, ParallelStrategy, Place, PrefixStore, Result, Runtime,
    RuntimeOptions,
};

use crate::error::{Outcome, invalid};
use crate::fork::Unforked;
use crate::rank::Rank;
use crate::ring::{Address, Ring};

/// What `set_flags` has made of the environment's values.
static FLAGS: Mutex<Option<Flags>> = Mutex::new(None);

/// The flags that a runtime of this process starts with. Call it with the GIL held.
pub fn flags() -> Result<Flags> {
    FLAGS.lock().unwrap_or_else(PoisonError::into_inner).map_or_else(Flags::from_env, Ok)
}

#[pyfunction]
pub fn get_flag(name: &str) -> Outcome<bool> {
    Ok(flags()?.get(Flag::from_name(name)?))
}

#[pyfunction]
pub fn set_flag(py: Python<'_>, name: &str, value: bool, job: Option<&Job>) -> Outcome<()> {
    let flag = Flag::from_name(name)?;
    let changed = flags()?.with(flag, value);
    *FLAGS.lock().unwrap_or_else(PoisonError::into_inner) = Some(changed);
    let set = |runtime: &Runtime| {
        runtime.set_flag(flag, value);
        Ok(())
    };
    job.map_or(Ok(()), |job| job.0.rank.run(py, set))
}

/// The rank and the size that the launcher has given this process.
#[pyfunction]
pub fn launched_as() -> Outcome<(usize, usize)> {
    Ok(RuntimeOptions::from_env().map(|options| (options.rank(), options.size()))?)
}

/// A runtime's executors, by number. They borrow it, so they are kept here and end before it does.
#[derive(Default)]
pub struct Executors {
    pub table: HashMap<u64, Executor<'static>>,
    pub made: u64,
}

// SAFETY: an executor lacks `Send` only for its reference to the runtime, and is used or dropped
// only by the thread that has the runtime.
unsafe impl Send for Executors {}

/// The fields are dropped in this order.
pub struct Member {
    /// Absent once the rank is leaving.
    executors: Unforked<Mutex<Option<Executors>>>,
    pub rank: Rank,
    /// The rank's number, the job's size and the device.
    seat: (usize, usize, Place),
}

impl Member {
    /// # Safety
    /// `runtime` is this member's, and `work` keeps it nowhere but in the executors.
    pub unsafe fn with_executors<T>(
        &self,
        runtime: &Runtime,
        work: impl FnOnce(&'static Runtime, &mut Executors) -> Result<T>,
    ) -> Result<T> {
        let mut executors = self.executors.get()?.lock().unwrap_or_else(PoisonError::into_inner);
        let executors = executors.as_mut().ok_or_else(|| invalid("this rank has left its job"))?;
        // SAFETY: the runtime stays where it is, behind an `Arc`, until the executors have ended.
        work(unsafe { &*std::ptr::from_ref(runtime) }, executors)
    }
}

/// One runtime. The package documents what its methods do.
#[pyclass(frozen, module = "ringops._native")]
pub struct Job(pub Arc<Member>);

fn place(device: &str, options: &RuntimeOptions) -> Result<Place> {
    match (device, device.strip_prefix("cuda:").map(str::parse)) {
        ("cpu", _) => Ok(Place::Cpu),
        ("cuda", _) => options.local_gpu(),
        (_, Some(Ok(index))) => Ok(Place::Cuda(index)),
        _ => Err(invalid(format!("the device is cpu, cuda or cuda:N, not `{device}`"))),
    }
}

fn duration(seconds: f64) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(seconds).ok().filter(|duration| !duration.is_zero());
    duration
        .ok_or_else(|| invalid(format!("the timeout must be a positive number of seconds, not {seconds}")))
}

#[pymethods]
impl Job {
    /// `variables` stand in for the environment, if given.
    #[new]
    fn new(
        py: Python<'_>,
        device: &str,
        engine: Option<String>,
        timeout: f64,
        variables: Option<HashMap<String, String>>,
    ) -> Outcome<Self> {
        let options = match &variables {
            Some(variables) => {
                let pairs: Vec<_> = variables.iter().map(|(name, text)| (&**name, text.clone())).collect();
                Launched::new(&pairs)?.options()
            }
            None => RuntimeOptions::from_env()?,
        };
        let place = place(device, &options)?;
        let seat = (options.rank(), options.size(), place);
        let options = options.place(place).timeout(duration(timeout)?).flags(flags()?);
        let rank = Rank::start(py, engine.into_iter().fold(options, RuntimeOptions::engine))?;
        let executors = Unforked::new(Mutex::new(Some(Executors::default())));
        Ok(Self(Arc::new(Member { executors, rank, seat })))
    }

    /// It takes no turn, so it also serves a forked child, a signal handler or a second thread.
    fn seat(&self) -> (usize, usize, String) {
        let (rank, size, place) = self.0.seat;
        (rank, size, place.to_string())
    }

    fn finish(&self, py: Python<'_>) -> Outcome<()> {
        self.0.rank.run(py, Runtime::finish)
    }

    /// Ends the call that a daemon thread is in, if any, which would hold up the process's exit.
    fn abandon_other_threads(&self) {
        self.0.rank.abort_if_busy();
    }

    /// Does nothing in a forked child, or a second time.
    fn close(&self, py: Python<'_>) -> Outcome<()> {
        let Ok(executors) = self.0.executors.get() else { return Ok(()) };
        self.0.rank.close_after(py, || *executors.lock().unwrap_or_else(PoisonError::into_inner) = None)
    }

    fn world(&self, py: Python<'_>) -> Outcome<Ring> {
        self.0.rank.run(py, |runtime| runtime.world().map(drop))?;
        self.ring(py, 0)
    }

    fn ring(&self, py: Python<'_>, ring_id: u32) -> Outcome<Ring> {
        Ring::find(py, &self.0, Address::Id(ring_id))
    }

    fn create_ring(&self, py: Python<'_>, ring_id: u32, members: Vec<usize>) -> Outcome<Ring> {
        self.0.rank.run(py, |runtime| runtime.create_ring(ring_id, &members))?;
        self.ring(py, ring_id)
    }

    fn destroy_ring(&self, py: Python<'_>, ring_id: u32) -> Outcome<()> {
        self.0.rank.run(py, |runtime| {
            runtime.destroy_ring(ring_id);
            Ok(())
        })
    }

    fn set_device_id(&self, py: Python<'_>, index: u32) -> Outcome<()> {
        self.0.rank.run(py, |runtime| runtime.context_manager().set_device_id(index))
    }

    /// The ring's id goes through the store of `store`, another job, under `prefix`.
    fn create_context(
        &self,
        store: &Bound<'_, Job>,
        prefix: &str,
        key: &str,
        rank: usize,
        size: usize,
    ) -> Outcome<()> {
        let keeper = &store.get().0;
        if Arc::ptr_eq(keeper, &self.0) {
            return Err(invalid("the store must be another job's").into());
        }
        self.0.rank.run(store.py(), |runtime| {
            keeper.rank.enter(|keeper| {
                let store = PrefixStore::new(prefix, keeper.store());
                runtime.context_manager().create_comm_context(&store, key, rank, size)
            })
        })
    }

    fn has_context(&self, py: Python<'_>, key: &str) -> Outcome<bool> {
        self.0.rank.run(py, |runtime| Ok(runtime.context_manager().has(key)))
    }

    fn context(&self, py: Python<'_>, key: String) -> Outcome<Ring> {
        Ring::find(py, &self.0, Address::Key(key))
    }

    fn release_context(&self, py: Python<'_>, key: &str) -> Outcome<bool> {
        self.0.rank.run(py, |runtime| Ok(runtime.context_manager().release(key)))
    }

    /// Makes one ring of a parallel context, or else all. `strategy` has its attributes.
    fn init_parallel(&self, strategy: &Bound<'_, PyAny>, ring_id: Option<u32>) -> Outcome<()> {
        let field = |name| strategy.getattr(name);
        let mut own = ParallelStrategy::new(field("nranks")?.extract()?, field("local_rank")?.extract()?);
        (own.trainer_endpoints, own.nrings) =
            (field("trainer_endpoints")?.extract()?, field("nrings")?.extract()?);
        self.0.rank.run(strategy.py(), |runtime| {
            let context = ParallelContext::new(runtime, own, runtime.place())?;
            ring_id.map_or_else(|| context.init(), |ring_id| context.init_with_ring_id(ring_id))
        })
    }

    fn store_set(&self, py: Python<'_>, key: &str, value: &[u8]) -> Outcome<()> {
        self.0.rank.run(py, |runtime| runtime.store().set(key, value))
    }

    /// Fails if the key is absent and its writer may be lost. `what` completes "rank 0 waits ...".
    fn store_get<'py>(
        &self,
        py: Python<'py>,
        key: &str,
        what: &str,
        patience: f64,
    ) -> Outcome<Option<Bound<'py, PyBytes>>> {
        let value = self.0.rank.run(py, |runtime| {
            // First, since a rank may set the key and then go.
            let peers = check_peers(runtime, what);
            runtime
                .store()
                .get(key, duration(patience)?)?
                .map_or(peers.map(|()| None), |value| Ok(Some(value)))
        })?;
        Ok(value.map(|value| PyBytes::new(py, &value)))
    }
}
