//! Copying one rank's tensor to all.

use super::spelling::Spelling::{Legacy, Phi};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator, RingUse, Traffic};
use crate::error::Result;
use crate::monitor::CallKind;

pub(super) fn defs() -> Vec<OpDef> {
    let build = |attrs: &Attrs<'_>| Ok(Broadcast { ring: attrs.ring_use()?, root: attrs.size("root")? });
    let def = |name, summary, spelling| {
        OpDef::new(name, summary, build).collective(spelling).in_place(0, 0).attr("root", 0)
    };
    vec![def("c_broadcast", "The root's X", Legacy), def("broadcast", "As c_broadcast", Phi)]
}

struct Broadcast {
    ring: RingUse,
    root: usize,
}

impl Operator for Broadcast {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.check_member("root", self.root)?;
        cx.set_output(0, cx.input(0)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        cx.ring(self.ring.id())?.broadcast(args.in_out()?, self.root)
    }

    fn ring(&self) -> Option<RingUse> {
        Some(self.ring)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        Ok(vec![Traffic::new(CallKind::Broadcast, cx.input(0)?).member(self.root)])
    }
}
