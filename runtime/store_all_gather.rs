//! Small values that ranks show each other outside any ring.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Runtime;
use crate::error::{Result, error};
use crate::monitor::{RankSet, WaitKind};

impl Runtime {
    /// Puts this rank's note on `topic` in the store, and returns those of `peers`, by rank.
    /// All of the job's ranks call this.
    pub(crate) fn store_all_gather<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        own: &T,
        peers: RankSet,
    ) -> Result<BTreeMap<usize, T>> {
        let round = *self
            .generations
            .borrow_mut()
            .entry(topic.to_owned())
            .and_modify(|round| *round += 1)
            .or_default();
        let key = |rank| format!("{topic}/{round}/{rank}");
        let garbled = |cause| error!(Invalid, "a note on {topic} is garbled: {cause}");
        self.store().set(&key(self.rank()), &serde_json::to_vec(own).map_err(garbled)?)?;
        let read = |peer| {
            let (what, waiting_for) = (|| format!("to agree on {topic}"), || RankSet::from_iter([peer]));
            let mut note = None;
            self.monitor.wait(
                WaitKind::Ranks { what: &what, waiting_for: &waiting_for, all_needed: true },
                &mut |nap| {
                    note = self.store().get(&key(peer), nap)?;
                    Ok(note.is_some())
                },
            )?;
            Ok((peer, serde_json::from_slice(&note.unwrap_or_default()).map_err(garbled)?))
        };
        peers.iter().map(read).collect()
    }
}
