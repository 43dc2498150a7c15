//! Rings: how ranks meet, where their communicators are kept, and the calls on them.

mod communicator;
pub(crate) mod control;
pub(crate) mod engine;
mod exchange;
mod group;
mod home;
pub(crate) mod hub;
mod legacy;
mod manager;
mod notes;
pub(crate) mod options;
mod parallel;
mod resolver;
mod ring;
mod runtime;
mod seal;
pub(crate) mod store;
mod task;

pub use control::CallKind;
pub use engine::{Backend, Buffers, Call, Engine, Transfer};
pub use exchange::Exchange;
pub use group::ProcessGroup;
pub(crate) use home::Home;
pub use legacy::LegacyTable;
pub use manager::{CommContext, CommContextManager};
pub use options::RuntimeOptions;
pub use parallel::{ParallelContext, ParallelStrategy};
pub(crate) use resolver::Roster;
pub(crate) use ring::Issue;
pub use ring::Ring;
pub use runtime::Runtime;
pub use store::{PrefixStore, Store};
pub use task::Task;
