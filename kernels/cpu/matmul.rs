//! Matrix products on the host, on the calling thread.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::simd::Real;
use super::{Level, small_matmul};
use crate::error::Result;
use crate::kernels::arguments::matmul::Matrix;
use crate::tensor::{DType, TensorViewMut};

/// `sizes` are the product's rows, the length of its sums, and its columns.
#[inline(always)]
pub(in crate::kernels) fn matmul(
    sizes: [usize; 3],
    left: Matrix<'_>,
    right: Matrix<'_>,
    output: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let product = Product { sizes, transposed: [left.transposed, right.transposed] };
    let (left, right) = (left.view, right.view);
    match left.dtype() {
        DType::F16 => product.widened::<f16>(
            left.as_slice()?,
            right.as_slice()?,
            output.into_slice()?,
            scratch.into_bytes()?,
        ),
        DType::BF16 => product.widened::<bf16>(
            left.as_slice()?,
            right.as_slice()?,
            output.into_slice()?,
            scratch.into_bytes()?,
        ),
        DType::F32 => product.compute::<f32>(left.as_slice()?, right.as_slice()?, output.into_slice()?),
        _ => product.compute::<f64>(left.as_slice()?, right.as_slice()?, output.into_slice()?),
    }
    Ok(())
}

struct Product {
    sizes: [usize; 3],
    transposed: [bool; 2],
}

impl Product {
    fn widened<T>(&self, left: &[T], right: &[T], output: &mut [T], scratch: &mut [u8])
    where
        [T]: HalfFloatSliceExt,
    {
        let bytes = (left.len() + right.len() + output.len()) * size_of::<f32>();
        let (wide_left, rest) = bytemuck::cast_slice_mut(&mut scratch[..bytes]).split_at_mut(left.len());
        let (wide_right, wide_output) = rest.split_at_mut(right.len());
        left.convert_to_f32_slice(wide_left);
        right.convert_to_f32_slice(wide_right);
        self.compute(wide_left, wide_right, wide_output);
        output.convert_from_f32_slice(wide_output);
    }

    fn compute<T: Real>(&self, left: &[T], right: &[T], output: &mut [T]) {
        let [rows, depth, columns] = self.sizes;
        let (left, right) = (&left[..rows * depth], &right[..depth * columns]);
        let output = &mut output[..rows * columns];
        // The distance to the next row, and to the next column.
        let left_steps = if self.transposed[0] { [1, rows] } else { [depth, 1] };
        let right_steps = if self.transposed[1] { [1, depth] } else { [columns, 1] };
        if small_matmul::is_small(self.sizes) {
            let factors = [(left, left_steps), (right, right_steps)];
            return small_matmul::multiply(Level::detect(), self.sizes, factors, output);
        }
        // SAFETY: each slice was cut to its matrix's size, and the steps stay within that.
        unsafe {
            gemm::gemm(
                rows,
                columns,
                depth,
                output.as_mut_ptr(),
                1,
                columns as isize,
                false,
                left.as_ptr(),
                left_steps[1] as isize,
                left_steps[0] as isize,
                right.as_ptr(),
                right_steps[1] as isize,
                right_steps[0] as isize,
                T::from_f64(0.0),
                T::from_f64(1.0),
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    }
}
