//! Programs that Paddle printed. Each form is restated as the file that Paddle would have saved, so
//! that one reader gives both their meaning.

mod cursor;
mod desc_dump;
mod log;
mod pir_dump;
mod pir_json;
mod protobuf;
mod schema;

use std::borrow::Cow;

use cursor::Cursor;

use super::{limits, pir, program_desc};
use crate::error::{Result, ensure, error};
use crate::graph::program::Program;

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// `str(program)` of a `ProgramDesc`.
    DescDump,
    /// `str(program)` in PIR.
    PirDump,
    /// `program.to_string(True)`, or a `.pbtxt`.
    Protobuf,
}

impl Form {
    /// The form and the column of a program that starts on this line.
    fn starting_on(line: &str, next_line: &str) -> Option<(Self, usize)> {
        let at = |form, column: Option<usize>| column.map(|column| (form, column));
        at(Self::DescDump, line.find(desc_dump::HEADER))
            .or_else(|| at(Self::Protobuf, protobuf::start(line, next_line)))
            .or_else(|| at(Self::PirDump, pir_dump::start(line, next_line)))
    }

    /// Whether a line is part of some program's operators.
    fn is_operator(line: &str) -> bool {
        desc_dump::is_operator(line) || protobuf::is_operator(line) || pir_dump::is_operator(line)
    }
}

/// A file with a printed program in it.
pub(super) struct Printed<'a> {
    text: Cow<'a, str>,
    form: Form,
    /// Where the program starts in `text`.
    start: usize,
}

impl<'a> Printed<'a> {
    /// Looks for one in a file with this extension, but not in what a saved program may quote.
    pub(super) fn find(bytes: &'a [u8], extension: &str) -> Option<Self> {
        const HEAD: usize = 1 << 16;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let starts_the_file = || {
            let head = String::from_utf8_lossy(&bytes[..bytes.len().min(HEAD)]);
            first_program(&head).is_some_and(|(_, start)| head[..start].trim().is_empty())
        };
        let is_saved = match extension {
            "toml" | "json" => !starts_the_file(),
            "pdmodel" | "" => bytes.contains(&0),
            _ => false,
        };
        if is_saved {
            return None;
        }
        // A log's other lines may be in any encoding.
        let text = String::from_utf8_lossy(bytes);
        let (form, start) = first_program(&text)?;
        Some(Self { text, form, start })
    }

    pub(super) fn parse(&self) -> Result<Program> {
        let text = log::without_prefixes(&self.text, self.start);
        limits::check_items(text.bytes().filter(|byte| matches!(byte, b',' | b'[' | b'{' | b'\n')).count())?;
        let before = &self.text[..self.start];
        check_surroundings(Cursor::new(before, 1))?;
        let first_line = 1 + before.matches('\n').count();
        let mut cursor = Cursor::new(&text, first_line);
        let (saved, lines) = match self.form {
            Form::DescDump => desc_dump::encode(&mut cursor),
            Form::Protobuf => protobuf::encode(&mut cursor),
            Form::PirDump => {
                pir_dump::read(&mut cursor).and_then(pir_json::encode).map(|json| (json, Vec::new()))
            }
        }
        .map_err(|cause| cause.within(format_args!("line {}", cursor.line_number())))?;
        if let Some(at) = text[..text.len() - cursor.rest().len()].find(char::REPLACEMENT_CHARACTER) {
            let line = first_line + text[..at].matches('\n').count();
            return Err(error!(Invalid, "line {line}: the text is not UTF-8"));
        }
        check_surroundings(cursor)?;
        drop(text);

        let mut program =
            if self.form == Form::PirDump { pir::parse(saved) } else { program_desc::parse(saved) }?;
        if lines.len() == program.ops.len() {
            program.ops.iter_mut().zip(lines).for_each(|(op, line)| op.line = Some(line));
        }
        program.lost_in_print = match self.form {
            Form::DescDump => Some("leaves out the types of attributes, and some attributes"),
            Form::PirDump => Some("rounds numbers to six digits"),
            Form::Protobuf => None,
        };
        Ok(program)
    }
}

impl Program {
    /// Refuses to run what was read from a form that loses values.
    pub(crate) fn check_nothing_is_lost(&self) -> Result<()> {
        self.lost_in_print.map_or(Ok(()), |loss| {
            Err(error!(
                Invalid,
                "`str(program)` {loss}, so it can be checked but not run; save the program itself"
            ))
        })
    }
}

/// The form of the first program in a text, and where it starts.
fn first_program(text: &str) -> Option<(Form, usize)> {
    let mut lines = text.split_inclusive('\n').filter(|line| !line.trim().is_empty()).peekable();
    while let Some(line) = lines.next() {
        if let Some((form, column)) = Form::starting_on(line, lines.peek().unwrap_or(&"")) {
            return Some((form, line.as_ptr().addr() - text.as_ptr().addr() + column));
        }
    }
    None
}

/// The rest of a log is passed over, but never an operator: it would go unchecked.
fn check_surroundings(mut cursor: Cursor) -> Result<()> {
    let second = first_program(cursor.rest()).map(|(_, start)| cursor.rest().len() - start);
    while !cursor.at_end() {
        let (number, line) = (cursor.line_number(), cursor.line());
        ensure!(
            second.is_none_or(|left| cursor.rest().len() >= left),
            "line {number}: a second program starts here; give each a file of its own"
        );
        ensure!(!Form::is_operator(line), "line {number}: this operator is outside the program's blocks");
    }
    Ok(())
}
