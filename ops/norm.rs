//! L2 normalisation along an axis, and its gradient.

use super::axes::resolve;
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure};
use crate::kernels::sums;
use crate::tensor::TensorSpec;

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
