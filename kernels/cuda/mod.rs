//! Kernels for NVIDIA GPUs: each `.cu` file beside the Rust that launches it.

pub(super) mod sample;

pub(super) mod blocks;
pub(super) mod broadcast;
pub(super) mod centres;
pub(super) mod copies;
mod each;
pub(super) mod elementwise;
pub(super) mod functions;
pub(super) mod loss;
pub(super) mod optimizers;
pub(super) mod picks;
pub(super) mod random;
pub(super) mod rows;
pub(super) mod sums;

use crate::device::Stream;
use crate::device::cuda::CudaDevice;
use crate::error::Result;

/// One static for each `.cu` file, named after it in capitals, and `ALL`.
pub(crate) mod sources {
    use crate::device::cuda::Source;

    include!(concat!(env!("OUT_DIR"), "/cuda_sources.rs"));
}

/// Loads every kernel if `stream` is a GPU's, so that no launch waits behind a collective.
pub(crate) fn preload(stream: &Stream) -> Result<()> {
    stream.device().and_then(CudaDevice::of).map_or(Ok(()), |gpu| gpu.preload(sources::ALL))
}

#[cfg(test)]
mod tests {
    use crate::device::cuda::nvrtc::compile;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_every_source() {
        for source in super::sources::ALL {
            for capability in [75, 90] {
                let compiled = compile(source, capability).unwrap_or_else(|error| panic!("{error}"));
                assert!(!compiled.kernels.is_empty(), "{} has no kernel", source.name);
            }
        }
    }
}
