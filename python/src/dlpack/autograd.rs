//! Tells a library's autograd that a tensor was written in place, as its own operators do. A backward
//! pass that saved the old values then raises, instead of using the new ones.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use super::ArrayMut;
use crate::error::Outcome;

/// The libraries whose tensors have a version counter.
#[derive(Clone, Copy)]
pub enum Autograd {
    Torch,
    Paddle,
}

impl Autograd {
    pub fn of(class: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        Ok(if class.hasattr("__torch_function__")? && class.hasattr("_version")? {
            Some(Self::Torch)
        } else {
            class.hasattr("_bump_inplace_version")?.then_some(Self::Paddle)
        })
    }
}

/// Call it after a call that had `array`, borrowed from `object`, as an output.
#[inline]
pub fn mark_written<T>(array: &ArrayMut, object: &Bound<'_, PyAny>, outcome: &Outcome<T>) -> Outcome<()> {
    static INCREMENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (Some(autograd), py) = (array.autograd, object.py()) else { return Ok(()) };
    // A call that is refused has written nothing.
    if outcome.as_ref().is_err_and(|cause| cause.is_invalid(py)) {
        return Ok(());
    }
    match autograd {
        Autograd::Torch => {
            INCREMENT.import(py, "torch.autograd.graph", "increment_version")?.call1((object,))
        }
        Autograd::Paddle => object.call_method0(intern!(py, "_bump_inplace_version")),
    }?;
    Ok(())
}
