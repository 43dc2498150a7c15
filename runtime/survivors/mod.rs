//! How a group's members agree on who is left. It needs only the job's store and its rank table, which
//! every host has, so no rank is special.

#![forbid(unsafe_code)]

mod rounds;

use std::time::Duration;

use rounds::{Message, View};

use super::Runtime;
use crate::bootstrap::Store;
use crate::comm::RingSpec;
use crate::error::{Error, Result, error};
use crate::monitor::{MemberWait, RankSet, WaitKind};

/// One agreement, as one member takes part in it.
pub(super) struct Agreement<'a> {
    pub(super) runtime: &'a Runtime,
    /// The group's name, for messages.
    pub(super) name: &'a str,
    /// The group's members. One that is left out may still come, and must then find that out.
    pub(super) members: RankSet,
    /// The same in all agreements of the group.
    pub(super) group_key: String,
    /// The same on all members, and in no other agreement.
    pub(super) key: String,
    pub(super) timeout: Duration,
}

/// The keys that this rank has set in agreements, with the ranks that may still read them.
#[derive(Default)]
pub(super) struct PostedKeys(Vec<(String, RankSet)>);

impl Agreement<'_> {
    /// Returns the same view on all of `candidates` that live on. They may pass different ones,
    /// and only ranks that all have passed are in it.
    pub(super) fn run(
        &self,
        candidates: RankSet,
        failure: Option<Error>,
        keys: &mut PostedKeys,
    ) -> Result<View> {
        let (name, rank, earlier_keys) = (self.name, self.runtime.rank(), keys.0.len());
        let failure = failure.map(|cause| (rank, cause));
        let own = View { survivors: candidates, cut_off: RankSet::default(), failure };
        let view = RingSpec::sharing_failure(self.runtime.store(), &self.key, |check_others| {
            let outcome = check_others().and_then(|()| self.decide(own, keys, check_others));
            // A rank that has been aborted is lost to the others, who go on without its error.
            if self.runtime.monitor.check_is_not_aborted().is_ok() { outcome.map(Ok) } else { Ok(outcome) }
        })??;
        if !view.survivors.contains(rank) || self.have_others_gone_on(view.survivors)? {
            return Err(error!(PeerLost, "the other members have left rank {rank} out of {name}"));
        } else if !view.outnumbers_cut_off() {
            return Err(error!(
                PeerLost,
                "{name} cannot shrink to {}: the network does not reach {}, which may go on instead",
                view.survivors,
                view.cut_off
            ));
        }
        let may_come = |&rank: &usize| !self.runtime.monitor.table.is_known_to_be_gone(rank);
        for rank in self.members.iter().filter(|&rank| !view.survivors.contains(rank)).filter(may_come) {
            let survivors = postcard::to_stdvec(&view.survivors).unwrap_or_default();
            self.runtime.store.set(&self.left_out_key(rank), &survivors)?;
        }
        // Whoever has posted in this agreement has finished the earlier ones.
        let is_unread = |(_, readers): &mut (String, RankSet)| {
            readers.iter().all(|rank| {
                view.survivors.contains(rank) || self.runtime.monitor.table.is_known_to_be_gone(rank)
            })
        };
        for (key, _) in keys.0.extract_if(..earlier_keys, is_unread) {
            let _kept_on_failure = self.runtime.store.remove(&key);
        }
        Ok(view)
    }

    fn left_out_key(&self, rank: usize) -> String {
        format!("{}/left out/{rank}", self.group_key)
    }

    /// Whether ranks outside `survivors` have left this one out. Once they have ended, they count as lost.
    fn have_others_gone_on(&self, survivors: RankSet) -> Result<bool> {
        let stored = self.runtime.store.get(&self.left_out_key(self.runtime.rank()), Duration::ZERO)?;
        let others = stored.and_then(|bytes| postcard::from_bytes::<RankSet>(&bytes).ok());
        Ok(others.is_some_and(|others| !others.iter().any(|rank| survivors.contains(rank))))
    }

    /// Also ends when this rank finds itself left out.
    fn decide(&self, view: View, keys: &mut PostedKeys, check: &dyn Fn() -> Result<()>) -> Result<View> {
        let table = &self.runtime.monitor.table;
        let is_cut_off = |rank| !table.is_known_to_be_gone(rank);
        let (mut round, mut own) = (0, Message { view, is_decided: false });
        loop {
            round += 1;
            own.drop_lost(|rank| rank != table.rank && table.is_lost(rank), is_cut_off);
            let key = self.key_of(round, table.rank);
            self.runtime.store.set(&key, &postcard::to_stdvec(&own).unwrap_or_default())?;
            keys.0.push((key, self.members));
            if own.is_decided || !own.view.survivors.contains(table.rank) {
                return Ok(own.view);
            }
            own = own.next(|peer| self.read(round, peer, own.view.survivors, check), is_cut_off)?;
        }
    }

    fn key_of(&self, round: usize, rank: usize) -> String {
        format!("{}/{round}/{rank}", self.key)
    }

    /// The message of `peer`, one of `members`, or `None` if it was lost before it posted one.
    fn read(
        &self,
        round: usize,
        peer: usize,
        members: RankSet,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<Option<Message>> {
        let (monitor, store, key) = (&self.runtime.monitor, &self.runtime.store, self.key_of(round, peer));
        let is_late = |&rank: &usize| {
            matches!(store.get(&self.key_of(round, rank), Duration::ZERO), Ok(None))
                && !monitor.table.is_lost(rank)
        };
        let wait = MemberWait {
            what: &|| format!("to shrink {}", self.name),
            waiting_for: &|| members.iter().filter(is_late).collect(),
            // No loss ends this wait with an error.
            members: RankSet::default(),
            all_needed: true,
            timeout: self.timeout,
        };
        let mut message = None;
        monitor.wait(WaitKind::Members(&wait), &mut |nap| {
            // Asked first, since what a rank has posted is visible once its loss is.
            let is_lost = monitor.table.is_lost(peer);
            message = store.get(&key, if is_lost { Duration::ZERO } else { nap })?;
            if message.is_none() && !nap.is_zero() {
                check()?;
            }
            Ok(message.is_some() || is_lost)
        })?;
        let garbled = |cause| error!(Invalid, "rank {peer}'s view of {} is garbled: {cause}", self.name);
        message.map(|bytes| postcard::from_bytes(&bytes).map_err(garbled)).transpose()
    }
}
