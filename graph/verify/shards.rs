//! The shards of an embedding table. `c_embedding` has no ring, so they meet in the call that sums its results.

use std::collections::HashMap;

use crate::error::{Result, error};
use crate::graph::lower::Step;
use crate::graph::shapes::Value;
use crate::ops::{Attr, OpDesc};

/// Operators whose result is still a rank's part of a sum, if an operand is.
const LINEAR: [&str; 14] = [
    "assign",
    "c_identity",
    "c_sync_calc_stream",
    "c_wait_compute",
    "cast",
    "depend",
    "dropout",
    "elementwise_add",
    "reduce_sum",
    "reshape2",
    "scale",
    "squeeze2",
    "transpose2",
    "unsqueeze2",
];

/// The ids that one rank has rows for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shard {
    pub(super) start: i64,
    /// Absent if the table's size is not known.
    pub(super) end: Option<i64>,
    /// The rows of the whole table, if the operator states them.
    vocab_size: Option<i64>,
}

impl std::fmt::Display for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "c_embedding of ids from {}", self.start)?;
        self.end.map_or(Ok(()), |end| write!(f, " to {}", end - 1))?;
        self.vocab_size.map_or(Ok(()), |size| write!(f, ", with vocab_size {size}"))
    }
}

/// Follows one rank's lookups to its calls.
#[derive(Default)]
pub(super) struct Lookups {
    /// By variable.
    results: HashMap<usize, Shard>,
    /// For each table, the `start_index` of its lookups.
    starts: HashMap<usize, Vec<i64>>,
}

impl Lookups {
    /// The shard that the step's first input comes from.
    pub(super) fn of_input(&self, step: &Step) -> Option<Shard> {
        self.results.get(&(*step.inputs.first()?)?).copied()
    }

    pub(super) fn step(&mut self, step: &Step, desc: &OpDesc, values: &[Value]) -> Result<()> {
        let name = step.op.as_ref().map_or("", |op| op.def.name);
        if self.starts.is_empty() && name != "c_embedding" {
            return Ok(());
        }
        let int = |name| if let Some(&Attr::Int(value)) = desc.attrs.get(name) { Some(value) } else { None };
        let mut inputs = step.inputs.iter().flatten().copied();
        let shard = match (name, inputs.clone().next()) {
            ("c_embedding", Some(table)) => {
                let (start, Value { spec, trusted }) = (int("start_index").unwrap_or(0), values[table]);
                let starts = self.starts.entry(table).or_default();
                starts.extend((starts.last() != Some(&start)).then_some(start));
                let rows = spec.shape.dims().first().filter(|_| trusted && spec.shape.is_known());
                let end = rows.map(|&rows| start.saturating_add(rows as i64));
                let vocab_size = int("vocab_size").filter(|&size| size >= 0);
                let is_whole = start == 0 && end.is_some() && end == vocab_size;
                (!is_whole).then_some(Shard { start, end, vocab_size })
            }
            ("c_embedding_grad", Some(table)) => {
                let start = int("start_index").unwrap_or(0);
                if let Some(starts) = self.starts.get(&table).filter(|starts| !starts.contains(&start)) {
                    let forward = starts[0];
                    return Err(error!(
                        Invalid,
                        "attribute `start_index` is {start}, but {forward} in this table's c_embedding"
                    ));
                }
                None
            }
            _ if LINEAR.contains(&name) => inputs.find_map(|input| self.results.get(&input).copied()),
            _ => None,
        };
        step.outputs.iter().flatten().for_each(|output| _ = self.results.remove(output));
        self.results.extend(step.outputs.first().copied().flatten().zip(shard));
        Ok(())
    }
}

/// What keeps shards from making one table, worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Defect {
    Overlap,
    Gap,
    /// The lowest shard starts after id 0, or the highest ends before `vocab_size`.
    MissingEnd,
    UnknownSize,
}

/// The worst defect among these shards, with the owners of the two that have it.
pub(super) fn worst_defect<T: Copy>(mut shards: Vec<(Shard, T)>) -> Option<(Defect, [T; 2])> {
    shards.retain(|(shard, _)| shard.end != Some(shard.start));
    shards.sort_by_key(|(shard, _)| shard.start);
    let defects = shards.iter().zip(shards.iter().skip(1)).filter_map(|(&(low, one), &(high, other))| {
        let defect = match low.end {
            _ if low.start == high.start => Defect::Overlap,
            Some(end) if end > high.start => Defect::Overlap,
            Some(end) if end < high.start => Defect::Gap,
            Some(_) => return None,
            None => Defect::UnknownSize,
        };
        Some((defect, [one, other]))
    });
    let [(lowest, first), .., (highest, last)] = shards[..] else { return None };
    let ends_early = highest.end.zip(highest.vocab_size).is_some_and(|(end, size)| end < size);
    let missing_end = (lowest.start > 0 || ends_early).then_some((Defect::MissingEnd, [first, last]));
    defects.chain(missing_end).min_by_key(|(defect, _)| *defect)
}
