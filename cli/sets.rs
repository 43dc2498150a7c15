//! Tells whether the ranks' files belong together.
//!
//! No file system renames several files at once, so a job that is killed can leave some of its
//! outputs old and some new. Each output therefore bears a stamp, which readers compare.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Result, error};
use crate::kernels::random::entropy;
use crate::tensor::file::{Annotations, read_header};

/// The stamp's key in a file's `__metadata__`.
const KEY: &str = "ringops.set";

/// Where a file comes from.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stamp {
    /// Random, and the same in all of a job's files.
    pub(super) id: u64,
    /// A digest of the absolute path, with `{rank}`, that the job wrote to.
    pattern: Option<u64>,
    /// The id of the file that the next rank was to replace; rank 0 follows the last. In a mixed
    /// set some new file is followed by an old one, so this tells even where the pattern cannot.
    pub(super) next_replaces: Option<u64>,
}

fn digest(bytes: &[u8]) -> u64 {
    let digest = Sha256::digest(bytes);
    u64::from_le_bytes(std::array::from_fn(|index| digest[index]))
}

impl Stamp {
    /// For a new job, which writes to `pattern`.
    pub(super) fn new(pattern: Option<&Path>) -> Result<Self> {
        let pattern = pattern.and_then(|pattern| std::path::absolute(pattern).ok());
        Ok(Self {
            id: u64::from_le_bytes(entropy()?),
            pattern: pattern.map(|pattern| digest(pattern.as_os_str().as_encoded_bytes())),
            next_replaces: None,
        })
    }

    /// That of a safetensors file. One that bears none is known by its size and time.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let (header, file) = (read_header(path).ok()?, path.metadata().ok()?);
        let borne = header.annotations.get(KEY).and_then(|text| serde_json::from_str(text).ok());
        borne.or_else(|| {
            let marks = [file.size() as i64, file.mtime(), file.mtime_nsec()].map(i64::to_le_bytes);
            Some(Self { id: digest(marks.as_flattened()), pattern: None, next_replaces: None })
        })
    }

    pub(super) fn annotations(&self) -> Annotations {
        serde_json::to_string(self).into_iter().map(|text| (KEY.to_owned(), text)).collect()
    }
}

/// Fails if two of the files were written to one place by different jobs. Files that were written
/// to different places have been put together on purpose.
pub(super) fn check_unmixed(files: &[(&str, &Stamp)]) -> Result<()> {
    let by_id: HashMap<_, _> = files.iter().rev().map(|&(path, stamp)| (stamp.id, path)).collect();
    let mut by_pattern = HashMap::new();
    let mixed = |fault: String| {
        error!(
            Invalid,
            "the ranks' files are a mixed set: {fault}, as when a job is killed while it writes; \
             restore all from one job, or save them anew if they are meant to go together"
        )
    };
    for &(path, stamp) in files {
        if let Some(old) = stamp.next_replaces.and_then(|id| by_id.get(&id)) {
            return Err(mixed(format!("{old} should have been replaced by the job that wrote {path}")));
        }
    }
    for &(path, stamp) in files {
        let Some(pattern) = stamp.pattern else { continue };
        let (first, id) = *by_pattern.entry(pattern).or_insert((path, stamp.id));
        if id != stamp.id {
            return Err(mixed(format!("{first} and {path} were written by different jobs")));
        }
    }
    Ok(())
}
