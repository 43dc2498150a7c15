//! A call's tensors with their shapes packed, since those are most of a view and slow to pass on.

use std::fmt;
use std::marker::PhantomData;

use super::{DType, InOut, Shape, ShapeCode, TensorSpec, TensorView, TensorViewMut};
use crate::device::Place;

/// The elements of a view.
#[derive(Clone, Copy)]
pub(crate) struct Elements {
    pub(crate) address: u64,
    pub(crate) dtype: DType,
    pub(crate) count: usize,
    pub(crate) shape: ShapeCode,
    pub(crate) place: Place,
}

/// An [`InOut`] of one dimension.
pub(crate) struct Flat<'a> {
    input: Elements,
    output: Elements,
    in_place: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Flat<'a> {
    #[inline(always)]
    pub(crate) fn new(data: impl Into<InOut<'a>>) -> Self {
        let of = |view: &TensorView<'_>| Elements {
            address: view.address(),
            dtype: view.dtype(),
            count: view.numel(),
            shape: view.spec().shape.code(),
            place: view.place(),
        };
        let (input, output, in_place) = match data.into() {
            InOut::InPlace(data) => (of(data.view()), of(data.view()), true),
            InOut::Separate(input, output) => (of(&input), of(output.view()), false),
        };
        Self { input, output, in_place, borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn sides(&self) -> (&Elements, &Elements) {
        (&self.input, &self.output)
    }

    #[inline]
    pub(crate) fn is_in_place(&self) -> bool {
        self.in_place
    }

    /// Takes the shapes of the tensors that these are copies of.
    pub(crate) fn shaped_like(mut self, [input, output]: [ShapeCode; 2]) -> Self {
        (self.input.shape, self.output.shape) = (input, output);
        self
    }

    pub(crate) fn views(&mut self) -> InOut<'_> {
        // SAFETY: these are the elements of the views that `new` took, and `self` is borrowed uniquely.
        unsafe {
            let view = |Elements { address, dtype, count, place, .. }| {
                TensorView::assemble(address as *mut u8, TensorSpec::new(dtype, Shape::flat(count)), place)
            };
            let output = TensorViewMut::assume_unique(view(self.output));
            if self.in_place { InOut::InPlace(output) } else { InOut::Separate(view(self.input), output) }
        }
    }
}

impl fmt::Display for Elements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.count, self.dtype)
    }
}
