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

mod allgather;
mod allreduce;
mod alltoall;
mod broadcast;
mod class_center_sample;
mod elementwise;
mod experts;
mod feed_fetch;
mod fill;
mod last_axis;
mod lookup;
mod losses;
mod matmul;
mod ring_setup;
mod scatter;
mod send_recv;
mod sums;
mod synchronize;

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
pub(crate) use ring_setup::{CommInit, GenerateId};

/// Every family's definitions.
#[rustfmt::skip]
fn builtin() -> impl Iterator<Item = OpDef> {
    [
        allgather::defs(),
        allreduce::defs(),
        alltoall::defs(),
        broadcast::defs(),
        experts::defs(),
        feed_fetch::defs(),
        last_axis::defs(),
        ring_setup::defs(),
        scatter::defs(),
        send_recv::defs(),
        synchronize::defs(),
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
