//! The settings and the state of the optimisers; the structs of these names in `cuda/optimizers.cu`.

use crate::tensor::{TensorView, TensorViewMut};

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Momentum {
    pub(crate) mu: f64,
    /// The gradient is multiplied by it first.
    pub(crate) rescale: f64,
    /// Then this times the parameter is added, unless it is 0.
    pub(crate) decay: f64,
    /// 1 or 0.
    pub(crate) is_nesterov: u64,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Adam {
    pub(crate) beta1: f64,
    pub(crate) beta2: f64,
    pub(crate) epsilon: f64,
    /// The learning rate is multiplied by it.
    pub(crate) rate_ratio: f64,
    /// The parameter first shrinks by this times the rate.
    pub(crate) decay: f64,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct RmsProp {
    /// The weight of the old value in the running means.
    pub(crate) decay: f64,
    pub(crate) momentum: f64,
    pub(crate) epsilon: f64,
}

/// What an Adam step updates, all of one dtype and size, and the numbers that it reads.
pub(crate) struct AdamState<'a> {
    pub(crate) parameter: TensorViewMut<'a>,
    pub(crate) moments: [TensorViewMut<'a>; 2],
    /// The largest second moment so far, for AMSGrad.
    pub(crate) peak: Option<TensorViewMut<'a>>,
    /// One element each: the learning rate, and the powers of the two betas.
    pub(crate) scalars: [TensorView<'a>; 3],
}
