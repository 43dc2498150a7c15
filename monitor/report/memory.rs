//! What reports keep in the rank table: requests, answers, and the text of each rank's call sites.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use crate::device::lock;
use crate::monitor::relay::clock_millis;
use crate::monitor::{Frame, MAX_RANKS, RankSet, RankTable, Site, SiteId};
use crate::shmem::{EventCount, Shareable};

pub(super) const REPORT_BYTES: usize = 32 << 10;
const SITES_BYTES: usize = 224 << 10;
/// Those who ask within this many milliseconds share one round of answers.
const SHARED_FOR: u64 = 150;
/// The signals of one event reach a host's ranks within this many milliseconds.
const SIGNAL_SPREAD: u64 = 2000;

/// One for each host.
#[repr(C)]
pub(in crate::monitor) struct ReportHead {
    /// The number of the last request from any host, and when that came, by [`clock_millis`].
    request: AtomicU64,
    requested_at: AtomicU64,
    /// The ranks that are in a long wait.
    waiting: [AtomicU64; MAX_RANKS / 64],
    /// When a rank last began to report at a signal, and when it had done so.
    signal_claimed_at: AtomicU64,
    signal_reported_at: AtomicU64,
}

/// One for each rank.
#[repr(C)]
pub(in crate::monitor) struct ReportRecord {
    /// Wakes its reporter.
    pub(super) wakeup: EventCount,
    /// The last request that its report answers.
    answered: AtomicU64,
    /// The report's length, above its checksum.
    report_seal: AtomicU64,
    sites_length: AtomicU32,
}

/// One for each rank. Only what has been written takes memory.
#[repr(C)]
pub(in crate::monitor) struct ReportPages {
    report: [AtomicU8; REPORT_BYTES],
    /// Only appended to. An entry is a site's id and its frames.
    sites: [AtomicU8; SITES_BYTES],
}
// SAFETY: only atomics.
unsafe impl Shareable for ReportPages {}

fn load(cells: &[AtomicU8]) -> Vec<u8> {
    cells.iter().map(|cell| cell.load(Relaxed)).collect()
}

impl RankTable {
    /// Has every reporter write a new report. Returns the number of the request.
    pub(crate) fn request_reports(&self) -> u64 {
        let head = self.report_head();
        let last = head.request.load(Acquire);
        if last == 0 || clock_millis() > head.requested_at.load(Relaxed) + SHARED_FOR {
            self.note_request(last + 1);
            self.flush_relay();
        }
        self.last_request()
    }

    pub(in crate::monitor) fn last_request(&self) -> u64 {
        self.report_head().request.load(Acquire)
    }

    pub(in crate::monitor) fn note_request(&self, request: u64) {
        if self.last_request() < request {
            self.report_head().requested_at.store(clock_millis(), Relaxed);
            self.report_head().request.fetch_max(request, AcqRel);
            self.wake_reporters();
        }
    }

    fn wake_reporters(&self) {
        let local = self.hosts.ranks_on(self.hosts.of(self.rank));
        local.for_each(|rank| self.record(rank).reports.wakeup.notify_all());
    }

    pub(in crate::monitor) fn answered_by(&self, rank: usize) -> u64 {
        self.record(rank).reports.answered.load(Acquire)
    }

    /// Absent while it is being rewritten.
    pub(in crate::monitor) fn read_report(&self, rank: usize) -> Option<Vec<u8>> {
        let seal = self.record(rank).reports.report_seal.load(Acquire);
        let bytes = load(self.report_pages(rank).report.get(..(seal >> 32) as usize)?);
        (crc32fast::hash(&bytes) == seal as u32).then_some(bytes)
    }

    pub(in crate::monitor) fn write_report(&self, rank: usize, request: u64, bytes: &[u8]) {
        if self.answered_by(rank) < request && self.store(rank, &self.report_pages(rank).report, 0, bytes) {
            let record = &self.record(rank).reports;
            record.report_seal.store((bytes.len() as u64) << 32 | u64::from(crc32fast::hash(bytes)), Release);
            record.answered.fetch_max(request, Release);
        }
    }

    /// Writes to a part of the rank's pages, if there is room and memory for it.
    fn store(&self, rank: usize, part: &[AtomicU8], offset: usize, bytes: &[u8]) -> bool {
        let cells = part.get(offset..offset.saturating_add(bytes.len()));
        let cells = cells.filter(|cells| self.commit_report_pages(rank, cells).is_ok());
        cells
            .inspect(|cells| cells.iter().zip(bytes).for_each(|(to, &from)| to.store(from, Relaxed)))
            .is_some()
    }

    pub(in crate::monitor) fn waiting_ranks(&self) -> RankSet {
        RankSet(self.report_head().waiting.each_ref().map(|word| word.load(Relaxed)))
    }

    pub(in crate::monitor) fn set_waiting(&self, rank: usize, is_waiting: bool) {
        let before = self.waiting_ranks();
        if before.contains(rank) != is_waiting {
            let (word, bit) = (&self.report_head().waiting[rank / 64], 1 << (rank % 64));
            _ = if is_waiting { word.fetch_or(bit, Relaxed) } else { word.fetch_and(!bit, Relaxed) };
            if before.is_empty() {
                self.wake_reporters();
            }
            self.wake_relay();
        }
    }

    /// True for one of the host's ranks that a signal has reached.
    pub(super) fn claim_signal(&self) -> bool {
        let (now, claimed_at) = (clock_millis(), &self.report_head().signal_claimed_at);
        claimed_at.fetch_update(AcqRel, Acquire, |last| (now > last + SIGNAL_SPREAD).then_some(now)).is_ok()
    }

    pub(super) fn finish_signal_report(&self) {
        self.report_head().signal_reported_at.store(clock_millis(), Release);
    }

    pub(super) fn is_signal_reported(&self) -> bool {
        let head = self.report_head();
        head.signal_reported_at.load(Acquire) >= head.signal_claimed_at.load(Acquire)
    }

    /// Returns the id of one of this rank's sites, which other ranks can look up from then on.
    #[cold]
    pub(crate) fn publish_site(&self, site: Site) -> SiteId {
        if site == Site::Unknown {
            return SiteId::UNKNOWN;
        }
        *lock(&self.sites).entry(site.address()).or_insert_with(|| {
            let frames = site.frames();
            let (id, body) = (SiteId::of(&frames), postcard::to_stdvec(&frames).unwrap_or_default());
            let entry = postcard::to_stdvec(&(id, body)).unwrap_or_default();
            self.append_sites(self.rank, self.sites_length(self.rank), &entry);
            id
        })
    }

    /// The frames of a site, or none unless `rank` has made a call from it.
    pub(in crate::monitor) fn site(&self, rank: usize, id: SiteId) -> Vec<Frame> {
        let log = if id == SiteId::UNKNOWN { Vec::new() } else { self.sites_from(rank, 0) };
        let mut rest = &log[..];
        while let Ok(((known, body), after)) = postcard::take_from_bytes::<(SiteId, &[u8])>(rest) {
            if known == id {
                return postcard::from_bytes(body).unwrap_or_default();
            }
            rest = after;
        }
        Vec::new()
    }

    /// " at train.py:7 in main", or nothing.
    pub(crate) fn at_site(&self, rank: usize, id: SiteId) -> String {
        let words = [" at "].into_iter().chain(std::iter::repeat(", called from "));
        words.zip(self.site(rank, id)).map(|(words, frame)| format!("{words}{frame}")).collect()
    }

    fn sites_length(&self, rank: usize) -> usize {
        self.record(rank).reports.sites_length.load(Acquire) as usize
    }

    pub(in crate::monitor) fn sites_from(&self, rank: usize, offset: usize) -> Vec<u8> {
        self.report_pages(rank).sites.get(offset..self.sites_length(rank)).map(load).unwrap_or_default()
    }

    pub(in crate::monitor) fn append_sites(&self, rank: usize, offset: usize, bytes: &[u8]) {
        if self.store(rank, &self.report_pages(rank).sites, offset, bytes) {
            self.record(rank).reports.sites_length.fetch_max((offset + bytes.len()) as u32, Release);
        }
    }
}
