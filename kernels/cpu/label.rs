//! The two integer types of the sampler.

use crate::tensor::Element;

/// The type of labels and classes.
pub(crate) trait Label: Element + Into<i64> {
    /// `value` is known to fit.
    fn narrow(value: u64) -> Self;
}

impl Label for i32 {
    fn narrow(value: u64) -> Self {
        value as i32
    }
}

impl Label for i64 {
    fn narrow(value: u64) -> Self {
        value as i64
    }
}
