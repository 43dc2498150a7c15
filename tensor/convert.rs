//! What can be passed where a call takes a tensor.

use super::{Element, InOut, Shape, Tensor, TensorSpec, TensorView, TensorViewMut};
use crate::device::Place;

impl<'a, T: Element> From<&'a [T]> for TensorView<'a> {
    #[inline]
    fn from(values: &'a [T]) -> Self {
        let spec = TensorSpec::new(T::DTYPE, Shape::flat(values.len()));
        // SAFETY: a slice is aligned host memory, and the view borrows it.
        unsafe { Self::assemble(values.as_ptr().cast_mut().cast(), spec, Place::Cpu) }
    }
}

impl<'a, T: Element> From<&'a mut [T]> for TensorViewMut<'a> {
    #[inline]
    fn from(values: &'a mut [T]) -> Self {
        let spec = TensorSpec::new(T::DTYPE, Shape::flat(values.len()));
        // SAFETY: a slice is aligned host memory, and the view borrows it uniquely.
        unsafe { Self::assume_unique(TensorView::assemble(values.as_mut_ptr().cast(), spec, Place::Cpu)) }
    }
}

/// Converts references to arrays and vectors of any [`Element`] as their slices are converted.
macro_rules! like_slices {
    ($target:ident $(, $mut:tt)?) => {
        impl<'a, T: Element, const N: usize> From<&'a $($mut)? [T; N]> for $target<'a> {
            #[inline]
            fn from(values: &'a $($mut)? [T; N]) -> Self {
                Self::from(& $($mut)? values[..])
            }
        }

        impl<'a, T: Element> From<&'a $($mut)? Vec<T>> for $target<'a> {
            #[inline]
            fn from(values: &'a $($mut)? Vec<T>) -> Self {
                Self::from(& $($mut)? values[..])
            }
        }
    };
}
pub(crate) use like_slices;

like_slices!(TensorView);
like_slices!(TensorViewMut, mut);

impl<'a> From<&'a Tensor> for TensorView<'a> {
    #[inline]
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut Tensor> for TensorViewMut<'a> {
    #[inline]
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}

impl<'a, T: Into<TensorViewMut<'a>>> From<T> for InOut<'a> {
    #[inline]
    fn from(data: T) -> Self {
        Self::InPlace(data.into())
    }
}

impl<'a, I: Into<TensorView<'a>>, O: Into<TensorViewMut<'a>>> From<(I, O)> for InOut<'a> {
    #[inline]
    fn from((input, output): (I, O)) -> Self {
        Self::Separate(input.into(), output.into())
    }
}
