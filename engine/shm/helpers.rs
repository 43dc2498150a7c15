//! Threads that share a large call's copies and sums, on cores that the job would leave idle.
//!
//! They only move data. The caller's thread does all signalling and waiting, so ranks need not agree on
//! how many they have. It takes back a part that no helper has begun, and so never waits for one to wake.
//! They sleep between calls, and last as long as the process. A thread that flushes subnormals gets none,
//! since their sums would have other bits.

use std::hint::{self, black_box};
use std::process;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::call_slots::Piece;
use super::copy::Stager;
use super::handover::Handover;
use super::idle_cores::{BYTES_PER_THREAD, HelperChoice};
use crate::monitor::RankTable;

/// How long a helper waits for its next part before it sleeps.
const SPIN_FOR: Duration = Duration::from_micros(100);
/// How long calls in quick succession go by one count of the idle cores.
const COUNT_HOLDS_FOR: Duration = Duration::from_millis(250);

/// Does the part with an index.
type Job<'a> = &'a dyn Fn(usize, &Stager);

#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    handover: Handover,
    job: AtomicPtr<Job<'static>>,
}

/// A process's helpers. One call at a time has them.
struct Pool {
    /// A forked child inherits the list, but none of the threads.
    process: u32,
    threads: Vec<(Thread, Arc<Mailbox>)>,
    room: Option<Room>,
}

/// How many helpers would find a core.
#[derive(Clone, Copy)]
struct Room {
    count: usize,
    counted: Instant,
    /// The end of the last call that went by it.
    used: Instant,
}

impl Room {
    fn now(choice: &HelperChoice) -> Self {
        Self { count: choice.room(), counted: Instant::now(), used: Instant::now() }
    }

    /// While helpers still spin, a new count would take their cores for busy.
    fn holds(&self) -> bool {
        self.count > 0 && self.used.elapsed() < 2 * SPIN_FOR && self.counted.elapsed() < COUNT_HOLDS_FOR
    }
}

static POOL: Mutex<Pool> = Mutex::new(Pool { process: 0, threads: Vec::new(), room: None });

/// The helpers of one call, of which there may be none.
pub(super) struct Helpers<'a> {
    pool: Option<MutexGuard<'static, Pool>>,
    count: usize,
    /// The calling thread's.
    stager: &'a Stager,
}

/// One thread's part of the work.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    index: usize,
    count: usize,
    pub(super) stager: &'a Stager,
}

impl Part<'_> {
    #[inline(always)]
    pub(super) fn of(self, piece: Piece) -> Piece {
        if self.count == 1 { piece } else { piece.share(self.index, self.count) }
    }
}

impl<'a> Helpers<'a> {
    /// For a call whose larger buffer has `bytes`.
    #[inline]
    pub(super) fn for_call(
        bytes: usize,
        stager: &'a Stager,
        choice: &HelperChoice,
        table: &RankTable,
    ) -> Self {
        let mut helpers = Self { pool: None, count: 0, stager };
        if bytes >= 2 * BYTES_PER_THREAD {
            helpers.enlist(choice.most(bytes, table), choice);
        }
        helpers
    }

    #[inline(never)]
    fn enlist(&mut self, most: usize, choice: &HelperChoice) {
        // Helpers might not flush subnormals to zero as this thread does, and a result must not depend on
        // which thread has which part.
        if most == 0 || flushes_subnormals() {
            return;
        }
        let Ok(mut pool) = POOL.try_lock() else { return };
        if pool.process != process::id() {
            *pool = Pool { process: process::id(), threads: Vec::new(), room: None };
        }
        let room = pool.room.filter(Room::holds).unwrap_or_else(|| Room::now(choice));
        let wanted = pool.room.insert(room).count.min(most);
        for index in pool.threads.len()..wanted {
            let mailbox = Arc::<Mailbox>::default();
            let (theirs, builder) =
                (Arc::clone(&mailbox), thread::Builder::new().name("ringops-helper".into()));
            let Ok(started) = builder.spawn(move || serve(index + 1, &theirs)) else { break };
            pool.threads.push((started.thread().clone(), mailbox));
        }
        (self.count, self.pool) = (wanted.min(pool.threads.len()), Some(pool));
    }

    /// Runs `work` for each thread's part, and returns when all are done.
    ///
    /// # Safety
    /// `work` may run on other threads, for several parts at once, and does not panic.
    #[inline(always)]
    pub(super) unsafe fn split(&self, work: impl Fn(Part<'_>)) {
        let count = self.count + 1;
        if count == 1 {
            return work(Part { index: 0, count: 1, stager: self.stager });
        }
        // SAFETY: the caller's.
        unsafe { self.run(&move |index, stager| work(Part { index, count, stager })) }
    }

    #[inline(never)]
    unsafe fn run(&self, job: Job<'_>) {
        let helpers = self.pool.as_ref().map_or(&[][..], |pool| &pool.threads[..self.count]);
        for (_, mailbox) in helpers {
            mailbox.job.store((&raw const job).cast_mut().cast(), Relaxed);
            mailbox.handover.post();
        }
        helpers.iter().for_each(|(thread, _)| thread.unpark());
        job(0, self.stager);
        for (index, (_, mailbox)) in (1..).zip(helpers) {
            if mailbox.handover.take_back() {
                job(index, self.stager);
            }
        }
        for (_, mailbox) in helpers {
            while !spin_until(|| mailbox.handover.is_idle()) {
                thread::yield_now();
            }
        }
    }
}

impl Drop for Helpers<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(room) = self.pool.as_mut().and_then(|pool| pool.room.as_mut()) {
            room.used = Instant::now();
        }
    }
}

fn serve(index: usize, mailbox: &Mailbox) {
    let stager = Stager::default();
    loop {
        if spin_until(|| mailbox.handover.take()) {
            // SAFETY: the job lives until the handover is idle, and may run here by the contract of `split`.
            unsafe { (*mailbox.job.load(Relaxed))(index, &stager) };
            mailbox.handover.finish();
        } else {
            thread::park();
        }
    }
}

/// Says whether `ready` has held within [`SPIN_FOR`].
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN_FOR {
            return false;
        }
    }
}

/// Whether this thread takes tiny inputs or results for 0, as after `torch.set_flush_denormal(True)`.
fn flushes_subnormals() -> bool {
    let tiny = black_box(f32::from_bits(1));
    (tiny + tiny).to_bits() != 2
}
