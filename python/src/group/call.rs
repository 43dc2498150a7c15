//! One call on a ring, as `ringops/torch/_plan.py` describes it.

use pyo3::prelude::*;
use ringops::{DType, InOut, Place, Reduction, Result, Ring, TensorView, TensorViewMut};

use crate::error::invalid;

/// `Plan` numbers these in the same order.
const DTYPES: [DType; 19] = [
    DType::Bool,
    DType::I8,
    DType::U8,
    DType::I32,
    DType::I64,
    DType::F16,
    DType::BF16,
    DType::F32,
    DType::F64,
    DType::I16,
    DType::U16,
    DType::U32,
    DType::U64,
    DType::Complex64,
    DType::Complex128,
    DType::F8E4M3FN,
    DType::F8E4M3FNUZ,
    DType::F8E5M2,
    DType::F8E5M2FNUZ,
];
const REDUCTIONS: [Reduction; 8] = [
    Reduction::Sum,
    Reduction::Max,
    Reduction::Min,
    Reduction::Prod,
    Reduction::Avg,
    Reduction::BitAnd,
    Reduction::BitOr,
    Reduction::BitXor,
];
const KINDS: [Kind; 7] = [
    Kind::AllReduce,
    Kind::Reduce,
    Kind::ReduceScatter,
    Kind::AllGather,
    Kind::Broadcast,
    Kind::AllToAll,
    Kind::Barrier,
];

#[derive(Clone, Copy)]
enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    AllToAll,
    Barrier,
}

/// An address, a count and a dtype.
#[derive(Clone, Copy, PartialEq, FromPyObject)]
pub struct Span(usize, usize, usize);

#[derive(FromPyObject)]
pub enum Call {
    /// The kind, the input, the output, the reduction and the root. In place, both spans are equal.
    Collective(usize, Span, Span, usize, usize),
    /// Sends and receives, each with its peer.
    Exchange(Vec<(Span, usize)>, Vec<(Span, usize)>),
}

fn numbered<T: Copy>(table: &[T], number: usize) -> Result<T> {
    table.get(number).copied().ok_or_else(|| invalid(format!("a call holds the unknown number {number}")))
}

impl Span {
    unsafe fn read<'a>(self, place: Place) -> Result<TensorView<'a>> {
        // SAFETY: as promised to `make_all`.
        unsafe { TensorView::from_raw(self.0 as *const u8, numbered(&DTYPES, self.2)?, &[self.1], place) }
    }

    unsafe fn write<'a>(self, place: Place) -> Result<TensorViewMut<'a>> {
        // SAFETY: as promised to `make_all`.
        unsafe { TensorViewMut::from_raw(self.0 as *mut u8, numbered(&DTYPES, self.2)?, &[self.1], place) }
    }
}

/// # Safety
/// The spans lie on `place` and stay valid until the calls have ended. What a call writes overlaps
/// none of its other spans, except for being its input.
pub unsafe fn make_all(calls: &[Call], ring: &Ring<'_>, place: Place) -> Result<()> {
    // SAFETY: the caller vouches for the spans.
    let (read, write) = (|span: Span| unsafe { span.read(place) }, |span: Span| unsafe { span.write(place) });
    calls.iter().try_for_each(|call| match *call {
        Call::Collective(kind, input, output, reduction, root) => {
            let reduction = numbered(&REDUCTIONS, reduction)?;
            let data = || -> Result<InOut<'_>> {
                Ok(if input == output {
                    write(output)?.into()
                } else {
                    (read(input)?, write(output)?).into()
                })
            };
            match numbered(&KINDS, kind)? {
                Kind::AllReduce => ring.all_reduce(data()?, reduction),
                Kind::Reduce => ring.reduce(data()?, reduction, root),
                Kind::ReduceScatter => ring.reduce_scatter(read(input)?, write(output)?, reduction),
                Kind::AllGather => ring.all_gather(data()?),
                Kind::Broadcast => ring.broadcast(data()?, root),
                Kind::AllToAll => ring.all_to_all(read(input)?, write(output)?),
                Kind::Barrier => ring.barrier(),
            }
        }
        Call::Exchange(ref sends, ref receives) => {
            let mut exchange = ring.exchange();
            for &(span, peer) in sends {
                exchange.send(read(span)?, peer)?;
            }
            for &(span, peer) in receives {
                exchange.recv(write(span)?, peer)?;
            }
            exchange.run()
        }
    })
}
