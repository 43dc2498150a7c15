//! An all-gather of small values through the job's store, which needs no ring.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Runtime;
use crate::bootstrap::Store;
use crate::error::{Result, error};
use crate::monitor::{Monitor, RankSet, WaitKind};

impl Runtime {
    /// Puts this rank's value for `topic` in the store, and returns those of `peers`, by rank.
    /// All of the job's ranks call this, and pass a job barrier between two calls on one topic.
    pub(crate) fn store_all_gather<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        own: &T,
        peers: RankSet,
    ) -> Result<BTreeMap<usize, T>> {
        all_gather(&self.monitor, self.store(), topic, self.next_generation(topic.to_owned()), own, peers)
    }
}

/// `round` tells this use of `topic` from earlier ones.
pub(super) fn all_gather<T: Serialize + DeserializeOwned>(
    monitor: &Monitor,
    store: &dyn Store,
    topic: &str,
    round: u64,
    own: &T,
    peers: RankSet,
) -> Result<BTreeMap<usize, T>> {
    let key = |rank| format!("{topic}/{round}/{rank}");
    let garbled = |cause| error!(Invalid, "a value for {topic} is garbled: {cause}");
    if round > 1 {
        store.remove(&format!("{topic}/{}/{}", round - 1, monitor.table.rank))?;
    }
    store.set(&key(monitor.table.rank), &serde_json::to_vec(own).map_err(garbled)?)?;
    let read = |peer| {
        let (what, waiting_for) = (|| format!("to agree on {topic}"), || RankSet::from_iter([peer]));
        let mut value = None;
        monitor.wait(
            WaitKind::Ranks { what: &what, waiting_for: &waiting_for, all_needed: true },
            &mut |nap| {
                value = store.get(&key(peer), nap)?;
                Ok(value.is_some())
            },
        )?;
        Ok((peer, serde_json::from_slice(&value.unwrap_or_default()).map_err(garbled)?))
    };
    peers.iter().map(read).collect()
}
