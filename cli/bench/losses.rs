//! Times a fused loss, forward and backward, beside a plain copy of its logits.

use serde_json::json;

use super::{Bench, Row, Subject, median_times, time_calls};
use crate::error::ensure;
use crate::tensor::{Convert, with_element};
use crate::{DType, OpDesc, Registry, Result, Runtime, Tensor};

/// ArcFace's defaults.
const ANGLE_MARGIN: f64 = 0.5;
const SCALE: f64 = 64.0;
/// A loss reads, reads and writes its logits; a copy reads and writes them.
const COPIES_PER_LOSS: f64 = 1.5;

/// A cosine that every float dtype holds exactly.
fn logit(row: usize, class: usize) -> f64 {
    let bits = (row as u64 * 1_000_003 + class as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    f64::from(((bits ^ bits >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as i8) / 512.0
}

fn filled(dtype: DType, dims: [usize; 2], value: impl Fn(usize, usize) -> f64) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(dtype, &dims)?;
    with_element!(dtype, T => {
        for (row, elements) in tensor.view_mut().into_slice::<T>()?.chunks_mut(dims[1]).enumerate() {
            elements.iter_mut().enumerate().for_each(|(at, element)| *element = Convert::from_f64(value(row, at)));
        }
    });
    Ok(tensor)
}

fn first(runtime: &Runtime, tensor: &Tensor) -> Result<f64> {
    let head = runtime.download(tensor.view().partial(0, 1)?)?;
    with_element!(head.dtype(), T => Ok(Convert::to_f64(head.as_slice::<T>()?[0])))
}

/// The loss of row 0, whose label is the last class, and the gradient of its logit for `class`.
fn expected(has_margin: bool, classes: usize, class: usize) -> [f64; 2] {
    let scale = if has_margin { SCALE } else { 1.0 };
    let scaled = |class| match logit(0, class) {
        cosine if has_margin && class == classes - 1 => scale * (cosine.acos() + ANGLE_MARGIN).cos(),
        other => scale * other,
    };
    let log_sum = (0..classes).map(|class| scaled(class).exp()).sum::<f64>().ln();
    [log_sum - scaled(classes - 1), scale * (scaled(class) - log_sum).exp()]
}

pub(super) fn measure(runtime: &Runtime, bench: &Bench) -> Result<Row> {
    let (rows, shard, dtype) = (bench.rows.get(), bench.num_classes.unwrap_or(100_000) as usize, bench.dtype);
    ensure!(shard > 1, "a loss needs at least 2 classes on each rank");
    let (classes, own) = (shard * runtime.world()?.size(), shard * runtime.rank());
    let has_margin = bench.subject == Subject::MarginCrossEntropy;
    let name = if has_margin { "fused_margin_cross_entropy" } else { "fused_c_softmax_with_cross_entropy" };
    let forward = Registry::builtin().create(&OpDesc::new(name))?;
    let backward = Registry::builtin().create(&OpDesc::new(format!("{name}_grad")))?;

    let logits = runtime.upload(&filled(dtype, [rows, shard], |row, class| logit(row, own + class))?)?;
    let label = |row, _| (classes - 1 - row * 7919 % classes) as f64;
    let labels = runtime.upload(&filled(DType::I64, [rows, 1], label)?)?;
    let ones = runtime.upload(&filled(dtype, [rows, 1], |_, _| 1.0)?)?;
    let (mut log_sums, mut losses, mut gradient) =
        (runtime.upload(&ones)?, runtime.upload(&ones)?, runtime.upload(&ones)?);
    let mut step = |losses: &mut Tensor, gradient: &mut Tensor| {
        let call = forward.call(runtime).input("Logits", &logits).input("Label", &labels);
        call.output("LogSum", &mut log_sums).output("Loss", losses).run()?;
        let call = backward.call(runtime).input("Logits", &logits).input("Label", &labels);
        call.input("Loss@GRAD", &ones)
            .input("LogSum", &log_sums)
            .output("Logits@GRAD", gradient)
            .run()
            .map(drop)
    };

    step(&mut losses, &mut gradient)?;
    let found = [first(runtime, &losses)?, first(runtime, &gradient)?];
    for (found, expected) in found.into_iter().zip(expected(has_margin, classes, own)) {
        ensure!((found - expected).abs() <= 0.01 * expected + 1e-7, "wrong result: {found}, not {expected}");
    }

    let stream = runtime.calc_stream();
    let [time_us, copy_us] = median_times(runtime, |contestant, calls| {
        time_calls(calls, || match contestant {
            0 => step(&mut losses, &mut gradient),
            _ => stream.copy(logits.view(), gradient.view_mut()).and_then(|()| runtime.synchronize()),
        })
    })?;
    let share = COPIES_PER_LOSS * copy_us / time_us;
    Ok(Row {
        title: format!("{rows} x {shard} {dtype} ({:.0}% of a copy's bandwidth)", 100.0 * share),
        fields: json!({"dtype": dtype.name(), "rows": rows, "num_classes": shard, "share_of_copy": share}),
        time_us,
    })
}
