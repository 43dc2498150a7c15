//! Launches `random.cu`, after the checks of `kernels::random`.

use super::each::launch_each;
use super::sources::RANDOM;
use crate::device::Stream;
use crate::error::Result;
use crate::kernels::random::Distribution;
use crate::tensor::TensorViewMut;

pub(in crate::kernels) unsafe fn fill(
    stream: &Stream,
    distribution: Distribution,
    key: u64,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let (name, first, second) = match distribution {
        Distribution::Uniform { min, max } => ("uniform", min.to_bits(), max.to_bits()),
        Distribution::Normal { mean, deviation } => ("normal", mean.to_bits(), deviation.to_bits()),
        Distribution::Integers { low, high } => ("integers", low as u64, high.abs_diff(low)),
    };
    let output = output.view();
    let (name, count) = ([name, output.dtype().name()], output.numel());
    // SAFETY: it writes the view's `count` elements; its last two parameters are 8 bytes each.
    unsafe { launch_each(stream, &RANDOM, &name, count, &[&output.address(), &count, &key, &first, &second]) }
}
