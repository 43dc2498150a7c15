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

    /// Why these ranks of one host cannot use the engine, if so. `locations` has each one's [`Self::location`].
    pub(crate) fn obstacle(ranks: &[usize], locations: &[Vec<u8>]) -> Option<String> {
        let gpu = |index: usize| locations[index].get(..size_of::<Uuid>());
        if let Some(index) = (1..locations.len()).find(|&index| gpu(index) != gpu(0)) {
            return Some(format!("ranks {} and {} are on different GPUs", ranks[0], ranks[index]));
        }
        locations.iter().enumerate().find_map(|(index, location)| {
            let first = locations[..index].iter().position(|other| other == location)?;
            Some(format!("ranks {} and {} are threads of one process", ranks[first], ranks[index]))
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
    use super::*;

    #[test]
    fn only_separate_processes_on_one_gpu_suit() {
        let obstacle = |places: [(u8, u8); 3]| {
            let locations = places.map(|(gpu, process)| [&[gpu; size_of::<Uuid>()][..], &[process]].concat());
            PeerBackend::obstacle(&[7, 2, 5], &locations)
        };
        assert_eq!(PeerBackend::obstacle(&[7], &[vec![1; 32]]), None);
        assert_eq!(obstacle([(0, 1), (0, 2), (0, 3)]), None);
        assert_eq!(obstacle([(0, 1), (0, 2), (1, 3)]).unwrap(), "ranks 7 and 5 are on different GPUs");
        assert_eq!(obstacle([(0, 1), (0, 2), (0, 2)]).unwrap(), "ranks 2 and 5 are threads of one process");
    }
}
