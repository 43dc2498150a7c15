//! The operators of a program that we cannot run: which may be taken on trust, and which are mistakes.

use std::collections::BTreeMap;

use super::Program;
use crate::error::{Result, ensure, error, list};
use crate::ops::{Attr, OpDef, OpDesc, Registry};

/// Paddle's local operators whose names, or whose gradients' names, are close to a collective's.
const LOCAL: &[&str] = &[
    "broadcast_p",
    "broadcast_tensors",
    "broadcast_to",
    "concat",
    "graph_send_recv",
    "graph_send_ue_recv",
    "graph_send_uv",
    "identity",
    "reduce_amax",
    "reduce_amin",
    "reduce_max",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "reduce_sum_p",
    "scatter",
    "send_u_recv",
    "send_ue_recv",
    "send_uv",
    "softmax_with_cross_entropy",
    "split",
];

/// Paddle's operators that communicate without a `ring_id`.
const RINGLESS: &[&str] = &[
    "allreduce",
    "distributed_fused_lamb",
    "distributed_lookup_table",
    "distributed_push_sparse",
    "fetch_barrier",
    "recv",
    "send",
    "send_and_recv",
    "send_barrier",
    "sparse_sync_batch_norm",
    "sync_batch_norm",
];

const CONTROL_FLOW: [&str; 5] = ["conditional_block", "if", "pylayer", "recurrent", "while"];

/// An operator's name, without the marks of a gradient and of PIR's in-place form.
fn family(desc: &OpDesc) -> &str {
    desc.name.trim_start_matches("pd_op.").trim_end_matches('_').trim_end_matches("_grad")
}

fn names_a_ring(desc: &OpDesc) -> bool {
    let is_ring = |id: &Attr| matches!(id, Attr::Int(0..));
    ["ring_id", "ring_ids"].iter().filter_map(|name| desc.attrs.get(*name)).any(|ids| match ids {
        Attr::List(ids) => ids.iter().any(is_ring),
        id => is_ring(id),
    })
}

/// Why an operator that we cannot run may make calls that the verifier does not see.
pub(super) fn hidden_calls(desc: &OpDesc) -> Option<&'static str> {
    if names_a_ring(desc) {
        Some("it has a ring, but its calls are not known")
    } else if RINGLESS.contains(&family(desc)) {
        Some("it communicates, but its calls are not known")
    } else {
        CONTROL_FLOW.contains(&family(desc)).then_some("the file does not have its blocks")
    }
}

pub(super) fn has_ring(def: &OpDef) -> bool {
    def.attrs.iter().any(|attr| attr.name == "ring_id")
}

/// A local operator may be used in ways that we do not implement. In a hand-written file that is a
/// mistake, unless Paddle's operator is known to have other forms.
pub(super) fn may_be_opaque(desc: &OpDesc, registry: &Registry) -> bool {
    match registry.get(&desc.name) {
        Some(def) => (desc.from_paddle || def.has_other_forms) && !has_ring(def),
        None if desc.name.starts_with("c_") => false,
        None if desc.from_paddle && RINGLESS.contains(&family(desc)) => true,
        // Paddle has many more operators with a ring than we do.
        None if desc.from_paddle && names_a_ring(desc) => !is_misspelt(desc, registry),
        None if desc.from_paddle => !is_misspelt(desc, registry) && !has_a_calls_name(desc),
        None => !is_misspelt(desc, registry) && !has_a_calls_name(desc) && !has_a_calls_attributes(desc),
    }
}

/// A name in lower case, without what separates its words.
fn letters(name: &str) -> String {
    name.chars().filter(|char| char.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Whether an unknown operator's name is a slip or two away from that of one with a ring.
fn is_misspelt(desc: &OpDesc, registry: &Registry) -> bool {
    /// From this length on, a name is still recognised after two slips.
    const LONG_NAME: usize = 8;
    let written = letters(&desc.name);
    let is_near = |def: &OpDef| {
        let length = def.name.bytes().filter(|&byte| byte != b'_').count();
        let slips = if length < LONG_NAME { 1 } else { 2 };
        length.abs_diff(written.len()) <= slips
            && has_ring(def)
            && strsim::osa_distance(&written, &letters(def.name)) <= slips
    };
    !LOCAL.contains(&family(desc)) && registry.iter().any(is_near)
}

fn has_a_calls_name(desc: &OpDesc) -> bool {
    const COLLECTIVES: [&str; 7] =
        ["allreduce", "allgather", "alltoall", "reducescatter", "barrier", "broadcast", "bcast"];
    const TRANSFERS: [&str; 7] = ["send", "isend", "recv", "irecv", "rcv", "receive", "recieve"];
    let (written, lower) = (letters(&desc.name), desc.name.to_lowercase());
    let mut words = lower.split(|char: char| !char.is_alphabetic());
    let has_the_name =
        COLLECTIVES.iter().any(|name| written.contains(name)) || words.any(|word| TRANSFERS.contains(&word));
    has_the_name && !LOCAL.contains(&family(desc))
}

fn has_a_calls_attributes(desc: &OpDesc) -> bool {
    names_a_ring(desc) || ["peer", "root", "root_id"].iter().any(|name| desc.attrs.contains_key(*name))
}

impl Program {
    /// Lists, in one error, every operator type that `registry` lacks, those in blocks too.
    pub(crate) fn check_supported(&self, registry: &Registry) -> Result<()> {
        const SHOWN: usize = 100;
        self.check_nothing_is_lost()?;
        let mut unknown = BTreeMap::new();
        for (index, outermost) in self.ops.iter().enumerate() {
            if registry.get(&outermost.name).is_some() {
                ensure!(outermost.blocks.is_empty(), "op {index} ({}): it takes no block", outermost.name);
                continue;
            }
            let nested = OpDesc::with_nested(std::slice::from_ref(outermost));
            for desc in nested.filter(|desc| registry.get(&desc.name).is_none()) {
                unknown.entry(desc.name.as_str()).or_insert((index, desc.line));
            }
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
