//! One call on a ring, as `ringops/torch/_plan.py` describes it.

use std::borrow::Cow;

use pyo3::prelude::*;
use ringops::internal::{Payload, check_reduction};
use ringops::operator::CallKind;
use ringops::{DType, InOut, Place, Reduction, Result, Ring, Shape, TensorSpec, TensorView, TensorViewMut};

use crate::error::invalid;

/// `Plan` and Paddle's shim number these in the same order.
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
const KINDS: [CallKind; 9] = [
    CallKind::AllReduce,
    CallKind::Reduce,
    CallKind::ReduceScatter,
    CallKind::AllGather,
    CallKind::Broadcast,
    CallKind::AllToAll,
    CallKind::Barrier,
    CallKind::Gather,
    CallKind::Scatter,
];

/// An address, a count, a dtype, and the dimensions unless it is flat. A dtype's number past those of
/// `DTYPES` stands for a type that rings lack, and the count is then in bytes.
#[derive(FromPyObject)]
pub struct Span(usize, usize, usize, Option<Vec<usize>>);

#[derive(FromPyObject)]
pub enum Call {
    /// The kind, the input unless the call is in place, the output, the reduction and the root.
    Collective(usize, Option<Span>, Span, usize, usize),
    /// An all-to-all: the input and its rows for each rank, and the same for the output.
    AllToAll(Span, Vec<usize>, Span, Vec<usize>),
    /// Sends and receives, each with its peer, and the kind and root of the collective that they
    /// make up, if any.
    Exchange(Vec<(Span, usize)>, Vec<(Span, usize)>, Option<usize>, Option<usize>),
}

fn numbered<T: Copy>(table: &[T], number: usize) -> Result<T> {
    table.get(number).copied().ok_or_else(|| invalid(format!("a call holds the unknown number {number}")))
}

impl Span {
    fn opaque_dtype(&self) -> Option<u16> {
        self.2.checked_sub(DTYPES.len()).map(|tag| tag as u16)
    }

    fn dtype(&self) -> DType {
        DTYPES.get(self.2).copied().unwrap_or(DType::U8)
    }

    /// Axes past the most that a tensor can have are merged into its last.
    fn dims(&self) -> Cow<'_, [usize]> {
        let dims = self.3.as_deref().unwrap_or(std::slice::from_ref(&self.1));
        if dims.len() <= Shape::MAX_DIMS {
            return dims.into();
        }
        let (kept, merged) = dims.split_at(Shape::MAX_DIMS - 1);
        [kept, &[merged.iter().product()]].concat().into()
    }

    pub(super) unsafe fn read<'a>(&self, place: Place) -> Result<TensorView<'a>> {
        // SAFETY: as promised to `make_all`.
        unsafe { TensorView::from_raw(self.0 as *const u8, self.dtype(), &self.dims(), place) }
    }

    pub(super) unsafe fn write<'a>(&self, place: Place) -> Result<TensorViewMut<'a>> {
        // SAFETY: as promised to `make_all`.
        unsafe { TensorViewMut::from_raw(self.0 as *mut u8, self.dtype(), &self.dims(), place) }
    }
}

/// A span on the CPU, with the Python object that owns its memory.
pub struct OwnedSpan(pub Span, #[expect(dead_code, reason = "it is only held")] pub Py<PyAny>);

impl Payload for OwnedSpan {
    fn view(&mut self) -> Result<TensorViewMut<'_>> {
        // SAFETY: the owner is held, and torch's contract keeps others off a tensor in flight.
        unsafe { self.0.write(Place::Cpu) }
    }

    fn opaque_dtype(&self) -> Option<u16> {
        self.0.opaque_dtype()
    }
}

impl Call {
    /// Refuses a reduction that its dtype lacks. Once queued, that would fail the ring.
    pub fn check(&self) -> Result<()> {
        let Self::Collective(_, _, output, reduction, _) = self else { return Ok(()) };
        check_reduction(numbered(&REDUCTIONS, *reduction)?, output.dtype())
    }

    /// The dtype and shape of its first tensor, unless it has none or rings lack that dtype.
    pub fn data(&self) -> Option<TensorSpec> {
        let span = match self {
            Self::Collective(_, input, output, ..) => input.as_ref().unwrap_or(output),
            Self::AllToAll(input, ..) => input,
            Self::Exchange(sends, receives, ..) => &sends.iter().chain(receives).next()?.0,
        };
        let shape = Shape::new(&span.dims()).ok().filter(|_| span.1 > 0 && span.opaque_dtype().is_none())?;
        Some(TensorSpec::new(span.dtype(), shape))
    }

    fn opaque_dtype(&self) -> Option<u16> {
        match self {
            Self::Collective(_, _, output, ..) | Self::AllToAll(_, _, output, _) => output.opaque_dtype(),
            Self::Exchange(sends, receives, ..) => {
                sends.iter().chain(receives).find_map(|(span, _)| span.opaque_dtype())
            }
        }
    }

    unsafe fn make(&self, ring: &Ring<'_>, place: Place) -> Result<()> {
        // SAFETY: as promised to `make_all`.
        let (read, write) =
            (|span: &Span| unsafe { span.read(place) }, |span: &Span| unsafe { span.write(place) });
        match *self {
            Self::Collective(kind, ref input, ref output, reduction, root) => {
                let (reduction, output) = (numbered(&REDUCTIONS, reduction)?, write(output)?);
                let data = match input {
                    Some(input) => InOut::Separate(read(input)?, output),
                    None => InOut::InPlace(output),
                };
                match (numbered(&KINDS, kind)?, data) {
                    (CallKind::AllReduce, data) => ring.all_reduce(data, reduction),
                    (CallKind::Reduce, data) => ring.reduce(data, reduction, root),
                    (CallKind::ReduceScatter, InOut::Separate(input, output)) => {
                        ring.reduce_scatter(input, output, reduction)
                    }
                    (CallKind::AllGather, data) => ring.all_gather(data),
                    (CallKind::Broadcast, data) => ring.broadcast(data, root),
                    (CallKind::Barrier, _) => ring.barrier(),
                    (kind, _) => Err(invalid(format!("{kind} cannot be made on these buffers"))),
                }
            }
            Self::AllToAll(ref input, ref send_rows, ref output, ref recv_rows) => {
                ring.all_to_all_ragged(read(input)?, send_rows, write(output)?, recv_rows)
            }
            Self::Exchange(ref sends, ref receives, kind, root) => {
                let mut exchange = ring.exchange();
                for (span, peer) in sends {
                    exchange.send(read(span)?, *peer)?;
                }
                for (span, peer) in receives {
                    exchange.recv(write(span)?, *peer)?;
                }
                match kind {
                    Some(kind) => exchange.run_as(numbered(&KINDS, kind)?, root),
                    None => exchange.run(),
                }
            }
        }
    }
}

/// # Safety
/// The spans lie on `place` and stay valid until the calls have ended. What a call writes overlaps
/// none of its other spans.
pub unsafe fn make_all(calls: &[Call], ring: &Ring<'_>, place: Place) -> Result<()> {
    calls.iter().try_for_each(Call::check)?;
    calls.iter().try_for_each(|call| {
        let opaque = call.opaque_dtype().map(|tag| ring.with_opaque_dtype(tag));
        // SAFETY: the caller vouches for the spans.
        unsafe { call.make(opaque.as_ref().unwrap_or(ring), place) }
    })
}
