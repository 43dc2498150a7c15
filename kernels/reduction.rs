use std::fmt;

use crate::error::{Result, error};
use crate::tensor::DType;

/// How ranks' elements are combined.
///
/// - Sums and products of integers wrap. Their average is exact.
/// - Floats of 8 and 16 bits are accumulated in float32, and rounded once.
/// - `Max` and `Min` propagate NaN, and are an error for complex numbers.
/// - On bools, `Sum` and `Max` mean "any", `Prod` and `Min` mean "all", and `Avg` is an error.
/// - The bitwise reductions take integers and bools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum.
    Sum,
    /// The largest.
    Max,
    /// The smallest.
    Min,
    /// The product.
    Prod,
    /// The sum divided by the number of ranks; integers round toward zero.
    Avg,
    /// The bits that are set on every rank.
    BitAnd,
    /// The bits that are set on any rank.
    BitOr,
    /// The bits that are set on an odd number of ranks.
    BitXor,
}

impl Reduction {
    /// In the order of the variants, which up to `Avg` is that of Paddle's `reduce_type`.
    pub(crate) const ALL: [Self; 8] =
        [Self::Sum, Self::Max, Self::Min, Self::Prod, Self::Avg, Self::BitAnd, Self::BitOr, Self::BitXor];

    /// What kernels and engines run for this dtype: bools are bytes, under max, min or xor.
    #[inline(always)]
    pub(crate) fn applied_to(self, dtype: DType) -> Result<Self> {
        if self == Self::Sum && dtype != DType::Bool { Ok(self) } else { self.checked_for(dtype) }
    }

    fn checked_for(self, dtype: DType) -> Result<Self> {
        match (dtype, self) {
            (DType::Bool, Self::Sum | Self::BitOr) => Ok(Self::Max),
            (DType::Bool, Self::Prod | Self::BitAnd) => Ok(Self::Min),
            (DType::Bool, Self::Avg) => Err(error!(Invalid, "bools have no average")),
            (DType::Complex64 | DType::Complex128, Self::Max | Self::Min) => {
                Err(error!(Invalid, "{dtype} has no order, and so no {self}"))
            }
            (_, Self::BitAnd | Self::BitOr | Self::BitXor) if dtype != DType::Bool && !dtype.is_integer() => {
                Err(error!(Invalid, "{self} takes integers and bools, not {dtype}"))
            }
            _ => Ok(self),
        }
    }

    /// Whether a result over some of the ranks, stored as `dtype`, could overflow or lose digits
    /// that the final result needs.
    pub(crate) fn needs_wider_partials(self, dtype: DType) -> bool {
        let is_narrow_float = dtype.is_float8() || matches!(dtype, DType::F16 | DType::BF16);
        match self {
            Self::Sum | Self::Prod => is_narrow_float,
            Self::Avg => is_narrow_float || dtype.is_integer(),
            _ => false,
        }
    }

    pub(crate) const fn name(self) -> &'static str {
        ["sum", "max", "min", "prod", "avg", "band", "bor", "bxor"][self as usize]
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
