//! A `ProgramDesc` in protobuf's text format.

use super::cursor::{Cursor, unescape, unexpected};
use super::schema::{self, Field, Kind, Schema, Writer};
use crate::error::{Result, ensure, error, suggestion};

/// The column where a program starts on this line.
pub(super) fn start(line: &str, next_line: &str) -> Option<usize> {
    let (column, inside) = opening(line, "blocks")?;
    (inside.contains("idx") || next_line.contains("idx") || column == 0).then_some(column)
}

pub(super) fn is_operator(line: &str) -> bool {
    opening(line, "ops").is_some_and(|(_, inside)| inside.trim().is_empty() || inside.contains("type:"))
}

/// Where a message of this name opens, and the rest of the line.
fn opening<'a>(line: &'a str, name: &str) -> Option<(usize, &'a str)> {
    line.match_indices(name).find_map(|(column, _)| {
        let inside = line[column + name.len()..].trim_start_matches([' ', '\t', ':']).strip_prefix('{')?;
        (!line[..column].ends_with(|c: char| c.is_alphanumeric() || c == '_')).then_some((column, inside))
    })
}

/// The wire form, and the lines of the main block's operators. It stops at text that is no field.
pub(super) fn encode(cursor: &mut Cursor) -> Result<(Vec<u8>, Vec<usize>)> {
    let mut reader = Reader { cursor, blocks: 0, lines: Vec::new() };
    let mut program = Writer::new(schema::PROGRAM);
    while reader.is_at_a_field_of_the_program() {
        reader.field(&mut program)?;
    }
    Ok((program.bytes, reader.lines))
}

struct Reader<'c, 'a> {
    cursor: &'c mut Cursor<'a>,
    /// The number of blocks that have been opened.
    blocks: i64,
    lines: Vec<usize>,
}

impl<'a> Reader<'_, 'a> {
    fn peek(&mut self) -> &'a str {
        while self.cursor.peek().starts_with('#') {
            self.cursor.line();
        }
        self.cursor.peek()
    }

    fn eat(&mut self, token: &str) -> bool {
        self.peek();
        self.cursor.eat(token)
    }

    fn is_at_a_field_of_the_program(&mut self) -> bool {
        let mut ahead = Cursor::new(self.peek(), 0);
        let is_known = schema::field(schema::PROGRAM, ahead.word()).is_some();
        ahead.eat(":");
        is_known && (ahead.eat("{") || ahead.at_end())
    }

    /// The schemas do not refer to themselves, which bounds the recursion.
    fn message(&mut self, schema: Schema) -> Result<Writer> {
        let mut message = Writer::new(schema);
        self.cursor.expect("{")?;
        while !self.eat("}") {
            self.field(&mut message)?;
        }
        Ok(message)
    }

    fn field(&mut self, message: &mut Writer) -> Result<()> {
        let name = self.cursor.word();
        if name.is_empty() {
            return Err(self.cursor.unexpected("a field or `}`"));
        }
        let field = schema::field(message.schema, name).ok_or_else(|| {
            let known = message.schema.iter().map(|field| field.0);
            error!(Invalid, "unknown field `{name:.40}`{}", suggestion(name, known))
        })?;
        self.eat(":");
        if !matches!(field.2, Kind::Remark) && self.eat("[") {
            while !self.eat("]") {
                self.value(field, message)?;
                self.eat(",");
            }
        } else {
            self.value(field, message)?;
        }
        let _separator = self.eat(",") || self.eat(";");
        Ok(())
    }

    fn value(&mut self, (name, _, kind): Field, message: &mut Writer) -> Result<()> {
        self.peek();
        match kind {
            Kind::Remark => drop(self.cursor.line()),
            Kind::Unread => self.skip_message()?,
            Kind::Message(schema) => {
                self.blocks += i64::from(name == "blocks");
                if name == "ops" && self.blocks == 1 {
                    self.lines.push(self.cursor.line_number());
                }
                message.bytes(name, self.message(schema)?);
            }
            Kind::Text => {
                let mut text = unescape(self.cursor.quoted()?)?;
                while self.peek().starts_with(['"', '\'']) {
                    text.extend(unescape(self.cursor.quoted()?)?);
                }
                message.bytes(name, text);
            }
            Kind::Float | Kind::Double => {
                let number = |word: &str| word.parse().or_else(|_| word.trim_end_matches('f').parse()).ok();
                message.float(name, self.word("a number", number)?);
            }
            Kind::Int => {
                let value = self.word("an integer", |word| word.parse().ok())?;
                if name == "idx" {
                    super::desc_dump::check_block_index(value, self.blocks - 1)?;
                }
                let is_wide = ["dims", "l", "longs"].contains(&name) || message.schema[0].0 == "type";
                ensure!(is_wide || i32::try_from(value).is_ok(), "`{name}` has 32 bits, too few for {value}");
                message.int(name, value);
            }
            Kind::Bool => {
                let names = &[("false", 0), ("f", 0), ("0", 0), ("true", 1), ("t", 1), ("1", 1)];
                message.int(name, self.word("true or false", |word| schema::number_of(names, word))?);
            }
            Kind::Enum(names) => {
                let number = |word: &str| schema::number_of(names, word).or_else(|| word.parse().ok());
                message.int(name, self.word("the name of a type", number)?);
            }
        }
        Ok(())
    }

    fn word<T>(&mut self, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        match self.cursor.word() {
            "" => Err(self.cursor.unexpected(wanted)),
            word => parse(word).ok_or_else(|| unexpected(wanted, word)),
        }
    }

    fn skip_message(&mut self) -> Result<()> {
        self.cursor.expect("{")?;
        let mut depth = 1_usize;
        while depth > 0 {
            match self.peek().chars().next() {
                None => return Err(self.cursor.unexpected("`}`")),
                Some('"' | '\'') => drop(self.cursor.quoted()?),
                Some(next) => {
                    depth = depth + usize::from(next == '{') - usize::from(next == '}');
                    self.cursor.take(next.len_utf8());
                }
            }
        }
        Ok(())
    }
}
