//! How a rank reaches its host's relay, and learns that it has stopped.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::SILENCE;
use crate::error::{Error, Result, error};
use crate::monitor::rank_table::RankStatus;
use crate::monitor::uplink::Pace;
use crate::monitor::{Notice, RankSet, RankTable};

/// On one host, these do nothing.
impl RankTable {
    /// Has the relay send what this rank has published, at once.
    pub(crate) fn flush_relay(&self) {
        self.hasten(Pace::Now);
    }

    /// Has the relay send what this rank has published, within some milliseconds.
    pub(in crate::monitor) fn wake_relay(&self) {
        self.hasten(Pace::Soon);
    }

    fn hasten(&self, pace: Pace) {
        if let Some(uplink) = &self.uplink
            && self.pace().is_slower_than(pace)
        {
            self.pace().set(Pace::Now);
            // A full socket wakes the relay as well.
            let _ = uplink.send(&Notice::Look);
        }
    }

    /// A relay that has gone is no error here: a wait that needs it says so.
    pub(crate) fn notify(&self, notice: &Notice) -> Result<()> {
        let Some(uplink) = &self.uplink else { return Ok(()) };
        let (start, timeout) = (Instant::now(), uplink.timeout);
        loop {
            match uplink.send(notice) {
                Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => return Ok(()),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(cause) => return Err(Error::io("reach the other hosts", cause)),
            }
            let rest = timeout.checked_sub(start.elapsed()).ok_or_else(|| {
                let (rank, leader) = (self.rank, self.hosts.leader_of(self.rank));
                error!(
                    Timeout,
                    "timed out after {timeout:?}: rank {rank} waits for rank {leader}, which links this host to the others and is stopped"
                )
            })?;
            uplink.poll(PollFlags::OUT, rest);
        }
    }

    /// Gives the other hosts' ranks up if the relay has gone.
    pub(in crate::monitor) fn check_relay(&self) {
        let Some(uplink) = &self.uplink else { return };
        // A forked child can keep the socket of a dead process open.
        if uplink.poll(PollFlags::empty(), Duration::ZERO).contains(PollFlags::HUP)
            || self.has_ended(self.hosts.leader_of(self.rank))
        {
            let remote = (0..self.size).filter(|&rank| !self.is_local(rank));
            remote.for_each(|rank| self.record(rank).set_status(RankStatus::OutOfReach));
        }
    }

    /// Notes that the relay in `leader` is running.
    pub(super) fn hear_relay_of(&self, leader: usize) {
        self.record(leader).relay_heard.store(clock_millis(), Relaxed);
    }

    /// The first ranks whose stopped relays hide some of `ranks` from this one.
    pub(in crate::monitor) fn stopped_relays(&self, ranks: RankSet) -> RankSet {
        let is_stopped = |&leader: &usize| {
            let (record, limit) = (self.record(leader), SILENCE.as_millis() as u64);
            record.status() == RankStatus::Present
                && record.relay_heard.load(Relaxed) + limit < clock_millis()
        };
        let own = Some(self.hosts.leader_of(self.rank)).filter(is_stopped);
        let remote = ranks.iter().filter(|&rank| !self.is_local(rank));
        remote.map(|rank| own.unwrap_or_else(|| self.hosts.leader_of(rank))).filter(is_stopped).collect()
    }
}

/// The same in all processes of a host.
fn clock_millis() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).map_or(0, |time| time.as_millis() as u64)
}
