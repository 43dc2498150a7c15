use std::fmt;

use super::{DType, ShapeCode};
use crate::error::{Result, ensure, list};

/// A tensor's dimensions, outermost first.
///
/// The shape of a real tensor is always known. While a program is checked, and for outputs that
/// only running can size, a dimension may be [`Shape::UNKNOWN`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    dims: [usize; Shape::MAX_DIMS],
    rank: usize,
    numel: usize,
    /// Kept here, so that a small collective does not wait for it.
    code: ShapeCode,
}

impl Shape {
    /// The most dimensions that a tensor can have, as in Paddle.
    pub const MAX_DIMS: usize = 9;
    /// The most elements that a tensor can have.
    pub const MAX_NUMEL: usize = 1 << 48;
    /// A dimension that is not known yet; Paddle's -1.
    pub const UNKNOWN: usize = usize::MAX;
    /// The shape of a 0-d tensor.
    pub const SCALAR: Shape = Shape { dims: [0; Self::MAX_DIMS], rank: 0, numel: 1, code: ShapeCode::FLAT };

    /// Checks `dims` against the limits.
    pub fn new(dims: &[usize]) -> Result<Self> {
        let rank = dims.len();
        ensure!(
            rank <= Self::MAX_DIMS,
            "a shape of {rank} dimensions is past the limit of {}",
            Self::MAX_DIMS
        );
        let mut shape = Self { rank, ..Self::SCALAR };
        shape.dims[..rank].copy_from_slice(dims);
        // Zeros are left out, so that the product of any of the dimensions fits too.
        let mut sized = dims.iter().filter(|&&dim| dim != 0 && dim != Self::UNKNOWN);
        let product = sized.try_fold(1usize, |product, &dim| product.checked_mul(dim)).unwrap_or(usize::MAX);
        ensure!(product <= Self::MAX_NUMEL, "shape {shape} is past the limit of 2^48 elements");
        shape.numel = match () {
            () if dims.contains(&0) => 0,
            () if dims.contains(&Self::UNKNOWN) => Self::UNKNOWN,
            () => product,
        };
        shape.code = ShapeCode::of(dims);
        Ok(shape)
    }

    /// Reads dimensions as programs write them, with -1 for an unknown one.
    pub(crate) fn from_signed(dims: &[i64]) -> Result<Self> {
        ensure!(
            dims.iter().all(|&dim| dim >= -1),
            "shape {:?} has a negative size other than -1",
            &dims[..dims.len().min(16)]
        );
        Self::new(&dims.iter().map(|&dim| dim as usize).collect::<Vec<_>>())
    }

    /// One dimension, of a length that is known to be within the limits.
    #[inline]
    pub(crate) const fn flat(len: usize) -> Self {
        let mut dims = [0; Self::MAX_DIMS];
        dims[0] = len;
        Self { dims, rank: 1, numel: len, code: ShapeCode::FLAT }
    }

    /// The dimensions.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        &self.dims[..self.rank]
    }

    /// The form in which ranks compare it.
    #[inline(always)]
    pub(crate) fn code(&self) -> ShapeCode {
        self.code
    }

    /// The number of elements, unless an unknown dimension hides it.
    #[inline]
    pub fn numel(&self) -> Option<usize> {
        known(self.numel)
    }

    /// Whether every dimension is known.
    #[inline]
    pub fn is_known(&self) -> bool {
        !self.dims().contains(&Self::UNKNOWN)
    }

    /// The number of elements of a known shape.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.numel
    }

    /// This shape with one dimension changed.
    pub(crate) fn with_dim(&self, axis: usize, size: usize) -> Result<Self> {
        let mut dims = self.dims;
        dims[axis] = size;
        Self::new(&dims[..self.rank])
    }

    /// The shape of `parts` such tensors joined along `axis`. 0-d ones give a vector.
    pub(crate) fn joined(&self, axis: usize, parts: usize) -> Result<Self> {
        if self.rank == 0 {
            return Self::new(&[parts]);
        }
        self.known_dim(axis)
            .map_or(Ok(*self), |dim| self.with_dim(axis, dim.saturating_mul(parts).min(Self::UNKNOWN - 1)))
    }

    /// The shape of one of `parts` equal blocks along `axis`.
    pub(crate) fn divided(&self, axis: usize, parts: usize) -> Result<Self> {
        ensure!(axis < self.rank, "a tensor of shape {self} has no axis to divide among {parts} ranks");
        let Some(dim) = self.known_dim(axis) else { return Ok(*self) };
        ensure!(
            dim.is_multiple_of(parts),
            "{parts} ranks do not divide {dim}, dimension {axis} of shape {self}"
        );
        self.with_dim(axis, dim / parts)
    }

    /// Whether the two could be the same shape, once unknown dimensions are known.
    pub(crate) fn agrees_with(&self, other: &Shape) -> bool {
        self.rank == other.rank && self.dims().iter().zip(other.dims()).all(|(&a, &b)| Self::dims_agree(a, b))
    }

    /// Whether two dimensions could be equal.
    pub(crate) fn dims_agree(a: usize, b: usize) -> bool {
        a == b || a == Self::UNKNOWN || b == Self::UNKNOWN
    }

    /// One dimension, if the shape has it and it is known.
    pub(crate) fn known_dim(&self, axis: usize) -> Option<usize> {
        self.dims().get(axis).copied().and_then(known)
    }
}

#[inline]
fn known(size: usize) -> Option<usize> {
    (size != Shape::UNKNOWN).then_some(size)
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signed = |&dim: &usize| known(dim).map_or(-1, |dim| dim as i128);
        write!(f, "[{}]", list(self.dims().iter().map(signed)))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A tensor without its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorSpec {
    /// The type of its elements.
    pub dtype: DType,
    /// Its dimensions.
    pub shape: Shape,
}

impl TensorSpec {
    /// Pairs a dtype with a shape.
    #[inline]
    pub const fn new(dtype: DType, shape: Shape) -> Self {
        Self { dtype, shape }
    }

    /// The spec of a real tensor, whose shape must be known.
    pub(crate) fn sized(dtype: DType, dims: &[usize]) -> Result<Self> {
        let shape = Shape::new(dims)?;
        ensure!(shape.is_known(), "a tensor cannot have the shape {shape}");
        Ok(Self { dtype, shape })
    }

    /// One of `parts` equal slices of the flattened tensor.
    pub(crate) fn flat_slice(&self, parts: usize) -> Result<Self> {
        let numel = self.shape.numel();
        ensure!(
            numel.is_none_or(|numel| numel.is_multiple_of(parts)),
            "{self} cannot be cut into {parts} equal slices"
        );
        Ok(Self::new(self.dtype, Shape::flat(numel.map_or(Shape::UNKNOWN, |numel| numel / parts))))
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.shape.len() * self.dtype.size()
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_elements_where_it_can() {
        let numel = |dims: &[i64]| Shape::from_signed(dims).unwrap().numel();
        assert_eq!(numel(&[]), Some(1));
        assert_eq!(numel(&[3, 1 << 33]), Some(3 << 33));
        assert_eq!(numel(&[-1, 4]), None);
        assert_eq!(numel(&[-1, 0]), Some(0));
    }

    #[test]
    fn refuses_what_is_past_the_limits() {
        for dims in [&[1; 10][..], &[1 << 40, 1 << 40], &[0, 1 << 40, 1 << 40], &[i64::MAX], &[-2]] {
            assert!(Shape::from_signed(dims).is_err(), "{dims:?}");
        }
    }
}
