//! A keyed permutation of `0..size` whose values can be computed in any order.
//!
//! A number is split into a `low` digit of whole bits and a `high` digit of any radix. Each Feistel
//! round adds a hash of one digit to the other. Adding, unlike xor, also gives odd permutations.
//! The two digits span slightly more than `size`; a value past it is permuted again until it is not.
//!
//! `Permutation` in `kernels/cuda/sample.cu` gives the same values.

use super::label::Label;
use crate::kernels::arguments::random;

/// How many values are permuted at once.
pub(super) const BLOCK: usize = 128;

/// The least width of the low digit, and of the high one.
const LEAST_BITS: u32 = 2;
/// Each double round after the first brings a pair of values closer to uniform by about the width
/// of a digit. There are enough of them for this many bits.
const PAIR_BITS: u32 = 16;
const MOST_ROUNDS: usize = 2 * (1 + PAIR_BITS / LEAST_BITS) as usize;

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
    rounds: usize,
    round_keys: [u64; MOST_ROUNDS],
}

impl Permutation {
    /// `size` is at least 1 and under 2^60.
    pub(super) fn new(key: u64, size: u64) -> Self {
        let low_bits = (size.ilog2() / 2).max(LEAST_BITS);
        Self {
            size,
            low_bits,
            high_radix: (size.div_ceil(1 << low_bits) as u32).max(1 << LEAST_BITS),
            rounds: 2 * (1 + PAIR_BITS.div_ceil(low_bits) as usize).max(3),
            round_keys: std::array::from_fn(|round| random::draw(key, round)),
        }
    }

    /// Writes the images of `0..images.len()`, which are at most all of them.
    #[inline(always)]
    pub(super) fn first_images<T: Label>(&self, images: &mut [T]) {
        let mut digits = Digits::<BLOCK>::ZERO;
        for (block, first) in images.chunks_mut(BLOCK).zip((0..).step_by(BLOCK)) {
            let (first_low, first_high) = self.split(first);
            for lane in 0..BLOCK {
                let (low, carry) = (first_low + lane as u32, (first_low + lane as u32) >> self.low_bits);
                (digits.lows[lane], digits.highs[lane]) = (low & self.low_mask(), first_high + carry);
            }
            self.permute::<false, T>(&mut digits, block);
        }
    }

    /// Writes the inverse images of at most [`BLOCK`] values, which are below the size.
    #[inline(always)]
    pub(super) fn inverse_images(&self, values: &[u64], inverses: &mut [i64]) {
        let mut digits = Digits::<BLOCK>::ZERO;
        for ((&value, low), high) in values.iter().zip(&mut digits.lows).zip(&mut digits.highs) {
            (*low, *high) = self.split(value);
        }
        self.permute::<true, i64>(&mut digits, inverses);
    }

    #[inline(always)]
    fn low_mask(&self) -> u32 {
        (1 << self.low_bits) - 1
    }

    #[inline(always)]
    fn split(&self, value: u64) -> (u32, u32) {
        (value as u32 & self.low_mask(), (value >> self.low_bits) as u32)
    }

    #[inline(always)]
    fn join(&self, low: u32, high: u32) -> u64 {
        u64::from(high) << self.low_bits | u64::from(low)
    }

    /// Lanes past the end of `results` are computed, and ignored.
    #[inline(always)]
    fn permute<const INVERSE: bool, T: Label>(&self, digits: &mut Digits<BLOCK>, results: &mut [T]) {
        self.encipher::<INVERSE, BLOCK>(digits);
        let (last_low, last_high) = self.split(self.size - 1);
        let mut any_past = false;
        for ((result, &low), &high) in results.iter_mut().zip(&digits.lows).zip(&digits.highs) {
            *result = T::narrow(self.join(low, high));
            any_past |= (high + u32::from(low > last_low)) as i32 > last_high as i32;
        }
        if any_past {
            for ((result, &low), &high) in results.iter_mut().zip(&digits.lows).zip(&digits.highs) {
                if high >= last_high {
                    *result = T::narrow(self.walk_back::<INVERSE>(low, high));
                }
            }
        }
    }

    #[cold]
    fn walk_back<const INVERSE: bool>(&self, low: u32, high: u32) -> u64 {
        let mut digits = Digits { lows: [low], highs: [high] };
        while self.join(digits.lows[0], digits.highs[0]) >= self.size {
            self.encipher::<INVERSE, 1>(&mut digits);
        }
        self.join(digits.lows[0], digits.highs[0])
    }

    /// Runs every round. The compiler vectorises the loops over lanes.
    #[inline(always)]
    fn encipher<const INVERSE: bool, const LANES: usize>(&self, Digits { lows, highs }: &mut Digits<LANES>) {
        let (bits, mask, radix) = (self.low_bits, self.low_mask(), self.high_radix);
        for round in (0..self.rounds).map(|round| if INVERSE { self.rounds - 1 - round } else { round }) {
            let key = self.round_keys[round];
            if round % 2 == 0 {
                for (high, &low) in highs.iter_mut().zip(&*lows) {
                    let step = ((u64::from(hash(key, low)) * u64::from(radix)) >> 32) as u32;
                    let sum = high.wrapping_add(if INVERSE { radix - step } else { step });
                    *high = sum.min(sum.wrapping_sub(radix));
                }
            } else {
                for (low, &high) in lows.iter_mut().zip(&*highs) {
                    let step = hash(key, high) >> (32 - bits);
                    *low = low.wrapping_add(if INVERSE { step.wrapping_neg() } else { step }) & mask;
                }
            }
        }
    }
}

/// Values split into their digits, a lane for each.
#[repr(align(64))]
struct Digits<const LANES: usize> {
    lows: [u32; LANES],
    highs: [u32; LANES],
}

impl<const LANES: usize> Digits<LANES> {
    const ZERO: Self = Self { lows: [0; LANES], highs: [0; LANES] };
}
