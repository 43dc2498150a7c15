//! One step of an optimiser on one parameter. Each output can overwrite the input of its name.

use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure, error};
use crate::kernels::elementwise::{self, Affine};
use crate::kernels::optimizers::{self, AdamState};

const PARAM: usize = 0;
const GRAD: usize = 1;
const RATE: usize = 2;
/// The input and the output of each piece of state.
const VELOCITY: (usize, usize) = (3, 1);
const MOMENTS: [(usize, usize); 2] = [(3, 1), (4, 2)];
const POWERS: [(usize, usize); 2] = [(5, 3), (6, 4)];
const PEAK: (usize, usize) = (7, 5);
const MOMENT: (usize, usize) = (3, 1);
const MEAN_SQUARE: (usize, usize) = (4, 2);
const MEAN_GRAD: (usize, usize) = (5, 3);

pub(super) fn defs() -> Vec<OpDef> {
    let step = |def: OpDef| {
        def.computes()
            .inputs(&["Param", "Grad", "LearningRate"])
            .outputs(&["ParamOut"])
            .in_place(PARAM, 0)
            .attr("multi_precision", false)
    };
    let adam = |name, summary| {
        let def = step(OpDef::new(name, summary, Adam::new))
            .inputs(&["Moment1", "Moment2", "Beta1Pow", "Beta2Pow"])
            .optional_input("Moment2Max")
            .outputs(&["Moment1Out", "Moment2Out"])
            .optional_output("Beta1PowOut")
            .optional_output("Beta2PowOut")
            .optional_output("Moment2MaxOut")
            .attr("beta1", 0.9)
            .attr("beta2", 0.999)
            .attr("epsilon", 1e-8)
            .attr("amsgrad", false)
            .attr("use_global_beta_pow", false);
        MOMENTS
            .into_iter()
            .chain(POWERS)
            .chain([PEAK])
            .fold(def, |def, (input, output)| def.state(input, output))
    };
    vec![
        step(OpDef::new("sgd", "Param - LearningRate * Grad", |attrs| {
            attrs.require("multi_precision", false).map(|()| Sgd)
        })),
        step(OpDef::new("momentum", "SGD with the momentum `mu`, and optionally `l2_decay`", Momentum::new))
            .inputs(&["Velocity"])
            .outputs(&["VelocityOut"])
            .state(VELOCITY.0, VELOCITY.1)
            .required_attr("mu")
            .attr("use_nesterov", false)
            .attr("regularization_method", "")
            .attr("regularization_coeff", 0.0)
            .attr("rescale_grad", 1.0),
        step(OpDef::new("adagrad", "A step of Adagrad", |attrs| {
            attrs.require("multi_precision", false)?;
            Ok(Adagrad { epsilon: attrs.float("epsilon")? })
        }))
        .inputs(&["Moment"])
        .outputs(&["MomentOut"])
        .state(MOMENT.0, MOMENT.1)
        .attr("epsilon", 1e-6),
        step(OpDef::new("rmsprop", "A step of RMSProp; `centered`, it needs MeanGrad", RmsProp::new))
            .inputs(&["Moment", "MeanSquare"])
            .optional_input("MeanGrad")
            .outputs(&["MomentOut", "MeanSquareOut"])
            .optional_output("MeanGradOut")
            .state(MOMENT.0, MOMENT.1)
            .state(MEAN_SQUARE.0, MEAN_SQUARE.1)
            .state(MEAN_GRAD.0, MEAN_GRAD.1)
            .attr("epsilon", 1e-10)
            .attr("decay", 0.9)
            .attr("momentum", 0.0)
            .attr("centered", false),
        adam("adam", "A step of Adam"),
        adam("adamw", "As adam; `with_decay`, Param first shrinks by `coeff` times the rate")
            .attr("lr_ratio", 1.0)
            .attr("coeff", 0.01)
            .attr("with_decay", false),
    ]
}

/// Checks the inputs that all optimisers have and the `state` that is like the parameter, and states the outputs.
fn infer_step(cx: &mut Inference<'_>, state: &[(usize, usize)]) -> Result<()> {
    let parameter = cx.float_input(PARAM)?;
    cx.input_like(GRAD, parameter)?;
    cx.single_number(RATE)?;
    cx.set_output(0, parameter)?;
    state.iter().try_for_each(|&(input, output)| cx.set_output(output, cx.input_like(input, parameter)?))
}

struct Sgd;

impl Operator for Sgd {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        infer_step(cx, &[])
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        elementwise::sgd(cx.stream(), args.in_out()?, args.input(GRAD)?, args.input(RATE)?)
    }
}

struct Momentum(optimizers::Momentum);

impl Momentum {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        attrs.require("multi_precision", false)?;
        let decay = match attrs.string("regularization_method")? {
            "" => 0.0,
            "l2_decay" => attrs.float("regularization_coeff")?,
            other => {
                return Err(error!(
                    Invalid,
                    "attribute `regularization_method` is `{other:.200}`, not `l2_decay`"
                ));
            }
        };
        let (mu, rescale) = (attrs.float("mu")?, attrs.float("rescale_grad")?);
        Ok(Self(optimizers::Momentum { mu, rescale, decay, is_nesterov: attrs.bool("use_nesterov")?.into() }))
    }
}

impl Operator for Momentum {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        infer_step(cx, &[VELOCITY])
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let state = [args.state((PARAM, 0))?, args.state(VELOCITY)?];
        optimizers::momentum(cx.stream(), &self.0, state, args.input(GRAD)?, args.input(RATE)?)
    }
}

struct Adagrad {
    epsilon: f64,
}

impl Operator for Adagrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        infer_step(cx, &[MOMENT])
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let state = [args.state((PARAM, 0))?, args.state(MOMENT)?];
        optimizers::adagrad(cx.stream(), self.epsilon, state, args.input(GRAD)?, args.input(RATE)?)
    }
}

struct RmsProp {
    settings: optimizers::RmsProp,
    is_centred: bool,
}

impl RmsProp {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        attrs.require("multi_precision", false)?;
        let (decay, momentum, epsilon) =
            (attrs.float("decay")?, attrs.float("momentum")?, attrs.float("epsilon")?);
        Ok(Self {
            settings: optimizers::RmsProp { decay, momentum, epsilon },
            is_centred: attrs.bool("centered")?,
        })
    }
}

impl Operator for RmsProp {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let has_mean = self.is_centred || cx.optional_input(MEAN_GRAD.0).is_some();
        infer_step(cx, &[MOMENT, MEAN_SQUARE, MEAN_GRAD][..2 + usize::from(has_mean)])
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let state = [args.state((PARAM, 0))?, args.state(MOMENT)?, args.state(MEAN_SQUARE)?];
        let mean =
            (self.is_centred || args.has_output(MEAN_GRAD.1)).then(|| args.state(MEAN_GRAD)).transpose()?;
        let inputs = [args.input(GRAD)?, args.input(RATE)?];
        optimizers::rms_prop(cx.stream(), &self.settings, state, mean.filter(|_| self.is_centred), inputs)
    }
}

struct Adam {
    settings: optimizers::Adam,
    is_amsgrad: bool,
    /// Other operators advance the betas' powers.
    shares_powers: bool,
}

impl Adam {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        attrs.require("multi_precision", false)?;
        let is_adamw = attrs.defines("coeff");
        let settings = optimizers::Adam {
            beta1: attrs.float("beta1")?,
            beta2: attrs.float("beta2")?,
            epsilon: attrs.float("epsilon")?,
            rate_ratio: if is_adamw { attrs.float("lr_ratio")? } else { 1.0 },
            decay: if is_adamw && attrs.bool("with_decay")? { attrs.float("coeff")? } else { 0.0 },
        };
        for (name, beta) in [("beta1", settings.beta1), ("beta2", settings.beta2)] {
            ensure!((0.0..1.0).contains(&beta), "attribute `{name}` is {beta:?}, but must be from 0 up to 1");
        }
        Ok(Self {
            settings,
            is_amsgrad: attrs.bool("amsgrad")?,
            shares_powers: attrs.bool("use_global_beta_pow")?,
        })
    }
}

impl Operator for Adam {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        infer_step(cx, &[MOMENTS[0], MOMENTS[1], PEAK][..2 + usize::from(self.is_amsgrad)])?;
        POWERS.into_iter().try_for_each(|(input, output)| {
            cx.single_number(input)?;
            cx.set_output(output, cx.float_input(input)?)
        })
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let [first, second] =
            POWERS.map(|pair| args.has_output(pair.1).then(|| args.state(pair)).transpose());
        let powers = [first?, second?];
        let [first, second] = [0, 1].map(|at| match &powers[at] {
            Some(power) => Ok(*power.view()),
            None => args.input(POWERS[at].0),
        });
        let state = AdamState {
            parameter: args.state((PARAM, 0))?,
            moments: [args.state(MOMENTS[0])?, args.state(MOMENTS[1])?],
            peak: self.is_amsgrad.then(|| args.state(PEAK)).transpose()?,
            scalars: [args.input(RATE)?, first?, second?],
        };
        optimizers::adam(cx.stream(), &self.settings, state, args.input(GRAD)?)?;
        for (power, beta) in powers.into_iter().zip([self.settings.beta1, self.settings.beta2]) {
            if let Some(power) = power.filter(|_| !self.shares_powers) {
                elementwise::scale(cx.stream(), &Affine::new(beta, 0.0, true), None, power.into())?;
            }
        }
        Ok(())
    }
}
