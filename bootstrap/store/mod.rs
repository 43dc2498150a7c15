//! Key-value stores, through which ranks set rings up.

mod heap;
mod job_store;

use std::time::Duration;

pub(crate) use job_store::{JobStore, TemporaryKey};

use crate::error::Result;

/// A table that all members of a ring can reach. [`Runtime::store`](crate::Runtime::store) is one.
pub trait Store {
    /// Sets a key, replacing any value that it had.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Returns a key's value, waiting up to `timeout` for it to be set. May give up sooner.
    fn get(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>>;

    /// Frees a key that this rank has set, and that no rank will read or set again. The default
    /// keeps it.
    fn remove(&self, _key: &str) -> Result<()> {
        Ok(())
    }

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

    fn get(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.store.get(&format!("{}/{key}", self.prefix), timeout)
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.store.remove(&format!("{}/{key}", self.prefix))
    }

    fn scope(&self) -> String {
        format!("{}{}/", self.store.scope(), self.prefix)
    }
}
