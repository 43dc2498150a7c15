//! Paddle 2's `.pdmodel`: one `ProgramDesc` message, of which block 0 runs.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use prost::bytes::Bytes;

use super::limits::NameBudget;
use super::proto::{self, Census, damaged};
use crate::error::{Result, error};
use crate::graph::program::{Program, Variable};
use crate::ops::{Attr, OpDesc};
use crate::tensor::DType;

pub(super) fn parse(bytes: Vec<u8>) -> Result<Program> {
    Census::check_limits(&bytes)?;
    let mut blocks = proto::ProgramDesc::decode(Bytes::from(bytes)).map_err(damaged)?.blocks;
    let main = std::mem::take(blocks.first_mut().ok_or_else(|| damaged("it has no block"))?);
    let mut program = Program::new();
    for var in main.vars {
        let variable =
            variable(&var).map_err(|error| error.within(format_args!("variable `{}`", var.name)))?;
        program.variables.insert(var.name, variable);
    }
    let mut sub_blocks = SubBlocks::new(blocks)?;
    for (index, op) in main.ops.into_iter().enumerate() {
        let op =
            operator(op, &mut sub_blocks).map_err(|error| error.within(format_args!("operator {index}")))?;
        program.ops.push(op);
    }
    program.fetch = fetched(&program.ops);
    Ok(program)
}

fn variable(var: &proto::VarDesc) -> Result<Variable> {
    // Paddle calls its holders persistable too, but they have no value to keep.
    let Some(tensor) = var.kind.as_ref().and_then(|kind| kind.dense.as_ref()?.tensor.as_ref()) else {
        return Ok(Variable::default());
    };
    let spec = DType::from_paddle(tensor.data_type).is_ok().then(|| tensor.spec()).transpose()?;
    Ok(Variable { spec, persistable: var.persistable })
}

fn operator(op: proto::OpDesc, sub_blocks: &mut SubBlocks) -> Result<OpDesc> {
    if op.name.is_empty() {
        return Err(damaged("it has no type"));
    }
    let (attrs, blocks) = attributes(&op.attrs)?;
    Ok(OpDesc {
        inputs: if op.name == "feed" { BTreeMap::new() } else { slots(op.inputs) },
        outputs: if op.name == "fetch" { BTreeMap::new() } else { slots(op.outputs) },
        attrs,
        nested: sub_blocks.types_within(blocks)?,
        from_paddle: true,
        ..OpDesc::new(op.name)
    })
}

fn slots(slots: Vec<proto::Slot>) -> BTreeMap<String, Vec<String>> {
    /// Stands for a gradient that nothing needs.
    const NO_VARIABLE: &str = "@EMPTY@";
    let filled = |mut slot: proto::Slot| {
        slot.variables.retain(|name| name != NO_VARIABLE);
        (!slot.variables.is_empty()).then_some((slot.name, slot.variables))
    };
    slots.into_iter().filter_map(filled).collect()
}

/// An operator's attributes, less the bookkeeping, and the blocks that it controls.
fn attributes(encoded: &[Bytes]) -> Result<(BTreeMap<String, Attr>, Vec<i32>)> {
    let (mut attrs, mut blocks) = (BTreeMap::new(), Vec::new());
    for bytes in encoded {
        let name = proto::AttrName::decode(&bytes[..]).map_err(damaged)?.name;
        if name.starts_with("op_") || name == "with_quant_attr" {
            continue;
        }
        let attr = proto::Attr::decode(bytes.clone()).map_err(damaged)?;
        let value =
            value(attr, &mut blocks).map_err(|error| error.within(format_args!("attribute `{name}`")))?;
        attrs.extend(value.map(|value| (name, value)));
    }
    Ok((attrs, blocks))
}

/// Blocks go to `blocks` instead, and complex numbers have no value here.
fn value(attr: proto::Attr, blocks: &mut Vec<i32>) -> Result<Option<Attr>> {
    let scalar = |scalar: proto::Scalar| match scalar.kind {
        1 => Some(Attr::Bool(scalar.bool)),
        2 => Some(Attr::Int(scalar.long)),
        3 => Some(Attr::Float(scalar.double)),
        _ => None,
    };
    Ok(match attr.kind {
        0 => Some(attr.int.into()),
        1 => Some(f64::from(attr.float).into()),
        2 => Some(String::from_utf8_lossy(&attr.string).into_owned().into()),
        3 => Some(attr.ints.into()),
        4 => Some(Attr::List(attr.floats.into_iter().map(|value| f64::from(value).into()).collect())),
        5 => Some(attr.strings.into()),
        6 => Some(attr.bool.into()),
        7 => Some(attr.bools.into()),
        8 => {
            blocks.push(attr.block);
            None
        }
        9 => Some(attr.long.into()),
        10 => {
            blocks.extend(attr.blocks);
            None
        }
        11 => Some(attr.longs.into()),
        12 => Some(attr.doubles.into()),
        13 => Some(attr.variable.into()),
        14 => Some(attr.variables.into()),
        15 => Some(attr.double.into()),
        16 => attr.scalar.and_then(scalar),
        17 => attr.scalars.into_iter().map(scalar).collect::<Option<_>>().map(Attr::List),
        kind => return Err(error!(Invalid, "unknown attribute type {kind}")),
    })
}

fn fetched(ops: &[OpDesc]) -> Vec<String> {
    let mut fetches: Vec<_> = ops.iter().filter(|op| op.name == "fetch").collect();
    fetches.sort_by_key(|op| if let Some(&Attr::Int(column)) = op.attrs.get("col") { column } else { 0 });
    fetches.into_iter().flat_map(|op| op.inputs.values().flatten().cloned()).collect()
}

/// The blocks that control flow runs.
struct SubBlocks {
    /// For each block, its operator types and the blocks that they control.
    blocks: Vec<(BTreeSet<String>, Vec<i32>)>,
    budget: NameBudget,
}

impl SubBlocks {
    fn new(blocks: Vec<proto::BlockDesc>) -> Result<Self> {
        let outline = |block: proto::BlockDesc| {
            let (mut types, mut children) = (BTreeSet::new(), Vec::new());
            for op in block.ops {
                children.extend(attributes(&op.attrs)?.1);
                types.insert(op.name);
            }
            Ok((types, children))
        };
        Ok(Self {
            blocks: blocks.into_iter().map(outline).collect::<Result<_>>()?,
            budget: NameBudget::default(),
        })
    }

    /// The distinct operator types in these blocks, at any depth.
    fn types_within(&mut self, mut pending: Vec<i32>) -> Result<Vec<String>> {
        let (mut seen, mut found) = (BTreeSet::new(), BTreeSet::new());
        while let Some(index) = pending.pop() {
            self.budget.spend("")?;
            // Paddle writes -1 for a block that an operator does without.
            if index < 0 || !seen.insert(index) {
                continue;
            }
            let block = self.blocks.get(index as usize);
            let (types, children) = block.ok_or_else(|| damaged(format!("block {index} is missing")))?;
            types.iter().try_for_each(|name| self.budget.spend(name))?;
            found.extend(types);
            pending.extend(children);
        }
        Ok(found.into_iter().cloned().collect())
    }
}
