//! Matrix products, from the `gemm` crate unless they are small, and cuBLAS.
//!
//! f16 and bf16 are accumulated in f32.

pub(crate) use super::arguments::matmul::Matrix;
use super::operands::{expect, expect_float, expect_place, expect_scratch};
use crate::device::cuda::CudaDevice;
use crate::device::cuda::cublas::Precision;
use crate::device::{Place, Stream};
use crate::error::{Result, ensure};
use crate::tensor::{DType, TensorView, TensorViewMut};

/// The bytes of scratch that [`matmul`] needs for these three tensors, in any order.
#[inline]
pub(crate) fn matmul_scratch(tensors: [&TensorView<'_>; 3]) -> usize {
    let widened = tensors.iter().filter(|view| view.place() == Place::Cpu && view.dtype().size() == 2);
    widened.map(|view| view.numel() * size_of::<f32>()).sum()
}

#[inline(always)]
pub(crate) fn matmul(
    stream: &Stream,
    left: Matrix<'_>,
    right: Matrix<'_>,
    output: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let ([rows, depth], [right_depth, columns]) = (left.size, right.size);
    ensure!(depth == right_depth, "cannot multiply {rows} x {depth} by {right_depth} x {columns}");
    expect_place(stream, left.view)?;
    expect_float(left.view)?;
    let dtype = left.view.dtype();
    expect(stream, right.view, dtype, depth * columns)?;
    expect(stream, output.view(), dtype, rows.saturating_mul(columns))?;
    expect_scratch(stream, scratch.view(), matmul_scratch([left.view, right.view, output.view()]))?;
    let sizes = [rows, depth, columns];
    if sizes.contains(&0) {
        return super::elementwise::fill(stream, 0, output);
    }
    if stream.place() == Place::Cpu {
        return super::cpu::matmul::matmul(sizes, left, right, output, scratch);
    }
    let precision = match dtype {
        DType::F16 => Precision::F16,
        DType::BF16 => Precision::BF16,
        DType::F32 => Precision::F32,
        _ => Precision::F64,
    };
    let factors = [left, right].map(|matrix| (matrix.view.address(), matrix.transposed));
    // SAFETY: the three matrices are on this GPU, with this dtype and these sizes.
    unsafe {
        CudaDevice::behind(stream)?.multiply(stream, precision, sizes, factors, output.view().address())
    }
}
