//! The store's memory: records of any length, each a linked list of equal blocks.
//!
//! Equal blocks cannot fragment. Only the holder of the store's lock allocates and frees, and if it
//! dies half way, blocks are lost but no list is broken.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Result, ensure};
use crate::shmem::Mapping;

pub(super) const WORD: usize = size_of::<u64>();
/// A block is the number of the next block, followed by this many bytes of its record.
const PAYLOAD: usize = 15 * WORD;
const BLOCK: usize = WORD + PAYLOAD;
const BLOCKS: usize = (64_usize << 20).div_ceil(PAYLOAD);

/// Words before the blocks, which are the store's to use.
pub(super) const ROOTS: usize = 4093;
/// How many blocks are in records.
const USED: usize = ROOTS;
/// How many blocks have ever been in one. The later ones take no memory.
const TOUCHED: usize = ROOTS + 1;
/// The first free block among those, or 0.
const FREE_LIST: usize = ROOTS + 2;
const HEADER: usize = (ROOTS + 3) * WORD;

/// Blocks are numbered from 1, and a record has the number of its first block.
pub(super) struct Heap(Mapping);

impl Heap {
    pub(super) const BYTES: usize = HEADER + (1 + BLOCKS) * BLOCK;

    pub(super) fn open(mapping: Mapping) -> Result<Self> {
        mapping.commit(0, HEADER + BLOCK).map(|()| Self(mapping))
    }

    pub(super) fn root(&self, index: usize) -> &AtomicU64 {
        self.0.at(index * WORD)
    }

    fn link(&self, block: u64) -> &AtomicU64 {
        self.0.at(HEADER + block as usize * BLOCK)
    }

    /// One of a block's words. Those of its first block are a record's first words.
    pub(super) fn word(&self, block: u64, index: usize) -> &AtomicU64 {
        self.0.at(HEADER + block as usize * BLOCK + (1 + index) * WORD)
    }

    /// It has no end: a record's length says how many blocks are its own.
    fn blocks(&self, record: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(record), |&block| Some(self.link(block).load(Relaxed)))
    }

    /// Makes a record of these bytes. A refusal changes nothing.
    pub(super) fn allocate(&self, bytes: &[u8]) -> Result<u64> {
        let count = bytes.len().div_ceil(PAYLOAD);
        let [used, touched] = [USED, TOUCHED].map(|index| self.root(index).load(Relaxed) as usize);
        ensure!(used + count <= BLOCKS, "the job's store is full: it holds 64 MiB");
        if used + count > touched {
            self.grow(touched, used + count)?;
        }
        let record = self.root(FREE_LIST).load(Relaxed);
        self.root(USED).store((used + count) as u64, Relaxed);
        self.root(FREE_LIST).store(self.blocks(record).nth(count).unwrap_or(0), Relaxed);
        for (block, part) in self.blocks(record).zip(bytes.chunks(PAYLOAD)) {
            let mut words = [0_u64; PAYLOAD / WORD];
            bytemuck::bytes_of_mut(&mut words)[..part.len()].copy_from_slice(part);
            words.iter().enumerate().for_each(|(index, &word)| self.word(block, index).store(word, Relaxed));
        }
        Ok(record)
    }

    /// Puts the blocks after `touched`, up to `last`, on the free list.
    fn grow(&self, touched: usize, last: usize) -> Result<()> {
        self.0.commit(HEADER + (touched + 1) * BLOCK, (last - touched) * BLOCK)?;
        let (first, last) = (touched as u64 + 1, last as u64);
        (first..last).for_each(|block| self.link(block).store(block + 1, Relaxed));
        self.root(USED).fetch_add(last + 1 - first, Relaxed);
        self.root(TOUCHED).store(last, Relaxed);
        self.free(first, (last + 1 - first) as usize * PAYLOAD);
        Ok(())
    }

    pub(super) fn free(&self, record: u64, bytes: usize) {
        let count = bytes.div_ceil(PAYLOAD);
        let last = self.blocks(record).nth(count - 1).unwrap_or(record);
        self.link(last).store(self.root(FREE_LIST).load(Relaxed), Relaxed);
        self.root(FREE_LIST).store(record, Relaxed);
        self.root(USED).fetch_sub(count as u64, Relaxed);
    }

    /// A record's first `len` bytes. If it is freed meanwhile, they are garbage.
    pub(super) fn read(&self, record: u64, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len.next_multiple_of(PAYLOAD));
        for block in self.blocks(record).take(len.div_ceil(PAYLOAD)) {
            let words: [u64; PAYLOAD / WORD] =
                std::array::from_fn(|index| self.word(block, index).load(Relaxed));
            bytes.extend_from_slice(bytemuck::bytes_of(&words));
        }
        bytes.truncate(len);
        bytes
    }
}
