//! The control channel, which runs beside every engine.
//!
//! Ranks post here, without waiting, that they live and which call they are in. Whoever waits
//! compares, so a mismatch, a death or a cycle ends the wait with an error that names the ranks.

mod arena;
mod board;
mod cells;
mod deadline;
mod errand;
mod flights;
mod hosts;
mod inherited;
pub(crate) mod interrupt;
mod lanes;
mod monitor;
mod packets;
mod ranks;
mod relay;
mod ring_control;
mod ring_memory;
mod segment;
mod signal;
mod signature;
mod stall;
mod stall_record;
mod sync;
mod uplink;
mod watchdog;

pub(crate) use arena::{Arena, Location};
pub(crate) use board::{Board, Identity};
pub(crate) use errand::Errand;
pub(crate) use flights::Marker;
pub(crate) use hosts::Hosts;
pub(crate) use inherited::copy_inherited;
pub(crate) use lanes::{LANE_DEPTH, Lane};
pub(crate) use monitor::{Monitor, Purpose, Subject};
pub(crate) use packets::read_packet;
pub(crate) use ranks::{MAX_HOST_RANKS, MAX_RANKS, RankSet};
pub(crate) use relay::{Relay, Replica, StoreEntry};
pub(crate) use ring_control::{Abortable, RingControl};
pub(crate) use ring_memory::RingShape;
pub(crate) use segment::{JobFile, Mapping, Region, Shareable};
pub(crate) use signal::{Bell, CHANNEL_SLOTS, COLLECTIVE_SLOTS, Inflow, Outflow, Receipt, Stamp, Steps};
pub use signature::CallKind;
pub(crate) use signature::{Label, Signature};
pub(crate) use uplink::{Notice, Uplink};
