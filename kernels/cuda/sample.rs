//! Launches the kernels of `sample.cu`, which describes them.

use super::each::launch_each;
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
const TOTALS_WORDS: usize = 2;
const SPAN_WORDS: usize = 3;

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
    job: Job,
    totals: TensorView<'a>,
    spans: u64,
    distinct: u64,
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
        let mut sorted = scratch.take_front(batch)?.view().address();
        let mut spare = scratch.view().address();
        let headers = headers.map_or(0, |headers| headers.address());

        // SAFETY: the caller vouches for the views, and both buffers hold the batch as int64.
        unsafe {
            if batch > 0 {
                let tiles = Grid { blocks: (batch.div_ceil(TILE) as u32, 1), ..ONE_TILE };
                let name = ["sample_sort", labels.dtype().name()];
                launch(stream, &name, tiles, &[&batch, &labels.address(), &sorted])?;
            }
            let mut run = TILE;
            while run < batch {
                launch_each(stream, &SAMPLE, &["sample_merge"], batch, &[&batch, &run, &sorted, &spare])?;
                (sorted, spare, run) = (spare, sorted, run * WAYS);
            }
            let arguments: [&dyn Argument; 7] =
                [&job, &headers, &sorted, &spare, &spans, &totals.address(), &faults(gpu)];
            launch(stream, &["sample_tally"], ONE_TILE, &arguments)?;
        }
        Ok(Self { job, totals, spans, distinct: spare })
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
        let Self { job, spans, distinct, .. } = self;
        let (totals, labels, remapped) = (self.totals.address(), labels.address(), remapped.view().address());
        let (sampled, length) = (sampled.view().address(), sampled.view().numel());
        // SAFETY: the caller vouches for the views, and `new` queued the work that fills the scratch.
        unsafe {
            launch_each(
                stream,
                &SAMPLE,
                &["sample_fill", dtype],
                job.num_samples,
                &[job, &key, &totals, &sampled],
            )?;
            let arguments: [&dyn Argument; 9] =
                [job, &key, &totals, spans, distinct, &labels, &remapped, &sampled, &length];
            launch_each(stream, &SAMPLE, &["sample_finish", dtype], 2 * job.batch, &arguments)
        }
    }
}
