//! Dropout, and its gradient.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::device::Stream;
use crate::error::{Result, ensure, error};
use crate::kernels::elementwise::{self, Affine};
use crate::kernels::functions;
use crate::kernels::random::{self, Distribution};
use crate::tensor::{DType, InOut, TensorSpec, TensorView};

const MASK: usize = 1;

pub(super) fn defs() -> Vec<OpDef> {
    let forward = OpDef::new("dropout", "X, with each element 0 by the chance `dropout_prob`", Dropout::new)
        .inputs(&["X"])
        .outputs(&["Out"])
        .optional_output("Mask");
    let backward = OpDef::new("dropout_grad", "Its gradient", |attrs| Dropout::new(attrs).map(DropoutGrad))
        .inputs(&["Out@GRAD", "Mask"])
        .outputs(&["X@GRAD"]);
    let settings = |def: OpDef| {
        let def = def.computes().in_place(0, 0).attr("dropout_prob", 0.5).attr("is_test", false);
        def.attr("dropout_implementation", "downgrade_in_infer").attr("fix_seed", false).attr("seed", 0)
    };
    [forward, backward].map(settings).into()
}

pub(crate) struct Dropout {
    /// The chance that an element is dropped; 0 in a test.
    chance: f64,
    /// What the others are multiplied by.
    factor: f64,
    /// With it, every run drops the same elements.
    fixed_seed: Option<u64>,
    /// Where a plan's runs start counting their seeds.
    first_seed: OnceLock<u64>,
    runs: AtomicU64,
}

impl Dropout {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let (chance, is_test) = (attrs.float("dropout_prob")?, attrs.bool("is_test")?);
        ensure!(
            (0.0..=1.0).contains(&chance),
            "attribute `dropout_prob` is {chance:?}, but must be from 0 to 1"
        );
        let factor = match (attrs.string("dropout_implementation")?, is_test) {
            ("upscale_in_train", false) if chance < 1.0 => 1.0 / (1.0 - chance),
            ("downgrade_in_infer", true) => 1.0 - chance,
            ("upscale_in_train" | "downgrade_in_infer", _) => 1.0,
            (other, _) => {
                return Err(error!(
                    Invalid,
                    "attribute `dropout_implementation` is `{other:.200}`, not `upscale_in_train` or `downgrade_in_infer`"
                ));
            }
        };
        Ok(Self {
            chance: if is_test { 0.0 } else { chance },
            factor,
            fixed_seed: attrs.bool("fix_seed")?.then_some(attrs.int("seed")? as u64),
            first_seed: OnceLock::new(),
            runs: AtomicU64::new(0),
        })
    }

    /// Makes its draws a function of the job's `seed`, its `number` among the program's dropouts, and the run.
    pub(crate) fn seed_with(&self, seed: u32, number: usize) {
        self.first_seed.get_or_init(|| u64::from(seed).rotate_right(32).wrapping_add((number as u64) << 40));
    }

    /// Scales the elements where `kept` is positive, and writes 0 for the others.
    fn apply(&self, stream: &Stream, mut data: InOut<'_>, kept: TensorView<'_>) -> Result<()> {
        elementwise::relu_grad(stream, data.reborrow(), kept)?;
        elementwise::scale(stream, &Affine::new(self.factor, -0.0, true), None, data.split().1.into())
    }
}

impl Operator for Dropout {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.float_input(0)?;
        cx.set_output(0, x)?;
        cx.set_output(MASK, TensorSpec::new(DType::U8, x.shape))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, data) = (cx.stream(), args.in_out()?);
        let (dtype, count) = (data.input().dtype(), data.input().numel());
        let next = || Some(self.first_seed.get()?.wrapping_add(self.runs.fetch_add(1, Ordering::Relaxed)));
        // These numbers lie below 2, so cutting off their fractions gives the mask.
        let range = Distribution::Uniform { min: 1.0 - self.chance, max: 2.0 - self.chance };
        let mut draws = args.scratch(DType::F64, count)?;
        random::fill(stream, range, self.fixed_seed.or_else(next), draws.reborrow())?;
        let mut mask = args.optional_output(MASK).map_or_else(|| args.scratch(DType::U8, count), Ok)?;
        functions::cast(stream, draws.into_view(), mask.reborrow())?;
        let mut kept = args.scratch(dtype, count)?;
        functions::cast(stream, mask.into_view(), kept.reborrow())?;
        self.apply(stream, data, kept.into_view())
    }
}

struct DropoutGrad(Dropout);

impl Operator for DropoutGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let gradient = cx.float_input(0)?;
        cx.input_like(MASK, TensorSpec::new(DType::U8, gradient.shape))?;
        cx.set_output(0, gradient)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (data, mask) = (args.in_out()?, args.input(MASK)?);
        let mut kept = args.scratch(data.input().dtype(), mask.numel())?;
        functions::cast(cx.stream(), mask, kept.reborrow())?;
        self.0.apply(cx.stream(), data, kept.into_view())
    }
}
