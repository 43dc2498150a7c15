//! The forward pass over rows of a few classes. The exponentials of several rows share their vectors.

use arrayvec::ArrayVec;

use super::passes::{Mass, TILE, exponentiate};
use super::{Column, Level, Locator, Matrices};
use crate::error::Result;
use crate::kernels::arguments::loss::Summary;
use crate::kernels::cpu::simd::{Float, Real};
use crate::tensor::Convert;

pub(super) fn summarise<T: Float>(
    level: Level,
    locator: &Locator<'_>,
    classes: usize,
    logits: &[T],
    summaries: &mut [Summary],
) -> Result<()> {
    let (margin, rows, mut tile) = (locator.loss.margin(), TILE / classes, [T::Wide::ZERO; TILE]);
    let scale = T::Wide::from_f64(margin.scale);
    for (number, (logits, summaries)) in
        logits.chunks(rows * classes).zip(summaries.chunks_mut(rows)).enumerate()
    {
        for (scaled, logit) in tile.iter_mut().zip(logits) {
            *scaled = logit.widen() * scale;
        }
        for (index, summary) in summaries.iter_mut().enumerate() {
            let (row, scaled, mut target) =
                (number * rows + index, &mut tile[index * classes..][..classes], 0.0);
            if let Column::Here(column) = locator.column(row)? {
                target = margin.target(logits[index * classes + column]);
                scaled[column] = T::Wide::from_f64(target);
            }
            let max = scaled.iter().fold(T::Wide::LOWEST, |max, &next| if next > max { next } else { max });
            scaled.iter_mut().for_each(|value| *value = *value - max);
            *summary = Summary { max: max.to_f64(), sum: 0.0, target, label: locator.label(row) };
        }
        exponentiate(level, &mut tile, logits.len());
        for (index, summary) in summaries.iter_mut().enumerate() {
            summary.sum = tile[index * classes..][..classes].iter().map(|term| term.to_f64()).sum();
        }
    }
    Ok(())
}

/// Consecutive rows whose softmax is still to be written.
pub(super) struct Softmax<T: Float> {
    exponents: [T::Wide; TILE],
    factors: ArrayVec<T::Wide, TILE>,
}

impl<T: Float> Softmax<T> {
    pub(super) fn new() -> Self {
        Self { exponents: [T::Wide::ZERO; TILE], factors: ArrayVec::new() }
    }

    #[inline(always)]
    pub(super) fn add(
        &mut self,
        data: &Matrices<'_, T>,
        row: usize,
        scale: f64,
        mass: Mass,
        (label, target): (Column, f64),
    ) {
        let [scale, max] = [scale, mass.max].map(T::Wide::from_f64);
        let logits = &data.input.unwrap_or(data.output)[row * data.width..][..data.width];
        let exponents = &mut self.exponents[self.factors.len() * data.width..][..data.width];
        for (exponent, logit) in exponents.iter_mut().zip(logits) {
            *exponent = logit.widen() * scale - max;
        }
        if let Column::Here(column) = label {
            exponents[column] = T::Wide::from_f64(target - mass.max);
        }
        self.factors.push(T::Wide::from_f64(1.0 / mass.sum));
    }

    pub(super) fn is_full(&self, data: &Matrices<'_, T>) -> bool {
        (self.factors.len() + 1) * data.width > TILE
    }

    /// Writes the rows, which end before row `end`.
    pub(super) fn flush(&mut self, level: Level, data: &mut Matrices<'_, T>, end: usize) {
        let (rows, width) = (self.factors.len(), data.width);
        exponentiate(level, &mut self.exponents, rows * width);
        for (index, factor) in self.factors.drain(..).enumerate() {
            for (output, &power) in
                data.output_row(end - rows + index).iter_mut().zip(&self.exponents[index * width..])
            {
                *output = T::narrow(power * factor);
            }
        }
    }
}
