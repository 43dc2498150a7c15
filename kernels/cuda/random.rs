//! Launches `random.cu`, after the checks of `kernels::random`.

use super::each::launch_each;
use super::sources::RANDOM;
use crate::device::Stream;
use crate::device::cuda::Recording;
use crate::error::Result;
use crate::kernels::arguments::random::{Distribution, Key};
use crate::tensor::TensorViewMut;

/// Has the graph that is being recorded, if any, count its draws, and returns the count's address.
pub(in crate::kernels) fn count_draw(stream: &Stream) -> Result<Option<u64>> {
    let Some(Recording { counter, .. }) = Recording::current() else { return Ok(None) };
    // SAFETY: it changes the one word, which lives as long as the graph.
    unsafe { launch_each(stream, &RANDOM, &["count_draw"], 1, &[&counter]) }.map(|()| Some(counter))
}

pub(in crate::kernels) unsafe fn fill(
    stream: &Stream,
    distribution: Distribution,
    key: Key,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let output = output.view();
    let (name, first, second) = match distribution {
        Distribution::Truncated(range) => {
            let (name, count) = (["truncated", output.dtype().name()], output.numel());
            // SAFETY: it writes the view's `count` elements.
            return unsafe {
                launch_each(stream, &RANDOM, &name, count, &[&output.address(), &count, &key, &range])
            };
        }
        Distribution::Uniform { min, max } => ("uniform", min.to_bits(), max.to_bits()),
        Distribution::Normal { mean, deviation } => ("normal", mean.to_bits(), deviation.to_bits()),
        Distribution::Integers { low, high } => ("integers", low as u64, high.abs_diff(low)),
    };
    let (name, count) = ([name, output.dtype().name()], output.numel());
    // SAFETY: it writes the view's `count` elements; its last two parameters are 8 bytes each.
    unsafe { launch_each(stream, &RANDOM, &name, count, &[&output.address(), &count, &key, &first, &second]) }
}
