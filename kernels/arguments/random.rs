//! Distributions, and the generator that fills and the sampler draw from.

/// What a fill draws from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Distribution {
    /// Floats in `[min, max)`. A value that the dtype rounds up to `max` becomes `min`.
    Uniform {
        min: f64,
        max: f64,
    },
    Normal {
        mean: f64,
        deviation: f64,
    },
    Truncated(Truncated),
    /// i32 or i64 in `[low, high)`.
    Integers {
        low: i64,
        high: i64,
    },
}

/// A normal distribution between two bounds; `Truncated` in `cuda/random.cu`.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Truncated {
    pub(in crate::kernels) mean: f64,
    /// Negative if the range is mirrored into the lower tail, where probabilities are precise.
    pub(in crate::kernels) deviation: f64,
    /// The standard distribution function at the range's ends.
    pub(in crate::kernels) shares: [f64; 2],
    pub(in crate::kernels) bounds: [f64; 2],
}

impl Truncated {
    pub(crate) fn new(mean: f64, deviation: f64, bounds: [f64; 2]) -> Self {
        let deviation = if bounds[0] + bounds[1] > 2.0 * mean { -deviation } else { deviation };
        let share = |bound| 0.5 * libm::erfc((mean - bound) / deviation * std::f64::consts::FRAC_1_SQRT_2);
        Self { mean, deviation, shares: bounds.map(share), bounds }
    }
}

/// Starts a sequence of [`draw`]s; `Key` in `cuda/random.cuh`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Key {
    pub(in crate::kernels) value: u64,
    /// Unless 0, the address of a count that kernels mix into the value. A CUDA graph keeps its
    /// kernels' parameters, so this is what makes each launch of it draw anew.
    pub(in crate::kernels) counter: u64,
}

/// The 64 bits at `index` in the sequence that `key` starts.
#[inline(always)]
pub(in crate::kernels) fn draw(key: u64, index: usize) -> u64 {
    let state = key.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ state >> 31
}
