//! A batch over all shards: what the operators make of it, and what they should, in plain `f64`.

use std::ops::Range;

use ringops::{DType, OpDesc, Result, Runtime, Tensor};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
pub enum Loss {
    Softmax { ignore_index: i64 },
    Margin { margins: [f64; 3], scale: f64 },
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub loss: Loss,
    pub dtype: DType,
    pub label_dtype: DType,
    /// Each rank's classes.
    pub shards: Vec<usize>,
    pub labels: Vec<i64>,
    /// Rows of all ranks' columns. They are rounded to `dtype` when used.
    pub logits: Vec<Vec<f64>>,
}

/// One rank's results.
pub struct Step {
    pub losses: Tensor,
    /// Softmax or LogSum.
    pub kept: Tensor,
    pub gradient: Tensor,
}

/// One row's results over all columns.
pub struct Expected {
    pub loss: f64,
    pub log_sum: f64,
    pub softmax: Vec<f64>,
    pub gradient: Vec<f64>,
    /// What the label's column multiplies `softmax - 1` by.
    pub label_weight: f64,
}

/// Exact in every dtype, and of either sign.
pub fn loss_grad(row: usize) -> f64 {
    [1.0, -0.5, 0.75, 0.25][row % 4]
}

impl Batch {
    /// Random cosines. The labels name the first and last class of each shard, then random ones.
    pub fn new(loss: Loss, dtype: DType, shards: &[usize]) -> Self {
        let total = shards.iter().sum();
        let mut batch = Self {
            loss,
            dtype,
            label_dtype: DType::I64,
            shards: shards.to_vec(),
            labels: vec![],
            logits: vec![],
        };
        let owned = (0..shards.len()).map(|rank| batch.columns(rank)).filter(|columns| !columns.is_empty());
        let random = (0..3).map(|row| (noise(total, row) * total as f64) as usize);
        let labels = owned.flat_map(|columns| [columns.start, columns.end - 1]).chain(random);
        batch.labels = labels.map(|label| label as i64).collect();
        let row = |row| (0..total).map(|column| 1.8 * noise(row, column) - 0.9).collect();
        batch.logits = (0..batch.labels.len()).map(row).collect();
        batch
    }

    pub fn columns(&self, rank: usize) -> Range<usize> {
        let start = self.shards[..rank].iter().sum();
        start..start + self.shards[rank]
    }

    pub fn desc(&self, fused: bool, suffix: &str) -> OpDesc {
        let prefix = if fused { "fused_" } else { "" };
        match self.loss {
            Loss::Softmax { ignore_index } => {
                OpDesc::new(format!("{prefix}c_softmax_with_cross_entropy{suffix}"))
                    .attr("ignore_index", ignore_index)
            }
            Loss::Margin { margins, scale } => OpDesc::new(format!("{prefix}margin_cross_entropy{suffix}"))
                .attr("margin1", margins[0])
                .attr("margin2", margins[1])
                .attr("margin3", margins[2])
                .attr("scale", scale),
        }
    }

    /// A rank's Logits, Label and Loss@GRAD.
    pub fn inputs(&self, rank: usize) -> [Tensor; 3] {
        let (rows, columns) = (self.labels.len(), self.columns(rank));
        let width = columns.len();
        [
            tensor(self.dtype, &[rows, width], |at| self.logits[at / width][columns.start + at % width]),
            tensor(self.label_dtype, &[rows, 1], |row| self.labels[row] as f64),
            tensor(self.dtype, &[rows, 1], loss_grad),
        ]
    }

    /// Runs both passes. The gradient must come out the same in place.
    pub fn step(&self, runtime: &Runtime, fused: bool) -> Result<Step> {
        let [logits, labels, loss_grad] = self.inputs(runtime.rank());
        let outputs = [if fused { "LogSum" } else { "Softmax" }, "Loss"];
        let [kept, losses] =
            run_op(runtime, &self.desc(fused, ""), &[("Logits", &logits), ("Label", &labels)], outputs)?;

        // The one that can be overwritten comes first.
        let mut inputs = match (fused, self.loss) {
            (true, _) => vec![("Logits", &logits), ("LogSum", &kept)],
            (false, Loss::Margin { .. }) => vec![("Softmax", &kept), ("Logits", &logits)],
            (false, Loss::Softmax { .. }) => vec![("Softmax", &kept)],
        };
        inputs.extend([("Label", &labels), ("Loss@GRAD", &loss_grad)]);
        let desc = self.desc(fused, "_grad");
        let [gradient] = run_op(runtime, &desc, &inputs, ["Logits@GRAD"])?;
        assert_same(&run_in_place(runtime, &desc, inputs[0].1, &inputs[1..])?, &gradient);
        Ok(Step { losses, kept, gradient })
    }

    pub fn expected(&self, row: usize) -> Expected {
        let x = values(&tensor(self.dtype, &[self.logits[row].len()], |column| self.logits[row][column]));
        let (mut z, mut slope) = (x.clone(), 1.0);
        let (label, scale) = match self.loss {
            Loss::Softmax { ignore_index } if self.labels[row] == ignore_index => (None, 1.0),
            Loss::Softmax { .. } => (Some(self.labels[row] as usize), 1.0),
            Loss::Margin { margins: [m1, m2, m3], scale } => {
                let label = self.labels[row] as usize;
                let angle = x[label].clamp(-1.0, 1.0).acos();
                z[label] = (m1 * angle + m2).cos() - m3;
                slope = m1 * (m1 * angle + m2).sin() / angle.sin();
                (Some(label), scale)
            }
        };
        z.iter_mut().for_each(|z| *z *= scale);
        let max = z.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let log_sum = max + z.iter().map(|z| (z - max).exp()).sum::<f64>().ln();
        let softmax: Vec<f64> = z.iter().map(|z| (z - log_sum).exp()).collect();
        let weight = loss_grad(row) * scale;
        let derivative = |(column, share): (usize, &f64)| match label {
            None => 0.0,
            Some(label) if label == column => (share - 1.0) * weight * slope,
            Some(_) => share * weight,
        };
        let gradient = softmax.iter().enumerate().map(derivative).collect();
        let loss = label.map_or(0.0, |label| log_sum - z[label]);
        Expected { loss, log_sum, softmax, gradient, label_weight: weight * slope }
    }

    /// The relative error of a stored element, and the absolute error of a scaled logit.
    pub fn precision(&self) -> (f64, f64) {
        match self.dtype {
            DType::F16 => (1e-3, 2e-5),
            DType::BF16 => (8e-3, 2e-5),
            DType::F32 => (1e-6, 2e-5),
            _ => (1e-15, 1e-11),
        }
    }

    /// Compares the plain and the fused form with [`Self::expected`].
    pub fn check(&self, runtime: &Runtime) {
        let (stored, computed) = self.precision();
        let least = if self.dtype == DType::F16 { 1e-7 } else { 1e-29 };
        let columns = self.columns(runtime.rank());
        for fused in [false, true] {
            let Self { loss, dtype, shards, .. } = self;
            let name =
                format!("{loss:?} of {dtype} over {shards:?}, fused: {fused}, rank {}", runtime.rank());
            let step = self.step(runtime, fused).unwrap_or_else(|error| panic!("{name}: {error}"));
            assert_eq!(step.losses.dims(), [self.labels.len(), 1], "{name}");
            assert_same_on_every_rank(runtime, &step.losses);
            let [losses, kept, gradient] = [&step.losses, &step.kept, &step.gradient].map(values);
            for (row, &label) in self.labels.iter().enumerate() {
                let near = |what: &str, column: usize, found: f64, wanted: f64, slack: f64| {
                    let allowed = (stored + computed) * wanted.abs() + slack;
                    let close =
                        if wanted.is_finite() { (found - wanted).abs() <= allowed } else { found == wanted };
                    assert!(close, "{name}: {what} [{row}, {column}] is {found}, not {wanted}");
                };
                let expected = self.expected(row);
                near("Loss", 0, losses[row], expected.loss, computed);
                if fused {
                    near("LogSum", 0, kept[row], expected.log_sum, computed);
                }
                for (column, at) in columns.clone().zip(row * columns.len()..) {
                    if !fused {
                        near("Softmax", column, kept[at], expected.softmax[column], least);
                    }
                    // In the label's column, the softmax's own rounding outlasts subtracting 1.
                    let cancelled = if column as i64 == label { expected.label_weight.abs() } else { 0.0 };
                    let slack = 64.0 * least + (stored + computed) * cancelled;
                    near("Logits@GRAD", column, gradient[at], expected.gradient[column], slack);
                }
            }
        }
    }
}

fn assert_same_on_every_rank(runtime: &Runtime, own: &Tensor) {
    let [largest] = run_op(runtime, &OpDesc::new("c_allreduce_max"), &[("X", own)], ["Out"]).unwrap();
    assert_same(own, &largest);
}
