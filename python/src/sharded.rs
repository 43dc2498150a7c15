//! The local phases of the sampler, the losses and a PartialFC step. `ringops/torch/_kernels.py`
//! calls them with outputs that it has just allocated, so no two tensors overlap.

use pyo3::prelude::*;
use ringops::internal::kernels::{
    self, Descent, ExtendedSummary, Extras, Header, Keep, Kept, Loss, LossShard, Margin, RowGradient,
    SampleShard, Sampler, Summary, Upstream,
};
use ringops::{DType, TensorView};

use crate::dlpack::{Array, ArrayMut};
use crate::error::Outcome;
use crate::waiting::detach;

type Object<'py> = Bound<'py, PyAny>;

/// Replaces each named object with its tensor, which is for writing after `mut` and optional after `?`.
macro_rules! borrow {
    ($($name:ident),* ; $(?$optional:ident),* ; $(mut $output:ident),*) => {
        $(let $name = Array::borrow(&$name, stringify!($name))?;)*
        $(let $optional = $optional.map(|object| Array::borrow(&object, stringify!($optional))).transpose()?;)*
        $(let $optional = $optional.as_ref().map(Array::view);)*
        $(let mut $output = ArrayMut::borrow(&$output, stringify!($output))?;)*
    };
}

/// `_kernels.LossShard`, with its tensors lent.
#[derive(FromPyObject)]
struct LossArguments<'py>(LossChoice, Option<[f64; 3]>, Object<'py>, usize, Option<Object<'py>>);

#[derive(Clone, Copy, FromPyObject)]
enum LossChoice {
    IgnoreIndex(i64),
    Margin([f64; 4]),
}

/// [`LossArguments`] with its tensors borrowed.
struct BorrowedLoss {
    loss: Loss,
    extras: Option<Extras>,
    labels: Array,
    rank: usize,
    class_counts: Option<Array>,
}

impl BorrowedLoss {
    fn new(LossArguments(loss, extras, labels, rank, class_counts): LossArguments<'_>) -> Outcome<Self> {
        let loss = match loss {
            LossChoice::IgnoreIndex(ignore_index) => Loss::Softmax { ignore_index },
            LossChoice::Margin([angle_factor, angle_offset, cosine_offset, scale]) => {
                Loss::Margin(Margin { angle_factor, angle_offset, cosine_offset, scale })
            }
        };
        let extras = extras.map(|[smoothing, z_loss, softcap]| Extras { smoothing, z_loss, softcap });
        let class_counts = class_counts.map(|counts| Array::borrow(&counts, "class_counts")).transpose()?;
        Ok(Self { loss, extras, labels: Array::borrow(&labels, "labels")?, rank, class_counts })
    }

    fn of(&self, logits: TensorView<'_>) -> LossShard<'_> {
        LossShard {
            loss: self.loss,
            extras: self.extras,
            dtype: logits.dtype(),
            classes: logits.dims().last().copied().unwrap_or(1),
            labels: self.labels.view(),
            rank: self.rank,
            class_counts: self.class_counts.as_ref().map(Array::view),
        }
    }
}

/// `_kernels.SampleShard`.
#[derive(FromPyObject)]
struct SampleArguments(usize, usize, usize, usize);

impl From<SampleArguments> for SampleShard {
    fn from(SampleArguments(num_classes, num_samples, rank, nranks): SampleArguments) -> Self {
        Self { num_classes, num_samples, rank, nranks }
    }
}

/// The kernels of the CPU or of one GPU. On a GPU its methods only queue work.
#[pyclass(frozen, module = "ringops._native")]
pub struct Kernels(kernels::Kernels);

#[pymethods]
#[allow(clippy::too_many_arguments)]
impl Kernels {
    #[classattr]
    const HEADER_WORDS: usize = Header::WORDS;
    #[classattr]
    const SUMMARY_WORDS: usize = Summary::WORDS;
    #[classattr]
    const EXTENDED_SUMMARY_WORDS: usize = ExtendedSummary::WORDS;

    #[new]
    fn new(py: Python<'_>, gpu: Option<u32>) -> Outcome<Self> {
        detach(py, || kernels::Kernels::open(gpu)).map(Self)
    }

    fn on(&self, stream: usize) -> Outcome<Self> {
        // SAFETY: it is torch's current stream on this GPU, and torch never destroys one.
        Ok(Self(unsafe { self.0.on(stream) }?))
    }

    fn has_fault(&self) -> bool {
        self.0.has_fault()
    }

    fn take_fault(&self) -> Outcome<()> {
        Ok(self.0.take_fault()?)
    }

    fn describe(
        &self,
        py: Python<'_>,
        shard: SampleArguments,
        labels: Object<'_>,
        header: Object<'_>,
    ) -> Outcome<()> {
        borrow!(labels; ; mut header);
        detach(py, || kernels::describe(self.0.stream(), &shard.into(), labels.view(), header.view_mut()))
    }

    fn sample_scratch_words(&self, shard: SampleArguments, batch: usize) -> usize {
        SampleShard::from(shard).scratch_words(self.0.stream().place(), batch)
    }

    /// Returns how much of `sampled` the sample fills.
    fn sample(
        &self,
        py: Python<'_>,
        shard: SampleArguments,
        seed: u64,
        labels: Object<'_>,
        headers: Option<Object<'_>>,
        scratch: Object<'_>,
        remapped: Object<'_>,
        sampled: Object<'_>,
    ) -> Outcome<usize> {
        borrow!(labels; ?headers; mut scratch, mut remapped, mut sampled);
        detach(py, || {
            let sampler =
                Sampler::new(self.0.stream(), shard.into(), labels.view(), headers, scratch.view_mut())?;
            let count = sampler.sample_count()?;
            sampler.draw(Some(seed), remapped.view_mut(), sampled.view_mut().partial(0, count)?)?;
            Ok(count)
        })
    }

    /// For any step of a loss. It has room for this rank's summaries too.
    fn loss_scratch_words(&self, dtype: &str, rows: usize, classes: usize) -> Outcome<usize> {
        let bytes = kernels::scratch_bytes(self.0.stream().place(), dtype.parse::<DType>()?, rows, classes);
        Ok(bytes / size_of::<i64>() + rows * ExtendedSummary::WORDS)
    }

    fn summarise(
        &self,
        py: Python<'_>,
        shard: LossArguments<'_>,
        logits: Object<'_>,
        scratch: Object<'_>,
        summaries: Object<'_>,
    ) -> Outcome<()> {
        borrow!(logits; ; mut scratch, mut summaries);
        let (shard, logits) = (BorrowedLoss::new(shard)?, logits.view());
        detach(py, || {
            shard.of(logits).summarise(self.0.stream(), logits, summaries.view_mut(), scratch.view_mut())
        })
    }

    /// A lone rank passes no `summaries`. Unless `mean` is `None`, `result` is the losses' sum or mean,
    /// and `kept` has room after the log-sums for the divisor and the losses.
    fn finish(
        &self,
        py: Python<'_>,
        shard: LossArguments<'_>,
        mean: Option<bool>,
        logits: Object<'_>,
        scratch: Object<'_>,
        summaries: Option<Object<'_>>,
        result: Object<'_>,
        kept: Object<'_>,
    ) -> Outcome<()> {
        borrow!(logits; ?summaries; mut scratch, mut result, mut kept);
        let (shard, stream) = (BorrowedLoss::new(shard)?, self.0.stream());
        let (shard, mut scratch, mut kept) = (shard.of(logits.view()), scratch.view_mut(), kept.view_mut());
        detach(py, || {
            let mut own = scratch.take_front(shard.summary_words())?;
            if summaries.is_none() {
                shard.summarise(stream, logits.view(), own.reborrow(), scratch.reborrow())?;
            }
            let summaries = summaries.unwrap_or(own.into_view());
            let keep = Keep::LogSums(kept.take_front(shard.kept_words())?);
            let Some(mean) = mean else {
                return shard.finish(stream, summaries, result.view_mut(), keep, scratch);
            };
            let (divisor, mut losses) = (kept.take_front(1)?, kept);
            shard.finish(stream, summaries, losses.reborrow(), keep, scratch)?;
            shard.reduce(stream, losses.into_view(), mean, result.view_mut(), divisor)
        })
    }

    /// `kept` is as `finish` wrote it.
    fn loss_gradient(
        &self,
        py: Python<'_>,
        shard: LossArguments<'_>,
        logits: Object<'_>,
        scratch: Object<'_>,
        kept: Object<'_>,
        result_grad: Object<'_>,
        entropies_grad: Option<Object<'_>>,
        logits_grad: Object<'_>,
    ) -> Outcome<()> {
        borrow!(logits, kept, result_grad; ?entropies_grad; mut scratch, mut logits_grad);
        let (shard, kept) = (BorrowedLoss::new(shard)?, kept.view());
        let (shard, data) = (shard.of(logits.view()), logits_grad.output_for(&logits)?);
        let words = shard.kept_words();
        let divisor = (kept.numel() > words).then(|| kept.partial(words, 1)).transpose()?;
        let upstream = Upstream { losses: result_grad.view(), divisor, entropies: entropies_grad };
        let kept = Kept::LogSums(kept.partial(0, words)?);
        detach(py, || shard.gradient(self.0.stream(), kept, upstream, data, scratch.view_mut()))
    }

    fn train(
        &self,
        py: Python<'_>,
        shard: LossArguments<'_>,
        logits: Object<'_>,
        losses_grad: Object<'_>,
        losses: Object<'_>,
        kept: Object<'_>,
    ) -> Outcome<()> {
        borrow!(losses_grad; ; mut logits, mut losses, mut kept);
        let shard = BorrowedLoss::new(shard)?;
        let (shard, upstream) = (shard.of(logits.view()), losses_grad.view().into());
        detach(py, || {
            shard.train(self.0.stream(), upstream, logits.view_mut(), losses.view_mut(), kept.view_mut())
        })
    }

    fn rescale(&self, py: Python<'_>, factor: Object<'_>, values: Object<'_>) -> Outcome<()> {
        borrow!(factor; ; mut values);
        detach(py, || kernels::rescale(self.0.stream(), factor.view(), values.view_mut()))
    }

    fn normalise(
        &self,
        py: Python<'_>,
        table: Object<'_>,
        rows: Option<Object<'_>>,
        units: Object<'_>,
    ) -> Outcome<()> {
        borrow!(table; ?rows; mut units);
        detach(py, || kernels::normalise(self.0.stream(), table.view(), rows, units.view_mut()))
    }

    fn normalise_grad(
        &self,
        py: Python<'_>,
        table: Object<'_>,
        rows: Option<Object<'_>>,
        units_grad: Object<'_>,
        rows_grad: Object<'_>,
    ) -> Outcome<()> {
        borrow!(table, units_grad; ?rows; mut rows_grad);
        detach(py, || {
            kernels::normalise_grad(
                self.0.stream(),
                table.view(),
                rows,
                units_grad.view(),
                rows_grad.view_mut(),
            )
        })
    }

    fn descend(
        &self,
        py: Python<'_>,
        descent: (f64, f64, f64, bool),
        rows: Object<'_>,
        positions: Object<'_>,
        values: Object<'_>,
        table: Object<'_>,
        velocity: Option<Object<'_>>,
    ) -> Outcome<()> {
        borrow!(rows, positions, values; ; mut table);
        let mut velocity = velocity.map(|object| ArrayMut::borrow(&object, "momentum_buffer")).transpose()?;
        let velocity = velocity.as_mut().map(ArrayMut::view_mut);
        let (rate, momentum, weight_decay, nesterov) = descent;
        let descent = Descent { rate, momentum, weight_decay, nesterov: nesterov.into() };
        let gradient = RowGradient { rows: rows.view(), positions: positions.view(), values: values.view() };
        detach(py, || kernels::descend(self.0.stream(), descent, gradient, table.view_mut(), velocity))
    }
}
