use std::fmt;

use super::{DType, Element, Shape, TensorSpec, TensorView, TensorViewMut};
use crate::device::{Allocator, CopyDirection, Memory, Place};
use crate::error::{Result, ensure};

/// An owned, contiguous, row-major tensor.
///
/// The constructors here make tensors on the CPU. [`Runtime::upload`](crate::Runtime::upload) and
/// [`Runtime::download`](crate::Runtime::download) move them to a device and back.
///
/// ```
/// let mut matrix = ringops::Tensor::zeros(ringops::DType::F32, &[2, 2])?;
/// matrix.as_mut_slice::<f32>()?[3] = 1.0;
/// assert_eq!(matrix.as_slice::<f32>()?, [0.0, 0.0, 0.0, 1.0]);
/// assert!(matrix.as_slice::<i32>().is_err());
/// # Ok::<(), ringops::Error>(())
/// ```
pub struct Tensor {
    spec: TensorSpec,
    /// At least as large as `spec` needs.
    memory: Memory,
    allocator: Allocator,
}

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(dtype: DType, dims: &[usize]) -> Result<Self> {
        Self::zeros_in(&Allocator::HOST, dtype, dims)
    }

    /// A tensor of zeros in an allocator's memory.
    pub fn zeros_in(allocator: &Allocator, dtype: DType, dims: &[usize]) -> Result<Self> {
        let tensor = Self::allocate(allocator, TensorSpec::sized(dtype, dims)?)?;
        if let Some(device) = allocator.device().filter(|_| tensor.spec.bytes() > 0) {
            let zeros = Self::zeros(dtype, dims)?;
            let (to, from) = (tensor.view().address(), zeros.view().address());
            // SAFETY: both buffers are new and of this size.
            unsafe { device.calc_stream().copy(to, from, tensor.spec.bytes(), CopyDirection::Upload) }?;
        }
        Ok(tensor)
    }

    /// A copy of `values` under the given dimensions.
    pub fn from_slice<T: Element>(values: &[T], dims: &[usize]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, dims, bytemuck::cast_slice(values))
    }

    /// A copy of little-endian `bytes`.
    pub fn from_bytes(dtype: DType, dims: &[usize], bytes: &[u8]) -> Result<Self> {
        let spec = TensorSpec::sized(dtype, dims)?;
        ensure!(spec.bytes() == bytes.len(), "{spec} takes {} bytes, not {}", spec.bytes(), bytes.len());
        let mut tensor = Self::allocate(&Allocator::HOST, spec)?;
        tensor.view_mut().into_bytes()?.copy_from_slice(bytes);
        Ok(tensor)
    }

    /// A tensor with no elements, which [`Tensor::resize`] grows from `allocator`.
    pub(crate) fn empty(allocator: Allocator) -> Self {
        Self { spec: TensorSpec::new(DType::F32, Shape::flat(0)), memory: Memory::NONE, allocator }
    }

    /// A tensor whose elements are unspecified.
    pub(crate) fn allocate(allocator: &Allocator, spec: TensorSpec) -> Result<Self> {
        let mut tensor = Self::empty(allocator.clone());
        tensor.resize(&spec)?;
        Ok(tensor)
    }

    /// Changes dtype and shape, and says whether that took new memory, which loses the elements.
    #[inline]
    pub(crate) fn resize(&mut self, spec: &TensorSpec) -> Result<bool> {
        ensure!(spec.shape.is_known(), "a tensor cannot have the shape {}", spec.shape);
        let grows = spec.bytes() > self.memory.bytes();
        if grows {
            ensure!(
                !self.is_shared(),
                "{spec} does not fit the {} that a fused buffer has for it",
                self.spec
            );
            // The old buffer goes first, so that the two never add up.
            *self = Self::empty(self.allocator.clone());
            self.memory = self.allocator.allocate(spec.bytes())?;
        }
        self.spec = *spec;
        Ok(grows)
    }

    /// Hands over its buffer, if [`Tensor::resize`] would free that to make room for `spec`.
    pub(crate) fn take_if_too_small(&mut self, spec: &TensorSpec) -> Option<Self> {
        let empty = Self::empty(self.allocator.clone());
        ((1..spec.bytes()).contains(&self.memory.bytes()) && !self.is_shared())
            .then(|| std::mem::replace(self, empty))
    }

    /// A tensor that shares this one's elements from `offset` on. Neither can grow afterwards.
    ///
    /// The caller never writes one while the other is borrowed, and hands neither to a user.
    pub(crate) fn share(&mut self, offset: usize, shape: Shape) -> Result<Self> {
        let spec = TensorSpec::sized(self.dtype(), shape.dims())?;
        let memory = self.memory.part(offset * spec.dtype.size(), spec.bytes())?;
        Ok(Self { spec, memory, allocator: self.allocator.clone() })
    }

    /// Whether it has been on either side of [`Tensor::share`].
    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.memory.is_shared()
    }

    /// Another tensor from the same allocator, whose elements are unspecified.
    pub(crate) fn sibling(&self, spec: TensorSpec) -> Result<Self> {
        Self::allocate(&self.allocator, spec)
    }

    /// The bytes that it can hold without new memory.
    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.memory.bytes()
    }

    /// Its dtype and shape.
    #[inline]
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.spec.dtype
    }

    /// Its dimensions.
    pub fn dims(&self) -> &[usize] {
        self.spec.shape.dims()
    }

    /// The number of its elements.
    pub fn numel(&self) -> usize {
        self.spec.shape.len()
    }

    /// Where its data lies.
    #[inline]
    pub fn place(&self) -> Place {
        self.allocator.place()
    }

    /// Borrows it for reading.
    #[inline]
    pub fn view(&self) -> TensorView<'_> {
        // SAFETY: the memory is aligned, holds `spec`, and is borrowed with `self`.
        unsafe { TensorView::assemble(self.memory.start(), self.spec, self.place()) }
    }

    /// Builds a view where it is wanted. Copying one that has just been built stalls the processor.
    #[inline(never)]
    pub(crate) fn put_view<'a>(&'a self, slot: &mut Option<TensorView<'a>>) {
        let start = self.memory.start();
        // SAFETY: as in `view`.
        *slot = Some(unsafe { TensorView::assemble(start, self.spec, self.place()) });
    }

    /// Borrows it for writing.
    #[inline]
    pub fn view_mut(&mut self) -> TensorViewMut<'_> {
        // SAFETY: `self` is borrowed uniquely.
        unsafe { TensorViewMut::assume_unique(self.view()) }
    }

    /// The elements of a tensor on the CPU. Bools are read as `u8`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view().as_slice()
    }

    /// As [`Tensor::as_slice`], for writing.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.view_mut().into_slice()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}
