//! NCCL with nothing of ours around it, for benchmarks to compare with.

use std::net::Ipv4Addr;

use super::api::{UniqueId, ncclSuccess};
use super::{NcclBackend, NcclComm, reductions};
use crate::device::Stream;
use crate::device::cuda::api::cuStreamSynchronize;
use crate::device::cuda::{CudaStream, checked};
use crate::error::{Result, ensure};
use crate::kernels::Reduction;
use crate::tensor::InOut;

/// A communicator of one rank.
pub(crate) struct BareNccl {
    comm: NcclComm,
    stream: Stream,
}

impl BareNccl {
    pub(crate) fn new(stream: Stream) -> Result<Self> {
        let (NcclBackend(nccl), mut id) =
            (NcclBackend::open(Ipv4Addr::LOCALHOST.into())?, UniqueId([0; 128]));
        // SAFETY: it writes the id.
        nccl.check(unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
        Ok(Self { comm: NcclComm::init(nccl, &stream, id, 0, 1)?, stream })
    }

    /// Calls `ncclAllReduce` `calls` times and then waits for the stream, all of that `rounds` times.
    pub(crate) fn all_reduce(&self, data: InOut<'_>, calls: usize, rounds: usize) -> Result<()> {
        let (input, output, place) = (data.input(), data.output(), self.stream.place());
        let alike = input.spec() == output.spec() && input.place() == place && output.place() == place;
        ensure!(alike, "expected two tensors of {} on {place}", input.spec());
        let (from, to) = (input.address() as _, output.address() as _);
        let (count, dtype, sum) = reductions::arguments(input.numel(), input.dtype(), Reduction::Sum)?;
        let launch = self.stream.native::<CudaStream>()?.begin_launch()?;
        for _ in 0..rounds {
            self.comm.call(|nccl, comm| {
                // SAFETY: the buffers were checked above, and stay borrowed until the wait.
                let call =
                    |_| unsafe { (nccl.ncclAllReduce)(from, to, count, dtype, sum, comm, launch.stream) };
                (0..calls).map(call).find(|&status| status != ncclSuccess).unwrap_or(ncclSuccess)
            })?;
            // SAFETY: the stream lives.
            checked("finish queued work", unsafe { cuStreamSynchronize(launch.stream) })?;
        }
        Ok(())
    }
}

impl Drop for BareNccl {
    fn drop(&mut self) {
        self.comm.destroy();
    }
}
