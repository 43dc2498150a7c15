//! Receives from any rank. One thread watches the peers' sends, and gives each to the earliest
//! receive that it matches.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Mailbox, RECEIVER, State};
use crate::comm::{WorkSource, host_callback};
use crate::device::lock;
use crate::error::{ErrorKind, Result};
use crate::monitor::{Marker, MemberWait, PendingWait, RankSet, WaitKind};

impl Mailbox {
    /// The callback that looks for a sender for the unassigned receives. One is queued if there is none.
    pub(super) fn search(self: &Arc<Self>, state: &mut State) -> Result<Arc<Marker>> {
        if let Some(search) = &state.search {
            return Ok(Arc::clone(search));
        }
        // Whom it waits for is open, so no cycle through it is certain.
        let pending = PendingWait {
            what: String::new(),
            site: Default::default(),
            waiting_for: Box::new(RankSet::default),
        };
        let (mailbox, pending) = (Arc::clone(self), self.monitor().register_wait(pending));
        let callback = host_callback(move || {
            mailbox.after_searching(mailbox.wait_for_sender());
            drop(pending);
        });
        Ok(Arc::clone(state.search.insert(Arc::new(self.monitor().submit(&self.matcher, callback)?))))
    }

    /// Fails the receives that an error concerns, and hands the others to the next search.
    fn after_searching(self: &Arc<Self>, outcome: Result<()>) {
        let state = &mut *lock(&self.state);
        state.search = None;
        if let Err(cause) = outcome {
            let is_timeout = cause.kind() == ErrorKind::Timeout;
            let concerned = state
                .unassigned
                .extract_if(.., |receive| state.is_closed || (is_timeout && receive.completion.is_awaited()));
            let mut failed: Vec<_> = concerned.collect();
            if failed.is_empty() {
                // The search watched the senders of the earliest one.
                failed.extend(state.unassigned.drain(..state.unassigned.len().min(1)));
            }
            state.fail(failed, cause);
        }
        if state.unassigned.is_empty() {
            return;
        }
        match self.search(state) {
            Ok(search) => state.unassigned.iter().for_each(|receive| receive.completion.serve_by(&search)),
            Err(cause) => {
                let failed = std::mem::take(&mut state.unassigned);
                state.fail(failed, cause);
            }
        }
    }

    /// Waits until at least one of the unassigned receives has a sender.
    fn wait_for_sender(self: &Arc<Self>) -> Result<()> {
        let state = lock(&self.state);
        let Some(earliest) = state.unassigned.first() else { return Ok(()) };
        let _site = earliest.site.enter();
        let members: RankSet =
            self.senders(&state, earliest).into_iter().map(|peer| state.options.members[peer]).collect();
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
            let before = state.unassigned.len();
            while self.assign_one(&mut state)? {}
            Ok(state.unassigned.len() < before)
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
                        Ok(()) => completion.start_deadline(),
                        Err(cause) => completion.complete(Err(cause)),
                    }
                    return Ok(true);
                } else if std::mem::replace(has_send, Ok(false))? {
                    // Only its header tells a message's tag.
                    self.reader(state, peer)?.mark_awaited();
                }
            }
        }
        Ok(false)
    }

    pub(super) fn describe_wait(&self, state: &State) -> String {
        format!("in {} from any rank on {}", self.labels[RECEIVER], state.options.name)
    }
}
