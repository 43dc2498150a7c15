//! The control channel and the store between hosts.
//!
//! Every host has its own file, with the same layout. A thread in each host's first rank, the
//! *relay*, copies what the ranks of its host publish into the other hosts' files. So a waiter
//! reads a distant rank as it reads a near one, only later.
//!
//! Waiters rely on one order: whoever sees that a rank has gone, met or stalled also sees all that
//! it published before. So the relay reads the ranks' records first and sends them last.

mod link;
mod ranks;
mod reach;
mod rings;

use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use serde::{Deserialize, Serialize};

use link::{Link, Links};
use ranks::{RankUpdate, Told};
use rings::{Claim, RingUpdate, Rings};

use super::rank_table::RankStatus;
use super::uplink::Pace;
use super::{Notice, RankTable, read_packet};
use crate::error::{Error, Result};

/// How often the relay looks unasked, until [`BUSY_FOR`] has passed with no change.
const LOOK: Duration = Duration::from_millis(20);
const BUSY_FOR: Duration = Duration::from_millis(200);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// A relay that has said nothing for this long is probably stopped.
const SILENCE: Duration = Duration::from_secs(2);
/// How long the other hosts get to take the last frames.
const FAREWELL: Duration = Duration::from_secs(2);

/// One value of a key. Of two values, the one with the higher version stays.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoreEntry {
    pub(crate) version: u64,
    pub(crate) key: String,
    pub(crate) value: Vec<u8>,
    /// If given, a host keeps the value only until these of its ranks have taken it.
    pub(crate) readers: Option<Vec<u16>>,
}

/// This host's copy of the store.
pub(crate) trait Replica: Send {
    /// The entry that a [`Notice::Stored`] names. It can be read once, since that may free it.
    fn entry(&self, index: usize) -> StoreEntry;

    /// Takes another host's entry in.
    fn merge(&self, entry: &StoreEntry) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
enum Update {
    Heartbeat,
    Stored(StoreEntry),
    Claim { ring: u64, claim: Claim },
    Ring { ring: u64, update: RingUpdate },
    Rank(RankUpdate),
}

/// The relay's thread. Dropping it sends what is left to send.
///
/// If its rank has left with no failure, that waits until the host's other ranks have gone too, or
/// have published nothing for as long as the job's timeout.
pub(crate) struct Relay {
    table: Arc<RankTable>,
    dropped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    /// `ranks` has the other end of each local rank's [`Uplink`], and `streams` leads to each host.
    pub(crate) fn start(
        table: &Arc<RankTable>,
        store: Box<dyn Replica>,
        ranks: Vec<(usize, OwnedFd)>,
        streams: Vec<(usize, TcpStream)>,
        timeout: Duration,
    ) -> Result<Self> {
        let mut links = Links((0..table.hosts.count()).map(|_| None).collect());
        for (host, stream) in streams {
            links.0[host] = Some(Link::new(stream, timeout)?);
        }
        let local = |(rank, socket)| LocalRank { rank, socket: Some(socket), told: Told::default() };
        let (ranks, rings) = (ranks.into_iter().map(local).collect(), Rings::new(table));
        let mut state = State { table: Arc::clone(table), store, ranks, rings, links, timeout };
        let dropped = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&dropped);
        let started = thread::Builder::new().name("ringops-relay".into()).spawn(move || {
            if let Err(cause) = state.run(&flag) {
                state.table.post_failure(&cause);
                let _ = state.collect();
            }
            state.say_farewell();
        });
        let thread = Some(started.map_err(|cause| Error::io("start the relay to the other hosts", cause))?);
        Ok(Self { table: Arc::clone(table), dropped, thread })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.dropped.store(true, Release);
        self.table.flush_relay();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct LocalRank {
    rank: usize,
    /// Absent once it has closed.
    socket: Option<OwnedFd>,
    told: Told,
}

impl LocalRank {
    fn interest(&self) -> Option<PollFd<'_>> {
        self.socket.as_ref().map(|socket| PollFd::new(socket, PollFlags::IN))
    }

    fn next_notice(&mut self, table: &RankTable) -> Option<Notice> {
        let mut bytes = [0; Notice::MAX_BYTES];
        let socket = self.socket.as_ref()?;
        match read_packet(|| Ok(recv(socket, &mut bytes, RecvFlags::DONTWAIT)?.0)) {
            Ok(length @ 1..) => postcard::from_bytes(&bytes[..length]).ok(),
            Err(Errno::AGAIN | Errno::INTR) => None,
            _ => {
                self.socket = None;
                table.record(self.rank).set_status(RankStatus::Died);
                table.pace().set(Pace::Now);
                None
            }
        }
    }
}

struct State {
    table: Arc<RankTable>,
    store: Box<dyn Replica>,
    ranks: Vec<LocalRank>,
    rings: Rings,
    links: Links,
    timeout: Duration,
}

impl State {
    fn run(&mut self, dropped: &AtomicBool) -> Result<()> {
        let (table, heartbeat) = (Arc::clone(&self.table), (self.timeout / 8).clamp(LOOK, HEARTBEAT));
        let (mut changed, mut beaten) = (Instant::now(), Instant::now());
        loop {
            table.pace().set(if changed.elapsed() < BUSY_FOR { Pace::Soon } else { Pace::Idle });
            table.hear_relay_of(table.rank);
            let ends = dropped.load(Acquire) && (!self.is_needed() || changed.elapsed() > self.timeout);
            let beats = beaten.elapsed() >= heartbeat;
            if beats {
                beaten = Instant::now();
                // A forked child can keep the socket of a dead process open.
                let ended = self.ranks.iter().filter(|local| table.has_ended(local.rank));
                ended.for_each(|local| table.record(local.rank).set_status(RankStatus::Died));
            }
            if self.collect()? {
                changed = Instant::now();
            }
            if ends {
                return Ok(());
            }
            self.links.open().for_each(|link| link.flush(beats));
            let is_idle = table.pace().is_slower_than(Pace::Soon) && changed.elapsed() >= BUSY_FOR;
            self.listen(match table.pace().is_slower_than(Pace::Now) {
                false => Duration::ZERO,
                true if is_idle => heartbeat.saturating_sub(beaten.elapsed()),
                true => LOOK,
            })?;
        }
    }

    /// Whether other ranks of this host go on, after the relay's own has left with no failure.
    fn is_needed(&self) -> bool {
        self.table.has_left(self.table.rank)
            && self.ranks.iter().any(|local| self.table.record(local.rank).status() == RankStatus::Present)
    }

    /// Queues all that this host's ranks have published, and says whether there was any.
    fn collect(&mut self) -> Result<bool> {
        let news = self.ranks.iter_mut().filter_map(|local| local.told.news(&self.table, local.rank));
        let records: Vec<_> = news.map(Update::Rank).collect();
        self.rings.observe();
        let noticed = self.take_notices();
        let changed = self.rings.collect(&mut self.links);
        records.iter().for_each(|update| self.links.broadcast(update));
        Ok(noticed? || changed || !records.is_empty())
    }

    fn take_notices(&mut self) -> Result<bool> {
        let mut any = false;
        let ready = find_ready(self.ranks.iter().map(LocalRank::interest), Duration::ZERO);
        for index in ready {
            let local = &mut self.ranks[index];
            while let Some(notice) = local.next_notice(&self.table) {
                any = true;
                match notice {
                    Notice::Look => {}
                    Notice::Stored(entry) => self.links.broadcast(&Update::Stored(self.store.entry(entry))),
                    Notice::Claim { shape, name, position } => {
                        let claim = Claim { position: position as u16, rank: local.rank as u16 };
                        self.rings.join(shape, name, claim)?;
                        self.links.broadcast(&Update::Claim { ring: shape.offset, claim });
                    }
                    Notice::Lane { ring, position, lane } => self.rings.follow(ring, position, lane),
                }
            }
        }
        Ok(any)
    }

    /// Waits up to `limit` for any socket, and applies what other hosts have sent.
    fn listen(&mut self, limit: Duration) -> Result<()> {
        let links = self.links.0.iter().map(|link| link.as_ref().map(Link::interest));
        let ready = find_ready(links.chain(self.ranks.iter().map(LocalRank::interest)), limit);
        for host in ready {
            let Some(Some(link)) = self.links.0.get_mut(host) else { continue };
            let (updates, mut ended) = link.receive();
            self.table.hosts.ranks_on(host).take(1).for_each(|leader| self.table.hear_relay_of(leader));
            for update in updates {
                if !self.apply(host, update)? {
                    ended = Some(RankStatus::Garbled);
                    break;
                }
            }
            if let Some(status) = ended {
                self.links.0[host] = None;
                self.table.hosts.ranks_on(host).for_each(|rank| self.table.record(rank).set_status(status));
            }
            self.table.wakeup().notify_all();
        }
        Ok(())
    }

    /// False if `host` speaks for a rank that is not its own.
    fn apply(&mut self, host: usize, update: Update) -> Result<bool> {
        let is_theirs = |rank| rank < self.table.size && self.table.hosts.of(rank) == host;
        match update {
            Update::Heartbeat => {}
            Update::Stored(entry) => self.store.merge(&entry)?,
            Update::Ring { ring, update } => self.rings.apply(ring, update)?,
            Update::Claim { ring, claim } if is_theirs(claim.rank.into()) => self.rings.admit(ring, claim),
            Update::Rank(update) if is_theirs(update.rank) => update.apply(&self.table),
            Update::Claim { .. } | Update::Rank(_) => return Ok(false),
        }
        Ok(true)
    }

    /// Closing a socket with unread bytes discards its unsent ones, so the other end closes first.
    fn say_farewell(&mut self) {
        self.ranks.clear();
        let start = Instant::now();
        while self.links.open().next().is_some() && start.elapsed() < FAREWELL {
            self.links.open().for_each(Link::finish);
            let links = self.links.0.iter().map(|link| link.as_ref().map(Link::interest));
            for host in find_ready(links, LOOK) {
                self.links.0[host].take_if(|link| link.receive().1.is_some());
            }
        }
    }
}

/// The indices of the sockets that are ready, once one is or `limit` has passed.
fn find_ready<'a>(sockets: impl Iterator<Item = Option<PollFd<'a>>>, limit: Duration) -> Vec<usize> {
    let (indices, mut wanted): (Vec<_>, Vec<_>) =
        sockets.enumerate().filter_map(|(index, socket)| Some((index, socket?))).unzip();
    let _ = poll(&mut wanted, Timespec::try_from(limit).ok().as_ref());
    let ready = indices.into_iter().zip(wanted).filter(|(_, socket)| !socket.revents().is_empty());
    ready.map(|(index, _)| index).collect()
}
