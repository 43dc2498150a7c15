//! One rank of a job: making rings, and the two stores that keep them.

mod group;
pub(crate) mod hub;
pub(crate) mod legacy;
pub(crate) mod manager;
pub(crate) mod options;
mod parallel;
mod rank;
mod resolver;
mod store_all_gather;

pub use group::ProcessGroup;
pub use legacy::LegacyTable;
pub use manager::{CommContext, CommContextManager};
pub use options::RuntimeOptions;
pub use parallel::{ParallelContext, ParallelStrategy};
pub use rank::Runtime;
pub(crate) use resolver::RingSpec;
