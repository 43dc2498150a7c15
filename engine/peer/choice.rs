//! Whether a job suits the peer engine, and connecting its rings.

use std::sync::Arc;
use std::time::Duration;

use super::ipc_buffers::PendingFrees;
use super::{Channels, Counters, IpcBuffers, PeerEngine};
use crate::bootstrap::Store;
use crate::device::Stream;
use crate::device::cuda::CudaDevice;
use crate::engine::{Backend, Call, Engine};
use crate::error::{Result, ensure, error};
use crate::kernels::blocks;
use crate::monitor::{JobBarrier, Monitor, ProcessId};
use crate::shmem::SharedFile;

type Uuid = [u8; 16];

pub(crate) struct PeerBackend {
    file: Arc<SharedFile>,
    gpu: Uuid,
    pending_frees: Arc<PendingFrees>,
}

impl PeerBackend {
    /// It serves only rings that [`PeerBackend::suits`].
    pub(crate) fn new(monitor: &Monitor, calc: &Stream) -> Result<Self> {
        let gpu = CudaDevice::behind(calc)?.uuid()?;
        Ok(Self { file: Arc::clone(&monitor.table.file), gpu, pending_frees: Arc::default() })
    }

    /// This rank's GPU, followed by its process.
    pub(crate) fn seat(&self) -> Vec<u8> {
        [&self.gpu, bytemuck::bytes_of(&ProcessId::own().words())].concat()
    }

    /// Whether ranks of one host with these seats can use the engine.
    pub(crate) fn suits(seats: &[Vec<u8>]) -> bool {
        obstacle(seats).is_none()
    }

    /// All ranks call this. The inner error says why the job does not suit the engine.
    pub(crate) fn open(monitor: &Monitor, store: &dyn Store, calc: &Stream) -> Result<Result<Self, String>> {
        let table = &monitor.table;
        if table.spans_hosts() {
            return Ok(Err(format!("the job spans {} hosts", table.hosts.count())));
        }
        let (key, backend) = (|rank| format!("peer engine/{rank}"), Self::new(monitor, calc)?);
        store.set(&key(table.rank), &backend.seat())?;
        monitor.job_barrier(JobBarrier::Start, 0)?;
        let seat = |rank| Ok(store.get(&key(rank), Duration::ZERO)?.unwrap_or_default());
        let seats: Vec<_> = (0..table.size).map(seat).collect::<Result<_>>()?;
        Ok(obstacle(&seats).map_or(Ok(backend), Err))
    }
}

/// `seats` has each rank's [`PeerBackend::seat`].
fn obstacle(seats: &[Vec<u8>]) -> Option<String> {
    let gpu = |rank: usize| seats[rank].get(..size_of::<Uuid>());
    if let Some(rank) = (1..seats.len()).find(|&rank| gpu(rank) != gpu(0)) {
        return Some(format!("ranks 0 and {rank} are on different GPUs"));
    }
    seats.iter().enumerate().find_map(|(rank, seat)| {
        let first = seats[..rank].iter().position(|other| other == seat)?;
        Some(format!("ranks {first} and {rank} are threads of one process"))
    })
}

// SAFETY: it is opened only for a GPU, and lays its slots out for the size.
unsafe impl Backend for PeerBackend {
    fn unique_id(&self, size: usize) -> Result<Vec<u8>> {
        Ok(self.file.reserve(Counters::bytes(size))?.to_le_bytes().to_vec())
    }

    fn connect(&self, call: &Call<'_>, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Engine>> {
        let offset = id.try_into().map_err(|_| error!(Invalid, "the ring's id is not the peer engine's"))?;
        let gpu = CudaDevice::behind(call.stream)?;
        if size > 1 {
            ensure!(
                gpu.uuid()? == self.gpu,
                "the peer engine stays on the GPU that all ranks started on, which {} is not; name the nccl engine",
                call.stream.place()
            );
            blocks::prepare(call.stream)?;
        }
        if call.monitor.calls_in_flight() == 0 {
            self.pending_frees.free_closed();
        }
        let counters = Arc::new(Counters::open(gpu, &self.file, u64::from_le_bytes(offset), rank, size)?);
        let ipc_buffers = IpcBuffers::new(&counters, &self.pending_frees);
        Ok(Box::new(PeerEngine { counters, ipc_buffers, rounds: 0, channels: Channels::default() }))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_separate_processes_on_one_gpu_suit() {
        let obstacle = |seats: &[(u8, u8)]| {
            super::obstacle(&Vec::from_iter(
                seats.iter().map(|&(gpu, process)| [[gpu; 16], [process; 16]].concat()),
            ))
        };
        assert_eq!(obstacle(&[(7, 1)]), None);
        assert_eq!(obstacle(&[(7, 1), (7, 2), (7, 3)]), None);
        assert_eq!(obstacle(&[(7, 1), (7, 2), (8, 3)]).unwrap(), "ranks 0 and 2 are on different GPUs");
        assert_eq!(obstacle(&[(7, 1), (7, 2), (7, 2)]).unwrap(), "ranks 1 and 2 are threads of one process");
    }
}
