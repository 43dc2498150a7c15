//! Other libraries' tensors, borrowed through DLPack without a copy.
//!
//! Borrow with the GIL held. The result is `Send`, `Sync` and `'static`, keeps the tensor alive, and
//! can be dropped on any thread without waiting for the GIL.

mod abi;
mod autograd;
mod export;
mod import;
mod operand;

use std::ops::Deref;
use std::slice;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use ringops::{DType, InOut, Place, Result, Runtime, TensorView, TensorViewMut};

use self::abi::{Exchange, LEGACY_CAPSULE, MAJOR_VERSION, VERSIONED_CAPSULE};
use self::autograd::Autograd;
pub use self::autograd::mark_written;
pub use self::export::Tensor;
use self::import::Offers;
pub use self::operand::{Operand, Usage};
use crate::error::{Outcome, invalid};
use crate::stream::{CallerStream, TensorOwner};

/// A contiguous tensor, for reading.
pub struct Array {
    view: TensorView<'static>,
    flags: u64,
    /// On a GPU, the stream after whose work the data is ready: the library's current one if its
    /// exchange table says, and else the default stream.
    stream: Option<CallerStream>,
    autograd: Option<Autograd>,
    /// Holds the capsule, which is never renamed, and so still deletes the tensor.
    owner: TensorOwner,
}

/// An [`Array`] that may be written.
pub struct ArrayMut(Array);

impl Array {
    /// Borrows an object with `__dlpack__`, or a capsule. Messages call it `name`.
    ///
    /// A class with DLPack's C exchange table, as torch's has from 2.11 on, is much quicker than
    /// the method. For an older torch, a capsule from `torch.utils.dlpack.to_dlpack` is too.
    pub fn borrow(object: &Bound<'_, PyAny>, name: &str) -> Outcome<Self> {
        let (capsule, Offers { exchange, autograd, .. }) = import::capsule_of(object, name)?;
        let (tensor, flags) = open(&capsule).map_err(|why| invalid(format!("{name} {why}")))?;
        let view = view_of(tensor).map_err(|why| invalid(format!("{name}: {why}")))?;
        if matches!(view.dtype(), DType::Complex64 | DType::Complex128)
            && matches!(autograd, Some(Autograd::Torch))
            && object.call_method0("is_conj")?.is_truthy()?
        {
            let why = "is a conjugated view, so its memory holds other values; pass x.resolve_conj()";
            return Err(invalid(format!("{name} {why}")).into());
        }
        let on_gpu = view.place() != Place::Cpu;
        let stream = on_gpu.then(|| current_stream(object.py(), exchange, tensor.device)).transpose()?;
        Ok(Self { view, flags, stream, autograd, owner: TensorOwner::new(capsule.unbind()) })
    }

    #[inline]
    pub fn view(&self) -> TensorView<'_> {
        self.view
    }

    /// Orders the runtime's later work after that on this array's stream. Refuses another GPU.
    #[inline]
    pub fn hand_to(&self, runtime: &Runtime) -> Result<()> {
        let Some(stream) = self.stream else { return Ok(()) };
        let (theirs, ours) = (self.view.place(), runtime.place());
        if theirs != ours {
            return Err(invalid(format!(
                "a tensor lies on {theirs}, but this rank is on {ours}; ringops.init chooses its device"
            )));
        }
        stream.precede(runtime, &self.owner)
    }

    /// As [`Array::hand_to`] for all of a call's arrays, and refuses outputs that overlap another.
    pub fn hand_all_to<'a>(
        runtime: &Runtime,
        inputs: impl Iterator<Item = &'a Array>,
        outputs: impl Iterator<Item = &'a ArrayMut>,
    ) -> Result<()> {
        let mut all: Vec<_> = inputs.collect();
        for output in outputs {
            if all.iter().any(|earlier| earlier.overlaps(output)) {
                return Err(invalid(
                    "an output overlaps another tensor of the call in memory; pass a copy of one",
                ));
            }
            all.push(output);
        }
        all.into_iter().try_for_each(|array| array.hand_to(runtime))
    }

    /// Whether the two have a byte in common.
    pub fn overlaps(&self, other: &Array) -> bool {
        let [ours, theirs] =
            [self, other].map(|Array { view, .. }| view.address()..view.address() + view.byte_len() as u64);
        self.view.place() == other.view.place() && ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }
}

impl ArrayMut {
    /// As [`Array::borrow`], and refuses what is read-only.
    pub fn borrow(object: &Bound<'_, PyAny>, name: &str) -> Outcome<Self> {
        let array = Array::borrow(object, name)?;
        if array.flags & abi::READ_ONLY != 0 {
            return Err(invalid(format!("{name} is read-only, and the call writes to it")).into());
        } else if array.flags & abi::IS_COPIED != 0 {
            return Err(invalid(format!("{name} is handed over as a copy, so a result would be lost")).into());
        }
        Ok(Self(array))
    }

    /// Before using it beside another array's view, check [`Array::overlaps`].
    #[inline]
    pub fn view_mut(&mut self) -> TensorViewMut<'_> {
        let view = self.0.view;
        // SAFETY: it is writable. As for any extension, Python's threads must not race on a tensor.
        unsafe { TensorViewMut::from_raw(view.address() as *mut u8, view.dtype(), view.dims(), view.place()) }
            .expect("the same arguments have made a view before")
    }

    /// This as the output for `input`: in place if they are the same memory, and refused if they
    /// overlap otherwise.
    pub fn output_for<'a>(&'a mut self, input: &'a Array) -> Result<InOut<'a>> {
        let extent = |view: &TensorView<'_>| (view.address(), view.dtype(), view.numel());
        if self.overlaps(input) && extent(&self.view) == extent(&input.view) {
            return Ok(self.view_mut().into());
        }
        self.apart_from(input).map(Into::into)
    }

    /// The views of `input` and of this, for a call that cannot work in place.
    pub fn apart_from<'a>(&'a mut self, input: &'a Array) -> Result<(TensorView<'a>, TensorViewMut<'a>)> {
        if self.overlaps(input) {
            return Err(invalid("the output overlaps the input in memory; pass a copy of one"));
        }
        Ok((input.view(), self.view_mut()))
    }
}

impl Deref for ArrayMut {
    type Target = Array;

    fn deref(&self) -> &Array {
        &self.0
    }
}

/// The tensor in a capsule, and its flags. The error completes "the argument ...".
fn open<'a>(capsule: &'a Bound<'_, PyAny>) -> Result<(&'a abi::Tensor, u64), &'static str> {
    let capsule = capsule.cast::<PyCapsule>().map_err(|_| "gives no capsule from `__dlpack__`")?;
    let pointer =
        |name| capsule.is_valid_checked(Some(name)).then(|| capsule.pointer_checked(Some(name)).ok())?;
    if let Some(versioned) = pointer(VERSIONED_CAPSULE) {
        // SAFETY: the name vouches for the contents, which start with the version in any version.
        unsafe {
            if versioned.cast::<u32>().read() != MAJOR_VERSION {
                return Err("has a DLPack version other than 1");
            }
            let versioned = versioned.cast::<abi::Versioned>().as_ref();
            return Ok((&versioned.tensor, versioned.flags));
        }
    }
    let legacy = pointer(LEGACY_CAPSULE).ok_or("is a capsule that holds no tensor, or has been used")?;
    // SAFETY: the name vouches for the contents.
    Ok((unsafe { &legacy.cast::<abi::Managed>().as_ref().head }, 0))
}

fn view_of(tensor: &abi::Tensor) -> Result<TensorView<'static>> {
    let place = tensor.device.place().ok_or_else(|| {
        invalid(format!(
            "it lies on DLPack's device type {}, not on the CPU or a CUDA GPU",
            tensor.device.kind
        ))
    })?;
    let axes = |start: *const i64| match usize::try_from(tensor.ndim) {
        // SAFETY: the producer vouches for a number on each axis.
        Ok(ndim @ 1..) if !start.is_null() => unsafe { slice::from_raw_parts(start, ndim) },
        _ => &[],
    };
    let (shape, strides) = (axes(tensor.shape), axes(tensor.strides));
    // SAFETY: the types have one size, and a negative dimension is refused for its size.
    let dims = unsafe { slice::from_raw_parts(shape.as_ptr().cast::<usize>(), shape.len()) };
    let start = tensor.data.wrapping_add(tensor.byte_offset as usize);
    // SAFETY: the producer vouches for the memory while the capsule lives, and the view leaves this
    // function only if that memory is contiguous.
    let view = unsafe { TensorView::from_raw(start, tensor.dtype.dtype()?, dims, place) }?;
    if view.numel() > 0 && !is_row_major(shape.iter().copied().zip(strides.iter().copied())) {
        return Err(invalid(format!(
            "it is {} (shape {shape:?}, strides {strides:?} in elements), and only contiguous row-major \
             tensors cross without a copy; pass numpy.ascontiguousarray(x) or x.contiguous()",
            layout_name(shape, strides)
        )));
    }
    Ok(view)
}

/// Takes each axis's length and stride.
fn is_row_major(axes: impl DoubleEndedIterator<Item = (i64, i64)>) -> bool {
    let mut axes = axes.rev().filter(|&(length, _)| length != 1);
    axes.try_fold(1, |inner, (length, stride)| (stride == inner).then(|| inner * length)).is_some()
}

#[cold]
fn layout_name(shape: &[i64], strides: &[i64]) -> &'static str {
    let axes = shape.iter().copied().zip(strides.iter().copied());
    let mut axes: Vec<_> = axes.filter(|&(length, _)| length != 1).collect();
    axes.sort_by_key(|&(_, stride)| std::cmp::Reverse(stride));
    match axes.last() {
        Some((_, ..0)) => "reversed",
        Some((_, 0)) => "expanded",
        _ if is_row_major(axes.iter().copied()) => "transposed",
        _ => "sliced",
    }
}

fn current_stream(
    py: Python<'_>,
    exchange: Option<&Exchange>,
    device: abi::Device,
) -> PyResult<CallerStream> {
    let mut handle = 0;
    // SAFETY: the GIL is held, and the library keeps its current stream alive.
    unsafe {
        match exchange.map_or(0, |table| (table.current_stream)(device.kind, device.index, &mut handle)) {
            0 => Ok(CallerStream::new(handle)),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
