//! Cross entropy over classes that are sharded across ranks, with or without a margin.
//!
//! The forward pass is [`Shard::summarise`], an all-gather of the summaries, and [`Shard::finish`].
//! The backward pass is [`Shard::gradient`]. Each reads the logits at most once.

#[cfg(test)]
mod tests;

pub use super::arguments::loss::{Keep, Kept, Loss, Margin, Shard, Summary};
use super::cpu::{self, Level};
use super::cuda;
use super::operands::{expect, expect_float, expect_place, expect_scratch};
use crate::device::{Place, Stream};
use crate::error::{Result, ensure};
use crate::tensor::{DType, InOut, TensorView, TensorViewMut};

/// The bytes of scratch that each step needs.
pub fn scratch_bytes(place: Place, dtype: DType, rows: usize, classes: usize) -> usize {
    match place {
        Place::Cpu => 0,
        _ => cuda::loss::scratch_bytes(dtype, rows, classes),
    }
}

impl Shard<'_> {
    fn check(&self, stream: &Stream, scratch: &TensorViewMut<'_>) -> Result<()> {
        expect_place(stream, &self.labels)?;
        let integers = matches!(self.labels.dtype(), DType::I32 | DType::I64);
        ensure!(integers, "expected labels of int32 or int64, got {}", self.labels.spec());
        ensure!(self.rank < self.ranks(), "rank {} is not one of {}", self.rank, self.ranks());
        self.class_counts.map_or(Ok(()), |counts| expect(stream, &counts, DType::I64, self.ranks()))?;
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
        expect(stream, summaries.view(), DType::I64, self.rows() * Summary::WORDS)?;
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
        expect(stream, &summaries, DType::I64, self.ranks().saturating_mul(self.rows() * Summary::WORDS))?;
        self.expect_per_row(stream, losses.view())?;
        match &keep {
            Keep::LogSums(log_sums) => expect(stream, log_sums.view(), DType::F64, self.rows())?,
            Keep::Softmax(data) => self.expect_matrices(stream, data)?,
        }
        match stream.place() {
            Place::Cpu => cpu::loss::finish(Level::detect(), self, summaries, losses, keep),
            // SAFETY: checked above.
            _ => unsafe { cuda::loss::finish(stream, self, summaries, losses, keep, scratch) },
        }
    }

    /// Makes the logits' gradient from `data`'s input, which is what `kept` says.
    pub fn gradient(
        &self,
        stream: &Stream,
        kept: Kept<'_>,
        loss_grad: TensorView<'_>,
        data: InOut<'_>,
        scratch: TensorViewMut<'_>,
    ) -> Result<()> {
        self.check(stream, &scratch)?;
        self.expect_per_row(stream, &loss_grad)?;
        self.expect_matrices(stream, &data)?;
        match &kept {
            Kept::LogSums(log_sums) => expect(stream, log_sums, DType::F64, self.rows())?,
            Kept::Softmax { logits: Some(logits) } => self.expect_matrix(stream, logits)?,
            Kept::Softmax { logits: None } => {
                ensure!(matches!(self.loss, Loss::Softmax { .. }), "a margin's gradient needs the logits");
            }
        }
        match stream.place() {
            Place::Cpu => cpu::loss::gradient(Level::detect(), self, kept, loss_grad, data),
            // SAFETY: checked above.
            _ => unsafe { cuda::loss::gradient(stream, self, kept, loss_grad, data, scratch) },
        }
    }
}
