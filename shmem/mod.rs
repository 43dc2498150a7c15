//! Memory that the ranks of a host share, and how they signal each other through it.

mod arena;
mod segment;
mod signal;
pub(crate) mod sync;

pub(crate) use arena::{Arena, Location};
pub(crate) use segment::{Mapping, Region, Shareable, SharedFile};
pub(crate) use signal::{
    CHANNEL_SLOTS, COLLECTIVE_SLOTS, EventCount, Inflow, Outflow, Receipt, Stamp, Steps,
};
