//! Copies between views, in the order of a stream.

use super::{InOut, TensorView, TensorViewMut};
use crate::device::{CopyDirection, Place, Stream};
use crate::error::{Result, ensure};

impl Stream {
    /// Copies elements; each side is on the host or on the stream's place.
    ///
    /// A copy to the host blocks with no deadline, so wait for the stream's collectives first.
    #[inline]
    pub(crate) fn copy(&self, from: TensorView<'_>, to: TensorViewMut<'_>) -> Result<()> {
        let target = to.view();
        let alike = from.dtype().stored() == target.dtype().stored() && from.numel() == target.numel();
        ensure!(alike, "cannot copy {} into {}", from.spec(), target.spec());
        for place in [from.place(), target.place()] {
            ensure!(
                place == Place::Cpu || place == self.place(),
                "a tensor on {place} cannot be used on {}",
                self.place()
            );
        }
        let direction = match (from.place(), target.place()) {
            (Place::Cpu, Place::Cpu) => {
                to.into_bytes()?.copy_from_slice(from.as_bytes()?);
                return Ok(());
            }
            _ if from.numel() == 0 => return Ok(()),
            (Place::Cpu, _) => CopyDirection::Upload,
            (_, Place::Cpu) => CopyDirection::Download,
            _ => CopyDirection::Within,
        };
        // SAFETY: both views have this size and lie as checked, and a unique one overlaps no other.
        unsafe { self.queue()?.copy(target.address(), from.address(), from.byte_len(), direction) }
    }

    /// Makes the output equal the input, and returns it.
    #[inline]
    pub(crate) fn pass_through<'a>(&self, data: InOut<'a>) -> Result<TensorViewMut<'a>> {
        let (input, mut output) = data.split();
        input.map_or(Ok(()), |input| self.copy(input, output.reborrow()))?;
        Ok(output)
    }
}
