//! The largest elements along an axis, and how often they hold the label.

use super::arithmetic::combine;
use super::axes::{dims_of, resolve};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure};
use crate::kernels::broadcast::{Binary, spread};
use crate::kernels::elementwise::fill;
use crate::kernels::functions::{self, Function};
use crate::kernels::picks::{top, top_scratch};
use crate::kernels::sums::{self, Total, sum_scratch};
use crate::tensor::{DType, InOut, Shape, TensorSpec};

const INDICES: usize = 1;
const LABEL: usize = 2;

pub(super) fn defs() -> Vec<OpDef> {
    let defs = [
        OpDef::new("top_k_v2", "The `k` largest or smallest elements along `axis`, in order", TopK::new)
            .inputs(&["X"])
            .outputs(&["Out", "Indices"])
            .attr("k", 1)
            .attr("axis", -1)
            .attr("largest", true)
            .attr("sorted", true),
        OpDef::new("arg_max", "The index of the first largest element along `axis`, or of all", ArgMax::new)
            .inputs(&["X"])
            .outputs(&["Out"])
            .attr("axis", -1)
            .attr("keepdims", false)
            .attr("flatten", false)
            .attr("dtype", DType::I64.name()),
        OpDef::new(
            "accuracy",
            "The share and the number of the rows of Indices that hold their Label",
            |_| Ok(Accuracy),
        )
        .optional_input("Out")
        .inputs(&["Indices", "Label"])
        .outputs(&["Accuracy", "Correct", "Total"]),
    ];
    defs.map(OpDef::computes).into()
}

struct TopK {
    count: usize,
    axis: i64,
    is_largest: bool,
}

impl TopK {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        Ok(Self { count: attrs.size("k")?, axis: attrs.int("axis")?, is_largest: attrs.bool("largest")? })
    }
}

impl Operator for TopK {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let (x, count) = (cx.number_input(0)?, self.count);
        let axis = resolve("axis", self.axis, x.shape.dims().len(), &x)?;
        ensure!(
            count <= x.shape.dims()[axis],
            "attribute `k` is {count}, more than X {x} has on axis {axis}"
        );
        let shape = x.shape.with_dim(axis, count)?;
        cx.set_output(0, TensorSpec::new(x.dtype, shape))?;
        cx.set_output(1, TensorSpec::new(DType::I64, shape))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (x, outputs) = (args.input(0)?, [args.output(0)?, args.output(1)?]);
        let axis = resolve("axis", self.axis, x.dims().len(), x.spec())?;
        let scratch = args.scratch(DType::I64, top_scratch(x.dims()[axis]))?;
        top(cx.stream(), (x, axis), (self.count, self.is_largest), outputs, scratch)
    }
}

struct ArgMax {
    /// Without it, X is flattened.
    axis: Option<i64>,
    keep_dims: bool,
    dtype: DType,
}

impl ArgMax {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let dtype = attrs.optional_dtype("dtype")?.unwrap_or(DType::I64);
        ensure!(
            matches!(dtype, DType::I32 | DType::I64),
            "attribute `dtype` is {dtype}, but must be int32 or int64"
        );
        let axis = (!attrs.bool("flatten")?).then(|| attrs.int("axis")).transpose()?;
        Ok(Self { axis, keep_dims: attrs.bool("keepdims")?, dtype })
    }

    /// A single number counts as flattened.
    fn axis(&self, x: &TensorSpec) -> Result<Option<usize>> {
        let rank = x.shape.dims().len();
        Ok(self.axis.map(|axis| resolve("axis", axis, rank.max(1), x)).transpose()?.filter(|_| rank > 0))
    }
}

impl Operator for ArgMax {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.number_input(0)?;
        let (axis, mut dims) = (self.axis(&x)?, dims_of(&x));
        let searched = axis.map_or(0..dims.len(), |axis| axis..axis + 1);
        ensure!(!dims[searched.clone()].contains(&0), "input X is {x}, which has no largest element");
        if self.keep_dims {
            dims[searched].fill(1);
        } else {
            dims.drain(searched);
        }
        cx.set_output(0, TensorSpec::new(self.dtype, Shape::new(&dims)?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (x, output) = (args.input(0)?, args.output(0)?);
        let (x, axis) = self.axis(x.spec())?.map_or((x.partial(0, x.numel())?, 0), |axis| (x, axis));
        let values = args.scratch(x.dtype(), output.view().numel())?;
        let mut indices = args.scratch(DType::I64, output.view().numel())?;
        let scratch = args.scratch(DType::I64, top_scratch(x.dims()[axis]))?;
        top(cx.stream(), (x, axis), (1, true), [values, indices.reborrow()], scratch)?;
        functions::cast(cx.stream(), indices.into_view(), output)
    }
}

struct Accuracy;

impl Operator for Accuracy {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let indices = cx.input_of(INDICES, &[DType::I64])?;
        ensure!(indices.shape.dims().len() == 2, "input Indices is {indices}, but must be 2-D");
        cx.one_per_row(LABEL, &[DType::I64], &indices)?;
        let mut outputs = [DType::F32, DType::I32, DType::I32].into_iter().enumerate();
        outputs.try_for_each(|(slot, dtype)| cx.set_output(slot, TensorSpec::new(dtype, Shape::SCALAR)))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, indices) = (cx.stream(), args.input(INDICES)?);
        let (rows, mut matches) = (indices.dims()[0], args.temporary(DType::I64, indices.dims())?);
        let labels = args.input(LABEL)?.reshape(&[rows, 1])?;
        combine(stream, Binary::Equal, InOut::Separate(indices, matches.reborrow()), labels)?;

        let mut doubles = args.scratch(DType::F64, indices.numel() + rows + 1)?;
        let (mut correct, mut hits) = (doubles.take_front(1)?, doubles.take_front(rows)?);
        let mut scratch = args.scratch(DType::F64, sum_scratch(rows))?;
        functions::cast(stream, matches.into_view(), doubles.reborrow())?;
        let matches = doubles.into_view().reshape(indices.dims())?;
        sums::sum(stream, Total::Sum, (matches, spread(&[rows, 1], 0)), hits.reborrow(), scratch.reborrow())?;
        functions::apply(stream, Function::Sign.with([0.0; 2]), hits.reborrow().into())?;
        sums::sum(stream, Total::Sum, (hits.into_view(), spread(&[1], 0)), correct.reborrow(), scratch)?;

        functions::cast(stream, *correct.view(), args.output(1)?)?;
        functions::apply(
            stream,
            Function::Divide.with([rows.max(1) as f64, 0.0]),
            correct.reborrow().into(),
        )?;
        functions::cast(stream, correct.into_view(), args.output(0)?)?;
        fill(stream, rows as u64, args.output(2)?)
    }
}
