//! Visits a shape in row-major order, and finds each element's place in two other tensors.

use crate::error::{Result, ensure};
use crate::tensor::{Shape, TensorView};

const AXES: usize = Shape::MAX_DIMS;

/// The distance between neighbours along each axis of a shape, outermost first, in elements.
pub(crate) type Strides = [usize; AXES];

/// Those of a whole tensor.
#[inline]
pub(crate) fn dense(dims: &[usize]) -> Strides {
    spread(dims, 0)
}

/// Those of a tensor whose first axis lies on `axis` of a larger shape, and which repeats along the
/// axes that it lacks or has with size 1.
#[inline]
pub(crate) fn spread(dims: &[usize], axis: usize) -> Strides {
    let (mut strides, mut step) = ([0; AXES], 1);
    for (stride, &dim) in strides[axis..][..dims.len()].iter_mut().zip(dims).rev() {
        *stride = if dim == 1 { 0 } else { step };
        step *= dim;
    }
    strides
}

/// `Walk` in `cuda/walk.cuh`. Its axes go from the innermost out, merged wherever both tensors allow.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Walk {
    /// The number of elements that it visits.
    pub(in crate::kernels) count: usize,
    /// At least 1.
    pub(in crate::kernels) rank: usize,
    pub(in crate::kernels) dims: [usize; AXES],
    pub(in crate::kernels) strides: [Strides; 2],
}

impl Walk {
    #[inline]
    pub(crate) fn new(dims: &[usize], [first, second]: [Strides; 2]) -> Self {
        let axes = dims.iter().enumerate().rev().map(|(axis, &dim)| (dim, [first[axis], second[axis]]));
        Self::of(axes)
    }

    /// `axes` are sizes with their strides, innermost first.
    #[inline]
    pub(in crate::kernels) fn of(axes: impl Iterator<Item = (usize, [usize; 2])>) -> Self {
        let mut walk = Self { count: 1, rank: 0, dims: [1; AXES], strides: [[0; AXES]; 2] };
        for (dim, strides) in axes.filter(|&(dim, _)| dim != 1) {
            walk.count *= dim;
            let continues = |&inner: &usize| {
                (0..2).all(|side| strides[side] == walk.strides[side][inner] * walk.dims[inner])
            };
            if let Some(inner) = walk.rank.checked_sub(1).filter(continues) {
                walk.dims[inner] *= dim;
            } else {
                let axis = walk.rank;
                (walk.dims[axis], walk.rank) = (dim, axis + 1);
                [walk.strides[0][axis], walk.strides[1][axis]] = strides;
            }
        }
        walk.rank = walk.rank.max(1);
        walk
    }

    /// The sizes and strides of its axes, innermost first.
    pub(in crate::kernels) fn axes(&self) -> impl Iterator<Item = (usize, [usize; 2])> {
        (0..self.rank).map(|axis| (self.dims[axis], self.strides.map(|strides| strides[axis])))
    }

    /// Whether it visits one side's elements in their own order.
    #[inline]
    pub(in crate::kernels) fn is_dense(&self, side: usize) -> bool {
        let mut step = 1;
        (0..self.rank).all(|axis| {
            let fits = self.dims[axis] == 1 || self.strides[side][axis] == step;
            step *= self.dims[axis];
            fits
        })
    }

    /// Checks that every place on one side lies within `view`.
    #[inline]
    pub(in crate::kernels) fn expect_within(&self, side: usize, view: &TensorView<'_>) -> Result<()> {
        let last =
            || (0..self.rank).map(|axis| (self.dims[axis] - 1) * self.strides[side][axis]).sum::<usize>();
        ensure!(self.count == 0 || last() < view.numel(), "a strided access leaves {}", view.spec());
        Ok(())
    }
}
