//! A rank's shard of the classes to sample, and what it tells the other ranks.

use crate::error::{Result, ensure};
use crate::tensor::DType;

/// One rank's part of the classes, and how many of them to sample.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    /// This rank's.
    pub num_classes: usize,
    /// The same on all ranks.
    pub num_samples: usize,
    /// Its position among the shards.
    pub rank: usize,
    /// The number of shards.
    pub nranks: usize,
}

impl Shard {
    pub(crate) const MOST_CLASSES: usize = 1 << 48;
    /// Keeps the class total within an `i64`.
    const MOST_RANKS: usize = (1 << 15) - 1;

    /// Checks the sizes, and that labels of `dtype` can name every class of the shard.
    ///
    /// Remapped labels always fit: no sample is larger than its shard, so none exceeds its label.
    pub(crate) fn check(&self, dtype: DType) -> Result<()> {
        let Self { num_classes, num_samples, rank, nranks } = *self;
        ensure!(matches!(dtype, DType::I32 | DType::I64), "labels are int32 or int64, not {dtype}");
        ensure!(num_samples > 0, "num_samples is 0, and must be at least 1");
        ensure!(
            num_samples <= num_classes,
            "num_samples ({num_samples}) is more than num_classes ({num_classes})"
        );
        ensure!(num_classes <= Self::MOST_CLASSES, "num_classes ({num_classes}) is past the limit of 2^48");
        ensure!(
            dtype == DType::I64 || num_classes - 1 <= i32::MAX as usize,
            "class {} of num_classes ({num_classes}) does not fit int32; use int64 labels",
            num_classes - 1
        );
        ensure!(nranks <= Self::MOST_RANKS, "nranks ({nranks}) is past the limit of {}", Self::MOST_RANKS);
        ensure!(rank < nranks, "rank ({rank}) is not below nranks ({nranks})");
        Ok(())
    }

    /// Whether `num_samples` is enough for the positives of any `batch` labels.
    pub(crate) fn holds_all_positives(&self, batch: usize) -> bool {
        batch.min(self.num_classes) <= self.num_samples
    }

    pub(in crate::kernels) fn header(&self, batch: usize, digest: i64) -> Header {
        let (num_classes, num_samples) = (self.num_classes as i64, self.num_samples as i64);
        Header { num_classes, num_samples, batch: batch as i64, digest }
    }
}

/// What a rank tells the others; `Header` in `cuda/sample.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Header {
    pub(in crate::kernels) num_classes: i64,
    pub(in crate::kernels) num_samples: i64,
    pub(in crate::kernels) batch: i64,
    /// Of the labels.
    pub(in crate::kernels) digest: i64,
}

impl Header {
    /// Its `int64` elements.
    pub const WORDS: usize = size_of::<Self>() / size_of::<i64>();
}

/// The errors that kernels find, on either place, each from three numbers.
pub(in crate::kernels) mod fault {
    use crate::error::{Error, error};

    pub(crate) fn samples_differ([rank, first, other]: [i64; 3]) -> Error {
        error!(Mismatch, "num_samples is {first} on rank 0 of the ring and {other} on rank {rank}")
    }

    pub(crate) fn batches_differ([rank, first, other]: [i64; 3]) -> Error {
        error!(Mismatch, "there are {first} labels on rank 0 of the ring and {other} on rank {rank}")
    }

    pub(crate) fn labels_differ([rank, ..]: [i64; 3]) -> Error {
        error!(Mismatch, "ranks 0 and {rank} of the ring have different labels; each needs the whole batch's")
    }

    pub(crate) fn bad_header([rank, classes, _]: [i64; 3]) -> Error {
        error!(Mismatch, "num_classes of rank {rank} of the ring arrived as {classes}, which it cannot be")
    }

    pub(crate) fn label_out_of_range([label, total, _]: [i64; 3]) -> Error {
        error!(Invalid, "label {label} is out of range: there are {total} classes in all")
    }
}
