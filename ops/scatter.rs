//! Giving each rank one block along axis 0, of the sum or of the root's tensor.

use super::spelling::Spelling::{Legacy, Phi};
use super::{Args, Attrs, Inference, Membership, OpContext, OpDef, Operator, RingUse, Traffic};
use crate::error::Result;
use crate::kernels::Reduction;
use crate::monitor::CallKind;
use crate::tensor::TensorSpec;

pub(super) fn defs() -> Vec<OpDef> {
    let def = |name, summary, spelling, nranks| {
        OpDef::new(name, summary, Scatter::new).collective(spelling).ring_attr("nranks", Some(nranks))
    };
    vec![
        def("c_reducescatter", "This rank's block, along axis 0, of the sum", Legacy, 1),
        def("reduce_scatter", "As c_reducescatter", Phi, 1),
        def("c_scatter", "This rank's block, along axis 0, of the root's X", Legacy, 0).attr("root", 0),
    ]
}

struct Scatter {
    ring: RingUse,
    membership: Membership,
    /// Absent for the sum.
    root: Option<usize>,
}

impl Scatter {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let root = attrs.defines("root").then(|| attrs.size("root")).transpose()?;
        Ok(Self { ring: attrs.ring_use()?, membership: attrs.membership()?, root })
    }
}

impl Operator for Scatter {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        self.membership.check(cx)?;
        self.root.map_or(Ok(()), |root| cx.check_member("root", root))?;
        let x = cx.input(0)?;
        cx.set_output(0, TensorSpec::new(x.dtype, x.shape.divided(0, cx.ring_size())?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (ring, x, out) = (cx.ring(self.ring.id())?, args.input(0)?, args.output(0)?);
        match self.root {
            None => ring.reduce_scatter(x, out, Reduction::Sum),
            Some(root) => ring.scatter(x, out, root),
        }
    }

    fn ring(&self) -> Option<RingUse> {
        Some(self.ring)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        Ok(vec![match self.root {
            None => Traffic::new(CallKind::ReduceScatter, cx.input(0)?).reduction(Reduction::Sum),
            Some(root) => Traffic::new(CallKind::Scatter, cx.input(0)?).member(root),
        }])
    }
}
