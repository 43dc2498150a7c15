//! The syntax of `str(program)` in PIR.
//!
//! ```text
//! {
//!     (%0) = "pd_op.data" () {name:"x",shape:[4]} : () -> tensor<4xf32>
//!     (%1) = "pd_op.all_reduce" (%0) {reduce_type:0,ring_id:0} : (tensor<4xf32>) -> tensor<4xf32>
//! }
//! ```

use std::collections::HashMap;

use super::cursor::{Cursor, unexpected};
use crate::error::{Result, ensure, error};
use crate::graph::format::limits;
use crate::ops::Attr;

/// About as deep as the nesting of a saved file allows.
const MAX_DEPTH: usize = 16;
/// Each dialect's number in a saved file is its place here.
const DIALECTS: [&str; 5] = ["builtin", "pd_op", "cf", "custom_op", "dist_op"];

/// The column where a program starts on this line.
pub(super) fn start(line: &str, next_line: &str) -> Option<usize> {
    let column = line.trim_end().strip_suffix('{')?.len();
    (is_operator(next_line) || next_line.trim_end().ends_with("^kw:")).then_some(column)
}

pub(super) fn is_operator(line: &str) -> bool {
    let results_end =
        line.split_once(") =").filter(|(results, _)| results.ends_with('(') || results.contains("(%"));
    results_end.is_some_and(|(_, after)| {
        let mut words = Cursor::new(after, 0);
        words.eat("\"");
        words.word().contains(|c: char| c.is_alphabetic()) && words.peek().starts_with(['"', '('])
    })
}

/// As in a saved file, results count up from 1, blocks' arguments down from -1, and an absent operand is 0.
pub(super) type Id = i64;

pub(super) struct Dump<'a> {
    pub ops: Vec<Op<'a>>,
    /// A loop prints no types for its results and arguments, so theirs come from where they are used.
    pub types: HashMap<Id, Type>,
}

#[derive(Default)]
pub(super) struct Op<'a> {
    pub dialect: usize,
    pub name: &'a str,
    pub operands: Vec<Id>,
    pub results: Vec<Id>,
    pub attrs: Vec<(&'a str, Attr)>,
    pub regions: Vec<Block<'a>>,
}

pub(super) struct Block<'a> {
    pub arguments: Vec<Id>,
    pub ops: Vec<Op<'a>>,
}

pub(super) enum Type {
    /// That of a result that nothing needs.
    Null,
    /// The element's type as it is printed, and the sizes.
    Tensor(String, Vec<i64>),
    Vector(Vec<Type>),
    Other,
}

pub(super) fn read<'a>(cursor: &mut Cursor<'a>) -> Result<Dump<'a>> {
    let mut reader =
        Reader { cursor, ids: HashMap::new(), types: HashMap::new(), operators: 0, arguments: 0 };
    let ops = reader.block(0)?.ops;
    Ok(Dump { ops, types: reader.types })
}

struct Reader<'c, 'a> {
    cursor: &'c mut Cursor<'a>,
    ids: HashMap<&'a str, Id>,
    types: HashMap<Id, Type>,
    operators: usize,
    arguments: Id,
}

impl<'a> Reader<'_, 'a> {
    fn block(&mut self, depth: usize) -> Result<Block<'a>> {
        ensure!(depth <= MAX_DEPTH, "blocks are nested past the limit of {MAX_DEPTH}");
        self.cursor.expect("{")?;
        let mut block = Block { arguments: Vec::new(), ops: Vec::new() };
        if self.cursor.eat("^kw:") {
            // The executor looks these up by name, as it does data.
            while self.cursor.peek().starts_with('%') {
                let (name, mut attrs) = value_name(self.cursor)?;
                attrs.push(("name", name.trim_start_matches("kwarg_").into()));
                let results = vec![self.define(name)?];
                block.ops.push(Op { dialect: 1, name: "data", results, attrs, ..Op::default() });
            }
        } else if self.cursor.eat("^") {
            while self.cursor.peek().starts_with('%') {
                let (name, _) = value_name(self.cursor)?;
                self.arguments += 1;
                block.arguments.push(self.define_as(name, -self.arguments)?);
                self.cursor.eat(",");
            }
        }
        while !self.cursor.eat("}") {
            block.ops.push(self.operator(depth)?);
        }
        Ok(block)
    }

    fn define(&mut self, name: &'a str) -> Result<Id> {
        self.define_as(name, self.ids.len() as Id - self.arguments + 1)
    }

    fn define_as(&mut self, name: &'a str, id: Id) -> Result<Id> {
        limits::check_variables(self.ids.len() + 1)?;
        ensure!(self.ids.insert(name, id).is_none(), "value %{name:.40} is made twice");
        Ok(id)
    }

    fn operator(&mut self, depth: usize) -> Result<Op<'a>> {
        self.operators += 1;
        limits::check_operators(self.operators)?;
        if !self.cursor.eat("(") {
            return Err(self.cursor.unexpected("an operator or `}`"));
        }
        let results = self.cursor.list(")", value_name)?;
        self.cursor.expect("=")?;
        let path =
            if self.cursor.peek().starts_with('"') { self.cursor.quoted()? } else { self.cursor.word() };
        let known = path.split_once('.').and_then(|(dialect, name)| {
            DIALECTS.iter().position(|&known| known == dialect).map(|dialect| (dialect, name))
        });
        let (dialect, name) = known.ok_or_else(|| {
            error!(
                Invalid,
                "{path:.60?} is in no known dialect; print the program before it is lowered to kernels"
            )
        })?;
        // `[id:7]`, under verbose logging.
        if self.cursor.peek().starts_with('[') {
            self.cursor.bracketed('[', ']')?;
        }
        let mut op = Op { dialect, name, operands: self.operands()?, ..Op::default() };
        op.results = results.into_iter().map(|(name, _)| self.define(name)).collect::<Result<_>>()?;
        if !self.is_at_a_block() && self.cursor.peek().starts_with('{') {
            op.attrs = attributes(self.cursor)?;
        }
        self.signature(&op)?;
        while self.is_at_a_block() {
            op.regions.push(self.block(depth + 1)?);
            self.cursor.eat("else");
        }
        Ok(op)
    }

    /// A block's brace ends its line, unlike that of attributes.
    fn is_at_a_block(&mut self) -> bool {
        self.cursor.peek().starts_with("{\n")
    }

    /// `(%1, <<NULL VALUE>>)`, or a loop's `(cond=%1, inputs=%2, %3)`.
    fn operands(&mut self) -> Result<Vec<Id>> {
        self.cursor.expect("(")?;
        let operands = self.cursor.list(")", |cursor| {
            let _label = cursor.eat("cond=") || cursor.eat("inputs=");
            if cursor.peek().starts_with(')') {
                return Ok(None);
            }
            if cursor.eat("<<NULL VALUE>>") {
                return Ok(Some(0));
            }
            let (name, _) = value_name(cursor)?;
            let id = self.ids.get(name).copied();
            id.map(Some).ok_or_else(|| error!(Invalid, "no earlier operator makes value %{name:.40}"))
        })?;
        Ok(operands.into_iter().flatten().collect())
    }

    /// `: (operands' types) -> results' types`, of which control flow prints only the end, or nothing.
    fn signature(&mut self, op: &Op) -> Result<()> {
        let is_control_flow = !self.cursor.eat(":");
        if !is_control_flow {
            self.cursor.expect("(")?;
            let types = self.cursor.list(")", |cursor| value_type(cursor, true))?;
            for (&id, declared) in op.operands.iter().zip(types) {
                self.types.entry(id).or_insert(declared);
            }
        }
        if !(is_control_flow && self.is_at_a_block()) {
            self.cursor.expect("->")?;
            for (index, &id) in op.results.iter().enumerate() {
                if index > 0 {
                    self.cursor.expect(",")?;
                }
                self.types.insert(id, value_type(self.cursor, true)?);
            }
        }
        Ok(())
    }
}

/// `%name`. A block's argument has its attributes after it, where it is first printed.
fn value_name<'a>(cursor: &mut Cursor<'a>) -> Result<(&'a str, Vec<(&'a str, Attr)>)> {
    cursor.expect("%")?;
    let name = cursor.take_while(|c| !c.is_whitespace() && !",)".contains(c));
    Ok((name, if cursor.rest().starts_with(" {") { attributes(cursor)? } else { Vec::new() }))
}

fn value_type(cursor: &mut Cursor, may_be_a_vector: bool) -> Result<Type> {
    if cursor.eat("<<NULL TYPE>>") {
        return Ok(Type::Null);
    }
    if may_be_a_vector && cursor.eat("vec[") {
        return cursor.list("]", |cursor| value_type(cursor, false)).map(Type::Vector);
    }
    let name = cursor.word();
    if name.is_empty() {
        return Err(cursor.unexpected("a type"));
    }
    let details = if cursor.rest().starts_with('<') { cursor.bracketed('<', '>')? } else { "" };
    if !["tensor", "builtin.tensor", "pd_op.tensor"].contains(&name) {
        return Ok(Type::Other);
    }
    // `<-1x4xf32>`
    let (mut rest, mut sizes) = (details.trim_matches(['<', '>']), Vec::new());
    while let Some((Ok(size), after)) = rest.split_once('x').map(|(size, after)| (size.parse(), after)) {
        sizes.push(size);
        rest = after;
    }
    if !rest.starts_with(|c: char| c.is_ascii_lowercase()) || rest.starts_with('x') {
        return Err(unexpected("a tensor's sizes and type", details));
    }
    Ok(Type::Tensor(rest.to_owned(), sizes))
}

/// `{name:value,...}`, less the values that [`Attr`] cannot hold.
fn attributes<'a>(cursor: &mut Cursor<'a>) -> Result<Vec<(&'a str, Attr)>> {
    cursor.expect("{")?;
    let attrs = cursor.list("}", |cursor| {
        let name = cursor.word();
        cursor.expect(":")?;
        Ok(attribute(cursor, true)?.map(|value| (name, value)))
    })?;
    Ok(attrs.into_iter().flatten().collect())
}

fn attribute(cursor: &mut Cursor, may_be_a_list: bool) -> Result<Option<Attr>> {
    // Before Paddle 3.0, a value follows its type: `(Int32)1`.
    let stated = if cursor.peek().starts_with('(') { cursor.bracketed('(', ')')? } else { "" };
    match cursor.peek().chars().next() {
        Some('"') => Ok(Some(cursor.quoted()?.replace("\\\"", "\"").into())),
        Some('[') if may_be_a_list => {
            cursor.expect("[")?;
            let items = cursor.list("]", |cursor| attribute(cursor, false))?;
            Ok(items.into_iter().collect::<Option<_>>().map(Attr::List))
        }
        Some('[') => cursor.bracketed('[', ']').map(|_| None),
        Some('{') => cursor.bracketed('{', '}').map(|_| None),
        Some('<') => cursor.bracketed('<', '>').map(|_| None),
        _ => {
            let word = cursor.word();
            // `Place(cpu)`, or a type.
            for (open, close) in [('(', ')'), ('<', '>')] {
                if cursor.rest().starts_with(open) {
                    return cursor.bracketed(open, close).map(|_| None);
                }
            }
            if word.is_empty() && !stated.is_empty() {
                // A complex number.
                return Ok(None);
            }
            let number = word.parse().map(Attr::Int).ok().or_else(|| word.parse().map(Attr::Float).ok());
            match number.or_else(|| word.parse().map(Attr::Bool).ok()) {
                Some(value) => Ok(Some(value)),
                None if word.starts_with(char::is_alphabetic) => Ok(Some(word.into())),
                None if word.is_empty() => Err(cursor.unexpected("an attribute's value")),
                None => Err(unexpected("an attribute's value", word)),
            }
        }
    }
}
