//! For a ring whose calls another library runs. Such a call can end before its peers have posted theirs,
//! as a small send does. It then waits for nobody, but stays in its lane until it has been compared.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use super::RingControl;
use crate::error::Result;
use crate::monitor::Lane;

impl RingControl {
    /// A quick form of [`Self::compare_posted`] for a call with one entry: whether each peer has posted the
    /// very same call, or none yet. If not, the calls may agree all the same.
    #[inline]
    pub(in crate::monitor) fn is_last_entry_unopposed(&self, lane: Lane) -> bool {
        fence(SeqCst);
        let (ours, depth) = (self.log(self.position, lane), self.memory.depth(lane));
        let number = ours.posted.load(Relaxed) - 1;
        lane.facing(self.position, self.size).all(|(peer, their_lane)| {
            let theirs = self.log(peer, their_lane);
            theirs.posted.load(Acquire) <= number
                || (lane == Lane::Collective && ours.has_same_call(theirs, number, depth))
        })
    }

    /// Notes that the calls up to `call` have ended, and finishes those that all peers agree with.
    pub(in crate::monitor) fn retire_ended(&self, call: u64) -> Result<()> {
        self.ended.store(call, Relaxed);
        self.start(call);
        for lane in self.used_lanes() {
            let log = self.log(self.position, lane);
            let peers = lane.facing(self.position, self.size);
            // This is read first, so that the comparison covers it.
            let met = peers.map(|(peer, theirs)| self.log(peer, theirs).posted.load(Acquire)).min();
            let is_over =
                |&number: &u64| Some(number) < met && log.read(number, self.memory.depth(lane)).call <= call;
            if let Some(last) = log.unfinished().take_while(is_over).last() {
                self.agrees(call)?;
                log.finished.store(last + 1, Release);
            }
        }
        Ok(())
    }

    /// Fails if a call that has not ended needs a peer that has gone.
    ///
    /// A peer that has posted its side may have done its part. That is so if it has closed the ring, and
    /// is assumed unless the call is the one that `is_stuck`.
    pub(in crate::monitor) fn find_needed_peer(&self, is_stuck: Option<u64>) -> Result<()> {
        let ended = self.ended.load(Relaxed);
        self.find_lost_peer_if(|call, has_posted, has_closed| {
            call > ended && (!has_posted || (!has_closed && Some(call) == is_stuck))
        })
    }
}
