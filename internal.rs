//! What only the bindings and the launcher need. It is outside the compatibility promise.

pub mod kernels;
pub mod testing;

use std::sync::{Arc, Weak};

use crate::bootstrap::{COUNT_VARIABLES, JOB_VARIABLE, RankConfig};
pub use crate::comm::Work;
use crate::device::cuda::CudaDevice;
pub use crate::engine::nccl::shared_gpu_environment;
use crate::monitor::Monitor;
pub use crate::monitor::interrupt::interrupt_waits_when;
pub use crate::monitor::threads::find_callers_with;
pub use crate::monitor::{Frame, Interpreter, Site, SiteScope, Stack, read_stacks_with};
#[cfg(feature = "cli")]
pub use crate::nccl::{Functions as NcclFunctions, check_nccl};
pub use crate::runtime::{Gate, LazyRing, LazyRingOptions, Mailbox, Payload, ShrinkOptions};
use crate::{Error, Op, Program, Result, Runtime, RuntimeOptions, Stream};

/// The environment for one rank of a new job on this host, whose ranks share a GPU if so told.
pub fn rank_environment(
    job: &str,
    rank: usize,
    size: usize,
    shares_gpu: bool,
) -> Vec<(&'static str, String)> {
    let mut variables = vec![(JOB_VARIABLE, job.to_owned())];
    variables
        .extend(COUNT_VARIABLES.into_iter().zip([rank, size, rank, size].map(|count| count.to_string())));
    if shares_gpu {
        variables.extend(shared_gpu_environment(job, rank));
    }
    variables
}

/// Aborts a rank from any thread, even while another is inside a call.
pub struct Aborter(Weak<Monitor>);

impl Aborter {
    /// It does not keep the runtime alive.
    pub fn new(runtime: &Runtime) -> Self {
        Self(Arc::downgrade(&runtime.monitor))
    }

    /// As [`Runtime::abort`].
    pub fn abort(&self, cause: &Error) {
        self.0.upgrade().inspect(|monitor| monitor.abort(cause));
    }
}

/// Fails if a rank has died or failed, or all others have left. `what` completes "rank 0 waits ...".
pub fn check_peers(runtime: &Runtime, what: &str) -> Result<()> {
    let monitor = &runtime.monitor;
    monitor.find_lost_rank(monitor.table.others(), &|| what.to_owned(), &|| monitor.table.others(), false)
}

/// Makes the calc stream's later work wait for what is queued on `stream`. The host does not wait.
/// Returns the calc stream.
///
/// # Safety
/// `stream` is a live `CUstream` on the runtime's GPU, or 0 for its default stream.
pub unsafe fn follow_cuda_stream(runtime: &Runtime, stream: usize) -> Result<Stream> {
    let calc = runtime.calc_stream();
    // SAFETY: the caller vouches for the stream.
    unsafe { calc.follow_foreign(stream) }.map(|()| calc)
}

/// Ends the loan of another library's GPU memory, which `owner` keeps allocated. If a failed call may
/// still use it, the lender's `stream` waits for `calc`, and `owner` is dropped only afterwards.
///
/// # Safety
/// As for [`follow_cuda_stream`].
pub unsafe fn return_cuda_memory(calc: &Stream, stream: usize, owner: impl Send + Sync + 'static) {
    // SAFETY: the caller vouches for the stream.
    unsafe { calc.return_foreign_memory(stream, owner) }
}

/// Blocks until every library's work on the stream's GPU is done, so that its memory can be freed.
pub fn wait_for_gpu(stream: &Stream) -> Result<()> {
    CudaDevice::behind(stream)?.wait_for_all_streams()
}

/// Fails if `dtype` cannot be reduced in this way.
pub fn check_reduction(reduction: crate::Reduction, dtype: crate::DType) -> Result<()> {
    reduction.applied_to(dtype).map(drop)
}

/// The output slots that a call of the operator must bind.
pub fn required_outputs(op: &Op) -> impl Iterator<Item = &'static str> {
    op.def.outputs.iter().filter(|slot| !slot.optional).map(|slot| slot.name)
}

/// The input and the output that [`crate::Invocation::in_place`] binds.
pub fn in_place_slots(op: &Op) -> Option<(&'static str, &'static str)> {
    op.def.in_place.first().map(|&(input, output)| (op.def.inputs[input].name, op.def.outputs[output].name))
}

/// The variables that `startup` writes, and that `main` reads or is asked for.
pub fn handed_on(startup: &Program, main: &Program, fetch: &[String]) -> Vec<String> {
    startup.hands_on_to(main, fetch)
}

/// `main`, changed to make again the fused buffers that it takes from `startup`, if it takes any.
pub fn with_views_of(main: &Program, startup: &Program) -> Option<Program> {
    main.with_views_of(startup)
}

/// Equal for processes that can make a ring on the CPU: they have one build and, without Gloo, one host.
pub fn cpu_domain() -> String {
    let host = (!cfg!(feature = "gloo")).then(crate::bootstrap::own_host_id);
    format!("{} {} {host:?}", env!("CARGO_PKG_VERSION"), crate::monitor::LAYOUT)
}

/// A job name that no other job has.
pub fn new_job() -> Result<String> {
    RankConfig::new_job()
}

/// The rank that a process would be if these were its environment variables.
pub struct Launched(RankConfig);

impl Launched {
    /// Of variables that share a name, the last counts.
    pub fn new(variables: &[(&str, String)]) -> Result<Self> {
        let find =
            |name: &str| variables.iter().rfind(|(known, _)| *known == name).map(|(_, text)| text.clone());
        RankConfig::read(&find).map(Self)
    }

    /// One of the ranks that a framework's `store` connects. `host` serves that store, if any host does.
    pub fn from_store(
        store: Arc<dyn crate::Store + Send + Sync>,
        host: Option<String>,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        RankConfig::from_store(store, host, rank, size).map(Self)
    }

    /// What [`RuntimeOptions::from_env`] would give.
    pub fn options(self) -> RuntimeOptions {
        RuntimeOptions::with_config(self.0)
    }
}
