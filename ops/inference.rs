//! What an operator sees while it checks its inputs and states its outputs.

use super::def::Slot;
use super::{OpDef, PerTensor};
use crate::error::{Error, Result, count_of_ranks, ensure, error, list};
use crate::tensor::{DType, Shape, TensorSpec};

/// The dtypes and shapes of one operator's tensors, by slot.
pub struct Inference<'a> {
    def: &'a OpDef,
    inputs: &'a [Option<TensorSpec>],
    pub(crate) outputs: PerTensor<Option<TensorSpec>>,
    /// This rank's position in the operator's ring, and the ring's size.
    ring: (usize, usize),
    /// What the program declares for the first output, or the buffer given for it.
    pub(super) declared_output: Option<TensorSpec>,
    /// Even the number of the outputs' dimensions is only a guess.
    pub(crate) guessed: bool,
}

impl<'a> Inference<'a> {
    pub(crate) fn new(
        def: &'a OpDef,
        inputs: &'a [Option<TensorSpec>],
        ring: Option<(usize, usize)>,
        declared_output: Option<TensorSpec>,
    ) -> Self {
        Self {
            def,
            inputs,
            outputs: smallvec::smallvec![None; def.outputs.len()],
            ring: ring.unwrap_or((0, 1)),
            declared_output,
            guessed: false,
        }
    }

    /// An input.
    pub fn input(&self, slot: usize) -> Result<TensorSpec> {
        self.optional_input(slot).ok_or_else(|| absent("input", &self.def.inputs, slot))
    }

    /// An input that may be left out.
    pub fn optional_input(&self, slot: usize) -> Option<TensorSpec> {
        self.inputs.get(slot).copied().flatten()
    }

    /// The number of inputs, with each member of a list.
    pub(super) fn input_count(&self) -> usize {
        self.inputs.len()
    }

    fn name(&self, slot: usize) -> &'static str {
        Slot::of(&self.def.inputs, slot).map_or("?", |slot| slot.name)
    }

    /// An input that must have one of `dtypes`.
    pub fn input_of(&self, slot: usize, dtypes: &[DType]) -> Result<TensorSpec> {
        let input = self.input(slot)?;
        ensure!(
            dtypes.contains(&input.dtype),
            "input {} is {input}, but its dtype must be one of {}",
            self.name(slot),
            list(dtypes)
        );
        Ok(input)
    }

    /// An input of floats.
    pub(super) fn float_input(&self, slot: usize) -> Result<TensorSpec> {
        self.input_of(slot, &[DType::F16, DType::BF16, DType::F32, DType::F64])
    }

    /// An input of floats that are precise enough to be rounded between an operator's steps.
    pub(super) fn wide_float_input(&self, slot: usize) -> Result<TensorSpec> {
        self.input_of(slot, &[DType::F32, DType::F64])
    }

    /// An input of any basic dtype but bool.
    pub(super) fn number_input(&self, slot: usize) -> Result<TensorSpec> {
        let [_bool, numbers @ ..] = DType::BASIC;
        self.input_of(slot, &numbers)
    }

    /// An input that must have the dtype and shape of `expected`.
    pub(super) fn input_like(&self, slot: usize, expected: TensorSpec) -> Result<TensorSpec> {
        let input = self.input(slot)?;
        let alike = input.dtype == expected.dtype && input.shape.agrees_with(&expected.shape);
        ensure!(alike, "input {} is {input}, but must be {expected}", self.name(slot));
        Ok(input)
    }

    /// Checks that an input has one element for each row of `matrix`, with or without a last axis of 1.
    pub(super) fn one_per_row(&self, slot: usize, dtypes: &[DType], matrix: &TensorSpec) -> Result<()> {
        let (input, last) = (self.input_of(slot, dtypes)?, matrix.shape.dims().len() - 1);
        let (flat, column) = (Shape::new(&matrix.shape.dims()[..last])?, matrix.shape.with_dim(last, 1)?);
        ensure!(
            input.shape.agrees_with(&flat) || input.shape.agrees_with(&column),
            "input {} is {input}, but logits of {matrix} need the shape {column} or {flat}",
            self.name(slot)
        );
        Ok(())
    }

    /// Checks that an input is one number.
    pub(super) fn single_number(&self, slot: usize) -> Result<()> {
        let input = self.number_input(slot)?;
        let single = input.shape.numel().is_none_or(|numel| numel == 1);
        ensure!(single, "input {} is {input}, but must have one element", self.name(slot));
        Ok(())
    }

    /// States an output, whether or not the program takes it. If its shape has an unknown
    /// dimension, the operator sizes it with [`Args::sized_output`](super::Args::sized_output).
    pub fn set_output(&mut self, slot: usize, spec: TensorSpec) -> Result<()> {
        ensure!(Slot::of(&self.def.outputs, slot).is_some(), "the operator has no output {slot}");
        if slot >= self.outputs.len() {
            self.outputs.resize(slot + 1, None);
        }
        self.outputs[slot] = Some(spec);
        Ok(())
    }

    /// This rank's position in the operator's ring; 0 if it uses none.
    pub fn ring_rank(&self) -> usize {
        self.ring.0
    }

    /// The size of the operator's ring; 1 if it uses none.
    pub fn ring_size(&self) -> usize {
        self.ring.1
    }

    /// Checks an attribute that names a position in the ring.
    pub(super) fn check_member(&self, attribute: &str, position: usize) -> Result<()> {
        ensure!(
            position < self.ring_size(),
            "attribute `{attribute}` is {position}, but the ring has {}",
            count_of_ranks(self.ring_size())
        );
        Ok(())
    }
}

#[cold]
pub(super) fn absent(side: &str, slots: &[Slot], number: usize) -> Error {
    error!(Invalid, "{side} {} is missing", Slot::of(slots, number).map_or("?", |slot| slot.name))
}
