//! Borrowed tensors, on any place.

use std::fmt;
use std::marker::PhantomData;

use super::{DType, Element, Shape, TensorSpec};
use crate::device::Place;
use crate::error::{Result, ensure};

/// A borrowed, contiguous, row-major tensor.
///
/// A reference to a slice, an array, a `Vec` or a [`Tensor`](crate::Tensor) converts to one, so
/// calls take those as they are. The first three give one dimension.
///
/// ```
/// use ringops::TensorView;
///
/// let values = vec![1_i32, 2, 3, 4, 5, 6];
/// let matrix = TensorView::from(&values).reshape(&[2, 3])?;
/// assert_eq!(matrix.partial(3, 3)?.as_slice::<i32>()?, [4, 5, 6]);
/// # Ok::<(), ringops::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    start: *mut u8,
    spec: TensorSpec,
    place: Place,
    borrow: PhantomData<&'a [u8]>,
}

/// A [`TensorView`] that can be written. The same things convert to one, by `&mut`.
pub struct TensorViewMut<'a> {
    view: TensorView<'a>,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a shared slice of plain numbers.
unsafe impl Send for TensorView<'_> {}
// SAFETY: as above.
unsafe impl Sync for TensorView<'_> {}

impl<'a> TensorView<'a> {
    /// Views memory that this crate does not own, such as another runtime's GPU buffer.
    ///
    /// # Safety
    /// `start` points to that many elements on `place`, which are ready (no other stream is still
    /// writing them) and stay valid and unchanged for `'a`. After a failed call on a device, they
    /// also stay valid until [`Runtime::synchronize`](crate::Runtime::synchronize) has succeeded.
    pub unsafe fn from_raw(start: *const u8, dtype: DType, dims: &[usize], place: Place) -> Result<Self> {
        let spec = TensorSpec::sized(dtype, dims)?;
        let start = if spec.bytes() == 0 { std::ptr::dangling::<u64>().cast() } else { start };
        ensure!(
            !start.is_null() && start.addr().is_multiple_of(dtype.real_part().size()),
            "{start:p} is no address of {dtype} data"
        );
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { Self::assemble(start.cast_mut(), spec, place) })
    }

    /// # Safety
    /// As for [`Self::from_raw`]; also, `start` is aligned and not null, and the shape is known.
    #[inline]
    pub(crate) unsafe fn assemble(start: *mut u8, spec: TensorSpec, place: Place) -> Self {
        Self { start, spec, place, borrow: PhantomData }
    }

    /// Its dtype and shape.
    #[inline]
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.spec.dtype
    }

    /// Its dimensions.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        self.spec.shape.dims()
    }

    /// The number of its elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.spec.shape.len()
    }

    /// The size of its data.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.spec.bytes()
    }

    /// Where its data lies.
    #[inline]
    pub fn place(&self) -> Place {
        self.place
    }

    /// The address of its first element, on its place.
    #[inline]
    pub fn address(&self) -> u64 {
        self.start as u64
    }

    /// The same elements under other dimensions.
    pub fn reshape(mut self, dims: &[usize]) -> Result<Self> {
        let spec = TensorSpec::sized(self.dtype(), dims)?;
        ensure!(spec.shape.len() == self.numel(), "cannot reshape {} to {}", self.spec, spec.shape);
        self.spec = spec;
        Ok(self)
    }

    /// `numel` elements from `offset` on, as one dimension and without a copy.
    #[inline]
    pub fn partial(&self, offset: usize, numel: usize) -> Result<Self> {
        let fits = offset <= self.numel() && numel <= self.numel() - offset;
        ensure!(fits, "{numel} elements from {offset} on are not within {}", self.spec);
        let start = self.start.wrapping_add(offset * self.dtype().size());
        Ok(Self { start, spec: TensorSpec::new(self.dtype(), Shape::flat(numel)), ..*self })
    }

    /// The bytes of a tensor on the CPU.
    #[inline(always)]
    pub fn as_bytes(&self) -> Result<&'a [u8]> {
        // Messages here format copies: a borrow would keep the whole view in memory.
        ensure!(matches!(self.place, Place::Cpu), "the host cannot address a tensor on {}", { self.place });
        // SAFETY: host memory of this size, borrowed for `'a`.
        Ok(unsafe { std::slice::from_raw_parts(self.start, self.byte_len()) })
    }

    /// The elements of a tensor on the CPU. Bools and float8 are read as `u8`.
    #[inline(always)]
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        self.expect_element::<T>()?;
        Ok(bytemuck::cast_slice(self.as_bytes()?))
    }

    #[inline(always)]
    fn expect_element<T: Element>(&self) -> Result<()> {
        ensure!(self.dtype().stored() == T::DTYPE, "cannot read {} as {}", { self.spec }, T::DTYPE);
        Ok(())
    }
}

impl<'a> TensorViewMut<'a> {
    /// Views memory that this crate does not own, for writing.
    ///
    /// # Safety
    /// As for [`TensorView::from_raw`], and nothing else reads or writes the memory for `'a`.
    pub unsafe fn from_raw(start: *mut u8, dtype: DType, dims: &[usize], place: Place) -> Result<Self> {
        // SAFETY: the caller vouches for the memory.
        unsafe { TensorView::from_raw(start, dtype, dims, place).map(|view| Self::assume_unique(view)) }
    }

    /// # Safety
    /// The memory is writable, and nothing else uses it for `'a`.
    #[inline]
    pub(crate) unsafe fn assume_unique(view: TensorView<'a>) -> Self {
        Self { view, borrow: PhantomData }
    }

    /// A view for reading, which also tells dtype, shape, place and address.
    #[inline]
    pub fn view(&self) -> &TensorView<'_> {
        &self.view
    }

    /// Gives up writing.
    #[inline]
    pub fn into_view(self) -> TensorView<'a> {
        self.view
    }

    /// Lends the view out for a while.
    #[inline]
    pub fn reborrow(&mut self) -> TensorViewMut<'_> {
        TensorViewMut { view: self.view, borrow: PhantomData }
    }

    /// The same elements under other dimensions.
    pub fn reshape(self, dims: &[usize]) -> Result<Self> {
        Ok(Self { view: self.view.reshape(dims)?, ..self })
    }

    /// As [`TensorView::partial`].
    #[inline]
    pub fn partial(self, offset: usize, numel: usize) -> Result<Self> {
        Ok(Self { view: self.view.partial(offset, numel)?, ..self })
    }

    /// Cuts the first `numel` elements off and returns them; the rest stays, as one dimension.
    #[inline]
    pub fn take_front(&mut self, numel: usize) -> Result<Self> {
        let front = self.view.partial(0, numel)?;
        self.view = self.view.partial(numel, self.view.numel() - numel)?;
        Ok(Self { view: front, borrow: PhantomData })
    }

    /// The bytes of a tensor on the CPU.
    #[inline(always)]
    pub fn into_bytes(self) -> Result<&'a mut [u8]> {
        let len = self.view.as_bytes()?.len();
        // SAFETY: host memory of this size, borrowed uniquely for `'a`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.view.start, len) })
    }

    /// The elements of a tensor on the CPU. Bools are written as `u8`.
    #[inline(always)]
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        self.view.expect_element::<T>()?;
        Ok(bytemuck::cast_slice_mut(self.into_bytes()?))
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.spec, self.place)
    }
}

impl fmt::Debug for TensorViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view.fmt(f)
    }
}

/// The input and the output of a call that can work in place.
///
/// One writable tensor converts to the first form, and a pair to the second.
#[derive(Debug)]
pub enum InOut<'a> {
    /// The output overwrites the input.
    InPlace(TensorViewMut<'a>),
    /// The input is left as it is.
    Separate(TensorView<'a>, TensorViewMut<'a>),
}

impl<'a> InOut<'a> {
    /// The input.
    #[inline]
    pub fn input(&self) -> &TensorView<'_> {
        match self {
            Self::InPlace(data) => data.view(),
            Self::Separate(input, _) => input,
        }
    }

    /// The output, for its dtype, shape and address.
    #[inline]
    pub fn output(&self) -> &TensorView<'_> {
        let (Self::InPlace(output) | Self::Separate(_, output)) = self;
        output.view()
    }

    /// The input, unless it is the output, and the output.
    #[inline]
    pub fn split(self) -> (Option<TensorView<'a>>, TensorViewMut<'a>) {
        match self {
            Self::InPlace(data) => (None, data),
            Self::Separate(input, output) => (Some(input), output),
        }
    }

    /// The input and the output of a call that cannot work in place.
    pub(crate) fn separate(self) -> Result<(TensorView<'a>, TensorViewMut<'a>)> {
        match self {
            Self::Separate(input, output) => Ok((input, output)),
            Self::InPlace(_) => Err(crate::error::error!(Invalid, "this call cannot work in place")),
        }
    }

    /// Lends both out for a while.
    #[inline]
    pub fn reborrow(&mut self) -> InOut<'_> {
        match self {
            Self::InPlace(data) => InOut::InPlace(data.reborrow()),
            Self::Separate(input, output) => InOut::Separate(*input, output.reborrow()),
        }
    }
}
