//! Products so small that the `gemm` crate would spend much of their time planning and allocating.

use arrayvec::ArrayVec;

use super::Level;
use super::simd::{Holds, Isa, Lanes, Real, with_isa};

/// The longest sums, which bounds the panel on the stack.
const MOST_DEPTH: usize = 128;
const MOST_TERMS: usize = 1 << 18;
/// The lanes of the widest vector.
const MOST_LANES: usize = 32;
/// The rows that are summed side by side.
const ROWS: usize = 4;

/// A matrix's elements, with the distances to the next row and to the next column.
pub(super) type Factor<'a, T> = (&'a [T], [usize; 2]);

/// `sizes` are the product's rows, the length of its sums, and its columns.
pub(super) fn is_small([rows, depth, columns]: [usize; 3]) -> bool {
    depth <= MOST_DEPTH && (rows * depth).saturating_mul(columns.next_multiple_of(MOST_LANES)) <= MOST_TERMS
}

/// Writes a product that [`is_small`] and has no size of 0. The processor runs `level`.
pub(super) fn multiply<T: Real>(
    level: Level,
    sizes: [usize; 3],
    factors: [Factor<'_, T>; 2],
    output: &mut [T],
) {
    for ((values, [down, across]), size) in factors.iter().zip(sizes.windows(2)) {
        assert!(size[0] > 0 && size[1] > 0 && (size[0] - 1) * down + (size[1] - 1) * across < values.len());
    }
    assert!(level <= Level::detect());
    // SAFETY: the level and the factors' sizes were checked above.
    with_isa!(level, I => unsafe {
        I::enable(#[inline(always)] move || by_panels::<T, T::Lanes<I>>(sizes, factors, output));
    });
}

/// A panel is as many columns as a vector has lanes.
///
/// # Safety
/// The processor has the instructions of `V`, and the factors hold matrices of these sizes.
#[inline(always)]
unsafe fn by_panels<T: Real, V: Holds<T> + Lanes<Real = T>>(
    [rows, depth, columns]: [usize; 3],
    [left, right @ (values, [down, across])]: [Factor<'_, T>; 2],
    output: &mut [T],
) {
    const { assert!(V::WIDTH <= MOST_LANES) };
    let mut panel = ArrayVec::<V, MOST_DEPTH>::new();
    // The last panel goes first: its spare lanes spill into elements that are written later.
    for first in (0..columns).step_by(V::WIDTH).rev() {
        let (sizes, output) = ([rows, depth, columns], &mut output[first..rows * columns]);
        // SAFETY: the caller vouches for the instructions and the sizes, and each branch for its vectors.
        unsafe {
            if across == 1 && (depth - 1) * down + first + V::WIDTH <= values.len() {
                let start = values.as_ptr().add(first);
                by_bands(
                    sizes,
                    left,
                    output,
                    #[inline(always)]
                    |row| V::load(start.add(row * down)),
                );
                continue;
            }
            panel.clear();
            for row in 0..depth {
                panel.push(load(right, [row, first], V::WIDTH.min(columns - first)));
            }
            let vectors = &panel[..depth];
            by_bands(
                sizes,
                left,
                output,
                #[inline(always)]
                |row| vectors[row],
            );
        }
    }
}

/// Multiplies `left` by the panel whose rows `vector` gives, [`ROWS`] rows at a time.
///
/// # Safety
/// As for [`by_panels`].
#[inline(always)]
unsafe fn by_bands<T: Real, V: Holds<T> + Lanes<Real = T>>(
    [rows, depth, columns]: [usize; 3],
    (left, [down, across]): Factor<'_, T>,
    output: &mut [T],
    vector: impl Fn(usize) -> V,
) {
    for top in (0..rows).step_by(ROWS) {
        let band: [usize; ROWS] = std::array::from_fn(|offset| (top + offset).min(rows - 1));
        // SAFETY: the caller vouches for the instructions, and the indices lie within the sizes.
        unsafe {
            let mut sums = [V::splat(T::ZERO); ROWS];
            for term in 0..depth {
                let vector = vector(term);
                for at in 0..ROWS {
                    let factor = V::splat(*left.get_unchecked(band[at] * down + term * across));
                    sums[at] = vector.mul_add(factor, sums[at]);
                }
            }
            for at in 0..ROWS {
                store(sums[at], &mut output[band[at] * columns..]);
            }
        }
    }
}

/// `width` elements of a row, from a column on. Further lanes hold other elements.
///
/// # Safety
/// The processor has the instructions of `V`, and the matrix has those elements.
#[inline(always)]
unsafe fn load<T: Real, V: Holds<T>>(
    (values, [down, across]): Factor<'_, T>,
    [row, column]: [usize; 2],
    width: usize,
) -> V {
    let (rest, mut lanes) = (&values[row * down + column * across..], [T::ZERO; MOST_LANES]);
    // SAFETY: the caller vouches for the instructions and the elements, and each source has a whole vector.
    unsafe {
        if across == 1 && rest.len() >= V::WIDTH {
            return V::load(rest.as_ptr());
        }
        for (lane, value) in lanes[..V::WIDTH].iter_mut().enumerate() {
            *value = *rest.get_unchecked(lane.min(width - 1) * across);
        }
        V::load(lanes.as_ptr())
    }
}

/// Writes as many lanes as fit.
#[inline(always)]
fn store<T: Real, V: Holds<T>>(vector: V, to: &mut [T]) {
    if to.len() >= V::WIDTH {
        // SAFETY: it has room for a vector.
        return unsafe { vector.store(to.as_mut_ptr()) };
    }
    let mut lanes = [T::ZERO; MOST_LANES];
    // SAFETY: as above.
    unsafe { vector.store(lanes.as_mut_ptr()) };
    to.copy_from_slice(&lanes[..to.len()]);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check<T: Real>(level: Level, sizes @ [rows, depth, columns]: [usize; 3], transposed: [bool; 2]) {
        // Small whole numbers, whose sums are exact.
        let numbers =
            |count: usize, step| (0..count).map(move |index| T::from_f64((index * step % 19) as f64 - 9.0));
        let (left, right): (Vec<_>, Vec<_>) =
            (numbers(rows * depth, 7).collect(), numbers(depth * columns, 5).collect());
        let steps = [0, 1].map(|side| if transposed[side] { [1, sizes[side]] } else { [sizes[side + 1], 1] });
        let mut output = vec![T::NAN; rows * columns];
        multiply(level, sizes, [(&left, steps[0]), (&right, steps[1])], &mut output);
        for (index, got) in output.into_iter().enumerate() {
            let term = |term: usize| {
                left[index / columns * steps[0][0] + term * steps[0][1]].to_f64()
                    * right[term * steps[1][0] + index % columns * steps[1][1]].to_f64()
            };
            assert_eq!(
                got.to_f64(),
                (0..depth).map(term).sum::<f64>(),
                "{level:?}, {sizes:?}, {transposed:?}"
            );
        }
    }

    #[test]
    fn every_level_handles_every_edge() {
        for (level, columns) in
            Level::supported().flat_map(|level| (1..70).map(move |columns| (level, columns)))
        {
            for transposed in [[false, false], [false, true], [true, false], [true, true]] {
                check::<f32>(level, [1 + columns % 9, [1, 5, MOST_DEPTH][columns % 3], columns], transposed);
                check::<f64>(level, [1 + columns % 7, 1 + columns % 4, columns], transposed);
            }
        }
    }
}
