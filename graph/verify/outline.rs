//! A program's operators as flat bytes. Comparing the operators themselves follows a dozen pointers
//! for each, and is several times slower once two programs outgrow the cache.

use std::hash::{Hash, Hasher};

use crate::ops::{Attr, OpDesc};

pub(super) struct Outline {
    /// All but the attributes.
    structure: Bytes,
    attrs: Bytes,
    /// Where each operator's attributes start, and where the last one's end.
    bounds: Vec<usize>,
}

impl Outline {
    /// Of operators without blocks.
    pub(super) fn new(ops: &[OpDesc]) -> Self {
        let mut outline = Self { structure: Bytes::default(), attrs: Bytes::default(), bounds: vec![0] };
        for OpDesc { name, inputs, outputs, attrs, from_paddle, line, blocks: _, position } in ops {
            (name, inputs, outputs, from_paddle, line, position).hash(&mut outline.structure);
            for (name, value) in attrs {
                name.hash(&mut outline.attrs);
                write(value, &mut outline.attrs);
            }
            outline.bounds.push(outline.attrs.0.len());
        }
        outline
    }

    /// The operators whose attributes differ in `other`, if nothing else does.
    pub(super) fn changed_in(&self, other: &Self) -> Option<impl Iterator<Item = usize>> {
        let changed = (0..self.bounds.len() - 1).filter(|&op| self.attrs_of(op) != other.attrs_of(op));
        (self.structure.0 == other.structure.0).then_some(changed)
    }

    fn attrs_of(&self, op: usize) -> &[u8] {
        &self.attrs.0[self.bounds[op]..self.bounds[op + 1]]
    }
}

fn write(value: &Attr, bytes: &mut Bytes) {
    match value {
        Attr::Bool(value) => (0_u8, value).hash(bytes),
        Attr::Int(value) => (1_u8, value).hash(bytes),
        Attr::Float(value) => (2_u8, value.to_bits()).hash(bytes),
        Attr::Str(value) => (3_u8, value).hash(bytes),
        Attr::List(items) => {
            (4_u8, items.len()).hash(bytes);
            items.iter().for_each(|item| write(item, bytes));
        }
    }
}

/// Keeps all that [`Hash`] writes, which is prefix-free, so that only equal values give equal bytes.
#[derive(Default)]
struct Bytes(Vec<u8>);

impl Hasher for Bytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}
