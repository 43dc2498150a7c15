//! A rank with its executors, which a job shares with its rings and plans.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use ringops::{Executor, Place, Result, Runtime};

use crate::error::{Outcome, invalid};
use crate::fork::Unforked;
use crate::rank::Rank;

/// A runtime's executors, by number. They borrow it, so they are kept here and end before it does.
#[derive(Default)]
pub struct Executors {
    pub table: HashMap<u64, Executor<'static>>,
    pub made: u64,
}

/// The fields are dropped in this order.
pub struct Member {
    /// Absent once the rank is leaving.
    executors: Unforked<Mutex<Option<Executors>>>,
    pub rank: Rank,
    /// The rank's number, the job's size and the device.
    pub identity: (usize, usize, Place),
}

impl Member {
    pub fn new(rank: Rank, identity: (usize, usize, Place)) -> Self {
        Self { executors: Unforked::new(Mutex::new(Some(Executors::default()))), rank, identity }
    }

    /// Does nothing in a forked child, or a second time.
    pub fn close(&self, py: Python<'_>) -> Outcome<()> {
        let Ok(executors) = self.executors.get() else { return Ok(()) };
        self.rank.close_after(py, || *executors.lock().unwrap_or_else(PoisonError::into_inner) = None)
    }

    /// # Safety
    /// `runtime` is this member's, and `work` keeps it nowhere but in the executors.
    pub unsafe fn with_executors<T>(
        &self,
        runtime: &Runtime,
        work: impl FnOnce(&'static Runtime, &mut Executors) -> Result<T>,
    ) -> Result<T> {
        let executors = self.executors.get()?;
        let mut executors = self.rank.lock(|| executors.try_lock())?;
        let executors = executors.as_mut().ok_or_else(|| invalid("this rank has left its job"))?;
        // SAFETY: the runtime stays where it is, behind an `Arc`, until the executors have ended.
        work(unsafe { &*std::ptr::from_ref(runtime) }, executors)
    }
}
