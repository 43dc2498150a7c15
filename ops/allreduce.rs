//! Reductions over a ring, to every rank or to one.

use super::def::Coverage;
use super::spelling::Spelling::{Legacy, Phi};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator, RingUse, Traffic};
use crate::error::{Result, ensure, error};
use crate::kernels::Reduction;
use crate::monitor::CallKind;
use crate::tensor::DType;

const X: usize = 0;
const COND: usize = 1;

pub(super) fn defs() -> Vec<OpDef> {
    let named = |name, summary, reduction| {
        OpDef::new(name, summary, move |attrs| Reduce::new(attrs, reduction))
            .collective(Legacy)
            .in_place(X, 0)
    };
    let to_root = |name, summary, reduction| named(name, summary, reduction).attr("root_id", 0);
    let typed = |name, summary| {
        let build = |attrs: &Attrs<'_>| Reduce::new(attrs, reduce_type(attrs)?);
        OpDef::new(name, summary, build).collective(Phi).in_place(X, 0).attr("reduce_type", 0)
    };
    vec![
        named(
            "c_allreduce_sum",
            "The elementwise sum over the ring; skipped if Cond is false",
            Reduction::Sum,
        )
        .optional_input("Cond")
        .covering(Coverage::WholeUnless(COND)),
        named("c_allreduce_max", "The elementwise maximum over the ring", Reduction::Max),
        named("c_allreduce_min", "The elementwise minimum over the ring", Reduction::Min),
        named("c_allreduce_prod", "The elementwise product over the ring", Reduction::Prod),
        named("c_allreduce_avg", "The elementwise mean over the ring", Reduction::Avg),
        named("mp_allreduce_sum", "As c_allreduce_sum", Reduction::Sum),
        to_root("c_reduce_sum", "The elementwise sum, on the root only", Reduction::Sum),
        to_root("c_reduce_max", "The elementwise maximum, on the root only", Reduction::Max),
        to_root("c_reduce_min", "The elementwise minimum, on the root only", Reduction::Min),
        to_root("c_reduce_prod", "The elementwise product, on the root only", Reduction::Prod),
        to_root("c_reduce_avg", "The elementwise mean, on the root only", Reduction::Avg),
        typed("all_reduce", "As c_allreduce_*; reduce_type is 0 sum, 1 max, 2 min, 3 prod or 4 avg"),
        typed("reduce", "As c_reduce_*, with the reduce_type of all_reduce").attr("root_id", 0),
    ]
}

fn reduce_type(attrs: &Attrs<'_>) -> Result<Reduction> {
    let code = attrs.int("reduce_type")?;
    let known =
        usize::try_from(code).ok().and_then(|code| Reduction::ALL[..=Reduction::Avg as usize].get(code));
    known.copied().ok_or_else(|| {
        error!(
            Invalid,
            "attribute `reduce_type` is {code}, not 0 (sum), 1 (max), 2 (min), 3 (prod) or 4 (avg)"
        )
    })
}

struct Reduce {
    ring: RingUse,
    reduction: Reduction,
    root: Option<usize>,
}

impl Reduce {
    fn new(attrs: &Attrs<'_>, reduction: Reduction) -> Result<Self> {
        let root = attrs.defines("root_id").then(|| attrs.size("root_id")).transpose()?;
        Ok(Self { ring: attrs.ring_use()?, reduction, root })
    }
}

impl Operator for Reduce {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.input(X)?;
        self.reduction.applied_to(x.dtype)?;
        self.root.map_or(Ok(()), |root| cx.check_member("root_id", root))?;
        if let Some(cond) = cx.optional_input(COND) {
            ensure!(
                cond.dtype == DType::Bool && cond.shape.numel().is_none_or(|numel| numel == 1),
                "input Cond must be one bool, not {cond}"
            );
        }
        cx.set_output(0, x)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        if let Some(cond) = args.optional_input(COND) {
            let mut runs = [0_u8];
            cx.copy(cond, &mut runs[..])?;
            if runs == [0] {
                return Ok(());
            }
        }
        let ring = cx.ring(self.ring.id())?;
        match self.root {
            None => ring.all_reduce(args.in_out()?, self.reduction),
            Some(root) if root == ring.rank() => ring.reduce(args.in_out()?, self.reduction, root),
            // The call leaves the other ranks' outputs alone.
            Some(root) => ring.reduce(cx.stream().pass_through(args.in_out()?)?, self.reduction, root),
        }
    }

    fn ring(&self) -> Option<RingUse> {
        Some(self.ring)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        let traffic = match self.root {
            None => Traffic::new(CallKind::AllReduce, cx.input(X)?),
            Some(root) => Traffic::new(CallKind::Reduce, cx.input(X)?).member(root),
        };
        Ok(vec![traffic.reduction(self.reduction)])
    }
}
