//! Data and checks for the operators that move blocks of elements between ranks.

use ringops::{Attr, DType, ErrorKind, OpDesc, Place, Result, Runtime, Tensor};

use crate::support::*;

/// A dtype, and the length of a tensor's rows.
#[derive(Clone, Copy)]
pub struct Case {
    pub dtype: DType,
    pub width: usize,
}

impl Case {
    /// Short rows of every dtype, then empty and long ones. Calls on a GPU are slow, so it gets fewer.
    pub fn all(place: Place) -> Vec<Self> {
        let mut dtypes = vec![DType::Bool, DType::BF16];
        if !is_gpu(place) {
            dtypes.extend(NUMBERS.into_iter().filter(|&dtype| dtype != DType::BF16));
        }
        let short = dtypes.into_iter().map(|dtype| (dtype, 5));
        short
            .chain([(DType::I64, 0), (DType::F32, 3001)])
            .map(|(dtype, width)| Self { dtype, width })
            .collect()
    }

    /// The element at `index` of the input of `rank`. Sums over four ranks are exact.
    pub fn value(self, rank: usize, index: usize) -> f64 {
        (noise(rank, index) * if self.dtype == DType::Bool { 2.0 } else { 30.0 }).floor()
    }

    /// The input of `rank`.
    pub fn input(self, rank: usize, rows: usize) -> Tensor {
        self.rows_from(rows, |row| (rank, row))
    }

    /// A matrix of rows of the inputs; `source` gives the rank and the row that each comes from.
    pub fn rows_from(self, rows: usize, source: impl Fn(usize) -> (usize, usize)) -> Tensor {
        tensor(self.dtype, &[rows, self.width], |index| {
            let (rank, row) = source(index / self.width);
            self.value(rank, row * self.width + index % self.width)
        })
    }
}

/// Ring sizes that reach every branch, and one for a GPU.
pub fn ring_sizes(place: Place) -> &'static [usize] {
    if is_gpu(place) { &[2] } else { &[1, 2, 3] }
}

/// An operator with the names of its input and its output.
pub struct Unary(OpDesc, [&'static str; 2]);

impl Unary {
    /// One of the older generation, whose slots are in upper case.
    pub fn older(name: &str) -> Self {
        Self(OpDesc::new(name), ["X", "Out"])
    }

    pub fn newer(name: &str) -> Self {
        Self(OpDesc::new(name), ["x", "out"])
    }

    /// An operator under its older name, on both streams, and under its newer one.
    pub fn spellings(older: &str, newer: &str) -> [Self; 3] {
        [Self::older(older), Self::older(older).attr("use_calc_stream", true), Self::newer(newer)]
    }

    pub fn attr(self, name: &str, value: impl Into<Attr>) -> Self {
        Self(self.0.attr(name, value), self.1)
    }

    fn try_apply(&self, runtime: &Runtime, x: &Tensor) -> Result<Tensor> {
        let Self(desc, [input, output]) = self;
        run_op(runtime, desc, &[(input, x)], [output]).map(|[out]| out)
    }

    #[track_caller]
    pub fn apply(&self, runtime: &Runtime, x: &Tensor) -> Tensor {
        self.try_apply(runtime, x).unwrap()
    }

    #[track_caller]
    pub fn in_place(&self, runtime: &Runtime, x: &Tensor) -> Tensor {
        run_in_place(runtime, &self.0, x, &[]).unwrap()
    }

    /// Asserts that it refuses floats of this shape, with these words.
    #[track_caller]
    pub fn assert_refuses(&self, runtime: &Runtime, dims: &[usize], words: &[&str]) {
        let error = self.try_apply(runtime, &Tensor::zeros(DType::F32, dims).unwrap()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert_mentions(error, words);
    }
}
