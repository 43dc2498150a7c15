//! Cross entropy over classes that are sharded across ranks, with or without a margin.
//!
//! The forward pass is [`Shard::summarise`], an all-gather of the summaries, and [`Shard::finish`].
//! The backward pass is [`Shard::gradient`]. Each reads the logits at most once. A lone rank that
//! knows the losses' gradient beforehand can make both passes at once, with [`Shard::train`].

#[cfg(test)]
mod tests;

pub use super::arguments::loss::{
    ExtendedSummary, Extras, Keep, Kept, Loss, Margin, Shard, Summary, Upstream,
};
use super::cpu::{self, Level};
use super::cuda;
use super::operands::{dispatch, expect, expect_float, expect_place, expect_scratch};
use crate::device::{Place, Stream};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, InOut, TensorView, TensorViewMut};

/// The bytes of scratch that each step needs.
pub fn scratch_bytes(place: Place, dtype: DType, rows: usize, classes: usize) -> usize {
    match place {
        Place::Cpu => 0,
        _ => cuda::loss::scratch_bytes(dtype, rows, classes),
    }
}

/// Multiplies a gradient that was made beforehand by the one float in `factor`. If that is 1, as it
/// mostly is, `values` are not even read.
pub fn rescale(stream: &Stream, factor: TensorView<'_>, values: TensorViewMut<'_>) -> Result<()> {
    expect_float(&factor)?;
    expect(stream, &factor, factor.dtype(), 1)?;
    expect_float(values.view())?;
    expect_place(stream, values.view())?;
    ensure!(values.view().address().is_multiple_of(16), "expected values that are aligned to 16 bytes");
    dispatch!(stream, loss::rescale(factor, values))
}

impl Shard<'_> {
    fn check_labels(&self, stream: &Stream) -> Result<()> {
        expect_place(stream, &self.labels)?;
        let integers = matches!(self.labels.dtype(), DType::I32 | DType::I64);
        ensure!(integers, "expected labels of int32 or int64, got {}", self.labels.spec());
        ensure!(self.extras.is_none() || matches!(self.loss, Loss::Softmax { .. }), "a margin has no extras");
        ensure!(self.rank < self.ranks(), "rank {} is not one of {}", self.rank, self.ranks());
        self.class_counts.map_or(Ok(()), |counts| expect(stream, &counts, DType::I64, self.ranks()))
    }

    fn check(&self, stream: &Stream, scratch: &TensorViewMut<'_>) -> Result<()> {
        self.check_labels(stream)?;
        let bytes = scratch_bytes(stream.place(), self.dtype, self.rows(), self.classes);
        expect_scratch(stream, scratch.view(), bytes)
    }

    fn expect_matrix(&self, stream: &Stream, view: &TensorView<'_>) -> Result<()> {
        expect_float(view)?;
        expect(stream, view, self.dtype, self.rows().saturating_mul(self.classes))
    }

    /// Checks that `view` has one float, of any dtype, for each row.
    fn expect_per_row(&self, stream: &Stream, view: &TensorView<'_>) -> Result<()> {
        expect_float(view)?;
        expect(stream, view, view.dtype(), self.rows())
    }

    fn expect_upstream(&self, stream: &Stream, upstream: &Upstream<'_>) -> Result<()> {
        let Upstream { losses, divisor, entropies } = upstream;
        expect_float(losses)?;
        expect(stream, losses, losses.dtype(), if losses.numel() == 1 { 1 } else { self.rows() })?;
        divisor.map_or(Ok(()), |divisor| expect(stream, &divisor, DType::F64, 1))?;
        ensure!(entropies.is_none() || self.extras.is_some(), "only a loss with extras has entropies");
        entropies.map_or(Ok(()), |entropies| expect(stream, &entropies, losses.dtype(), self.rows()))
    }

    fn expect_matrices(&self, stream: &Stream, data: &InOut<'_>) -> Result<()> {
        self.expect_matrix(stream, data.input())?;
        self.expect_matrix(stream, data.output())
    }

    /// Writes this rank's [`Summary`] of each row.
    pub fn summarise(
        &self,
        stream: &Stream,
        logits: TensorView<'_>,
        summaries: TensorViewMut<'_>,
        scratch: TensorViewMut<'_>,
    ) -> Result<()> {
        self.check(stream, &scratch)?;
        self.expect_matrix(stream, &logits)?;
        expect(stream, summaries.view(), DType::I64, self.summary_words())?;
        match stream.place() {
            Place::Cpu => cpu::loss::summarise(Level::detect(), self, logits, summaries),
            // SAFETY: checked above.
            _ => unsafe { cuda::loss::summarise(stream, self, logits, summaries, scratch) },
        }
    }

    /// Combines all ranks' `summaries` in their order, so that each rank gets the same `losses`.
    pub fn finish(
        &self,
        stream: &Stream,
        summaries: TensorView<'_>,
        losses: TensorViewMut<'_>,
        keep: Keep<'_>,
        scratch: TensorViewMut<'_>,
    ) -> Result<()> {
        self.check(stream, &scratch)?;
        expect(stream, &summaries, DType::I64, self.ranks().saturating_mul(self.summary_words()))?;
        self.expect_per_row(stream, losses.view())?;
        match &keep {
            Keep::LogSums(log_sums) => expect(stream, log_sums.view(), DType::F64, self.kept_words())?,
            Keep::Softmax(data) => {
                ensure!(self.extras.is_none(), "a loss with extras keeps no softmax");
                self.expect_matrices(stream, data)?;
            }
        }
        match stream.place() {
            Place::Cpu => cpu::loss::finish(Level::detect(), self, summaries, losses, keep),
            // SAFETY: checked above.
            _ => unsafe { cuda::loss::finish(stream, self, summaries, losses, keep, scratch) },
        }
    }

    /// Writes the sum of `losses`, which are `float64`, or their mean over the rows that are not ignored.
    /// `divisor` is for [`Upstream`].
    pub fn reduce(
        &self,
        stream: &Stream,
        losses: TensorView<'_>,
        mean: bool,
        total: TensorViewMut<'_>,
        divisor: TensorViewMut<'_>,
    ) -> Result<()> {
        self.check_labels(stream)?;
        expect(stream, &losses, DType::F64, self.rows())?;
        expect_float(total.view())?;
        expect(stream, total.view(), total.view().dtype(), 1)?;
        expect(stream, divisor.view(), DType::F64, 1)?;
        dispatch!(stream, loss::reduce(self, losses, mean, total, divisor))
    }

    /// Both passes of a lone rank, without extras. The gradient replaces `logits`, and `losses` have the
    /// dtype of their own gradient.
    pub fn train(
        &self,
        stream: &Stream,
        upstream: Upstream<'_>,
        logits: TensorViewMut<'_>,
        losses: TensorViewMut<'_>,
        log_sums: TensorViewMut<'_>,
    ) -> Result<()> {
        self.check_labels(stream)?;
        ensure!(self.ranks() == 1, "{} ranks need each other's summaries between the passes", self.ranks());
        ensure!(self.extras.is_none(), "a loss with extras takes the separate steps");
        ensure!(self.rows().max(self.classes) <= 1 << 30, "the logits are past the limit of 2^30 on an axis");
        self.expect_upstream(stream, &upstream)?;
        self.expect_matrix(stream, logits.view())?;
        expect(stream, losses.view(), upstream.losses.dtype(), self.rows())?;
        expect(stream, log_sums.view(), DType::F64, self.kept_words())?;
        dispatch!(stream, loss::train(self, upstream, logits, losses, log_sums))
    }

    /// Makes the logits' gradient from `data`'s input, which is what `kept` says.
    pub fn gradient<'a>(
        &self,
        stream: &Stream,
        kept: Kept<'_>,
        upstream: impl Into<Upstream<'a>>,
        data: InOut<'_>,
        scratch: TensorViewMut<'_>,
    ) -> Result<()> {
        self.check(stream, &scratch)?;
        let upstream = upstream.into();
        self.expect_upstream(stream, &upstream)?;
        self.expect_matrices(stream, &data)?;
        match &kept {
            Kept::LogSums(log_sums) => expect(stream, log_sums, DType::F64, self.kept_words())?,
            Kept::Softmax { .. } if self.extras.is_some() => {
                return Err(error!(Invalid, "a loss with extras keeps no softmax"));
            }
            Kept::Softmax { logits: Some(logits) } => self.expect_matrix(stream, logits)?,
            Kept::Softmax { logits: None } => {
                ensure!(matches!(self.loss, Loss::Softmax { .. }), "a margin's gradient needs the logits");
            }
        }
        match stream.place() {
            Place::Cpu => cpu::loss::gradient(Level::detect(), self, kept, upstream, data),
            // SAFETY: checked above.
            _ => unsafe { cuda::loss::gradient(stream, self, kept, upstream, data, scratch) },
        }
    }
}
