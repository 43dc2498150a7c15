//! What this process, one rank of a job, takes from the operating system.

use std::fs;
use std::os::unix::fs::MetadataExt;

use ringops::{Result, Runtime};

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// Its resident private memory, and its share of all the memory that the job's ranks share.
    pub kib: i64,
    /// All the memory that its host's ranks share. Unlike `kib`, it leaves out malloc's caches.
    pub shared_kib: i64,
    pub threads: i64,
    pub descriptors: i64,
}

impl Footprint {
    /// Measures between two meetings of all ranks, so that none changes the shared memory.
    pub fn measure(runtime: &Runtime) -> Result<Self> {
        runtime.finish()?;
        let entries = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let is_shared = |path: &std::path::PathBuf| {
            fs::read_link(path).is_ok_and(|file| file.to_string_lossy().contains("memfd:ringops"))
        };
        let shared_blocks: u64 =
            entries("/proc/self/fd").filter(is_shared).map(|path| path.metadata().unwrap().blocks()).sum();
        let summary = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        let private = summary.split_whitespace().skip_while(|&word| word != "Anonymous:").nth(1).unwrap();
        let footprint = Self {
            kib: private.parse::<i64>().unwrap() + shared_blocks as i64 / 2 / runtime.size() as i64,
            shared_kib: shared_blocks as i64 / 2,
            threads: entries("/proc/self/task").count() as i64,
            descriptors: entries("/proc/self/fd").count() as i64,
        };
        runtime.finish().map(|()| footprint)
    }
}
