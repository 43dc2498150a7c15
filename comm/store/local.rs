//! The store of a job on one host. It lies in shared memory, so it outlives any one rank.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::Store;
use crate::comm::control::{Board, Mapping};
use crate::error::{Result, ensure};

const WORD: usize = size_of::<u64>();
const BUCKETS: usize = 511;
/// Word 0 counts the words used; the next ones are the buckets' newest entries.
const HEAD_WORDS: usize = 1 + BUCKETS;
/// An entry starts with the bucket's previous entry and the lengths of its key and value.
const ENTRY_WORDS: usize = 3;

/// A hash table to which entries are only added, without locks.
pub(crate) struct LocalStore {
    mapping: Mapping,
    board: Arc<Board>,
}

impl LocalStore {
    /// Its capacity. Only what has been set takes memory.
    pub(crate) const BYTES: usize = 64 << 20;

    pub(crate) fn open(board: &Arc<Board>, offset: u64) -> Result<Self> {
        let mapping = board.file.map(offset, Self::BYTES)?;
        mapping.commit(0, HEAD_WORDS * WORD)?;
        Ok(Self { mapping, board: Arc::clone(board) })
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.mapping.at(index * WORD)
    }

    fn bucket(&self, key: &str) -> &AtomicU64 {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        self.word(1 + hasher.finish() as usize % BUCKETS)
    }

    fn find(&self, key: &str) -> Option<Vec<u8>> {
        let number = |index| self.word(index).load(Relaxed) as usize;
        let mut entry = self.bucket(key).load(Acquire) as usize;
        while entry != 0 {
            let (key_len, value_len) = (number(entry + 1), number(entry + 2));
            let mut bytes =
                (entry + ENTRY_WORDS..).flat_map(|index| self.word(index).load(Relaxed).to_le_bytes());
            if bytes.by_ref().take(key_len).eq(key.bytes()) {
                return Some(bytes.take(value_len).collect());
            }
            entry = number(entry);
        }
        None
    }
}

impl Store for LocalStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let full = "the job's store is full: it holds 64 MiB";
        ensure!(key.len() + value.len() < Self::BYTES, "{full}");
        let mut bytes =
            [&[0; WORD], &key.len().to_le_bytes(), &value.len().to_le_bytes(), key.as_bytes(), value]
                .concat();
        bytes.resize(bytes.len().next_multiple_of(WORD), 0);
        let entry = HEAD_WORDS + self.word(0).fetch_add((bytes.len() / WORD) as u64, Relaxed) as usize;
        ensure!(entry * WORD + bytes.len() <= Self::BYTES, "{full}");
        self.mapping.commit(entry * WORD, bytes.len())?;
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            self.word(entry + index).store(u64::from_le_bytes(*word), Relaxed);
        }
        let _always_succeeds = self.bucket(key).fetch_update(Release, Acquire, |previous| {
            self.word(entry).store(previous, Relaxed);
            Some(entry as u64)
        });
        self.board.bell().ring();
        Ok(())
    }

    fn get(&self, key: &str, patience: Duration) -> Result<Option<Vec<u8>>> {
        if !patience.is_zero() {
            self.board.bell().sleep(patience, || self.find(key).is_some());
        }
        Ok(self.find(key))
    }
}
