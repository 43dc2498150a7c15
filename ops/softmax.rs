//! Softmax and cross entropy over classes that one rank has all of. The kernels are the sharded losses'.

use super::arithmetic::{combine, negate};
use super::axes::resolve;
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::device::Stream;
use crate::error::{Result, ensure};
use crate::kernels::broadcast::{Binary, spread};
use crate::kernels::elementwise::fill;
use crate::kernels::functions::{self, Function};
use crate::kernels::loss::{Keep, Kept, Loss, Shard, Summary, scratch_bytes};
use crate::kernels::sums::{self, Total, sum_scratch};
use crate::tensor::{DType, InOut, Shape, TensorSpec, TensorView, TensorViewMut};

/// Logits, or Softmax in the gradient.
const MATRIX: usize = 0;
const LABEL: usize = 1;
const LOSS_GRAD: usize = 2;
const LOSS: usize = 1;

pub(super) fn defs() -> Vec<OpDef> {
    let loss = |def: OpDef| {
        let def = def.attr("soft_label", false).attr("ignore_index", -100);
        def.attr("use_softmax", true).attr("numeric_stable_mode", true).in_place(MATRIX, 0)
    };
    let summary = "Softmax along the last axis, and its cross entropy with Label";
    let backward = |attrs: &Attrs<'_>| CrossEntropy::new(attrs).map(CrossEntropyGrad);
    let defs = [
        OpDef::new("softmax", "Softmax along the last axis", |attrs| attrs.int("axis").map(Softmax))
            .inputs(&["X"])
            .outputs(&["Out"])
            .in_place(0, 0),
        OpDef::new("softmax_grad", "Its gradient", |attrs| attrs.int("axis").map(SoftmaxGrad))
            .inputs(&["Out", "Out@GRAD"])
            .outputs(&["X@GRAD"]),
        OpDef::new("log_softmax", "The logarithm of softmax", |attrs| attrs.int("axis").map(LogSoftmax))
            .inputs(&["X"])
            .outputs(&["Out"])
            .in_place(0, 0),
        OpDef::new("log_softmax_grad", "Its gradient", |attrs| attrs.int("axis").map(LogSoftmaxGrad))
            .inputs(&["Out", "Out@GRAD"])
            .outputs(&["X@GRAD"]),
        loss(OpDef::new("softmax_with_cross_entropy", summary, CrossEntropy::new))
            .inputs(&["Logits", "Label"])
            .outputs(&["Softmax", "Loss"]),
        loss(OpDef::new("softmax_with_cross_entropy_grad", "Its gradient", backward))
            .inputs(&["Softmax", "Label", "Loss@GRAD"])
            .outputs(&["Logits@GRAD"]),
    ];
    defs.map(|def| def.computes().attr("axis", -1)).into()
}

/// The first input, whose last axis must be `axis`.
fn matrix(cx: &Inference<'_>, axis: i64) -> Result<TensorSpec> {
    let matrix = cx.float_input(MATRIX)?;
    let rank = matrix.shape.dims().len();
    let is_last = resolve("axis", axis, rank, &matrix)? + 1 == rank;
    ensure!(is_last, "attribute `axis` is {axis}, but only the last axis of {matrix} is supported");
    Ok(matrix)
}

/// The shape of one number for each row, with a last axis of 1.
fn per_row(matrix: &TensorSpec) -> Result<Shape> {
    matrix.shape.with_dim(matrix.shape.dims().len() - 1, 1)
}

fn shard<'a>(matrix: &TensorView<'_>, labels: TensorView<'a>, ignore_index: i64) -> Shard<'a> {
    let (dtype, classes) = (matrix.dtype(), matrix.dims().last().copied().unwrap_or(1));
    Shard {
        loss: Loss::Softmax { ignore_index },
        extras: None,
        dtype,
        classes,
        labels,
        rank: 0,
        class_counts: None,
    }
}

/// The rows' summaries, which give the softmax and the losses. It takes two temporaries.
struct Rows<'a> {
    shard: Shard<'a>,
    summaries: TensorView<'a>,
    scratch: TensorViewMut<'a>,
}

impl<'a> Rows<'a> {
    /// Without labels, every row has a loss of 0.
    fn new(
        stream: &Stream,
        args: &mut Args<'a>,
        logits: TensorView<'_>,
        labels: Option<(TensorView<'a>, i64)>,
    ) -> Result<Self> {
        let rows = logits.dims().iter().rev().skip(1).product::<usize>();
        let mut summaries = args.scratch(DType::I64, rows * (Summary::WORDS + 1))?;
        let mut ignored = summaries.take_front(rows)?;
        labels.map_or_else(|| fill(stream, u64::MAX, ignored.reborrow()), |_| Ok(()))?;
        let (labels, ignore_index) = labels.unwrap_or((ignored.into_view(), -1));
        let shard = shard(&logits, labels, ignore_index);
        let mut scratch =
            args.scratch(DType::U8, scratch_bytes(stream.place(), shard.dtype, rows, shard.classes))?;
        shard.summarise(stream, logits, summaries.reborrow(), scratch.reborrow())?;
        Ok(Self { shard, summaries: summaries.into_view(), scratch })
    }

    fn finish(&mut self, stream: &Stream, losses: TensorViewMut<'_>, keep: Keep<'_>) -> Result<()> {
        self.shard.finish(stream, self.summaries, losses, keep, self.scratch.reborrow())
    }
}

struct Softmax(i64);

impl Operator for Softmax {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, matrix(cx, self.0)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let data = args.in_out()?;
        let losses = args.temporary(data.input().dtype(), per_row(data.input().spec())?.dims())?;
        Rows::new(cx.stream(), args, *data.input(), None)?.finish(cx.stream(), losses, Keep::Softmax(data))
    }
}

struct SoftmaxGrad(i64);

impl Operator for SoftmaxGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.input_like(1, matrix(cx, self.0)?)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, softmax, gradient, mut output) =
            (cx.stream(), args.input(0)?, args.input(1)?, args.output(0)?);
        let column = per_row(softmax.spec())?;
        let mut dots = args.temporary(softmax.dtype(), column.dims())?;
        let scratch = args.scratch(DType::F64, sum_scratch(dots.view().numel()))?;
        combine(stream, Binary::Mul, InOut::Separate(gradient, output.reborrow()), softmax)?;
        sums::sum(stream, Total::Sum, (*output.view(), spread(column.dims(), 0)), dots.reborrow(), scratch)?;
        combine(stream, Binary::Sub, InOut::Separate(gradient, output.reborrow()), dots.into_view())?;
        combine(stream, Binary::Mul, output.into(), softmax)
    }
}

struct LogSoftmax(i64);

impl Operator for LogSoftmax {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, matrix(cx, self.0)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, mut data) = (cx.stream(), args.in_out()?);
        let mut column = args.temporary(data.input().dtype(), per_row(data.input().spec())?.dims())?;
        let mut rounded = args.scratch(DType::F64, 2 * column.view().numel())?;
        let mut log_sums = rounded.take_front(column.view().numel())?;
        Rows::new(stream, args, *data.input(), None)?.finish(
            stream,
            column.reborrow(),
            Keep::LogSums(log_sums.reborrow()),
        )?;
        // Large logits need more of the log-sum's digits than their dtype has, so it is subtracted in two parts.
        functions::cast(stream, *log_sums.view(), column.reborrow())?;
        combine(stream, Binary::Sub, data.reborrow(), *column.view())?;
        functions::cast(stream, *column.view(), rounded.reborrow())?;
        combine(stream, Binary::Sub, log_sums.reborrow().into(), rounded.into_view())?;
        functions::cast(stream, log_sums.into_view(), column.reborrow())?;
        combine(stream, Binary::Sub, data.split().1.into(), column.into_view())
    }
}

struct LogSoftmaxGrad(i64);

impl Operator for LogSoftmaxGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.input_like(1, matrix(cx, self.0)?)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, logs, gradient, mut output) =
            (cx.stream(), args.input(0)?, args.input(1)?, args.output(0)?);
        let column = per_row(logs.spec())?;
        let mut totals = args.temporary(logs.dtype(), column.dims())?;
        let scratch = args.scratch(DType::F64, sum_scratch(totals.view().numel()))?;
        sums::sum(stream, Total::Sum, (gradient, spread(column.dims(), 0)), totals.reborrow(), scratch)?;
        negate(stream, totals.reborrow().into())?;
        functions::apply(stream, Function::Exp.with([0.0; 2]), InOut::Separate(logs, output.reborrow()))?;
        combine(stream, Binary::Mul, output.reborrow().into(), totals.into_view())?;
        combine(stream, Binary::Add, output.into(), gradient)
    }
}

struct CrossEntropy {
    axis: i64,
    /// Label holds each class's probability, and not one class.
    is_soft: bool,
    ignore_index: i64,
}

impl CrossEntropy {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        attrs.require("use_softmax", true)?;
        let (axis, ignore_index) = (attrs.int("axis")?, attrs.int("ignore_index")?);
        Ok(Self { axis, is_soft: attrs.bool("soft_label")?, ignore_index })
    }

    fn checked_matrix(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let matrix = matrix(cx, self.axis)?;
        if self.is_soft {
            cx.input_like(LABEL, matrix)?;
        } else {
            cx.one_per_row(LABEL, &[DType::I32, DType::I64], &matrix)?;
        }
        Ok(matrix)
    }
}

impl Operator for CrossEntropy {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let matrix = self.checked_matrix(cx)?;
        cx.set_output(0, matrix)?;
        cx.set_output(LOSS, TensorSpec::new(matrix.dtype, per_row(&matrix)?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, labels, data, mut losses) =
            (cx.stream(), args.input(LABEL)?, args.in_out()?, args.output(LOSS)?);
        let mut rows =
            Rows::new(stream, args, *data.input(), (!self.is_soft).then_some((labels, self.ignore_index)))?;
        if !self.is_soft {
            return rows.finish(stream, losses, Keep::Softmax(data));
        }
        // Each class adds its probability times the distance of its logit below the row's log-sum.
        let (column, count) = (losses.view().spec().shape, losses.view().numel());
        let mut terms = args.temporary(labels.dtype(), labels.dims())?;
        let mut doubles = args.scratch(DType::F64, sum_scratch(count))?;
        rows.finish(stream, losses.reborrow(), Keep::LogSums(doubles.reborrow().partial(0, count)?))?;
        functions::cast(stream, doubles.view().partial(0, count)?, losses.reborrow())?;
        combine(stream, Binary::Sub, InOut::Separate(*losses.view(), terms.reborrow()), *data.input())?;
        combine(stream, Binary::Mul, terms.reborrow().into(), labels)?;
        rows.finish(stream, losses.reborrow(), Keep::Softmax(data))?;
        sums::sum(stream, Total::Sum, (terms.into_view(), spread(column.dims(), 0)), losses, doubles)
    }
}

struct CrossEntropyGrad(CrossEntropy);

impl Operator for CrossEntropyGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let matrix = self.0.checked_matrix(cx)?;
        cx.one_per_row(LOSS_GRAD, &[matrix.dtype], &matrix)?;
        cx.set_output(0, matrix)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, labels, gradient) = (cx.stream(), args.input(LABEL)?, args.input(LOSS_GRAD)?);
        let mut data = args.in_out()?;
        if self.0.is_soft {
            combine(stream, Binary::Sub, data.reborrow(), labels)?;
            let gradient = gradient.reshape(per_row(labels.spec())?.dims())?;
            return combine(stream, Binary::Mul, data.split().1.into(), gradient);
        }
        let shard = shard(data.input(), labels, self.0.ignore_index);
        let scratch =
            args.scratch(DType::U8, scratch_bytes(cx.place(), shard.dtype, labels.numel(), shard.classes))?;
        shard.gradient(stream, Kept::Softmax { logits: None }, gradient, data, scratch)
    }
}
