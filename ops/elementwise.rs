//! Operators that treat each element alone.

use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::Result;
use crate::kernels::elementwise::{self, Affine};
use crate::kernels::functions;
use crate::tensor::{DType, TensorSpec};

pub(super) fn defs() -> Vec<OpDef> {
    let unary = |def: OpDef| def.with_cuda_kernel().inputs(&["X"]).outputs(&["Out"]).in_place(0, 0);
    vec![
        unary(OpDef::new("assign", "A copy", |_| Ok(Assign))).on_any_place(),
        unary(OpDef::new(
            "scale",
            "X * scale + bias, or (X + bias) * scale; ScaleTensor replaces `scale`",
            Scale::new,
        ))
        .optional_input("ScaleTensor")
        .attr("scale", 1.0)
        .attr("bias", 0.0)
        .attr("bias_after_scale", true),
        unary(OpDef::new("relu", "X where it is positive, else 0, also for NaN", |_| Ok(Relu))),
        OpDef::new("relu_grad", "The gradient of relu", |_| Ok(ReluGrad))
            .with_cuda_kernel()
            .inputs(&["Out", "Out@GRAD"])
            .outputs(&["X@GRAD"])
            .in_place(1, 0),
        OpDef::new("cast", "X as `out_dtype`", |attrs| attrs.dtype("out_dtype").map(Cast))
            .computes()
            .inputs(&["X"])
            .outputs(&["Out"])
            .required_attr("out_dtype")
            .attr("in_dtype", -1),
    ]
}

struct Assign;

impl Operator for Assign {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.input(0)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        cx.stream().pass_through(args.in_out()?).map(drop)
    }
}

struct Scale(Affine);

impl Scale {
    const FACTOR: usize = 1;

    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        Ok(Self(Affine::new(attrs.float("scale")?, attrs.float("bias")?, attrs.bool("bias_after_scale")?)))
    }
}

impl Operator for Scale {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        if cx.optional_input(Self::FACTOR).is_some() {
            cx.single_number(Self::FACTOR)?;
        }
        cx.set_output(0, cx.number_input(0)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let data = args.in_out()?;
        elementwise::scale(cx.stream(), &self.0, args.inputs[Self::FACTOR].as_ref(), data)
    }
}

struct Relu;

impl Operator for Relu {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.float_input(0)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        elementwise::relu(cx.stream(), args.in_out()?)
    }
}

struct ReluGrad;

impl Operator for ReluGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.input_like(1, cx.float_input(0)?)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        elementwise::relu_grad(cx.stream(), args.in_out()?, args.input(0)?)
    }
}

struct Cast(DType);

impl Operator for Cast {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        self.0.expect_basic()?;
        cx.set_output(0, TensorSpec::new(self.0, cx.input_of(0, &DType::BASIC)?.shape))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        functions::cast(cx.stream(), args.input(0)?, args.output(0)?)
    }
}
