//! Which reductions are left to NCCL, and how it names them.

use super::api::{self, DataType, Operation};
use crate::error::{Result, error};
use crate::kernels::Reduction;
use crate::tensor::DType;

/// Whether NCCL has this reduction and, on `size` ranks, gives what [`Reduction`] describes.
pub(super) fn is_right(dtype: DType, reduction: Reduction, size: usize) -> bool {
    if data_type(dtype.real_part()).is_none() || operation(reduction).is_none() {
        return false;
    }
    match reduction {
        // It compares with `fmax` and `fmin`, which drop NaN.
        Reduction::Max | Reduction::Min => size == 1 || !dtype.is_float(),
        Reduction::Prod if dtype.is_complex() => false,
        // It sums integers in their own width, and scales 16-bit floats by a rounded 1 / size.
        Reduction::Avg => !reduction.needs_wider_partials(dtype),
        // It rounds each partial result to the dtype. Two ranks have none.
        _ => size <= 2 || !reduction.needs_wider_partials(dtype),
    }
}

/// NCCL's count, type and operation. A complex number is two reals to it.
pub(super) fn arguments(
    count: usize,
    dtype: DType,
    reduction: Reduction,
) -> Result<(usize, DataType, Operation)> {
    let (real, operation) = data_type(dtype.real_part())
        .zip(operation(reduction))
        .ok_or_else(|| error!(Invalid, "NCCL has no {reduction} of {dtype}"))?;
    Ok((if dtype.is_complex() { 2 * count } else { count }, real, operation))
}

fn data_type(dtype: DType) -> Option<DataType> {
    Some(match dtype {
        DType::Bool | DType::U8 => api::ncclUint8,
        DType::I8 => api::ncclInt8,
        DType::I32 => api::ncclInt32,
        DType::U32 => api::ncclUint32,
        DType::I64 => api::ncclInt64,
        DType::U64 => api::ncclUint64,
        DType::F16 => api::ncclFloat16,
        DType::BF16 => api::ncclBfloat16,
        DType::F32 => api::ncclFloat32,
        DType::F64 => api::ncclFloat64,
        _ => return None,
    })
}

fn operation(reduction: Reduction) -> Option<Operation> {
    Some(match reduction {
        Reduction::Sum => api::ncclSum,
        Reduction::Max => api::ncclMax,
        Reduction::Min => api::ncclMin,
        Reduction::Prod => api::ncclProd,
        Reduction::Avg => api::ncclAvg,
        Reduction::BitAnd | Reduction::BitOr | Reduction::BitXor => return None,
    })
}
