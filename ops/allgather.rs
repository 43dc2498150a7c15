//! Joining every rank's tensor.

use super::spelling::Spelling::{Legacy, Phi};
use super::{Args, Attrs, Inference, Membership, OpContext, OpDef, Operator, RingUse, Traffic};
use crate::error::Result;
use crate::monitor::CallKind;
use crate::tensor::{InOut, TensorSpec};

pub(super) fn defs() -> Vec<OpDef> {
    let whole = |attrs: &Attrs<'_>| AllGather::new(attrs, false);
    vec![
        OpDef::new("c_allgather", "Every rank's X, joined along axis 0", whole)
            .collective(Legacy)
            .ring_attr("nranks", None),
        OpDef::new("all_gather", "As c_allgather", whole).collective(Phi).ring_attr("nranks", Some(0)),
        OpDef::new("partial_allgather", "X, with flat slice j taken from rank j", |attrs| {
            AllGather::new(attrs, true)
        })
        .collective(Legacy)
        .in_place(0, 0)
        .ring_attr("nranks", None)
        .ring_attr("rank", None),
    ]
}

struct AllGather {
    ring: RingUse,
    membership: Membership,
    /// Each rank gives only its own slice of X.
    partial: bool,
}

impl AllGather {
    fn new(attrs: &Attrs<'_>, partial: bool) -> Result<Self> {
        Ok(Self { ring: attrs.ring_use()?, membership: attrs.membership()?, partial })
    }

    fn contribution(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let x = cx.input(0)?;
        if self.partial { x.flat_slice(cx.ring_size()) } else { Ok(x) }
    }
}

impl Operator for AllGather {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        self.membership.check(cx)?;
        let (x, own) = (cx.input(0)?, self.contribution(cx)?);
        cx.set_output(
            0,
            if self.partial { x } else { TensorSpec::new(x.dtype, own.shape.joined(0, cx.ring_size())?) },
        )
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let ring = cx.ring(self.ring.id())?;
        if !self.partial {
            return ring.all_gather((args.input(0)?, args.output(0)?));
        }
        match args.in_out()? {
            InOut::Separate(x, out) => {
                let slice = x.numel() / ring.size();
                ring.all_gather((x.partial(ring.rank() * slice, slice)?, out))
            }
            in_place => ring.all_gather(in_place),
        }
    }

    fn ring(&self) -> Option<RingUse> {
        Some(self.ring)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        Ok(vec![Traffic::new(CallKind::AllGather, self.contribution(cx)?)])
    }
}
