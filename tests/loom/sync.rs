//! Stands in for `shmem/sync.rs`.
//!
//! Shared memory starts as zeros, and its records have no constructors. So an atomic here is valid as zeros too,
//! and takes one of loom's at its first use. Those are made beforehand, since loom counts the making as a write.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use loom::sync::atomic::fence;
use loom::sync::{Condvar, Mutex, atomic};

/// Loom's threads take turns on one of the system's, so plain cells do.
struct Pool<T> {
    atomics: Vec<T>,
    taken: Cell<u8>,
}

impl<T: Default> Pool<T> {
    fn new(count: usize) -> Self {
        Self { atomics: (0..count).map(|_| T::default()).collect(), taken: Cell::new(0) }
    }
}

macro_rules! atomics {
    ($($name:ident: $count:literal in $pool:ident),+) => {
        loom::lazy_static! {
            static ref FUTEX: (Mutex<()>, Condvar) = Default::default();
            $(static ref $pool: Pool<atomic::$name> = Pool::new($count);)+
        }

        /// Call it before the threads start, or the first use of a static would order them.
        pub fn prepare() {
            let _ = (&*FUTEX, $(&*$pool),+);
        }

        $(
            /// Its place in the pool plus one, or 0.
            #[derive(Default)]
            pub struct $name(Cell<u8>);

            impl Deref for $name {
                type Target = atomic::$name;

                fn deref(&self) -> &Self::Target {
                    if self.0.get() == 0 {
                        $pool.taken.set($pool.taken.get() + 1);
                        self.0.set($pool.taken.get());
                    }
                    &$pool.atomics[usize::from(self.0.get()) - 1]
                }
            }
        )+
    };
}

atomics!(AtomicU8: 8 in BYTES, AtomicU32: 4 in HALF_WORDS, AtomicU64: 24 in WORDS);

pub fn sleep(word: &AtomicU32, expected: u32, _limit: Duration) {
    let queue = FUTEX.0.lock().unwrap();
    if word.load(Relaxed) == expected {
        drop(FUTEX.1.wait(queue));
    }
}

pub fn wake_all(_word: &AtomicU32) {
    let _queue = FUTEX.0.lock().unwrap();
    FUTEX.1.notify_all();
}
