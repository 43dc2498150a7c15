//! Replicates requests for reports, the reports, and the text of call sites.

use serde::{Deserialize, Serialize};

use crate::monitor::RankTable;

#[derive(Serialize, Deserialize)]
pub(super) enum ReportUpdate {
    Request(u64),
    Rank(usize, Change),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Change {
    Sites { offset: usize, bytes: Vec<u8> },
    Report { request: u64, bytes: Vec<u8> },
    IsWaiting(bool),
    IsStopped(bool),
}

/// What one other host has been sent.
#[derive(Default)]
pub(super) struct SentReports {
    request: u64,
    /// For each rank of this host.
    ranks: Vec<SentRank>,
}

#[derive(Default)]
struct SentRank {
    sites: usize,
    answered: u64,
    /// Absent at the start of a stream, when the other host may hold either value.
    is_waiting: Option<bool>,
}

impl SentReports {
    /// Adds what has changed since the last call to `updates`.
    pub(super) fn collect(&mut self, table: &RankTable, updates: &mut Vec<ReportUpdate>) {
        let (request, waiting) = (table.last_request(), table.waiting_ranks());
        let is_new = std::mem::replace(&mut self.request, request) < request;
        for (index, rank) in table.hosts.ranks_on(table.hosts.of(table.rank)).enumerate() {
            self.ranks.resize_with(self.ranks.len().max(index + 1), SentRank::default);
            let (sent, mut send) =
                (&mut self.ranks[index], |change| updates.push(ReportUpdate::Rank(rank, change)));
            // Read first and sent last, since it names sites.
            let request = table.answered_by(rank);
            let report = (request > sent.answered).then(|| table.read_report(rank)).flatten();
            let (offset, bytes) = (sent.sites, table.sites_from(rank, sent.sites));
            if !bytes.is_empty() {
                sent.sites += bytes.len();
                send(Change::Sites { offset, bytes });
            }
            if let Some(bytes) = report {
                sent.answered = request;
                send(Change::Report { request, bytes });
            }
            if sent.is_waiting.replace(waiting.contains(rank)) != sent.is_waiting {
                send(Change::IsWaiting(waiting.contains(rank)));
            }
            if is_new {
                send(Change::IsStopped(table.is_stopped(rank)));
            }
        }
        updates.extend(is_new.then_some(ReportUpdate::Request(request)));
    }
}

impl ReportUpdate {
    /// A `host` speaks only for its own ranks.
    pub(super) fn apply(self, table: &RankTable, host: usize) {
        match self {
            Self::Request(request) => table.note_request(request),
            Self::Rank(rank, _) if rank >= table.size || table.hosts.of(rank) != host => {}
            Self::Rank(rank, Change::Sites { offset, bytes }) => table.append_sites(rank, offset, &bytes),
            Self::Rank(rank, Change::Report { request, bytes }) => table.write_report(rank, request, &bytes),
            Self::Rank(rank, Change::IsWaiting(is_waiting)) => table.set_waiting(rank, is_waiting),
            Self::Rank(rank, Change::IsStopped(is_stopped)) => table.set_stopped(rank, is_stopped),
        }
    }
}
