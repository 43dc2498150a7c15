//! The loss with [`Extras`], and its entropies. A row's capped logits `z` go through a buffer.

use super::{Column, Locator, Matrices, read, store};
use crate::error::Result;
use crate::kernels::arguments::loss::{ExtendedSummary, Extras, Shard, Summary, Upstream};
use crate::kernels::cpu::math::Math;
use crate::kernels::cpu::number::{Number, Wide};
use crate::kernels::cpu::vectorised;
use crate::tensor::{TensorView, TensorViewMut};

/// Sums that run side by side, so that their loop vectorises.
const LANES: usize = 16;

/// A product in which a logit of -inf, whose share is 0, gives 0.
#[inline(always)]
fn weighted<W: Wide>(share: W, value: W) -> W {
    if share == W::of(0.0) { share } else { share * value }
}

#[inline(always)]
fn cap<T: Number<Wide: Math>>(logits: &[T], softcap: f64, capped: &mut [T::Wide]) {
    let (pairs, limit) = (capped.iter_mut().zip(logits), T::Wide::of(softcap));
    if softcap == 0.0 {
        pairs.for_each(|(z, logit)| *z = logit.widen());
    } else {
        for (z, logit) in pairs {
            *z = limit * (logit.widen() / limit).tanh();
        }
    }
}

#[inline(always)]
fn sum<W: Wide>(values: &[W]) -> f64 {
    let (mut sums, (whole, rest)) = ([0.0; LANES], values.as_chunks::<LANES>());
    for chunk in whole {
        for (sum, value) in sums.iter_mut().zip(chunk) {
            *sum += value.into_f64();
        }
    }
    rest.iter().map(|value| value.into_f64()).chain(sums).sum()
}

pub(super) fn summarise<T: Number<Wide: Math>>(
    shard: &Shard<'_>,
    extras: Extras,
    logits: TensorView<'_>,
    summaries: TensorViewMut<'_>,
) -> Result<()> {
    let (locator, logits, width) = (Locator::new(shard)?, logits.as_slice::<T>()?, shard.classes);
    let summaries: &mut [ExtendedSummary] = bytemuck::cast_slice_mut(summaries.into_slice::<i64>()?);
    let [mut z, mut shares] = [(); 2].map(|()| vec![T::Wide::default(); width]);
    for (row, summary) in summaries.iter_mut().enumerate() {
        let column = locator.column(row)?;
        *summary = vectorised(
            width,
            #[inline(always)]
            || {
                cap(&logits[row * width..][..width], extras.softcap, &mut z);
                let target = if let Column::Here(column) = column { z[column].into_f64() } else { 0.0 };
                let lowest = T::Wide::of(if size_of::<T::Wide>() == 4 { f32::MIN.into() } else { f64::MIN });
                let (max, total) = (z.iter().fold(lowest, |max, &z| if z > max { z } else { max }), sum(&z));
                for (z, share) in z.iter_mut().zip(&mut shares) {
                    *share = (*z - max).exp();
                    *z = weighted(*share, *z - max);
                }
                let plain =
                    Summary { max: max.into_f64(), sum: sum(&shares), target, label: locator.label(row) };
                ExtendedSummary { plain, tilt: sum(&z), total }
            },
        );
    }
    Ok(())
}

pub(super) fn finish(
    shard: &Shard<'_>,
    extras: Extras,
    summaries: &[ExtendedSummary],
    mut losses: TensorViewMut<'_>,
    kept: TensorViewMut<'_>,
) -> Result<()> {
    let locator = Locator::new(shard)?;
    for (row, kept) in kept.into_slice::<f64>()?.as_chunks_mut().0.iter_mut().enumerate() {
        let parts = || summaries[row..].iter().step_by(shard.rows());
        if let Some(rank) = parts().position(|part| part.plain.label != summaries[row].plain.label) {
            return Err(shard.loss.labels_differ()([row as i64, rank as i64, 0]));
        }
        let max = parts().fold(f64::MIN, |max, part| max.max(part.plain.max));
        let [mut sum, mut tilt, mut total, mut target] = [0.0; 4];
        for part in parts() {
            let (distance, plain) = (part.plain.max - max, part.plain);
            sum += distance.exp() * plain.sum;
            tilt += weighted(distance.exp(), part.tilt + plain.sum * distance);
            total += part.total;
            target += plain.target;
        }
        let (log_sum, mut loss) = (max + sum.ln(), sum.ln() - (target - max));
        loss = (1.0 - extras.smoothing) * loss
            + weighted(extras.smoothing, log_sum - total / locator.total as f64)
            + weighted(extras.z_loss, log_sum * log_sum);
        let counts = locator.column(row)? != Column::Ignored;
        store(&mut losses, row, if counts { loss } else { 0.0 })?;
        *kept = [log_sum, if counts { sum.ln() - tilt / sum } else { 0.0 }];
    }
    Ok(())
}

pub(super) fn gradient<T: Number<Wide: Math>>(
    shard: &Shard<'_>,
    extras: Extras,
    kept: TensorView<'_>,
    upstream: Upstream<'_>,
    data: Matrices<'_, T>,
) -> Result<()> {
    let (locator, Matrices { input, output, width }) = (Locator::new(shard)?, data);
    let Extras { smoothing, z_loss, softcap } = extras;
    let mut z = vec![T::Wide::default(); width];
    for (row, &[log_sum, entropy]) in kept.as_slice::<f64>()?.as_chunks().0.iter().enumerate() {
        let (column, span) = (locator.column(row)?, row * width..(row + 1) * width);
        if column == Column::Ignored {
            output[span].fill(T::rounded(0.0));
            continue;
        }
        // With `p` the softmax, the gradient of `z` is `p * (factor + slant * (z - log_sum)) + offset`.
        let weight = upstream.weight(row)?;
        let slant = -upstream.entropies.map_or(Ok(0.0), |grads| read(&grads, row))?;
        let factor = weight * (1.0 + 2.0 * z_loss * log_sum) + slant * entropy;
        let offset = -weight * smoothing / locator.total as f64;
        // What the shift loses in rounding goes into the factors.
        let lost = T::Wide::of(log_sum).into_f64() - log_sum;
        let rounded = [log_sum, lost.exp() * (factor + slant * lost), lost.exp() * slant, offset];
        vectorised(
            width,
            #[inline(always)]
            || {
                cap(&input.unwrap_or(output)[span.clone()], softcap, &mut z);
                let [shift, factor, slant, offset] = rounded.map(T::Wide::of);
                for (grad, &z) in output[span.clone()].iter_mut().zip(&z) {
                    let share = (z - shift).exp();
                    let uncapped = share * factor + weighted(share, z - shift) * slant + offset;
                    *grad = T::narrow(uncapped * slope(z, softcap));
                }
            },
        );
        if let Column::Here(column) = column {
            let target = z[column].into_f64();
            let pull = weighted((target - log_sum).exp(), factor + slant * (target - log_sum));
            let grad = (pull + offset - weight * (1.0 - smoothing)) * slope(target, softcap);
            output[span][column] = T::rounded(grad);
        }
    }
    Ok(())
}

/// The derivative of the soft cap, from its result.
#[inline(always)]
fn slope<W: Wide>(z: W, softcap: f64) -> W {
    let (one, share) = (W::of(1.0), z / W::of(softcap));
    if softcap == 0.0 { one } else { (one - share) * (one + share) }
}
