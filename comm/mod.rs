//! A ring once it is made: its communicator, its typed calls, and work in flight on it.

mod communicator;
mod exchange;
mod handle;
mod ring;
mod task;

pub(crate) use communicator::{Communicator, check_position};
pub use exchange::Exchange;
pub(crate) use handle::CommHandle;
pub(crate) use ring::Issue;
pub use ring::Ring;
pub use task::Task;
