//! Cross entropy over classes that are sharded across a ring: plain or with a margin, keeping the
//! softmax or, in the fused forms, one log-sum for each row.
//!
//! Shards may differ in size, so each operator first gathers the ranks' class counts. A forward
//! pass then gathers one summary for each row.

use super::{Args, Attr, Attrs, Inference, Membership, OpContext, OpDef, Operator, RingUse, Traffic};
use crate::comm::Ring;
use crate::error::{Result, ensure};
use crate::kernels::elementwise::fill;
use crate::kernels::loss::{Keep, Kept, Loss, Margin, Shard, Summary, scratch_bytes};
use crate::monitor::CallKind;
use crate::tensor::{DType, Shape, TensorSpec, TensorView, TensorViewMut};

/// The input of shape `[..., classes]` that the output can overwrite: Logits, or Softmax in the
/// gradients that read it.
const MATRIX: usize = 0;
const LABEL: usize = 1;
const LOSS_GRAD: usize = 2;
/// LogSum in the fused gradients, and Logits in `margin_cross_entropy_grad`.
const SAVED: usize = 3;

/// Softmax, LogSum or Logits@GRAD.
const RESULT: usize = 0;
const LOSS: usize = 1;

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Backward,
    FusedForward,
    FusedBackward,
}

impl Pass {
    fn is_forward(self) -> bool {
        matches!(self, Self::Forward | Self::FusedForward)
    }

    fn define(
        self,
        name: &'static str,
        summary: &'static str,
        loss: fn(&Attrs<'_>) -> Result<Loss>,
    ) -> OpDef {
        let def = OpDef::new(name, summary, move |attrs| CrossEntropy::new(attrs, loss(attrs)?, self));
        let def = match self {
            Self::Forward => def.inputs(&["Logits", "Label"]).outputs(&["Softmax", "Loss"]),
            Self::FusedForward => def.inputs(&["Logits", "Label"]).outputs(&["LogSum", "Loss"]),
            Self::Backward => def.inputs(&["Softmax", "Label", "Loss@GRAD"]).outputs(&["Logits@GRAD"]),
            Self::FusedBackward => {
                def.inputs(&["Logits", "Label", "Loss@GRAD", "LogSum"]).outputs(&["Logits@GRAD"])
            }
        };
        let def = if self == Self::FusedForward { def } else { def.in_place(MATRIX, RESULT) };
        def.attr("ring_id", 0).ring_attr("rank", Some(0)).with_cuda_kernel()
    }

    fn softmax(self, name: &'static str, summary: &'static str) -> OpDef {
        self.define(name, summary, |attrs| Ok(Loss::Softmax { ignore_index: attrs.int("ignore_index")? }))
            .ring_attr("nranks", Some(0))
            .attr("ignore_index", -100)
    }

    fn margin(self, name: &'static str, summary: &'static str) -> OpDef {
        self.define(name, summary, read_margin)
            .ring_attr("nranks", Some(1))
            .attr("margin1", 1.0)
            .attr("margin2", 0.5)
            .attr("margin3", 0.0)
            .attr("scale", 64.0)
            .attr("return_softmax", false)
    }
}

pub(super) fn defs() -> Vec<OpDef> {
    use Pass::{Backward, Forward, FusedBackward, FusedForward};
    const GRADIENT: &str = "The gradient of the logits, from Softmax";
    const FUSED: &str = "The same loss, with one float64 LogSum for each row in place of Softmax";
    const FUSED_GRADIENT: &str = "The gradient of the logits, recomputed from them and LogSum";
    vec![
        Forward.softmax("c_softmax_with_cross_entropy", "Softmax and cross entropy over all ranks' classes"),
        Backward.softmax("c_softmax_with_cross_entropy_grad", GRADIENT),
        FusedForward.softmax("fused_c_softmax_with_cross_entropy", FUSED),
        FusedBackward.softmax("fused_c_softmax_with_cross_entropy_grad", FUSED_GRADIENT),
        Forward.margin(
            "margin_cross_entropy",
            "The ArcFace, CosFace or SphereFace loss over all ranks' classes",
        ),
        Backward.margin("margin_cross_entropy_grad", GRADIENT).inputs(&["Logits"]),
        FusedForward.margin("fused_margin_cross_entropy", FUSED),
        FusedBackward.margin("fused_margin_cross_entropy_grad", FUSED_GRADIENT),
    ]
}

fn read_margin(attrs: &Attrs<'_>) -> Result<Loss> {
    let finite = |name| {
        let value = attrs.float(name)?;
        ensure!((value as f32).is_finite(), "attribute `{name}` is {value:e}, which is no finite float32");
        Ok(value)
    };
    // Softmax is written whatever this says.
    attrs.bool("return_softmax")?;
    Ok(Loss::Margin(Margin {
        angle_factor: finite("margin1")?,
        angle_offset: finite("margin2")?,
        cosine_offset: finite("margin3")?,
        scale: finite("scale")?,
    }))
}

struct CrossEntropy {
    loss: Loss,
    pass: Pass,
    membership: Membership,
    ring_id: Option<u32>,
}

impl CrossEntropy {
    fn new(attrs: &Attrs<'_>, loss: Loss, pass: Pass) -> Result<Self> {
        let membership = attrs.membership()?;
        let local = matches!(loss, Loss::Margin(_)) && membership.nranks == Some(1);
        Ok(Self { loss, pass, membership, ring_id: (!local).then(|| attrs.ring_id()).transpose()? })
    }
}

/// Checks that an input has one element for each row of `matrix`, with or without a last axis of 1.
fn check_per_row(name: &str, input: TensorSpec, matrix: TensorSpec) -> Result<()> {
    let last = matrix.shape.dims().len() - 1;
    let (flat, column) = (Shape::new(&matrix.shape.dims()[..last])?, matrix.shape.with_dim(last, 1)?);
    ensure!(
        input.shape.agrees_with(&flat) || input.shape.agrees_with(&column),
        "input {name} is {input}, but logits of {matrix} need the shape {column} or {flat}"
    );
    Ok(())
}

impl Operator for CrossEntropy {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        self.membership.check(cx)?;
        let matrix = cx.input_of(MATRIX, &[DType::F16, DType::BF16, DType::F32, DType::F64])?;
        let axes = matrix.shape.dims().len();
        ensure!(axes > 0, "the logits are {matrix}, which has no axis of classes");
        check_per_row("Label", cx.input_of(LABEL, &[DType::I32, DType::I64])?, matrix)?;
        let per_row = matrix.shape.with_dim(axes - 1, 1)?;
        if self.pass.is_forward() {
            cx.set_output(LOSS, TensorSpec::new(matrix.dtype, per_row))?;
        } else {
            check_per_row("Loss@GRAD", cx.input_of(LOSS_GRAD, &[matrix.dtype])?, matrix)?;
        }
        match (self.pass, self.loss) {
            (Pass::FusedForward, _) => return cx.set_output(RESULT, TensorSpec::new(DType::F64, per_row)),
            (Pass::FusedBackward, _) => check_per_row("LogSum", cx.input_of(SAVED, &[DType::F64])?, matrix)?,
            (Pass::Backward, Loss::Margin(_)) => {
                let logits = cx.input_of(SAVED, &[matrix.dtype])?;
                ensure!(
                    logits.shape.agrees_with(&matrix.shape),
                    "input Logits is {logits}, but Softmax is {matrix}"
                );
            }
            _ => {}
        }
        cx.set_output(RESULT, matrix)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, labels) = (cx.stream(), args.input(LABEL)?);
        let data = (self.pass != Pass::FusedForward).then(|| args.in_out()).transpose()?;
        let matrix = data.as_ref().map_or_else(|| args.input(MATRIX), |data| Ok(*data.input()))?;
        let (dtype, classes) = (matrix.dtype(), matrix.dims().last().copied().unwrap_or(1));

        let ring = self.ring_id.map(|id| cx.ring(id)).transpose()?;
        let peers = ring.as_ref().filter(|ring| ring.size() > 1);
        let write_count = |own: TensorViewMut<'_>| fill(stream, classes as u64, own);
        let class_counts = peers.map(|_| gather(peers, args, 1, write_count)).transpose()?;
        let rank = peers.map_or(0, Ring::rank);
        let shard = Shard { loss: self.loss, extras: None, dtype, classes, labels, rank, class_counts };
        let mut scratch =
            args.scratch(DType::U8, scratch_bytes(cx.place(), dtype, labels.numel(), classes))?;

        match data {
            Some(data) if !self.pass.is_forward() => {
                let kept = match self.pass {
                    Pass::FusedBackward => Kept::LogSums(args.input(SAVED)?),
                    _ => Kept::Softmax { logits: args.optional_input(SAVED) },
                };
                shard.gradient(stream, kept, args.input(LOSS_GRAD)?, data, scratch)
            }
            _ => {
                let summaries = gather(peers, args, labels.numel() * Summary::WORDS, |own| {
                    shard.summarise(stream, matrix, own, scratch.reborrow())
                })?;
                let keep = match data {
                    Some(data) => Keep::Softmax(data),
                    None => Keep::LogSums(args.output(RESULT)?),
                };
                shard.finish(stream, summaries, args.output(LOSS)?, keep, scratch)
            }
        }
    }

    fn ring(&self) -> Option<RingUse> {
        self.ring_id.map(RingUse::Calc)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        if cx.ring_size() == 1 {
            return Ok(Vec::new());
        }
        let gather_of = |dims: &[usize]| {
            Ok(Traffic::new(CallKind::AllGather, TensorSpec::new(DType::I64, Shape::new(dims)?)))
        };
        let rows = cx.input(LABEL)?.shape.numel().unwrap_or(Shape::UNKNOWN);
        let summaries = self.pass.is_forward().then(|| gather_of(&[rows, Summary::WORDS]));
        [gather_of(&[1])].into_iter().chain(summaries).collect()
    }

    fn settings(&self, _: &Inference<'_>) -> Vec<(&'static str, Attr)> {
        // Paddle's files round each to a float32, whose shortest digits are what was written.
        let written = |value: f64| Attr::Float((value as f32).to_string().parse().unwrap_or(value));
        let pass = ("pass", if self.pass.is_forward() { "forward" } else { "backward" }.into());
        match self.loss {
            Loss::Softmax { ignore_index } => {
                vec![("loss", "softmax".into()), pass, ("ignore_index", ignore_index.into())]
            }
            Loss::Margin(margin) => vec![
                ("loss", "margin".into()),
                pass,
                ("margin1", written(margin.angle_factor)),
                ("margin2", written(margin.angle_offset)),
                ("margin3", written(margin.cosine_offset)),
                ("scale", written(margin.scale)),
            ],
        }
    }
}

/// Every rank's `words` of `int64`, in ring order; `write` makes this rank's.
fn gather<'a>(
    peers: Option<&Ring<'_>>,
    args: &mut Args<'a>,
    words: usize,
    write: impl FnOnce(TensorViewMut<'_>) -> Result<()>,
) -> Result<TensorView<'a>> {
    let (rank, ranks) = peers.map_or((0, 1), |ring| (ring.rank(), ring.size()));
    let mut all = args.scratch(DType::I64, ranks.saturating_mul(words))?;
    write(all.reborrow().partial(rank * words, words)?)?;
    peers.map_or(Ok(()), |ring| ring.all_gather(all.reborrow()))?;
    Ok(all.into_view())
}
