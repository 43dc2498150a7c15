//! A box cut out of a tensor, and its gradient.

use super::axes::{Dims, dims_of, resolve};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure};
use crate::kernels::broadcast::{self, Walk, dense};
use crate::kernels::elementwise::fill;
use crate::tensor::{Shape, TensorSpec};

pub(super) fn defs() -> Vec<OpDef> {
    let forward = OpDef::new(
        "slice",
        "Input from `starts` up to `ends` along `axes`, less `decrease_axis`",
        Slice::new,
    );
    let backward = OpDef::new("slice_grad", "Its gradient", |attrs| Slice::new(attrs).map(SliceGrad));
    let bounds = |def: OpDef| {
        let lists = ["axes", "starts", "ends", "decrease_axis", "infer_flags"];
        lists
            .into_iter()
            .fold(def.computes().inputs(&["Input"]), |def, name| def.attr(name, Vec::<i64>::new()))
    };
    vec![bounds(forward).outputs(&["Out"]), bounds(backward).inputs(&["Out@GRAD"]).outputs(&["Input@GRAD"])]
}

struct Slice {
    /// An axis, and the start and end along it. Negative bounds count from the end.
    bounds: Vec<[i64; 3]>,
    /// Axes of the box that have size 1 and are left out.
    dropped: Vec<i64>,
}

impl Slice {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let (axes, starts, ends) =
            (attrs.per_axis("axes")?, attrs.per_axis("starts")?, attrs.per_axis("ends")?);
        ensure!(
            starts.len() == axes.len() && ends.len() == axes.len(),
            "attributes `axes`, `starts` and `ends` differ in length"
        );
        let bounds = (0..axes.len()).map(|at| [axes[at], starts[at], ends[at]]).collect();
        Ok(Self { bounds, dropped: attrs.per_axis("decrease_axis")? })
    }

    /// The box's first index and its size along each axis.
    fn cut(&self, x: &TensorSpec) -> Result<([usize; Shape::MAX_DIMS], Dims)> {
        let (mut corner, mut dims) = ([0; Shape::MAX_DIMS], dims_of(x));
        for &[axis, start, end] in &self.bounds {
            let axis = resolve("axes", axis, dims.len(), x)?;
            let Some(size) = x.shape.known_dim(axis).map(|size| size as i64) else { continue };
            let [start, end] =
                [start, end].map(|at| if at < 0 { at + size } else { at }.clamp(0, size) as usize);
            (corner[axis], dims[axis]) = (start, end.saturating_sub(start));
        }
        Ok((corner, dims))
    }

    fn result(&self, x: &TensorSpec) -> Result<TensorSpec> {
        let (_, dims) = self.cut(x)?;
        let dropped = self.dropped.iter().map(|&axis| resolve("decrease_axis", axis, dims.len(), x));
        let dropped = dropped.collect::<Result<Dims>>()?;
        for &axis in &dropped {
            let size = dims[axis];
            ensure!(
                Shape::dims_agree(size, 1),
                "attribute `decrease_axis` names axis {axis}, whose size is {size}"
            );
        }
        let kept: Dims =
            (0..dims.len()).filter(|axis| !dropped.contains(axis)).map(|axis| dims[axis]).collect();
        Ok(TensorSpec::new(x.dtype, Shape::new(&kept)?))
    }

    /// The box's sizes, and the offset and count of the elements of `x` from its corner on.
    fn place(&self, x: &TensorSpec) -> Result<(Dims, usize, usize)> {
        let ((corner, dims), numel) = (self.cut(x)?, x.shape.numel().unwrap_or(0));
        let offset =
            corner.iter().zip(dense(x.shape.dims())).map(|(index, stride)| index * stride).sum::<usize>();
        Ok((dims, offset.min(numel), numel.saturating_sub(offset)))
    }
}

impl Operator for Slice {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, self.result(&cx.input(0)?)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let x = args.input(0)?;
        let (dims, offset, rest) = self.place(x.spec())?;
        let walk = Walk::new(&dims, [dense(x.dims()), dense(&dims)]);
        broadcast::copy(cx.stream(), &walk, x.partial(offset, rest)?, args.output(0)?)
    }
}

struct SliceGrad(Slice);

impl Operator for SliceGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.input(0)?;
        cx.input_like(1, self.0.result(&x)?)?;
        cx.set_output(0, x)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (x, mut output) = (args.input(0)?, args.output(0)?);
        let (dims, offset, rest) = self.0.place(x.spec())?;
        fill(cx.stream(), 0, output.reborrow())?;
        let walk = Walk::new(&dims, [dense(&dims), dense(x.dims())]);
        broadcast::copy(cx.stream(), &walk, args.input(1)?, output.partial(offset, rest)?)
    }
}
