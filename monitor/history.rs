//! The lines that a member's recent collectives came from.
//!
//! Ranks that have parted can go on for long with calls that match by chance. So each entry holds a
//! digest of the sites since the start of its *block*, and members compare one entry for each block.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::SiteId;
use crate::shmem::Shareable;

/// How many calls are kept.
pub(super) const LENGTH: u64 = 1024;
pub(super) const BLOCK: u64 = 256;

/// From its high bits down, an entry has 16 that tell which call it is, 16 of digest, and the site.
#[repr(C, align(128))]
pub(super) struct History([AtomicU64; LENGTH as usize]);
// SAFETY: only atomics.
unsafe impl Shareable for History {}

/// Never 0, so that an unused entry is no call's.
#[inline]
fn lap(number: u64) -> u64 {
    (number / LENGTH) & 0x7fff | 0x8000
}

impl History {
    #[inline]
    fn cell(&self, number: u64) -> &AtomicU64 {
        &self.0[(number % LENGTH) as usize]
    }

    /// Only its owner calls this, for each collective in turn.
    #[inline]
    pub(super) fn record(&self, number: u64, SiteId(site): SiteId) {
        let before = if number.is_multiple_of(BLOCK) { 0 } else { self.cell(number - 1).load(Relaxed) >> 32 };
        let digest = (before as u16).wrapping_mul(31421).wrapping_add((site ^ site >> 16) as u16);
        self.cell(number).store(lap(number) << 48 | u64::from(digest) << 32 | u64::from(site), Relaxed);
    }

    /// Equal for members whose calls came from the same lines, from the start of its block up to `number`.
    pub(super) fn entry(&self, number: u64) -> Option<u64> {
        Some(self.cell(number).load(Relaxed)).filter(|entry| entry >> 48 == lap(number))
    }

    /// Absent if the call is too old, or has not been made.
    pub(super) fn site(&self, number: u64) -> Option<SiteId> {
        self.entry(number).map(|entry| SiteId(entry as u32))
    }

    /// The entries of the last of these calls that it can hold, newest first.
    pub(super) fn copy(&self, numbers: Range<u64>) -> Vec<u64> {
        numbers.rev().take(LENGTH as usize).map(|number| self.cell(number).load(Relaxed)).collect()
    }

    /// Writes a [copy](Self::copy) of the calls before `end` to the history of a member on another host.
    pub(super) fn replay(&self, end: u64, entries: &[u64]) {
        (0..end).rev().zip(entries).for_each(|(number, &entry)| self.cell(number).store(entry, Relaxed));
    }
}
