//! Tells a job's own ring ids from any other bytes.
//!
//! An id holds offsets in the job's shared memory, and passes through the caller's hands. One that
//! is damaged or another job's would lay a ring over whatever is there, such as a tensor.

#![forbid(unsafe_code)]

use sha2::{Digest, Sha256};

use crate::error::{Result, error};
use crate::kernels::random::entropy;

/// A random number that all of a job's ranks know.
#[derive(Clone, Copy)]
pub(crate) struct IdChecksum(pub(super) u32);

impl IdChecksum {
    pub(super) fn random() -> Result<Self> {
        Ok(Self(u32::from_le_bytes(entropy()?)))
    }

    fn tag(self, contents: &[u8]) -> [u8; 8] {
        let digest = Sha256::new().chain_update(self.0.to_le_bytes()).chain_update(contents).finalize();
        std::array::from_fn(|index| digest[index])
    }

    pub(crate) fn append_to(self, contents: &[u8]) -> Vec<u8> {
        [contents, &self.tag(contents)].concat()
    }

    pub(crate) fn verify(self, id: &[u8]) -> Result<&[u8]> {
        let verified = id.split_last_chunk().filter(|(contents, tag)| **tag == self.tag(contents));
        let invalid = || error!(Invalid, "these {} bytes are no ring's id in this job", id.len());
        verified.map(|(contents, _)| contents).ok_or_else(invalid)
    }
}
