mod batch;

use ringops::{DType, ErrorKind, OpDesc, Tensor};

use self::batch::{Batch, Loss, loss_grad};
use crate::on_each_device;
use crate::support::*;

const SOFTMAX: Loss = Loss::Softmax { ignore_index: -100 };
const ARC_FACE: Loss = Loss::Margin { margins: [1.0, 0.5, 0.0], scale: 64.0 };
const COS_FACE: Loss = Loss::Margin { margins: [1.0, 0.0, 0.35], scale: 30.0 };
const SPHERE_FACE: Loss = Loss::Margin { margins: [1.35, 0.0, 0.0], scale: 64.0 };
const COMBINED: Loss = Loss::Margin { margins: [0.9, 0.4, 0.15], scale: 4.0 };
const LOSSES: [Loss; 5] = [SOFTMAX, ARC_FACE, COS_FACE, SPHERE_FACE, COMBINED];

/// The gap from 1 to the next number above it.
fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => ringops::f16::EPSILON.into(),
        DType::BF16 => ringops::bf16::EPSILON.into(),
        DType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    }
}

on_each_device! {
    fn match_the_reference_on_one_to_four_shards(place) {
        for shards in [&[77][..], &[40, 40], &[5, 131, 1], &[33, 0, 8, 70]] {
            on_ranks(place, shards.len(), |runtime| {
                for (index, loss) in LOSSES.into_iter().enumerate() {
                    for dtype in FLOATS {
                        let label_dtype = [DType::I32, DType::I64][(index + shards.len()) % 2];
                        Batch { label_dtype, ..Batch::new(loss, dtype, shards) }.check(runtime);
                    }
                }
            });
        }
    }

    fn long_rows_match_the_reference(place) {
        on_ranks(place, 2, |runtime| {
            Batch::new(SOFTMAX, DType::F32, &[70_001, 4096]).check(runtime);
            Batch::new(COMBINED, DType::BF16, &[8193, 20_000]).check(runtime);
        });
    }

    fn gradients_match_finite_differences(place) {
        const STEP: f64 = 1e-6;
        on_ranks(place, 2, |runtime| {
            for (loss, fused) in
                [SOFTMAX, ARC_FACE, COMBINED].into_iter().flat_map(|loss| [(loss, false), (loss, true)])
            {
                let batch = Batch::new(loss, DType::F64, &[3, 2]);
                let gradient = values(&batch.step(runtime, fused).unwrap().gradient);
                let own = batch.columns(runtime.rank());
                for column in 0..5 {
                    let [below, above] = [-STEP, STEP].map(|step| {
                        let mut moved = batch.clone();
                        moved.logits.iter_mut().for_each(|row| row[column] += step);
                        values(&moved.step(runtime, fused).unwrap().losses)
                    });
                    for row in (0..batch.labels.len()).filter(|_| own.contains(&column)) {
                        let wanted = loss_grad(row) * (above[row] - below[row]) / (2.0 * STEP);
                        let found = gradient[row * own.len() + column - own.start];
                        assert!(
                            (found - wanted).abs() < 1e-6,
                            "{loss:?} [{row}, {column}]: {found}, not {wanted}"
                        );
                    }
                }
            }
        });
    }

    fn ignored_rows_have_no_loss_and_no_gradient(place) {
        on_ranks(place, 2, |runtime| {
            for ignore_index in [-100, 0, 41] {
                let mut batch = Batch::new(Loss::Softmax { ignore_index }, DType::F32, &[37, 9]);
                batch.labels[1] = ignore_index;
                batch.check(runtime);

                // Padding may hold anything.
                batch.logits[1].fill(f64::NAN);
                for fused in [false, true] {
                    let step = batch.step(runtime, fused).unwrap();
                    let width = batch.shards[runtime.rank()];
                    assert_eq!(values(&step.losses)[1], 0.0);
                    assert_eq!(values(&step.gradient)[width..2 * width], vec![0.0; width]);
                }
            }
        });
    }

    fn large_and_masked_logits_match_the_reference(place) {
        on_ranks(place, 2, |runtime| {
            for dtype in FLOATS {
                let mut large = Batch::new(SOFTMAX, dtype, &[45, 19]);
                large.logits.iter_mut().flatten().for_each(|logit| *logit = 20.0 * *logit + 9000.0);
                large.check(runtime);

                for loss in [SOFTMAX, ARC_FACE] {
                    // Some rows lose a whole shard, and others scattered columns.
                    let mut masked = Batch::new(loss, dtype, &[45, 19]);
                    for (row, (logits, &label)) in masked.logits.iter_mut().zip(&masked.labels).enumerate() {
                        let hidden = |column: usize| [column >= 45, column % 3 == 1, column < 45][row % 3];
                        for column in (0..64).filter(|&column| hidden(column) && column as i64 != label) {
                            logits[column] = f64::NEG_INFINITY;
                        }
                    }
                    masked.check(runtime);
                }
                let mut impossible = Batch::new(SOFTMAX, dtype, &[45, 19]);
                impossible.logits[0][impossible.labels[0] as usize] = f64::NEG_INFINITY;
                impossible.check(runtime);
            }
        });
    }

    fn cosines_at_and_past_one_stay_finite(place) {
        on_ranks(place, 2, |runtime| {
            for (loss, dtype) in LOSSES[1..].iter().flat_map(|&loss| FLOATS.map(|dtype| (loss, dtype))) {
                let mut batch = Batch::new(loss, dtype, &[20, 13]);
                let beyond = 1.0 + epsilon(dtype);
                for (row, cosine) in [1.0, -1.0, beyond, -beyond].into_iter().enumerate() {
                    // A rival at 1 keeps the label's share small, and so its gradient large.
                    batch.logits[row][5] = beyond;
                    batch.logits[row][batch.labels[row] as usize] = cosine;
                }
                for fused in [false, true] {
                    let step = batch.step(runtime, fused).unwrap();
                    let gradient = values(&step.gradient);
                    assert!(
                        gradient.iter().all(|value| value.is_finite()),
                        "{loss:?} of {dtype}: {gradient:?}"
                    );
                    for (row, found) in values(&step.losses).into_iter().enumerate() {
                        let wanted = batch.expected(row).loss;
                        let close = (found - wanted).abs() <= 1e-4 + 2.0 * epsilon(dtype) * (wanted + 64.0);
                        assert!(close, "{loss:?} of {dtype}, row {row}: {found}, not {wanted}");
                    }
                }
            }
        });
    }

    fn leading_axes_flat_labels_and_empty_batches(place) {
        on_ranks(place, 2, |runtime| {
            let batch = Batch::new(SOFTMAX, DType::F32, &[6, 6]);
            let [logits, labels, _] = batch.inputs(runtime.rank());
            let step = batch.step(runtime, false).unwrap();
            let front = |whole: &Tensor, dims: &[usize]| tensor(whole.dtype(), dims, |at| values(whole)[at]);
            for rows in [&[2, 3][..], &[], &[0], &[3, 0]] {
                let (matrix, column) = ([rows, &[6]].concat(), [rows, &[1]].concat());
                let inputs = [("Logits", &front(&logits, &matrix)), ("Label", &front(&labels, rows))];
                let [softmax, losses] =
                    run_op(runtime, &batch.desc(false, ""), &inputs, ["Softmax", "Loss"]).unwrap();
                assert_same(&softmax, &front(&step.kept, &matrix));
                assert_same(&losses, &front(&step.losses, &column));
            }
            Batch { labels: vec![], logits: vec![], ..batch }.check(runtime);
        });
    }

    fn a_margin_on_one_rank_needs_no_ring_and_can_overwrite_its_logits(place) {
        on_bare_ranks(place, 1, |runtime| {
            let batch = Batch::new(ARC_FACE, DType::F64, &[9]);
            let [mut logits, labels, mut losses] =
                batch.inputs(0).map(|input| runtime.upload(&input).unwrap());
            let desc = OpDesc::new("margin_cross_entropy").attr("nranks", 1).attr("ring_id", 7);
            let op = ringops::Registry::builtin().create(&desc).unwrap();
            op.call(runtime)
                .in_place(&mut logits)
                .input("Label", &labels)
                .output("Loss", &mut losses)
                .run()
                .unwrap();
            let [softmax, losses] =
                [logits, losses].map(|output| values(&runtime.download(&output).unwrap()));
            for (row, softmax) in softmax.chunks(9).enumerate() {
                let expected = batch.expected(row);
                assert!((losses[row] - expected.loss).abs() < 1e-11, "row {row}");
                assert!(
                    softmax.iter().zip(expected.softmax).all(|(a, b)| (a - b).abs() < 1e-11),
                    "row {row}"
                );
            }
        });
    }

    fn bad_labels_are_named(place) {
        on_ranks(place, 1, |runtime| {
            for (loss, name) in
                [(SOFTMAX, "c_softmax_with_cross_entropy"), (ARC_FACE, "margin_cross_entropy")]
            {
                for (label, fused) in [(12, false), (-1, true), (i64::MIN, false), (1 << 40, true)] {
                    let mut batch = Batch::new(loss, DType::F32, &[12]);
                    batch.labels[2] = label;
                    let error = batch.step(runtime, fused).err().unwrap();
                    assert_mentions(
                        error,
                        &[&format!("{name} label {label} in row 2 is out of range"), "12 classes"],
                    );
                }
            }
        });
    }

    fn labels_that_differ_between_ranks_are_an_error(place) {
        on_ranks(place, 2, |runtime| {
            let mut batch = Batch::new(ARC_FACE, DType::F32, &[4, 5]);
            batch.labels[3] = runtime.rank() as i64;
            let error = batch.step(runtime, true).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Mismatch);
            assert_mentions(error, &["ranks 0 and 1", "row 3"]);
        });
    }
}

#[test]
fn a_label_past_the_last_shard_fails_on_every_rank() {
    on_ranks(ringops::Place::Cpu, 3, |runtime| {
        let mut batch = Batch::new(SOFTMAX, DType::F16, &[4, 9, 2]);
        batch.labels[0] = 15;
        assert_mentions(batch.step(runtime, false).err().unwrap(), &["label 15 in row 0", "15 classes"]);
    });
}

#[test]
fn bad_shapes_dtypes_and_attributes_are_refused() {
    on_ranks(ringops::Place::Cpu, 1, |runtime| {
        let zeros = |dtype, dims: &[usize]| Tensor::zeros(dtype, dims).unwrap();
        let (logits, labels) = (zeros(DType::F32, &[3, 4]), zeros(DType::I64, &[3]));
        let margin = || OpDesc::new("margin_cross_entropy");
        let forward = |desc, logits, labels| {
            run_op(runtime, &desc, &[("Logits", logits), ("Label", labels)], ["Softmax", "Loss"]).unwrap_err()
        };
        let (scalar, wide) = (zeros(DType::F32, &[]), zeros(DType::I32, &[3, 2]));
        assert_mentions(forward(margin(), &labels, &labels), &["Logits", "int64", "float32"]);
        assert_mentions(forward(margin(), &logits, &logits), &["Label", "float32", "int32"]);
        assert_mentions(forward(margin(), &scalar, &labels), &["no axis of classes"]);
        assert_mentions(forward(margin(), &logits, &wide), &["Label", "[3, 2]", "[3, 1]"]);
        assert_mentions(forward(margin().attr("scale", f64::NAN), &logits, &labels), &["`scale` is NaN"]);
        assert_mentions(forward(margin().attr("nranks", 2), &logits, &labels), &["`nranks` is 2"]);

        let backward = |softmax, loss_grad| {
            let inputs =
                [("Logits", &logits), ("Label", &labels), ("Softmax", softmax), ("Loss@GRAD", loss_grad)];
            run_op(runtime, &OpDesc::new("margin_cross_entropy_grad"), &inputs, ["Logits@GRAD"]).unwrap_err()
        };
        let column = zeros(DType::F32, &[3, 1]);
        assert_mentions(backward(&column, &column), &["Logits is", "[3, 4]", "Softmax is", "[3, 1]"]);
        assert_mentions(backward(&logits, &scalar), &["Loss@GRAD", "[3, 1]"]);
    });
}
