//! The functions of two numbers.

/// `Binary` in `cuda/broadcast.cu`. Comparisons give 1 or 0.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    /// NaN if either is.
    Max,
    Min,
    Pow,
    /// The first where it is positive, else their product.
    Prelu,
    Equal,
    NotEqual,
    Less,
    LessEqual,
}

impl Binary {
    /// Whether it takes integers too.
    pub(crate) fn takes_integers(self) -> bool {
        !matches!(self, Self::Div | Self::Pow | Self::Prelu)
    }
}
