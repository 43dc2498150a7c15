//! Launches `optimizers.cu`. Each function needs the checks of its namesake in `kernels::optimizers`.

use super::each::{launch_each, untyped};
use super::sources::OPTIMIZERS;
use crate::device::Stream;
use crate::device::cuda::Argument;
use crate::error::Result;
use crate::kernels::arguments::optimizers::{Adam, AdamState, Momentum, RmsProp};
use crate::tensor::{TensorView, TensorViewMut};

pub(in crate::kernels) unsafe fn momentum(
    stream: &Stream,
    settings: &Momentum,
    parameter: TensorViewMut<'_>,
    velocity: TensorViewMut<'_>,
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    let (name, count) = (["momentum", gradient.dtype().name()], gradient.numel());
    let [parameter, velocity, gradient] =
        [parameter.view(), velocity.view(), &gradient].map(TensorView::address);
    let arguments: [&dyn Argument; _] = [settings, &untyped(&rate), &parameter, &velocity, &gradient, &count];
    // SAFETY: the rate is one element, and the other views are alike.
    unsafe { launch_each(stream, &OPTIMIZERS, &name, count, &arguments) }
}

pub(in crate::kernels) unsafe fn adam(
    stream: &Stream,
    settings: &Adam,
    state: AdamState<'_>,
    gradient: TensorView<'_>,
) -> Result<()> {
    let (name, count) = (["adam", gradient.dtype().name()], gradient.numel());
    let address = |view: &TensorViewMut<'_>| view.view().address();
    let (parameter, [means, squares]) = (address(&state.parameter), state.moments.each_ref().map(address));
    let (peaks, scalars) = (state.peak.as_ref().map_or(0, address), state.scalars.each_ref().map(untyped));
    let arguments: [&dyn Argument; _] =
        [settings, &scalars, &parameter, &means, &squares, &peaks, &gradient.address(), &count];
    // SAFETY: the scalars are one element each, and the other views are alike.
    unsafe { launch_each(stream, &OPTIMIZERS, &name, count, &arguments) }
}

pub(in crate::kernels) unsafe fn adagrad(
    stream: &Stream,
    epsilon: f64,
    state: [TensorViewMut<'_>; 2],
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    let (name, count) = (["adagrad", gradient.dtype().name()], gradient.numel());
    let [parameter, total] = state.map(|view| view.view().address());
    let arguments: [&dyn Argument; _] =
        [&epsilon, &untyped(&rate), &parameter, &total, &gradient.address(), &count];
    // SAFETY: the rate is one element, and the other views are alike.
    unsafe { launch_each(stream, &OPTIMIZERS, &name, count, &arguments) }
}

pub(in crate::kernels) unsafe fn rms_prop(
    stream: &Stream,
    settings: &RmsProp,
    state: [TensorViewMut<'_>; 3],
    mean: Option<TensorViewMut<'_>>,
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    let (name, count) = (["rms_prop", gradient.dtype().name()], gradient.numel());
    let address = |view: TensorViewMut<'_>| view.view().address();
    let ([parameter, steps, squares], means) = (state.map(address), mean.map_or(0, address));
    let arguments: [&dyn Argument; _] =
        [settings, &untyped(&rate), &parameter, &steps, &squares, &means, &gradient.address(), &count];
    // SAFETY: the rate is one element, and the other views are alike.
    unsafe { launch_each(stream, &OPTIMIZERS, &name, count, &arguments) }
}
