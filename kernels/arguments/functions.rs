//! The functions of one number.

/// `Function` in `cuda/functions.cu`.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
#[repr(u32)]
pub(crate) enum Function {
    Sigmoid,
    Tanh,
    Sqrt,
    Rsqrt,
    Exp,
    Reciprocal,
    Relu6,
    Gelu,
    /// GELU's approximation by tanh.
    GeluTanh,
    Silu,
    Log,
    Abs,
    Square,
    Sign,
    Cos,
    Acos,
    HardSwish,
    /// The first term is the depth that it falls to.
    Elu,
    /// The terms are the steepness, and the threshold above which it is the identity.
    Softplus,
    /// The first term is the slope below 0.
    LeakyRelu,
    /// The first term is the exponent.
    Pow,
    /// The terms are the bounds.
    Clip,
    /// The first term is the divisor.
    Divide,
}

impl Function {
    /// Whether its derivative is computed from its value, and not from its argument.
    pub(crate) fn derives_from_value(self) -> bool {
        self <= Self::Relu6
    }

    pub(crate) fn with(self, terms: [f64; 2]) -> Unary {
        Unary { function: self, terms }
    }
}

/// A function with its constants.
#[derive(Clone, Copy)]
pub(crate) struct Unary {
    pub(crate) function: Function,
    pub(in crate::kernels) terms: [f64; 2],
}
