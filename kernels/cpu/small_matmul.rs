//! Products so small that the `gemm` crate would spend much of their time planning and allocating.

use std::mem::MaybeUninit;

use super::Level;
use super::simd::{Holds, Isa, Lanes, Real, Twice, with_isa};

/// The longest sums, which bounds the panel on the stack.
const MOST_DEPTH: usize = 128;
const MOST_TERMS: usize = 1 << 18;
/// The lanes of the widest vector.
const MOST_LANES: usize = 32;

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
    assert!(level <= Level::detect() && sizes[1] <= MOST_DEPTH && output.len() == sizes[0] * sizes[2]);
    // SAFETY: the level and the factors' sizes were checked above.
    with_isa!(level, I => unsafe {
        I::enable(#[inline(always)] move || by_panels::<T, T::Lanes<I>>(level, sizes, factors, output));
    });
}

/// Where a matrix starts, and the distances to the next row and to the next column.
#[derive(Clone, Copy)]
struct Strided<T> {
    start: *const T,
    down: usize,
    across: usize,
}

impl<T> Strided<T> {
    /// The part from this element on.
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> Self {
        Self { start: self.start.wrapping_add(row * self.down + column * self.across), ..self }
    }
}

/// A panel is as many columns as a vector has lanes.
///
/// # Safety
/// The processor runs `level`, which `V` belongs to, and the slices hold matrices of these sizes.
#[inline(always)]
unsafe fn by_panels<T: Real, V: Holds<T> + Lanes<Real = T>>(
    level: Level,
    [rows, depth, columns]: [usize; 3],
    factors: [Factor<'_, T>; 2],
    output: &mut [T],
) {
    const { assert!(V::WIDTH <= MOST_LANES) };
    let [left, right] =
        factors.map(|(values, [down, across])| Strided { start: values.as_ptr(), down, across });
    let mut packed = MaybeUninit::<[V; MOST_DEPTH]>::uninit();
    let packed = packed.as_mut_ptr().cast::<T>();
    // One row has too few sums to keep the processor busy, unless it takes several panels at once.
    let wide = if rows == 1 && right.across == 1 { columns - columns % (4 * V::WIDTH) } else { 0 };
    // SAFETY: the caller vouches for the instructions and the sizes. A panel is read where it lies only
    // if its last vector ends within the factor.
    unsafe {
        // The last panel goes first: its spare lanes spill into elements that are written later.
        for first in (wide..columns).step_by(V::WIDTH).rev() {
            let mut panel = right.at(0, first);
            if right.across != 1 || (depth - 1) * right.down + first + V::WIDTH > factors[1].0.len() {
                pack::<T, V>(level, panel, [depth, V::WIDTH.min(columns - first)], packed);
                panel = Strided { start: packed, down: V::WIDTH, across: 1 };
            }
            let mut top = 0;
            while top < rows {
                let (left, output) = (left.at(top, 0), &mut output[top * columns + first..]);
                // Six rows fill the registers of AVX2, and fewer than four leave its multipliers idle.
                top += match rows - top {
                    1 => band::<T, V, 1>(left, panel, [depth, columns], output),
                    2 | 3 => band::<T, V, 2>(left, panel, [depth, columns], output),
                    4 | 5 | 8 => band::<T, V, 4>(left, panel, [depth, columns], output),
                    _ => band::<T, V, 6>(left, panel, [depth, columns], output),
                };
            }
        }
        for first in (0..wide).step_by(4 * V::WIDTH) {
            band::<T, Twice<Twice<V>>, 1>(left, right.at(0, first), [depth, columns], &mut output[first..]);
        }
    }
}

/// Multiplies `ROWS` rows of `left` by a panel, and returns their number.
///
/// # Safety
/// The processor has the instructions of `V`. `left` has those rows, and `panel` has `depth` whole vectors.
#[inline(always)]
unsafe fn band<T: Real, V: Holds<T> + Lanes<Real = T>, const ROWS: usize>(
    left: Strided<T>,
    panel: Strided<T>,
    [depth, columns]: [usize; 2],
    output: &mut [T],
) -> usize {
    // SAFETY: the caller vouches for what is read, and each vector is stored where it has room.
    unsafe {
        let mut sums = [V::splat(T::ZERO); ROWS];
        for term in 0..depth {
            let vector = V::load(panel.at(term, 0).start);
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = vector.mul_add(V::splat(*left.at(row, term).start), *sum);
            }
        }
        if (ROWS - 1) * columns + V::WIDTH <= output.len() {
            for (row, sum) in sums.iter().enumerate() {
                output.as_mut_ptr().add(row * columns).cast::<V>().write_unaligned(*sum);
            }
        } else {
            store_what_fits(&{ sums }, columns, output);
        }
    }
    ROWS
}

#[inline(never)]
fn store_what_fits<V: Lanes>(rows: &[V], columns: usize, output: &mut [V::Real]) {
    for (row, vector) in rows.iter().enumerate() {
        let to = &mut output[row * columns..];
        let len = to.len().min(V::WIDTH);
        to[..len].copy_from_slice(&vector.lanes()[..len]);
    }
}

/// Copies `depth` rows of `width` elements to as many vectors. Further lanes get other elements, or zeros.
///
/// # Safety
/// The processor runs `level`, which `V` belongs to. `from` has those elements, and `to` that room.
#[inline(always)]
unsafe fn pack<T: Real, V: Holds<T> + Lanes<Real = T>>(
    level: Level,
    from: Strided<T>,
    [depth, width]: [usize; 2],
    to: *mut T,
) {
    let (mut done, to) = (0, to.cast::<V>());
    // SAFETY: the caller's. Each row that is read whole ends before the last row does.
    unsafe {
        if from.across == 1 {
            while (done * from.down + V::WIDTH) <= (depth - 1) * from.down + width {
                to.add(done).write(V::load(from.at(done, 0).start));
                done += 1;
                if done == depth {
                    return;
                }
            }
        }
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if size_of::<T>() == 4 && level > Level::Portable && from.down == 1 && from.across != 1 && depth >= 8
        {
            // The last block overlaps the one before it, and the last column stands in for missing ones.
            for top in (0..depth).step_by(8).map(|top| top.min(depth - 8)) {
                for first in (0..V::WIDTH).step_by(8) {
                    let column = |offset: usize| from.at(top, (first + offset).min(width - 1)).start.cast();
                    super::simd::transpose_block(column, to.add(top).cast::<f32>().add(first), V::WIDTH);
                }
            }
            return;
        }
        for row in done..depth {
            to.add(row).write(V::splat(T::ZERO));
            for lane in 0..width {
                to.add(row).cast::<T>().add(lane).write(*from.at(row, lane).start);
            }
        }
    }
    let _unused_on_other_processors = level;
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
                check::<f32>(level, [1 + columns % 2 * 18, 8 + columns % 11, 3 * columns], transposed);
                check::<f64>(level, [1 + columns % 7, 1 + columns % 4, columns], transposed);
            }
        }
    }
}
