//! Learns from a ring's own calls which of two ways is faster, for each size.
//!
//! That depends on the processor, on the size of the pages, and on where the ranks run, which can change.

use std::time::Duration;

/// After the first calls, which take turns, the slower way gets one call in this many.
const CALLS_PER_TRIAL: u32 = 32;
/// A peer's direct read slows the owner's next write, so the kernel's copy must gain this factor.
const KERNEL_HANDICAP: f32 = 1.1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Way {
    Staged,
    Kernel,
}

/// The calls whose sizes have one power of two.
#[derive(Clone, Copy, Default)]
struct SizeClass {
    calls: u32,
    /// Seconds per byte in each way's last two calls. The lower counts, since a disturbance only adds time.
    costs: [[f32; 2]; 2],
}

pub(super) struct Trials([SizeClass; usize::BITS as usize]);

impl Default for Trials {
    fn default() -> Self {
        Self([SizeClass::default(); _])
    }
}

impl Trials {
    /// `bytes` is not 0.
    pub(super) fn choose(&self, bytes: usize) -> Way {
        let SizeClass { calls, costs } = self.0[bytes.ilog2() as usize];
        let [staged, kernel] = costs.map(|[last, before]| last.min(before));
        let takes_kernel = match calls {
            0..4 => calls % 2 == 1,
            _ => (kernel * KERNEL_HANDICAP < staged) != calls.is_multiple_of(CALLS_PER_TRIAL),
        };
        if takes_kernel { Way::Kernel } else { Way::Staged }
    }

    pub(super) fn record(&mut self, bytes: usize, way: Way, time: Duration) {
        let SizeClass { calls, costs } = &mut self.0[bytes.ilog2() as usize];
        *calls = calls.wrapping_add(1);
        costs[way as usize] = [time.as_secs_f32() / bytes as f32, costs[way as usize][0]];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 64 calls take the kernel's copy, if the two ways take these milliseconds.
    fn kernel_calls(trials: &mut Trials, bytes: usize, times: [u64; 2]) -> usize {
        let call = |_: &_| {
            let way = trials.choose(bytes);
            trials.record(bytes, way, Duration::from_millis(times[way as usize]));
            way == Way::Kernel
        };
        (0..64).filter(call).count()
    }

    #[test]
    fn each_size_takes_its_faster_way_and_follows_a_change() {
        let mut trials = Trials::default();
        assert_eq!(kernel_calls(&mut trials, 1 << 20, [10, 20]), 3);
        assert_eq!(kernel_calls(&mut trials, 2 << 20, [20, 10]), 61);
        assert_eq!(kernel_calls(&mut trials, 1 << 20, [10, 5]), 63);
        assert_eq!(kernel_calls(&mut trials, 1 << 20, [10, 10]), 3);
    }
}
