use std::fmt;

use crate::error::{Result, error};
use crate::tensor::DType;

/// How ranks' elements are combined.
///
/// Integers wrap. `Max` and `Min` propagate NaN. On bools, `Sum` and `Max` mean "any", `Prod`
/// and `Min` mean "all", and `Avg` is an error.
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
}

impl Reduction {
    /// In the order of the variants, which is that of Paddle's `reduce_type`.
    pub(crate) const ALL: [Self; 5] = [Self::Sum, Self::Max, Self::Min, Self::Prod, Self::Avg];

    /// What kernels and engines run for this dtype: bools are bytes, under max or min.
    #[inline]
    pub(crate) fn applied_to(self, dtype: DType) -> Result<Self> {
        match (dtype, self) {
            (DType::Bool, Self::Sum) => Ok(Self::Max),
            (DType::Bool, Self::Prod) => Ok(Self::Min),
            (DType::Bool, Self::Avg) => Err(error!(Invalid, "bools have no average")),
            _ => Ok(self),
        }
    }

    pub(crate) const fn name(self) -> &'static str {
        ["sum", "max", "min", "prod", "avg"][self as usize]
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
