//! Paddle 2's `.pdmodel`: one `ProgramDesc` message, whose block 0 is the main one.

use std::collections::{BTreeMap, HashMap};

use prost::Message;
use prost::bytes::Bytes;

use super::limits::{self, NameBudget};
use super::proto::{self, Census, damaged};
use crate::error::{Result, error};
use crate::graph::program::{Program, Variable};
use crate::ops::{Attr, NO_VARIABLE, OpDesc};
use crate::tensor::{DType, Shape, TensorSpec};

pub(super) fn parse(bytes: Vec<u8>) -> Result<Program> {
    Census::check_limits(&bytes)?;
    let blocks = proto::ProgramDesc::decode(Bytes::from(bytes)).map_err(damaged)?.blocks;
    if blocks.is_empty() {
        return Err(damaged("it has no block"));
    }
    let mut reader = Reader { blocks, ..Reader::default() };
    let ops = reader.block(0)?;
    Ok(Program { fetch: fetched(&ops), ops, variables: reader.variables, ..Program::new() })
}

/// Puts each block into the operators that control it, and all blocks' variables into one table.
#[derive(Default)]
struct Reader {
    blocks: Vec<proto::BlockDesc>,
    variables: BTreeMap<String, Variable>,
    /// The blocks being read, outermost first.
    open: Vec<usize>,
    /// By block, new names for its variables that another block declares differently.
    renamed: HashMap<usize, HashMap<String, String>>,
    /// Several operators may control one block, and each gets a copy.
    operators: usize,
    budget: NameBudget,
}

impl Reader {
    fn block(&mut self, index: usize) -> Result<Vec<OpDesc>> {
        if self.open.contains(&index) {
            return Err(damaged(format!("block {index} is inside itself")));
        }
        limits::check_block_depth(self.open.len())?;
        let block = self.blocks.get_mut(index).ok_or_else(|| damaged(format!("block {index} is missing")))?;
        let ops = if index == 0 {
            std::mem::take(&mut block.ops)
        } else {
            self.budget
                .spend_bytes(size_of::<Vec<OpDesc>>() + block.ops.iter().map(copied_bytes).sum::<usize>())?;
            block.ops.clone()
        };
        for var in std::mem::take(&mut block.vars) {
            self.declare(index, var)?;
        }
        self.operators += ops.len();
        limits::check_operators(self.operators)?;
        self.open.push(index);
        let operator =
            |(index, op)| self.operator(op).map_err(|error| error.within(format_args!("operator {index}")));
        let ops = ops.into_iter().enumerate().map(operator).collect();
        self.open.pop();
        ops
    }

    fn declare(&mut self, block: usize, var: proto::VarDesc) -> Result<()> {
        let variable =
            variable(&var).map_err(|error| error.within(format_args!("variable `{}`", var.name)))?;
        let mut name = var.name;
        if block > 0 && self.variables.get(&name).is_some_and(|other| *other != variable) {
            let own = format!("{name}@block{block}");
            self.renamed.entry(block).or_default().insert(std::mem::replace(&mut name, own.clone()), own);
        }
        self.variables.insert(name, variable);
        Ok(())
    }

    fn operator(&mut self, op: proto::OpDesc) -> Result<OpDesc> {
        if op.name.is_empty() {
            return Err(damaged("it has no type"));
        }
        let (attrs, blocks) = attributes(&op.attrs)?;
        // Paddle writes -1 for a block that an operator does without.
        let blocks = blocks.into_iter().filter_map(|index| usize::try_from(index).ok());
        let mut desc = OpDesc {
            inputs: if op.name == "feed" { BTreeMap::new() } else { slots(op.inputs) },
            outputs: if op.name == "fetch" { BTreeMap::new() } else { slots(op.outputs) },
            attrs,
            blocks: blocks.map(|index| self.block(index)).collect::<Result<_>>()?,
            from_paddle: true,
            ..OpDesc::new(op.name)
        };
        for renamed in self.open.iter().rev().filter_map(|block| self.renamed.get(block)) {
            for name in desc.inputs.values_mut().chain(desc.outputs.values_mut()).flatten() {
                if let Some(own) = renamed.get(name) {
                    name.clone_from(own);
                }
            }
        }
        Ok(desc)
    }
}

/// About what a copy of an operator holds.
fn copied_bytes(op: &proto::OpDesc) -> usize {
    let slots = op.inputs.iter().chain(&op.outputs);
    let names = slots.map(|slot| 1 + slot.variables.len()).sum::<usize>() + op.attrs.len();
    op.encoded_len() + size_of::<String>() * names
}

fn variable(var: &proto::VarDesc) -> Result<Variable> {
    // Paddle calls its holders persistable too, but they have no value to keep.
    let Some(tensor) = var.kind.as_ref().and_then(|kind| kind.dense.as_ref()?.tensor.as_ref()) else {
        return Ok(Variable::default());
    };
    // Paddle multiplies an unknown size like any other, so that 50 rows for each of -1 are -50.
    let dims: Vec<_> = tensor.dims.iter().map(|&dim| dim.max(-1)).collect();
    let spec = |dtype| Shape::from_signed(&dims).map(|shape| TensorSpec::new(dtype, shape));
    let spec = DType::from_paddle(tensor.data_type).ok().map(spec).transpose()?;
    Ok(Variable { spec, persistable: var.persistable })
}

fn slots(slots: Vec<proto::Slot>) -> BTreeMap<String, Vec<String>> {
    // In a list, the placeholders keep the others in their positions.
    let filled = |slot: proto::Slot| {
        slot.variables.iter().any(|name| name != NO_VARIABLE).then_some((slot.name, slot.variables))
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
