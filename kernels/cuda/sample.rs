//! Launches the kernels of `sample.cu`, which describes them.

use std::iter;

use super::each::{WARP, launch_each};
use super::sources::SAMPLE;
use crate::device::Stream;
use crate::device::cuda::{Argument, CudaDevice, Fault, Grid, Kernel};
use crate::error::Result;
use crate::kernels::arguments::random::Key;
use crate::kernels::arguments::sample::{Shard, fault};
use crate::tensor::{TensorView, TensorViewMut};

/// As in `sample.cu`.
const TILE: usize = 1024;
const WAYS: usize = 8;
const TOTALS_WORDS: usize = 3;
const SPAN_WORDS: usize = 3;

/// A batch is merged by about this many blocks, unless it has more tiles. Few labels on each are placed sooner.
const MERGING_BLOCKS: usize = 128;
/// Up to this many samples, a search among the positives for each costs less than a launch of `fill`.
const MOST_SEARCHED: usize = 1 << 17;

const ONE_TILE: Grid = Grid { blocks: (1, 1), threads: TILE as u32, shared_bytes: 0 };

/// `Job` in `sample.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Job {
    num_classes: usize,
    num_samples: usize,
    batch: usize,
    rank: usize,
    nranks: usize,
    most_classes: usize,
}

impl Job {
    fn new(shard: &Shard, labels: &TensorView<'_>) -> Self {
        let Shard { num_classes, num_samples, rank, nranks } = *shard;
        let (batch, most_classes) = (labels.numel(), Shard::MOST_CLASSES);
        Self { num_classes, num_samples, batch, rank, nranks, most_classes }
    }
}

/// `Tally` in `sample.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct TallyParameters {
    job: Job,
    headers: u64,
    spans: u64,
    totals: u64,
    distinct: u64,
    faults: [Fault; 5],
}

/// The scratch holds the totals, the spans, and two buffers of labels.
pub(crate) fn scratch_words(shard: &Shard, batch: usize) -> usize {
    TOTALS_WORDS + SPAN_WORDS * (shard.nranks + 1) + 2 * batch
}

/// # Safety
/// As for [`CudaDevice::launch`].
unsafe fn launch(stream: &Stream, parts: &[&str], grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
    // SAFETY: the caller vouches for the arguments.
    unsafe { CudaDevice::behind(stream)?.launch(stream, Kernel { source: &SAMPLE, parts }, grid, arguments) }
}

/// # Safety
/// The views are on the stream's GPU, `labels` is int32 or int64, and `header` holds a header.
pub(crate) unsafe fn describe(
    stream: &Stream,
    shard: &Shard,
    labels: TensorView<'_>,
    header: TensorViewMut<'_>,
) -> Result<()> {
    let arguments: [&dyn Argument; 3] =
        [&Job::new(shard, &labels), &labels.address(), &header.view().address()];
    // SAFETY: the caller vouches for the views.
    unsafe { launch(stream, &["sample_describe", labels.dtype().name()], ONE_TILE, &arguments) }
}

/// `Faults` in `sample.cu`.
fn faults(gpu: &CudaDevice) -> [Fault; 5] {
    macro_rules! named {
        ($($fault:ident),+) => {
            [$(gpu.status.fault(|values| fault::$fault(values).within("class_center_sample"))),+]
        };
    }
    named!(samples_differ, batches_differ, labels_differ, bad_header, label_out_of_range)
}

/// What the labels determine, whatever the draw. It lies in the scratch.
pub(crate) struct Tally<'a> {
    parameters: TallyParameters,
    totals: TensorView<'a>,
}

impl<'a> Tally<'a> {
    /// # Safety
    /// The views are on the stream's GPU, and `shard` passed its check for the labels. `headers`
    /// has one for each rank, or there is one rank. `scratch` is [`scratch_words`] of int64.
    pub(crate) unsafe fn new(
        stream: &Stream,
        shard: &Shard,
        labels: TensorView<'_>,
        headers: Option<TensorView<'_>>,
        mut scratch: TensorViewMut<'a>,
    ) -> Result<Self> {
        let (gpu, job, batch) = (CudaDevice::behind(stream)?, Job::new(shard, &labels), labels.numel());
        let totals = scratch.take_front(TOTALS_WORDS)?.into_view();
        let spans = scratch.take_front(SPAN_WORDS * (shard.nranks + 1))?.view().address();
        let (sorted, distinct) = (scratch.take_front(batch)?.view().address(), scratch.view().address());
        let (headers, faults) = (headers.map_or(0, |headers| headers.address()), faults(gpu));
        let parameters = TallyParameters { job, headers, spans, totals: totals.address(), distinct, faults };
        let runs = iter::successors(Some(TILE), |run| Some(run * WAYS)).take_while(|&run| run < batch);
        // The buffers take turns, so that the last merge ends in `sorted`.
        let (mut from, mut to) =
            if runs.clone().count() % 2 == 0 { (sorted, distinct) } else { (distinct, sorted) };
        let blocks = |share| Grid { blocks: (batch.div_ceil(share).max(1) as u32, 1), ..ONE_TILE };
        let share = batch.div_ceil(MERGING_BLOCKS).next_multiple_of(WARP).min(TILE);

        // SAFETY: the caller vouches for the views, and both buffers hold the batch as int64.
        unsafe {
            let name = ["sample_sort", labels.dtype().name()];
            launch(stream, &name, blocks(TILE), &[&parameters, &labels.address(), &from])?;
            for run in runs {
                launch(stream, &["sample_merge"], blocks(share), &[&parameters, &share, &run, &from, &to])?;
                (from, to) = (to, from);
            }
        }
        Ok(Self { parameters, totals })
    }

    /// Waits for the stream, and returns the number of this shard's positives.
    pub(crate) fn read_positives(&self, stream: &Stream) -> Result<usize> {
        let mut positives = [0i64];
        stream.copy(self.totals.partial(0, 1)?, positives.as_mut_slice().into())?;
        Ok(positives[0] as usize)
    }

    /// # Safety
    /// `stream` and `labels` are those given to [`Self::new`]. The outputs are on that GPU and of the
    /// labels' dtype; `remapped` has their size, and `sampled` at least `num_samples` elements.
    pub(crate) unsafe fn draw(
        &self,
        stream: &Stream,
        key: Key,
        labels: TensorView<'_>,
        remapped: TensorViewMut<'_>,
        sampled: TensorViewMut<'_>,
    ) -> Result<()> {
        let dtype = labels.dtype().name();
        let parameters @ TallyParameters { job, totals, .. } = &self.parameters;
        let (labels, remapped) = (labels.address(), remapped.view().address());
        let (sampled, length) = (sampled.view().address(), sampled.view().numel());
        let fills = job.num_samples > MOST_SEARCHED;
        let items = job.batch + if fills { job.batch } else { length };
        // SAFETY: the caller vouches for the views, and `new` queued the work that fills the scratch.
        unsafe {
            if fills {
                launch_each(
                    stream,
                    &SAMPLE,
                    &["sample_fill", dtype],
                    job.num_samples,
                    &[job, &key, totals, &sampled],
                )?;
            }
            let arguments: [&dyn Argument; 7] =
                [parameters, &key, &labels, &remapped, &sampled, &length, &u64::from(fills)];
            launch_each(stream, &SAMPLE, &["sample_finish", dtype], items, &arguments)
        }
    }
}
