//! The optimisers' steps on the host.

use super::math::Math;
use super::number::{Number, Wide, only_element, with_float};
use super::vectorised::vectorised;
use crate::error::Result;
use crate::kernels::arguments::optimizers::{Adam, AdamState, Momentum};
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
