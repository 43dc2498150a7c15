//! The mean of a tensor, L2 normalisation along an axis, and their gradients.

use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure, error, list};
use crate::kernels::{elementwise, sums};
use crate::tensor::{DType, Shape, TensorSpec};

const X: usize = 0;

pub(super) fn defs() -> Vec<OpDef> {
    let means = |def: OpDef| {
        def.with_cuda_kernel()
            .inputs(&["X"])
            .attr("reduce_all", false)
            .attr("dim", vec![0])
            .attr("keep_dim", false)
            .attr("in_dtype", -1)
            .attr("out_dtype", -1)
    };
    let norms =
        |def: OpDef| def.with_cuda_kernel().inputs(&["X"]).required_attr("axis").attr("epsilon", 1e-10);
    vec![
        means(OpDef::new(
            "reduce_mean",
            "The mean of all elements; set `reduce_all`, or list every axis in `dim`",
            Mean::new,
        ))
        .outputs(&["Out"]),
        means(OpDef::new("reduce_mean_grad", "The gradient of reduce_mean", |attrs| {
            Mean::new(attrs).map(MeanGrad)
        }))
        .inputs(&["Out@GRAD"])
        .outputs(&["X@GRAD"]),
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

/// The axis that an attribute names; negative ones count from the end.
fn resolve(attribute: &str, axis: i64, x: &TensorSpec) -> Result<usize> {
    let rank = x.shape.dims().len();
    let found =
        usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok().filter(|&axis| axis < rank);
    found.ok_or_else(|| error!(Invalid, "attribute `{attribute}` names axis {axis}, but X is {x}"))
}

struct Mean {
    /// Empty for all of them.
    axes: Vec<i64>,
    keep_dims: bool,
}

impl Mean {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        for name in ["in_dtype", "out_dtype"] {
            let code = attrs.int(name)?;
            ensure!(code == -1, "attribute `{name}` is {code}, but only -1 (that of X) is supported");
        }
        let axes = if attrs.bool("reduce_all")? { Vec::new() } else { attrs.ints("dim")? };
        ensure!(
            axes.len() <= Shape::MAX_DIMS,
            "attribute `dim` lists {} axes, more than any tensor has",
            axes.len()
        );
        Ok(Self { axes, keep_dims: attrs.bool("keep_dim")? })
    }

    fn input(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let x = cx.float_input(X)?;
        let rank = x.shape.dims().len();
        if self.axes.is_empty() || (rank == 0 && matches!(self.axes[..], [0 | -1])) {
            return Ok(x);
        }
        let mut reduced = [false; Shape::MAX_DIMS];
        for &axis in &self.axes {
            reduced[resolve("dim", axis, &x)?] = true;
        }
        ensure!(
            !reduced[..rank].contains(&false),
            "attribute `dim` is [{}] and `reduce_all` is false, but only the mean over all axes of {x} is supported",
            list(&self.axes)
        );
        Ok(x)
    }
}

impl Operator for Mean {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = self.input(cx)?;
        let rank = if self.keep_dims { x.shape.dims().len() } else { 0 };
        cx.set_output(0, TensorSpec::sized(x.dtype, &[1; Shape::MAX_DIMS][..rank])?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        sums::mean(cx.stream(), args.input(X)?, args.output(0)?, args.scratch(DType::U8, sums::MEAN_SCRATCH)?)
    }
}

struct MeanGrad(Mean);

impl Operator for MeanGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = self.0.input(cx)?;
        cx.input_of(1, &[x.dtype])?;
        cx.single_number(1)?;
        cx.set_output(0, x)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        elementwise::share(cx.stream(), args.input(1)?, args.output(0)?)
    }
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
        resolve("axis", self.axis, x)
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
