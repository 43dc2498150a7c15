//! The losses' settings, a rank's columns, and what passes between ranks and between steps.

use crate::device::cuda::Describe;
use crate::error::{Error, error};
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

    pub(in crate::kernels) fn margin(self) -> Margin {
        match self {
            Self::Softmax { .. } => Margin::NONE,
            Self::Margin(margin) => margin,
        }
    }

    pub(in crate::kernels) fn ignored_label(self) -> Option<i64> {
        match self {
            Self::Softmax { ignore_index } => Some(ignore_index),
            Self::Margin(_) => None,
        }
    }

    /// Takes the label, its row and the number of classes.
    pub(in crate::kernels) fn bad_label(self) -> Describe {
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
    pub(in crate::kernels) fn labels_differ(self) -> Describe {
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

/// What a language model adds to [`Loss::Softmax`]. With them, each row's entropy is kept too.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Extras {
    /// The share of the target distribution that is spread over all classes.
    pub smoothing: f64,
    /// The weight of the squared log-sum in the loss.
    pub z_loss: f64,
    /// Unless it is 0, a logit `x` becomes `softcap * tanh(x / softcap)`.
    pub softcap: f64,
}

/// The number next below 1 in a float dtype. An angular margin's slope is infinite at cosines of
/// 1 and -1, so there and beyond it is taken at this distance from 0.
pub(in crate::kernels) fn largest_cosine(dtype: DType) -> f64 {
    let digits = match dtype {
        DType::F16 => half::f16::MANTISSA_DIGITS,
        DType::BF16 => half::bf16::MANTISSA_DIGITS,
        DType::F32 => f32::MANTISSA_DIGITS,
        _ => f64::MANTISSA_DIGITS,
    };
    1.0 - 1.0 / (1u64 << digits) as f64
}

/// What a rank tells the others about a row; `Summary` in `cuda/loss.cuh`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Summary {
    /// The largest scaled logit, or a finite number below all of them.
    pub(in crate::kernels) max: f64,
    /// The sum of `exp(z - max)`.
    pub(in crate::kernels) sum: f64,
    /// The scaled logit in the label's column; 0 on the ranks that do not have it.
    pub(in crate::kernels) target: f64,
    pub(in crate::kernels) label: i64,
}

impl Summary {
    /// Its `int64` elements.
    pub const WORDS: usize = size_of::<Self>() / size_of::<i64>();
}

/// What a rank tells the others about a row of a loss with [`Extras`].
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ExtendedSummary {
    pub(in crate::kernels) plain: Summary,
    /// The sum of `exp(z - max) * (z - max)`.
    pub(in crate::kernels) tilt: f64,
    /// The sum of `z`.
    pub(in crate::kernels) total: f64,
}

impl ExtendedSummary {
    /// Its `int64` elements.
    pub const WORDS: usize = size_of::<Self>() / size_of::<i64>();
}

/// The gradients of the forward pass's results.
#[derive(Clone, Copy)]
pub struct Upstream<'a> {
    /// A float for each row, or one for all.
    pub losses: TensorView<'a>,
    /// One `float64` that `losses` are divided by.
    pub divisor: Option<TensorView<'a>>,
    /// With [`Extras`], one for each row, of the dtype of `losses`.
    pub entropies: Option<TensorView<'a>>,
}

impl<'a> From<TensorView<'a>> for Upstream<'a> {
    fn from(losses: TensorView<'a>) -> Self {
        Self { losses, divisor: None, entropies: None }
    }
}

impl Upstream<'_> {
    /// From one row's element of `losses` to the next.
    pub(in crate::kernels) fn stride(&self) -> usize {
        (self.losses.numel() > 1).into()
    }
}

/// What the forward pass keeps for the backward pass.
pub enum Keep<'a> {
    /// One `float64` for each row: the logarithm of the sum of `exp(z)` over all ranks' columns.
    /// With [`Extras`], the row's entropy follows it.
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
    /// The same on all ranks.
    pub extras: Option<Extras>,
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

impl Shard<'_> {
    /// The `int64` elements of all rows' summaries on one rank.
    pub fn summary_words(&self) -> usize {
        self.rows() * self.extras.map_or(Summary::WORDS, |_| ExtendedSummary::WORDS)
    }

    /// The elements of [`Keep::LogSums`].
    pub fn kept_words(&self) -> usize {
        self.rows() * self.extras.map_or(1, |_| 2)
    }

    pub(in crate::kernels) fn rows(&self) -> usize {
        self.labels.numel()
    }

    pub(in crate::kernels) fn ranks(&self) -> usize {
        self.class_counts.map_or(1, |counts| counts.numel())
    }
}
