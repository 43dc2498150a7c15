//! The tensors of a ring's calls: what DLPack lends, or else a stand-in from `ringops/_numpy.py`.

use pyo3::prelude::*;

use super::{Array, ArrayMut, mark_written};
use crate::error::{Outcome, invalid};

type Object<'py> = Bound<'py, PyAny>;

/// What a call does with the elements.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Reduces,
    Moves,
}

/// A borrowed argument. `A` is [`Array`] or [`ArrayMut`].
pub struct Operand<A> {
    pub array: A,
    /// The row-major copy that `array` borrows, if the argument is in Fortran order.
    copy: Option<Py<PyAny>>,
    /// The argument's numpy dtype, if `array` shows it as bytes.
    hidden_dtype: Option<String>,
}

impl<A> Operand<A> {
    #[inline]
    fn new(object: &Object<'_>, usage: Usage, borrow: impl Fn(&Object<'_>) -> Outcome<A>) -> Outcome<Self> {
        let refusal = match borrow(object) {
            Ok(array) => return Ok(Self { array, copy: None, hidden_dtype: None }),
            Err(refusal) => refusal,
        };
        let found = numpy_helpers(object.py())?.call_method1("stand_in", (object, usage == Usage::Moves))?;
        let found: Option<(Object<'_>, _, _)> = found.extract()?;
        let (stand_in, copy, hidden_dtype) = found.ok_or(refusal)?;
        Ok(Self { array: borrow(&stand_in)?, copy, hidden_dtype })
    }
}

impl Operand<Array> {
    pub fn input(object: &Object<'_>, name: &str, usage: Usage) -> Outcome<Self> {
        Self::new(object, usage, |object| Array::borrow(object, name))
    }

    /// Makes the comparison of dtypes that the ring cannot make on bytes.
    pub fn expect_dtype_of(&self, output: &Operand<ArrayMut>) -> Outcome<()> {
        if self.hidden_dtype == output.hidden_dtype {
            return Ok(());
        }
        let ours = self.hidden_dtype.as_deref().unwrap_or(self.array.view().dtype().name());
        let theirs = output.hidden_dtype.as_deref().unwrap_or(output.array.view().dtype().name());
        Err(invalid(format!("tensor holds {ours}, but out holds {theirs}")).into())
    }
}

impl Operand<ArrayMut> {
    #[inline]
    pub fn output(object: &Object<'_>, name: &str, usage: Usage) -> Outcome<Self> {
        Self::new(object, usage, |object| ArrayMut::borrow(object, name))
    }

    /// Call it after the call, whatever its `outcome`, with the object that this was made from.
    #[inline]
    pub fn finish<T>(&self, object: &Object<'_>, outcome: &Outcome<T>) -> Outcome<()> {
        if let (Some(copy), Ok(_)) = (&self.copy, outcome) {
            numpy_helpers(object.py())?.call_method1("copy_back", (object, copy))?;
        }
        mark_written(&self.array, object, outcome)
    }
}

fn numpy_helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("ringops._numpy")
}
