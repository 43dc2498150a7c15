//! What an operator sees while it checks its inputs and states its outputs.

use super::{MAX_SLOTS, OpDef};
use crate::error::{Error, Result, count_of_ranks, ensure, error, list};
use crate::tensor::{DType, TensorSpec};

/// The dtypes and shapes of one operator's tensors, by slot.
pub struct Inference<'a> {
    def: &'a OpDef,
    inputs: &'a [Option<TensorSpec>],
    pub(crate) outputs: [Option<TensorSpec>; MAX_SLOTS],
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
            outputs: [None; MAX_SLOTS],
            ring: ring.unwrap_or((0, 1)),
            declared_output,
            guessed: false,
        }
    }

    /// An input.
    pub fn input(&self, slot: usize) -> Result<TensorSpec> {
        self.optional_input(slot)
            .ok_or_else(|| absent("input", self.def.inputs.get(slot).map(|slot| slot.name)))
    }

    /// An input that may be left out.
    pub fn optional_input(&self, slot: usize) -> Option<TensorSpec> {
        self.inputs.get(slot).copied().flatten()
    }

    /// An input that must have one of `dtypes`.
    pub fn input_of(&self, slot: usize, dtypes: &[DType]) -> Result<TensorSpec> {
        let input = self.input(slot)?;
        ensure!(
            dtypes.contains(&input.dtype),
            "input {} is {input}, but its dtype must be one of {}",
            self.def.inputs[slot].name,
            list(dtypes)
        );
        Ok(input)
    }

    /// An input of floats.
    pub(super) fn float_input(&self, slot: usize) -> Result<TensorSpec> {
        self.input_of(slot, &[DType::F16, DType::BF16, DType::F32, DType::F64])
    }

    /// An input of any dtype but bool.
    pub(super) fn number_input(&self, slot: usize) -> Result<TensorSpec> {
        let [_bool, numbers @ ..] = DType::ALL;
        self.input_of(slot, &numbers)
    }

    /// An input that must have the dtype and shape of `expected`.
    pub(super) fn input_like(&self, slot: usize, expected: TensorSpec) -> Result<TensorSpec> {
        let input = self.input(slot)?;
        let alike = input.dtype == expected.dtype && input.shape.agrees_with(&expected.shape);
        ensure!(alike, "input {} is {input}, but must be {expected}", self.def.inputs[slot].name);
        Ok(input)
    }

    /// Checks that an input is one number.
    pub(super) fn single_number(&self, slot: usize) -> Result<()> {
        let input = self.number_input(slot)?;
        let single = input.shape.numel().is_none_or(|numel| numel == 1);
        ensure!(single, "input {} is {input}, but must have one element", self.def.inputs[slot].name);
        Ok(())
    }

    /// States an output, whether or not the program takes it. If its shape has an unknown
    /// dimension, the operator sizes it with [`Args::sized_output`](super::Args::sized_output).
    pub fn set_output(&mut self, slot: usize, spec: TensorSpec) -> Result<()> {
        ensure!(slot < self.def.outputs.len(), "the operator has no output {slot}");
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
pub(super) fn absent(side: &str, name: Option<&str>) -> Error {
    error!(Invalid, "{side} {} is missing", name.unwrap_or("?"))
}
