//! Elementwise kernels for the host.

use super::number::{Number, Wide, only_element, with_float};
use super::vectorised::vectorised;
use crate::error::Result;
use crate::kernels::arguments::elementwise::Affine;
use crate::tensor::{InOut, TensorView, TensorViewMut, with_element};

/// An output, and the input of the same length unless the output is its own input.
struct Slices<'a, T> {
    input: Option<&'a [T]>,
    output: &'a mut [T],
}

impl<'a, T: Number> Slices<'a, T> {
    #[inline(always)]
    fn of(data: InOut<'a>) -> Result<Self> {
        Ok(match data {
            InOut::InPlace(data) => Self { input: None, output: data.into_slice()? },
            InOut::Separate(input, output) => {
                Self { input: Some(input.as_slice()?), output: output.into_slice()? }
            }
        })
    }

    #[inline(always)]
    fn map(self, change: impl Fn(T) -> T) {
        let Some(input) = self.input else {
            return self.output.iter_mut().for_each(|value| *value = change(*value));
        };
        for (output, &input) in self.output.iter_mut().zip(input) {
            *output = change(input);
        }
    }

    #[inline(always)]
    fn zip(self, others: &[T], combine: impl Fn(T::Wide, T::Wide) -> T::Wide) {
        let pairs = self.output.iter_mut().zip(others);
        let Some(input) = self.input else {
            for (value, other) in pairs {
                *value = T::narrow(combine(value.widen(), other.widen()));
            }
            return;
        };
        for ((output, other), input) in pairs.zip(input) {
            *output = T::narrow(combine(input.widen(), other.widen()));
        }
    }

    #[inline(always)]
    fn map_vectorised(self, change: impl Fn(T) -> T) {
        vectorised(
            self.output.len(),
            #[inline(always)]
            move || self.map(change),
        );
    }

    fn zip_vectorised(self, others: &[T], combine: impl Fn(T::Wide, T::Wide) -> T::Wide) {
        vectorised(
            self.output.len(),
            #[inline(always)]
            move || self.zip(others, combine),
        );
    }
}

pub(in crate::kernels) fn fill(bits: u64, output: TensorViewMut<'_>) -> Result<()> {
    let size = output.view().dtype().real_part().size();
    let bytes = output.into_bytes()?;
    match size {
        1 => bytes.fill(bits as u8),
        2 => bytemuck::cast_slice_mut(bytes).fill(bits as u16),
        4 => bytemuck::cast_slice_mut(bytes).fill(bits as u32),
        _ => bytemuck::cast_slice_mut(bytes).fill(bits),
    }
    Ok(())
}

#[inline]
pub(in crate::kernels) fn scale(
    affine: &Affine,
    factor: Option<&TensorView<'_>>,
    data: InOut<'_>,
) -> Result<()> {
    let terms = [affine.before, factor.map_or(Ok(affine.factor), only_element)?, affine.after];
    with_element!(data.input().dtype(), T => scale_slices(Slices::<T>::of(data)?, terms));
    Ok(())
}

fn scale_slices<T: Number>(data: Slices<'_, T>, terms: [f64; 3]) {
    let [before, factor, after] = terms.map(T::Wide::of);
    data.map_vectorised(move |value| T::narrow((value.widen() + before) * factor + after));
}

/// Adds `row` to each run of its length, in one pass. Biases and sums of gradients take this route.
pub(super) fn add_to_rows(data: InOut<'_>, row: TensorView<'_>) -> Result<()> {
    with_element!(row.dtype(), T => {
        let (Slices { input, output }, row) = (Slices::<T>::of(data)?, row.as_slice::<T>()?);
        vectorised(output.len(), #[inline(always)] move || {
            for (number, output) in output.chunks_mut(row.len().max(1)).enumerate() {
                let input = input.map(|input| &input[number * row.len()..]);
                Slices { input, output }.zip(row, |value, added| value + added);
            }
        });
    });
    Ok(())
}

/// A zero that changes no number that it is added to, although the compiler cannot know that. A loop
/// that either keeps or replaces an element gets masked stores, which are very slow on AMD's processors.
#[inline(always)]
fn hidden_zero<T: Number>() -> T::Wide {
    std::hint::black_box(T::Wide::of(-0.0))
}

pub(in crate::kernels) fn relu(data: InOut<'_>) -> Result<()> {
    with_float!(data.input().dtype(), T => {
        let zero = hidden_zero::<T>();
        let keep = move |value: T| T::narrow(if value.widen() > 0.0 { value.widen() + zero } else { 0.0 });
        Slices::<T>::of(data)?.map_vectorised(keep);
    });
    Ok(())
}

pub(in crate::kernels) fn relu_grad(gradient: InOut<'_>, activation: TensorView<'_>) -> Result<()> {
    with_float!(activation.dtype(), T => {
        let zero = hidden_zero::<T>();
        let pass = move |gradient, activation| if activation > 0.0 { gradient + zero } else { 0.0 };
        Slices::<T>::of(gradient)?.zip_vectorised(activation.as_slice()?, pass);
    });
    Ok(())
}

pub(in crate::kernels) fn sgd(
    parameter: InOut<'_>,
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    with_float!(gradient.dtype(), T => {
        let rate = <T as Number>::Wide::of(only_element(&rate)?);
        Slices::<T>::of(parameter)?.zip_vectorised(gradient.as_slice()?, move |value, slope| value - rate * slope);
    });
    Ok(())
}
