//! Cross entropy over classes that are sharded across ranks, with or without a margin.
//!
//! The forward pass is [`Shard::summarise`], an all-gather of the summaries, and [`Shard::finish`].
//! The backward pass is [`Shard::gradient`]. Each reads the logits at most once.

#[cfg(test)]
mod tests;

use super::cpu::{self, Level};
use super::cuda;
use super::operands::{expect, expect_float, expect_place, expect_scratch};
use crate::device::cuda::Describe;
use crate::device::{Place, Stream};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, InOut, TensorView, TensorViewMut};

/// What the label's cosine becomes: `cos(angle_factor * acos(x) + angle_offset) - cosine_offset`.
/// Then every column is multiplied by `scale`.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Margin {
    /// SphereFace's margin.
    pub angle_factor: f64,
    /// ArcFace's.
    pub angle_offset: f64,
    /// CosFace's.
    pub cosine_offset: f64,
    /// The inverse of the softmax's temperature.
    pub scale: f64,
}

impl Margin {
    const NONE: Self = Self { angle_factor: 1.0, angle_offset: 0.0, cosine_offset: 0.0, scale: 1.0 };
}

/// Which of the two losses.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    /// On the logits as they are.
    Softmax {
        /// Rows with this label have no loss and no gradient.
        ignore_index: i64,
    },
    /// On cosines.
    Margin(Margin),
}

impl Loss {
    const SOFTMAX: &str = "c_softmax_with_cross_entropy";
    const MARGIN: &str = "margin_cross_entropy";

    pub(super) fn margin(self) -> Margin {
        match self {
            Self::Softmax { .. } => Margin::NONE,
            Self::Margin(margin) => margin,
        }
    }

    pub(super) fn ignored_label(self) -> Option<i64> {
        match self {
            Self::Softmax { ignore_index } => Some(ignore_index),
            Self::Margin(_) => None,
        }
    }

    /// Takes the label, its row and the number of classes.
    pub(super) fn bad_label(self) -> Describe {
        fn word(name: &str, [label, row, total]: [i64; 3]) -> Error {
            error!(
                Invalid,
                "{name} label {label} in row {row} is out of range: there are {total} classes in all"
            )
        }
        match self {
            Self::Softmax { .. } => |values| word(Self::SOFTMAX, values),
            Self::Margin(_) => |values| word(Self::MARGIN, values),
        }
    }

    /// Takes the row, and the rank whose label there is not rank 0's.
    pub(super) fn labels_differ(self) -> Describe {
        fn word(name: &str, [row, rank, _]: [i64; 3]) -> Error {
            error!(
                Mismatch,
                "{name} labels of ranks 0 and {rank} of the ring differ in row {row}; each rank needs the \
                 whole batch's"
            )
        }
        match self {
            Self::Softmax { .. } => |values| word(Self::SOFTMAX, values),
            Self::Margin(_) => |values| word(Self::MARGIN, values),
        }
    }
}

/// The number next below 1 in a float dtype. An angular margin's slope is infinite at cosines of
/// 1 and -1, so there and beyond it is taken at this distance from 0.
pub(super) fn largest_cosine(dtype: DType) -> f64 {
    let digits = match dtype {
        DType::F16 => half::f16::MANTISSA_DIGITS,
        DType::BF16 => half::bf16::MANTISSA_DIGITS,
        DType::F32 => f32::MANTISSA_DIGITS,
        _ => f64::MANTISSA_DIGITS,
    };
    1.0 - 1.0 / (1u64 << digits) as f64
}

/// What a rank tells the others about a row; `Summary` in `cuda/loss.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Summary {
    /// The largest scaled logit, or a finite number below all of them.
    pub(super) max: f64,
    /// The sum of `exp(z - max)`.
    pub(super) sum: f64,
    /// The scaled logit in the label's column; 0 on the ranks that do not have it.
    pub(super) target: f64,
    pub(super) label: i64,
}

impl Summary {
    /// Its `int64` elements.
    pub const WORDS: usize = size_of::<Self>() / size_of::<i64>();
}

/// What the forward pass keeps for the backward pass.
pub enum Keep<'a> {
    /// One `float64` for each row: the logarithm of the sum of `exp(z)` over all ranks' columns.
    LogSums(TensorViewMut<'a>),
    /// From the logits, this rank's columns of the softmax.
    Softmax(InOut<'a>),
}

/// What the forward pass kept.
#[derive(Clone, Copy)]
pub enum Kept<'a> {
    /// The gradient is made from the logits.
    LogSums(TensorView<'a>),
    /// The gradient is made from the softmax.
    Softmax {
        /// A margin needs them too.
        logits: Option<TensorView<'a>>,
    },
}

/// One rank's columns of a batch, which has a row for each label.
#[derive(Clone, Copy)]
pub struct Shard<'a> {
    /// The same on all ranks.
    pub loss: Loss,
    /// Of the logits, the softmax and the logits' gradient.
    pub dtype: DType,
    /// The number of this rank's columns.
    pub classes: usize,
    /// They count all ranks' classes.
    pub labels: TensorView<'a>,
    /// Its position in `class_counts`.
    pub rank: usize,
    /// Every rank's `classes`, as `int64`. A lone rank needs none.
    pub class_counts: Option<TensorView<'a>>,
}

/// The bytes of scratch that each step needs.
pub fn scratch_bytes(place: Place, dtype: DType, rows: usize, classes: usize) -> usize {
    match place {
        Place::Cpu => 0,
        _ => cuda::loss::scratch_bytes(dtype, rows, classes),
    }
}

impl Shard<'_> {
    pub(super) fn rows(&self) -> usize {
        self.labels.numel()
    }

    pub(super) fn ranks(&self) -> usize {
        self.class_counts.map_or(1, |counts| counts.numel())
    }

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
