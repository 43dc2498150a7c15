//! Sums, means and L2 norms over axes of one tensor, and their gradients.

use super::arithmetic::combine;
use super::axes::{Dims, resolve};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure};
use crate::kernels::broadcast::{self, Binary, Walk, dense, spread};
use crate::kernels::elementwise::{self, Affine};
use crate::kernels::functions::{self, Function};
use crate::kernels::sums::{self, Total, sum_scratch};
use crate::tensor::{DType, InOut, Shape, TensorSpec};

const X: usize = 0;
const OUT_GRAD: usize = 1;
const OUT: usize = 2;

pub(super) fn defs() -> Vec<OpDef> {
    let pair = |[name, gradient]: [&'static str; 2], summary, read: fn(&Attrs<'_>) -> Result<Reduce>| {
        [
            OpDef::new(name, summary, read).inputs(&["X"]).outputs(&["Out"]),
            OpDef::new(gradient, "Its gradient", move |attrs| read(attrs).map(ReduceGrad))
                .inputs(&["X", "Out@GRAD"])
                .outputs(&["X@GRAD"]),
        ]
        .map(OpDef::computes)
    };
    let over_axes = |def: OpDef| {
        let def = def.attr("reduce_all", false).attr("dim", vec![0]).attr("keep_dim", false);
        def.attr("in_dtype", -1).attr("out_dtype", -1)
    };
    let sum = pair(["reduce_sum", "reduce_sum_grad"], "The sum over the axes `dim`, or over all", |attrs| {
        Reduce::over_axes(attrs, Total::Sum)
    });
    let mean =
        pair(["reduce_mean", "reduce_mean_grad"], "The mean over the axes `dim`, or over all", |attrs| {
            Reduce::over_axes(attrs, Total::Mean)
        });
    let whole =
        pair(["mean", "mean_grad"], "The mean of all elements", |_| Ok(Reduce::over_all(Total::Mean)));
    let [norm, norm_grad] =
        pair(["p_norm", "p_norm_grad"], "The L2 norm along `axis`, or `asvector`", Reduce::norm)
            .map(|def| def.attr("porder", 2.0).attr("axis", -1).attr("keepdim", false))
            .map(|def| def.attr("asvector", false).attr("epsilon", 1e-12));
    let squares = OpDef::new("squared_l2_norm", "The sum of all squares, as one element", |_| {
        Ok(Reduce { is_vector: true, ..Reduce::over_all(Total::Squares) })
    });
    let others = [norm, norm_grad.inputs(&["Out"]), squares.computes().inputs(&["X"]).outputs(&["Out"])];
    sum.into_iter().chain(mean).map(over_axes).chain(whole).chain(others).collect()
}

struct Reduce {
    total: Total,
    /// The attribute, and the axes that it names; none for all of them.
    axes: (&'static str, Vec<i64>),
    keep_dims: bool,
    /// The one result has an axis.
    is_vector: bool,
    /// The dtypes that attributes name, which must be that of X.
    dtypes: [Option<DType>; 2],
    /// What a norm's gradient adds to the norm.
    epsilon: f64,
}

impl Reduce {
    fn over_all(total: Total) -> Self {
        Self {
            total,
            axes: ("dim", Vec::new()),
            keep_dims: false,
            is_vector: false,
            dtypes: [None; 2],
            epsilon: 0.0,
        }
    }

    fn over_axes(attrs: &Attrs<'_>, total: Total) -> Result<Self> {
        Ok(Self {
            axes: ("dim", if attrs.bool("reduce_all")? { Vec::new() } else { attrs.per_axis("dim")? }),
            keep_dims: attrs.bool("keep_dim")?,
            dtypes: [attrs.optional_dtype("in_dtype")?, attrs.optional_dtype("out_dtype")?],
            ..Self::over_all(total)
        })
    }

    fn norm(attrs: &Attrs<'_>) -> Result<Self> {
        let order = attrs.float("porder")?;
        ensure!(order == 2.0, "attribute `porder` is {order:?}, but only 2 is supported");
        Ok(Self {
            axes: ("axis", if attrs.bool("asvector")? { Vec::new() } else { vec![attrs.int("axis")?] }),
            keep_dims: attrs.bool("keepdim")?,
            epsilon: attrs.float("epsilon")?,
            ..Self::over_all(Total::RootOfSquares)
        })
    }

    /// Whether each axis is summed over.
    fn reduced(&self, x: &TensorSpec) -> Result<[bool; Shape::MAX_DIMS]> {
        let (attribute, axes) = &self.axes;
        let mut reduced = [axes.is_empty(); Shape::MAX_DIMS];
        for &axis in axes {
            reduced[resolve(attribute, axis, x.shape.dims().len().max(1), x)?] = true;
        }
        Ok(reduced)
    }

    /// The dimensions of X, with 1 for those that are summed over.
    fn kept(&self, x: &TensorSpec) -> Result<Dims> {
        let sizes = x.shape.dims().iter().zip(self.reduced(x)?);
        Ok(sizes.map(|(&dim, is_reduced)| if is_reduced { 1 } else { dim }).collect())
    }

    fn result(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let x = cx.float_input(X)?;
        for (name, dtype) in ["in_dtype", "out_dtype"].into_iter().zip(self.dtypes) {
            let dtype = dtype.unwrap_or(x.dtype);
            ensure!(dtype == x.dtype, "attribute `{name}` is {dtype}, but only that of X, {x}, is supported");
        }
        let mut dims = self.kept(&x)?;
        let mut reduced = self.reduced(&x)?.into_iter();
        dims.retain(|_| self.keep_dims || reduced.next() == Some(false));
        Ok(TensorSpec::new(x.dtype, if self.is_vector { Shape::flat(1) } else { Shape::new(&dims)? }))
    }
}

impl Operator for Reduce {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, self.result(cx)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (x, output) = (args.input(X)?, args.output(0)?);
        let scratch = args.scratch(DType::F64, sum_scratch(output.view().numel()))?;
        sums::sum(cx.stream(), self.total, (x, spread(&self.kept(x.spec())?, 0)), output, scratch)
    }
}

struct ReduceGrad(Reduce);

impl Operator for ReduceGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let result = self.0.result(cx)?;
        for slot in OUT_GRAD..cx.input_count() {
            if result.shape.numel() == Some(1) {
                // Paddle's versions differ in whether one number has an axis.
                cx.input_of(slot, &[result.dtype]).and_then(|_| cx.single_number(slot))?;
            } else {
                cx.input_like(slot, result)?;
            }
        }
        cx.set_output(0, cx.input(X)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (Self(reduce), stream, x, output) = (self, cx.stream(), args.input(X)?, args.output(0)?);
        let kept = reduce.kept(x.spec())?;
        let (mut gradient, mut shares) =
            (args.input(OUT_GRAD)?.reshape(&kept)?, args.temporary(x.dtype(), &kept)?);
        if reduce.total == Total::RootOfSquares {
            let (shift, mut norms) =
                (Affine::new(1.0, reduce.epsilon, true), args.temporary(x.dtype(), &kept)?);
            elementwise::scale(stream, &shift, None, InOut::Separate(args.input(OUT)?, norms.reborrow()))?;
            combine(stream, Binary::Div, InOut::Separate(gradient, shares.reborrow()), norms.into_view())?;
            return combine(stream, Binary::Mul, InOut::Separate(x, output), shares.into_view());
        }
        if reduce.total == Total::Mean {
            let divide = Function::Divide.with([x.numel() as f64 / gradient.numel() as f64, 0.0]);
            functions::apply(stream, divide, InOut::Separate(gradient, shares.reborrow()))?;
            gradient = shares.into_view();
        }
        broadcast::copy(stream, &Walk::new(x.dims(), [spread(&kept, 0), dense(x.dims())]), gradient, output)
    }
}
