//! How ranks find each other, and the key-value store through which they set rings up.

mod endpoint;
mod host;
mod id_checksum;
mod join;
mod launchers;
mod rank_config;
pub(crate) mod rendezvous;
mod ring_id;
mod store;
mod unix;

pub(crate) use endpoint::Endpoint;
pub(crate) use host::own_host_id;
pub(crate) use id_checksum::IdChecksum;
pub(crate) use join::join;
pub(crate) use launchers::{COUNT_VARIABLES, JOB_VARIABLE};
#[cfg(feature = "cli")]
pub(crate) use launchers::{LAUNCHER_VARIABLE, MASTER_VARIABLE};
pub(crate) use rank_config::RankConfig;
pub use ring_id::RingId;
pub(crate) use store::{JobStore, TemporaryKey};
pub use store::{PrefixStore, Store};
