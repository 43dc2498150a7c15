//! The checks that kernels make on their views.

use crate::device::Stream;
use crate::error::{Result, ensure};
use crate::tensor::{DType, TensorView};

/// Checks that `view` holds `numel` elements of `dtype` on the stream's place.
#[inline(always)]
pub(super) fn expect(stream: &Stream, view: &TensorView<'_>, dtype: DType, numel: usize) -> Result<()> {
    expect_place(stream, view)?;
    let fits = view.dtype() == dtype && view.numel() == numel;
    ensure!(fits, "expected {numel} elements of {dtype}, got {}", view.spec());
    Ok(())
}

/// Checks that `view` has the dtype and size of `model`, and that both lie on the stream's place.
#[inline(always)]
pub(super) fn expect_alike(stream: &Stream, view: &TensorView<'_>, model: &TensorView<'_>) -> Result<()> {
    expect_place(stream, model)?;
    expect(stream, view, model.dtype(), model.numel())
}

#[inline]
pub(super) fn expect_place(stream: &Stream, view: &TensorView<'_>) -> Result<()> {
    ensure!(
        view.place() == stream.place(),
        "a tensor on {} cannot be used on {}",
        view.place(),
        stream.place()
    );
    Ok(())
}

pub(super) fn expect_float(view: &TensorView<'_>) -> Result<()> {
    ensure!(view.dtype().is_float(), "expected floating-point elements, got {}", view.spec());
    Ok(())
}

#[inline]
pub(super) fn expect_number(view: &TensorView<'_>) -> Result<()> {
    ensure!(view.dtype() != DType::Bool, "expected numbers, got {}", view.spec());
    view.dtype().expect_basic()
}

/// Checks that `scratch` has room for `bytes` of 8-byte words on the stream's place.
pub(super) fn expect_scratch(stream: &Stream, scratch: &TensorView<'_>, bytes: usize) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    let fits = scratch.byte_len() >= bytes && scratch.address().is_multiple_of(8);
    ensure!(fits, "expected {bytes} bytes of scratch, aligned to 8, got {}", scratch.spec());
    expect_place(stream, scratch)
}

/// Calls the kernel of this name in `cpu::$family` or in `cuda::$family`; the latter also takes
/// the stream, and relies on the caller's checks.
macro_rules! dispatch {
    ($stream:expr, $family:ident::$kernel:ident($($argument:expr),*)) => {
        match $stream.place() {
            $crate::device::Place::Cpu => $crate::kernels::cpu::$family::$kernel($($argument),*),
            // SAFETY: the calling function has checked the dtype, size and place of every view.
            _ => unsafe { $crate::kernels::cuda::$family::$kernel($stream, $($argument),*) },
        }
    };
}
pub(super) use dispatch;
