//! Reductions of float16 and bfloat16 in two levels, by way of float32.
//!
//! A host's partial result must not be rounded to 16 bits. Sending it as float32 doubles the bytes
//! on the network, where sending every rank's input would multiply them by the ranks on a host.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{GlooEngine, reductions};
use crate::engine::{Buffers, Call};
use crate::error::Result;
use crate::kernels::Reduction;
use crate::tensor::DType;

/// The elements that are converted at a time.
const PIECE: usize = 1 << 19;

/// Whether float32 partial results are needed, and are smaller than all ranks' inputs.
pub(super) fn suits(engine: &GlooEngine, dtype: DType, reduction: Reduction) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
        && reduction.needs_wider_partials(dtype)
        && engine.layout.size() > 2 * engine.layout.hosts.len()
        && reductions::has_two_levels(engine, DType::F32, reduction)
}

pub(super) fn reduce(
    engine: &mut GlooEngine,
    call: &Call<'_>,
    buffers: &Buffers,
    reduction: Reduction,
    root: Option<usize>,
) -> Result<()> {
    let mut floats = vec![0.0; buffers.count.min(PIECE)];
    for piece in buffers.pieces(PIECE) {
        let floats = &mut floats[..piece.count];
        // SAFETY: a piece lies within the call's buffers.
        unsafe { widen(piece.dtype, piece.input, floats) };
        let address = floats.as_mut_ptr() as u64;
        let wide = Buffers { input: address, output: address, dtype: DType::F32, ..piece };
        reductions::reduce(engine, call, &wide, reduction, root)?;
        if root.is_none_or(|root| root == engine.layout.position) {
            // SAFETY: as above.
            unsafe { narrow(piece.dtype, floats, piece.output) };
        }
    }
    Ok(())
}

pub(super) fn reduce_scatter(
    engine: &mut GlooEngine,
    call: &Call<'_>,
    buffers: &Buffers,
    reduction: Reduction,
) -> Result<()> {
    let size = engine.layout.size();
    let block = PIECE.div_ceil(size);
    let mut floats = vec![0.0; (size + 1) * buffers.count.min(block)];
    for piece in buffers.pieces(block) {
        let (output, inputs) = floats.split_at_mut(piece.count);
        for owner in 0..size {
            let input = &mut inputs[owner * piece.count..][..piece.count];
            // SAFETY: a piece lies within each block of the call's input.
            unsafe { widen(piece.dtype, piece.input + buffers.block(owner), input) };
        }
        let (input, address) = (inputs.as_ptr() as u64, output.as_mut_ptr() as u64);
        let wide = Buffers { input, output: address, dtype: DType::F32, ..piece };
        reductions::reduce_scatter(engine, call, &wide, reduction)?;
        // SAFETY: a piece lies within the call's output.
        unsafe { narrow(piece.dtype, output, piece.output) };
    }
    Ok(())
}

/// # Safety
/// `from` is the address of as many elements of `dtype` as `to` holds.
unsafe fn widen(dtype: DType, from: u64, to: &mut [f32]) {
    // SAFETY: the caller's.
    let bits = unsafe { std::slice::from_raw_parts(from as *const u16, to.len()) };
    match dtype {
        DType::F16 => bytemuck::cast_slice::<_, f16>(bits).convert_to_f32_slice(to),
        _ => bytemuck::cast_slice::<_, bf16>(bits).convert_to_f32_slice(to),
    }
}

/// # Safety
/// `to` is the address of as many elements of `dtype` as `from` holds.
unsafe fn narrow(dtype: DType, from: &[f32], to: u64) {
    // SAFETY: the caller's.
    let bits = unsafe { std::slice::from_raw_parts_mut(to as *mut u16, from.len()) };
    match dtype {
        DType::F16 => bytemuck::cast_slice_mut::<_, f16>(bits).convert_from_f32_slice(from),
        _ => bytemuck::cast_slice_mut::<_, bf16>(bits).convert_from_f32_slice(from),
    }
}
