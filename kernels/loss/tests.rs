//! What the operators' tests cannot reach: unaligned views, and matrices too large to download.

use std::sync::Arc;

use super::*;
use crate::device::AllocatorKind;
use crate::device::cuda::CudaDevice;
use crate::kernels::random::{self, Distribution};
use crate::tensor::{Convert, Tensor, TensorSpec, with_element};

const ARC_FACE: Loss =
    Loss::Margin(Margin { angle_factor: 1.0, angle_offset: 0.5, cosine_offset: 0.0, scale: 8.0 });
const LOSSES: [Loss; 2] = [ARC_FACE, Loss::Softmax { ignore_index: 0 }];
const COSINES: Distribution = Distribution::Uniform { min: -0.9, max: 0.9 };

fn gpu() -> Stream {
    Stream::calc(Place::Cuda(0), Arc::new(CudaDevice::open(0).unwrap()))
}

fn allocate(stream: &Stream, dtype: DType, numel: usize) -> Result<Tensor> {
    Tensor::allocate(&stream.allocator(AllocatorKind::Device), TensorSpec::sized(dtype, &[numel])?)
}

/// The last `count` elements.
fn download(stream: &Stream, view: &TensorView<'_>, count: usize) -> Result<Vec<f64>> {
    let mut host = Tensor::zeros(view.dtype(), &[count])?;
    stream.copy(view.partial(view.numel() - count, count)?, host.view_mut())?;
    with_element!(view.dtype(), T => Ok(host.as_slice::<T>()?.iter().map(|value| value.to_f64()).collect()))
}

/// A batch on one rank. Its last `SHOWN` rows are compared.
struct Batch<'a> {
    stream: &'a Stream,
    loss: Loss,
    fused: bool,
    classes: usize,
    labels: TensorView<'a>,
    loss_grad: TensorView<'a>,
    logits: TensorView<'a>,
}

const SHOWN: usize = 8;

impl Batch<'_> {
    /// The losses and the gradient, which is written `offset` elements into its buffer.
    fn run(&self, offset: usize) -> Result<[Vec<f64>; 2]> {
        let Self { stream, loss, classes, labels, loss_grad, logits, .. } = *self;
        let (dtype, rows) = (logits.dtype(), labels.numel());
        let shard = Shard { loss, extras: None, dtype, classes, labels, rank: 0, class_counts: None };
        let mut scratch = allocate(stream, DType::U8, scratch_bytes(stream.place(), dtype, rows, classes))?;
        let mut summaries = allocate(stream, DType::I64, rows * Summary::WORDS)?;
        let (mut losses, mut log_sums) =
            (allocate(stream, dtype, rows)?, allocate(stream, DType::F64, rows)?);
        let mut buffer = allocate(stream, dtype, offset + logits.numel())?;
        let mut output = buffer.view_mut().partial(offset, logits.numel())?;

        shard.summarise(stream, logits, summaries.view_mut(), scratch.view_mut())?;
        let keep = match self.fused {
            true => Keep::LogSums(log_sums.view_mut()),
            false => Keep::Softmax((logits, output.reborrow()).into()),
        };
        shard.finish(stream, summaries.view(), losses.view_mut(), keep, scratch.view_mut())?;
        let (kept, data) = match self.fused {
            true => (Kept::LogSums(log_sums.view()), (logits, output.reborrow()).into()),
            false => (Kept::Softmax { logits: Some(logits) }, output.reborrow().into()),
        };
        shard.gradient(stream, kept, loss_grad, data, scratch.view_mut())?;
        Ok([download(stream, &losses.view(), SHOWN)?, download(stream, output.view(), SHOWN * classes)?])
    }
}

/// Labels, loss gradients, and logits after `offset` other elements: the same on any place.
fn draw(stream: &Stream, dtype: DType, rows: usize, classes: usize, offset: usize) -> Result<[Tensor; 3]> {
    let mut labels = allocate(stream, DType::I64, rows)?;
    let mut loss_grad = allocate(stream, dtype, rows)?;
    let mut logits = allocate(stream, dtype, offset + rows * classes)?;
    random::fill(
        stream,
        Distribution::Integers { low: 0, high: classes as i64 },
        Some(1),
        labels.view_mut(),
    )?;
    random::fill(stream, Distribution::Uniform { min: 50.0, max: 100.0 }, Some(2), loss_grad.view_mut())?;
    random::fill(stream, COSINES, Some(3), logits.view_mut().partial(offset, rows * classes)?)?;
    Ok([labels, loss_grad, logits])
}

fn forms() -> impl Iterator<Item = (Loss, bool)> {
    LOSSES.into_iter().flat_map(|loss| [(loss, true), (loss, false)])
}

fn assert_close(name: &str, found: &[Vec<f64>; 2], wanted: &[Vec<f64>; 2], relative: f64, absolute: f64) {
    for (what, (found, wanted)) in ["loss", "gradient"].into_iter().zip(found.iter().zip(wanted)) {
        let close = |found: f64, wanted: f64| (found - wanted).abs() <= relative * wanted.abs() + absolute;
        let difference = found.iter().zip(wanted).enumerate().find(|&(_, (&a, &b))| !close(a, b));
        assert_eq!(difference, None, "{name}: the {what}, as (index, (found, wanted))");
    }
}

/// Compares views at several offsets on `stream` with aligned ones on the CPU.
fn check_offsets(stream: &Stream, widths: &[usize]) -> Result<()> {
    let tolerances = [
        (DType::F16, 3e-3, 1e-4),
        (DType::BF16, 2e-2, 0.0),
        (DType::F32, 1e-4, 0.0),
        (DType::F64, 1e-11, 0.0),
    ];
    for (dtype, relative, absolute) in tolerances {
        for (&classes, (loss, fused)) in
            widths.iter().flat_map(|width| forms().map(move |form| (width, form)))
        {
            let run = |stream, input_offset, output_offset| {
                let [labels, loss_grad, logits] = draw(stream, dtype, SHOWN, classes, input_offset)?;
                let (labels, loss_grad) = (labels.view(), loss_grad.view());
                let logits = logits.view().partial(input_offset, SHOWN * classes)?;
                Batch { stream, loss, fused, classes, labels, loss_grad, logits }.run(output_offset)
            };
            let cpu = Stream::cpu();
            let wanted = run(&cpu, 0, 0)?;
            for (input, output) in [(0, 0), (3, 3), (1, 2)] {
                let name = format!("{loss:?}, fused: {fused}, {classes} of {dtype} at {input} and {output}");
                assert_close(&name, &run(stream, input, output)?, &wanted, relative, absolute);
            }
        }
    }
    Ok(())
}

#[test]
fn alignment_does_not_matter() -> Result<()> {
    check_offsets(&Stream::cpu(), &[37, 1031])
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_equals_cpu_at_any_alignment() -> Result<()> {
    check_offsets(&gpu(), &[37, 64, 1031, 8192, 8193, 300_007])
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_rows_past_two_to_the_31_elements_equal_the_same_rows_alone() -> Result<()> {
    // The earlier rows are a multiple of 64, so that the last ones are aligned as they are alone.
    const EARLIER: usize = 2176;
    const CLASSES: usize = 1_000_003;
    const { assert!(EARLIER * CLASSES > 1 << 31) };
    let stream = &gpu();
    let whole = draw(stream, DType::BF16, EARLIER + SHOWN, CLASSES, 0)?;
    let mut alone = draw(stream, DType::BF16, SHOWN, CLASSES, 0)?;
    for (whole, alone) in whole.iter().zip(&mut alone) {
        let count = alone.view().numel();
        stream.copy(whole.view().partial(whole.view().numel() - count, count)?, alone.view_mut())?;
    }
    for (loss, fused) in forms() {
        let run = |tensors: &[Tensor; 3]| {
            let [labels, loss_grad, logits] = tensors.each_ref().map(Tensor::view);
            Batch { stream, loss, fused, classes: CLASSES, labels, loss_grad, logits }.run(0)
        };
        let wanted = run(&alone)?;
        assert!(wanted[0].iter().all(|&loss| loss > 5.0), "the losses are {:?}", wanted[0]);
        assert_close(&format!("{loss:?}, fused: {fused}"), &run(&whole)?, &wanted, 0.0, 0.0);
    }
    Ok(())
}
