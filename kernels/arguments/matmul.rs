//! A factor of a matrix product.

use crate::error::{Result, error};
use crate::tensor::TensorView;

/// A 2-D tensor, or its transpose.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(crate) view: TensorView<'a>,
    pub(crate) transposed: bool,
}

impl Matrix<'_> {
    pub(crate) fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// Its rows and columns.
    pub(in crate::kernels) fn size(&self) -> Result<[usize; 2]> {
        match *self.view.dims() {
            [rows, columns] => Ok(if self.transposed { [columns, rows] } else { [rows, columns] }),
            _ => Err(error!(Invalid, "expected a matrix, got {}", self.view.spec())),
        }
    }
}
