//! The relay's loop: it polls its host's shared memory, and waits on its sockets in between.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::memory::{NextPoll, Term};
use super::peer::Peer;
use super::rings::Rings;
use super::sockets::Sockets;
use super::store_log::Replica;
use crate::monitor::RankTable;
use crate::monitor::rank_table::RankStatus;

/// How often the relay polls without being woken, until [`BUSY_FOR`] has passed with no change.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const BUSY_FOR: Duration = Duration::from_millis(200);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// The store's log is freed in steps of this size.
const TRIM_BYTES: u64 = 64 << 10;

pub(super) struct ActiveRelay<'a> {
    table: &'a RankTable,
    store: &'a dyn Replica,
    term: Term,
    timeout: Duration,
    /// The hosts that are still connected.
    peers: Vec<Peer<'a>>,
    rings: Rings<'a>,
    /// This host's ranks, each with a pidfd while its process is watched.
    ranks: Vec<(usize, Option<OwnedFd>)>,
    log_trimmed: u64,
}

impl<'a> ActiveRelay<'a> {
    pub(super) fn new(
        table: &'a RankTable,
        store: &'a dyn Replica,
        sockets: &'a Sockets,
        term: Term,
        timeout: Duration,
    ) -> Self {
        let peers =
            sockets.by_host(table).map(|(host, socket)| Peer::new(table, host, socket, term)).collect();
        let local = table.hosts.ranks_on(table.hosts.of(table.rank));
        let ranks = local.map(|rank| (rank, table.open_pidfd(rank))).collect();
        Self { table, store, term, timeout, peers, rings: Rings::new(table), ranks, log_trimmed: 0 }
    }

    fn is_replaced(&self) -> bool {
        self.table.relay().term() != self.term
    }

    /// Returns when another rank has taken over, or this one `may_exit`.
    pub(super) fn run(mut self, may_exit: impl Fn() -> bool) {
        let relay = self.table.relay();
        let interval = (self.timeout / 16).clamp(POLL_INTERVAL, HEARTBEAT);
        let (mut last_change, mut next_heartbeat) = (Instant::now(), Instant::now());
        while !self.is_replaced() {
            relay.iterations.fetch_add(1, Relaxed);
            let is_busy = last_change.elapsed() < BUSY_FOR;
            relay.set_next_poll(if is_busy { NextPoll::Soon } else { NextPoll::AtHeartbeat });
            let heartbeat = Instant::now() >= next_heartbeat;
            if heartbeat {
                next_heartbeat = Instant::now() + interval;
                // A cut is reported two heartbeats before the deadline, at the latest.
                self.check_health(self.timeout.saturating_sub(3 * interval));
            }
            let has_changes = self.send(heartbeat);
            if has_changes {
                last_change = Instant::now();
            }
            self.release_acknowledged();
            if may_exit() {
                return;
            }
            let has_work =
                !relay.polls_later_than(NextPoll::Now) || self.peers.iter().any(Peer::has_more_to_send);
            self.receive(match has_work {
                true => Duration::ZERO,
                false if is_busy || has_changes => POLL_INTERVAL,
                false => next_heartbeat.saturating_duration_since(Instant::now()),
            });
        }
    }

    /// Finds the deaths that no pidfd shows, and the hosts that have not answered for `limit`.
    fn check_health(&mut self, limit: Duration) {
        let table = self.table;
        let ended = self.ranks.iter().filter(|(rank, _)| table.is_present(*rank) && table.has_ended(*rank));
        ended.for_each(|(rank, _)| table.record(*rank).set_status(RankStatus::Died));
        for peer in &mut self.peers {
            if peer.connection.is_cut(limit) {
                peer.record().unreachable.store(1, Relaxed);
            }
        }
    }

    /// Sends each host what has changed, and says whether anything had.
    fn send(&mut self, heartbeat: bool) -> bool {
        let mut any_changes = false;
        for index in 0..self.peers.len() {
            if let Some((frame, has_changes)) = self.peers[index].next_frame(&mut self.rings, heartbeat)
                && !self.is_replaced()
            {
                self.peers[index].connection.send(frame);
                any_changes |= has_changes;
            }
        }
        any_changes
    }

    /// Lets go of the ranks, rings and store entries that no other host needs any more.
    fn release_acknowledged(&mut self) {
        let (table, peers) = (self.table, &self.peers);
        for (index, &(rank, _)) in self.ranks.iter().enumerate() {
            if !table.is_present(rank) && peers.iter().all(|peer| peer.has_exit_of(index)) {
                table.record(rank).exit_acknowledged.store(1, Release);
            }
        }
        self.rings.retire(|ring, hosts| {
            peers.iter().all(|peer| !hosts.contains(peer.host) || peer.has_end_of(ring))
        });
        let applied = peers.iter().map(|peer| peer.record().log_acknowledged.load(Relaxed)).min();
        let applied =
            applied.unwrap_or_else(|| table.relay().log_length.load(Relaxed)) / TRIM_BYTES * TRIM_BYTES;
        if std::mem::replace(&mut self.log_trimmed, applied) < applied {
            table.trim_store_log(applied);
        }
    }

    /// Waits up to `limit` for a wake-up, a local rank's death or a frame, and handles those.
    fn receive(&mut self, limit: Duration) {
        let (table, first_rank) = (self.table, self.peers.len());
        let sockets = self.peers.iter().map(|peer| Some(peer.connection.interest()));
        let others = self.ranks.iter().map(|(_, pidfd)| pidfd.as_ref()).chain([table.relay_eventfd.get()]);
        let others = others.map(|descriptor| Some(PollFd::new(descriptor?, PollFlags::IN)));
        // From the back, since a closed peer is removed.
        for index in find_ready(sockets.chain(others), limit).into_iter().rev() {
            if self.is_replaced() {
                return;
            } else if index < first_rank {
                self.receive_from(index);
            } else if let Some((rank, pidfd)) = self.ranks.get_mut(index - first_rank) {
                *pidfd = None;
                table.record(*rank).set_status(RankStatus::Died);
            } else if let Some(eventfd) = table.relay_eventfd.get() {
                let _ = rustix::io::read(eventfd, &mut [0; 8]);
            }
        }
    }

    fn receive_from(&mut self, index: usize) {
        let table = self.table;
        if let Some(frames) = self.peers[index].connection.receive() {
            for frame in frames {
                if !self.is_replaced() {
                    self.peers[index].apply(&frame, &mut self.rings, self.store);
                }
            }
        } else {
            let host = self.peers.remove(index).host;
            self.rings.forget_claims_of(host);
            table
                .hosts
                .ranks_on(host)
                .for_each(|rank| table.record(rank).set_status(RankStatus::Disconnected));
        }
        table.wakeup().notify_all();
    }
}

/// The indices of the descriptors that are ready, once one is or `limit` has passed.
pub(super) fn find_ready<'a>(
    descriptors: impl Iterator<Item = Option<PollFd<'a>>>,
    limit: Duration,
) -> Vec<usize> {
    let (indices, mut wanted): (Vec<_>, Vec<_>) =
        descriptors.enumerate().filter_map(|(index, descriptor)| Some((index, descriptor?))).unzip();
    let _ = poll(&mut wanted, Timespec::try_from(limit).ok().as_ref());
    let ready = indices.into_iter().zip(wanted).filter(|(_, descriptor)| !descriptor.revents().is_empty());
    ready.map(|(index, _)| index).collect()
}
