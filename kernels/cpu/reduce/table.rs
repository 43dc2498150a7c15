//! The kernel of each dtype and reduction. Those that give the same bits share one.

use half::{bf16, f16};
use num_complex::Complex;

use super::partial::Reducible;
use super::widened::{Accumulate, Float8, Totals};
use super::{Reduce, kernel};
use crate::kernels::Reduction;
use crate::kernels::cpu::Level;
use crate::kernels::cpu::simd::{Isa, Portable, with_isa};
use crate::tensor::DType;

const SUM: usize = Reduction::Sum as usize;
const MAX: usize = Reduction::Max as usize;
const MIN: usize = Reduction::Min as usize;
const PROD: usize = Reduction::Prod as usize;
const AVG: usize = Reduction::Avg as usize;
const AND: usize = Reduction::BitAnd as usize;
const OR: usize = Reduction::BitOr as usize;
const XOR: usize = Reduction::BitXor as usize;

/// One dtype's kernels, in the order of [`Reduction::ALL`].
type Row = [Reduce; Reduction::ALL.len()];

/// The kernel for a level that this processor runs.
#[inline]
pub(super) fn select_at(level: Level, dtype: DType, reduction: Reduction) -> Reduce {
    let table: &[Row; DType::ALL.len()] = with_isa!(level, I => &const { table::<I>() });
    table[dtype as usize][reduction as usize]
}

const fn table<I: Isa>() -> [Row; DType::ALL.len()] {
    let (mut table, mut index) = ([[UNDEFINED; _]; DType::ALL.len()], 0);
    while index < table.len() {
        table[index] = match DType::ALL[index] {
            DType::I8 => integers::<I, i8, u8>(),
            DType::Bool | DType::U8 => integers::<I, u8, u8>(),
            DType::I16 => integers::<I, i16, u16>(),
            DType::U16 => integers::<I, u16, u16>(),
            DType::I32 => integers::<I, i32, u32>(),
            DType::U32 => integers::<I, u32, u32>(),
            DType::I64 => integers::<I, i64, u64>(),
            DType::U64 => integers::<I, u64, u64>(),
            DType::F16 => floats::<I, f16>(),
            DType::BF16 => floats::<I, bf16>(),
            DType::F32 => floats::<I, f32>(),
            DType::F64 => floats::<I, f64>(),
            DType::Complex64 => complex::<I, Complex<f32>, f32>(),
            DType::Complex128 => complex::<I, Complex<f64>, f64>(),
            DType::F8E4M3FN => float8s::<Float8<{ DType::F8E4M3FN as usize }>>(),
            DType::F8E4M3FNUZ => float8s::<Float8<{ DType::F8E4M3FNUZ as usize }>>(),
            DType::F8E5M2 => float8s::<Float8<{ DType::F8E5M2 as usize }>>(),
            DType::F8E5M2FNUZ => float8s::<Float8<{ DType::F8E5M2FNUZ as usize }>>(),
        };
        index += 1;
    }
    table
}

const fn integers<I: Isa, T: Reducible + Accumulate, Unsigned: Reducible>() -> Row {
    [
        simd::<I, Unsigned, SUM>(),
        simd::<I, T, MAX>(),
        simd::<I, T, MIN>(),
        simd::<I, Unsigned, PROD>(),
        widened::<T, AVG>(),
        by_parts::<I, Unsigned, u8, AND>,
        by_parts::<I, Unsigned, u8, OR>,
        by_parts::<I, Unsigned, u8, XOR>,
    ]
}

const fn floats<I: Isa, T: Reducible>() -> Row {
    without_bitwise([
        simd::<I, T, SUM>(),
        simd::<I, T, MAX>(),
        simd::<I, T, MIN>(),
        simd::<I, T, PROD>(),
        simd::<I, T, AVG>(),
    ])
}

const fn float8s<T: Accumulate>() -> Row {
    without_bitwise([
        widened::<T, SUM>(),
        widened::<T, MAX>(),
        widened::<T, MIN>(),
        widened::<T, PROD>(),
        widened::<T, AVG>(),
    ])
}

const fn complex<I: Isa, T: Accumulate, Part: Reducible>() -> Row {
    let (sum, average) = (by_parts::<I, T, Part, SUM>, by_parts::<I, T, Part, AVG>);
    without_bitwise([sum, UNDEFINED, UNDEFINED, widened::<T, PROD>(), average])
}

const fn without_bitwise([sum, max, min, product, average]: [Reduce; 5]) -> Row {
    [sum, max, min, product, average, UNDEFINED, UNDEFINED, UNDEFINED]
}

const UNDEFINED: Reduce = |_, _, _| unreachable!("`Reduction::applied_to` refuses this dtype");

/// A kernel that is compiled for each instruction set.
const fn simd<I: Isa, T: Reducible, const OP: usize>() -> Reduce {
    kernel::<I, T, T::Block<I>, T::Single, OP>
}

/// A kernel that is compiled once.
const fn widened<T: Accumulate, const OP: usize>() -> Reduce {
    kernel::<Portable, T, Totals<T, 4>, Totals<T, 1>, OP>
}

/// A [`Reduce`] that treats each `T` as several `Part`s.
unsafe fn by_parts<I: Isa, T, Part: Reducible, const OP: usize>(
    sources: &[*const u8],
    target: *mut u8,
    count: usize,
) {
    // SAFETY: the caller's, since the parts cover the same bytes.
    unsafe { simd::<I, Part, OP>()(sources, target, count * (size_of::<T>() / size_of::<Part>())) }
}
