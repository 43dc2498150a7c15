//! A keyed permutation of `0..size` whose values can be computed in any order.
//!
//! A number is split into a `low` digit of whole bits and a `high` digit of any radix. Each Feistel
//! round adds a hash of one digit to the other. Adding, unlike xor, also gives odd permutations.
//! The two digits span slightly more than `size`; a value past it is permuted again until it is not.
//!
//! `Permutation` in `kernels/cuda/sample.cu` gives the same values.

use super::Level;

/// How many values are permuted at once.
pub(super) const BLOCK: usize = 128;

/// The least width of the low digit, and of the high one.
const LEAST_BITS: u32 = 2;
/// Each double round after the first brings a pair of values closer to uniform by about the width
/// of a digit. There are enough of them for this many bits.
const PAIR_BITS: u32 = 16;
const MOST_DOUBLE_ROUNDS: usize = 1 + (PAIR_BITS / LEAST_BITS) as usize;

/// A bijection in which every bit of the result depends on every bit of the input (SplitMix64's).
#[inline]
pub(crate) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// A round's hash; its upper bits are the good ones.
#[inline(always)]
fn hash(round_key: u64, digit: u32) -> u32 {
    let spread = digit.wrapping_mul((round_key >> 32) as u32 | 1).wrapping_add(round_key as u32);
    (spread ^ (spread >> 16)).wrapping_mul(0x9e37_79b1)
}

pub(super) struct Permutation {
    size: u64,
    low_bits: u32,
    high_radix: u32,
    double_rounds: usize,
    round_keys: [[u64; 2]; MOST_DOUBLE_ROUNDS],
}

impl Permutation {
    /// `size` is at least 1 and under 2^60.
    pub(super) fn new(key: u64, size: u64) -> Self {
        let low_bits = (size.ilog2() / 2).max(LEAST_BITS);
        let round_key = |round: usize| mix(key.wrapping_add(round as u64));
        Self {
            size,
            low_bits,
            high_radix: (size.div_ceil(1 << low_bits) as u32).max(1 << LEAST_BITS),
            double_rounds: (1 + PAIR_BITS.div_ceil(low_bits) as usize).max(3),
            round_keys: std::array::from_fn(|pair| [round_key(2 * pair), round_key(2 * pair + 1)]),
        }
    }

    /// Replaces each of `values`, which are below the size, by its image or its `INVERSE` image.
    pub(super) fn apply<const INVERSE: bool>(&self, level: Level, values: &mut [u64; BLOCK]) {
        match level.min(Level::detect()) {
            // SAFETY: the processor has this level.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { self.walk_avx512::<INVERSE>(values) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { self.walk_avx2::<INVERSE>(values) },
            _ => self.walk::<INVERSE>(values),
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    fn walk_avx512<const INVERSE: bool>(&self, values: &mut [u64; BLOCK]) {
        self.walk::<INVERSE>(values);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn walk_avx2<const INVERSE: bool>(&self, values: &mut [u64; BLOCK]) {
        self.walk::<INVERSE>(values);
    }

    #[inline(always)]
    fn walk<const INVERSE: bool>(&self, values: &mut [u64; BLOCK]) {
        self.encipher::<INVERSE, BLOCK>(values);
        for group in values.as_chunks_mut::<16>().0 {
            // The sign bit says whether any value is past the size.
            if group.iter().fold(0, |signs, &value| signs | (self.size - 1).wrapping_sub(value)) >> 63 != 0 {
                self.walk_back::<INVERSE>(group);
            }
        }
    }

    #[cold]
    fn walk_back<const INVERSE: bool>(&self, values: &mut [u64]) {
        for value in values {
            while *value >= self.size {
                self.encipher::<INVERSE, 1>(std::array::from_mut(value));
            }
        }
    }

    /// Runs every round once. The loops over lanes are what the compiler vectorises.
    #[inline(always)]
    fn encipher<const INVERSE: bool, const LANES: usize>(&self, values: &mut [u64; LANES]) {
        let (bits, radix) = (self.low_bits, self.high_radix);
        let mask = (1 << bits) - 1;
        let high_step = |key, low| ((u64::from(hash(key, low)) * u64::from(radix)) >> 32) as u32;
        let low_step = |key, high| hash(key, high) >> (32 - bits);
        let (mut lows, mut highs) = ([0; LANES], [0; LANES]);
        for lane in 0..LANES {
            (lows[lane], highs[lane]) = (values[lane] as u32 & mask, (values[lane] >> bits) as u32);
        }
        for pair in 0..self.double_rounds {
            let [first, second] = self.round_keys[if INVERSE { self.double_rounds - 1 - pair } else { pair }];
            for (low, high) in lows.iter_mut().zip(&mut highs) {
                if INVERSE {
                    *low = low.wrapping_sub(low_step(second, *high)) & mask;
                    let difference = high.wrapping_sub(high_step(first, *low));
                    *high = difference.min(difference.wrapping_add(radix));
                } else {
                    let sum = high.wrapping_add(high_step(first, *low));
                    *high = sum.min(sum.wrapping_sub(radix));
                    *low = low.wrapping_add(low_step(second, *high)) & mask;
                }
            }
        }
        for lane in 0..LANES {
            values[lane] = u64::from(highs[lane]) << bits | u64::from(lows[lane]);
        }
    }
}
