//! The two passes over a run of logits, in SIMD.

use crate::kernels::cpu::Level;
use crate::kernels::cpu::simd::{
    Float, Holds, Isa, Lanes, Real, Scalar, Twice, add_exp, exp, exp_times, prefetch_ahead, with_isa,
};
use crate::tensor::Convert;

/// Vectors that share one update of the running maximum. So few are read twice from the nearest
/// cache, while the next ones are still being prefetched.
const VECTORS_PER_MAXIMUM: usize = 32;

/// Logits that are summed in their own precision before the sum moves to `f64`.
const LOGITS_PER_SUM: usize = 1 << 16;

/// Rows under this many logits are too short for a pass each, and go through a tile together.
pub(super) const SHORT_ROW: usize = 64;
/// The elements of that tile, which are whole vectors at every level.
pub(super) const TILE: usize = 256;

/// The sum of `exp(z - max)` over some scaled logits `z`.
#[derive(Clone, Copy)]
pub(super) struct Mass {
    /// It starts finite, so that -inf adds 0 and not NaN.
    pub(super) max: f64,
    pub(super) sum: f64,
}

impl Mass {
    pub(super) const NONE: Self = Self { max: f64::MIN, sum: 0.0 };

    pub(super) fn merge(self, other: Self) -> Self {
        let max = self.max.max(other.max);
        // Most parts have the maximum or are empty, and short rows would spend their time on those exponentials.
        let share = |part: Self| match part.max - max {
            0.0 => part.sum,
            _ if part.sum == 0.0 => 0.0,
            distance => part.sum * distance.exp(),
        };
        Self { max, sum: share(self) + share(other) }
    }
}

/// The mass of `logits` times `scale`. The processor runs `level`.
pub(super) fn scan<T: Float>(level: Level, logits: &[T], scale: f64) -> Mass {
    assert!(level <= Level::detect());
    let scale = T::Wide::from_f64(scale);
    logits.chunks(LOGITS_PER_SUM).fold(Mass::NONE, |mass, chunk| {
        // SAFETY: the level was checked above.
        with_isa!(level, I => unsafe {
            let (body, tail) = chunk.split_at(chunk.len() - chunk.len() % <Twice<T::Lanes<I>>>::WIDTH);
            let mass = I::enable(#[inline(always)] || scan_lanes::<T, Twice<T::Lanes<I>>>(mass, body, scale));
            scan_lanes::<T, T::Lanes<Scalar>>(mass, tail, scale)
        })
    })
}

/// Adds whole vectors of `logits` to `mass`, with a running maximum and sum in each lane.
///
/// # Safety
/// The processor has the instructions of `V`.
#[inline(always)]
unsafe fn scan_lanes<T, V: Holds<T>>(mass: Mass, logits: &[T], scale: V::Real) -> Mass {
    if logits.is_empty() {
        return mass;
    }
    let keeps_order = scale >= Real::ZERO;
    // SAFETY: the caller vouches for the instructions.
    let scale = unsafe { V::splat(scale) };
    let (mut max, mut sum) = (scale.filled(Real::LOWEST), scale.filled(Real::ZERO));
    for group in logits.chunks(VECTORS_PER_MAXIMUM * V::WIDTH) {
        let before = max;
        // SAFETY: as above, and a group is whole vectors.
        let mut extreme = unsafe { V::load(group.as_ptr()) };
        for vector in group.chunks_exact(V::WIDTH) {
            // SAFETY: as above.
            let next = unsafe { V::load(vector.as_ptr()) };
            extreme = if keeps_order { next.larger(extreme) } else { next.smaller(extreme) };
        }
        max = (extreme * scale).larger(max);
        let mut added = scale.filled(Real::ZERO);
        for vector in group.chunks_exact(V::WIDTH) {
            prefetch_ahead(vector.as_ptr(), V::WIDTH);
            // SAFETY: as above.
            added = add_exp(added, unsafe { V::load(vector.as_ptr()) } * scale - max);
        }
        sum = sum.mul_add(exp(before - max), added);
    }
    let top = max.lanes().iter().fold(Real::LOWEST, |top, &lane| if lane > top { lane } else { top });
    let sum = sum * exp(max - max.filled(top));
    mass.merge(Mass { max: top.to_f64(), sum: sum.lanes().iter().map(|lane| lane.to_f64()).sum() })
}

/// Replaces the first `count` elements, none of them positive, by their exponentials. It may change
/// the others too. The processor runs `level`.
pub(super) fn exponentiate<R: Real>(level: Level, tile: &mut [R; TILE], count: usize) {
    assert!(level <= Level::detect() && count <= TILE);
    let start = tile.as_mut_ptr();
    // SAFETY: the level was checked above, and a tile is whole vectors.
    with_isa!(level, I => unsafe {
        I::enable(#[inline(always)] move || {
            for first in (0..count).step_by(<R::Lanes<I>>::WIDTH) {
                exp(<R::Lanes<I>>::load(start.add(first))).store(start.add(first));
            }
        });
    })
}

/// What each element `x` of a row becomes.
#[derive(Clone, Copy)]
pub(super) enum Map {
    /// `x * factor`
    Multiply { factor: f64 },
    /// `exp(x * scale - shift) * factor`, where the exponent is not positive.
    Exponentiate { scale: f64, shift: f64, factor: f64 },
}

/// Maps `input`, or else `output` itself, to `output`. The processor runs `level`.
#[inline]
pub(super) fn write<T: Float>(level: Level, map: Map, input: Option<&[T]>, output: &mut [T]) {
    let count = output.len();
    assert!(level <= Level::detect() && input.is_none_or(|input| input.len() == count));
    let to = output.as_mut_ptr();
    let from = input.map_or(to.cast_const(), <[T]>::as_ptr);
    // SAFETY: the level and the lengths were checked above.
    with_isa!(level, I => unsafe {
        let body = count - count % <Twice<T::Lanes<I>>>::WIDTH;
        if body > 0 {
            I::enable(#[inline(always)] move || write_lanes::<T, Twice<T::Lanes<I>>>(map, from, to, body));
        }
        write_lanes::<T, T::Lanes<Scalar>>(map, from.add(body), to.add(body), count - body);
    })
}

/// # Safety
/// The processor has the instructions of `V`. Both pointers are valid for `count` elements, which
/// are whole vectors.
#[inline(always)]
unsafe fn write_lanes<T, V: Holds<T>>(map: Map, from: *const T, to: *mut T, count: usize) {
    let starts = (0..count).step_by(V::WIDTH);
    // SAFETY: the caller vouches for the instructions and the pointers.
    unsafe {
        match map {
            Map::Multiply { factor } => {
                let factor = V::splat(Convert::from_f64(factor));
                for start in starts {
                    (V::load(from.add(start)) * factor).store(to.add(start));
                }
            }
            Map::Exponentiate { scale, shift, factor } => {
                let [scale, shift, factor] = [scale, shift, factor].map(V::Real::from_f64);
                let (scale, shift, factor) = (V::splat(scale), V::splat(shift), V::splat(factor));
                for start in starts {
                    prefetch_ahead(from.add(start), V::WIDTH);
                    prefetch_ahead(to.add(start), V::WIDTH);
                    exp_times(V::load(from.add(start)) * scale - shift, factor).store(to.add(start));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::cpu::number::with_float;
    use crate::tensor::DType;

    /// `precision` bounds the relative error of one stored element.
    fn check<T: Float>(level: Level, count: usize, scale: f64, precision: f64) {
        let name = format!("{level:?}, {count} of {}, scale {scale}", T::DTYPE);
        let masked = T::from_f64(f64::NEG_INFINITY * scale);
        // They rise, so that the maximum keeps moving. The first is skipped to unalign the rest.
        let logit = |index: usize| (index as f64 * 0.7).sin() + index as f64 / (count + 1) as f64;
        let logits: Vec<T> = (0..=count)
            .map(|index| if index % 11 == 3 { masked } else { T::from_f64(logit(index)) })
            .collect();
        let logits = &logits[1..];
        let scaled = || logits.iter().map(|logit| logit.to_f64() * scale);
        let arithmetic = if T::DTYPE == DType::F64 { 1e-12 } else { 2e-6 };

        let Mass { max, sum } = scan(level, logits, scale);
        assert_eq!(max, scaled().fold(f64::MIN, f64::max), "{name}");
        let expected: f64 = scaled().map(|z| (z - max).exp()).sum();
        assert!((sum - expected).abs() <= arithmetic * expected, "{name}: the sum is {sum}, not {expected}");

        let mut output = logits.to_vec();
        write(level, Map::Exponentiate { scale, shift: max, factor: 300.0 }, None, &mut output);
        let mut halved = vec![T::NAN; count];
        write(level, Map::Multiply { factor: -0.5 }, Some(&output), &mut halved);
        for (index, z) in scaled().enumerate() {
            let (found, expected) = (output[index].to_f64(), 300.0 * (z - max).exp());
            assert!(
                (found - expected).abs() <= (precision + arithmetic) * expected,
                "{name}: {found} at {index}"
            );
            assert_eq!(halved[index].to_f64(), -0.5 * found, "{name}: at {index}");
        }
    }

    #[test]
    fn every_level_matches_f64() {
        let precisions = [(DType::F16, 5e-4), (DType::BF16, 4e-3), (DType::F32, 0.0), (DType::F64, 0.0)];
        for (level, (dtype, precision)) in Level::supported().flat_map(|level| precisions.map(|p| (level, p)))
        {
            for count in (0..70).chain([511, 513, 1031, LOGITS_PER_SUM + 45]) {
                with_float!(dtype, T => check::<T>(level, count, [4.0, -2.0][count % 2], precision));
            }
        }
    }

    #[test]
    fn every_level_passes_nan_on_and_gives_no_mass_to_minus_infinity() {
        for level in Level::supported() {
            let mut logits = [f32::NEG_INFINITY; 67];
            assert_eq!(scan(level, &logits, 1.0).sum, 0.0, "{level:?}");
            for index in 0..logits.len() {
                logits[index] = f32::NAN;
                assert!(scan(level, &logits, 1.0).sum.is_nan(), "{level:?} at {index}");
                logits[index] = index as f32;
            }
        }
    }
}
