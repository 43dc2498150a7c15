//! Launches the kernels of `loss.cuh`. Each function needs the checks of its namesake in `kernels::loss`.

use arrayvec::ArrayVec;

use super::each::{WARP, launch_each, untyped};
use super::sources::{LOSS, LOSS_EXTENDED, LOSS_TRAIN};
use crate::device::Stream;
use crate::device::cuda::{Argument, CudaDevice, Fault, Grid, Kernel, Source};
use crate::error::Result;
use crate::kernels::arguments::loss::{Extras, Keep, Kept, Margin, Shard, Upstream, largest_cosine};
use crate::tensor::{DType, InOut, TensorView, TensorViewMut};

/// As in `loss.cuh`.
const SEGMENT_BYTES: usize = 16384;
const LARGEST_BLOCK: usize = 1024;
/// The sizes of its `WideMass` and `Recipe`.
const MASS_BYTES: usize = 32;
const RECIPE_BYTES: usize = 48;
/// The most of a row that a thread of `train` takes, until the block is the largest. The rows of all
/// running blocks must stay in the caches between the passes.
const BYTES_PER_THREAD: usize = 384;

const NULL: u64 = 0;

/// `Shard` in `loss.cuh`.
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
    extended: u64,
    extras: Extras,
    bad_label: Fault,
    labels_differ: Fault,
}

/// `Upstream` in `loss.cuh`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct UpstreamParameters {
    losses: u64,
    stride: usize,
    divisor: u64,
    entropies: u64,
}

impl From<Upstream<'_>> for UpstreamParameters {
    fn from(upstream: Upstream<'_>) -> Self {
        let [divisor, entropies] = [upstream.divisor, upstream.entropies].map(address_or_null);
        Self { losses: upstream.losses.address(), stride: upstream.stride(), divisor, entropies }
    }
}

fn address_or_null(view: Option<TensorView<'_>>) -> u64 {
    view.map_or(NULL, |view| view.address())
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
            class_counts: address_or_null(shard.class_counts),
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
            extended: shard.extras.is_some().into(),
            extras: shard.extras.unwrap_or_default(),
            bad_label: gpu.status.fault(shard.loss.bad_label()),
            labels_differ: gpu.status.fault(shard.loss.labels_differ()),
        };
        Ok(Self { stream, dtype: shard.dtype, parameters })
    }

    /// The name of one of the kernels that come in each form and dtype.
    fn streaming<'n>(&self, name: &'n str) -> [&'n str; 3] {
        [name, if self.parameters.extended == 0 { "plain" } else { "extended" }, self.dtype.name()]
    }

    /// # Safety
    /// As for [`CudaDevice::launch`].
    unsafe fn blocks(
        &self,
        kernel: Kernel<'_>,
        blocks: usize,
        threads: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if blocks == 0 {
            return Ok(());
        }
        let grid = Grid { blocks: (blocks as u32, 1), threads: threads as u32, shared_bytes: 0 };
        // SAFETY: the caller vouches for the arguments.
        unsafe { CudaDevice::behind(self.stream)?.launch(self.stream, kernel, grid, arguments) }
    }

    /// Launches one of the kernels that stream the matrix, with a warp for each segment.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn each_segment(&self, name: &str, addresses: &[u64]) -> Result<()> {
        let source = if self.parameters.extended == 0 { &LOSS } else { &LOSS_EXTENDED };
        // SAFETY: the contracts are the same.
        unsafe { self.launch(source, &self.streaming(name), self.parameters.segments * WARP, addresses) }
    }

    /// # Safety
    /// `addresses` are the kernel's parameters after the shard, and name enough memory.
    unsafe fn launch(
        &self,
        source: &'static Source,
        parts: &[&str],
        threads_per_row: usize,
        addresses: &[u64],
    ) -> Result<()> {
        let mut arguments = ArrayVec::<&dyn Argument, 6>::new();
        arguments.push(&self.parameters);
        arguments.extend(addresses.iter().map(|address| address as &dyn Argument));
        // SAFETY: the caller vouches for the addresses.
        unsafe { launch_each(self.stream, source, parts, self.parameters.rows * threads_per_row, &arguments) }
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
        launcher.launch(&LOSS, &["loss_summarise"], WARP, &[logits, masses, summaries.view().address()])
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
            Keep::LogSums(log_sums) => launcher.launch(
                &LOSS,
                &["loss_finish"],
                1,
                &[summaries, losses, log_sums.view().address(), NULL],
            ),
            Keep::Softmax(data) => {
                launcher.launch(&LOSS, &["loss_finish"], 1, &[summaries, losses, NULL, recipes])?;
                let addresses = [data.input().address(), recipes, data.output().address()];
                launcher.each_segment("loss_from_logits", &addresses)
            }
        }
    }
}

pub(in crate::kernels) unsafe fn reduce(
    stream: &Stream,
    shard: &Shard<'_>,
    losses: TensorView<'_>,
    mean: bool,
    total: TensorViewMut<'_>,
    divisor: TensorViewMut<'_>,
) -> Result<()> {
    let launcher = Launcher::new(stream, shard, total.view().dtype())?;
    let (total, divisor) = (total.view().address(), divisor.view().address());
    let arguments: [&dyn Argument; 5] =
        [&launcher.parameters, &losses.address(), &u64::from(mean), &total, &divisor];
    // SAFETY: the caller has checked the views.
    unsafe {
        launcher.blocks(Kernel { source: &LOSS, parts: &["loss_reduce"] }, 1, LARGEST_BLOCK, &arguments)
    }
}

pub(in crate::kernels) unsafe fn train(
    stream: &Stream,
    shard: &Shard<'_>,
    upstream: Upstream<'_>,
    logits: TensorViewMut<'_>,
    losses: TensorViewMut<'_>,
    log_sums: TensorViewMut<'_>,
) -> Result<()> {
    let launcher = Launcher::new(stream, shard, upstream.losses.dtype())?;
    let threads = (shard.classes * shard.dtype.size() / BYTES_PER_THREAD).next_power_of_two();
    let [logits, losses, log_sums] = [logits, losses, log_sums].map(|output| output.view().address());
    let arguments: [&dyn Argument; 5] =
        [&launcher.parameters, &UpstreamParameters::from(upstream), &logits, &losses, &log_sums];
    let kernel = Kernel { source: &LOSS_TRAIN, parts: &launcher.streaming("loss_train") };
    // SAFETY: the caller has checked the views.
    unsafe { launcher.blocks(kernel, shard.rows(), threads.clamp(2 * WARP, LARGEST_BLOCK), &arguments) }
}

pub(in crate::kernels) unsafe fn rescale(
    stream: &Stream,
    factor: TensorView<'_>,
    values: TensorViewMut<'_>,
) -> Result<()> {
    let values = values.view();
    let arguments: [&dyn Argument; 3] = [&untyped(&factor), &values.numel(), &values.address()];
    let packs = values.byte_len().div_ceil(16);
    // SAFETY: the caller has checked the views.
    unsafe { launch_each(stream, &LOSS_TRAIN, &["loss_rescale", values.dtype().name()], packs, &arguments) }
}

pub(in crate::kernels) unsafe fn gradient(
    stream: &Stream,
    shard: &Shard<'_>,
    kept: Kept<'_>,
    upstream: Upstream<'_>,
    data: InOut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let launcher = Launcher::new(stream, shard, upstream.losses.dtype())?;
    let (input, recipes) = (data.input().address(), scratch.view().address());
    let (writer, logits, softmax, log_sums) = match kept {
        Kept::LogSums(log_sums) => ("loss_from_logits", input, NULL, log_sums.address()),
        Kept::Softmax { logits } => ("loss_from_softmax", address_or_null(logits), input, NULL),
    };
    let arguments: [&dyn Argument; 6] =
        [&launcher.parameters, &UpstreamParameters::from(upstream), &logits, &softmax, &log_sums, &recipes];
    // SAFETY: the scratch holds a recipe for each row. They are all made before the input changes.
    unsafe {
        launch_each(stream, &LOSS, &["loss_derive"], shard.rows(), &arguments)?;
        launcher.each_segment(writer, &[input, recipes, data.output().address()])
    }
}
