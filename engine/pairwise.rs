//! Reductions built from sends and receives between all pairs of ranks.
//!
//! Each element is reduced from all inputs at once, in rank order, by our own kernel. So no partial
//! result is rounded, and a result has the bits that the shm engine gives.

use super::{Buffers, Call, Transfer};
use crate::device::{AllocatorKind, Memory, Stream};
use crate::error::Result;
use crate::kernels::Reduction;
use crate::kernels::blocks::{self, Blocks};
use crate::tensor::DType;

/// The size of a [`Staging`] on the CPU, where it should stay in cache, and on a device.
const STAGING_BYTES: [usize; 2] = [4 << 20, 64 << 20];
/// Slots and shares start on multiples of this many elements.
const ALIGNMENT: usize = 64;
/// Up to this many bytes to all peers together, sending everything beats a second exchange.
const SEND_ALL_BYTES: usize = 128 << 10;

/// A buffer for blocks that are received, or wait to be sent. It is allocated at first use, and never grows.
#[derive(Default)]
pub(super) struct Staging(Option<Memory>);

impl Staging {
    /// Cuts it into `number` equal slots.
    pub(super) fn slots(&mut self, stream: &Stream, number: usize, dtype: DType) -> Result<Slots> {
        let bytes = STAGING_BYTES[usize::from(stream.device().is_some())];
        let memory = match &mut self.0 {
            Some(memory) => memory,
            unused => {
                let memory = stream.allocator(AllocatorKind::Device).allocate(bytes)?;
                stream.after_allocation()?;
                unused.insert(memory)
            }
        };
        let capacity = bytes / dtype.size() / number / ALIGNMENT * ALIGNMENT;
        Ok(Slots { start: memory.start() as u64, capacity, stride: capacity * dtype.size() })
    }
}

/// A [`Staging`] buffer, cut into equal parts.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    start: u64,
    /// The elements in a slot.
    pub(super) capacity: usize,
    /// The bytes in a slot.
    stride: usize,
}

impl Slots {
    pub(super) fn at(self, slot: usize) -> u64 {
        self.start + (slot * self.stride) as u64
    }

    /// Reduces the first `sources` slots to the output, with the input in the place of slot `own`.
    pub(super) fn reduce(
        self,
        call: &Call<'_>,
        piece: &Buffers,
        reduction: Reduction,
        own: usize,
        sources: usize,
    ) -> Result<()> {
        let &Buffers { input, output, dtype, count } = piece;
        let blocks = Blocks { first: self.start, stride: self.stride, sources, own, input, output, count };
        if blocks::has_kernel(call.stream.place()) {
            // SAFETY: a piece lies within checked buffers or staging, and fits a slot.
            return unsafe { blocks::reduce(call.stream, &blocks, dtype, reduction) };
        }
        // A copy to the host blocks without a deadline, so the receives must have ended first.
        let received = call.stream.mark()?;
        call.wait(|| received.is_done())?;
        // SAFETY: as above.
        unsafe { blocks::reduce_on_host(call.stream, &blocks, dtype, reduction) }
    }
}

impl Buffers {
    /// Up to `count` elements of both, from `offset` on.
    pub(super) fn piece(&self, offset: usize, count: usize) -> Self {
        let offset = offset.min(self.count);
        let skipped = (offset * self.dtype.size()) as u64;
        let count = count.min(self.count - offset);
        Self { input: self.input + skipped, output: self.output + skipped, count, ..*self }
    }

    /// Cuts both every `count` elements. There is at least one piece.
    pub(super) fn pieces(self, count: usize) -> impl Iterator<Item = Self> {
        (0..self.count.max(1)).step_by(count).map(move |offset| self.piece(offset, count))
    }

    /// The distance from the first of several blocks of this size to the one at `index`.
    pub(super) fn block(&self, index: usize) -> u64 {
        (index * self.bytes()) as u64
    }
}

/// An address and a number of elements.
pub(super) type Span = (u64, usize);

/// One collective among some members of a ring. Roots and peers are indices into `members`.
pub(super) struct Pairwise<'a> {
    call: &'a Call<'a>,
    /// Their positions in the ring.
    members: &'a [usize],
    pub(super) own: usize,
    exchange: &'a mut dyn FnMut(&[Transfer]) -> Result<()>,
    transfers: Vec<Transfer>,
    /// The first exchange keeps its empty transfers, so that every pair compares digests.
    has_exchanged: bool,
}

impl<'a> Pairwise<'a> {
    pub(super) fn new(
        call: &'a Call<'a>,
        members: &'a [usize],
        own: usize,
        exchange: &'a mut dyn FnMut(&[Transfer]) -> Result<()>,
    ) -> Self {
        Self { call, members, own, exchange, transfers: Vec::new(), has_exchanged: false }
    }

    pub(super) fn size(&self) -> usize {
        self.members.len()
    }

    /// Whether one exchange of all the data beats two of its shares.
    pub(super) fn sends_all(&self, buffers: &Buffers) -> bool {
        self.size() <= 2 || buffers.bytes() * (self.size() - 1) <= SEND_ALL_BYTES
    }

    /// Adds a send to each peer and a receive from it to the next exchange.
    pub(super) fn add(&mut self, dtype: DType, spans: impl Fn(usize) -> [Span; 2]) {
        for index in (self.own + 1..self.size()).chain(0..self.own) {
            for (sends, (address, count)) in [true, false].into_iter().zip(spans(index)) {
                if count > 0 || !self.has_exchanged {
                    self.transfers.push(Transfer::new(sends, self.members[index], address, dtype, count));
                }
            }
        }
    }

    /// Runs the transfers that were added, as one exchange.
    pub(super) fn run(&mut self) -> Result<()> {
        (self.exchange)(&self.transfers)?;
        self.transfers.clear();
        self.has_exchanged = true;
        Ok(())
    }

    /// As [`Engine::reduce`](super::Engine::reduce).
    pub(super) fn reduce(
        mut self,
        staging: &mut Staging,
        buffers: &Buffers,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()> {
        let (own, size, dtype) = (self.own, self.size(), buffers.dtype);
        let slots = staging.slots(self.call.stream, size, dtype)?;
        let wants = |member| root.is_none_or(|root| root == member);
        let count_for = |member, piece: Buffers| if wants(member) { piece.count } else { 0 };
        if self.sends_all(buffers) {
            return buffers.pieces(slots.capacity).try_for_each(|piece| {
                self.add(dtype, |peer| {
                    [(piece.input, count_for(peer, piece)), (slots.at(peer), count_for(own, piece))]
                });
                self.run()?;
                slots.reduce(self.call, &piece.piece(0, count_for(own, piece)), reduction, own, size)
            });
        }
        // Each round has a share for each member. An exchange carries the inputs of one round and
        // the results of the round before.
        let stride = buffers.count.div_ceil(size).next_multiple_of(ALIGNMENT).min(slots.capacity);
        let share = |round: usize, owner: usize| buffers.piece((round * size + owner) * stride, stride);
        for round in 0..buffers.count.div_ceil(stride * size) {
            let mut ours = share(round, own);
            if !wants(own) {
                ours.output = slots.at(own);
            }
            self.add(dtype, |peer| {
                [(share(round, peer).input, share(round, peer).count), (slots.at(peer), ours.count)]
            });
            self.run()?;
            slots.reduce(self.call, &ours, reduction, own, size)?;
            self.add(dtype, |peer| {
                let theirs = share(round, peer);
                [(ours.output, count_for(peer, ours)), (theirs.output, count_for(own, theirs))]
            });
        }
        self.run()
    }

    /// As [`Engine::reduce_scatter`](super::Engine::reduce_scatter).
    pub(super) fn reduce_scatter(
        mut self,
        staging: &mut Staging,
        buffers: &Buffers,
        reduction: Reduction,
    ) -> Result<()> {
        let (own, size) = (self.own, self.size());
        let slots = staging.slots(self.call.stream, size, buffers.dtype)?;
        buffers.pieces(slots.capacity).try_for_each(|piece| {
            let input = |owner| piece.input + buffers.block(owner);
            self.add(piece.dtype, |peer| [(input(peer), piece.count), (slots.at(peer), piece.count)]);
            self.run()?;
            slots.reduce(self.call, &Buffers { input: input(own), ..piece }, reduction, own, size)
        })
    }
}
