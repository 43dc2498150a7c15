//! The operators of a program that we cannot run: which may be taken on trust, and which are mistakes.

use std::collections::BTreeMap;

use super::Program;
use crate::error::{Result, error, list};
use crate::ops::{Attr, OpDesc, Registry};

/// Whether an operator has a ring to communicate on.
pub(super) fn names_a_ring(desc: &OpDesc) -> bool {
    matches!(desc.attrs.get("ring_id"), Some(Attr::Int(0..)))
}

/// Paddle's own files may use a local operator in ways that we do not implement. In a hand-written
/// file, that is a mistake.
pub(super) fn may_be_opaque(desc: &OpDesc, registry: &Registry) -> bool {
    match registry.get(&desc.name) {
        Some(def) => desc.from_paddle && def.attrs.iter().all(|attr| attr.name != "ring_id"),
        None => !desc.name.starts_with("c_") && (desc.from_paddle || !seems_to_communicate(desc)),
    }
}

fn seems_to_communicate(desc: &OpDesc) -> bool {
    const COLLECTIVES: [&str; 5] = ["allreduce", "allgather", "alltoall", "reducescatter", "barrier"];
    let letters = desc.name.to_lowercase().replace(['_', '-', ' '], "");
    names_a_ring(desc) || COLLECTIVES.iter().any(|name| letters.contains(name))
}

impl Program {
    /// Lists, in one error, every operator type that `registry` lacks.
    pub(crate) fn check_supported(&self, registry: &Registry) -> Result<()> {
        const SHOWN: usize = 100;
        self.check_nothing_is_lost()?;
        let mut unknown = BTreeMap::new();
        for (index, desc) in
            self.ops.iter().enumerate().filter(|(_, desc)| registry.get(&desc.name).is_none())
        {
            unknown.entry(desc.name.as_str()).or_insert((index, desc.line));
        }
        let first_use = |(index, line): (usize, Option<usize>)| {
            line.map_or(format!("op {index}"), |line| format!("line {line}"))
        };
        match (unknown.len(), unknown.first_key_value()) {
            (_, None) => Ok(()),
            (1, Some((name, &place))) => Err(registry.unknown(name).within(first_use(place))),
            (count, _) => {
                let types = list(
                    unknown
                        .iter()
                        .take(SHOWN)
                        .map(|(name, &place)| format!("`{name}` ({})", first_use(place))),
                );
                Err(error!(
                    Unavailable,
                    "{count} unknown operators: {types}{}",
                    if count > SHOWN { ", ..." } else { "" }
                ))
            }
        }
    }
}
