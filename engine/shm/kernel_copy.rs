//! Large all-gathers and all-to-alls of private buffers, in which the kernel may copy from a peer's input.
//!
//! That is one copy where staging makes two, but on some processors a slower one. So each call starts
//! with a step in which the first rank names the way, and the others say where their inputs lie.
//! Where the kernel refuses, the ring stages from then on. Nothing here changes who may trace a process.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::call_slots::{CallSlots, block};
use super::choice::streams_own_block;
use super::copy::copy_to_output;
use super::layout::Layout;
use super::peer_buffers::{self, RankBuffers};
use super::staged::{Gather, Staged};
use super::trials::{Trials, Way};
use crate::engine::Buffers;
use crate::error::Result;

/// The kernel copies less than 2 GiB in one call.
const MOST_BYTES: usize = 1 << 30;

/// What a rank says at the start of a call.
#[derive(Clone, Copy)]
#[repr(C)]
struct Offer {
    process: [u64; 2],
    /// Where the process holds a random word, and that word. A pid alone may have passed to another process.
    proof: [u64; 2],
    input: u64,
    /// Not 0 to ask for the kernel's copy. Only the first rank's counts.
    wants_kernel: u64,
}

pub(super) struct KernelCopy {
    proof: Box<u64>,
    /// The same on all ranks.
    is_refused: bool,
    /// A guess at the next call's way, for use before the first rank has come.
    last_way: Way,
    trials: [Trials; 2],
}

impl Default for KernelCopy {
    fn default() -> Self {
        Self {
            proof: Box::new(RandomState::new().hash_one(0)),
            is_refused: false,
            last_way: Way::Staged,
            trials: Default::default(),
        }
    }
}

impl KernelCopy {
    /// Runs the call in the way that has lately been faster.
    pub(super) fn gather(&mut self, staged: Staged<'_>, buffers: &Buffers, gather: Gather) -> Result<()> {
        let Staged { steps, slots, helpers } = staged;
        if self.is_refused {
            return Staged { steps, slots, helpers }.gather(buffers, gather);
        }
        let bytes = buffers.bytes();
        let offer = Offer {
            process: slots.call.monitor.table.own.words(),
            proof: [(&raw const *self.proof).addr() as u64, *self.proof],
            input: buffers.input,
            wants_kernel: (self.trials[gather as usize].choose(bytes) == Way::Kernel).into(),
        };
        let own = RankBuffers { input: buffers.input, output: buffers.output };
        let revoke = |_: &_| peer_buffers::revoke(slots, own, 0);
        let step = steps.take(1);
        let offers = slots.post(step, offer);
        slots.publish(step);
        // A rank that comes early copies its own block instead of waiting. Any other does so last, when
        // nobody waits for it any more.
        let is_early = self.last_way == Way::Kernel && !slots.have_all_published(step);
        let early_copy = is_early.then(|| Self::copy_own(slots, buffers, gather));
        slots.wait_for_peers(step).inspect_err(revoke)?;
        let way = if offers(0).wants_kernel != 0 { Way::Kernel } else { Way::Staged };
        self.last_way = way;

        // All ranks have come, so the time from here on is the way's own.
        let mut start = Instant::now();
        if way == Way::Kernel {
            start -= early_copy.unwrap_or_default();
            let has_read = Self::read_peers(slots, offers, buffers, gather);
            let outcomes = slots.post(steps.take(0), u64::from(has_read));
            let late_copy = || {
                if !is_early {
                    slots.layout.wakeup().notify_all();
                    Self::copy_own(slots, buffers, gather);
                }
            };
            peer_buffers::finish(slots, steps, late_copy).inspect_err(revoke)?;
            self.is_refused = (0..slots.layout.size).any(|rank| outcomes(rank) == 0);
        }
        if way == Way::Staged || self.is_refused {
            Staged { steps, slots, helpers }.gather(buffers, gather)?;
        }
        self.trials[gather as usize].record(bytes, way, start.elapsed());
        Ok(())
    }

    /// Returns the time that it took.
    fn copy_own(slots: CallSlots<'_>, buffers: &Buffers, gather: Gather) -> Duration {
        let (Layout { rank, size, .. }, bytes, start) = (slots.layout, buffers.bytes(), Instant::now());
        let (from, to) =
            (block(buffers.input, gather.block_for(*rank), buffers), block(buffers.output, *rank, buffers));
        let streams = streams_own_block(bytes * (gather.input_blocks(*size) + size));
        // SAFETY: the buffers hold what `Buffers` says, and overlap only in an all-gather in place, where
        // `from` is `to`.
        unsafe { copy_to_output(from, to, bytes, streams) };
        start.elapsed()
    }

    /// Says whether all peers' blocks of the output have been written.
    fn read_peers(
        slots: CallSlots<'_>,
        offers: impl Fn(usize) -> Offer,
        buffers: &Buffers,
        gather: Gather,
    ) -> bool {
        let rank = slots.layout.rank;
        slots.peers().all(|peer| {
            let Offer { process: [pid, namespace], proof, input, .. } = offers(peer);
            let (from, to) =
                (block(input, gather.block_for(rank), buffers), block(buffers.output, peer, buffers));
            // SAFETY: the output holds what `Buffers` says, and a peer's block of it is no part of the input.
            namespace == offers(rank).process[1]
                && unsafe { read(pid as i32, proof, from, to, buffers.bytes()) }
        })
    }
}

/// Copies from the address `from` of process `pid`. Says whether all has come, from the process with that proof.
///
/// # Safety
/// `to` is valid for writing `bytes`.
unsafe fn read(pid: i32, [proof_at, proof]: [u64; 2], from: *mut u8, to: *mut u8, bytes: usize) -> bool {
    (0..bytes).step_by(MOST_BYTES).all(|offset| {
        let (len, mut found) = (MOST_BYTES.min(bytes - offset), 0_u64);
        let parts = |data: *mut u8, proof: *mut u64| {
            [(data.wrapping_add(offset), len), (proof.cast(), size_of::<u64>())]
                .map(|(start, iov_len)| libc::iovec { iov_base: start.cast(), iov_len })
        };
        let (local, remote) = (parts(to, &raw mut found), parts(from, proof_at as *mut u64));
        // SAFETY: the local ranges are the caller's and `found`. The kernel checks the remote ones.
        let copied = unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        let is_proven = copied == (len + size_of::<u64>()) as isize && found == proof;
        if !is_proven {
            // SAFETY: the caller's. What has come may be a stranger's data.
            unsafe { to.write_bytes(0, bytes) };
        }
        is_proven
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_needs_the_whole_range_and_the_right_process() {
        let (mut source, mut target, word) = (Vec::from_iter(1..=200_u8), vec![0; 200], 7_u64);
        let (pid, at, to) =
            (std::process::id() as i32, (&raw const word).expose_provenance() as u64, target.as_mut_ptr());
        // SAFETY: `target` has these bytes.
        let attempt = |proof, from| unsafe { read(pid, [at, proof], from, to, 200) };
        assert!(!attempt(word, std::ptr::null_mut()) && !attempt(8, source.as_mut_ptr()));
        // SAFETY: as above.
        assert_eq!(unsafe { to.read() }, 0);
        assert!(attempt(word, source.as_mut_ptr()));
        assert_eq!(target, source);
    }
}
