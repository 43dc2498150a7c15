//! The program's communicators, from their making to their end.
//!
//! Each gets its ring on a thread of its own, once NCCL has made it. So one thread can make several
//! ranks' communicators, and a non-blocking one stays so. Its first call waits for the ring, if
//! the call that made it has not.
//!
//! That thread never calls NCCL, where even a question about a non-blocking communicator changes it.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use super::functions::{Comm, Opaque, Status, UniqueId};
use super::rings::{self, Origin, PATIENCE, Ring};
use super::{IN_PROGRESS, REMOTE_ERROR, SUCCESS, forward, group, intercept, is_accepted, shared_gpu, site};
use crate::bootstrap::RingId;
use crate::device::lock;
use crate::error::{Error, Result, error};
use crate::monitor::{Site, StartNotice};

const NO_COLOR: c_int = -1;
const SHRINK_ABORTS_PARENT: c_int = 1;
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const NOTICE_INTERVAL: Duration = Duration::from_millis(100);

/// By NCCL's handle.
static KNOWN: Mutex<BTreeMap<usize, Arc<Communicator>>> = Mutex::new(BTreeMap::new());
/// Those that NCCL has yet to give a handle.
static UNBORN: Mutex<Vec<Unborn>> = Mutex::new(Vec::new());

intercept! {
    ncclGetUniqueId(id: *mut UniqueId) |real| {
        // Older releases leave the bytes that they do not use as they were.
        id.as_mut().into_iter().for_each(|id| id.0.fill(0));
        let status = real();
        if let (SUCCESS, Some(id)) = (status, id.as_mut()) {
            rings::add_ring_id(id);
        }
        status
    };
    ncclCommInitRank(new: *mut Comm, size: c_int, id: UniqueId, rank: c_int)
        |real| init(new, size, rank, Some(&id), real);
    ncclCommInitRankConfig(new: *mut Comm, size: c_int, id: UniqueId, rank: c_int, config: Opaque)
        |real| init(new, size, rank, Some(&id), real);
    ncclCommInitRankScalable(new: *mut Comm, size: c_int, rank: c_int, count: c_int, ids: *mut UniqueId, config: Opaque)
        |real| init(new, size, rank, ids.as_ref().filter(|_| count > 0), real);
    ncclCommInitAll(new: *mut Comm, size: c_int, gpus: *const c_int) |real| {
        if size < 2 || new.is_null() {
            return real();
        }
        shared_gpu::explain_several_ranks();
        init_all(new, size as usize, real)
    };
    ncclCommSplit(comm: Comm, color: c_int, key: c_int, new: *mut Comm, config: Opaque) |real| {
        let Some(parent) = find(comm).filter(|_| !new.is_null()) else { return real() };
        let (number, choice) = (parent.splits.fetch_add(1, Relaxed), (color != NO_COLOR).then_some((color, key)));
        // Before NCCL's call, after which a rank without a color may end at once.
        let announced = ring_of(comm).map_or(Ok(()), |ring| ring.announce_split(number, choice));
        if choice.is_none() {
            return real();
        }
        let child = parent.start_child(move |parent, origin| announced.and_then(|()| parent.split(number, color, origin)));
        let new = expect_handle(&child, &parent, new);
        group::note_creation(child, forward(|real| (real.ncclCommSplit)(comm, color, key, new, config)))
    };
    ncclCommShrink(comm: Comm, excluded: *mut c_int, count: c_int, new: *mut Comm, config: Opaque, flags: c_int) |real| {
        let Some(parent) = find(comm).filter(|_| !new.is_null() && !excluded.is_null() && count > 0) else {
            return real();
        };
        parent.ask_if_made();
        let mut positions = slice::from_raw_parts(excluded, count as usize).to_vec();
        positions.sort_unstable();
        let number = *lock(&parent.shrinks).entry(positions.clone()).and_modify(|count| *count += 1).or_default();
        let child = parent.start_child(move |parent, origin| parent.shrink(number, &positions, origin));
        let new = expect_handle(&child, &parent, new);
        let shrink = || forward(|real| (real.ncclCommShrink)(comm, excluded, count, new, config, flags));
        group::note_creation(child, abort((flags & SHRINK_ABORTS_PARENT != 0).then_some(parent), shrink))
    };
    ncclCommGrow(comm: Comm, size: c_int, id: *const UniqueId, rank: c_int, new: *mut Comm, config: Opaque) |real| {
        rings::note_unchecked(&error!(Unavailable, "ncclCommGrow has made it"));
        real()
    };
    ncclCommRevoke(comm: Comm, flags: c_int) |real| abort(find(comm), real);
    ncclCommAbort(comm: Comm) |real| {
        let status = abort(remove(comm), real);
        group::forget(comm);
        status
    };
    ncclCommDestroy(comm: Comm) |real| {
        group::forget(comm);
        // NCCL waits here for the calls in flight, which are watched until then.
        let (communicator, status) = (remove(comm), real());
        communicator.inspect(|communicator| communicator.close());
        status
    };
    ncclCommGetAsyncError(comm: Comm, state: *mut Status) |real| {
        let status = real();
        if let (SUCCESS, Some(state)) = (status, state.as_mut()) {
            note_state(comm, state);
        }
        status
    };
}

#[derive(Default)]
pub(super) struct Communicator {
    /// Otherwise it is a child of another.
    is_from_id: bool,
    state: Mutex<State>,
    /// Unset while it is being made, and empty if the communicator goes unchecked. It is set under `state`'s lock.
    ring: OnceLock<Option<Arc<Ring>>>,
    changed: Condvar,
    /// Set when nobody wants its ring any more.
    is_cancelled: AtomicBool,
    /// All members count the parent's splits alike, and its shrinks by whom they exclude.
    splits: AtomicU64,
    shrinks: Mutex<BTreeMap<Vec<c_int>, u64>>,
}

#[derive(Default)]
struct State {
    /// 0 before NCCL has given it one.
    handle: usize,
    /// Whether NCCL's call to make it has returned.
    has_returned: bool,
    /// Whether the program has been told since then that NCCL is still making it.
    is_awaited: bool,
    /// For one from an id, known once NCCL has made it.
    gpu: Option<u32>,
    /// Communicators of that GPU whose rings were being made by then, perhaps with the job that this one
    /// should be in.
    earlier: Vec<Arc<Communicator>>,
}

/// NCCL may write a child's handle from a thread of its own, at any time. It writes to us, and we to
/// the program, so that the program cannot use a handle that we do not know. For one that has no parent,
/// both places are the program's.
struct Unborn {
    communicator: Arc<Communicator>,
    parent: Option<Arc<Communicator>>,
    written: &'static AtomicPtr<c_void>,
    /// The program keeps this until the handle has come, or it has ended the parent.
    wanted: &'static AtomicPtr<c_void>,
}

fn find(comm: Comm) -> Option<Arc<Communicator>> {
    lock(&KNOWN).get(&comm.addr()).cloned()
}

fn remove(comm: Comm) -> Option<Arc<Communicator>> {
    let communicator = lock(&KNOWN).remove(&comm.addr())?;
    lock(&UNBORN)
        .retain(|child| child.parent.as_ref().is_none_or(|parent| !Arc::ptr_eq(parent, &communicator)));
    Some(communicator)
}

/// Closes a communicator while `real` stops its kernels.
///
/// Neither waits for the other. Closing calls the driver, which may be blocked until those kernels end,
/// and NCCL may take longer than a program has to close a ring that has lost a peer.
fn abort(communicator: Option<Arc<Communicator>>, real: impl FnOnce() -> Status) -> Status {
    let Some(communicator) = communicator else { return real() };
    thread::scope(|scope| {
        let closing = thread::Builder::new().name("ringops-close".into());
        let (closing, status) = (closing.spawn_scoped(scope, || communicator.close()), real());
        if closing.is_err() {
            communicator.close();
        }
        status
    })
}

/// The ring that a call on `comm` is checked on.
#[inline]
pub(super) fn ring_of(comm: Comm) -> Option<Arc<Ring>> {
    let made = lock(&KNOWN).get(&comm.addr())?.ring.get().cloned();
    made.unwrap_or_else(|| first_ring_of(comm))
}

#[cold]
fn first_ring_of(comm: Comm) -> Option<Arc<Ring>> {
    let communicator = find(comm)?;
    communicator.ask_if_made();
    communicator.ring()
}

/// # Safety
/// `real` makes a communicator in `new`.
unsafe fn init(
    new: *mut Comm,
    size: c_int,
    rank: c_int,
    id: Option<&UniqueId>,
    real: impl FnOnce() -> Status,
) -> Status {
    shared_gpu::prepare();
    let Some(id) = id.filter(|_| size > 1 && (0..size).contains(&rank) && !new.is_null()) else {
        return real();
    };
    let communicator = Communicator::from_id(rings::ring_id_in(id), rank as usize, size as usize, site());
    // SAFETY: the caller's.
    unsafe {
        new.write(ptr::null_mut());
        take_handles(vec![communicator], new, real())
    }
}

/// # Safety
/// `real` makes `size` communicators in `new`.
unsafe fn init_all(new: *mut Comm, size: usize, real: impl FnOnce() -> Status) -> Status {
    // SAFETY: the caller's.
    unsafe { new.write_bytes(0, size) };
    let (status, id, site) = (real(), RingId::at(std::net::Ipv4Addr::LOCALHOST.into()), site());
    let communicators = (0..size).map(|rank| Communicator::from_id(id.clone(), rank, size, site));
    // SAFETY: the caller's.
    unsafe { take_handles(communicators.collect(), new, status) }
}

/// Takes, and returns, the status of NCCL's call to make these communicators.
///
/// # Safety
/// That call has got `new`, with a null handle for each.
unsafe fn take_handles(communicators: Vec<Arc<Communicator>>, new: *mut Comm, status: Status) -> Status {
    if is_accepted(status) {
        // In a group, old releases write the handles only at its end.
        lock(&UNBORN).extend(communicators.iter().enumerate().map(|(index, communicator)| {
            // SAFETY: the caller's; see `Unborn::wanted`.
            let place = unsafe { AtomicPtr::from_ptr(new.add(index)) };
            Unborn { communicator: Arc::clone(communicator), parent: None, written: place, wanted: place }
        }));
        deliver_handles();
    }
    group::note_creations(communicators, status);
    status
}

/// Returns the place where NCCL is to write a child's handle.
///
/// # Safety
/// `new` is where the program wants that handle.
unsafe fn expect_handle(child: &Arc<Communicator>, parent: &Arc<Communicator>, new: *mut Comm) -> *mut Comm {
    // Nothing tells when NCCL has finished with this word, if it fails.
    let written: &AtomicPtr<c_void> = Box::leak(Box::default());
    // SAFETY: the caller's; see `Unborn::wanted`.
    let wanted = unsafe { AtomicPtr::from_ptr(new) };
    wanted.store(ptr::null_mut(), Relaxed);
    lock(&UNBORN).push(Unborn {
        communicator: Arc::clone(child),
        parent: Some(Arc::clone(parent)),
        written,
        wanted,
    });
    // A program may poll its place, and make no call meanwhile. It must not wait for the child's ring.
    let deliver = move || {
        while lock(&UNBORN).iter().any(|child| ptr::eq(child.written, written)) {
            thread::sleep(POLL_INTERVAL);
            deliver_handles();
        }
    };
    let _ = thread::Builder::new().name("ringops-handle".into()).spawn(deliver);
    written.as_ptr()
}

/// Passes on the handles that NCCL has written.
fn deliver_handles() {
    for born in lock(&UNBORN).extract_if(.., |unborn| !unborn.written.load(Acquire).is_null()) {
        let handle = born.written.load(Acquire);
        born.communicator.register(handle);
        born.wanted.store(handle, Release);
    }
}

/// Sees, and may change, what `ncclCommGetAsyncError` is about to tell the program.
fn note_state(comm: Comm, state: &mut Status) {
    deliver_handles();
    let Some(communicator) = find(comm) else { return };
    match *state {
        SUCCESS => communicator.ask_if_made(),
        IN_PROGRESS => lock(&communicator.state).is_awaited = true,
        _ => {}
    }
    let Some(Some(ring)) = communicator.ring.get() else { return };
    match *state {
        SUCCESS if ring.observed.has_lost_a_peer() => *state = REMOTE_ERROR,
        SUCCESS => group::note_completion(comm),
        IN_PROGRESS => {}
        _ => ring.observed.explain_error(),
    }
}

/// NCCL has refused calls that were posted, so this member's lanes are out of step with its work.
pub(super) fn note_failed_launch(ring: &Ring, status: Status) {
    ring.observed.explain_error();
    ring.observed.stop_checking(format_args!("NCCL has failed a call with status {status}"));
}

impl Communicator {
    fn from_id(id: Result<RingId>, rank: usize, size: usize, site: Site) -> Arc<Self> {
        Self::start(true, site, move |communicator, origin| {
            let Some(gpu) = communicator.wait_for_nccl(rank, size, site) else { return Ok(None) };
            let earlier = std::mem::take(&mut lock(&communicator.state).earlier);
            let deadline = Instant::now() + PATIENCE / 4;
            for other in earlier {
                other.wait_for_ring(deadline.saturating_duration_since(Instant::now()));
            }
            Ring::from_id(&id?, rank, size, gpu, origin).map(Some)
        })
    }

    fn start_child(
        self: &Arc<Self>,
        make: impl FnOnce(&Ring, &Origin<'_>) -> Result<Option<Ring>> + Send + 'static,
    ) -> Arc<Self> {
        let parent = Arc::clone(self);
        Self::start(false, site(), move |_, origin| {
            parent.ring().map_or(Ok(None), |parent| make(&parent, origin))
        })
    }

    /// Starts the thread that runs `make`.
    fn start(
        is_from_id: bool,
        site: Site,
        make: impl FnOnce(&Self, &Origin<'_>) -> Result<Option<Ring>> + Send + 'static,
    ) -> Arc<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let number = COUNT.fetch_add(1, Relaxed);
        let communicator = Arc::new(Self { is_from_id, ..Self::default() });
        let own = Arc::clone(&communicator);
        let run = move || {
            let _site = site.enter();
            own.set_ring(make(&own, &Origin { number, is_cancelled: &own.is_cancelled }));
        };
        if let Err(cause) = thread::Builder::new().name("ringops-connect".into()).spawn(run) {
            communicator.set_ring(Err(Error::io("start a thread", cause)));
        }
        communicator
    }

    fn register(self: &Arc<Self>, comm: Comm) {
        lock(&self.state).handle = comm.addr();
        lock(&KNOWN).insert(comm.addr(), Arc::clone(self));
    }

    /// Takes the status of NCCL's call to make it, or of the group that held that call.
    pub(super) fn note_outcome(self: &Arc<Self>, status: Status) {
        // A non-blocking split returns success, too, before it has written the child's handle.
        deliver_handles();
        if is_accepted(status) {
            self.ask_if_made();
        } else {
            self.is_cancelled.store(true, Relaxed);
            lock(&UNBORN).retain(|unborn| !Arc::ptr_eq(&unborn.communicator, self));
            lock(&KNOWN).retain(|_, known| !Arc::ptr_eq(known, self));
        }
        lock(&self.state).has_returned = true;
    }

    /// For after a blocking call has made it. A process that ended at once would leave the others waiting.
    pub(super) fn finish_making(&self) {
        if lock(&self.state).gpu.is_some() {
            self.ring();
        }
    }

    /// Lets the making of its ring begin, if NCCL has made it. Only within a call of the program's on it.
    fn ask_if_made(&self) {
        let own = lock(&self.state);
        let (comm, is_open) =
            (own.handle as Comm, self.is_from_id && own.gpu.is_none() && self.ring.get().is_none());
        drop(own);
        let (mut state, mut gpu) = (IN_PROGRESS, 0);
        // SAFETY: the communicator lives while the program is in a call on it.
        let is_made = is_open
            && unsafe {
                forward(|real| (real.ncclCommGetAsyncError)(comm, &mut state));
                state == SUCCESS && forward(|real| (real.ncclCommCuDevice)(comm, &mut gpu)) == SUCCESS
            };
        if is_made {
            let (gpu, mut earlier) = (Some(gpu as u32), Vec::from_iter(lock(&KNOWN).values().cloned()));
            earlier.retain(|other| lock(&other.state).gpu == gpu && other.ring.get().is_none());
            let mut own = lock(&self.state);
            if own.gpu.is_none() {
                (own.gpu, own.earlier) = (gpu, earlier);
            }
            self.changed.notify_all();
        }
    }

    /// Returns its GPU once NCCL has made it, which shows that all members have come.
    fn wait_for_nccl(&self, rank: usize, size: usize, site: Site) -> Option<u32> {
        let (mut notice, mut state) = (StartNotice::new(rank), lock(&self.state));
        while state.gpu.is_none() && !self.is_cancelled.load(Relaxed) {
            if !state.has_returned || state.is_awaited {
                notice.check(|| {
                    let at = site.innermost().map(|frame| format!(" at {frame}")).unwrap_or_default();
                    format!("the others to make a communicator of {size} ranks{at}")
                });
            }
            state =
                self.changed.wait_timeout(state, NOTICE_INTERVAL).unwrap_or_else(PoisonError::into_inner).0;
        }
        state.gpu
    }

    /// The first result counts.
    fn set_ring(&self, made: Result<Option<Ring>>) {
        if let Err(cause) = &made
            && !self.is_cancelled.load(Relaxed)
        {
            rings::note_unchecked(cause);
        }
        let (ring, state) = (made.ok().flatten().map(Arc::new), lock(&self.state));
        if let Err(Some(late)) = self.ring.set(ring.clone()) {
            late.observed.stop_checking(format_args!("its ring was made too late"));
        }
        drop(state);
        self.changed.notify_all();
        ring.filter(|_| self.is_cancelled.load(Relaxed)).inspect(|ring| ring.observed.close());
    }

    fn wait_for_ring(&self, limit: Duration) {
        drop(self.changed.wait_timeout_while(lock(&self.state), limit, |_| self.ring.get().is_none()));
    }

    fn ring(&self) -> Option<Arc<Ring>> {
        self.wait_for_ring(2 * PATIENCE);
        if self.ring.get().is_none() {
            self.set_ring(Err(error!(Timeout, "its ranks did not meet within {:?}", 2 * PATIENCE)));
            self.is_cancelled.store(true, Relaxed);
        }
        self.ring.get()?.clone()
    }

    /// No more calls will be made on it.
    fn close(&self) {
        self.is_cancelled.store(true, Relaxed);
        // With the lock, either this sees the ring or `set_ring` sees the flag.
        let ring = {
            let _state = lock(&self.state);
            self.ring.get().cloned().flatten()
        };
        ring.inspect(|ring| ring.observed.close());
    }
}
