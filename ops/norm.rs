//! L2 normalisation along an axis, its gradient, and clipping by the L2 norm.

use super::arithmetic::combine;
use super::axes::resolve;
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure};
use crate::kernels::broadcast::Binary;
use crate::kernels::functions::{self, Function};
use crate::kernels::sums::{self, Total, sum_scratch};
use crate::tensor::{DType, TensorSpec};

const X: usize = 0;

pub(super) fn defs() -> Vec<OpDef> {
    let norms =
        |def: OpDef| def.with_cuda_kernel().inputs(&["X"]).required_attr("axis").attr("epsilon", 1e-10);
    vec![
        norms(OpDef::new(
            "norm",
            "Norm = sqrt(sum of squares along `axis` + epsilon), and Out = X / Norm",
            Norm::new,
        ))
        .outputs(&["Out"])
        .optional_output("Norm"),
        norms(OpDef::new("norm_grad", "The gradient of norm", |attrs| Norm::new(attrs).map(NormGrad)))
            .inputs(&["Norm", "Out@GRAD"])
            .outputs(&["X@GRAD"]),
        OpDef::new("clip_by_norm", "X, scaled down if its L2 norm is above `max_norm`", ClipByNorm::new)
            .computes()
            .inputs(&["X"])
            .outputs(&["Out"])
            .in_place(X, 0)
            .required_attr("max_norm"),
    ]
}

struct Norm {
    axis: i64,
    epsilon: f64,
}

impl Norm {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let epsilon = attrs.float("epsilon")?;
        ensure!(epsilon >= 0.0, "attribute `epsilon` is {epsilon:?}, but must be from 0 up");
        Ok(Self { axis: attrs.int("axis")?, epsilon })
    }

    fn axis(&self, x: &TensorSpec) -> Result<usize> {
        resolve("axis", self.axis, x.shape.dims().len(), x)
    }

    fn norms(&self, x: &TensorSpec) -> Result<TensorSpec> {
        Ok(TensorSpec::new(x.dtype, x.shape.with_dim(self.axis(x)?, 1)?))
    }
}

impl Operator for Norm {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.float_input(X)?;
        cx.set_output(0, x)?;
        cx.set_output(1, self.norms(&x)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let x = args.input(X)?;
        let norms = match args.optional_output(1) {
            Some(norms) => norms,
            None => args.scratch(x.dtype(), self.norms(x.spec())?.shape.dims().iter().product())?,
        };
        sums::norm(cx.stream(), x, self.axis(x.spec())?, self.epsilon, args.output(0)?, norms)
    }
}

struct NormGrad(Norm);

impl Operator for NormGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.float_input(X)?;
        cx.input_like(1, self.0.norms(&x)?)?;
        cx.input_like(2, x)?;
        cx.set_output(0, x)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let x = args.input(X)?;
        sums::norm_grad(
            cx.stream(),
            x,
            self.0.axis(x.spec())?,
            args.input(1)?,
            args.input(2)?,
            args.output(0)?,
        )
    }
}

struct ClipByNorm(f64);

impl ClipByNorm {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let limit = attrs.float("max_norm")?;
        ensure!(limit > 0.0, "attribute `max_norm` is {limit:?}, but must be positive");
        Ok(Self(limit))
    }
}

impl Operator for ClipByNorm {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.float_input(X)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, data) = (cx.stream(), args.in_out()?);
        let mut excess = args.temporary(data.input().dtype(), &[])?;
        let scratch = args.scratch(DType::F64, sum_scratch(1))?;
        sums::sum(stream, Total::RootOfSquares, (*data.input(), [0; _]), excess.reborrow(), scratch)?;
        for step in [Function::Divide.with([self.0, 0.0]), Function::Clip.with([1.0, f64::INFINITY])] {
            functions::apply(stream, step, excess.reborrow().into())?;
        }
        combine(stream, Binary::Div, data, excess.into_view())
    }
}
