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

mod activations;
mod allgather;
mod allreduce;
mod alltoall;
mod arithmetic;
mod axes;
mod broadcast;
mod class_center_sample;
mod coalesce;
mod dropout;
mod elementwise;
mod experts;
mod feed_fetch;
mod fill;
mod join;
mod last_axis;
mod likelihood;
mod lookup;
mod losses;
mod matmul;
mod norm;
mod normalize;
mod optimizers;
mod ranking;
mod reductions;
mod reshape;
mod ring_setup;
mod scatter;
mod send_recv;
mod slice;
mod softmax;
mod synchronize;

pub use args::{Args, Output};
pub use attrs::Attrs;
use attrs::Membership;
pub(crate) use coalesce::Coalesce;
pub use context::OpContext;
pub use def::OpDef;
pub(crate) use def::{MAX_SLOTS, PerTensor, Role};
pub(crate) use desc::Position;
pub use desc::{Attr, OpDesc};
pub(crate) use dropout::Dropout;
pub use inference::Inference;
pub use invocation::{Invocation, OutputShapes};
pub use op::Op;
pub use operator::{Operator, RingUse, Traffic};
pub(crate) use registry::NO_VARIABLE;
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
        activations::defs(),
        arithmetic::defs(),
        coalesce::defs(),
        dropout::defs(),
        elementwise::defs(),
        fill::defs(),
        join::defs(),
        likelihood::defs(),
        lookup::defs(),
        losses::defs(),
        matmul::defs(),
        norm::defs(),
        normalize::defs(),
        optimizers::defs(),
        ranking::defs(),
        reductions::defs(),
        reshape::defs(),
        slice::defs(),
        softmax::defs(),
    ]
    .into_iter()
    .flatten()
}
