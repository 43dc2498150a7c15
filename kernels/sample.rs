//! Sampling one shard of the classes: its positives, then uniformly drawn negatives.
//!
//! Every rank has the same labels, so once it has all ranks' [`Header`]s it can count each shard's
//! positives itself. [`Sampler::new`] does that, and [`Sampler::draw`] writes the outputs.

#[cfg(test)]
mod tests;

use super::arguments::random::Key;
pub use super::arguments::sample::{Header, Shard};
use super::cpu::{self, Level};
use super::cuda;
use super::operands::{expect, expect_alike, expect_place};
use crate::device::{Place, Stream};
use crate::error::{Result, ensure};
use crate::tensor::{DType, TensorView, TensorViewMut};

impl Shard {
    /// The `int64` elements of scratch that [`Sampler::new`] needs.
    pub fn scratch_words(&self, place: Place, batch: usize) -> usize {
        match place {
            Place::Cpu => cpu::sample::scratch_words(batch),
            _ => cuda::sample::scratch_words(self, batch),
        }
    }
}

fn check_labels(stream: &Stream, shard: &Shard, labels: &TensorView<'_>) -> Result<()> {
    shard.check(labels.dtype())?;
    expect_place(stream, labels)
}

/// Writes this rank's [`Header`].
pub fn describe(
    stream: &Stream,
    shard: &Shard,
    labels: TensorView<'_>,
    header: TensorViewMut<'_>,
) -> Result<()> {
    check_labels(stream, shard, &labels)?;
    expect(stream, header.view(), DType::I64, Header::WORDS)?;
    let digest = match (stream.place(), labels.dtype()) {
        (Place::Cpu, DType::I32) => cpu::sample::digest(labels.as_slice::<i32>()?),
        (Place::Cpu, _) => cpu::sample::digest(labels.as_slice::<i64>()?),
        // SAFETY: checked above.
        _ => return unsafe { cuda::sample::describe(stream, shard, labels, header) },
    };
    header.into_bytes()?.copy_from_slice(bytemuck::bytes_of(&shard.header(labels.numel(), digest)));
    Ok(())
}

/// A batch whose positives have been found.
pub struct Sampler<'a> {
    stream: &'a Stream,
    shard: Shard,
    labels: TensorView<'a>,
    tally: Tally<'a>,
}

#[allow(clippy::large_enum_variant, reason = "it lives on the stack for one call, which must not allocate")]
enum Tally<'a> {
    Cpu(cpu::sample::Tally<'a>, Level),
    Cuda(cuda::sample::Tally<'a>),
}

impl<'a> Sampler<'a> {
    /// Checks the labels and `headers`, which are all ranks' in order; a lone rank needs none.
    pub fn new(
        stream: &'a Stream,
        shard: Shard,
        labels: TensorView<'a>,
        headers: Option<TensorView<'_>>,
        scratch: TensorViewMut<'a>,
    ) -> Result<Self> {
        check_labels(stream, &shard, &labels)?;
        let words = shard.scratch_words(stream.place(), labels.numel());
        expect(stream, scratch.view(), DType::I64, words)?;
        match &headers {
            Some(headers) => expect(stream, headers, DType::I64, shard.nranks * Header::WORDS)?,
            None => ensure!(shard.nranks == 1, "{} ranks need each other's headers", shard.nranks),
        }
        let tally = if stream.place() == Place::Cpu {
            let alone = [shard.header(labels.numel(), 0)];
            let headers = headers.map_or(Ok(&alone[..]), |all| all.as_bytes().map(bytemuck::cast_slice))?;
            let scratch = bytemuck::cast_slice_mut(scratch.into_slice::<i64>()?);
            let tally = match labels.dtype() {
                DType::I32 => cpu::sample::Tally::new(&shard, headers, labels.as_slice::<i32>()?, scratch),
                _ => cpu::sample::Tally::new(&shard, headers, labels.as_slice::<i64>()?, scratch),
            };
            Tally::Cpu(tally?, Level::detect())
        } else {
            // SAFETY: checked above.
            Tally::Cuda(unsafe { cuda::sample::Tally::new(stream, &shard, labels, headers, scratch) }?)
        };
        Ok(Self { stream, shard, labels, tally })
    }

    /// The size of the sample: `num_samples`, or the positives if they are more.
    ///
    /// Unless [`Shard::holds_all_positives`], a GPU is asked. That blocks with no deadline, so
    /// wait for the stream's collectives first.
    pub fn sample_count(&self) -> Result<usize> {
        let positives = match &self.tally {
            _ if self.shard.holds_all_positives(self.labels.numel()) => 0,
            Tally::Cpu(tally, _) => tally.positives.len(),
            Tally::Cuda(tally) => tally.read_positives(self.stream)?,
        };
        Ok(positives.max(self.shard.num_samples))
    }

    /// Writes the outputs; `sampled` has [`Self::sample_count`] elements.
    ///
    /// The negatives depend only on `seed`, the shard and its positives. Without a seed, each
    /// run draws anew.
    pub fn draw(
        &self,
        seed: Option<u64>,
        remapped: TensorViewMut<'_>,
        sampled: TensorViewMut<'_>,
    ) -> Result<()> {
        let Self { stream, shard, labels, .. } = *self;
        let count = match self.tally {
            Tally::Cpu(..) => self.sample_count()?,
            Tally::Cuda(_) => sampled.view().numel().max(shard.num_samples),
        };
        expect_alike(stream, remapped.view(), &labels)?;
        expect(stream, sampled.view(), labels.dtype(), count)?;
        let key = Key::new(stream, seed)?.branch(shard.rank);
        let classes = shard.num_classes as u64;
        match &self.tally {
            Tally::Cpu(tally, level) if labels.dtype() == DType::I32 => {
                tally.draw::<i32>(*level, key.value, classes, remapped.into_slice()?, sampled.into_slice()?);
            }
            Tally::Cpu(tally, level) => {
                tally.draw::<i64>(*level, key.value, classes, remapped.into_slice()?, sampled.into_slice()?);
            }
            // SAFETY: checked above; the stream and the labels are those that it was made from.
            Tally::Cuda(tally) => unsafe { tally.draw(stream, key, labels, remapped, sampled) }?,
        }
        Ok(())
    }
}
