//! A thread's group of calls, which NCCL launches together at the outermost `ncclGroupEnd`.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::communicators::{self, Communicator};
use super::functions::{Comm, Opaque, Status, Stream};
use super::rings::Ring;
use super::{IN_PROGRESS, SUCCESS, intercept, is_accepted, site};
use crate::monitor::{Lane, Signature, Ticket};

/// One call that is to be checked.
pub(super) struct Request {
    pub(super) comm: Comm,
    pub(super) ring: Arc<Ring>,
    pub(super) stream: Stream,
    pub(super) lane: Lane,
    pub(super) signature: Signature,
}

/// The calls of one group on one communicator.
struct Launch {
    comm: Comm,
    ring: Arc<Ring>,
    ticket: Ticket,
}

#[derive(Default)]
struct Group {
    requests: Vec<Request>,
    /// NCCL makes these at the group's end.
    new_communicators: Vec<Arc<Communicator>>,
    /// Launches on non-blocking communicators, which NCCL may not have queued on their streams yet.
    in_progress: Vec<Launch>,
}

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static GROUP: RefCell<Group> = RefCell::default();
}

/// Does nothing in a thread that is ending, whose calls then go unchecked.
fn with_group<T: Default>(action: impl FnOnce(&mut Group) -> T) -> T {
    GROUP.try_with(|group| action(&mut group.borrow_mut())).unwrap_or_default()
}

intercept! {
    ncclGroupStart() |real| {
        DEPTH.set(DEPTH.get() + 1);
        real()
    };
    ncclGroupEnd() |real| end(true, real);
    ncclGroupSimulateEnd(estimate: Opaque) |real| end(false, real);
}

fn end(launches: bool, real: impl FnOnce() -> Status) -> Status {
    if DEPTH.replace(DEPTH.get().saturating_sub(1)) != 1 {
        return real();
    }
    let (mut requests, new_communicators) = with_group(|group| {
        (std::mem::take(&mut group.requests), std::mem::take(&mut group.new_communicators))
    });
    requests.sort_by_key(|request| request.comm);
    let status = if launches && !requests.is_empty() { launch(&requests, real) } else { real() };
    conclude_creation(&new_communicators, status);
    requests.clear();
    with_group(|group| group.requests = requests);
    status
}

/// Runs a call that `real` passes to NCCL.
pub(super) fn issue(request: Request, real: impl FnOnce() -> Status) -> Status {
    if DEPTH.get() == 0 {
        return launch(&[request], real);
    }
    let status = real();
    if is_accepted(status) {
        with_group(|group| group.requests.push(request));
    }
    status
}

/// Tells a communicator how NCCL's call to make it has ended: now, or at the end of the group. Returns `status`.
pub(super) fn note_creation(communicator: Arc<Communicator>, status: Status) -> Status {
    note_creations(vec![communicator], status);
    status
}

/// The same for a call that makes several.
pub(super) fn note_creations(communicators: Vec<Arc<Communicator>>, status: Status) {
    if DEPTH.get() == 0 || !is_accepted(status) {
        conclude_creation(&communicators, status);
    } else {
        with_group(|group| group.new_communicators.extend(communicators));
    }
}

/// They may be ranks of one communicator, so none waits for its ring before all have begun theirs.
fn conclude_creation(communicators: &[Arc<Communicator>], status: Status) {
    communicators.iter().for_each(|communicator| communicator.note_outcome(status));
    if status == SUCCESS {
        communicators.iter().for_each(|communicator| communicator.finish_making());
    }
}

/// Posts the requests, which are sorted by communicator, and has `real` launch them if they agree.
fn launch(requests: &[Request], real: impl FnOnce() -> Status) -> Status {
    static GROUPS: AtomicU64 = AtomicU64::new(0);
    let (site, order) = (site(), GROUPS.fetch_add(1, Relaxed));
    requests.iter().for_each(|request| forget(request.comm));
    let post = |requests: &[Request]| {
        let Request { comm, ring, stream, .. } = &requests[0];
        let entries: SmallVec<[_; 4]> = requests.iter().map(|each| (each.lane, each.signature)).collect();
        // SAFETY: the program has passed NCCL this stream for that GPU. NCCL joins a group's streams.
        let ticket = unsafe { ring.observed.post(&entries, stream.addr(), order, site) }?;
        Some(Launch { comm: *comm, ring: Arc::clone(ring), ticket })
    };
    let launches: SmallVec<[_; 2]> = requests.chunk_by(|a, b| a.comm == b.comm).filter_map(post).collect();
    let status = real();
    for launch in launches {
        match status {
            SUCCESS => launch.note_queued(),
            IN_PROGRESS => {
                launch.ring.observed.note_returned(&launch.ticket);
                with_group(|group| group.in_progress.push(launch));
            }
            _ => communicators::note_failed_launch(&launch.ring, status),
        }
    }
    status
}

fn take_in_progress(comm: Comm) -> Vec<Launch> {
    with_group(|group| group.in_progress.extract_if(.., |launch| launch.comm == comm).collect())
}

/// For when this thread learns that NCCL has no work in progress on a communicator.
pub(super) fn note_completion(comm: Comm) {
    take_in_progress(comm).into_iter().for_each(Launch::note_queued);
}

/// For when the program goes on with a communicator, and has not asked on this thread whether its last
/// launch is complete. That launch's stream may be gone.
pub(super) fn forget(comm: Comm) {
    take_in_progress(comm)
        .into_iter()
        .for_each(|launch| launch.ring.observed.note_unobservable(launch.ticket));
}

impl Launch {
    fn note_queued(self) {
        // SAFETY: a stream lives until NCCL has queued the work for it, and its thread has learnt that.
        unsafe { self.ring.observed.note_queued(self.ticket) }
    }
}
