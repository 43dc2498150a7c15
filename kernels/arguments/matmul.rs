//! A factor of a matrix product.

use crate::tensor::TensorView;

/// A tensor as a matrix, or as the transpose of one.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(crate) view: &'a TensorView<'a>,
    /// Its rows and columns, after any transposition.
    pub(in crate::kernels) size: [usize; 2],
    pub(in crate::kernels) transposed: bool,
}

impl<'a> Matrix<'a> {
    /// The first `row_axes` axes make its rows, and the rest its columns.
    #[inline]
    pub(crate) fn new(view: &'a TensorView<'a>, row_axes: usize) -> Self {
        let (outer, inner) = view.dims().split_at(row_axes);
        Self { view, size: [outer.iter().product(), inner.iter().product()], transposed: false }
    }

    #[inline]
    pub(crate) fn transpose(self) -> Self {
        Self { size: [self.size[1], self.size[0]], transposed: !self.transposed, ..self }
    }
}
