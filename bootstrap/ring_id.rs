//! An id from which processes that share no job make a ring.

use std::collections::VecDeque;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::host::{HostId, default_address, own_host_id};
use super::rendezvous::reserve_port;
use crate::device::lock;
use crate::error::{Error, Result, error};
use crate::kernels::random::entropy;
use crate::monitor::CloseOnFork;

const MAGIC: [u8; 8] = *b"ringopsI";
const CHECKSUM_BYTES: usize = 8;
/// An older id still works, unless another program has taken its port meanwhile.
const MAX_RESERVED: usize = 64;

/// The ports of the latest ids that were made here and not yet used here: bound, but not open.
static RESERVED: Mutex<VecDeque<(u128, CloseOnFork)>> = Mutex::new(VecDeque::new());

/// What the members of one new ring need to find each other, as NCCL's `ncclUniqueId` is.
///
/// Any one member makes it, and passes its bytes to the others. They hold an address of its host and
/// a secret, so whoever has them can join. See [`Ring::from_id`](crate::Ring::from_id).
///
/// Some member must run on the maker's host. A port opens there if a member is still missing after 0.2 s.
/// The members form a job of their own, so a cycle of waits through two such rings ends at the deadline.
///
/// ```
/// use ringops::{Reduction, Ring, RingId};
///
/// let bytes: [u8; 128] = RingId::new()?.to_bytes();
/// let member = move |rank: usize| {
///     let ring = Ring::from_id(&RingId::from_bytes(&bytes)?, rank, 3)?;
///     let mut total = [rank as i32 + 1];
///     ring.all_reduce(&mut total, Reduction::Sum).map(|()| total)
/// };
/// for thread in [0, 1, 2].map(|rank| std::thread::spawn(move || member(rank))) {
///     assert_eq!(thread.join().unwrap()?, [6]);
/// }
/// # Ok::<(), ringops::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct RingId(pub(super) Contents);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Contents {
    magic: [u8; 8],
    pub(super) secret: u128,
    pub(super) host: HostId,
    pub(super) address: SocketAddr,
}

impl RingId {
    /// The length of an id.
    pub const BYTES: usize = 128;

    /// A new id. Members on other hosts reach this one at its first network interface that is up.
    pub fn new() -> Result<Self> {
        Self::at(default_address())
    }

    /// A new id, whose members reach this host at `address`. That also chooses the network for data.
    pub fn at(address: IpAddr) -> Result<Self> {
        let (socket, address) = reserve_port(address)
            .map_err(|cause| Error::io(format_args!("reserve a port at {address} for a ring's id"), cause))?;
        let secret = u128::from_le_bytes(entropy()?);
        lock(&RESERVED).push_front((secret, socket));
        // It closes once the lock is free.
        let _oldest = lock(&RESERVED).remove(MAX_RESERVED);
        Ok(Self(Contents { magic: MAGIC, secret, host: own_host_id(), address }))
    }

    /// The id as bytes, for [`RingId::from_bytes`].
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let (contents, checksum) = bytes.split_at_mut(Self::BYTES - CHECKSUM_BYTES);
        postcard::to_slice(&self.0, contents).expect("the fields take at most 64 bytes");
        checksum.copy_from_slice(&Sha256::digest(contents)[..CHECKSUM_BYTES]);
        bytes
    }

    /// Reads an id, and refuses any other bytes.
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Result<Self> {
        let id = postcard::from_bytes(bytes).ok().map(Self);
        id.filter(|id| id.0.magic == MAGIC && id.to_bytes() == *bytes)
            .ok_or_else(|| error!(Invalid, "these bytes are no ring's id, or a damaged one"))
    }

    /// The bytes that hold its fields, without the checksum.
    pub(crate) fn to_short_bytes(&self) -> [u8; 64] {
        let bytes = self.to_bytes();
        std::array::from_fn(|index| bytes[index])
    }

    pub(crate) fn from_short_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok().map(Self).filter(|id| id.0.magic == MAGIC)
    }

    pub(super) fn release_port(&self) {
        let mut reserved = lock(&RESERVED);
        let index = reserved.iter().position(|(secret, _)| *secret == self.0.secret);
        let _port = index.and_then(|index| reserved.remove(index));
        drop(reserved);
    }
}

/// Leaves the secret out.
impl fmt::Debug for RingId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RingId").field("address", &self.0.address).finish_non_exhaustive()
    }
}
