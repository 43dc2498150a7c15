//! Class sampling on the host, in O(batch + samples).

use super::Level;
use super::label::Label;
use super::permutation::{BLOCK, Permutation};
use super::simd::{Isa, with_isa};
use crate::error::Result;
use crate::kernels::arguments::random;
use crate::kernels::arguments::sample::{Header, Shard, fault};

/// A label, or what it is remapped to, and its position in the batch.
type Entry = [u64; 2];

pub(crate) fn scratch_words(batch: usize) -> usize {
    4 * batch
}

/// Depends on every label and its position. `sample_describe` in `sample.cu` gives the same.
pub(crate) fn digest<T: Label>(labels: &[T]) -> i64 {
    let terms = labels.iter().enumerate().map(|(at, &label)| random::draw(label.into() as u64, at));
    terms.fold(0, u64::wrapping_add) as i64
}

/// What the labels determine, whatever the draw.
pub(crate) struct Tally<'a> {
    /// This shard's positive classes, ascending.
    pub(crate) positives: &'a [u64],
    remapped: &'a [Entry],
}

impl<'a> Tally<'a> {
    /// `headers` has one entry for each rank, and `scratch` has [`scratch_words`].
    pub(crate) fn new<T: Label>(
        shard: &Shard,
        headers: &[Header],
        labels: &[T],
        scratch: &'a mut [u64],
    ) -> Result<Self> {
        let total = count_classes(shard, headers)?;
        let widened = labels.iter().map(|&label| label.into());
        let (least, most) = widened.fold((0, 0), |(least, most), label| (label.min(least), label.max(most)));
        if least < 0 || most >= total {
            return Err(fault::label_out_of_range([if least < 0 { least } else { most }, total, 0]));
        }

        let (entries, spare) = scratch.as_chunks_mut().0.split_at_mut(labels.len());
        for ((entry, &label), position) in entries.iter_mut().zip(labels).zip(0..) {
            *entry = [label.into() as u64, position];
        }
        let (entries, spare) = radix_sort(entries, spare, most as u64);

        let positives = spare.as_flattened_mut();
        let mut own_count = 0;
        let (mut start, mut offset, mut rest) = (0, 0, &mut *entries);
        for (rank, header) in headers.iter().enumerate() {
            let end = start + header.num_classes as u64;
            let (inside, beyond) = rest.split_at_mut(rest.partition_point(|entry| entry[0] < end));
            let (mut count, mut previous) = (0, u64::MAX);
            for [label, _] in inside {
                count += usize::from(*label != previous);
                previous = std::mem::replace(label, offset + count as u64 - 1);
                if rank == shard.rank {
                    (positives[count - 1], own_count) = (previous - start, count);
                }
            }
            (start, offset, rest) = (end, offset + count.max(shard.num_samples) as u64, beyond);
        }
        Ok(Self { positives: &positives[..own_count], remapped: entries })
    }

    /// Writes the remapped labels, and fills `sampled` with the positives and then negatives.
    pub(crate) fn draw<T: Label>(
        &self,
        level: Level,
        key: u64,
        num_classes: u64,
        remapped: &mut [T],
        sampled: &mut [T],
    ) {
        for &[value, position] in self.remapped {
            remapped[position as usize] = T::narrow(value);
        }
        let (front, negatives) = sampled.split_at_mut(self.positives.len());
        front.iter_mut().zip(self.positives).for_each(|(class, &positive)| *class = T::narrow(positive));
        if negatives.is_empty() {
            return;
        }
        // SAFETY: the processor has that level.
        with_isa!(level.min(Level::detect()), I => unsafe {
            I::enable(#[inline(always)] || draw_negatives(key, num_classes, self.positives, negatives));
        });
    }
}

/// The negatives are the first values of a permutation of `0..free`, where `free` counts the
/// classes that are not positive. The i-th positive stands there for the i-th free class from the
/// top. The inverse permutation finds the positives, so no sample has to be looked up.
#[inline(always)]
fn draw_negatives<T: Label>(key: u64, num_classes: u64, positives: &[u64], negatives: &mut [T]) {
    let free = num_classes - positives.len() as u64;
    let permutation = Permutation::new(key, free);
    permutation.first_images(negatives);

    let (below, above) = positives.split_at(positives.partition_point(|&class| class < free));
    let mut taken = above.iter().rev().peekable();
    let mut substitutes = (free..num_classes).rev().filter(|class| taken.next_if_eq(&class).is_none());
    for block in below.chunks(BLOCK) {
        let indices = &mut [0; BLOCK][..block.len()];
        permutation.inverse_images(block, indices);
        for (&index, substitute) in indices.iter().zip(&mut substitutes) {
            if let Some(negative) = negatives.get_mut(index as usize) {
                *negative = T::narrow(substitute);
            }
        }
    }
}

/// Checks that the ranks agree, and adds their shards up.
fn count_classes(shard: &Shard, headers: &[Header]) -> Result<i64> {
    let first = headers[0];
    for (header, rank) in headers.iter().zip(0..) {
        if header.num_samples != first.num_samples {
            return Err(fault::samples_differ([rank, first.num_samples, header.num_samples]));
        } else if header.batch != first.batch {
            return Err(fault::batches_differ([rank, first.batch, header.batch]));
        } else if header.digest != first.digest {
            return Err(fault::labels_differ([rank, 0, 0]));
        } else if !(shard.num_samples as i64..=Shard::MOST_CLASSES as i64).contains(&header.num_classes)
            || rank == shard.rank as i64 && header.num_classes != shard.num_classes as i64
        {
            return Err(fault::bad_header([rank, header.num_classes, 0]));
        }
    }
    Ok(headers.iter().map(|header| header.num_classes).sum())
}

/// Sorts by label, none of which is above `most`. Returns the sorted buffer, then the other.
fn radix_sort<'a>(
    mut entries: &'a mut [Entry],
    mut spare: &'a mut [Entry],
    most: u64,
) -> (&'a mut [Entry], &'a mut [Entry]) {
    for shift in (0..u64::BITS - most.leading_zeros()).step_by(8) {
        let digit = |entry: &Entry| usize::from((entry[0] >> shift) as u8);
        let mut slots = [0; 256];
        entries.iter().for_each(|entry| slots[digit(entry)] += 1);
        slots.iter_mut().fold(0, |first, slot| first + std::mem::replace(slot, first));
        for entry in &*entries {
            let slot = &mut slots[digit(entry)];
            spare[*slot] = *entry;
            *slot += 1;
        }
        std::mem::swap(&mut entries, &mut spare);
    }
    (entries, spare)
}
