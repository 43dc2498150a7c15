//! A forked child shares its parent's memory file and sockets, and must leave both alone.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use ringops::Result;

use crate::error::invalid;

/// How many forks lie between this process and the one that loaded the module. Asking for the pid
/// instead would be a system call, as long as a small collective.
static GENERATION: AtomicU32 = AtomicU32::new(0);

type Handler = Option<extern "C" fn()>;

unsafe extern "C" {
    safe fn pthread_atfork(before: Handler, in_parent: Handler, in_child: Handler) -> i32;
}

pub fn count_forks() {
    extern "C" fn count() {
        GENERATION.fetch_add(1, Relaxed);
    }
    pthread_atfork(None, None, Some(count));
}

/// A value that only the process that made it can use or drop. Whatever holds a ring, a thread or
/// memory of a runtime belongs in one.
pub struct Unforked<T> {
    value: ManuallyDrop<T>,
    generation: u32,
}

impl<T> Unforked<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), generation: GENERATION.load(Relaxed) }
    }

    #[inline]
    pub fn get(&self) -> Result<&T> {
        if self.is_own() {
            return Ok(&self.value);
        }
        Err(invalid("this process was forked from a rank, and cannot use what belongs to that rank"))
    }

    #[inline]
    fn is_own(&self) -> bool {
        self.generation == GENERATION.load(Relaxed)
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        if self.is_own() {
            // SAFETY: nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
