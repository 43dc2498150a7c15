//! Stands in for the values that the monitor's records carry. The real ones would bring in the whole library.

use serde::{Deserialize, Serialize};

/// One word of a set, since each further word doubles the executions.
pub(crate) const MAX_RANKS: usize = 64;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankSet(pub(crate) [u64; 1]);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct SiteId(pub(crate) u32);

#[derive(Clone, Copy)]
pub(crate) enum Site {
    Unknown,
}

#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub(crate) name: [u64; 4],
    pub(crate) position: u32,
    pub(crate) site: Site,
}

#[derive(Clone, Copy)]
pub(crate) struct ShapeCode(pub(crate) u64);

#[derive(Clone, Copy)]
pub(crate) struct TypeInfo {
    pub(crate) shape: ShapeCode,
}

#[derive(Clone, Copy)]
pub(crate) struct Signature {
    pub(crate) kind: u8,
    pub(crate) count: usize,
    pub(crate) info: TypeInfo,
}

impl Signature {
    pub(crate) fn pack(&self) -> u64 {
        self.kind.into()
    }

    pub(crate) fn unpack(packed: u64, count: u64, shape: ShapeCode) -> Self {
        Self { kind: packed as u8, count: count as usize, info: TypeInfo { shape } }
    }
}
