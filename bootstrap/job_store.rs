//! The job's store. Each host has a copy in shared memory, so it outlives any one rank.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::Store;
use crate::error::{Result, ensure};
use crate::monitor::{MAX_RANKS, Notice, RankTable, Replica, StoreEntry};
use crate::shmem::Mapping;

const WORD: usize = size_of::<u64>();
const BUCKETS: usize = 511;
/// Word 0 counts the words used; the next ones are the buckets' newest entries.
const HEAD_WORDS: usize = 1 + BUCKETS;
/// An entry starts with the bucket's previous entry, the lengths of its key and value, and its version.
const ENTRY_WORDS: usize = 4;

/// A hash table to which entries are only added, without locks.
pub(crate) struct JobStore {
    mapping: Mapping,
    table: Arc<RankTable>,
}

impl JobStore {
    /// Its capacity. Only what has been set takes memory.
    pub(crate) const BYTES: usize = 64 << 20;

    pub(crate) fn open(table: &Arc<RankTable>, offset: u64) -> Result<Self> {
        let mapping = table.file.map(offset, Self::BYTES)?;
        mapping.commit(0, HEAD_WORDS * WORD)?;
        Ok(Self { mapping, table: Arc::clone(table) })
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.mapping.at(index * WORD)
    }

    fn bucket(&self, key: &str) -> &AtomicU64 {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        self.word(1 + hasher.finish() as usize % BUCKETS)
    }

    fn number(&self, index: usize) -> usize {
        self.word(index).load(Relaxed) as usize
    }

    fn version(&self, entry: usize) -> &AtomicU64 {
        self.word(entry + 3)
    }

    /// An entry's key, followed by its value.
    fn bytes(&self, entry: usize) -> impl Iterator<Item = u8> {
        (entry + ENTRY_WORDS..).flat_map(|index| self.word(index).load(Relaxed).to_le_bytes())
    }

    fn value(&self, entry: usize) -> Vec<u8> {
        self.bytes(entry).skip(self.number(entry + 1)).take(self.number(entry + 2)).collect()
    }

    /// The key's newest entry in the chain that starts at `first`.
    fn search(&self, first: u64, key: &str) -> Option<usize> {
        let chain = std::iter::successors(Some(first as usize), |&entry| Some(self.number(entry)));
        let mut chain = chain.take_while(|&entry| entry != 0);
        chain.find(|&entry| self.bytes(entry).take(self.number(entry + 1)).eq(key.bytes()))
    }

    fn find(&self, key: &str) -> Option<usize> {
        self.search(self.bucket(key).load(Acquire), key)
    }

    /// Adds an entry. `version` gets the key's present one, or 0, and may decline to replace it.
    fn insert(&self, key: &str, value: &[u8], version: impl Fn(u64) -> Option<u64>) -> Result<usize> {
        let full = "the job's store is full: it holds 64 MiB";
        ensure!(key.len() + value.len() < Self::BYTES, "{full}");
        let head: [usize; ENTRY_WORDS] = [0, key.len(), value.len(), 0];
        let mut bytes = [bytemuck::cast_slice(&head), key.as_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(WORD), 0);
        let entry = HEAD_WORDS + self.word(0).fetch_add((bytes.len() / WORD) as u64, Relaxed) as usize;
        ensure!(entry * WORD + bytes.len() <= Self::BYTES, "{full}");
        self.mapping.commit(entry * WORD, bytes.len())?;
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            self.word(entry + index).store(u64::from_le_bytes(*word), Relaxed);
        }
        let _may_decline = self.bucket(key).fetch_update(Release, Acquire, |previous| {
            let present = self.search(previous, key).map_or(0, |entry| self.version(entry).load(Relaxed));
            self.version(entry).store(version(present)?, Relaxed);
            self.word(entry).store(previous, Relaxed);
            Some(entry as u64)
        });
        self.table.wakeup().notify_all();
        Ok(entry)
    }
}

impl Replica for JobStore {
    fn entry(&self, index: usize) -> StoreEntry {
        let key: Vec<_> = self.bytes(index).take(self.number(index + 1)).collect();
        let key = String::from_utf8_lossy(&key).into_owned();
        StoreEntry { version: self.version(index).load(Relaxed), key, value: self.value(index) }
    }

    fn merge(&self, StoreEntry { version, key, value }: &StoreEntry) -> Result<()> {
        self.insert(key, value, |present| (*version > present).then_some(*version)).map(drop)
    }
}

impl Store for JobStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        // The rank breaks ties, so that all hosts keep the same of two values that were set at once.
        let next = |present: u64| (present + 1).next_multiple_of(MAX_RANKS as u64) + self.table.rank as u64;
        let entry = self.insert(key, value, |present| Some(next(present)))?;
        self.table.notify(&Notice::Stored(entry))
    }

    fn get(&self, key: &str, patience: Duration) -> Result<Option<Vec<u8>>> {
        if !patience.is_zero() {
            self.table.wakeup().sleep(patience, || self.find(key).is_some());
        }
        Ok(self.find(key).map(|entry| self.value(entry)))
    }
}
