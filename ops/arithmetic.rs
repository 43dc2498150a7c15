//! Functions of two tensors that broadcast against each other, their gradients, and `sum`.

use super::axes::Dims;
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::device::Stream;
use crate::error::{Result, ensure, error};
use crate::kernels::broadcast::{self, Binary, Strides, Walk, spread};
use crate::kernels::elementwise::{self, Affine};
use crate::kernels::functions;
use crate::kernels::sums::{self, Total, sum_scratch};
use crate::tensor::{DType, InOut, Shape, TensorSpec, TensorView};

const OUT_GRAD: usize = 2;

#[rustfmt::skip]
const FUNCTIONS: [(&str, &str, &str, Binary); 7] = [
    ("elementwise_add", "elementwise_add_grad", "X + Y", Binary::Add),
    ("elementwise_sub", "elementwise_sub_grad", "X - Y", Binary::Sub),
    ("elementwise_mul", "elementwise_mul_grad", "X * Y", Binary::Mul),
    ("elementwise_div", "elementwise_div_grad", "X / Y, of floats", Binary::Div),
    ("elementwise_max", "elementwise_max_grad", "The larger of X and Y; NaN if either is", Binary::Max),
    ("elementwise_min", "elementwise_min_grad", "The smaller of X and Y; NaN if either is", Binary::Min),
    ("elementwise_pow", "elementwise_pow_grad", "X to the power Y, of floats", Binary::Pow),
];

/// With whether X and Y change places.
const COMPARISONS: [(&str, &str, Binary, bool); 6] = [
    ("equal", "X == Y", Binary::Equal, false),
    ("not_equal", "X != Y", Binary::NotEqual, false),
    ("less_than", "X < Y", Binary::Less, false),
    ("less_equal", "X <= Y", Binary::LessEqual, false),
    ("greater_than", "X > Y", Binary::Less, true),
    ("greater_equal", "X >= Y", Binary::LessEqual, true),
];

pub(super) fn defs() -> Vec<OpDef> {
    let operands = |def: OpDef| def.computes().inputs(&["X", "Y"]).attr("axis", -1);
    let mut defs = Vec::new();
    for (name, gradient, summary, function) in FUNCTIONS {
        let forward = OpDef::new(name, summary, move |attrs| Pair::new(attrs, function));
        let backward =
            OpDef::new(gradient, "Its gradients", move |attrs| Pair::new(attrs, function).map(PairGrad));
        defs.push(operands(forward).outputs(&["Out"]).in_place(0, 0));
        let backward = operands(backward).inputs(&["Out@GRAD"]).optional_input("Out");
        defs.push(backward.optional_output("X@GRAD").optional_output("Y@GRAD").in_place(OUT_GRAD, 0));
    }
    for (name, summary, function, is_swapped) in COMPARISONS {
        let build = move |attrs: &Attrs<'_>| Ok(Compare { pair: Pair::new(attrs, function)?, is_swapped });
        defs.push(operands(OpDef::new(name, summary, build)).outputs(&["Out"]));
    }
    let sloped =
        |def: OpDef| def.computes().inputs(&["X", "Alpha"]).attr("mode", "all").attr("data_format", "NCHW");
    let summary =
        "X where it is positive, else Alpha * X; one Alpha for `all`, each `channel` or each `element`";
    defs.push(sloped(OpDef::new("prelu", summary, Pair::prelu)).outputs(&["Out"]).in_place(0, 0));
    let backward =
        sloped(OpDef::new("prelu_grad", "Its gradients", |attrs| Pair::prelu(attrs).map(PairGrad)));
    defs.push(
        backward
            .inputs(&["Out@GRAD"])
            .optional_output("X@GRAD")
            .optional_output("Alpha@GRAD")
            .in_place(OUT_GRAD, 0),
    );
    let sum = OpDef::new("sum", "The sum of tensors of one shape, in their order", |_| Ok(Sum));
    defs.push(sum.computes().input_list("X").outputs(&["Out"]).in_place(0, 0));
    defs
}

/// Applies `function` to tensors of one rank, in which axes of size 1 repeat.
pub(super) fn combine(stream: &Stream, function: Binary, data: InOut<'_>, y: TensorView<'_>) -> Result<()> {
    let walk = Walk::new(data.output().dims(), [spread(data.input().dims(), 0), spread(y.dims(), 0)]);
    broadcast::binary(stream, function, &walk, data, y)
}

pub(super) fn negate(stream: &Stream, data: InOut<'_>) -> Result<()> {
    elementwise::scale(stream, &Affine::new(-1.0, 0.0, true), None, data)
}

struct Pair {
    function: Binary,
    /// The axis that the first one of the operand with fewer axes lies on; without it, their last axes meet.
    axis: Option<usize>,
}

impl Pair {
    fn new(attrs: &Attrs<'_>, function: Binary) -> Result<Self> {
        let axis = attrs.int("axis")?;
        ensure!(axis >= -1, "attribute `axis` is {axis}, but must be -1 or an axis of X");
        Ok(Self { function, axis: usize::try_from(axis).ok() })
    }

    fn prelu(attrs: &Attrs<'_>) -> Result<Self> {
        let axis = match attrs.string("mode")? {
            "all" | "element" => None,
            "channel" => (!attrs.has_channels_last("data_format")?).then_some(1),
            other => {
                return Err(error!(
                    Invalid,
                    "attribute `mode` is `{other:.200}`, not `all`, `channel` or `element`"
                ));
            }
        };
        Ok(Self { function: Binary::Prelu, axis })
    }

    /// The result's axis on which an operand with `rank` axes starts.
    #[inline]
    fn start(&self, rank: usize, result_rank: usize) -> usize {
        if rank == result_rank { 0 } else { self.axis.unwrap_or(result_rank - rank) }
    }

    #[inline]
    fn strides(&self, operand: &TensorView<'_>, result: &[usize]) -> Strides {
        spread(operand.dims(), self.start(operand.dims().len(), result.len()))
    }

    fn result(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let x = if self.function.takes_integers() { cx.number_input(0) } else { cx.float_input(0) }?;
        let y = cx.input_of(1, &[x.dtype])?;
        let mismatch = || {
            let axis = self.axis.map_or(-1, |axis| axis as i64);
            error!(Invalid, "cannot broadcast X {} and Y {} with `axis` = {axis}", x.shape, y.shape)
        };
        let rank = x.shape.dims().len().max(y.shape.dims().len());
        let mut dims: Dims = (0..rank).map(|_| 1).collect();
        for operand in [x.shape.dims(), y.shape.dims()] {
            let spanned = dims
                .get_mut(self.start(operand.len(), rank)..)
                .and_then(|rest| rest.get_mut(..operand.len()));
            for (dim, &size) in spanned.ok_or_else(mismatch)?.iter_mut().zip(operand) {
                *dim = match (*dim, size) {
                    (1, size) | (size, 1) | (Shape::UNKNOWN, size) | (size, Shape::UNKNOWN) => size,
                    (earlier, size) if earlier == size => size,
                    _ => return Err(mismatch()),
                };
            }
        }
        let shape = Shape::new(&dims)?;
        ensure!(
            self.function != Binary::Prelu || shape.agrees_with(&x.shape),
            "input Alpha is {y}, which does not fit X {x}"
        );
        Ok(TensorSpec::new(x.dtype, shape))
    }
}

impl Operator for Pair {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, self.result(cx)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (data, y) = (args.in_out()?, args.input(1)?);
        let strides = [data.input(), &y].map(|operand| self.strides(operand, data.output().dims()));
        broadcast::binary(cx.stream(), self.function, &Walk::new(data.output().dims(), strides), data, y)
    }
}

struct PairGrad(Pair);

impl Operator for PairGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.float_input(0)?;
        cx.input_like(OUT_GRAD, self.0.result(cx)?)?;
        (0..2).try_for_each(|side| cx.set_output(side, cx.input(side)?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (Self(pair), stream, operands) = (self, cx.stream(), [args.input(0)?, args.input(1)?]);
        let (given, for_y) = (args.optional_input(OUT_GRAD), args.optional_output(1));
        let for_x = args.has_output(0).then(|| args.in_out()).transpose()?;
        let mut write = |side: usize, data: InOut<'_>| {
            let whole = data.input().spec().shape;
            let strides = |side: usize| pair.strides(&operands[side], whole.dims());
            let passes = matches!((pair.function, side), (Binary::Add, _) | (Binary::Sub, 0));
            let derive = |data: InOut<'_>| {
                let walk = Walk::new(whole.dims(), [0, 1].map(strides));
                broadcast::binary_grad(stream, (pair.function, side), &walk, data, operands)
            };
            if data.output().numel() == data.input().numel() {
                return if passes { stream.pass_through(data).map(drop) } else { derive(data) };
            }
            let (gradient, output) = data.separate()?;
            let mut terms =
                (!passes).then(|| args.temporary(gradient.dtype(), gradient.dims())).transpose()?;
            terms.as_mut().map_or(Ok(()), |terms| derive(InOut::Separate(gradient, terms.reborrow())))?;
            let terms = terms.as_ref().map_or(gradient, |terms| *terms.view());
            let scratch = args.scratch(DType::F64, sum_scratch(output.view().numel()))?;
            sums::sum(stream, Total::Sum, (terms, strides(side)), output, scratch)
        };
        // Y's goes first, since X's may overwrite the gradient.
        if let (Some(gradient), Some(output)) = (for_x.as_ref().map(|data| *data.input()).or(given), for_y) {
            write(1, InOut::Separate(gradient, output))?;
        }
        match for_x {
            Some(InOut::InPlace(_)) if pair.function == Binary::Add => Ok(()),
            for_x => for_x.map_or(Ok(()), |data| write(0, data)),
        }
    }
}

struct Compare {
    pair: Pair,
    is_swapped: bool,
}

impl Operator for Compare {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, TensorSpec::new(DType::Bool, self.pair.result(cx)?.shape))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let first = usize::from(self.is_swapped);
        let (x, y, output) = (args.input(first)?, args.input(1 - first)?, args.output(0)?);
        let walk = Walk::new(
            output.view().dims(),
            [&x, &y].map(|operand| self.pair.strides(operand, output.view().dims())),
        );
        let mut numbers = args.scratch(x.dtype(), output.view().numel())?;
        broadcast::binary(cx.stream(), self.pair.function, &walk, InOut::Separate(x, numbers.reborrow()), y)?;
        functions::cast(cx.stream(), numbers.into_view(), output)
    }
}

struct Sum;

impl Operator for Sum {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let first = cx.number_input(0)?;
        (1..cx.input_count()).try_for_each(|slot| cx.input_like(slot, first).map(drop))?;
        cx.set_output(0, first)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let mut data = args.in_out()?;
        for slot in 1..args.inputs.len() {
            combine(cx.stream(), Binary::Add, data.reborrow(), args.input(slot)?)?;
            data = InOut::InPlace(data.split().1);
        }
        cx.stream().pass_through(data).map(drop)
    }
}
