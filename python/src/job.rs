//! This process's part in a job, on which the package's functions work, and the flags.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringops::internal::{Launched, check_peers};
use ringops::{
    Flag, Flags, ParallelContext, ParallelStrategy, Place, PrefixStore, Result, Runtime, RuntimeOptions,
};

use crate::error::{Outcome, invalid};
use crate::member::Member;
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
        let identity = (options.rank(), options.size(), place);
        let options = options.place(place).timeout(duration(timeout)?).flags(flags()?);
        let rank = Rank::start(py, engine.into_iter().fold(options, RuntimeOptions::engine))?;
        Ok(Self(Arc::new(Member::new(rank, identity))))
    }

    /// It takes no lock, so it also serves a forked child or a signal handler.
    fn identity(&self) -> (usize, usize, String) {
        let (rank, size, place) = self.0.identity;
        (rank, size, place.to_string())
    }

    fn finish(&self, py: Python<'_>) -> Outcome<()> {
        self.0.rank.run(py, Runtime::finish)
    }

    /// Ends the call that a daemon thread is in, if any, which would hold up the process's exit.
    fn abandon_other_threads(&self) {
        self.0.rank.abort_if_busy();
    }

    fn close(&self, py: Python<'_>) -> Outcome<()> {
        self.0.close(py)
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
