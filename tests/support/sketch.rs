//! A short notation for programs, with a statement on each line or between semicolons.
//!
//! ```text
//! input x float32 [-1,4]          also `parameter`
//! ring 1 [[0,1],[2,3]]
//! y = elementwise_add x Y:b axis=1    an unnamed slot is X or Out
//! if Cond:go {; ...; } {; ...; }      an operator with blocks
//! ```

use ringops::{Attr, OpDesc, Program, Shape, TensorSpec};
use serde_json::Value;

pub fn sketch(text: &str) -> Program {
    let mut program = Program::new();
    // The operators whose blocks are open, each with its last block so far.
    let mut open = Vec::<(OpDesc, Vec<OpDesc>)>::new();
    for statement in text.split(['\n', ';']) {
        let mut finished = None;
        match &statement.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            ["input", name, dtype, dims] => _ = program.declare_input(*name, spec(dtype, dims)),
            ["parameter", name, dtype, dims] => _ = program.declare_parameter(*name, spec(dtype, dims)),
            ["ring", id, groups] => {
                program.declare_ring(id.parse().unwrap(), serde_json::from_str(groups).unwrap());
            }
            ["}", "{"] => {
                let (op, block) = open.pop().unwrap();
                open.push((op.block(block), Vec::new()));
            }
            ["}"] => finished = open.pop().map(|(op, block)| op.block(block)),
            [words @ .., "{"] => open.push((operator(words), Vec::new())),
            words => finished = Some(operator(words)),
        }
        match (finished, open.last_mut()) {
            (Some(op), Some((_, block))) => block.push(op),
            (Some(op), None) => _ = program.push(op),
            (None, _) => {}
        }
    }
    program
}

pub fn spec(dtype: &str, dims: &str) -> TensorSpec {
    let dims: Vec<i64> = serde_json::from_str(dims).unwrap();
    let dims: Vec<_> = dims.into_iter().map(|dim| dim.try_into().unwrap_or(Shape::UNKNOWN)).collect();
    TensorSpec::new(dtype.parse().unwrap(), Shape::new(&dims).unwrap())
}

fn operator(words: &[&str]) -> OpDesc {
    let start = words.iter().position(|&word| word == "=").map_or(0, |at| at + 1);
    let mut op = OpDesc::new(words[start]);
    for word in &words[..start.saturating_sub(1)] {
        let (slot, variable) = word.split_once(':').unwrap_or(("Out", word));
        op = op.output(slot, variable);
    }
    for word in &words[start + 1..] {
        let (slot, variable) = word.split_once(':').unwrap_or(("X", word));
        op = match word.split_once('=') {
            Some((name, value)) => op.attr(name, serde_json::from_str(value).map_or(value.into(), attr)),
            None => op.input(slot, variable),
        };
    }
    op
}

fn attr(value: Value) -> Attr {
    match value {
        Value::Bool(flag) => flag.into(),
        Value::Array(items) => Attr::List(items.into_iter().map(attr).collect()),
        Value::String(text) => text.into(),
        number => number.as_i64().map_or_else(|| number.as_f64().unwrap().into(), Attr::Int),
    }
}
