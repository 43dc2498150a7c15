//! Operators that treat each element alone. All of them can work in place.

use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure, error};
use crate::kernels::elementwise::{self, Affine};
use crate::tensor::Shape;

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
        unary(OpDef::new(
            "elementwise_add",
            "X + Y, where Y has X's dimensions from `axis` on; -1 means its last ones",
            Add::new,
        ))
        .inputs(&["Y"])
        .attr("axis", -1),
        unary(OpDef::new("relu", "X where it is positive, else 0", |_| Ok(Relu))),
        OpDef::new("relu_grad", "The gradient of relu", |_| Ok(ReluGrad))
            .with_cuda_kernel()
            .inputs(&["Out", "Out@GRAD"])
            .outputs(&["X@GRAD"])
            .in_place(1, 0),
        OpDef::new("sgd", "Param - LearningRate * Grad", Sgd::new)
            .with_cuda_kernel()
            .inputs(&["Param", "Grad", "LearningRate"])
            .outputs(&["ParamOut"])
            .in_place(0, 0)
            .attr("multi_precision", false),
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

struct Add {
    /// The axis of X that Y's first one lies on; without it, their last axes meet.
    axis: Option<usize>,
}

impl Add {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let axis = attrs.int("axis")?;
        ensure!(axis >= -1, "attribute `axis` is {axis}, but must be -1 or an axis of X");
        Ok(Self { axis: usize::try_from(axis).ok() })
    }

    /// The dimensions of X after those that Y spans. Y's outer sizes of 1 span nothing.
    fn trailing<'x>(&self, x: &'x Shape, y: &Shape) -> Result<&'x [usize]> {
        let (x_dims, y_dims) = (x.dims(), y.dims());
        let end = y_dims.iter().rposition(|&dim| dim != 1).map_or(0, |last| last + 1);
        let start = y_dims[..end].iter().take_while(|&&dim| dim == 1).count();
        let spare = x_dims.len().checked_sub(y_dims.len());
        let axis = spare.and_then(|spare| Some(self.axis.unwrap_or(spare)).filter(|&axis| axis <= spare));
        let spans =
            |&axis: &usize| (start..end).all(|dim| Shape::dims_agree(x_dims[axis + dim], y_dims[dim]));
        axis.filter(spans).map(|axis| &x_dims[axis + end..]).ok_or_else(|| {
            error!(
                Invalid,
                "cannot broadcast Y {y} to X {x} with `axis` = {}: apart from sizes of 1 at its ends, Y must \
                 have X's dimensions there",
                self.axis.map_or(-1, |axis| axis as i64)
            )
        })
    }
}

impl Operator for Add {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.number_input(0)?;
        self.trailing(&x.shape, &cx.input_of(1, &[x.dtype])?.shape)?;
        cx.set_output(0, x)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (data, y) = (args.in_out()?, args.input(1)?);
        let run = self.trailing(&data.input().spec().shape, &y.spec().shape)?.iter().product();
        elementwise::add(cx.stream(), data, y, run)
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

struct Sgd;

impl Sgd {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        ensure!(
            !attrs.bool("multi_precision")?,
            "attribute `multi_precision` is true, which is not supported"
        );
        Ok(Self)
    }
}

impl Operator for Sgd {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let parameter = cx.float_input(0)?;
        cx.input_like(1, parameter)?;
        cx.single_number(2)?;
        cx.set_output(0, parameter)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        elementwise::sgd(cx.stream(), args.in_out()?, args.input(1)?, args.input(2)?)
    }
}
