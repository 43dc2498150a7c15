//! Negative log-likelihoods: of a class among log-probabilities, and of a label under a sigmoid.

use super::arithmetic::{combine, negate};
use super::fill::bits_of;
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::device::Stream;
use crate::error::{Result, error};
use crate::kernels::broadcast::{Binary, spread};
use crate::kernels::elementwise::{fill, relu_grad as keep_where_positive};
use crate::kernels::functions::{self, Function};
use crate::kernels::picks::Labelled;
use crate::kernels::sums::{self, Total, sum_scratch};
use crate::tensor::{DType, InOut, Shape, TensorSpec, TensorView, TensorViewMut};

const X: usize = 0;
const LABEL: usize = 1;
const WEIGHT: usize = 2;
const NLL_GRAD: usize = 3;
const TOTAL_WEIGHT: usize = 4;
const SIGMOID_GRAD: usize = 2;

pub(super) fn defs() -> Vec<OpDef> {
    let loss = |def: OpDef| def.computes().inputs(&["X", "Label"]).attr("ignore_index", -100);
    let nll = |def: OpDef| loss(def).optional_input("Weight").attr("reduction", "mean");
    let sigmoid = |def: OpDef| loss(def).attr("normalize", false);
    let summary = "The cross entropy of each sigmoid(X) with its Label, a probability";
    let backward = |attrs: &Attrs<'_>| Sigmoid::new(attrs).map(SigmoidGrad);
    vec![
        nll(OpDef::new("nll_loss", "Minus X at each row's Label, times that class's Weight", Nll::new))
            .outputs(&["Out", "Total_weight"]),
        nll(OpDef::new("nll_loss_grad", "Its gradient", |attrs| Nll::new(attrs).map(NllGrad)))
            .inputs(&["Out@GRAD", "Total_weight"])
            .outputs(&["X@GRAD"]),
        sigmoid(OpDef::new("sigmoid_cross_entropy_with_logits", summary, Sigmoid::new)).outputs(&["Out"]),
        sigmoid(OpDef::new("sigmoid_cross_entropy_with_logits_grad", "Its gradient", backward))
            .inputs(&["Out@GRAD"])
            .outputs(&["X@GRAD"]),
    ]
}

fn fill_with(stream: &Stream, value: f64, output: TensorViewMut<'_>) -> Result<()> {
    fill(stream, bits_of("value", None, value, output.view().dtype())?, output)
}

struct Nll {
    ignored: i64,
    /// Without it, each row has its own loss.
    total: Option<Total>,
}

impl Nll {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let total = match attrs.string("reduction")? {
            "none" => None,
            "sum" => Some(Total::Sum),
            "mean" => Some(Total::Mean),
            other => {
                return Err(error!(
                    Invalid,
                    "attribute `reduction` is `{other:.200}`, not `none`, `sum` or `mean`"
                ));
            }
        };
        Ok(Self { ignored: attrs.int("ignore_index")?, total })
    }

    fn loss(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let x = cx.wide_float_input(X)?;
        let &[rows, classes] = x.shape.dims() else {
            return Err(error!(Invalid, "input X is {x}, but only 2-D matrices are supported"));
        };
        cx.one_per_row(LABEL, &[DType::I64], &x)?;
        if cx.optional_input(WEIGHT).is_some() {
            cx.input_like(WEIGHT, TensorSpec::new(x.dtype, Shape::new(&[classes])?))?;
        }
        Ok(TensorSpec::new(x.dtype, if self.total.is_some() { Shape::SCALAR } else { Shape::new(&[rows])? }))
    }

    fn layout(&self, x: &TensorView<'_>) -> Labelled {
        Labelled { classes: x.dims()[1], stride: x.dims()[1], ignored: self.ignored }
    }

    /// Each row's weight, which is 0 if it is ignored. It takes two temporaries.
    fn weights<'a>(&self, stream: &Stream, args: &mut Args<'a>) -> Result<TensorViewMut<'a>> {
        let (x, labels, given) = (args.input(X)?, args.input(LABEL)?, args.optional_input(WEIGHT));
        let layout = Labelled { stride: 0, ..self.layout(&x) };
        let (mut ones, mut weights) =
            (args.scratch(x.dtype(), layout.classes)?, args.scratch(x.dtype(), labels.numel())?);
        given.map_or_else(|| fill_with(stream, 1.0, ones.reborrow()), |_| Ok(()))?;
        layout.take(stream, given.unwrap_or(ones.into_view()), labels, weights.reborrow())?;
        Ok(weights)
    }
}

impl Operator for Nll {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let loss = self.loss(cx)?;
        cx.set_output(0, loss)?;
        cx.set_output(1, TensorSpec::new(loss.dtype, Shape::SCALAR))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, x, mut output, mut total_weight) =
            (cx.stream(), args.input(X)?, args.output(0)?, args.output(1)?);
        let weights = self.weights(stream, args)?.into_view();
        let mut losses = args.scratch(x.dtype(), weights.numel())?;
        self.layout(&x).take(stream, x, args.input(LABEL)?, losses.reborrow())?;
        combine(stream, Binary::Mul, losses.reborrow().into(), weights)?;
        if self.total.is_none() {
            negate(stream, InOut::Separate(losses.into_view(), output))?;
            return fill(stream, 0, total_weight);
        }
        let mut scratch = args.scratch(DType::F64, sum_scratch(1))?;
        for (terms, sum) in [(losses.into_view(), output.reborrow()), (weights, total_weight.reborrow())] {
            sums::sum(stream, Total::Sum, (terms, spread(&[1], 0)), sum, scratch.reborrow())?;
        }
        negate(stream, output.reborrow().into())?;
        if self.total == Some(Total::Mean) {
            combine(stream, Binary::Div, output.reborrow().into(), *total_weight.view())?;
            // The mean of no rows is 0.
            keep_where_positive(stream, output.into(), total_weight.into_view())?;
        }
        Ok(())
    }
}

struct NllGrad(Nll);

impl Operator for NllGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let loss = self.0.loss(cx)?;
        let expect_number = |slot| cx.input_of(slot, &[loss.dtype]).and_then(|_| cx.single_number(slot));
        expect_number(TOTAL_WEIGHT)?;
        if self.0.total.is_some() {
            expect_number(NLL_GRAD)
        } else {
            cx.input_like(NLL_GRAD, loss).map(drop)
        }?;
        cx.set_output(0, cx.input(X)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (Self(nll), stream, output) = (self, cx.stream(), args.output(0)?);
        let (mut slopes, gradient) = (nll.weights(stream, args)?, args.input(NLL_GRAD)?);
        negate(stream, slopes.reborrow().into())?;
        combine(stream, Binary::Mul, slopes.reborrow().into(), gradient.partial(0, gradient.numel())?)?;
        if nll.total == Some(Total::Mean) {
            combine(stream, Binary::Div, slopes.reborrow().into(), args.input(TOTAL_WEIGHT)?.partial(0, 1)?)?;
        }
        nll.layout(output.view()).put(stream, slopes.into_view(), args.input(LABEL)?, output)
    }
}

struct Sigmoid {
    ignored: f64,
}

impl Sigmoid {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        attrs.require("normalize", false)?;
        Ok(Self { ignored: attrs.int("ignore_index")? as f64 })
    }

    /// Writes 0 where the label is the ignored one.
    fn mask(
        &self,
        stream: &Stream,
        labels: TensorView<'_>,
        mut spare: TensorViewMut<'_>,
        output: TensorViewMut<'_>,
    ) -> Result<()> {
        fill_with(stream, self.ignored, spare.reborrow())?;
        combine(stream, Binary::NotEqual, spare.reborrow().into(), labels)?;
        keep_where_positive(stream, output.into(), spare.into_view())
    }
}

impl Operator for Sigmoid {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.input_like(LABEL, cx.wide_float_input(X)?)?)
    }

    /// `max(x, 0) - x * label + log(1 + exp(-|x|))`, in which nothing overflows.
    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, x, labels, mut output) =
            (cx.stream(), args.input(X)?, args.input(LABEL)?, args.output(0)?);
        let mut term = args.temporary(x.dtype(), x.dims())?;
        functions::apply(
            stream,
            Function::Clip.with([0.0, f64::INFINITY]),
            InOut::Separate(x, output.reborrow()),
        )?;
        combine(stream, Binary::Mul, InOut::Separate(x, term.reborrow()), labels)?;
        combine(stream, Binary::Sub, output.reborrow().into(), *term.view())?;
        functions::apply(stream, Function::Abs.with([0.0; 2]), InOut::Separate(x, term.reborrow()))?;
        functions::apply(stream, Function::Softplus.with([-1.0, f64::INFINITY]), term.reborrow().into())?;
        combine(stream, Binary::Sub, output.reborrow().into(), *term.view())?;
        self.mask(stream, labels, term, output)
    }
}

struct SigmoidGrad(Sigmoid);

impl Operator for SigmoidGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.input_like(SIGMOID_GRAD, cx.input(X)?)?;
        self.0.infer(cx)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, x, labels, mut output) =
            (cx.stream(), args.input(X)?, args.input(LABEL)?, args.output(0)?);
        functions::apply(stream, Function::Sigmoid.with([0.0; 2]), InOut::Separate(x, output.reborrow()))?;
        combine(stream, Binary::Sub, output.reborrow().into(), labels)?;
        combine(stream, Binary::Mul, output.reborrow().into(), args.input(SIGMOID_GRAD)?)?;
        self.0.mask(stream, labels, args.temporary(x.dtype(), x.dims())?, output)
    }
}
