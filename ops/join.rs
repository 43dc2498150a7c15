//! Joins a list of tensors along an axis, and cuts one into a list.

use super::axes::{dims_of, resolve};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure, error, list};
use crate::kernels::{Columns, copy_columns};
use crate::tensor::{Shape, TensorSpec, TensorView};

/// The most outputs of a `split`.
const MAX_PARTS: usize = 1 << 16;

pub(super) fn defs() -> Vec<OpDef> {
    let pair =
        |[name, gradient]: [&'static str; 2], summary, [output, output_grad]: [&'static str; 2], is_new| {
            let read = move |attrs: &Attrs<'_>| Ok(Join { axis: attrs.int("axis")?, is_new });
            [
                OpDef::new(name, summary, read).input_list("X").outputs(&[output]),
                OpDef::new(gradient, "Its gradients", move |attrs| read(attrs).map(JoinGrad))
                    .inputs(&[output_grad]),
            ]
        };
    let [concat, concat_grad] =
        pair(["concat", "concat_grad"], "The tensors X, joined along `axis`", ["Out", "Out@GRAD"], false);
    let [stack, stack_grad] =
        pair(["stack", "stack_grad"], "The tensors X, along a new `axis`", ["Y", "Y@GRAD"], true);
    let split =
        OpDef::new("split", "X, cut along `axis` into `sections`, or into `num` equal parts", Split::new)
            .inputs(&["X"])
            .output_list("Out")
            .attr("sections", Vec::<i64>::new())
            .attr("num", 0);
    let gradients = [concat_grad.input_list("X"), stack_grad].map(|def| def.output_list("X@GRAD"));
    [concat, stack, split].into_iter().chain(gradients).map(|def| def.computes().attr("axis", 0)).collect()
}

/// Cuts `whole` along `axis` into the outputs from the first on. `size` gives each one's part of the axis.
fn cut(
    cx: &OpContext<'_>,
    args: &mut Args<'_>,
    (whole, axis): (TensorView<'_>, usize),
    size: impl Fn(&Args<'_>, usize) -> Result<usize>,
) -> Result<()> {
    let [rows, inner] =
        [&whole.dims()[..axis], &whole.dims()[axis + 1..]].map(|dims| dims.iter().product::<usize>());
    let mut from = Columns { offset: 0, stride: whole.dims()[axis] * inner };
    for part in 0..args.outputs.len() {
        let width = size(args, part)? * inner;
        if let Some(output) = args.optional_output(part) {
            copy_columns(
                cx.stream(),
                whole,
                from,
                output,
                Columns { offset: 0, stride: width },
                rows,
                width,
            )?;
        }
        from.offset += width;
    }
    Ok(())
}

struct Join {
    axis: i64,
    /// The parts lack the axis.
    is_new: bool,
}

impl Join {
    fn axis(&self, joined: &TensorSpec) -> Result<usize> {
        resolve("axis", self.axis, joined.shape.dims().len(), joined)
    }

    /// What the inputs from `first` on make.
    fn joined(&self, cx: &Inference<'_>, first: usize) -> Result<TensorSpec> {
        let model = cx.input(first)?;
        let mut dims = dims_of(&model);
        let axis = resolve("axis", self.axis, dims.len() + usize::from(self.is_new), &model)?;
        let others = if self.is_new { model.shape } else { model.shape.with_dim(axis, Shape::UNKNOWN)? };
        let mut total = Some(0_usize);
        for slot in first..cx.input_count() {
            let part = cx.input_like(slot, TensorSpec::new(model.dtype, others))?;
            let size = if self.is_new { Some(1) } else { part.shape.known_dim(axis) };
            total = total.zip(size).map(|(total, size)| (total + size).min(Shape::MAX_NUMEL + 1));
        }
        dims.extend(self.is_new.then_some(0));
        dims[axis..].rotate_right(usize::from(self.is_new));
        dims[axis] = total.unwrap_or(Shape::UNKNOWN);
        Ok(TensorSpec::new(model.dtype, Shape::new(&dims)?))
    }
}

impl Operator for Join {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, self.joined(cx, 0)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let mut output = args.output(0)?;
        let rows = output.view().dims()[..self.axis(output.view().spec())?].iter().product::<usize>().max(1);
        let mut to = Columns { offset: 0, stride: output.view().numel() / rows };
        for &part in args.inputs.iter().flatten() {
            let width = part.numel() / rows;
            copy_columns(
                cx.stream(),
                part,
                Columns { offset: 0, stride: width },
                output.reborrow(),
                to,
                rows,
                width,
            )?;
            to.offset += width;
        }
        Ok(())
    }
}

struct JoinGrad(Join);

impl Operator for JoinGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        if !self.0.is_new {
            cx.input_like(0, self.0.joined(cx, 1)?)?;
            return (1..cx.input_count()).try_for_each(|slot| cx.set_output(slot - 1, cx.input(slot)?));
        }
        let gradient = cx.input(0)?;
        let mut dims = dims_of(&gradient);
        let count = dims.remove(self.0.axis(&gradient)?);
        ensure!(
            count <= MAX_PARTS,
            "input Y@GRAD is {gradient}, which is no stack of up to {MAX_PARTS} tensors"
        );
        let part = TensorSpec::new(gradient.dtype, Shape::new(&dims)?);
        (0..count).try_for_each(|slot| cx.set_output(slot, part))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let gradient = args.input(0)?;
        let axis = self.0.axis(gradient.spec())?;
        let size =
            |args: &Args<'_>, part| Ok(if self.0.is_new { 1 } else { args.input(1 + part)?.dims()[axis] });
        cut(cx, args, (gradient, axis), size)
    }
}

struct Split {
    axis: i64,
    /// One of them may be -1, for the rest. Empty for equal parts.
    sections: Vec<i64>,
    /// The sum of the others.
    stated: usize,
    count: usize,
}

impl Split {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let equal_parts = attrs.size("num")?;
        let sections = if equal_parts > 0 { Vec::new() } else { attrs.ints("sections")? };
        let count = equal_parts.max(sections.len());
        ensure!((1..=MAX_PARTS).contains(&count), "`num` or `sections` must give 1 to {MAX_PARTS} parts");
        let is_sound = sections.iter().all(|size| (-1..=Shape::MAX_NUMEL as i64).contains(size))
            && sections.iter().filter(|&&size| size == -1).count() <= 1;
        ensure!(is_sound, "attribute `sections` must hold sizes, and -1 at most once");
        let stated = sections.iter().fold(0_usize, |sum, &size| sum.saturating_add(size.max(0) as usize));
        Ok(Self { axis: attrs.int("axis")?, sections, stated, count })
    }

    fn axis(&self, x: &TensorSpec) -> Result<usize> {
        resolve("axis", self.axis, x.shape.dims().len(), x)
    }

    /// The size of one part of an axis that the parts fit.
    fn size(&self, part: usize, whole: Option<usize>) -> usize {
        match (self.sections.get(part), whole) {
            (Some(&size @ 0..), _) => size as usize,
            (_, None) => Shape::UNKNOWN,
            (Some(_), Some(whole)) => whole - self.stated,
            (None, Some(whole)) => whole / self.count,
        }
    }
}

impl Operator for Split {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.input(0)?;
        let axis = self.axis(&x)?;
        let whole = x.shape.known_dim(axis);
        let misfit = whole.filter(|&whole| match &self.sections[..] {
            [] => !whole.is_multiple_of(self.count),
            sections => self.stated > whole || (self.stated < whole && !sections.contains(&-1)),
        });
        misfit.map_or(Ok(()), |whole| match &self.sections[..] {
            [] => {
                Err(error!(Invalid, "{} equal parts do not divide {whole}, axis {axis} of {x}", self.count))
            }
            sections => Err(error!(
                Invalid,
                "sections [{:.200}] do not make {whole}, axis {axis} of {x}",
                list(sections)
            )),
        })?;
        (0..self.count).try_for_each(|part| {
            cx.set_output(part, TensorSpec::new(x.dtype, x.shape.with_dim(axis, self.size(part, whole))?))
        })
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let x = args.input(0)?;
        let axis = self.axis(x.spec())?;
        cut(cx, args, (x, axis), |_, part| Ok(self.size(part, Some(x.dims()[axis]))))
    }
}
