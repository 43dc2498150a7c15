//! The changes that this host's ranks make to the store, until the other hosts have applied them.
//!
//! The log is a stretch of the shared file that is only appended to. Each entry follows its length.
//! Pages that every host has applied are given back.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{pread, pwrite, retry_on_intr};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, ensure};
use crate::monitor::RankTable;

/// The log's share of the sparse file.
const LOG_BYTES: u64 = 1 << 50;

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
    /// Applies another host's entry.
    fn merge(&self, entry: &StoreEntry) -> Result<()>;
}

impl RankTable {
    pub(super) fn create_store_log(&self) -> Result<()> {
        self.file.reserve(LOG_BYTES as usize).map(|offset| self.relay().log_offset.store(offset, Release))
    }

    /// Sends an entry to the other hosts, without waiting. Only the holder of the store's lock may call it.
    pub(crate) fn replicate(&self, entry: &StoreEntry) -> Result<()> {
        let body = postcard::to_stdvec(entry).unwrap_or_default();
        let bytes = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
        let relay = self.relay();
        let (start, mut written) = (relay.log_length.load(Acquire), 0);
        let end = start + bytes.len() as u64;
        ensure!(end <= LOG_BYTES, "a host can set at most 1 PiB in the store");
        while written < bytes.len() {
            let offset = relay.log_offset.load(Acquire) + start + written as u64;
            written += retry_on_intr(|| pwrite(self.file.descriptor(), &bytes[written..], offset))
                .map_err(|cause| Error::io("queue a value of the store for the other hosts", cause))?;
        }
        relay.log_length.store(end, Release);
        self.flush_relay();
        Ok(())
    }

    /// May return less than `range`.
    pub(super) fn read_store_log(&self, range: Range<u64>) -> Vec<u8> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        if !bytes.is_empty() {
            let offset = self.relay().log_offset.load(Relaxed) + range.start;
            let length = pread(self.file.descriptor(), &mut bytes[..], offset).unwrap_or(0);
            bytes.truncate(length);
        }
        bytes
    }

    /// Frees the log's first `bytes`.
    pub(super) fn trim_store_log(&self, bytes: u64) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(self.file.descriptor(), flags, self.relay().log_offset.load(Relaxed), bytes);
    }
}

/// Puts another host's log together from its chunks.
#[derive(Default)]
pub(super) struct LogReader {
    /// The start of an entry that has not all arrived.
    partial: Vec<u8>,
}

impl LogReader {
    /// Takes the chunk that starts at `offset`. Returns the entries that it completes, each with its end.
    pub(super) fn push(&mut self, offset: u64, chunk: &[u8]) -> Vec<(StoreEntry, u64)> {
        self.partial.extend_from_slice(chunk);
        let (mut entries, mut rest) = (Vec::new(), &self.partial[..]);
        while let Some((length, after)) = rest.split_first_chunk()
            && let Some((body, after)) = after.split_at_checked(u32::from_le_bytes(*length) as usize)
        {
            let end = offset + chunk.len() as u64 - after.len() as u64;
            entries.extend(postcard::from_bytes(body).map(|entry| (entry, end)));
            rest = after;
        }
        if rest.len() < self.partial.len() {
            self.partial = rest.to_vec();
        }
        entries
    }
}
