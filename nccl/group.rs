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
use crate::monitor::{Lane, PostedCall, Signature, Site};

/// One call that is to be checked.
pub(super) struct Request {
    pub(super) comm: Comm,
    pub(super) ring: Arc<Ring>,
    pub(super) stream: Stream,
    pub(super) entry: (Lane, Signature),
}

/// The calls of one group on one communicator.
struct Launch {
    comm: Comm,
    ring: Arc<Ring>,
    call: PostedCall,
}

#[derive(Default)]
struct Group {
    requests: Vec<Request>,
    /// NCCL makes these at the group's end.
    new_communicators: Vec<Arc<Communicator>>,
    /// Launches on non-blocking communicators, which NCCL may not have queued on their streams yet.
    in_progress: Vec<Launch>,
}

/// Counts the launches of all threads.
static GROUPS: AtomicU64 = AtomicU64::new(0);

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
    let status = match &mut requests[..] {
        [request] if launches => launch_one(request, real),
        several @ [_, ..] if launches => launch(several, real),
        _ => real(),
    };
    conclude_creation(&new_communicators, status);
    requests.clear();
    with_group(|group| group.requests = requests);
    status
}

/// Runs a call that `real` passes to NCCL.
pub(super) fn issue(request: Request, real: impl FnOnce() -> Status) -> Status {
    if DEPTH.get() == 0 {
        return launch_one(&request, real);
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

/// Posts the requests, and has `real` launch them if they agree.
fn launch(requests: &mut [Request], real: impl FnOnce() -> Status) -> Status {
    requests.sort_by_key(|request| request.comm);
    let (site, order) = (site(), GROUPS.fetch_add(1, Relaxed));
    requests.iter().for_each(|request| forget(request.comm));
    let post = |requests: &[Request]| {
        let entries: SmallVec<[_; 4]> = requests.iter().map(|each| each.entry).collect();
        requests[0].post(&entries, order, site)
    };
    let chunks = requests.chunk_by(|a, b| a.comm == b.comm);
    let posted: SmallVec<[_; 2]> = chunks.filter_map(|chunk| Some((&chunk[0], post(chunk)?))).collect();
    let status = real();
    posted.into_iter().for_each(|(request, call)| request.note_status(call, status));
    status
}

/// As [`launch`], for the usual case. It is kept short, since NCCL's code evicts ours from the CPU's caches.
#[inline]
fn launch_one(request: &Request, real: impl FnOnce() -> Status) -> Status {
    let (site, order) = (site(), GROUPS.fetch_add(1, Relaxed));
    forget(request.comm);
    let (posted, status) = (request.post(&[request.entry], order, site), real());
    posted.into_iter().for_each(|call| request.note_status(call, status));
    status
}

impl Request {
    /// Posts the entries of its group that are on its communicator.
    #[inline]
    fn post(&self, entries: &[(Lane, Signature)], order: u64, site: Site) -> Option<PostedCall> {
        // SAFETY: the program has passed NCCL this stream for that GPU. NCCL joins a group's streams.
        unsafe { self.ring.observed.post(entries, self.stream.addr(), order, site) }
    }

    /// Takes the status with which NCCL has just returned from launching `call`.
    #[inline]
    fn note_status(&self, call: PostedCall, status: Status) {
        match status {
            // SAFETY: the program's call has not returned, so its stream lives.
            SUCCESS => unsafe { self.ring.observed.note_queued(call) },
            IN_PROGRESS => {
                self.ring.observed.note_returned(&call);
                let launch = Launch { comm: self.comm, ring: Arc::clone(&self.ring), call };
                with_group(|group| group.in_progress.push(launch));
            }
            _ => communicators::note_failed_launch(&self.ring, status),
        }
    }
}

/// Removes this thread's launches in progress on a communicator, and gives each to `action`.
#[inline]
fn take_in_progress(comm: Comm, action: impl Fn(Launch)) {
    if with_group(|group| !group.in_progress.is_empty()) {
        let take = |group: &mut Group| group.in_progress.extract_if(.., |each| each.comm == comm).collect();
        with_group::<Vec<_>>(take).into_iter().for_each(action);
    }
}

/// For when this thread learns that NCCL has no work in progress on a communicator.
pub(super) fn note_completion(comm: Comm) {
    // SAFETY: a stream lives until NCCL has queued the work for it, and its thread has learnt that.
    take_in_progress(comm, |launch| unsafe { launch.ring.observed.note_queued(launch.call) });
}

/// For when the program goes on with a communicator, and has not asked on this thread whether its last
/// launch is complete. That launch's stream may be gone.
#[inline]
pub(super) fn forget(comm: Comm) {
    take_in_progress(comm, |launch| launch.ring.observed.note_unobservable(launch.call));
}
