//! Feeds tensors of any dtype and layout to loops over plain slices of the wide type, a tile at a time.
//!
//! So each formula is compiled once for each wide type and SIMD level, and not for each dtype and layout.

use arrayvec::ArrayVec;

use super::number::Number;
use super::vectorised::vectorised;
use crate::error::Result;
use crate::kernels::arguments::walk::Walk;
use crate::tensor::{InOut, Shape};

/// Small enough that a loop's operands stay in the first cache.
const TILE: usize = 1024;

/// A position on a walk.
pub(super) struct Cursor<'a> {
    walk: &'a Walk,
    index: [usize; Shape::MAX_DIMS],
    offsets: [usize; 2],
}

impl<'a> Cursor<'a> {
    pub(super) fn new(walk: &'a Walk) -> Self {
        Self { walk, index: [0; _], offsets: [0; 2] }
    }

    /// Passes up to `most` elements along the innermost axis, and returns their first places and their number.
    #[inline(always)]
    pub(super) fn advance(&mut self, most: usize) -> ([usize; 2], usize) {
        let Walk { dims, strides: [first, second], rank, .. } = self.walk;
        let (start, len) = (self.offsets, most.min(dims[0] - self.index[0]));
        let mut steps = len;
        for axis in 0..*rank {
            self.index[axis] += steps;
            self.offsets = [self.offsets[0] + steps * first[axis], self.offsets[1] + steps * second[axis]];
            if self.index[axis] < dims[axis] {
                break;
            }
            self.offsets =
                [self.offsets[0] - dims[axis] * first[axis], self.offsets[1] - dims[axis] * second[axis]];
            (self.index[axis], steps) = (0, 1);
        }
        (start, len)
    }
}

/// Where a loop's operand comes from.
pub(super) enum Source<'a, T> {
    /// The output's own elements, before they are overwritten.
    Output,
    Dense(&'a [T]),
    /// One side of a walk.
    Strided(&'a [T], usize, Cursor<'a>),
}

impl<'a, T: Number> Source<'a, T> {
    #[inline]
    pub(super) fn side(values: &'a [T], walk: &'a Walk, side: usize) -> Self {
        if walk.is_dense(side) { Self::Dense(values) } else { Self::Strided(values, side, Cursor::new(walk)) }
    }

    /// The input, as `read` takes it unless it is the output, and the output.
    #[inline]
    pub(super) fn split(data: InOut<'a>, read: impl FnOnce(&'a [T]) -> Self) -> Result<(Self, &'a mut [T])> {
        let (input, output) = data.split();
        Ok((input.map_or(Ok(Self::Output), |input| input.as_slice().map(read))?, output.into_slice()?))
    }

    /// The elements for `outputs`, which begin at `start`. They lie in `buffer` if they had to be moved.
    fn read<'b>(&mut self, start: usize, outputs: &[T], buffer: &'b mut Buffer<T>) -> &'b [T::Wide]
    where
        'a: 'b,
    {
        let len = outputs.len();
        if let (Self::Dense(values), true) = (&*self, T::IS_WIDE) {
            return bytemuck::cast_slice(&values[start..][..len]);
        }
        let tile = first(buffer, len);
        vectorised(
            len,
            #[inline(always)]
            || match self {
                Self::Output => widen(outputs, tile),
                Self::Dense(values) => widen(&values[start..], tile),
                Self::Strided(values, side, cursor) => {
                    let (stride, mut done) = (cursor.walk.strides[*side][0], 0);
                    while done < len {
                        let (offsets, run) = cursor.advance(len - done);
                        let (from, to) = (&values[offsets[*side]..], &mut tile[done..][..run]);
                        match stride {
                            0 => to.fill(from[0].widen()),
                            1 => widen(from, to),
                            _ => to
                                .iter_mut()
                                .zip(from.iter().step_by(stride))
                                .for_each(|(to, from)| *to = from.widen()),
                        }
                        done += run;
                    }
                }
            },
        );
        tile
    }
}

type Buffer<T> = ArrayVec<<T as Number>::Wide, TILE>;

/// A buffer's first `len` elements. Only what is needed is cleared, and only once.
#[inline(always)]
fn first<W: Copy + Default>(buffer: &mut ArrayVec<W, TILE>, len: usize) -> &mut [W] {
    buffer.extend((buffer.len()..len.min(TILE)).map(|_| W::default()));
    &mut buffer[..len]
}

#[inline(always)]
fn widen<T: Number>(from: &[T], to: &mut [T::Wide]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = from.widen();
    }
}

/// Fills `output` with what `compute` makes of the sources' elements at the same positions.
pub(super) fn for_tiles<T: Number, const N: usize>(
    mut sources: [Source<'_, T>; N],
    output: &mut [T],
    compute: impl Fn([&[T::Wide]; N], &mut [T::Wide]),
) {
    let mut buffers: [Buffer<T>; N] = [const { ArrayVec::new_const() }; N];
    let mut results = Buffer::<T>::new();
    for (number, outputs) in output.chunks_mut(TILE).enumerate() {
        let mut operands: [&[T::Wide]; N] = [&[]; N];
        for ((operand, source), buffer) in operands.iter_mut().zip(&mut sources).zip(&mut buffers) {
            *operand = source.read(number * TILE, outputs, buffer);
        }
        if T::IS_WIDE {
            compute(operands, bytemuck::cast_slice_mut(outputs));
            continue;
        }
        let results = first(&mut results, outputs.len());
        compute(operands, results);
        vectorised(
            outputs.len(),
            #[inline(always)]
            || {
                for (output, &result) in outputs.iter_mut().zip(&*results) {
                    *output = T::narrow(result);
                }
            },
        );
    }
}

/// Sets each output to `formula` of the operands' elements. Mark that `#[inline(always)]`.
#[inline(always)]
pub(super) fn map<W: Copy, const N: usize>(
    operands: [&[W]; N],
    outputs: &mut [W],
    formula: impl Fn([W; N]) -> W,
) {
    vectorised(
        outputs.len(),
        #[inline(always)]
        move || {
            let len = outputs.len();
            let mut cut: [&[W]; N] = operands;
            for operand in &mut cut {
                *operand = &operand[..len];
            }
            for index in 0..len {
                let mut values = [cut[0][index]; N];
                for operand in 1..N {
                    values[operand] = cut[operand][index];
                }
                outputs[index] = formula(values);
            }
        },
    );
}

/// [`map`], with the closure marked for inlining.
macro_rules! each {
    ($operands:expr, $outputs:expr, |$values:pat_param| $formula:expr) => {
        $crate::kernels::cpu::tiles::map(
            $operands,
            $outputs,
            #[inline(always)]
            move |$values| $formula,
        )
    };
}
pub(super) use each;
