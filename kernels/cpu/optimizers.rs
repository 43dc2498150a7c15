//! The optimisers' steps on the host.

use super::math::Math;
use super::number::{Number, Wide, only_element, with_float};
use super::vectorised::vectorised;
use crate::error::Result;
use crate::kernels::arguments::optimizers::{Adam, AdamState, Momentum, RmsProp};
use crate::tensor::{TensorView, TensorViewMut};

pub(in crate::kernels) fn momentum(
    settings: &Momentum,
    parameter: TensorViewMut<'_>,
    velocity: TensorViewMut<'_>,
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    let (rate, decays, is_nesterov) =
        (only_element(&rate)?, settings.decay != 0.0, settings.is_nesterov != 0);
    with_float!(gradient.dtype(), T => {
        let [rate, mu, rescale, decay] = [rate, settings.mu, settings.rescale, settings.decay].map(<T as Number>::Wide::of);
        let (parameters, velocities) = (parameter.into_slice::<T>()?, velocity.into_slice::<T>()?);
        let gradients = gradient.as_slice::<T>()?;
        vectorised(gradients.len(), #[inline(always)] move || {
            for ((parameter, velocity), gradient) in parameters.iter_mut().zip(velocities).zip(gradients) {
                let scaled = gradient.widen() * rescale;
                let slope = if decays { scaled + decay * parameter.widen() } else { scaled };
                let speed = velocity.widen() * mu + slope;
                let step = if is_nesterov { slope + speed * mu } else { speed };
                (*parameter, *velocity) = (T::narrow(parameter.widen() - step * rate), T::narrow(speed));
            }
        });
    });
    Ok(())
}

pub(in crate::kernels) fn adam(
    settings: &Adam,
    state: AdamState<'_>,
    gradient: TensorView<'_>,
) -> Result<()> {
    let [rate, first_power, second_power] = state.scalars.each_ref().map(only_element);
    let (rate, correction) = (rate? * settings.rate_ratio, (1.0 - second_power?).sqrt());
    let terms = [
        settings.beta1,
        settings.beta2,
        settings.epsilon * correction,
        rate * correction / (1.0 - first_power?),
        1.0 - rate * settings.decay,
    ];
    with_float!(gradient.dtype(), T => {
        let [means, squares] = state.moments.map(TensorViewMut::into_slice::<T>);
        let peaks = state.peak.map(TensorViewMut::into_slice).transpose()?;
        adam_slices(terms.map(Wide::of), [state.parameter.into_slice()?, means?, squares?], peaks, gradient.as_slice()?);
    });
    Ok(())
}

fn adam_slices<T: Number<Wide: Math>>(
    [beta1, beta2, epsilon, rate, kept]: [T::Wide; 5],
    [parameters, means, squares]: [&mut [T]; 3],
    peaks: Option<&mut [T]>,
    gradients: &[T],
) {
    let one = T::Wide::of(1.0);
    let rows = parameters.iter_mut().zip(means).zip(squares).zip(gradients);
    let step = move |(((parameter, mean), square), gradient): (((&mut T, &mut T), &mut T), &T),
                     peak: Option<&mut T>| {
        let slope = gradient.widen();
        let first = beta1 * mean.widen() + (one - beta1) * slope;
        let mut second = beta2 * square.widen() + (one - beta2) * slope * slope;
        (*mean, *square) = (T::narrow(first), T::narrow(second));
        if let Some(peak) = peak {
            second = if peak.widen() > second { peak.widen() } else { second };
            *peak = T::narrow(second);
        }
        *parameter = T::narrow(parameter.widen() * kept - rate * (first / (second.sqrt() + epsilon)));
    };
    vectorised(
        gradients.len(),
        #[inline(always)]
        move || match peaks {
            None => {
                for row in rows {
                    step(row, None);
                }
            }
            Some(peaks) => {
                for (row, peak) in rows.zip(peaks) {
                    step(row, Some(peak));
                }
            }
        },
    );
}

pub(in crate::kernels) fn adagrad(
    epsilon: f64,
    [parameter, total]: [TensorViewMut<'_>; 2],
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    with_float!(gradient.dtype(), T => {
        let [rate, epsilon] = [only_element(&rate)?, epsilon].map(<T as Number>::Wide::of);
        let rows = parameter.into_slice::<T>()?.iter_mut().zip(total.into_slice::<T>()?).zip(gradient.as_slice::<T>()?);
        vectorised(gradient.numel(), #[inline(always)] move || {
            for ((parameter, total), gradient) in rows {
                let squares = total.widen() + gradient.widen() * gradient.widen();
                *total = T::narrow(squares);
                *parameter = T::narrow(parameter.widen() - rate * gradient.widen() / (squares.sqrt() + epsilon));
            }
        });
    });
    Ok(())
}

pub(in crate::kernels) fn rms_prop(
    settings: &RmsProp,
    state: [TensorViewMut<'_>; 3],
    mean: Option<TensorViewMut<'_>>,
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    let terms = [only_element(&rate)?, settings.decay, settings.momentum, settings.epsilon];
    with_float!(gradient.dtype(), T => {
        let [parameters, steps, squares] = state.map(TensorViewMut::into_slice::<T>);
        let means = mean.map(TensorViewMut::into_slice).transpose()?;
        rms_prop_slices(terms.map(Wide::of), [parameters?, steps?, squares?], means, gradient.as_slice()?);
    });
    Ok(())
}

fn rms_prop_slices<T: Number<Wide: Math>>(
    [rate, decay, momentum, epsilon]: [T::Wide; 4],
    [parameters, steps, squares]: [&mut [T]; 3],
    means: Option<&mut [T]>,
    gradients: &[T],
) {
    let share = T::Wide::of(1.0) - decay;
    let rows = parameters.iter_mut().zip(steps).zip(squares).zip(gradients);
    let update = move |(((parameter, step), square), gradient): (((&mut T, &mut T), &mut T), &T),
                       mean: Option<&mut T>| {
        let slope = gradient.widen();
        let mut spread = decay * square.widen() + share * slope * slope;
        *square = T::narrow(spread);
        if let Some(mean) = mean {
            let centre = decay * mean.widen() + share * slope;
            (*mean, spread) = (T::narrow(centre), spread - centre * centre);
        }
        let length = momentum * step.widen() + rate * slope / (spread + epsilon).sqrt();
        (*step, *parameter) = (T::narrow(length), T::narrow(parameter.widen() - length));
    };
    vectorised(
        gradients.len(),
        #[inline(always)]
        move || match means {
            None => {
                for row in rows {
                    update(row, None);
                }
            }
            Some(means) => {
                for (row, mean) in rows.zip(means) {
                    update(row, Some(mean));
                }
            }
        },
    );
}
