//! Axes as attributes name them.

use arrayvec::ArrayVec;

use super::Attrs;
use crate::error::{Result, ensure, error};
use crate::tensor::{Shape, TensorSpec};

/// Sizes that are being worked out; [`Shape::new`] checks them.
pub(super) type Dims = ArrayVec<usize, { 2 * Shape::MAX_DIMS }>;

pub(super) fn dims_of(spec: &TensorSpec) -> Dims {
    spec.shape.dims().iter().copied().collect()
}

/// The one of `rank` axes that an attribute names; negative ones count from the end.
pub(super) fn resolve(attribute: &str, axis: i64, rank: usize, x: &TensorSpec) -> Result<usize> {
    let found =
        usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok().filter(|&axis| axis < rank);
    found.ok_or_else(|| error!(Invalid, "attribute `{attribute}` names axis {axis}, but X is {x}"))
}

/// The product of some dimensions of one shape, which is unknown if any is.
pub(super) fn product(dims: &[usize]) -> Result<usize> {
    Ok(Shape::new(dims)?.numel().unwrap_or(Shape::UNKNOWN))
}

impl Attrs<'_> {
    /// Whether a layout such as NCHW or NHWC has its channels on the last axis, and not on the second.
    pub(super) fn has_channels_last(&self, name: &str) -> Result<bool> {
        match self.string(name)? {
            "NC" | "NCL" | "NCHW" | "NCDHW" | "AnyLayout" => Ok(false),
            "NLC" | "NHWC" | "NDHWC" => Ok(true),
            other => Err(error!(
                Invalid,
                "attribute `{name}` is `{other:.200}`, which is no layout such as `NCHW`"
            )),
        }
    }

    /// A list of integers with at most one for each axis of a tensor.
    pub(super) fn per_axis(&self, name: &str) -> Result<Vec<i64>> {
        let values = self.ints(name)?;
        let count = values.len();
        ensure!(count <= Shape::MAX_DIMS, "attribute `{name}` lists {count} axes, more than any tensor has");
        Ok(values)
    }
}
