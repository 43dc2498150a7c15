//! The NCCL engine, for ranks on NVIDIA GPUs.
//!
//! Communicators are blocking, as torch's are, since NCCL starts a thread for every call on a
//! non-blocking one. NCCL opens connections when it first needs them, and then waits for the peers. So a
//! call that may be the first to need one runs on a thread of its own, while the caller watches the ring.

mod api;
#[cfg(feature = "cli")]
pub(crate) mod bare;
mod comm;
mod network;
mod reductions;

use std::collections::HashSet;
use std::ffi::c_int;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use api::{Comm, DataType, Nccl, Status, UniqueId};
use comm::NcclComm;

use super::{Backend, Buffers, Call, Engine, Interrupter, Transfer};
use crate::device::Quarantine;
use crate::device::cuda::api::{CUstream, Handle};
use crate::device::cuda::{CudaStream, RelaxedCapture};
use crate::error::{Error, Result, error};
use crate::kernels::Reduction;
use crate::monitor::CallKind;
use crate::tensor::DType;

/// What only moves data is sent as bytes, since NCCL lacks some of our dtypes.
const BYTES: DataType = api::ncclUint8;
/// How long a launch that is given up waits for NCCL to stop working on it.
const CANCEL_LIMIT: Duration = comm::STUCK_AFTER.saturating_add(Duration::from_secs(1));
/// How long a call that may open connections waits for its peers outside NCCL, where giving up is easy.
/// It cannot wait until they come, since the call may need no connection, and they may need it launched.
const PEER_LIMIT: Duration = Duration::from_millis(250);

/// The version and the file in use.
pub(crate) fn describe() -> Result<String> {
    Nccl::get().map(Nccl::describe)
}

/// The environment with which NCCL accepts a rank that shares its GPU: it takes each rank for a
/// host of its own, and connects them over loopback.
pub fn shared_gpu_environment(job: &str, rank: usize) -> [(&'static str, String); 4] {
    [
        ("NCCL_HOSTID", format!("{job}-{rank}")),
        ("NCCL_SOCKET_IFNAME", "lo".into()),
        ("NCCL_IB_DISABLE", "1".into()),
        ("NCCL_RAS_ENABLE", "0".into()),
    ]
}

pub(crate) struct NcclBackend(&'static Nccl);

impl NcclBackend {
    /// `address` is where the job's other ranks reach this host.
    pub(crate) fn open(address: IpAddr) -> Result<Self> {
        Nccl::get().inspect(|_| network::prefer(address)).map(Self)
    }
}

// SAFETY: `connect` refuses any place but a GPU, and gives NCCL the size.
unsafe impl Backend for NcclBackend {
    fn unique_id(&self, _size: usize) -> Result<Vec<u8>> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: it writes the id.
        self.0.check(unsafe { (self.0.ncclGetUniqueId)(&mut id) })?;
        Ok(id.0.to_vec())
    }

    fn connect(&self, call: &Call<'_>, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Engine>> {
        let id = id.try_into().map_err(|_| error!(Invalid, "the ring's id is not NCCL's"))?;
        let (nccl, stream) = (self.0, call.stream().clone());
        // NCCL cannot be told to give up connecting. After a failure that thread is left to it.
        let comm = run_watched(call, move || NcclComm::init(nccl, &stream, UniqueId(id), rank, size))?;
        Ok(Box::new(NcclEngine {
            comm: Arc::new(comm),
            is_connected: vec![false; size],
            known: HashSet::new(),
        }))
    }
}

/// Runs `work`, which may wait for peers, on a new thread. This one waits with the ring's checks.
fn run_watched<T: Send + 'static>(
    call: &Call<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let thread = thread::Builder::new().name("ringops-nccl".into()).spawn(|| {
        let _relaxed = RelaxedCapture::begin();
        work()
    });
    let thread = thread.map_err(|cause| Error::io("start a thread for NCCL", cause))?;
    call.wait(|| Ok(thread.is_finished()))?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

struct NcclEngine {
    comm: Arc<NcclComm>,
    /// For each member, whether sends and receives with it have been set up.
    is_connected: Vec<bool>,
    /// The kinds of collective that have run, each with the logarithm of its size. NCCL chooses an
    /// algorithm by these, and opens connections for each algorithm.
    known: HashSet<(CallKind, u32)>,
}

impl NcclEngine {
    /// Returns once the work is on the call's stream. A call with no elements launches nothing.
    fn launch_collective(
        &mut self,
        call: &Call<'_>,
        kind: CallKind,
        bytes: usize,
        launch: impl FnOnce(&Nccl, Comm, CUstream) -> Status + Send + 'static,
    ) -> Result<()> {
        let Some(size_class) = bytes.checked_ilog2() else { return Ok(()) };
        let may_connect = self.is_connected.len() > 1 && self.known.insert((kind, size_class));
        self.launch(call, may_connect, launch)
    }

    fn launch(
        &self,
        call: &Call<'_>,
        may_connect: bool,
        launch: impl FnOnce(&Nccl, Comm, CUstream) -> Status + Send + 'static,
    ) -> Result<()> {
        let guard = call.stream().native::<CudaStream>()?.begin_launch()?;
        if !may_connect {
            return self.comm.call(|nccl, comm| launch(nccl, comm, guard.stream));
        }
        let start = Instant::now();
        let have_peers_posted = || call.ring().map_or(Ok(true), |ring| ring.agrees(u64::MAX));
        call.wait(|| Ok(have_peers_posted()? || start.elapsed() > PEER_LIMIT))?;
        let (comm, stream) = (Arc::clone(&self.comm), Handle(guard.stream));
        let launch = move || {
            let (_current, stream) = (comm.make_current()?, stream);
            comm.call(|nccl, comm| launch(nccl, comm, stream.0))
        };
        run_watched(call, launch).inspect_err(|_| self.cancel_launch(call))
    }

    /// Until the communicator is aborted, the launch's thread may still queue its kernel.
    #[cold]
    fn cancel_launch(&self, call: &Call<'_>) {
        // If the ring has not failed yet, the error is NCCL's, and that thread has ended.
        if call.ring().is_some_and(|ring| ring.check().is_ok()) {
            return;
        }
        let (comm, quarantine) = (Arc::clone(&self.comm), Quarantine::begin(call.stream().place()));
        let (sender, aborted) = mpsc::channel();
        call.monitor.spawn_cleanup(move || {
            comm.abort();
            quarantine.end();
            let _ = sender.send(());
        });
        let _ = aborted.recv_timeout(CANCEL_LIMIT);
    }

    /// Connects both directions with each peer that is new, by an empty send and receive.
    ///
    /// NCCL connects a direction at its first use, which blocks until the peer uses the same
    /// directions. So a peer could not meet a send and a receive with two calls, and the first
    /// reply to a send would block its host.
    fn connect_peers(&mut self, call: &Call<'_>, transfers: impl Iterator<Item = Transfer>) -> Result<()> {
        let new =
            transfers.filter(|transfer| !std::mem::replace(&mut self.is_connected[transfer.peer], true));
        let empty = new.flat_map(|first| [true, false].map(|sends| Transfer { sends, count: 0, ..first }));
        let empty = empty.collect();
        self.launch_group(call, true, empty)
    }

    fn launch_group(&self, call: &Call<'_>, may_connect: bool, transfers: Vec<Transfer>) -> Result<()> {
        if transfers.is_empty() {
            return Ok(());
        }
        // SAFETY: the ring layer has checked the buffers. The group is closed even after an error.
        self.launch(call, may_connect, move |nccl, comm, stream| unsafe {
            (nccl.ncclGroupStart)();
            let mut statuses = transfers.iter().map(|transfer| {
                let (address, bytes, peer) = (transfer.address, transfer.bytes(), transfer.peer as c_int);
                if transfer.sends {
                    (nccl.ncclSend)(address as _, bytes, BYTES, peer, comm, stream)
                } else {
                    (nccl.ncclRecv)(address as _, bytes, BYTES, peer, comm, stream)
                }
            });
            let failure = statuses.find(|status| ![api::ncclSuccess, api::ncclInProgress].contains(status));
            let status = (nccl.ncclGroupEnd)();
            failure.unwrap_or(status)
        })
    }
}

// SAFETY: NCCL touches the described elements, in the order of the call's stream.
unsafe impl Engine for NcclEngine {
    fn reduce(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()> {
        let &Buffers { input, output, .. } = buffers;
        let (count, dtype, reduction) = reductions::arguments(buffers.count, buffers.dtype, reduction)?;
        let kind = root.map_or(CallKind::AllReduce, |_| CallKind::Reduce);
        // SAFETY: the ring layer has checked the buffers.
        self.launch_collective(call, kind, buffers.bytes(), move |nccl, comm, stream| unsafe {
            match root {
                None => (nccl.ncclAllReduce)(input as _, output as _, count, dtype, reduction, comm, stream),
                Some(root) => (nccl.ncclReduce)(
                    input as _,
                    output as _,
                    count,
                    dtype,
                    reduction,
                    root as c_int,
                    comm,
                    stream,
                ),
            }
        })
    }

    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        let &Buffers { input, output, .. } = buffers;
        let (count, dtype, reduction) = reductions::arguments(buffers.count, buffers.dtype, reduction)?;
        // SAFETY: the ring layer has checked the buffers.
        self.launch_collective(
            call,
            CallKind::ReduceScatter,
            buffers.bytes(),
            move |nccl, comm, stream| unsafe {
                (nccl.ncclReduceScatter)(input as _, output as _, count, dtype, reduction, comm, stream)
            },
        )
    }

    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
        let buffers = *buffers;
        // SAFETY: the ring layer has checked the buffers.
        self.launch_collective(call, CallKind::AllGather, buffers.bytes(), move |nccl, comm, stream| unsafe {
            (nccl.ncclAllGather)(
                buffers.input as _,
                buffers.output as _,
                buffers.bytes(),
                BYTES,
                comm,
                stream,
            )
        })
    }

    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()> {
        let buffers = *buffers;
        // SAFETY: the ring layer has checked the buffers.
        self.launch_collective(call, CallKind::Broadcast, buffers.bytes(), move |nccl, comm, stream| unsafe {
            (nccl.ncclBroadcast)(
                buffers.input as _,
                buffers.output as _,
                buffers.bytes(),
                BYTES,
                root as c_int,
                comm,
                stream,
            )
        })
    }

    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        let transfers = transfers.iter().copied().filter(|transfer| transfer.count > 0);
        self.connect_peers(call, transfers.clone())?;
        self.launch_group(call, false, transfers.collect())
    }

    fn supports(&self, dtype: DType, reduction: Reduction) -> bool {
        reductions::is_right(dtype, reduction, self.is_connected.len())
    }

    fn poll(&mut self) -> Result<()> {
        self.comm.poll().map(drop)
    }

    fn is_capturable(&self) -> bool {
        true
    }

    fn abort(&mut self) {
        self.comm.abort();
    }

    fn interrupter(&self) -> Option<Interrupter> {
        let comm = Arc::clone(&self.comm);
        Some(Box::new(move || comm.abort()))
    }
}

impl Drop for NcclEngine {
    fn drop(&mut self) {
        self.comm.destroy();
    }
}
