//! Cache hints for small messages. No result depends on it.
//!
//! Left alone, a line travels twice within a call: the writer takes it from the last reader, and
//! the reader fetches it from the writer's own cache. The first trip can be made between calls,
//! and the second is shorter from the cache that all cores share.

use std::sync::LazyLock;

use super::slot::{LINE, Slot};

/// For more bytes, giving the hints takes as long as they save.
const HINTED_BYTES: usize = 8 << 10;

/// The hints are enabled on processors with `cldemote`, the only ones where a gain was measured.
#[derive(Clone, Copy)]
pub(super) struct Hints {
    enabled: bool,
}

impl Hints {
    pub(super) fn detect() -> Self {
        // In a virtual machine, asking the processor takes microseconds.
        static HAS_DEMOTE: LazyLock<bool> = LazyLock::new(arch::has_demote);
        Self { enabled: *HAS_DEMOTE }
    }

    /// Starts moving a slot that has just been published with `bytes` to the shared cache.
    #[inline(always)]
    pub(super) fn demote(self, slot: Slot<'_>, bytes: usize) {
        if self.enabled && bytes <= HINTED_BYTES {
            arch::demote(slot.data(0));
            further_lines(slot, bytes).for_each(arch::demote);
        }
    }

    /// Prefetches this rank's next slot for writing, expecting another call of `bytes`.
    #[inline(always)]
    pub(super) fn prefetch<'a>(self, next: impl FnOnce() -> Slot<'a>, bytes: usize) {
        if self.enabled && bytes <= HINTED_BYTES {
            let slot = next();
            if Slot::is_one_line(bytes) {
                arch::prefetch_to_write(slot.data(0));
            }
            further_lines(slot, bytes).for_each(arch::prefetch_to_write);
        }
    }
}

/// The lines of a message besides the stamp's.
#[inline(always)]
fn further_lines(slot: Slot<'_>, bytes: usize) -> impl Iterator<Item = *mut u8> {
    let (start, lines) = (slot.data(bytes), if Slot::is_one_line(bytes) { 0 } else { bytes.div_ceil(LINE) });
    (0..lines).map(move |line| start.wrapping_add(line * LINE))
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid, __cpuid_count};

    const FEATURES_LEAF: u32 = 7;
    const CLDEMOTE_BIT: u32 = 1 << 25;

    #[allow(unused_unsafe, reason = "newer compilers hold `cpuid` to be safe")]
    pub(super) fn has_demote() -> bool {
        // SAFETY: every x86-64 processor has `cpuid`.
        unsafe { __cpuid(0).eax >= FEATURES_LEAF && __cpuid_count(FEATURES_LEAF, 0).ecx & CLDEMOTE_BIT != 0 }
    }

    #[inline(always)]
    pub(super) fn demote(line: *mut u8) {
        // SAFETY: a hint changes no memory and faults at no address.
        unsafe { asm!("cldemote [{}]", in(reg) line, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    pub(super) fn prefetch_to_write(line: *mut u8) {
        // SAFETY: as above.
        unsafe { asm!("prefetchw [{}]", in(reg) line, options(readonly, nostack, preserves_flags)) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod arch {
    pub(super) fn has_demote() -> bool {
        false
    }

    pub(super) fn demote(_: *mut u8) {}

    pub(super) fn prefetch_to_write(_: *mut u8) {}
}
