//! Our tensors, exported to other libraries.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyTuple};
use ringops::{Place, Result, Stream, TensorView};

use super::abi::{self, DataType, Device, LEGACY_CAPSULE, MAJOR_VERSION, Managed, Versioned};
use super::{ArrayMut, import};
use crate::error::Outcome;
use crate::fork::Unforked;

enum Memory {
    /// With the stream that it was allocated on.
    Own(ringops::Tensor, Option<Stream>),
    Borrowed(ArrayMut),
}

impl Drop for Memory {
    fn drop(&mut self) {
        // Whoever borrowed it may have queued work on it, on any stream.
        if let Self::Own(tensor, Some(stream)) = self
            && tensor.place() != Place::Cpu
        {
            let _ = ringops::internal::wait_for_gpu(stream);
        }
    }
}

/// A result. `numpy.from_dlpack`, `torch.from_dlpack` and `paddle.from_dlpack` take it without a
/// copy, and so do this package's calls.
#[pyclass(frozen, module = "ringops")]
pub struct Tensor {
    view: TensorView<'static>,
    memory: Arc<Unforked<Memory>>,
}

/// What a capsule points to. `managed` comes first, and points into the rest.
#[repr(C)]
struct Export<M> {
    managed: M,
    _axes: [Vec<i64>; 2],
    _memory: Arc<Unforked<Memory>>,
}

unsafe extern "C" fn delete_export<M>(managed: *mut c_void) {
    // SAFETY: DLPack calls this once, with the pointer that `export` made.
    let export = unsafe { Box::from_raw(managed.cast::<Export<M>>()) };
    // Otherwise, a borrowed buffer would stay alive until the next call into this module.
    Python::try_attach(|_| drop(export));
}

unsafe extern "C" fn drop_legacy_capsule(capsule: *mut ffi::PyObject) {
    // SAFETY: under this name, the capsule still owns the export that it was made with.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, LEGACY_CAPSULE.as_ptr()) == 1 {
            delete_export::<Managed>(ffi::PyCapsule_GetPointer(capsule, LEGACY_CAPSULE.as_ptr()));
        }
    }
}

impl Tensor {
    /// The work that writes `tensor` is done. One on a GPU needs the stream that allocated it.
    pub fn new(tensor: ringops::Tensor, stream: Option<Stream>) -> Result<Self> {
        let dims = tensor.dims().to_vec();
        Self::front(Memory::Own(tensor, stream), &dims)
    }

    /// The part of the caller's buffer that a result with these dimensions fills.
    pub fn within(buffer: ArrayMut, dims: &[usize]) -> Result<Self> {
        Self::front(Memory::Borrowed(buffer), dims)
    }

    fn front(memory: Memory, dims: &[usize]) -> Result<Self> {
        let whole = match &memory {
            Memory::Own(tensor, _) => tensor.view(),
            Memory::Borrowed(array) => array.view(),
        };
        let start = whole.partial(0, dims.iter().product())?.address() as *const u8;
        // SAFETY: within the memory, which does not move and lives as long as the view.
        let view = unsafe { TensorView::from_raw(start, whole.dtype(), dims, whole.place()) }?;
        Ok(Self { view, memory: Arc::new(Unforked::new(memory)) })
    }

    fn export<M>(&self, manage: impl FnOnce(abi::Tensor) -> M) -> NonNull<M> {
        let shape: Vec<_> = self.view.dims().iter().map(|&length| length as i64).collect();
        let stride = |axis: usize| {
            shape[axis + 1..].iter().fold(1, |inner: i64, &length| inner.saturating_mul(length))
        };
        let strides: Vec<_> = (0..shape.len()).map(stride).collect();
        let (kind, index) = self.__dlpack_device__();
        let managed = manage(abi::Tensor {
            data: if self.view.numel() == 0 { ptr::null_mut() } else { self.view.address() as *mut u8 },
            device: Device { kind, index },
            ndim: shape.len() as i32,
            dtype: DataType::from(self.view.dtype()),
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        });
        let export = Export { managed, _axes: [shape, strides], _memory: Arc::clone(&self.memory) };
        NonNull::from(Box::leak(Box::new(export))).cast()
    }
}

#[pymethods]
impl Tensor {
    /// Its dimensions.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.view.dims())
    }

    /// The name that numpy or torch has for the type of its elements.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.view.dtype().name()
    }

    /// "cpu" or "cuda:N".
    #[getter]
    fn device(&self) -> String {
        self.view.place().to_string()
    }

    fn __repr__(&self) -> String {
        format!("<ringops.Tensor {:?}>", self.view)
    }

    /// DLPack's device type and index.
    fn __dlpack_device__(&self) -> (i32, i32) {
        let place = self.view.place();
        (if place == Place::Cpu { Device::CPU } else { Device::CUDA }, place.index() as i32)
    }

    /// Lets numpy's functions take a tensor that is on the CPU.
    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let numpy = this.py().import("numpy")?;
        let options = copy.map(|copy| [("copy", copy)].into_py_dict(this.py())).transpose()?;
        let convert = if copy.is_some() { "array" } else { "asarray" };
        numpy.call_method(convert, (numpy.call_method1("from_dlpack", (this,))?, dtype), options.as_ref())
    }

    /// A DLPack capsule of its own memory, which is ready for any stream.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Outcome<Bound<'py, PyAny>> {
        let (_any_will_do, context) = (stream, ptr::null_mut());
        if self.view.place() != Place::Cpu {
            self.memory.get()?;
        }
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err(
                "a ringops.Tensor makes no copy; take it as it is, and copy that",
            )
            .into());
        }
        if max_version.is_some_and(|(major, _)| major >= MAJOR_VERSION) {
            let managed =
                Managed { head: [MAJOR_VERSION, 0], context, deleter: Some(delete_export::<Versioned>) };
            // SAFETY: the export is new.
            return Ok(unsafe {
                import::wrap(py, self.export(|tensor| Versioned { managed, flags: 0, tensor }))
            }?);
        }
        let export =
            self.export(|head| Managed { head, context, deleter: Some(delete_export::<Managed>) }).cast();
        // SAFETY: the export is new, and the destructor suits it.
        let capsule = unsafe {
            PyCapsule::new_with_pointer_and_destructor(py, export, LEGACY_CAPSULE, Some(drop_legacy_capsule))
        };
        Ok(capsule?.into_any())
    }
}
