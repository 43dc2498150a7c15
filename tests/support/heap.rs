//! The system's allocator, with counters. A binary that includes this file uses it.

#![allow(dead_code, reason = "each binary reads its own counters")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::backtrace::Backtrace;
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// While this is set, every thread adds the stack of each allocation to [`STACKS`], except the one that
/// wakes by the clock to look for long waits.
pub static IS_TRACING: AtomicBool = AtomicBool::new(false);
pub static STACKS: Mutex<Vec<Backtrace>> = Mutex::new(Vec::new());
/// The bytes in use, and the most that have been.
pub static BYTES: AtomicUsize = AtomicUsize::new(0);
pub static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Taking a stack allocates too.
    static IS_TAKING_STACK: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if IS_TRACING.load(Relaxed) && !IS_TAKING_STACK.replace(true) {
            if rustix::thread::name().unwrap().as_c_str() != c"ringops-report" {
                let stack = Backtrace::force_capture();
                STACKS.lock().unwrap().push(stack);
            }
            IS_TAKING_STACK.set(false);
        }
        PEAK_BYTES.fetch_max(BYTES.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(start, layout) }
    }
}
