//! Launches `loss.cu`. Each function needs the checks of its namesake in `kernels::loss`.

use arrayvec::ArrayVec;

use super::each::{WARP, launch_each};
use super::sources::LOSS;
use crate::device::Stream;
use crate::device::cuda::{Argument, CudaDevice, Fault};
use crate::error::Result;
use crate::kernels::arguments::loss::{Keep, Kept, Margin, Shard, largest_cosine};
use crate::tensor::{DType, InOut, TensorView, TensorViewMut};

/// As in `loss.cu`.
const SEGMENT_BYTES: usize = 16384;
/// The sizes of its `Mass<double>` and `Recipe`.
const MASS_BYTES: usize = 16;
const RECIPE_BYTES: usize = 32;

const NULL: u64 = 0;

/// `Shard` in `loss.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Parameters {
    labels: u64,
    class_counts: u64,
    /// Both are counted from `float16`.
    dtype: u64,
    loss_dtype: u64,
    rows: usize,
    classes: usize,
    segments: usize,
    rank: usize,
    ranks: usize,
    label_bytes: usize,
    ignores: u64,
    ignore_index: i64,
    margin: Margin,
    largest_cosine: f64,
    bad_label: Fault,
    labels_differ: Fault,
}

fn segments(dtype: DType, classes: usize) -> usize {
    classes.div_ceil(SEGMENT_BYTES / dtype.size())
}

/// The scratch holds a mass for each segment, or a recipe for each row.
pub(in crate::kernels) fn scratch_bytes(dtype: DType, rows: usize, classes: usize) -> usize {
    rows.saturating_mul((segments(dtype, classes) * MASS_BYTES).max(RECIPE_BYTES))
}

struct Launcher<'a> {
    stream: &'a Stream,
    dtype: DType,
    parameters: Parameters,
}

impl<'a> Launcher<'a> {
    fn new(stream: &'a Stream, shard: &Shard<'_>, loss_dtype: DType) -> Result<Self> {
        let gpu = CudaDevice::behind(stream)?;
        let ignored = shard.loss.ignored_label();
        let parameters = Parameters {
            labels: shard.labels.address(),
            class_counts: shard.class_counts.map_or(NULL, |counts| counts.address()),
            dtype: shard.dtype as u64 - DType::F16 as u64,
            loss_dtype: loss_dtype as u64 - DType::F16 as u64,
            rows: shard.rows(),
            classes: shard.classes,
            segments: segments(shard.dtype, shard.classes),
            rank: shard.rank,
            ranks: shard.ranks(),
            label_bytes: shard.labels.dtype().size(),
            ignores: ignored.is_some().into(),
            ignore_index: ignored.unwrap_or(0),
            margin: shard.loss.margin(),
            largest_cosine: largest_cosine(shard.dtype),
            bad_label: gpu.status.fault(shard.loss.bad_label()),
            labels_differ: gpu.status.fault(shard.loss.labels_differ()),
        };
        Ok(Self { stream, dtype: shard.dtype, parameters })
    }

    /// Launches one of the kernels that stream the matrix, with a warp for each segment.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn each_segment(&self, name: &str, addresses: &[u64]) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.launch(&[name, self.dtype.name()], self.parameters.segments * WARP, addresses) }
    }

    /// # Safety
    /// `addresses` are the kernel's parameters after the shard, and name enough memory.
    unsafe fn launch(&self, parts: &[&str], threads_per_row: usize, addresses: &[u64]) -> Result<()> {
        let mut arguments = ArrayVec::<&dyn Argument, 6>::new();
        arguments.push(&self.parameters);
        arguments.extend(addresses.iter().map(|address| address as &dyn Argument));
        // SAFETY: the caller vouches for the addresses.
        unsafe { launch_each(self.stream, &LOSS, parts, self.parameters.rows * threads_per_row, &arguments) }
    }
}

pub(in crate::kernels) unsafe fn summarise(
    stream: &Stream,
    shard: &Shard<'_>,
    logits: TensorView<'_>,
    summaries: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let launcher = Launcher::new(stream, shard, shard.dtype)?;
    let (logits, masses) = (logits.address(), scratch.view().address());
    // SAFETY: the scratch holds a mass for each segment.
    unsafe {
        launcher.each_segment("loss_scan", &[logits, masses])?;
        launcher.launch(&["loss_summarise"], WARP, &[logits, masses, summaries.view().address()])
    }
}

pub(in crate::kernels) unsafe fn finish(
    stream: &Stream,
    shard: &Shard<'_>,
    summaries: TensorView<'_>,
    losses: TensorViewMut<'_>,
    keep: Keep<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let launcher = Launcher::new(stream, shard, losses.view().dtype())?;
    let (summaries, losses, recipes) =
        (summaries.address(), losses.view().address(), scratch.view().address());
    // SAFETY: the scratch holds a recipe for each row.
    unsafe {
        match keep {
            Keep::LogSums(log_sums) => {
                launcher.launch(&["loss_finish"], 1, &[summaries, losses, log_sums.view().address(), NULL])
            }
            Keep::Softmax(data) => {
                launcher.launch(&["loss_finish"], 1, &[summaries, losses, NULL, recipes])?;
                let addresses = [data.input().address(), recipes, data.output().address()];
                launcher.each_segment("loss_from_logits", &addresses)
            }
        }
    }
}

pub(in crate::kernels) unsafe fn gradient(
    stream: &Stream,
    shard: &Shard<'_>,
    kept: Kept<'_>,
    loss_grad: TensorView<'_>,
    data: InOut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let launcher = Launcher::new(stream, shard, loss_grad.dtype())?;
    let (input, recipes) = (data.input().address(), scratch.view().address());
    let (writer, logits, softmax, log_sums) = match kept {
        Kept::LogSums(log_sums) => ("loss_from_logits", input, NULL, log_sums.address()),
        Kept::Softmax { logits } => {
            ("loss_from_softmax", logits.map_or(NULL, |logits| logits.address()), input, NULL)
        }
    };
    // SAFETY: the scratch holds a recipe for each row. They are all made before the input changes.
    unsafe {
        launcher.launch(&["loss_derive"], 1, &[logits, softmax, log_sums, loss_grad.address(), recipes])?;
        launcher.each_segment(writer, &[input, recipes, data.output().address()])
    }
}
