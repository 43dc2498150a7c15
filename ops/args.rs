//! The tensors that an operator runs on.

use super::inference::absent;
use super::{OpDef, PerTensor};
use crate::device::{AllocatorKind, Stream};
use crate::error::{Result, ensure, error};
use crate::tensor::{
    DType, Element, InOut, Shape, Tensor, TensorSpec, TensorView, TensorViewMut, like_slices,
};

/// The most temporaries that one run of an operator can take.
const MAX_SCRATCH: usize = 4;

/// Where an output goes.
#[derive(Debug)]
#[non_exhaustive]
pub enum Output<'a> {
    /// A tensor, which is resized to fit.
    Tensor(&'a mut Tensor),
    /// A fixed buffer, which a `Vec` is too. For an output that only running can size, it may be larger than needed.
    View(TensorViewMut<'a>),
}

impl<'a> From<&'a mut Tensor> for Output<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl<'a> From<TensorViewMut<'a>> for Output<'a> {
    fn from(view: TensorViewMut<'a>) -> Self {
        Self::View(view)
    }
}

impl<'a, T: Element> From<&'a mut [T]> for Output<'a> {
    fn from(values: &'a mut [T]) -> Self {
        Self::View(values.into())
    }
}

like_slices!(Output, mut);

impl<'a> Output<'a> {
    pub(super) fn view(&self) -> TensorView<'_> {
        match self {
            Self::Tensor(tensor) => tensor.view(),
            Self::View(view) => *view.view(),
        }
    }

    #[inline]
    fn into_view(self) -> TensorViewMut<'a> {
        match self {
            Self::Tensor(tensor) => tensor.view_mut(),
            Self::View(view) => view,
        }
    }

    /// Gives it a dtype and a known shape, for work on `stream`.
    #[inline]
    pub(super) fn fit(self, spec: &TensorSpec, stream: &Stream) -> Result<TensorViewMut<'a>> {
        match self {
            Self::Tensor(tensor) => {
                if tensor.resize(spec)? {
                    stream.after_allocation()?;
                }
                Ok(tensor.view_mut())
            }
            Self::View(view) => {
                let (given, numel) = (*view.view().spec(), spec.shape.numel().unwrap_or(usize::MAX));
                ensure!(
                    given.dtype == spec.dtype && numel <= view.view().numel(),
                    "a buffer of {given} cannot hold the output, {spec}"
                );
                view.partial(0, numel)?.reshape(spec.shape.dims())
            }
        }
    }
}

/// The tensors of one run of an operator, by slot. Each output can be taken once.
pub struct Args<'a> {
    def: &'a OpDef,
    stream: &'a Stream,
    /// The input that is also an output is absent here.
    pub(crate) inputs: PerTensor<Option<TensorView<'a>>>,
    pub(crate) outputs: PerTensor<Option<Output<'a>>>,
    /// The outputs that the operator has sized.
    pub(super) sized: PerTensor<(usize, Shape)>,
    scratch: std::slice::IterMut<'a, Tensor>,
}

impl<'a> Args<'a> {
    /// Temporaries for operators on `stream`'s place. They hold no memory until used.
    pub(crate) fn new_scratch(stream: &Stream) -> Vec<Tensor> {
        (0..MAX_SCRATCH).map(|_| Tensor::empty(stream.allocator(AllocatorKind::Device))).collect()
    }

    #[inline]
    pub(crate) fn new(def: &'a OpDef, stream: &'a Stream, scratch: &'a mut [Tensor]) -> Self {
        Self {
            def,
            stream,
            inputs: PerTensor::new(),
            outputs: PerTensor::new(),
            sized: PerTensor::new(),
            scratch: scratch.iter_mut(),
        }
    }

    /// An input. For one that may be overwritten in place, use [`Args::in_out`].
    #[inline]
    pub fn input(&self, slot: usize) -> Result<TensorView<'a>> {
        self.optional_input(slot).ok_or_else(|| absent("input", &self.def.inputs, slot))
    }

    /// An input that may be left out.
    #[inline]
    pub fn optional_input(&self, slot: usize) -> Option<TensorView<'a>> {
        *self.inputs.get(slot)?
    }

    #[inline]
    fn take(&mut self, slot: usize) -> Result<Output<'a>> {
        self.outputs
            .get_mut(slot)
            .and_then(Option::take)
            .ok_or_else(|| absent("output", &self.def.outputs, slot))
    }

    /// An output, with the dtype and shape that were inferred. Its elements are unspecified.
    #[inline]
    pub fn output(&mut self, slot: usize) -> Result<TensorViewMut<'a>> {
        self.take(slot).map(Output::into_view)
    }

    /// An output that may be left out.
    #[inline]
    pub fn optional_output(&mut self, slot: usize) -> Option<TensorViewMut<'a>> {
        self.outputs.get_mut(slot)?.take().map(Output::into_view)
    }

    pub(super) fn has_output(&self, slot: usize) -> bool {
        self.outputs.get(slot).is_some_and(Option::is_some)
    }

    /// The input and the output that the definition lets be one tensor.
    #[inline]
    pub fn in_out(&mut self) -> Result<InOut<'a>> {
        let &(input, output) = self
            .def
            .in_place
            .first()
            .ok_or_else(|| error!(Invalid, "the operator does not work in place"))?;
        self.pair(input, output)
    }

    /// An output that is updated in place, holding the value of the input that goes with it.
    #[inline]
    pub(super) fn state(&mut self, (input, output): (usize, usize)) -> Result<TensorViewMut<'a>> {
        self.stream.pass_through(self.pair(input, output)?)
    }

    #[inline]
    fn pair(&mut self, input: usize, output: usize) -> Result<InOut<'a>> {
        let output = self.output(output)?;
        match self.inputs.get(input) {
            Some(Some(input)) => Ok(InOut::Separate(*input, output)),
            _ => Ok(InOut::InPlace(output)),
        }
    }

    /// An output whose shape only running can tell. It also works for one that was inferred.
    pub fn sized_output(&mut self, slot: usize, spec: TensorSpec) -> Result<TensorViewMut<'a>> {
        let output = self.take(slot)?.fit(&spec, self.stream)?;
        self.sized.push((slot, spec.shape));
        Ok(output)
    }

    /// A temporary tensor; see [`Args::scratch`].
    pub(super) fn temporary(&mut self, dtype: DType, dims: &[usize]) -> Result<TensorViewMut<'a>> {
        self.scratch(dtype, dims.iter().product())?.reshape(dims)
    }

    /// A temporary vector with unspecified elements, aligned to 64 bytes or more. There are four,
    /// and their memory is kept from run to run.
    #[inline]
    pub fn scratch(&mut self, dtype: DType, numel: usize) -> Result<TensorViewMut<'a>> {
        let tensor = self
            .scratch
            .next()
            .ok_or_else(|| error!(Invalid, "an operator can take {MAX_SCRATCH} temporaries"))?;
        if tensor.dtype() == dtype && tensor.dims() == [numel] {
            return Ok(tensor.view_mut());
        }
        let shape = if numel <= Shape::MAX_NUMEL { Shape::flat(numel) } else { Shape::new(&[numel])? };
        Output::Tensor(tensor).fit(&TensorSpec::new(dtype, shape), self.stream)
    }
}
