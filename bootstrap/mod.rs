//! How ranks find each other, and the key-value store through which they set rings up.

mod endpoint;
mod id_checksum;
mod inherited;
mod job_store;
mod join;
mod launchers;
mod rank_config;
pub(crate) mod rendezvous;

use std::time::Duration;

pub(crate) use endpoint::Endpoint;
pub(crate) use id_checksum::IdChecksum;
pub(crate) use job_store::JobStore;
pub(crate) use join::join;
pub(crate) use launchers::{COUNT_VARIABLES, JOB_VARIABLE};
#[cfg(feature = "cli")]
pub(crate) use launchers::{LAUNCHER_VARIABLE, MASTER_VARIABLE};
pub(crate) use rank_config::RankConfig;

use crate::error::Result;

/// A table that all members of a ring can reach. [`Runtime::store`](crate::Runtime::store) is one.
pub trait Store {
    /// Sets a key, replacing any value that it had.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Returns a key's value, waiting up to `patience` for it to be set. May give up sooner.
    fn get(&self, key: &str, patience: Duration) -> Result<Option<Vec<u8>>>;

    /// Names the table. Stores with different contents must differ in it, since a rank counts the
    /// rings that it has made under each key of each table.
    fn scope(&self) -> String {
        String::new()
    }
}

/// A store whose keys are kept apart from others' by a prefix, such as for disjoint rings that
/// share an id.
pub struct PrefixStore<'a> {
    prefix: String,
    store: &'a dyn Store,
}

impl<'a> PrefixStore<'a> {
    /// Puts `prefix` and a slash before every key of `store`.
    pub fn new(prefix: impl Into<String>, store: &'a dyn Store) -> Self {
        Self { prefix: prefix.into(), store }
    }
}

impl Store for PrefixStore<'_> {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store.set(&format!("{}/{key}", self.prefix), value)
    }

    fn get(&self, key: &str, patience: Duration) -> Result<Option<Vec<u8>>> {
        self.store.get(&format!("{}/{key}", self.prefix), patience)
    }

    fn scope(&self) -> String {
        format!("{}{}/", self.store.scope(), self.prefix)
    }
}
