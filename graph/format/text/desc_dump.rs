//! `str(program)` of a `ProgramDesc`, from Paddle 1.8 on: a line for each variable and operator.
//!
//! ```text
//! { // block 0
//!     persist var x : LOD_TENSOR.shape(4,).dtype(float32).stop_gradient(True)
//!
//!     {Out=['x']} = c_allreduce_sum(inputs={X=['x']}, op_device = , ring_id = 0)
//! }
//! ```

use std::collections::{HashMap, HashSet};

use super::cursor::{Cursor, unescape, unexpected};
use super::schema::{self, Writer};
use crate::error::{Result, ensure, error};

pub(super) const HEADER: &str = "{ // block";
const INPUTS: &str = "(inputs={";

pub(super) fn is_operator(line: &str) -> bool {
    line.contains(INPUTS)
}

/// Operators refer to a block by its place, and a second block 0 belongs to another program.
pub(super) fn check_block_index(stated: i64, place: i64) -> Result<()> {
    ensure!(stated != 0 || place == 0, "a second program starts here; give each a file of its own");
    ensure!(stated == place, "expected block {place}, found block {stated}");
    Ok(())
}

/// The wire form, and the lines of the main block's operators.
pub(super) fn encode(cursor: &mut Cursor) -> Result<(Vec<u8>, Vec<usize>)> {
    let (mut program, mut lines) = (Writer::new(schema::PROGRAM), Vec::new());
    // Before Paddle 2.6, no header names the parent. It is the block that runs this one.
    let (mut index, mut parents) = (0, HashMap::new());
    while cursor.eat(HEADER) {
        let mut block = header(cursor.line(), index, parents.get(&index).copied())?;
        while !cursor.eat("}") {
            if cursor.at_end() {
                return Err(cursor.unexpected(&format!("the `}}` of block {index}")));
            }
            let number = cursor.line_number();
            let line = statement(cursor);
            if is_operator(line) {
                let mut controlled = Vec::new();
                block.bytes("ops", operator(line, &mut controlled)?);
                parents.extend(controlled.into_iter().map(|child| (child, index)));
                lines.extend((index == 0).then_some(number));
            } else {
                block.bytes("vars", variable(line)?);
            }
        }
        program.bytes("blocks", block);
        index += 1;
    }
    Ok((program.bytes, lines))
}

/// After [`HEADER`] comes ` 1`, or `_idx:1  parent_idx:0  forward_idx:-1  backward_idx:-1`.
fn header(line: &str, index: i64, parent: Option<i64>) -> Result<Writer> {
    let number = |word: &str| word.rsplit(':').next()?.parse().ok();
    let numbers: Option<Vec<i64>> = line.split_whitespace().map(number).collect();
    let Some([stated, others @ ..]) = numbers.as_deref() else {
        return Err(unexpected("the block's number", line));
    };
    check_block_index(*stated, index)?;
    let mut block = Writer::new(schema::BLOCK);
    block.int("idx", index).int("parent_idx", others.first().copied().or(parent).unwrap_or(-1));
    block.int("forward_block_idx", others.get(1).copied().unwrap_or(-1));
    Ok(block)
}

/// A line, with those that follow it if it is an operator whose text attribute has line breaks.
fn statement<'a>(cursor: &mut Cursor<'a>) -> &'a str {
    let from = cursor.peek();
    let mut last = cursor.line();
    if is_operator(last) {
        while !last.ends_with(')') {
            let next = cursor.rest().trim_start().lines().next();
            if next.is_none_or(|next| is_operator(next) || next == "}") {
                break;
            }
            last = cursor.line();
        }
    }
    &from[..from.len() - cursor.rest().len()]
}

fn variable(line: &str) -> Result<Writer> {
    let mut words = Cursor::new(line, 0);
    let persistable = words.eat("persist ");
    words.eat("trainable ");
    let is_parameter = words.eat("param ");
    let declaration = (is_parameter || words.eat("var ")).then(|| words.peek().split_once(" : ")).flatten();
    let (name, declared) = declaration.ok_or_else(|| unexpected("a variable, an operator or `}`", line))?;

    let mut words = Cursor::new(declared, 0);
    let path = words.word();
    let (kind, has_shape) = path.strip_suffix(".shape").map_or((path, false), |kind| (kind, true));
    let kind = type_number(kind)?;
    let mut variable_type = Writer::new(schema::VARIABLE_TYPE);
    variable_type.int("type", kind);
    if has_shape && Some(kind) == schema::number_of(schema::TYPES, "DENSE_TENSOR") {
        let mut tensor = Writer::new(schema::TENSOR);
        words.expect("(")?;
        for size in words.list(")", integer)? {
            tensor.int("dims", size);
        }
        if !words.eat(".astype(") {
            words.expect(".dtype(")?;
        }
        tensor.int("data_type", type_number(words.word())?);
        words.expect(")")?;
        variable_type.bytes("dense_tensor", Writer::new(schema::DENSE_TENSOR).bytes("tensor", tensor));
    }
    let mut variable = Writer::new(schema::VARIABLE);
    variable.bytes("name", name).bytes("type", variable_type);
    variable.int("persistable", persistable.into()).int("is_parameter", is_parameter.into());
    Ok(variable)
}

/// Older versions print a path, such as `fluid.VarType.FP32`.
fn type_number(path: &str) -> Result<i64> {
    let name = path.rsplit('.').next().unwrap_or(path);
    schema::number_of(schema::TYPES, name).ok_or_else(|| unexpected("the name of a type", path))
}

/// Python 2 puts `L` after some.
fn integer(words: &mut Cursor) -> Result<i64> {
    let word = words.word();
    word.trim_end_matches('L').parse().map_err(|_| unexpected("an integer", word))
}

/// Python 2 puts `u` before some.
fn string(words: &mut Cursor) -> Result<Vec<u8>> {
    words.eat("u");
    unescape(words.quoted()?)
}

fn operator(line: &str, controlled: &mut Vec<i64>) -> Result<Writer> {
    let mut op = Writer::new(schema::OPERATOR);
    let mut words = Cursor::new(line, 0);
    if words.eat("{") {
        slots(&mut words, "outputs", &mut op)?;
        words.expect("=")?;
    }
    op.bytes("type", words.word());
    words.expect(INPUTS)?;
    slots(&mut words, "inputs", &mut op)?;
    let rest = words.peek().strip_suffix(')').ok_or_else(|| error!(Invalid, "the operator is cut short"))?;
    // auto_parallel appends its annotations, in prose.
    let rest = rest.split(", dist_attr = {").next().unwrap_or(rest);
    let mut rest = rest.strip_suffix(", ").unwrap_or(rest);
    let mut seen = HashSet::new();
    while !rest.is_empty() {
        let (name, after) = attribute_at(rest).ok_or_else(|| unexpected("an attribute", rest))?;
        ensure!(seen.insert(name), "the operator has `{name}` twice");
        // Text is not quoted, so it ends only where the next attribute starts.
        let mut commas = after.match_indices(',').map(|(at, _)| at);
        let value;
        (value, rest) =
            after.split_at(commas.find(|&at| attribute_at(&after[at..]).is_some()).unwrap_or(after.len()));
        // The call stack has quotes and commas of its own.
        if !name.starts_with("op_") || name == "op_role" {
            let attribute = attribute(name, value.trim(), controlled);
            op.bytes("attrs", attribute.map_err(|cause| cause.within(format_args!("attribute `{name}`")))?);
        }
    }
    Ok(op)
}

/// `X=['a', 'b'], Y=[]}`
fn slots(words: &mut Cursor, side: &str, op: &mut Writer) -> Result<()> {
    let slots = words.list("}", |words| {
        let mut slot = Writer::new(schema::SLOT);
        slot.bytes("parameter", words.take_while(|c| !"=,}".contains(c)));
        words.expect("=[")?;
        for name in words.list("]", string)? {
            slot.bytes("arguments", name);
        }
        Ok(slot)
    })?;
    for slot in slots {
        op.bytes(side, slot);
    }
    Ok(())
}

/// The name in `, name = `, and what follows.
fn attribute_at(text: &str) -> Option<(&str, &str)> {
    let mut words = Cursor::new(text.strip_prefix(", ")?, 0);
    let name = words.word();
    words.rest().strip_prefix(" =").filter(|_| !name.is_empty()).map(|after| (name, after))
}

/// A value as Python prints it, whose type can only be told from its look.
enum Literal {
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Vec<u8>),
}

impl Literal {
    fn plain(word: &str) -> Option<Self> {
        // `Scalar(float64(1.5))`
        let word = match word.strip_prefix("Scalar(") {
            Some(typed) => typed.rsplit('(').next()?.trim_end_matches(')'),
            None => word,
        };
        match word {
            "True" | "true" => Some(Self::Bool(true)),
            "False" | "false" => Some(Self::Bool(false)),
            _ => word
                .trim_end_matches('L')
                .parse()
                .map(Self::Int)
                .ok()
                .or_else(|| word.parse().map(Self::Float).ok()),
        }
    }

    fn in_a_list(words: &mut Cursor) -> Result<Self> {
        if words.peek().starts_with(['\'', '"', 'u']) {
            return string(words).map(Self::Text);
        }
        let word = words.take_while(|c| !",]".contains(c));
        Self::plain(word).ok_or_else(|| unexpected("a list's item", word))
    }
}

/// Attributes whose text may look like a number or a list.
fn is_always_text(name: &str) -> bool {
    ["str_value", "name", "message"].contains(&name) || name.ends_with("_name")
}

fn attribute(name: &str, value: &str, controlled: &mut Vec<i64>) -> Result<Writer> {
    let mut words = Cursor::new(value, 0);
    let (kind, field, items) = if is_always_text(name) {
        ("STRING", "s", vec![Literal::Text(value.into())])
    } else if words.eat("block[") || words.eat("blocks[") {
        let blocks = words.list("]", integer)?;
        controlled.extend(&blocks);
        let (kind, field) =
            if value.starts_with("blocks") { ("BLOCKS", "blocks_idx") } else { ("BLOCK", "block_idx") };
        (kind, field, blocks.into_iter().map(Literal::Int).collect())
    } else if words.eat("Var[") {
        ("VAR", "var_name", words.list("]", Literal::in_a_list)?)
    } else if words.eat("Vars[") {
        ("VARS", "vars_name", words.list("]", Literal::in_a_list)?)
    } else if words.eat("[") {
        let items = words.list("]", Literal::in_a_list)?;
        match items.iter().find(|item| !matches!(item, Literal::Int(_))) {
            None | Some(Literal::Int(_)) => ("LONGS", "longs", items),
            Some(Literal::Bool(_)) => ("BOOLEANS", "bools", items),
            Some(Literal::Float(_)) => ("FLOAT64S", "float64s", items),
            Some(Literal::Text(_)) => ("STRINGS", "strings", items),
        }
    } else {
        match Literal::plain(value).unwrap_or_else(|| Literal::Text(value.into())) {
            item @ Literal::Bool(_) => ("BOOLEAN", "b", vec![item]),
            item @ Literal::Int(_) => ("LONG", "l", vec![item]),
            item @ Literal::Float(_) => ("FLOAT64", "float64", vec![item]),
            item @ Literal::Text(_) => ("STRING", "s", vec![item]),
        }
    };
    let mut attribute = Writer::new(schema::ATTRIBUTE);
    attribute
        .bytes("name", name)
        .int("type", schema::number_of(schema::ATTRIBUTE_TYPES, kind).unwrap_or_default());
    for item in items {
        match (item, schema::field(schema::ATTRIBUTE, field).map(|field| field.2)) {
            (Literal::Bool(value), Some(schema::Kind::Bool)) => attribute.int(field, value.into()),
            (Literal::Int(value), Some(schema::Kind::Int)) => attribute.int(field, value),
            (Literal::Int(value), Some(schema::Kind::Double)) => attribute.float(field, value as f64),
            (Literal::Float(value), Some(schema::Kind::Double)) => attribute.float(field, value),
            (Literal::Text(value), Some(schema::Kind::Text)) => attribute.bytes(field, value),
            _ => return Err(error!(Invalid, "the list's items are not of one kind")),
        };
    }
    Ok(attribute)
}
