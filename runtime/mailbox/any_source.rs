//! Receives from any rank. One thread watches the peers' sends, and gives each to the earliest
//! receive that it matches.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Mailbox, RECEIVER, Receive, State};
use crate::comm::{Completion, WorkSource};
use crate::device::lock;
use crate::error::Result;
use crate::monitor::{Marker, MemberWait, RankSet, WaitKind};

impl Mailbox {
    /// Finds senders for the unassigned receives, until the one with `completion` has one.
    pub(super) fn assign_until(self: &Arc<Self>, completion: &Arc<Completion>) -> Result<()> {
        let is_own = |receive: &Receive| Arc::ptr_eq(&receive.completion, completion);
        let state = lock(&self.state);
        let Some(own) = state.unassigned.iter().find(|receive| is_own(receive)) else { return Ok(()) };
        let members: RankSet =
            self.senders(&state, own).into_iter().map(|peer| state.options.members[peer]).collect();
        let (what, timeout) = (self.describe_wait(&state), state.options.timeout);
        drop(state);
        let wait = MemberWait {
            what: &|| what.clone(),
            waiting_for: &|| members,
            members,
            all_needed: false,
            timeout,
        };
        self.monitor().wait_polling(WaitKind::Members(&wait), || {
            let mut state = lock(&self.state);
            while self.assign_one(&mut state)? {}
            Ok(!state.unassigned.iter().any(is_own))
        })
    }

    /// Posts the earliest unassigned receive that some rank has a message for, and says whether any has.
    fn assign_one(self: &Arc<Self>, state: &mut State) -> Result<bool> {
        let mut unmatched = BTreeMap::new();
        for index in 0..state.unassigned.len() {
            let tag = state.unassigned[index].tag;
            for peer in self.senders(state, &state.unassigned[index]) {
                let ring = self.ring(state, peer, false, tag)?;
                // Each ring is asked once, or a later receive could see a send that an earlier one missed.
                let has_send = unmatched.entry((peer, tag != 0)).or_insert_with(|| ring.has_unmatched_send());
                let is_here =
                    state.unexpected.iter().any(|message| (message.peer, message.tag) == (peer, tag));
                if is_here || (tag == 0 && has_send.clone()?) {
                    let receive = state.unassigned.remove(index);
                    let completion = Arc::clone(&receive.completion);
                    receive.peer.get_or_init(|| peer);
                    match self.post(state, peer, receive) {
                        Ok(marker) => marker.iter().for_each(Marker::mark_awaited),
                        Err(cause) => completion.complete(Err(cause)),
                    }
                    return Ok(true);
                } else if std::mem::replace(has_send, Ok(false))? {
                    // Only its header tells a message's tag.
                    let mailbox = Arc::clone(self);
                    ring.start(self.labels[RECEIVER], move |ring| mailbox.receive_tagged(ring, peer))?
                        .start_deadline();
                }
            }
        }
        Ok(false)
    }

    pub(super) fn describe_wait(&self, state: &State) -> String {
        format!("in {} from any rank on {}", self.labels[RECEIVER], state.options.name)
    }
}
