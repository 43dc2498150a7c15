//! Makes the ring that stands beside a communicator.
//!
//! NCCL knows no job, only an id for each communicator. That id has room for a [`RingId`], through which
//! the members make a job. If they all share an older job, they take that one instead, so that cycles
//! across their communicators are seen. A job's ranks are those of the communicator that made it.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::env;
use std::ffi::c_int;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::functions::UniqueId;
use crate::bootstrap::{RankConfig, RingId};
use crate::comm::RingSpec;
use crate::device::lock;
use crate::error::{Error, ErrorKind, Result, error, list};
use crate::monitor::{ObservedRing, Observer, RankSet, RingShape, WaitKind, print_notice};
use crate::runtime::{Runtime, RuntimeOptions};

/// How long members wait for each other once NCCL has connected them. One that is not under
/// `ringops exec` never comes.
pub(super) const PATIENCE: Duration = Duration::from_secs(20);
/// NCCL's part of an id, a number and a socket's address, ends before this byte.
const RING_ID_OFFSET: usize = 64;
const MOST_RANKS_NAMED: usize = 8;

static JOBS: Mutex<Vec<Weak<Job>>> = Mutex::new(Vec::new());
/// Set once members have failed to meet, so that later communicators do not wait in vain.
static HAS_WAITED_IN_VAIN: AtomicBool = AtomicBool::new(false);

/// A GPU's rank in a job. A process with several GPUs has one for each.
struct Job {
    key: Key,
    gpu: u32,
    /// Those that the launcher has given the job's ranks, unless that tells nothing new.
    launcher_ranks: Option<Vec<usize>>,
    observer: Arc<Observer>,
    runtime: Runtime,
}

/// The same on all members of a job or a ring, and on no other.
type Key = [u8; 16];

pub(super) struct Ring {
    pub(super) observed: ObservedRing,
    pub(super) position: usize,
    /// Their ranks in the job.
    pub(super) members: Vec<usize>,
    key: Key,
    job: Arc<Job>,
}

/// What a ring takes from its communicator.
pub(super) struct Origin<'a> {
    /// Counts the process's communicators. The first member's names the ring.
    pub(super) number: u64,
    pub(super) is_cancelled: &'a AtomicBool,
}

/// What the members of a new communicator tell each other.
#[derive(Serialize, Deserialize)]
struct Introduction {
    launcher_rank: Option<usize>,
    /// The jobs of the member's GPU, each with its rank there.
    jobs: Vec<(Key, usize)>,
}

fn key_of(bytes: &[u8]) -> Key {
    let digest = Sha256::digest(bytes);
    std::array::from_fn(|index| digest[index])
}

/// Puts a ring's id in the bytes that NCCL leaves empty. All ranks pass them on to NCCL as they are,
/// whether or not they are under `ringops exec`.
pub(super) fn add_ring_id(id: &mut UniqueId) {
    let (theirs, free) = id.0.split_at_mut(RING_ID_OFFSET);
    // With this variable, each rank may make the same id for itself.
    let is_derived = env::var_os("NCCL_COMM_ID").is_some();
    if is_derived || HAS_WAITED_IN_VAIN.load(Relaxed) || free.iter().any(|&byte| byte != 0) {
        return;
    }
    let on_nccls_network = address_in(theirs).and_then(|address| RingId::at(address).ok());
    if let Ok(ring_id) = on_nccls_network.map_or_else(RingId::new, Ok) {
        free.copy_from_slice(&ring_id.to_short_bytes());
    }
}

/// Where NCCL listens for a communicator's ranks: a `sockaddr` after 8 bytes.
fn address_in(id: &[u8]) -> Option<IpAddr> {
    match c_int::from(u16::from_ne_bytes(*id[8..].first_chunk()?)) {
        libc::AF_INET => id[12..].first_chunk::<4>().copied().map(IpAddr::from),
        libc::AF_INET6 => id[16..].first_chunk::<16>().copied().map(IpAddr::from),
        _ => None,
    }
}

pub(super) fn ring_id_in(id: &UniqueId) -> Result<RingId> {
    RingId::from_short_bytes(&id.0[RING_ID_OFFSET..]).ok_or_else(|| {
        error!(Unavailable, "its id was made outside `ringops exec`, or with NCCL_COMM_ID set")
    })
}

/// Warns, once for each kind of cause, that a communicator has no ring.
pub(super) fn note_unchecked(cause: &Error) {
    static WARNED: Mutex<Vec<ErrorKind>> = Mutex::new(Vec::new());
    let mut warned = lock(&WARNED);
    if !warned.contains(&cause.kind()) {
        warned.push(cause.kind());
        if cause.kind() != ErrorKind::Unavailable || !HAS_WAITED_IN_VAIN.load(Relaxed) {
            print_notice(format_args!("a communicator runs unchecked: {cause}"));
        }
    }
}

impl Ring {
    pub(super) fn from_id(
        id: &RingId,
        rank: usize,
        size: usize,
        gpu: u32,
        origin: &Origin<'_>,
    ) -> Result<Self> {
        let options = RuntimeOptions::from_id(id, rank, size)?.rendezvous_timeout(PATIENCE);
        let runtime = options.start().map_err(|cause| {
            HAS_WAITED_IN_VAIN.store(true, Relaxed);
            cause.within("not all of its ranks are under the same `ringops exec`")
        })?;
        let older: Vec<_> =
            lock(&JOBS).iter().filter_map(Weak::upgrade).filter(|job| job.gpu == gpu).collect();
        let own = Introduction {
            launcher_rank: RankConfig::from_env().ok().map(|config| config.rank),
            jobs: older.iter().map(|job| (job.key, job.runtime.rank())).collect(),
        };
        let all = runtime.store_all_gather("their jobs", &own, (0..size).collect())?;
        let key = key_of(&id.to_bytes());
        let is_distinct = |ranks: &Vec<usize>| BTreeSet::from_iter(ranks).len() == size;
        let shared = older.iter().filter_map(|job| {
            let rank_of =
                |member: &Introduction| Some(member.jobs.iter().find(|(key, _)| *key == job.key)?.1);
            Some((job, all.values().map(rank_of).collect::<Option<Vec<_>>>().filter(is_distinct)?))
        });
        if let Some((job, members)) = shared.max_by_key(|(job, _)| (job.runtime.size(), job.key)) {
            runtime.finish()?;
            return Self::join(job, key, members, origin);
        }
        let members = Vec::from_iter(0..size);
        let launcher_ranks = all.values().map(|member| member.launcher_rank).collect::<Option<Vec<_>>>();
        let launcher_ranks = launcher_ranks.filter(|ranks| is_distinct(ranks) && *ranks != members);
        let observer = Observer::start(&runtime.monitor, gpu).inspect_err(|cause| runtime.abort(cause))?;
        let job = Arc::new(Job { key, gpu, launcher_ranks, observer, runtime });
        let mut jobs = lock(&JOBS);
        jobs.retain(|job| job.strong_count() > 0);
        jobs.push(Arc::downgrade(&job));
        drop(jobs);
        Self::join(&job, key, members, origin)
    }

    fn split_key(&self, number: u64, rank: usize) -> String {
        format!("nccl/{:032x}/split/{number}/{rank}", u128::from_ne_bytes(self.key))
    }

    /// Tells the members which color and key this one has in the `number`-th split, if any.
    pub(super) fn announce_split(&self, number: u64, choice: Option<(c_int, c_int)>) -> Result<()> {
        let (runtime, value) = (&self.job.runtime, postcard::to_stdvec(&choice).unwrap_or_default());
        runtime.store().set(&self.split_key(number, runtime.rank()), &value)
    }

    /// The ring of the members that announce this `color` in the `number`-th split.
    pub(super) fn split(&self, number: u64, color: c_int, origin: &Origin<'_>) -> Result<Option<Self>> {
        let (monitor, store) = (&self.job.runtime.monitor, self.job.runtime.store());
        let key = |rank| self.split_key(number, rank);
        let mut parent = RingSpec::listed(monitor, self.observed.name().to_owned(), &self.members)?;
        // How long ranks may take to come is the program's business.
        parent.timeout = Some(Duration::MAX);
        let what = || format!("to split {}", parent.name);
        let is_late = |&rank: &usize| matches!(store.get(&key(rank), Duration::ZERO), Ok(None));
        let late = || self.members.iter().copied().filter(is_late).collect::<RankSet>();
        let mut choices = Vec::<Option<(c_int, c_int)>>::new();
        monitor.wait(WaitKind::Members(&parent.wait_for(monitor, &what, &late)), &mut |nap| {
            while let Some(&rank) = self.members.get(choices.len())
                && let Some(value) = store.get(&key(rank), nap)?
            {
                choices.push(postcard::from_bytes(&value).unwrap_or_default());
            }
            Ok(choices.len() == self.members.len() || origin.is_cancelled.load(Relaxed))
        })?;
        if choices.len() < self.members.len() {
            return Ok(None);
        }
        let chosen = choices.iter().zip(&self.members).filter_map(|(choice, &rank)| Some(((*choice)?, rank)));
        let mut chosen: Vec<_> = chosen.filter(|((theirs, _), _)| *theirs == color).collect();
        // As in NCCL, members with equal keys keep their order.
        chosen.sort_by_key(|&((_, key), _)| key);
        self.child(&format!("split {number} {color}"), chosen.iter().map(|&(_, rank)| rank).collect(), origin)
    }

    /// The ring that is left by the `number`-th shrink that excludes these positions.
    pub(super) fn shrink(
        &self,
        number: u64,
        excluded: &[c_int],
        origin: &Origin<'_>,
    ) -> Result<Option<Self>> {
        let members = (0..).zip(&self.members).filter(|(position, _)| !excluded.contains(position));
        self.child(&format!("shrink {number} {excluded:?}"), members.map(|(_, &rank)| rank).collect(), origin)
    }

    fn child(&self, lineage: &str, members: Vec<usize>, origin: &Origin<'_>) -> Result<Option<Self>> {
        let key = key_of(&[&self.key, lineage.as_bytes()].concat());
        (members.len() > 1).then(|| Self::join(&self.job, key, members, origin)).transpose()
    }

    /// Returns once all members have joined.
    fn join(job: &Arc<Job>, key: Key, members: Vec<usize>, origin: &Origin<'_>) -> Result<Self> {
        let (monitor, size) = (&job.runtime.monitor, members.len());
        let mut spec = RingSpec::listed(monitor, "a communicator".to_owned(), &members)?;
        spec.timeout = Some(Duration::MAX);
        let reserve = || monitor.table.file.reserve(RingShape::bytes(size));
        let make_id = || Ok(bytemuck::bytes_of(&[reserve()?, origin.number]).to_vec());
        let store_key = format!("nccl/{:032x}", u128::from_ne_bytes(key));
        let id = spec.share_id(monitor, job.runtime.store(), &store_key, make_id)?;
        let [offset, number]: [u64; 2] =
            bytemuck::try_pod_read_unaligned(&id).map_err(|_| error!(Invalid, "its ring's id is garbled"))?;
        spec.name = format!("communicator {number}{}", job.launcher_note(&members));
        let control = spec.join(monitor, RingShape { offset, size, queued: true })?;
        let position = spec.position;
        Ok(Self { observed: job.observer.observe(control), position, members, key, job: Arc::clone(job) })
    }
}

impl Job {
    /// Follows a ring's name, where messages would give its members other numbers than the launcher has.
    fn launcher_note(&self, members: &[usize]) -> String {
        let Some(ranks) = &self.launcher_ranks else { return String::new() };
        let named =
            members.iter().take(MOST_RANKS_NAMED).map(|&rank| format!("{rank} is RANK {}", ranks[rank]));
        format!(" ({})", list(named.chain((members.len() > MOST_RANKS_NAMED).then(|| "...".to_owned()))))
    }
}
