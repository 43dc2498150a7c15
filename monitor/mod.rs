//! The control channel, which runs beside every engine.
//!
//! Ranks post here, without waiting, that they live and which call they are in. Whoever waits
//! compares, so a mismatch, a death or a cycle ends the wait with an error that names the ranks.

mod cells;
mod close_on_fork;
mod deadline;
pub(crate) mod exec_marker;
mod history;
mod hold;
mod hosts;
mod in_flight;
pub(crate) mod interrupt;
mod job_barrier;
mod lanes;
mod membership;
mod observer;
mod packets;
mod pending_wait;
mod process;
mod rank_set;
mod rank_table;
mod recovery;
mod relay;
mod report;
mod ring_control;
mod ring_memory;
mod signature;
mod site;
mod stall;
mod stall_record;
pub(crate) mod threads;
mod wait;
mod wait_faults;
mod watchdog;

pub(crate) use close_on_fork::CloseOnFork;
pub(crate) use hosts::Hosts;
pub(crate) use in_flight::Marker;
pub(crate) use job_barrier::JobBarrier;
pub(crate) use lanes::{LANE_DEPTH, Lane};
pub(crate) use membership::Membership;
pub(crate) use observer::{ObservedRing, Observer, PostedCall};
pub(crate) use packets::read_packet;
pub(crate) use pending_wait::PendingWait;
pub(crate) use process::ProcessId;
pub(crate) use rank_set::{MAX_HOST_RANKS, MAX_RANKS, RankSet};
pub(crate) use rank_table::{LAYOUT, RankTable};
pub(crate) use relay::{Relay, RelaySockets, Replica, StoreEntry};
pub use report::{Interpreter, Stack, read_stacks_with};
#[cfg(feature = "cli")]
pub(crate) use report::{JobStatus, signals::with_programs_handlers};
pub(crate) use report::{StartNotice, print_notice};
pub(crate) use ring_control::{Abortable, Peers, RingControl};
pub(crate) use ring_memory::RingShape;
pub use signature::CallKind;
pub(crate) use signature::{Label, Signature, TypeInfo};
pub use site::{Frame, Site, SiteScope};
pub(crate) use site::{SiteCache, SiteId, quoted};

pub(crate) use wait::{MemberWait, Monitor, WaitKind};
