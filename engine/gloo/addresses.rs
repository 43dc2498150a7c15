//! A rank's addresses, one for each peer, as one value in the store.
//!
//! They are long and differ in little but the port, and a ring has one for each pair of ranks. So
//! each is written as its length, a count, and that many changes to the one before: index and byte.

use super::bridge::ADDRESS_BYTES;

pub(super) fn pack(addresses: &[Vec<u8>]) -> Vec<u8> {
    let (mut packed, mut current) = (Vec::new(), [0; ADDRESS_BYTES]);
    for address in addresses {
        let changed = (0..address.len()).filter(|&index| address[index] != current[index]);
        packed.extend([address.len() as u8, changed.clone().count() as u8]);
        packed.extend(changed.flat_map(|index| [index as u8, address[index]]));
        current[..address.len()].copy_from_slice(address);
    }
    packed
}

pub(super) fn unpack(packed: &[u8], wanted: usize) -> Option<Vec<u8>> {
    let (mut pairs, mut current, mut length) = (packed.as_chunks().0.iter(), [0; ADDRESS_BYTES], 0);
    for _ in 0..=wanted {
        let changes;
        [length, changes] = *pairs.next()?;
        for &[index, byte] in pairs.by_ref().take(changes.into()) {
            *current.get_mut(usize::from(index))? = byte;
        }
    }
    current.get(..length.into()).map(<[u8]>::to_vec)
}
