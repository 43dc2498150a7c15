//! The sharded losses on the host. The label's column is handled here, once for each row and in
//! `f64`; the other columns go through [`passes`].
//!
//! Each function needs the checks of its namesake in `kernels::loss`, and a level that this
//! processor runs.

mod extended;
mod passes;
mod short_rows;

use self::passes::{Map, Mass, SHORT_ROW, scan, write};
use super::Level;
use super::number::with_float;
use super::simd::Float;
use crate::error::Result;
use crate::kernels::arguments::loss::{Keep, Kept, Loss, Margin, Shard, Summary, Upstream, largest_cosine};
use crate::tensor::{Convert, DType, InOut, TensorView, TensorViewMut};

/// Where a row's label lies.
#[derive(Clone, Copy, PartialEq)]
enum Column {
    Here(usize),
    Elsewhere,
    Ignored,
}

enum Labels<'a> {
    Narrow(&'a [i32]),
    Wide(&'a [i64]),
}

/// Finds labels among this rank's classes.
struct Locator<'a> {
    loss: Loss,
    labels: Labels<'a>,
    own: std::ops::Range<i64>,
    total: i64,
}

impl<'a> Locator<'a> {
    fn new(shard: &Shard<'a>) -> Result<Self> {
        let labels = match shard.labels.dtype() {
            DType::I32 => Labels::Narrow(shard.labels.as_slice()?),
            _ => Labels::Wide(shard.labels.as_slice()?),
        };
        let alone = [shard.classes as i64];
        let counts = shard.class_counts.map_or(Ok(&alone[..]), |counts| counts.as_slice())?;
        let sum = |counts: &[i64]| counts.iter().copied().fold(0, i64::saturating_add);
        let start = sum(&counts[..shard.rank]);
        Ok(Self { loss: shard.loss, labels, own: start..start.saturating_add(alone[0]), total: sum(counts) })
    }

    fn label(&self, row: usize) -> i64 {
        match self.labels {
            Labels::Narrow(labels) => labels[row].into(),
            Labels::Wide(labels) => labels[row],
        }
    }

    #[inline(always)]
    fn column(&self, row: usize) -> Result<Column> {
        match self.label(row) {
            label if Some(label) == self.loss.ignored_label() => Ok(Column::Ignored),
            label if self.own.contains(&label) => Ok(Column::Here((label - self.own.start) as usize)),
            label if (0..self.total).contains(&label) => Ok(Column::Elsewhere),
            label => Err(self.loss.bad_label()([label, row as i64, self.total])),
        }
    }
}

impl Margin {
    fn bends(&self, cosine: f64) -> bool {
        (self.angle_factor != 1.0 || self.angle_offset != 0.0) && cosine.is_finite()
    }

    fn angle(&self, cosine: f64) -> f64 {
        self.angle_factor * cosine.acos() + self.angle_offset
    }

    /// The scaled logit of the label's column. It is rounded as the other columns' are, because
    /// it may become the shift that they are compared with.
    fn target<T: Float>(&self, cosine: T) -> f64 {
        let cosine = cosine.to_f64();
        let bent = if self.bends(cosine) { self.angle(cosine.clamp(-1.0, 1.0)).cos() } else { cosine };
        T::Wide::from_f64((bent - self.cosine_offset) * self.scale).to_f64()
    }

    /// The derivative of the target, without the scale.
    fn slope<T: Float>(&self, cosine: T) -> f64 {
        if !self.bends(cosine.to_f64()) {
            return 1.0;
        }
        let limit = largest_cosine(T::DTYPE);
        let cosine = cosine.to_f64().clamp(-limit, limit);
        self.angle_factor * self.angle(cosine).sin() / ((1.0 - cosine) * (1.0 + cosine)).sqrt()
    }
}

fn read(floats: &TensorView<'_>, index: usize) -> Result<f64> {
    with_float!(floats.dtype(), L => Ok(floats.as_slice::<L>()?[index].to_f64()))
}

#[inline(always)]
fn store(floats: &mut TensorViewMut<'_>, index: usize, value: f64) -> Result<()> {
    with_float!(floats.view().dtype(), L => floats.reborrow().into_slice()?[index] = <L as Convert>::from_f64(value));
    Ok(())
}

impl Upstream<'_> {
    /// The gradient of a row's loss.
    #[inline(always)]
    fn weight(&self, row: usize) -> Result<f64> {
        let weight = read(&self.losses, row * self.stride())?;
        self.divisor.map_or(Ok(weight), |divisor| Ok(weight / read(&divisor, 0)?))
    }
}

/// The input, unless it is the output, and the output, as rows of `width` elements.
struct Matrices<'a, T> {
    input: Option<&'a [T]>,
    output: &'a mut [T],
    width: usize,
}

impl<'a, T: Float> Matrices<'a, T> {
    fn new(data: InOut<'a>, width: usize) -> Result<Self> {
        let (input, output) = data.split();
        Ok(Self {
            input: input.map(|input| input.as_slice()).transpose()?,
            output: output.into_slice()?,
            width,
        })
    }

    fn input_at(&self, row: usize, column: usize) -> T {
        self.input.unwrap_or(self.output)[row * self.width + column]
    }

    fn output_row(&mut self, row: usize) -> &mut [T] {
        &mut self.output[row * self.width..][..self.width]
    }

    /// Maps a row, except that `label` gives one column's value.
    #[inline(always)]
    fn write_row(&mut self, level: Level, row: usize, map: Map, label: Option<(usize, f64)>) {
        let input = self.input.map(|input| &input[row * self.width..][..self.width]);
        let output = self.output_row(row);
        write(level, map, input, output);
        if let Some((column, value)) = label {
            output[column] = T::from_f64(value);
        }
    }
}

pub(in crate::kernels) fn summarise(
    level: Level,
    shard: &Shard<'_>,
    logits: TensorView<'_>,
    summaries: TensorViewMut<'_>,
) -> Result<()> {
    if let Some(extras) = shard.extras {
        return with_float!(shard.dtype, T => extended::summarise::<T>(shard, extras, logits, summaries));
    }
    let (locator, margin) = (Locator::new(shard)?, shard.loss.margin());
    let summaries: &mut [Summary] = bytemuck::cast_slice_mut(summaries.into_slice::<i64>()?);
    if (1..SHORT_ROW).contains(&shard.classes) {
        return with_float!(shard.dtype, T => {
            short_rows::summarise::<T>(level, &locator, shard.classes, logits.as_slice()?, summaries)
        });
    }
    for (row, summary) in summaries.iter_mut().enumerate() {
        let (mass, target) = with_float!(shard.dtype, T => {
            let logits = &logits.as_slice::<T>()?[row * shard.classes..][..shard.classes];
            match locator.column(row)? {
                Column::Here(column) => {
                    let target = margin.target(logits[column]);
                    let before = scan(level, &logits[..column], margin.scale);
                    let after = scan(level, &logits[column + 1..], margin.scale);
                    (before.merge(after).merge(Mass { max: target, sum: 1.0 }), target)
                }
                Column::Elsewhere | Column::Ignored => (scan(level, logits, margin.scale), 0.0),
            }
        });
        *summary = Summary { max: mass.max, sum: mass.sum, target, label: locator.label(row) };
    }
    Ok(())
}

pub(in crate::kernels) fn finish(
    level: Level,
    shard: &Shard<'_>,
    summaries: TensorView<'_>,
    losses: TensorViewMut<'_>,
    keep: Keep<'_>,
) -> Result<()> {
    let summaries = summaries.as_slice::<i64>()?;
    match (shard.extras, keep) {
        (Some(extras), Keep::LogSums(kept)) => {
            extended::finish(shard, extras, bytemuck::cast_slice(summaries), losses, kept)
        }
        (_, keep) => {
            with_float!(shard.dtype, T => finish_as::<T>(level, shard, bytemuck::cast_slice(summaries), losses, keep))
        }
    }
}

/// The mass and the target of a row over all ranks.
#[inline(always)]
fn combine(shard: &Shard<'_>, summaries: &[Summary], row: usize) -> Result<(Mass, f64)> {
    if summaries.len() == shard.rows() {
        let Summary { max, sum, target, .. } = summaries[row];
        return Ok((Mass { max, sum }, target));
    }
    let (mut mass, mut target) = (Mass::NONE, 0.0);
    for (rank, part) in summaries[row..].iter().step_by(shard.rows()).enumerate() {
        if part.label != summaries[row].label {
            return Err(shard.loss.labels_differ()([row as i64, rank as i64, 0]));
        }
        mass = mass.merge(Mass { max: part.max, sum: part.sum });
        target += part.target;
    }
    Ok((mass, target))
}

fn finish_as<T: Float>(
    level: Level,
    shard: &Shard<'_>,
    summaries: &[Summary],
    mut losses: TensorViewMut<'_>,
    keep: Keep<'_>,
) -> Result<()> {
    let locator = Locator::new(shard)?;
    let (mut log_sums, mut softmax) = match keep {
        Keep::LogSums(log_sums) => (Some(log_sums.into_slice::<f64>()?), None),
        Keep::Softmax(data) => (None, Some(Matrices::<T>::new(data, shard.classes)?)),
    };
    let mut short = (1..SHORT_ROW).contains(&shard.classes).then(short_rows::Softmax::<T>::new);
    for row in 0..shard.rows() {
        let (Mass { max, sum }, target) = combine(shard, summaries, row)?;
        let column = locator.column(row)?;
        let loss = if column == Column::Ignored { 0.0 } else { sum.ln() - (target - max) };
        store(&mut losses, row, loss)?;
        if let Some(log_sums) = &mut log_sums {
            log_sums[row] = max + sum.ln();
        }
        if let (Some(softmax), Some(short)) = (&mut softmax, &mut short) {
            short.add(softmax, row, shard.loss.margin().scale, Mass { max, sum }, (column, target));
            if short.is_full(softmax) || row + 1 == shard.rows() {
                short.flush(level, softmax, row + 1);
            }
        } else if let Some(softmax) = &mut softmax {
            let map = Map::Exponentiate { scale: shard.loss.margin().scale, shift: max, factor: 1.0 / sum };
            let label = match column {
                Column::Here(column) => Some((column, (target - max).exp() / sum)),
                Column::Elsewhere | Column::Ignored => None,
            };
            softmax.write_row(level, row, map, label);
        }
    }
    Ok(())
}

pub(in crate::kernels) fn reduce(
    shard: &Shard<'_>,
    losses: TensorView<'_>,
    mean: bool,
    mut total: TensorViewMut<'_>,
    mut divisor: TensorViewMut<'_>,
) -> Result<()> {
    let locator = Locator::new(shard)?;
    let counts = |&row: &usize| Some(locator.label(row)) != shard.loss.ignored_label();
    let count = if mean { (0..shard.rows()).filter(counts).count() as f64 } else { 1.0 };
    store(&mut divisor, 0, count)?;
    store(&mut total, 0, losses.as_slice::<f64>()?.iter().fold(0.0, |sum, loss| sum + loss) / count)
}

pub(in crate::kernels) fn train(
    shard: &Shard<'_>,
    upstream: Upstream<'_>,
    logits: TensorViewMut<'_>,
    losses: TensorViewMut<'_>,
    mut log_sums: TensorViewMut<'_>,
) -> Result<()> {
    let (level, mut summaries) = (Level::detect(), vec![0i64; shard.summary_words()]);
    summarise(level, shard, *logits.view(), summaries.as_mut_slice().into())?;
    finish(level, shard, summaries.as_slice().into(), losses, Keep::LogSums(log_sums.reborrow()))?;
    gradient(level, shard, Kept::LogSums(*log_sums.view()), upstream, logits.into())
}

pub(in crate::kernels) fn rescale(factor: TensorView<'_>, values: TensorViewMut<'_>) -> Result<()> {
    let factor = read(&factor, 0)?;
    if factor != 1.0 {
        let map = Map::Multiply { factor };
        with_float!(values.view().dtype(), T => write::<T>(Level::detect(), map, None, values.into_slice()?));
    }
    Ok(())
}

pub(in crate::kernels) fn gradient(
    level: Level,
    shard: &Shard<'_>,
    kept: Kept<'_>,
    upstream: Upstream<'_>,
    data: InOut<'_>,
) -> Result<()> {
    with_float!(shard.dtype, T => {
        let data = Matrices::<T>::new(data, shard.classes)?;
        match (shard.extras, kept) {
            (Some(extras), Kept::LogSums(kept)) => extended::gradient(shard, extras, kept, upstream, data),
            _ => gradient_as(level, shard, kept, upstream, data),
        }
    })
}

fn gradient_as<T: Float>(
    level: Level,
    shard: &Shard<'_>,
    kept: Kept<'_>,
    upstream: Upstream<'_>,
    mut data: Matrices<'_, T>,
) -> Result<()> {
    let (locator, margin) = (Locator::new(shard)?, shard.loss.margin());
    let (log_sums, logits) = match kept {
        Kept::LogSums(log_sums) => (Some(log_sums.as_slice::<f64>()?), None),
        Kept::Softmax { logits } => (None, logits.map(|logits| logits.as_slice::<T>()).transpose()?),
    };
    for row in 0..shard.rows() {
        let weight = upstream.weight(row)? * margin.scale;
        let log_sum = log_sums.map(|log_sums| log_sums[row]);
        let label = match locator.column(row)? {
            Column::Ignored => {
                data.output_row(row).fill(T::zeroed());
                continue;
            }
            Column::Elsewhere => None,
            Column::Here(column) => {
                let input = data.input_at(row, column);
                let (share, slope) = match (log_sum, logits) {
                    (Some(log_sum), _) => ((margin.target(input) - log_sum).exp(), margin.slope(input)),
                    (None, Some(logits)) => {
                        (input.to_f64(), margin.slope(logits[row * shard.classes + column]))
                    }
                    (None, None) => (input.to_f64(), 1.0),
                };
                Some((column, (share - 1.0) * weight * slope))
            }
        };
        let map = log_sum.map_or(Map::Multiply { factor: weight }, |log_sum| {
            // What the shift loses in rounding goes into the factor.
            let shift = T::Wide::from_f64(log_sum).to_f64();
            Map::Exponentiate { scale: margin.scale, shift, factor: weight * (shift - log_sum).exp() }
        });
        data.write_row(level, row, map, label);
    }
    Ok(())
}
