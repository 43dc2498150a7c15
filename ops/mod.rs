//! The registry, and a file for each family of operators.

#![forbid(unsafe_code)]

mod args;
mod attrs;
mod context;
mod def;
mod desc;
mod inference;
mod invocation;
mod op;
mod operator;
mod registry;
mod spelling;

mod allreduce;
mod class_center_sample;
mod elementwise;
mod fill;
mod lookup;
mod losses;
mod matmul;
mod sums;

pub use args::{Args, Output};
pub use attrs::Attrs;
use attrs::Membership;
pub use context::OpContext;
pub use def::OpDef;
pub(crate) use def::{MAX_SLOTS, Role};
pub use desc::{Attr, OpDesc};
pub use inference::Inference;
pub use invocation::{Invocation, OutputShapes};
pub use op::Op;
pub use operator::{Operator, RingUse, Traffic};
pub use registry::Registry;

/// Every family's definitions.
#[rustfmt::skip]
fn builtin() -> impl Iterator<Item = OpDef> {
    [
        allreduce::defs(),
        class_center_sample::defs(),
        elementwise::defs(),
        fill::defs(),
        lookup::defs(),
        losses::defs(),
        matmul::defs(),
        sums::defs(),
    ]
    .into_iter()
    .flatten()
}
