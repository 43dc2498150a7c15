//! Many small copies on one place. On a GPU, a launch for each would cost more than the copying.

use arrayvec::ArrayVec;

use super::cuda::copies::{self, MOST_COPIES, Piece};
use super::operands::expect_alike;
use crate::device::{Place, Stream};
use crate::error::Result;
use crate::tensor::{TensorView, TensorViewMut};

/// Copies that are queued by the next [`Copies::flush`] at the latest, so their tensors must keep
/// their memory until then. None reads what another writes.
pub(crate) struct Copies<'a> {
    stream: &'a Stream,
    pending: ArrayVec<Piece, MOST_COPIES>,
}

impl<'a> Copies<'a> {
    pub(crate) fn new(stream: &'a Stream) -> Self {
        Self { stream, pending: ArrayVec::new() }
    }

    /// Of two copies into one tensor, the later wins.
    #[inline]
    pub(crate) fn add(&mut self, from: TensorView<'_>, to: TensorViewMut<'_>) -> Result<()> {
        if !matches!(self.stream.place(), Place::Cuda(_)) {
            return self.stream.copy(from, to);
        }
        expect_alike(self.stream, to.view(), &from)?;
        let piece = Piece { from: from.address(), to: to.view().address(), bytes: from.byte_len() };
        if self.pending.is_full() || self.pending.iter().any(|earlier| earlier.to == piece.to) {
            self.flush()?;
        }
        self.pending.extend((piece.bytes > 0).then_some(piece));
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        // SAFETY: `add` has checked each pair of views, and keeps those with one destination apart.
        let outcome = unsafe { copies::copy(self.stream, &self.pending) };
        self.pending.clear();
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::device::AllocatorKind;
    use crate::device::cuda::CudaDevice;
    use crate::kernels::{Columns, copy_columns};
    use crate::tensor::{DType, Tensor};

    const BYTES: usize = 12_000;

    /// What `copy` makes of zeros, from bytes that differ by index.
    fn copied(stream: &Stream, copy: impl Fn(TensorView<'_>, &mut Tensor) -> Result<()>) -> Result<Vec<u8>> {
        let zeros = || Tensor::zeros_in(&stream.allocator(AllocatorKind::Device), DType::U8, &[BYTES]);
        let (mut from, mut to) = (zeros()?, zeros()?);
        let mut bytes: Vec<_> = (0..BYTES).map(|index| (1 + index % 251) as u8).collect();
        stream.copy(bytes[..].into(), from.view_mut())?;
        copy(from.view(), &mut to)?;
        stream.copy(to.view(), (&mut bytes[..]).into()).map(|()| bytes)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_copies_pieces_and_columns_of_any_alignment_as_the_cpu_does() -> Result<()> {
        let streams = [Stream::calc(Place::Cuda(0), Arc::new(CudaDevice::open(0)?)), Stream::cpu()];
        for width in [1, 6, 12, 24, 32, 5008] {
            let rows = BYTES / (2 * width);
            let (left, right) =
                (Columns { offset: 0, stride: width }, Columns { offset: width, stride: 2 * width });
            let [gpu, cpu] = streams.each_ref().map(|stream| {
                let by_columns = copied(stream, |from, to| {
                    copy_columns(stream, from, left, to.view_mut(), right, rows, width)
                })?;
                let by_pieces = copied(stream, |from, to| {
                    let mut copies = Copies::new(stream);
                    for row in 0..rows {
                        let to = to.view_mut().partial((2 * row + 1) * width, width)?;
                        copies.add(from.partial(row * width, width)?, to)?;
                    }
                    copies.flush()
                })?;
                assert!(by_pieces == by_columns && by_pieces[width] == 1, "width {width}");
                Ok::<_, crate::error::Error>(by_pieces)
            });
            assert!(gpu? == cpu?, "width {width}");
        }
        Ok(())
    }
}
