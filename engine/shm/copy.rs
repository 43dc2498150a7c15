//! Copies into slots and outputs.
//!
//! Safety, throughout: as for [`ptr::copy_nonoverlapping`].

use std::cell::Cell;
use std::ptr;
use std::time::{Duration, Instant};

pub(super) use arch::favours_string_copies;

/// On AMD's processors, glibc gives up `rep movsb` for copies that outgrow the L2 cache, which is at least this large.
const LONG_FROM: usize = 512 << 10;
/// Smaller pieces are staged through the caches without measuring.
const MEASURED_FROM: usize = 4 << 10;
/// Pieces from this size on may do better the other way than smaller ones.
const LARGE_FROM: usize = 32 << 10;
/// The two ways of staging are compared once in this many pieces.
const PIECES_PER_TRIAL: u32 = 128;
/// Streaming slows the reader, so the writer must gain this factor.
const STREAMING_HANDICAP: f32 = 1.3;
/// What the reader of a streamed piece waits for memory, however small the piece is.
const STREAMING_DELAY: Duration = Duration::from_nanos(600);

/// Copies into slots through the caches or past them, whichever is faster at present.
///
/// Between cores that share a cache, copying through it wins. Between chiplets or sockets, taking a
/// line back from the reader costs more than writing to memory. A scheduler or a hypervisor can
/// move a rank at any time, so the writer keeps measuring.
#[derive(Default)]
pub(super) struct Stager([SizeClass; 2]);

/// What is known of the pieces under [`LARGE_FROM`], or of the others.
#[derive(Default)]
struct SizeClass {
    streams: Cell<bool>,
    pieces: Cell<u32>,
    /// Seconds per byte through the caches and past them, at the last trial.
    costs: [Cell<f32>; 2],
    /// Whether the last trial favoured streaming. `streams` changes when two trials in a row agree.
    advice: Cell<bool>,
}

impl Stager {
    #[inline]
    pub(super) unsafe fn stage(&self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's.
        unsafe {
            if bytes < MEASURED_FROM {
                ptr::copy_nonoverlapping(from, to, bytes);
            } else {
                self.0[usize::from(bytes >= LARGE_FROM)].stage(from, to, bytes);
            }
        }
    }
}

impl SizeClass {
    unsafe fn stage(&self, from: *const u8, to: *mut u8, bytes: usize) {
        let turn = self.pieces.replace((self.pieces.get() + 1) % PIECES_PER_TRIAL);
        let (is_trial, is_last) = (turn >= PIECES_PER_TRIAL - 2, turn == PIECES_PER_TRIAL - 1);
        let (streams, start) = (self.streams.get() != is_last, is_trial.then(Instant::now));
        // SAFETY: the caller's.
        unsafe {
            if streams { copy_to_output(from, to, bytes, true) } else { arch::fill_lines(from, to, bytes) }
        }
        if let Some(start) = start {
            let time = start.elapsed() + if streams { STREAMING_DELAY } else { Duration::ZERO };
            self.costs[usize::from(streams)].set(time.as_secs_f32() / bytes as f32);
        }
        let advice = self.costs[0].get() > STREAMING_HANDICAP * self.costs[1].get();
        if is_last && self.advice.replace(advice) == advice {
            self.streams.set(advice);
        }
    }
}

/// Fills part of an output, past the caches if it `streams`. Does nothing if `from` is `to`.
#[inline]
pub(super) unsafe fn copy_to_output(from: *const u8, to: *mut u8, bytes: usize, streams: bool) {
    // SAFETY: the caller's.
    unsafe { start_output_copy(from, to, bytes, streams) };
    fence_output_copies(streams);
}

/// As [`copy_to_output`], but nothing may touch the output before [`fence_output_copies`].
#[inline]
pub(super) unsafe fn start_output_copy(from: *const u8, to: *mut u8, bytes: usize, streams: bool) {
    if !ptr::eq(from, to) {
        // SAFETY: the caller's.
        unsafe {
            if streams {
                arch::stream(from, to, bytes);
            } else if bytes >= LONG_FROM && favours_string_copies() {
                arch::fill_lines(from, to, bytes);
            } else {
                ptr::copy_nonoverlapping(from, to, bytes);
            }
        }
    }
}

#[inline]
pub(super) fn fence_output_copies(streams: bool) {
    if streams {
        arch::fence_streams();
    }
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};
    use std::ptr;

    type Line = [__m256i; 2];

    /// Whether `rep movsb` beats vector stores for any copy of several KiB. That is measured on Zen 5, the
    /// only server processor with this feature.
    #[inline]
    pub(in super::super) fn favours_string_copies() -> bool {
        is_x86_feature_detected!("avx512vp2intersect")
    }

    /// `rep movsb` takes whole lines without reading them, but crawls if the sides are misaligned.
    pub(super) unsafe fn fill_lines(from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's, and Rust keeps the direction flag clear.
        unsafe {
            if (from.addr() ^ to.addr()).is_multiple_of(32) {
                asm!("rep movsb", inout("rsi") from => _, inout("rdi") to => _, inout("rcx") bytes => _,
                    options(nostack, preserves_flags));
            } else {
                ptr::copy_nonoverlapping(from, to, bytes);
            }
        }
    }

    pub(super) unsafe fn stream(from: *const u8, to: *mut u8, bytes: usize) {
        let copy = if is_x86_feature_detected!("avx") { stream_lines } else { ptr::copy_nonoverlapping };
        // SAFETY: the caller's, and the processor has the instructions.
        unsafe { copy(from, to, bytes) }
    }

    /// Stores of 32 bytes keep more lines in flight than narrower ones. Wider ones gain nothing.
    #[target_feature(enable = "avx")]
    unsafe fn stream_lines(from: *const u8, to: *mut u8, bytes: usize) {
        let head = to.align_offset(size_of::<Line>()).min(bytes);
        let end = bytes - (bytes - head) % size_of::<Line>();
        // SAFETY: the three parts make up the caller's range, and the middle one is aligned.
        unsafe {
            ptr::copy_nonoverlapping(from, to, head);
            for offset in (head..end).step_by(size_of::<Line>()) {
                let line = from.add(offset).cast::<Line>().read_unaligned();
                for (index, part) in line.into_iter().enumerate() {
                    _mm256_stream_si256(to.add(offset).cast::<__m256i>().add(index), part);
                }
            }
            ptr::copy_nonoverlapping(from.add(end), to.add(end), bytes - end);
        }
    }

    #[inline]
    pub(super) fn fence_streams() {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_sfence() }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod arch {
    pub(super) use std::ptr::{copy_nonoverlapping as fill_lines, copy_nonoverlapping as stream};

    pub(super) fn fence_streams() {}

    pub(in super::super) fn favours_string_copies() -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(bytes: usize, shifts: [usize; 2], copy: impl Fn(*const u8, *mut u8)) {
        let source: Vec<_> = (0..bytes + 64).map(|index| (index % 251 + 1) as u8).collect();
        let (mut target, mut expected) = (vec![0; bytes + 128], vec![0; bytes + 128]);
        expected[shifts[1]..][..bytes].copy_from_slice(&source[shifts[0]..][..bytes]);
        copy(source[shifts[0]..].as_ptr(), target[shifts[1]..].as_mut_ptr());
        assert!(target == expected, "{bytes} bytes, shifted by {shifts:?}");
    }

    #[test]
    fn streaming_copies_any_range_and_no_more() {
        for (bytes, shift) in (0..200).flat_map(|bytes| (0..64).map(move |shift| (bytes, shift))) {
            // SAFETY: `check` gives two buffers of that size.
            check(bytes, [shift * 7 % 64, shift], |from, to| unsafe {
                copy_to_output(from, to, bytes, true)
            });
        }
    }

    #[test]
    fn a_long_copy_takes_any_range_and_no_more() {
        for (bytes, shifts) in [(LONG_FROM, [0, 0]), (LONG_FROM + 77, [37, 5]), (LONG_FROM + 1, [3, 60])] {
            // SAFETY: as above.
            check(bytes, shifts, |from, to| unsafe { copy_to_output(from, to, bytes, false) });
        }
    }

    #[test]
    fn staging_copies_the_same_in_and_between_trials() {
        let stager = Stager::default();
        for piece in 0..3 * PIECES_PER_TRIAL as usize {
            let bytes = MEASURED_FROM + piece;
            // SAFETY: as above.
            check(bytes, [piece % 4 * 16, 0], |from, to| unsafe { stager.stage(from, to, bytes) });
        }
    }
}
