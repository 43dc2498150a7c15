//! Model-checks the files that define shared memory's protocols, as they are.
//!
//! Loom lets a load return any value that the orderings allow, so it finds what x86-64 hides and ARM does not.

#![allow(dead_code, unused_imports, unused_macros, reason = "the library uses the rest of its files")]

#[path = "../../monitor/cells.rs"]
mod cells;
#[path = "../../error.rs"]
mod error;
#[path = "../../engine/shm/handover.rs"]
mod handover;
#[path = "../../monitor/history.rs"]
mod history;
#[path = "../../monitor/lanes.rs"]
mod lanes;
#[path = "../../shmem/signal.rs"]
mod signal;
#[path = "../../monitor/stall_record.rs"]
mod stall_record;

mod helpers;
mod payloads;
mod records;
mod signals;
mod sync;

use std::rc::Rc;

use payloads::{Label, MAX_RANKS, RankSet, Signature, Site, SiteId};

mod shmem {
    pub(crate) use crate::sync;

    /// # Safety
    /// It holds only atomics.
    pub(crate) unsafe trait Shareable {}
}

mod tensor {
    pub(crate) use crate::payloads::ShapeCode;
}

const MOST_PREEMPTIONS: usize = 2;

/// Runs `rank` on `size` threads that share new memory, in every order that has few preemptions.
fn explore<M: 'static>(size: usize, new_memory: fn() -> M, rank: fn(&M, usize)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(MOST_PREEMPTIONS);
    model.check(move || {
        sync::prepare();
        let memory = Rc::new(new_memory());
        let start = |other| {
            let memory = Rc::clone(&memory);
            loom::thread::spawn(move || rank(&memory, other))
        };
        let others: Vec<_> = (1..size).map(start).collect();
        rank(&memory, 0);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}
