//! How a kernel reports bad data without making the host wait: a word read at the next wait.

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use super::driver::{Context, Pinned};
use crate::device::lock;
use crate::error::{Error, Result};

/// Makes an error of the three numbers that a kernel reported.
pub(crate) type Describe = fn([i64; 3]) -> Error;

/// A kernel's way to report one kind of fault; `Fault` in `kernels/cuda/common.cuh`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Fault {
    record: u64,
    code: u64,
}

/// Shared with `report` in `kernels/cuda/common.cuh`. The first fault wins.
#[repr(C)]
struct Record {
    claimed: AtomicI64,
    /// Written last; 0 means no fault.
    code: AtomicI64,
    values: [AtomicI64; 3],
}

pub(crate) struct KernelFaults {
    record: Pinned,
    /// Code `n` is entry `n - 1`.
    kinds: Mutex<Vec<Describe>>,
}

impl KernelFaults {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { record: Pinned::new(context, size_of::<Record>())?, kinds: Mutex::default() })
    }

    /// The kernel argument for the kind of fault that `describe` explains.
    pub(crate) fn fault(&self, describe: Describe) -> Fault {
        let mut kinds = lock(&self.kinds);
        let known = kinds.iter().position(|&kind| std::ptr::fn_addr_eq(kind, describe));
        let index = known.unwrap_or_else(|| {
            kinds.push(describe);
            kinds.len() - 1
        });
        Fault { record: self.record.start() as u64, code: index as u64 + 1 }
    }

    fn record(&self) -> &Record {
        // SAFETY: the pinned memory is one aligned `Record`, and all its fields are atomic.
        unsafe { &*self.record.start().cast::<Record>() }
    }

    pub(crate) fn is_reported(&self) -> bool {
        self.record().code.load(Ordering::Acquire) != 0
    }

    pub(super) fn take(&self) -> Result<()> {
        let record = self.record();
        let code = record.code.load(Ordering::Acquire);
        if code == 0 {
            return Ok(());
        }
        let values = record.values.each_ref().map(|value| value.load(Ordering::Relaxed));
        record.code.store(0, Ordering::Relaxed);
        record.claimed.store(0, Ordering::Release);
        Err(lock(&self.kinds)[code as usize - 1](values))
    }
}
