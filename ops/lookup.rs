//! Rows of a table by index: `gather`, the sharded `c_embedding`, their gradients, and `one_hot_v2`.

use super::axes::{Dims, dims_of, resolve};
use super::reshape::transposed;
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, error};
use crate::kernels::broadcast;
use crate::kernels::rows::{self, Lookup};
use crate::tensor::{DType, Shape, TensorSpec, TensorView, TensorViewMut};

const TABLE: usize = 0;
const INDICES: usize = 1;
const OUT_GRAD: usize = 2;

pub(super) fn defs() -> Vec<OpDef> {
    let gathers = |def: OpDef| def.with_cuda_kernel().inputs(&["X", "Index"]).attr("axis", 0);
    let embeds = |def: OpDef| {
        def.with_cuda_kernel().inputs(&["W", "Ids"]).attr("start_index", 0).attr("vocab_size", -1)
    };
    vec![
        gathers(OpDef::new(
            "gather",
            "The slices of X along `axis` that Index names; negative ones count from the end",
            gather,
        ))
        .outputs(&["Out"]),
        gathers(OpDef::new("gather_grad", "The gradient of gather; repeated indices add up", |attrs| {
            gather(attrs).map(RowsGrad)
        }))
        .inputs(&["Out@GRAD"])
        .outputs(&["X@GRAD"]),
        embeds(OpDef::new(
            "c_embedding",
            "Row id - start_index of W for each id, or zeros if W has no such row",
            embedding,
        ))
        .outputs(&["Out"]),
        embeds(OpDef::new("c_embedding_grad", "The gradient of c_embedding; repeated ids add up", |attrs| {
            embedding(attrs).map(RowsGrad)
        }))
        .inputs(&["Out@GRAD"])
        .outputs(&["W@GRAD"]),
        OpDef::new("one_hot_v2", "For each index, `depth` float32s with a 1 at that place", |attrs| {
            attrs.size("depth").map(OneHot)
        })
        .computes()
        .inputs(&["X"])
        .outputs(&["Out"])
        .required_attr("depth"),
    ]
}

fn gather(attrs: &Attrs<'_>) -> Result<Rows> {
    Ok(Rows { lookup: Lookup::Gather, axis: attrs.int("axis")? })
}

fn embedding(attrs: &Attrs<'_>) -> Result<Rows> {
    let vocabulary = Some(attrs.int("vocab_size")?).filter(|&size| size >= 0);
    Ok(Rows { lookup: Lookup::Embedding { start: attrs.size("start_index")? as i64, vocabulary }, axis: 0 })
}

struct Rows {
    lookup: Lookup,
    axis: i64,
}

impl Rows {
    fn axis(&self, table: &TensorSpec) -> Result<usize> {
        resolve("axis", self.axis, table.shape.dims().len(), table)
    }

    fn picked(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let (table, indices) = (cx.input(TABLE)?, cx.input_of(INDICES, &[DType::I32, DType::I64])?);
        let picks = match (self.lookup, indices.shape.dims(), table.shape.dims()) {
            (Lookup::Gather, _, []) => return Err(error!(Invalid, "input X is {table}, which has no rows")),
            (Lookup::Gather, picks @ ([] | [_] | [_, 1]), _) => &picks[..picks.len().min(1)],
            (Lookup::Gather, ..) => return Err(error!(Invalid, "input Index is {indices}, but must be 1-D")),
            (Lookup::Embedding { .. }, picks, [_, _]) => picks,
            (Lookup::Embedding { .. }, ..) => {
                return Err(error!(Invalid, "input W is {table}, but must be 2-D"));
            }
        };
        let (outer, rest) = table.shape.dims().split_at(self.axis(&table)?);
        let dims: Dims = outer.iter().chain(picks).chain(&rest[1..]).copied().collect();
        Ok(TensorSpec::new(table.dtype, Shape::new(&dims)?))
    }

    /// The sizes before, at and after the axis, unless that is the first. The kernels take only rows.
    fn around_axis(&self, table: &TensorView<'_>) -> Result<Option<[usize; 3]>> {
        let (outer, rest) = table.dims().split_at(self.axis(table.spec())?);
        Ok((!outer.is_empty()).then(|| [outer.iter().product(), rest[0], rest[1..].iter().product()]))
    }
}

/// Copies a tensor of these sizes with its first two axes exchanged.
fn exchange(
    cx: &OpContext<'_>,
    [a, b, c]: [usize; 3],
    from: TensorView<'_>,
    to: TensorViewMut<'_>,
) -> Result<()> {
    broadcast::copy(cx.stream(), &transposed(&[1, 0, 2], &[a, b, c], &[b, a, c], false), from, to)
}

impl Operator for Rows {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, self.picked(cx)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (table, indices, output) = (args.input(TABLE)?, args.input(INDICES)?, args.output(0)?);
        let Some([outer, size, inner]) = self.around_axis(&table)? else {
            return rows::gather(cx.stream(), self.lookup, table, indices, output);
        };
        let mut by_rows = args.temporary(table.dtype(), &[size, outer * inner])?;
        let mut picked = args.scratch(table.dtype(), output.view().numel())?;
        exchange(cx, [outer, size, inner], table, by_rows.reborrow())?;
        rows::gather(cx.stream(), self.lookup, by_rows.into_view(), indices, picked.reborrow())?;
        exchange(cx, [indices.numel(), outer, inner], picked.into_view(), output)
    }
}

struct RowsGrad(Rows);

impl Operator for RowsGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let table = cx.float_input(TABLE)?;
        cx.input_like(OUT_GRAD, self.0.picked(cx)?)?;
        cx.set_output(0, table)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (gradient, indices, output) = (args.input(OUT_GRAD)?, args.input(INDICES)?, args.output(0)?);
        let (lookup, scratch) =
            (self.0.lookup, args.scratch(DType::U8, rows::gather_grad_scratch(indices.numel()))?);
        let Some([outer, size, inner]) = self.0.around_axis(output.view())? else {
            return rows::gather_grad(cx.stream(), lookup, gradient, indices, output, scratch);
        };
        let mut by_rows = args.temporary(gradient.dtype(), &[size, outer * inner])?;
        let mut picked = args.scratch(gradient.dtype(), gradient.numel())?;
        exchange(cx, [outer, indices.numel(), inner], gradient, picked.reborrow())?;
        rows::gather_grad(cx.stream(), lookup, picked.into_view(), indices, by_rows.reborrow(), scratch)?;
        exchange(cx, [size, outer, inner], by_rows.into_view(), output)
    }
}

struct OneHot(usize);

impl Operator for OneHot {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let mut dims = dims_of(&cx.input_of(0, &[DType::I32, DType::I64])?);
        dims.push(self.0);
        cx.set_output(0, TensorSpec::new(DType::F32, Shape::new(&dims)?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        rows::one_hot(cx.stream(), self.0, args.input(0)?, args.output(0)?)
    }
}
