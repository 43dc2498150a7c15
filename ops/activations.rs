//! Functions of one float, and their gradients. All of them can work in place.

use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure};
use crate::kernels::functions::{self, Function, Unary};

/// The gradient's slots. It reads X or Out, and Paddle may pass both.
const OUT_GRAD: usize = 0;
const X: usize = 1;
const OUT: usize = 2;

#[rustfmt::skip]
const PLAIN: [([&str; 2], &str, Function); 15] = [
    (["abs", "abs_grad"], "The magnitude of X", Function::Abs),
    (["acos", "acos_grad"], "The angle whose cosine is X", Function::Acos),
    (["cos", "cos_grad"], "The cosine of X", Function::Cos),
    (["exp", "exp_grad"], "e to the power X", Function::Exp),
    (["log", "log_grad"], "The natural logarithm of X", Function::Log),
    (["reciprocal", "reciprocal_grad"], "1 / X", Function::Reciprocal),
    (["relu6", "relu6_grad"], "X, limited to the range from 0 to 6", Function::Relu6),
    (["rsqrt", "rsqrt_grad"], "1 / sqrt(X)", Function::Rsqrt),
    (["sigmoid", "sigmoid_grad"], "1 / (1 + exp(-X))", Function::Sigmoid),
    (["sign", "sign_grad"], "1 where X is positive and -1 where it is negative, else X", Function::Sign),
    (["silu", "silu_grad"], "X * sigmoid(X)", Function::Silu),
    (["sqrt", "sqrt_grad"], "The square root of X", Function::Sqrt),
    (["square", "square_grad"], "X * X", Function::Square),
    (["swish", "swish_grad"], "As silu", Function::Silu),
    (["tanh", "tanh_grad"], "The hyperbolic tangent of X", Function::Tanh),
];

const HARD_SWISH: [(&str, f64); 3] = [("threshold", 6.0), ("scale", 6.0), ("offset", 3.0)];

pub(super) fn defs() -> Vec<OpDef> {
    let plain =
        PLAIN.map(|(names, summary, function)| pair(names, summary, move |_| Ok(function.with([0.0; 2]))));
    let gelu = pair(["gelu", "gelu_grad"], "X times the normal distribution function of X", |attrs| {
        Ok(if attrs.bool("approximate")? { Function::GeluTanh } else { Function::Gelu }.with([0.0; 2]))
    });
    let leaky = pair(["leaky_relu", "leaky_relu_grad"], "alpha * X where X is negative, else X", |attrs| {
        Ok(Function::LeakyRelu.with([attrs.float("alpha")?, 0.0]))
    });
    let elu = pair(["elu", "elu_grad"], "X where it is positive, else alpha * (exp(X) - 1)", |attrs| {
        Ok(Function::Elu.with([attrs.float("alpha")?, 0.0]))
    });
    let summary = "log(1 + exp(beta * X)) / beta, or X where beta * X is above `threshold`";
    let softplus = pair(["softplus", "softplus_grad"], summary, |attrs| {
        Ok(Function::Softplus.with([attrs.float("beta")?, attrs.float("threshold")?]))
    });
    let pow = pair(["pow", "pow_grad"], "X to the power `factor`", |attrs| {
        let exponent = attrs.float("factor")?;
        Ok(if exponent == 2.0 { Function::Square } else { Function::Pow }.with([exponent, 0.0]))
    });
    let clip = pair(["clip", "clip_grad"], "X, limited to the range from `min` to `max`", |attrs| {
        let (min, max) = (attrs.float("min")?, attrs.float("max")?);
        ensure!(min <= max, "attributes `min` and `max` are {min:?} and {max:?}, which is no range");
        Ok(Function::Clip.with([min, max]))
    });
    let hard = pair(["hard_swish", "hard_swish_grad"], "X * relu6(X + 3) / 6", |attrs| {
        for (name, supported) in HARD_SWISH {
            let value = attrs.float(name)?;
            ensure!(value == supported, "attribute `{name}` is {value:?}, but only {supported} is supported");
        }
        Ok(Function::HardSwish.with([0.0; 2]))
    });
    let with_attributes = [
        hard.map(|def| HARD_SWISH.into_iter().fold(def, |def, (name, value)| def.attr(name, value))),
        gelu.map(|def| def.attr("approximate", false)),
        leaky.map(|def| def.attr("alpha", 0.02)),
        elu.map(|def| def.attr("alpha", 1.0)),
        softplus.map(|def| def.attr("beta", 1.0).attr("threshold", 20.0)),
        pow.map(|def| def.attr("factor", 1.0)),
        clip.map(|def| def.required_attr("min").required_attr("max")),
    ];
    plain.into_iter().chain(with_attributes).flatten().collect()
}

fn pair(
    [name, gradient]: [&'static str; 2],
    summary: &'static str,
    read: impl Fn(&Attrs<'_>) -> Result<Unary> + Copy + Send + Sync + 'static,
) -> [OpDef; 2] {
    [
        OpDef::new(name, summary, move |attrs| read(attrs).map(Apply)).inputs(&["X"]).outputs(&["Out"]),
        OpDef::new(gradient, "Its gradient", move |attrs| read(attrs).map(Derive))
            .inputs(&["Out@GRAD"])
            .optional_input("X")
            .optional_input("Out")
            .outputs(&["X@GRAD"]),
    ]
    .map(|def| def.computes().in_place(0, 0))
}

struct Apply(Unary);

impl Operator for Apply {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.float_input(0)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        functions::apply(cx.stream(), self.0, args.in_out()?)
    }
}

struct Derive(Unary);

impl Derive {
    fn saved(&self) -> usize {
        if self.0.function.derives_from_value() { OUT } else { X }
    }
}

impl Operator for Derive {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.input_like(OUT_GRAD, cx.float_input(self.saved())?)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        functions::derive(cx.stream(), self.0, args.in_out()?, args.input(self.saved())?)
    }
}
