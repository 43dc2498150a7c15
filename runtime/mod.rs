//! One rank of a job: making rings, and the two stores that keep them.

mod framework;
mod group;
mod lazy_ring;
mod legacy;
mod mailbox;
mod manager;
mod options;
mod parallel;
mod rank;
mod resolver;
mod shrink;
mod store_all_gather;
mod survivors;

pub use group::ProcessGroup;
pub use lazy_ring::{Gate, LazyRing, LazyRingOptions};
pub use legacy::LegacyTable;
pub use mailbox::{Mailbox, Payload};
pub use manager::{CommContext, CommContextManager};
pub use options::RuntimeOptions;
pub use parallel::{ParallelContext, ParallelStrategy};
pub use rank::Runtime;
pub use shrink::ShrinkOptions;
