//! Rows of a table by index: `gather`, the sharded `c_embedding`, and their gradients.

use arrayvec::ArrayVec;

use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure, error};
use crate::kernels::rows::{self, Lookup};
use crate::tensor::{DType, Shape, TensorSpec};

const TABLE: usize = 0;
const INDICES: usize = 1;
const OUT_GRAD: usize = 2;

pub(super) fn defs() -> Vec<OpDef> {
    let gathers = |def: OpDef| def.with_cuda_kernel().inputs(&["X", "Index"]).attr("axis", 0);
    let embeds = |def: OpDef| {
        def.with_cuda_kernel().inputs(&["W", "Ids"]).attr("start_index", 0).attr("vocab_size", -1)
    };
    vec![
        gathers(OpDef::new("gather", "The rows of X that Index names", gather)).outputs(&["Out"]),
        gathers(OpDef::new("gather_grad", "The gradient of gather; repeated rows add up", |attrs| {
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
    ]
}

fn gather(attrs: &Attrs<'_>) -> Result<Rows> {
    let axis = attrs.int("axis")?;
    ensure!(axis == 0, "attribute `axis` is {axis}, but only 0 is supported");
    Ok(Rows(Lookup::Gather))
}

fn embedding(attrs: &Attrs<'_>) -> Result<Rows> {
    let vocabulary = Some(attrs.int("vocab_size")?).filter(|&size| size >= 0);
    Ok(Rows(Lookup::Embedding { start: attrs.size("start_index")? as i64, vocabulary }))
}

struct Rows(Lookup);

impl Rows {
    fn picked(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let (table, indices) = (cx.input(TABLE)?, cx.input_of(INDICES, &[DType::I32, DType::I64])?);
        let (outer, row) = match (self.0, indices.shape.dims(), table.shape.dims()) {
            (Lookup::Gather, _, []) => return Err(error!(Invalid, "input X is {table}, which has no rows")),
            (Lookup::Gather, outer @ ([] | [_] | [_, 1]), [_, row @ ..]) => {
                (&outer[..outer.len().min(1)], row)
            }
            (Lookup::Gather, ..) => return Err(error!(Invalid, "input Index is {indices}, but must be 1-D")),
            (Lookup::Embedding { .. }, outer, [_, row @ ..]) if row.len() == 1 => (outer, row),
            (Lookup::Embedding { .. }, ..) => {
                return Err(error!(Invalid, "input W is {table}, but must be 2-D"));
            }
        };
        let dims: ArrayVec<_, { Shape::MAX_DIMS + 1 }> = outer.iter().chain(row).copied().collect();
        Ok(TensorSpec::new(table.dtype, Shape::new(&dims)?))
    }
}

impl Operator for Rows {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, self.picked(cx)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        rows::gather(cx.stream(), self.0, args.input(TABLE)?, args.input(INDICES)?, args.output(0)?)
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
        let (Rows(lookup), indices) = (&self.0, args.input(INDICES)?);
        let scratch = args.scratch(DType::U8, rows::gather_grad_scratch(indices.numel()))?;
        rows::gather_grad(cx.stream(), *lookup, args.input(OUT_GRAD)?, indices, args.output(0)?, scratch)
    }
}
