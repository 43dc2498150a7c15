//! The protocol between two hosts' relays.
//!
//! Each sends a *stream* of numbered frames, which starts with its host's whole state and goes on with
//! the changes. It starts a new stream when it takes over, and when the other has missed a frame.
//!
//! Waiters rely on one order: whoever sees that a rank has left, stalled or reached a barrier also sees
//! all that it published before. So the ranks' records are read first and sent last.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::memory::{HostRecord, Term, clock_millis};
use super::ranks::{RankUpdate, SentRank};
use super::reports::{ReportUpdate, SentReports};
use super::rings::{RingUpdate, Rings, SentRings};
use super::store_log::{LogReader, Replica};
use crate::monitor::RankTable;

/// The most of the store's log in one frame.
const CHUNK_BYTES: u64 = 256 << 10;
/// A silent host that is this far behind in the store's log is given up.
const MAX_BACKLOG_BYTES: u64 = 256 << 20;

/// A chunk of the store's log follows it.
#[derive(Serialize, Deserialize)]
struct Frame {
    /// Higher than that of any earlier stream from the same host.
    stream: u64,
    number: u64,
    /// About the opposite stream and log.
    received: Received,
    log_applied: u64,
    wants_reply: bool,
    /// Where the chunk starts in the log.
    log_offset: u64,
    updates: Updates,
}

#[derive(Default, Serialize, Deserialize)]
struct Updates {
    /// Read last and applied first, since the others name its call sites.
    reports: Vec<ReportUpdate>,
    rings: Vec<(u64, RingUpdate)>,
    ranks: Vec<RankUpdate>,
}

/// How far a stream has been applied.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Received {
    stream: u64,
    /// Absent if a frame was missed.
    frames: Option<u64>,
}

/// What the current stream has carried.
#[derive(Default)]
struct Outgoing {
    stream: u64,
    frames: u64,
    acknowledged: u64,
    ranks: Vec<SentRank>,
    rings: SentRings,
    reports: SentReports,
    /// How much of the store's log has been sent, and how much must be before `updates`.
    log_sent: u64,
    log_due: u64,
    updates: Updates,
}

/// Another host, as this one's relay sees it.
pub(super) struct Peer<'a> {
    pub(super) host: usize,
    pub(super) connection: Connection<'a>,
    table: &'a RankTable,
    outgoing: Outgoing,
    received: Received,
    log: LogReader,
    owes_reply: bool,
}

impl<'a> Peer<'a> {
    pub(super) fn new(table: &'a RankTable, host: usize, socket: BorrowedFd<'a>, term: Term) -> Self {
        let (outgoing, received, log, owes_reply) = Default::default();
        let connection = Connection::new(socket);
        let mut peer = Self { host, connection, table, outgoing, received, log, owes_reply };
        peer.start_stream(term.number() << 32);
        peer
    }

    pub(super) fn record(&self) -> &'a HostRecord {
        &self.table.relay().hosts[self.host]
    }

    fn start_stream(&mut self, stream: u64) {
        let local = self.table.hosts.ranks_on(self.table.hosts.of(self.table.rank));
        let (ranks, log_sent) =
            (local.map(SentRank::new).collect(), self.record().log_acknowledged.load(Relaxed));
        self.outgoing = Outgoing { stream, ranks, log_sent, log_due: log_sent, ..Default::default() };
        self.owes_reply = true;
    }

    /// Whether the next frame can be made without new input.
    pub(super) fn has_more_to_send(&self) -> bool {
        self.connection.can_send() && self.outgoing.log_sent < self.outgoing.log_due
    }

    /// Makes the next frame, if the last has been written and there are changes or a `heartbeat` is due.
    /// Also says whether there were changes.
    pub(super) fn next_frame(&mut self, rings: &mut Rings<'_>, heartbeat: bool) -> Option<(Vec<u8>, bool)> {
        let (table, record, out) = (self.table, self.record(), &mut self.outgoing);
        if table.relay().log_length.load(Relaxed).saturating_sub(out.log_sent) > MAX_BACKLOG_BYTES
            && record.is_silent()
        {
            record.unreachable.store(1, Relaxed);
            self.connection.close();
        }
        self.connection.flush();
        if !self.connection.can_send() {
            return None;
        }
        if out.log_sent == out.log_due {
            out.updates.ranks.extend(out.ranks.iter_mut().filter_map(|sent| sent.changes(table)));
            out.log_due = table.relay().log_length.load(Acquire);
            rings.collect(self.host, &mut out.rings, &mut out.updates.rings);
            out.reports.collect(table, &mut out.updates.reports);
        }
        let log_offset = out.log_sent;
        let chunk = table.read_store_log(log_offset..out.log_due.min(log_offset + CHUNK_BYTES));
        out.log_sent += chunk.len() as u64;
        let (mut updates, mut wants_reply) = (Updates::default(), false);
        if out.log_sent == out.log_due {
            updates = std::mem::take(&mut out.updates);
            wants_reply = updates.ranks.iter().any(RankUpdate::is_final);
        }
        let has_changes = chunk.len() + updates.reports.len() + updates.rings.len() + updates.ranks.len() > 0;
        if !(std::mem::take(&mut self.owes_reply) || has_changes || heartbeat) {
            return None;
        }
        let (stream, number, received) = (out.stream, out.frames, self.received);
        out.frames += 1;
        if out.log_sent == out.log_due {
            out.ranks.iter_mut().for_each(|sent| sent.was_sent_in(number));
            out.rings.were_sent_in(number);
        }
        let log_applied = record.log_applied.load(Relaxed);
        let frame = Frame { stream, number, received, log_applied, wants_reply, log_offset, updates };
        Some(([postcard::to_stdvec(&frame).unwrap_or_default(), chunk].concat(), has_changes))
    }

    /// Applies a frame if it is the next of the newest stream.
    pub(super) fn apply(&mut self, bytes: &[u8], rings: &mut Rings<'_>, store: &dyn Replica) {
        let Ok((frame, chunk)) = postcard::take_from_bytes::<Frame>(bytes) else { return };
        let (table, record) = (self.table, self.record());
        record.last_received.store(clock_millis(), Relaxed);
        record.unreachable.store(0, Relaxed);
        record.log_acknowledged.fetch_max(frame.log_applied, Relaxed);
        match frame.received.frames {
            _ if frame.received.stream != self.outgoing.stream => {}
            Some(frames) => self.outgoing.acknowledged = frames,
            None => self.start_stream(self.outgoing.stream + 1),
        }
        if frame.stream > self.received.stream {
            self.received = Received { stream: frame.stream, frames: Some(0) };
            (self.log, self.owes_reply) = (LogReader::default(), true);
            rings.forget_claims_of(self.host);
        }
        let Some(expected) = self.received.frames.filter(|_| frame.stream == self.received.stream) else {
            return;
        };
        self.owes_reply |= frame.wants_reply || frame.number != expected;
        self.received.frames = (frame.number == expected).then_some(expected + 1);
        if frame.number != expected {
            return;
        }
        for (entry, end) in self.log.push(frame.log_offset, chunk) {
            // A relay that skips an entry must see its predecessor's merge, since the updates below imply it.
            if end > record.log_applied.load(Acquire) {
                store.merge(&entry).unwrap_or_else(|cause| table.post_failure(&cause));
                record.log_applied.fetch_max(end, Release);
            }
        }
        frame.updates.reports.into_iter().for_each(|update| update.apply(table, self.host));
        frame.updates.rings.into_iter().for_each(|(ring, update)| rings.apply(self.host, ring, update));
        frame.updates.ranks.iter().for_each(|update| update.apply(table, self.host));
    }

    /// Whether it has applied the last record of this host's `index`-th rank.
    pub(super) fn has_exit_of(&self, index: usize) -> bool {
        self.outgoing.ranks[index].final_frame.is_some_and(|frame| frame < self.outgoing.acknowledged)
    }

    /// Whether it has applied all that this host's members did in `ring`.
    pub(super) fn has_end_of(&self, ring: u64) -> bool {
        self.outgoing.rings.final_frame(ring).is_some_and(|frame| frame < self.outgoing.acknowledged)
    }
}
