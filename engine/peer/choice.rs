//! Whether a job suits the peer engine, and connecting its rings.

use std::sync::Arc;

use super::ipc_buffers::PendingFrees;
use super::{Channels, Counters, IpcBuffers, PeerEngine};
use crate::device::Stream;
use crate::device::cuda::CudaDevice;
use crate::engine::{Backend, Call, Engine};
use crate::error::{Result, ensure, error};
use crate::kernels::blocks;
use crate::monitor::{Monitor, ProcessId};
use crate::shmem::SharedFile;

type Uuid = [u8; 16];

pub(crate) struct PeerBackend {
    file: Arc<SharedFile>,
    gpu: Uuid,
    pending_frees: Arc<PendingFrees>,
}

impl PeerBackend {
    /// It serves only rings that have no [`PeerBackend::obstacle`].
    pub(crate) fn new(monitor: &Monitor, calc: &Stream) -> Result<Self> {
        let gpu = CudaDevice::behind(calc)?.uuid()?;
        Ok(Self { file: Arc::clone(&monitor.table.file), gpu, pending_frees: Arc::default() })
    }

    /// This rank's GPU, followed by its process.
    pub(crate) fn location(&self) -> Vec<u8> {
        [&self.gpu, bytemuck::bytes_of(&ProcessId::own().words())].concat()
    }

    /// Why ranks of one host with these locations cannot use the engine, if so.
    pub(crate) fn obstacle(locations: &[Vec<u8>]) -> Option<String> {
        let gpu = |rank: usize| locations[rank].get(..size_of::<Uuid>());
        if let Some(rank) = (1..locations.len()).find(|&rank| gpu(rank) != gpu(0)) {
            return Some(format!("ranks 0 and {rank} are on different GPUs"));
        }
        locations.iter().enumerate().find_map(|(rank, location)| {
            let first = locations[..rank].iter().position(|other| other == location)?;
            Some(format!("ranks {first} and {rank} are threads of one process"))
        })
    }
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
        let obstacle = |locations: &[(u8, u8)]| {
            super::PeerBackend::obstacle(&Vec::from_iter(
                locations.iter().map(|&(gpu, process)| [[gpu; 16], [process; 16]].concat()),
            ))
        };
        assert_eq!(obstacle(&[(7, 1)]), None);
        assert_eq!(obstacle(&[(7, 1), (7, 2), (7, 3)]), None);
        assert_eq!(obstacle(&[(7, 1), (7, 2), (8, 3)]).unwrap(), "ranks 0 and 2 are on different GPUs");
        assert_eq!(obstacle(&[(7, 1), (7, 2), (7, 2)]).unwrap(), "ranks 1 and 2 are threads of one process");
    }
}
