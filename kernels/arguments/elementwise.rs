//! The terms of `scale`.

/// `(x + before) * factor + after`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Affine {
    pub(in crate::kernels) before: f64,
    pub(in crate::kernels) factor: f64,
    pub(in crate::kernels) after: f64,
}

impl Affine {
    pub(crate) fn new(factor: f64, bias: f64, bias_after: bool) -> Self {
        // Adding -0 changes no value, not even the sign of a zero.
        let (before, after) = if bias_after { (-0.0, bias) } else { (bias, -0.0) };
        Self { before, factor, after }
    }
}
