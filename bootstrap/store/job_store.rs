//! The job's store: a hash table in shared memory. Each host has a copy, so it outlives any one rank.
//!
//! Writers take a lock, which is taken back from a process that has died. Readers take none: they
//! check afterwards that no entry was freed while they read.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::Store;
use super::heap::{Heap, ROOTS, WORD};
use crate::error::{Result, error};
use crate::monitor::{MAX_RANKS, RankSet, RankTable, Replica, StoreEntry};

// The heap's roots.
/// The rank that holds the lock, plus 1.
const LOCK: usize = 0;
/// How many entries have been freed.
const FREED: usize = 1;
/// From here on, each bucket's first entry.
const BUCKETS: usize = 2;

// An entry's first words. Its key and value follow.
/// The bucket's next entry.
const NEXT: usize = 0;
const VERSION: usize = 1;
/// How many ranks of this host have yet to take it.
const UNREAD: usize = 2;
/// The lengths of the key and the value.
const LENGTHS: [usize; 2] = [3, 4];
const HEADER: usize = 5 * WORD;

const LOCK_RETRY: Duration = Duration::from_micros(100);

pub(crate) struct JobStore {
    heap: Heap,
    table: Arc<RankTable>,
    timeout: Duration,
}

/// A key that this rank has set. Dropping this removes it on every host.
pub(crate) struct TemporaryKey(pub(crate) Arc<JobStore>, pub(crate) String);

impl Drop for TemporaryKey {
    fn drop(&mut self) {
        let _kept_on_failure = self.0.remove(&self.1);
    }
}

/// Holds the writers' lock.
struct Writer<'a>(&'a JobStore);

impl JobStore {
    /// Its address space. Only what has been set takes memory.
    pub(crate) const BYTES: usize = Heap::BYTES;

    pub(crate) fn open(table: &Arc<RankTable>, offset: u64, timeout: Duration) -> Result<Self> {
        Ok(Self {
            heap: Heap::open(table.file.map(offset, Self::BYTES)?)?,
            table: Arc::clone(table),
            timeout,
        })
    }

    /// Sets a key that each of `readers` will [`take`](Self::take) once, and that then goes.
    pub(crate) fn set_for(&self, key: &str, value: &[u8], readers: RankSet) -> Result<()> {
        let leaves_host = readers.iter().any(|rank| !self.table.is_local(rank));
        self.publish(key, value, Some(readers.iter().map(|rank| rank as u16).collect()), leaves_host)
    }

    /// As [`Store::get`], for a key of [`JobStore::set_for`]. A host's last reader frees it.
    pub(crate) fn take(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let Some(value) = self.get(key, timeout)? else { return Ok(None) };
        let writer = self.lock()?;
        if let Some((link, entry)) = self.search(key, || true)
            && self.heap.word(entry, UNREAD).fetch_sub(1, Relaxed) == 1
        {
            writer.unlink(link, entry);
        }
        Ok(Some(value))
    }

    fn publish(&self, key: &str, value: &[u8], readers: Option<Vec<u16>>, relayed: bool) -> Result<()> {
        // The rank breaks ties, so that all hosts keep the same of two values that were set at once.
        let next = |current: u64| (current + 1).next_multiple_of(MAX_RANKS as u64) + self.table.rank as u64;
        let writer = self.lock()?;
        let version = writer.insert(key, value, &readers, |current| Some(next(current)))?;
        if relayed {
            self.table.replicate(&StoreEntry { version, key: key.into(), value: value.into(), readers })?;
        }
        drop(writer);
        self.table.wakeup().notify_all();
        Ok(())
    }

    fn lock(&self) -> Result<Writer<'_>> {
        let (word, rank, mut free) = (self.heap.root(LOCK), self.table.rank, 0);
        // Sleeps are counted instead of timed, so that a suspended job can go on.
        let mut waited = Duration::ZERO;
        while let Err(held) = word.compare_exchange(free, rank as u64 + 1, Acquire, Relaxed) {
            let holder = (held as usize).checked_sub(1);
            free = if holder.is_some_and(|holder| self.table.has_ended(holder)) { held } else { 0 };
            if let Some(holder) = holder.filter(|_| waited > self.timeout) {
                return Err(error!(
                    Timeout,
                    "timed out after {:?}: rank {rank} waits for rank {holder}, which is stopped while it \
                     writes to the store",
                    self.timeout
                ));
            }
            std::thread::sleep(LOCK_RETRY);
            waited += LOCK_RETRY;
        }
        Ok(Writer(self))
    }

    fn bucket(&self, key: &str) -> &AtomicU64 {
        // The standard library's hasher may differ between two ranks' compilers.
        let digest = Sha256::digest(key);
        self.heap.root(BUCKETS + usize::from(u16::from_le_bytes([digest[0], digest[1]])) % (ROOTS - BUCKETS))
    }

    fn lengths(&self, entry: u64) -> [usize; 2] {
        LENGTHS.map(|index| self.heap.word(entry, index).load(Relaxed) as usize)
    }

    /// The key's entry, and the word that links to it. Gives up once `is_intact` says that what it has
    /// read may have been freed.
    fn search(&self, key: &str, is_intact: impl Fn() -> bool) -> Option<(&AtomicU64, u64)> {
        let mut link = self.bucket(key);
        loop {
            let entry = Some(link.load(Acquire)).filter(|&entry| entry != 0 && is_intact())?;
            if self.lengths(entry)[0] == key.len()
                && self.heap.read(entry, HEADER + key.len())[HEADER..] == *key.as_bytes()
            {
                return Some((link, entry));
            }
            link = self.heap.word(entry, NEXT);
        }
    }

    fn read(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let attempt = |is_intact: &dyn Fn() -> bool| {
            let (_, entry) = self.search(key, is_intact)?;
            let (start, [_, len]) = (HEADER + key.len(), self.lengths(entry));
            is_intact().then(|| self.heap.read(entry, start + len).split_off(start))
        };
        let freed = self.heap.root(FREED).load(Acquire);
        let is_intact = || {
            fence(Acquire);
            self.heap.root(FREED).load(Relaxed) == freed
        };
        let value = attempt(&is_intact);
        if is_intact() { Ok(value) } else { self.lock().map(|_writer| attempt(&|| true)) }
    }
}

impl Writer<'_> {
    /// Replaces the key's entry, and returns its version. `version` gets the current one, or 0, and may
    /// decline.
    fn insert(
        &self,
        key: &str,
        value: &[u8],
        readers: &Option<Vec<u16>>,
        version: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<u64> {
        let (JobStore { heap, table, .. }, old) = (self.0, self.0.search(key, || true));
        let current = old.map_or(0, |(_, entry)| heap.word(entry, VERSION).load(Relaxed));
        let Some(version) = version(current) else { return Ok(current) };
        let unread = readers.iter().flatten().filter(|&&rank| table.is_local(rank.into())).count();
        if readers.is_some() && unread == 0 {
            old.inspect(|&(link, entry)| self.unlink(link, entry));
            return Ok(version);
        }
        let header = [0, version, unread as u64, key.len() as u64, value.len() as u64];
        let entry = heap.allocate(&[bytemuck::bytes_of(&header), key.as_bytes(), value].concat())?;
        let link = old.map_or_else(|| self.0.bucket(key), |(link, _)| link);
        let next = old.map_or(link, |(_, old)| heap.word(old, NEXT));
        heap.word(entry, NEXT).store(next.load(Relaxed), Relaxed);
        link.store(entry, Release);
        old.inspect(|&(_, old)| self.free(old));
        Ok(version)
    }

    fn unlink(&self, link: &AtomicU64, entry: u64) {
        link.store(self.0.heap.word(entry, NEXT).load(Relaxed), Release);
        self.free(entry);
    }

    fn free(&self, entry: u64) {
        let heap = &self.0.heap;
        heap.root(FREED).fetch_add(1, AcqRel);
        // With the fence in `read`: a reader that sees the blocks reused also sees the count.
        fence(Release);
        heap.free(entry, HEADER + self.0.lengths(entry).iter().sum::<usize>());
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        self.0.heap.root(LOCK).store(0, Release);
    }
}

impl Replica for JobStore {
    fn merge(&self, StoreEntry { version, key, value, readers }: &StoreEntry) -> Result<()> {
        let is_valid = readers.iter().flatten().all(|&rank| usize::from(rank) < self.table.size);
        let if_newer = |current| (is_valid && *version > current).then_some(*version);
        self.lock()?.insert(key, value, readers, if_newer)?;
        self.table.wakeup().notify_all();
        Ok(())
    }
}

impl Store for JobStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.publish(key, value, None, self.table.spans_hosts())
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let mut found = Ok(None);
        let is_settled = || {
            found = self.read(key);
            !matches!(found, Ok(None))
        };
        if !timeout.is_zero() && self.table.wakeup().sleep(timeout, is_settled) {
            found
        } else {
            self.read(key)
        }
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.publish(key, &[], Some(Vec::new()), self.table.spans_hosts())
    }
}
