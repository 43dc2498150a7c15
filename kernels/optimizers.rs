//! One step of an optimiser that has state, in place. f16 and bf16 are computed in f32.

pub(crate) use super::arguments::optimizers::{Adam, AdamState, Momentum, RmsProp};
use super::operands::{dispatch, expect, expect_alike, expect_float};
use crate::device::Stream;
use crate::error::Result;
use crate::tensor::{TensorView, TensorViewMut};

pub(crate) fn momentum(
    stream: &Stream,
    settings: &Momentum,
    [parameter, velocity]: [TensorViewMut<'_>; 2],
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    expect_float(&gradient)?;
    [&parameter, &velocity]
        .into_iter()
        .try_for_each(|state| expect_alike(stream, state.view(), &gradient))?;
    expect(stream, &rate, rate.dtype(), 1)?;
    dispatch!(stream, optimizers::momentum(settings, parameter, velocity, gradient, rate))
}

pub(crate) fn adam(
    stream: &Stream,
    settings: &Adam,
    state: AdamState<'_>,
    gradient: TensorView<'_>,
) -> Result<()> {
    expect_float(&gradient)?;
    for updated in state.moments.iter().chain(&state.peak).chain([&state.parameter]) {
        expect_alike(stream, updated.view(), &gradient)?;
    }
    state.scalars.iter().try_for_each(|scalar| expect(stream, scalar, scalar.dtype(), 1))?;
    dispatch!(stream, optimizers::adam(settings, state, gradient))
}

pub(crate) fn adagrad(
    stream: &Stream,
    epsilon: f64,
    state: [TensorViewMut<'_>; 2],
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    expect_float(&gradient)?;
    state.iter().try_for_each(|state| expect_alike(stream, state.view(), &gradient))?;
    expect(stream, &rate, rate.dtype(), 1)?;
    dispatch!(stream, optimizers::adagrad(epsilon, state, gradient, rate))
}

/// `state` is the parameter, the last step and the mean square. With `mean`, the gradient's, it is centred.
pub(crate) fn rms_prop(
    stream: &Stream,
    settings: &RmsProp,
    state: [TensorViewMut<'_>; 3],
    mean: Option<TensorViewMut<'_>>,
    [gradient, rate]: [TensorView<'_>; 2],
) -> Result<()> {
    expect_float(&gradient)?;
    state.iter().chain(&mean).try_for_each(|state| expect_alike(stream, state.view(), &gradient))?;
    expect(stream, &rate, rate.dtype(), 1)?;
    dispatch!(stream, optimizers::rms_prop(settings, state, mean, gradient, rate))
}
