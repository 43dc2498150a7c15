//! `batch_norm`, `layer_norm` and their gradients, which compute the statistics again.

use std::ops::Range;

use super::arithmetic::combine;
use super::axes::{Dims, dims_of, product};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::device::Stream;
use crate::error::{Result, ensure};
use crate::kernels::broadcast::{Binary, spread};
use crate::kernels::elementwise::{self, Affine};
use crate::kernels::functions::{self, Function};
use crate::kernels::sums::{self, Total, sum_scratch};
use crate::tensor::{DType, InOut, Shape, TensorSpec, TensorView, TensorViewMut};

const X: usize = 0;
const SCALE: usize = 1;
const BIAS: usize = 2;
/// The inputs and outputs of `batch_norm`'s running mean and variance.
const RUNNING: [(usize, usize); 2] = [(3, 1), (4, 2)];
const SAVED: [usize; 2] = [3, 4];
const RESERVE: usize = 5;
const Y_GRAD: usize = 3;
const RUNNING_IN_GRAD: [usize; 2] = [4, 5];

pub(super) fn defs() -> Vec<OpDef> {
    let norm = |def: OpDef| {
        def.computes().inputs(&["X"]).optional_input("Scale").optional_input("Bias").attr("epsilon", 1e-5)
    };
    let batch = |def: OpDef| {
        let def = norm(def).attr("momentum", 0.9).attr("data_layout", "NCHW").attr("is_test", false);
        def.attr("use_global_stats", false).attr("trainable_statistics", false)
    };
    let layer = |def: OpDef| norm(def).attr("begin_norm_axis", 1);
    let gradients = |def: OpDef| {
        ["X@GRAD", "Scale@GRAD", "Bias@GRAD"]
            .into_iter()
            .fold(def.inputs(&["Y@GRAD"]), OpDef::optional_output)
    };
    let summary = "Each channel, less its mean and over its deviation, times Scale plus Bias";
    let forward = batch(OpDef::new("batch_norm", summary, Norm::batch)).inputs(&["Mean", "Variance"]);
    let forward = forward
        .outputs(&["Y", "MeanOut", "VarianceOut"])
        .state(RUNNING[0].0, RUNNING[0].1)
        .state(RUNNING[1].0, RUNNING[1].1);
    vec![
        ["SavedMean", "SavedVariance", "ReserveSpace"].into_iter().fold(forward, OpDef::optional_output),
        gradients(batch(OpDef::new("batch_norm_grad", "Its gradients", |attrs| {
            Norm::batch(attrs).map(NormGrad)
        })))
        .optional_input("MeanOut")
        .optional_input("VarianceOut")
        .unread_inputs(&["Mean", "Variance", "SavedMean", "SavedVariance", "ReserveSpace"]),
        layer(OpDef::new(
            "layer_norm",
            "As batch_norm, over the axes from `begin_norm_axis` on",
            Norm::layer,
        ))
        .outputs(&["Y"])
        .optional_output("Mean")
        .optional_output("Variance"),
        gradients(layer(OpDef::new("layer_norm_grad", "Its gradients", |attrs| {
            Norm::layer(attrs).map(NormGrad)
        })))
        .unread_inputs(&["Mean", "Variance"]),
    ]
}

struct Norm {
    kind: Kind,
    epsilon: f64,
}

#[derive(Clone, Copy)]
enum Kind {
    /// Without a momentum, the running statistics are used and not updated.
    Batch {
        has_channels_last: bool,
        momentum: Option<f64>,
    },
    Layer {
        first_axis: usize,
    },
}

impl Norm {
    fn batch(attrs: &Attrs<'_>) -> Result<Self> {
        let is_test = attrs.bool("is_test")? && !attrs.bool("trainable_statistics")?;
        let momentum = (!is_test && !attrs.bool("use_global_stats")?).then_some(attrs.float("momentum")?);
        let kind = Kind::Batch { has_channels_last: attrs.has_channels_last("data_layout")?, momentum };
        Ok(Self { kind, epsilon: attrs.float("epsilon")? })
    }

    fn layer(attrs: &Attrs<'_>) -> Result<Self> {
        Ok(Self {
            kind: Kind::Layer { first_axis: attrs.size("begin_norm_axis")? },
            epsilon: attrs.float("epsilon")?,
        })
    }

    fn is_frozen(&self) -> bool {
        matches!(self.kind, Kind::Batch { momentum: None, .. })
    }

    /// The axes along which the statistics differ, and those along which Scale and Bias do.
    fn axes(&self, x: &TensorSpec) -> Result<[Range<usize>; 2]> {
        let rank = x.shape.dims().len();
        match self.kind {
            Kind::Batch { has_channels_last, .. } => {
                ensure!(rank >= 2, "input X is {x}, but must have axes for the batch and the channels");
                let axis = if has_channels_last { rank - 1 } else { 1 };
                Ok([axis..axis + 1, axis..axis + 1])
            }
            Kind::Layer { first_axis } => {
                ensure!(first_axis < rank, "attribute `begin_norm_axis` is {first_axis}, but X is {x}");
                Ok([0..first_axis, first_axis..rank])
            }
        }
    }

    /// Checks X, and those of the `vectors` that are given. Returns X, and what they must be.
    fn check(&self, cx: &Inference<'_>, vectors: &[usize]) -> Result<[TensorSpec; 2]> {
        let x = cx.wide_float_input(X)?;
        let [_, axes] = self.axes(&x)?;
        let vector = TensorSpec::new(x.dtype, Shape::new(&[product(&x.shape.dims()[axes])?])?);
        for &slot in vectors.iter().filter(|&&slot| cx.optional_input(slot).is_some()) {
            cx.input_like(slot, vector)?;
        }
        Ok([x, vector])
    }
}

/// One run's statistics, in shapes that broadcast against X. They take two temporaries.
struct Statistics<'a> {
    stream: &'a Stream,
    /// The shape of Scale and Bias.
    affine: Dims,
    mean: TensorViewMut<'a>,
    variance: TensorViewMut<'a>,
    /// One over the deviation.
    factor: TensorViewMut<'a>,
    scratch: TensorViewMut<'a>,
}

impl<'a> Statistics<'a> {
    /// Takes the `given` mean and variance, or else those of X, and writes X in their terms to `standard`.
    fn new<'b: 'a>(
        norm: &Norm,
        stream: &'a Stream,
        args: &mut Args<'b>,
        given: Option<[TensorView<'_>; 2]>,
        mut standard: TensorViewMut<'_>,
    ) -> Result<Self> {
        let x = args.input(X)?;
        let [kept, affine] = norm.axes(x.spec())?.map(|axes| {
            let mut dims = dims_of(x.spec());
            (0..dims.len()).filter(|axis| !axes.contains(axis)).for_each(|axis| dims[axis] = 1);
            dims
        });
        let count = kept.iter().product();
        let mut all = args.scratch(x.dtype(), 3 * count)?;
        let [mean, variance, factor] = [(); 3].map(|()| all.take_front(count)?.reshape(&kept));
        let (mut mean, mut variance, mut factor) = (mean?, variance?, factor?);
        let mut scratch = args.scratch(DType::F64, sum_scratch(count.max(affine.iter().product())))?;
        match given {
            Some([given, _]) => stream.copy(given, mean.reborrow()),
            None => add_up(stream, Total::Mean, x, mean.reborrow(), &mut scratch),
        }?;
        combine(stream, Binary::Sub, InOut::Separate(x, standard.reborrow()), *mean.view())?;
        if let Some([_, given]) = given {
            stream.copy(given, variance.reborrow())?;
        } else {
            add_up(stream, Total::Squares, *standard.view(), variance.reborrow(), &mut scratch)?;
            let divide = Function::Divide.with([x.numel() as f64 / count as f64, 0.0]);
            functions::apply(stream, divide, variance.reborrow().into())?;
        }
        let shift = Affine::new(1.0, norm.epsilon, true);
        elementwise::scale(stream, &shift, None, InOut::Separate(*variance.view(), factor.reborrow()))?;
        functions::apply(stream, Function::Rsqrt.with([0.0; 2]), factor.reborrow().into())?;
        combine(stream, Binary::Mul, standard.into(), *factor.view())?;
        Ok(Self { stream, affine, mean, variance, factor, scratch })
    }

    /// Multiplies by Scale or adds Bias, if that is given.
    fn apply(&self, function: Binary, data: InOut<'_>, vector: Option<TensorView<'_>>) -> Result<()> {
        match vector {
            Some(vector) => combine(self.stream, function, data, vector.reshape(&self.affine)?),
            None => self.stream.pass_through(data).map(drop),
        }
    }
}

/// Sums over the axes on which `output` has the size 1.
fn add_up(
    stream: &Stream,
    total: Total,
    input: TensorView<'_>,
    output: TensorViewMut<'_>,
    scratch: &mut TensorViewMut<'_>,
) -> Result<()> {
    sums::sum(stream, total, (input, spread(output.view().dims(), 0)), output, scratch.reborrow())
}

impl Operator for Norm {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let [x, vector] = self.check(cx, &[SCALE, BIAS, RUNNING[0].0, RUNNING[1].0])?;
        cx.set_output(0, x)?;
        if let Kind::Layer { first_axis } = self.kind {
            let rows = TensorSpec::new(x.dtype, Shape::new(&x.shape.dims()[..first_axis])?);
            return (1..3).try_for_each(|slot| cx.set_output(slot, rows));
        }
        (1..RESERVE).try_for_each(|slot| cx.set_output(slot, vector))?;
        cx.set_output(RESERVE, TensorSpec::new(DType::U8, Shape::flat(0)))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, mut y) = (cx.stream(), args.output(0)?);
        let (running, momentum) = match self.kind {
            Kind::Batch { momentum, .. } => {
                (Some([args.state(RUNNING[0])?, args.state(RUNNING[1])?]), momentum)
            }
            Kind::Layer { .. } => (None, None),
        };
        let given = running
            .as_ref()
            .filter(|_| self.is_frozen())
            .map(|pair| pair.each_ref().map(|state| *state.view()));
        let statistics = Statistics::new(self, stream, args, given, y.reborrow())?;
        statistics.apply(Binary::Mul, y.reborrow().into(), args.optional_input(SCALE))?;
        statistics.apply(Binary::Add, y.into(), args.optional_input(BIAS))?;

        let Statistics { mean, variance, factor, .. } = statistics;
        let (slots, second) = if running.is_some() { (SAVED, &factor) } else { ([1, 2], &variance) };
        for (slot, value) in slots.into_iter().zip([&mean, second]) {
            args.optional_output(slot).map_or(Ok(()), |output| stream.copy(*value.view(), output))?;
        }
        let Some((running, momentum)) = running.zip(momentum) else { return Ok(()) };
        for (mut old, mut new) in running.into_iter().zip([mean, variance]) {
            elementwise::scale(stream, &Affine::new(momentum, 0.0, true), None, old.reborrow().into())?;
            elementwise::scale(stream, &Affine::new(1.0 - momentum, 0.0, true), None, new.reborrow().into())?;
            let new = new.into_view().reshape(old.view().dims())?;
            combine(stream, Binary::Add, old.into(), new)?;
        }
        Ok(())
    }
}

struct NormGrad(Norm);

impl Operator for NormGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let [x, vector] = self.0.check(cx, &[SCALE, BIAS, RUNNING_IN_GRAD[0], RUNNING_IN_GRAD[1]])?;
        if self.0.is_frozen() {
            RUNNING_IN_GRAD.into_iter().try_for_each(|slot| cx.input(slot).map(drop))?;
        }
        cx.input_like(Y_GRAD, x)?;
        [x, vector, vector].into_iter().enumerate().try_for_each(|(slot, spec)| cx.set_output(slot, spec))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (Self(norm), stream, gradient) = (self, cx.stream(), args.input(Y_GRAD)?);
        let mut standard = args.temporary(gradient.dtype(), gradient.dims())?;
        let mut terms = args.temporary(gradient.dtype(), gradient.dims())?;
        let [mean, variance] =
            RUNNING_IN_GRAD.map(|slot| args.optional_input(slot).filter(|_| norm.is_frozen()));
        let mut statistics =
            Statistics::new(norm, stream, args, mean.zip(variance).map(Into::into), standard.reborrow())?;
        combine(stream, Binary::Mul, InOut::Separate(gradient, terms.reborrow()), *standard.view())?;
        for (slot, terms) in [(SCALE, *terms.view()), (BIAS, gradient)] {
            if let Some(output) = args.optional_output(slot) {
                add_up(
                    stream,
                    Total::Sum,
                    terms,
                    output.reshape(&statistics.affine)?,
                    &mut statistics.scratch,
                )?;
            }
        }
        let Some(mut output) = args.optional_output(X) else { return Ok(()) };
        statistics.apply(
            Binary::Mul,
            InOut::Separate(gradient, output.reborrow()),
            args.optional_input(SCALE),
        )?;
        let Statistics { mean: mut spare, factor, mut scratch, .. } = statistics;
        if !norm.is_frozen() {
            // What would only shift or stretch X has no effect, and is taken out.
            combine(
                stream,
                Binary::Mul,
                InOut::Separate(*output.view(), terms.reborrow()),
                *standard.view(),
            )?;
            add_up(stream, Total::Mean, terms.into_view(), spare.reborrow(), &mut scratch)?;
            combine(stream, Binary::Mul, standard.reborrow().into(), *spare.view())?;
            add_up(stream, Total::Mean, *output.view(), spare.reborrow(), &mut scratch)?;
            combine(stream, Binary::Sub, output.reborrow().into(), spare.into_view())?;
            combine(stream, Binary::Sub, output.reborrow().into(), standard.into_view())?;
        }
        combine(stream, Binary::Mul, output.into(), factor.into_view())
    }
}
