//! Operators that keep a tensor's elements and change its axes, and their gradients.

use super::axes::{Dims, dims_of, product, resolve};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure, error, list};
use crate::kernels::broadcast::{self, Walk, dense};
use crate::tensor::{Shape, TensorSpec};

/// An empty tensor whose dimensions after the first are those of X, which is all that a gradient needs.
const X_SHAPE: usize = 1;

pub(super) fn defs() -> Vec<OpDef> {
    let pair = |[name, gradient]: [&'static str; 2], summary, read: fn(&Attrs<'_>) -> Result<Change>| {
        let backward =
            move |attrs: &Attrs<'_>| Ok(Undo(attrs.defines("axis").then(|| read(attrs)).transpose()?));
        [
            OpDef::new(name, summary, read).inputs(&["X"]).outputs(&["Out"]).optional_output("XShape"),
            OpDef::new(gradient, "Its gradient", backward)
                .inputs(&["Out@GRAD"])
                .optional_input("XShape")
                .optional_input("X")
                .outputs(&["X@GRAD"]),
        ]
        .map(OpDef::computes)
    };
    let none = Vec::<i64>::new;
    let reshape = pair(
        ["reshape2", "reshape2_grad"],
        "X under `shape`, where 0 keeps a size and -1 is the rest",
        |attrs| attrs.per_axis("shape").map(Change::Reshape),
    );
    let squeeze =
        pair(["squeeze2", "squeeze2_grad"], "X without the sizes of 1 at `axes`, or at all axes", |attrs| {
            attrs.per_axis("axes").map(Change::Squeeze)
        });
    let unsqueeze = pair(
        ["unsqueeze2", "unsqueeze2_grad"],
        "X with a size of 1 put in at each of `axes` in turn",
        |attrs| attrs.per_axis("axes").map(Change::Unsqueeze),
    );
    let names = ["flatten_contiguous_range", "flatten_contiguous_range_grad"];
    let flatten = pair(names, "X with the axes from `start_axis` to `stop_axis` merged", |attrs| {
        Ok(Change::Flatten(attrs.int("start_axis")?, attrs.int("stop_axis")?))
    });
    let transpose = pair(["transpose2", "transpose2_grad"], "X with its axes in the order `axis`", |attrs| {
        attrs.per_axis("axis").map(Change::Transpose)
    });
    let pairs = [
        reshape.map(|def| def.attr("shape", none())),
        squeeze.map(|def| def.attr("axes", none())),
        unsqueeze.map(|def| def.attr("axes", none())),
        flatten.map(|def| def.attr("start_axis", 1).attr("stop_axis", 1)),
        transpose.map(|def| def.required_attr("axis")),
    ];
    pairs.into_iter().flatten().collect()
}

enum Change {
    Reshape(Vec<i64>),
    Squeeze(Vec<i64>),
    Unsqueeze(Vec<i64>),
    Flatten(i64, i64),
    Transpose(Vec<i64>),
}

/// For each axis of a transpose, the axis of `x` that it is.
fn order(axes: &[i64], x: &TensorSpec) -> Result<Dims> {
    let rank = x.shape.dims().len();
    let order = axes.iter().map(|&axis| resolve("axis", axis, rank, x)).collect::<Result<Dims>>()?;
    let is_whole = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
    ensure!(is_whole, "attribute `axis` is [{}], but must name each axis of {x} once", list(axes));
    Ok(order)
}

fn reshaped(wanted: &[i64], x: &TensorSpec) -> Result<Dims> {
    let misfit = || error!(Invalid, "cannot reshape {x} to [{}]", list(wanted));
    let size = |(axis, &size): (usize, &i64)| match size {
        0 => x.shape.dims().get(axis).copied().ok_or_else(misfit),
        -1 => Ok(1),
        _ => usize::try_from(size).map_err(|_| misfit()),
    };
    let mut dims = wanted.iter().enumerate().map(size).collect::<Result<Dims>>()?;
    let counts = x.shape.numel().zip(Shape::new(&dims)?.numel());
    let mut open = wanted.iter().enumerate().filter(|(_, size)| **size == -1);
    match (open.next(), open.next(), counts) {
        (None, _, _) if counts.is_none_or(|(given, made)| given == made) => {}
        (Some((axis, _)), None, None) => dims[axis] = Shape::UNKNOWN,
        (Some((axis, _)), None, Some((given, made @ 1..))) if given.is_multiple_of(made) => {
            dims[axis] = given / made
        }
        _ => return Err(misfit()),
    }
    Ok(dims)
}

impl Change {
    fn dims(&self, x: &TensorSpec) -> Result<Dims> {
        let (mut dims, rank) = (dims_of(x), x.shape.dims().len());
        match self {
            Self::Reshape(wanted) => return reshaped(wanted, x),
            Self::Transpose(axes) => return Ok(order(axes, x)?.iter().map(|&axis| dims[axis]).collect()),
            Self::Squeeze(axes) => {
                let named = axes
                    .iter()
                    .map(|&axis| resolve("axes", axis, rank.max(1), x))
                    .collect::<Result<Dims>>()?;
                let mut is_named = (0..rank).map(|axis| named.is_empty() || named.contains(&axis));
                dims.retain(|dim| (is_named.next(), *dim) != (Some(true), 1));
            }
            Self::Unsqueeze(axes) => {
                for &axis in axes {
                    dims.insert(resolve("axes", axis, dims.len() + 1, x)?, 1);
                }
            }
            &Self::Flatten(start, stop) => {
                dims.extend((rank == 0).then_some(1));
                let (first, last) = (
                    resolve("start_axis", start, dims.len(), x)?,
                    resolve("stop_axis", stop, dims.len(), x)?,
                );
                ensure!(
                    first <= last,
                    "attribute `start_axis` is {start}, which comes after `stop_axis`, {stop}"
                );
                dims[first] = product(&dims[first..=last])?;
                dims.drain(first + 1..=last);
            }
        }
        Ok(dims)
    }
}

impl Operator for Change {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.input(0)?;
        // A dynamic size may turn out to be 1.
        cx.guessed = matches!(self, Self::Squeeze(_)) && !x.shape.is_known();
        cx.set_output(0, TensorSpec::new(x.dtype, Shape::new(&self.dims(&x)?)?))?;
        let marked: Dims = [0].into_iter().chain(dims_of(&x)).collect();
        Shape::new(&marked).map_or(Ok(()), |shape| cx.set_output(X_SHAPE, TensorSpec::new(x.dtype, shape)))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (x, output) = (args.input(0)?, args.output(0)?);
        let Self::Transpose(axes) = self else { return cx.stream().copy(x, output) };
        let walk = transposed(&order(axes, x.spec())?, x.dims(), output.view().dims(), false);
        broadcast::copy(cx.stream(), &walk, x, output)
    }
}

/// A walk over a transpose, from the original or, with `is_undone`, back to it.
pub(super) fn transposed(order: &[usize], original: &[usize], dims: &[usize], is_undone: bool) -> Walk {
    let (own, mut moved) = (dense(original), [0; Shape::MAX_DIMS]);
    moved.iter_mut().zip(order).for_each(|(stride, &axis)| *stride = own[axis]);
    Walk::new(dims, if is_undone { [dense(dims), moved] } else { [moved, dense(dims)] })
}

/// Gives a gradient the axes of X again. It holds the change if that moved elements.
struct Undo(Option<Change>);

impl Operator for Undo {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let gradient = cx.input(0)?;
        let mut dims = dims_of(&gradient);
        match (&self.0, cx.optional_input(X_SHAPE)) {
            (Some(Change::Transpose(axes)), _) => {
                order(axes, &gradient)?
                    .iter()
                    .zip(gradient.shape.dims())
                    .for_each(|(&axis, &dim)| dims[axis] = dim);
            }
            (_, Some(marked)) => dims = dims_of(&marked).into_iter().skip(1).collect(),
            (_, None) => dims = dims_of(&cx.input(2)?),
        }
        let shape = Shape::new(&dims)?;
        let fits = shape.numel().zip(gradient.shape.numel()).is_none_or(|(wanted, given)| wanted == given);
        ensure!(fits, "input Out@GRAD is {gradient}, but X has the shape {shape}");
        cx.set_output(0, TensorSpec::new(gradient.dtype, shape))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (gradient, output) = (args.input(0)?, args.output(0)?);
        let Some(Change::Transpose(axes)) = &self.0 else { return cx.stream().copy(gradient, output) };
        let walk = transposed(&order(axes, gradient.spec())?, output.view().dims(), gradient.dims(), true);
        broadcast::copy(cx.stream(), &walk, gradient, output)
    }
}
