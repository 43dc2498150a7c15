//! NCCL with nothing of ours around it, for benchmarks to compare with.

use std::ptr;

use super::api::{Config, Nccl, UniqueId};
use super::{NcclEngine, reductions};
use crate::device::Stream;
use crate::device::cuda::api::cuda;
use crate::device::cuda::{CudaStream, checked};
use crate::error::{Result, ensure};
use crate::kernels::Reduction;
use crate::tensor::InOut;

/// A communicator of one rank.
pub(crate) struct BareNccl {
    engine: NcclEngine,
    stream: Stream,
}

impl BareNccl {
    pub(crate) fn new(stream: Stream) -> Result<Self> {
        let nccl = Nccl::get()?;
        stream.native::<CudaStream>()?.bind()?;
        let (mut id, mut comm) = (UniqueId([0; 128]), ptr::null_mut());
        // SAFETY: the GPU is selected; the calls write the id and the communicator.
        unsafe {
            nccl.check((nccl.ncclGetUniqueId)(&mut id))?;
            nccl.check((nccl.ncclCommInitRankConfig)(&mut comm, 1, id, 0, &mut Config::new(true)))?;
        }
        Ok(Self {
            engine: NcclEngine { nccl, comm: comm as usize, size: 1, gpu: stream.device().cloned() },
            stream,
        })
    }

    /// Calls `ncclAllReduce` `calls` times and then waits for the stream, all of that `rounds` times.
    pub(crate) fn all_reduce(&self, data: InOut<'_>, calls: usize, rounds: usize) -> Result<()> {
        let (input, output, place) = (data.input(), data.output(), self.stream.place());
        let alike = input.spec() == output.spec() && input.place() == place && output.place() == place;
        ensure!(alike, "expected two tensors of {} on {place}", input.spec());
        let (from, to) = (input.address() as _, output.address() as _);
        let (count, dtype, sum) = reductions::arguments(input.numel(), input.dtype(), Reduction::Sum)?;
        let (nccl, comm) = (self.engine.nccl, self.engine.comm as _);
        let stream = self.stream.native::<CudaStream>()?.bind()?;
        for _ in 0..rounds {
            for _ in 0..calls {
                // SAFETY: the buffers were checked above, and stay borrowed until the wait.
                nccl.check(unsafe { (nccl.ncclAllReduce)(from, to, count, dtype, sum, comm, stream) })?;
            }
            // SAFETY: the stream lives.
            checked("finish queued work", unsafe { cuda!(cuStreamSynchronize, stream) })?;
        }
        Ok(())
    }
}
