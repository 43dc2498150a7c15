//! Getting a DLPack capsule from a Python object.

use std::ptr::{self, NonNull};
use std::sync::Mutex;

use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyCFunction, PyCapsule, PyDict, PyString, PyType};
use pyo3::{ffi, intern};

use super::abi::{EXCHANGE_CAPSULE, Exchange, MAJOR_VERSION, VERSIONED_CAPSULE, Versioned};
use super::autograd::Autograd;
use crate::error::{Raised, invalid};

/// What a class of tensors offers.
#[derive(Clone, Copy)]
pub struct Offers {
    pub autograd: Option<Autograd>,
    pub exchange: Option<&'static Exchange>,
    /// torch can negate a tensor by setting a bit, which DLPack does not carry.
    is_neg: bool,
}

/// A failed search for an attribute is slow, so the first few classes' answers are kept.
static CLASSES: Mutex<Vec<(Py<PyType>, Offers)>> = Mutex::new(Vec::new());
const CLASSES_KEPT: usize = 16;

/// Returns the capsule, and what the object's class offers. Without an exchange table, the tensor is
/// ready for the GPU's default stream.
pub fn capsule_of<'py>(object: &Bound<'py, PyAny>, name: &str) -> PyResult<(Bound<'py, PyAny>, Offers)> {
    let py = object.py();
    let offers @ Offers { exchange, is_neg, .. } = offers_of(&object.get_type(), name)?;
    if is_neg && object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        let why = "is a negated view, so its memory holds the opposite signs; pass x.resolve_neg()";
        return Err(Raised::from(invalid(format!("{name} {why}"))).into());
    }
    let capsule = match exchange {
        Some(exchange) => through_table(object, exchange),
        None if object.is_instance_of::<PyCapsule>() => Ok(object.clone()),
        None => through_method(&object.getattr_opt(intern!(py, "__dlpack__"))?.ok_or_else(|| {
            let class = object.get_type().name().map(|class| class.to_string()).unwrap_or_default();
            PyTypeError::new_err(format!("{name} must be a tensor with `__dlpack__`, not {class}"))
        })?),
    };
    Ok((capsule.map_err(|refusal| as_invalid(py, refusal, name))?, offers))
}

/// Each library refuses a tensor with an exception of its own choice.
#[cold]
fn as_invalid(py: Python<'_>, refusal: PyErr, name: &str) -> PyErr {
    if !refusal.is_instance_of::<PyException>(py) {
        return refusal;
    }
    // A C++ backtrace may follow.
    let reason = refusal.value(py).to_string();
    let reason = reason.lines().next().unwrap_or_default();
    let error = PyErr::from(Raised::from(invalid(format!("{name} is not lent by its library: {reason}"))));
    error.set_cause(py, Some(refusal));
    error
}

fn offers_of(class: &Bound<'_, PyType>, name: &str) -> PyResult<Offers> {
    // Trying, since a fork can leave the lock taken for good.
    let find = |classes: &[(Py<PyType>, _)]| Some(classes.iter().find(|(known, _)| known.is(class))?.1);
    if let Some(offers) = CLASSES.try_lock().ok().and_then(|classes| find(&classes)) {
        return Ok(offers);
    }
    refuse_wrapper(class, name)?;
    let offered = class.getattr_opt("__dlpack_c_exchange_api__")?;
    let table =
        offered.and_then(|it| it.cast::<PyCapsule>().ok()?.pointer_checked(Some(EXCHANGE_CAPSULE)).ok());
    let exchange = table.and_then(|table| {
        // SAFETY: DLPack has the table live as long as the process, and start with its version.
        unsafe { (table.cast::<u32>().read() == MAJOR_VERSION).then(|| table.cast::<Exchange>().as_ref()) }
    });
    let offers = Offers { autograd: Autograd::of(class)?, exchange, is_neg: class.hasattr("is_neg")? };
    if let Some(mut classes) = CLASSES.try_lock().ok().filter(|classes| classes.len() < CLASSES_KEPT) {
        classes.push((class.clone().unbind(), offers));
    }
    Ok(offers)
}

/// A subclass of torch's that implements the operators itself has no memory behind its address,
/// and torch lends it all the same.
fn refuse_wrapper(class: &Bound<'_, PyType>, name: &str) -> PyResult<()> {
    if class.getattr_opt("__torch_dispatch__")?.is_none_or(|it| it.is_instance_of::<PyCFunction>()) {
        return Ok(());
    }
    let advice = "pass the plain tensor in it, such as a DTensor's to_local()";
    Err(Raised::from(invalid(format!("{name} is a {}; {advice}", class.name()?))).into())
}

fn through_table<'py>(object: &Bound<'py, PyAny>, exchange: &Exchange) -> PyResult<Bound<'py, PyAny>> {
    let mut exported = ptr::null_mut();
    // SAFETY: the object is of the table's class, and the GIL is held.
    let status = unsafe { (exchange.export)(object.as_ptr(), &mut exported) };
    let exported = NonNull::new(exported).filter(|_| status == 0).ok_or_else(|| PyErr::fetch(object.py()))?;
    // SAFETY: the tensor is ours to delete.
    unsafe { wrap(object.py(), exported) }
}

/// Makes the capsule that DLPack describes: it deletes the tensor, unless a consumer has renamed it.
///
/// # Safety
/// `tensor` is valid, and nothing else deletes it.
pub unsafe fn wrap(py: Python<'_>, tensor: NonNull<Versioned>) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn delete(capsule: *mut ffi::PyObject) {
        let name = VERSIONED_CAPSULE.as_ptr();
        // SAFETY: under this name, the capsule still owns the tensor that it was made with.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, name) == 1 {
                let tensor = ffi::PyCapsule_GetPointer(capsule, name);
                (*tensor.cast::<Versioned>()).managed.deleter.inspect(|deleter| deleter(tensor));
            }
        }
    }
    // SAFETY: the caller vouches for the pointer.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, tensor.cast(), VERSIONED_CAPSULE, Some(delete)) }
        .map(Bound::into_any)
}

fn through_method<'py>(method: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = method.py();
    static OPTIONS: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let options = OPTIONS.get_or_try_init(py, || {
        let options = [("stream", None), ("max_version", Some((MAJOR_VERSION, 0)))];
        options.map(|(name, value)| (PyString::intern(py, name), value)).into_py_dict(py).map(Bound::unbind)
    })?;
    method.call((), Some(options.bind(py))).or_else(|refusal| {
        // DLPack has a consumer ask again if the producer is older than its versions.
        if refusal.is_instance_of::<PyTypeError>(py) { method.call0() } else { Err(refusal) }
    })
}
