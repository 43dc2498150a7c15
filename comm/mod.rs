//! A ring once it is made: its communicator, its typed calls, and work in flight on it.

mod communicator;
mod exchange;
mod handle;
mod launch;
mod ragged;
mod ring;
mod ring_spec;
mod task;
mod work;

pub(crate) use communicator::Communicator;
pub use exchange::Exchange;
pub(crate) use handle::CommHandle;
pub(crate) use ring::Issue;
pub use ring::Ring;
pub(crate) use ring_spec::{RingSpec, check_position};
pub use task::Task;
pub use work::Work;
pub(crate) use work::{Completion, WorkSource, host_callback};
