//! Tensor parallelism's moves between a whole last axis and each rank's part of it.

use super::spelling::Spelling::Legacy;
use super::{Args, Attrs, Inference, Membership, OpContext, OpDef, Operator, RingUse, Traffic};
use crate::error::{Result, error};
use crate::kernels::{Columns, copy_columns};
use crate::monitor::CallKind;
use crate::tensor::{TensorSpec, TensorView};

pub(super) fn defs() -> Vec<OpDef> {
    let concat = |attrs: &Attrs<'_>| Ok(Concat { ring: attrs.ring_use()?, membership: attrs.membership()? });
    let split = |attrs: &Attrs<'_>| Ok(Split { ring_id: attrs.ring_id()?, membership: attrs.membership()? });
    let unary = |def: OpDef, on_calc: bool| {
        def.inputs(Legacy.input())
            .outputs(Legacy.output())
            .attr("ring_id", 0)
            .attr("use_calc_stream", on_calc)
    };
    let sharded = |def, on_calc| {
        unary(def, on_calc).with_cuda_kernel().ring_attr("rank", Some(0)).ring_attr("nranks", Some(1))
    };
    vec![
        sharded(OpDef::new("c_concat", "Every rank's X, joined along the last axis", concat), true),
        sharded(OpDef::new("c_split", "This rank's part of the last axis; sends nothing", split), false),
        unary(OpDef::new("c_identity", "A copy; sends nothing", |_| Ok(Identity)), true)
            .on_any_place()
            .in_place(0, 0),
    ]
}

fn last_axis(x: &TensorSpec) -> Result<usize> {
    x.shape
        .dims()
        .len()
        .checked_sub(1)
        .ok_or_else(|| error!(Invalid, "input X is 0-d, so it has no last axis"))
}

/// The number of rows, and the length of each.
fn matrix(x: &TensorView<'_>) -> (usize, usize) {
    x.dims().split_last().map_or((1, 1), |(width, outer)| (outer.iter().product(), *width))
}

struct Concat {
    ring: RingUse,
    membership: Membership,
}

impl Operator for Concat {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        self.membership.check(cx)?;
        let x = cx.input(0)?;
        cx.set_output(0, TensorSpec::new(x.dtype, x.shape.joined(last_axis(&x)?, cx.ring_size())?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (ring, x, mut out) = (cx.ring(self.ring.id())?, args.input(0)?, args.output(0)?);
        let (rows, width) = matrix(&x);
        if rows == 1 {
            return ring.all_gather((x, out));
        }
        let mut parts = args.scratch(x.dtype(), out.view().numel())?;
        ring.all_gather((x, parts.reborrow()))?;
        (0..ring.size()).try_for_each(|rank| {
            let from = Columns { offset: rank * x.numel(), stride: width };
            let to = Columns { offset: rank * width, stride: width * ring.size() };
            copy_columns(cx.stream(), *parts.view(), from, out.reborrow(), to, rows, width)
        })
    }

    fn ring(&self) -> Option<RingUse> {
        Some(self.ring)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        Ok(vec![Traffic::new(CallKind::AllGather, cx.input(0)?)])
    }
}

struct Split {
    ring_id: u32,
    membership: Membership,
}

impl Operator for Split {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        self.membership.check(cx)?;
        let x = cx.input(0)?;
        cx.set_output(0, TensorSpec::new(x.dtype, x.shape.divided(last_axis(&x)?, cx.ring_size())?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (ring, x, out) = (cx.ring(self.ring_id)?, args.input(0)?, args.output(0)?);
        let (rows, width) = matrix(out.view());
        let from = Columns { offset: ring.rank() * width, stride: width * ring.size() };
        copy_columns(cx.stream(), x, from, out, Columns { offset: 0, stride: width }, rows, width)
    }

    fn ring(&self) -> Option<RingUse> {
        Some(RingUse::Local(self.ring_id))
    }
}

struct Identity;

impl Operator for Identity {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.input(0)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        cx.stream().pass_through(args.in_out()?).map(drop)
    }
}
