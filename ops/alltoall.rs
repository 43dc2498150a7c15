//! Swapping equal blocks between all ranks.

use super::spelling::Spelling::{Legacy, Phi};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator, RingUse, Traffic};
use crate::error::Result;
use crate::monitor::CallKind;

pub(super) fn defs() -> Vec<OpDef> {
    let build = |attrs: &Attrs<'_>| attrs.ring_use().map(AllToAll);
    vec![
        OpDef::new("alltoall", "Block j along axis 0 is rank j's block for this rank", build)
            .collective(Legacy),
        OpDef::new("all_to_all", "As alltoall", build).collective(Phi),
    ]
}

struct AllToAll(RingUse);

impl Operator for AllToAll {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.input(0)?;
        x.shape.divided(0, cx.ring_size())?;
        cx.set_output(0, x)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        cx.ring(self.0.id())?.all_to_all(args.input(0)?, args.output(0)?)
    }

    fn ring(&self) -> Option<RingUse> {
        Some(self.0)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        Ok(vec![Traffic::new(CallKind::AllToAll, cx.input(0)?)])
    }
}
