//! A place in a text. Each call first passes over white space.

use crate::error::{Error, Result, error};

pub(super) struct Cursor<'a> {
    rest: &'a str,
    /// The text from the last place whose line was asked for, and that line.
    counted: (&'a str, usize),
}

impl<'a> Cursor<'a> {
    pub(super) fn new(text: &'a str, first_line: usize) -> Self {
        Self { rest: text, counted: (text, first_line) }
    }

    pub(super) fn rest(&self) -> &'a str {
        self.rest
    }

    pub(super) fn line_number(&mut self) -> usize {
        let (from, line) = self.counted;
        self.counted = (self.rest, line + from[..from.len() - self.rest.len()].matches('\n').count());
        self.counted.1
    }

    /// What comes next, which is not consumed.
    pub(super) fn peek(&mut self) -> &'a str {
        self.rest = self.rest.trim_start();
        self.rest
    }

    pub(super) fn at_end(&mut self) -> bool {
        self.peek().is_empty()
    }

    pub(super) fn take(&mut self, bytes: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(bytes);
        taken
    }

    pub(super) fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let rest = self.peek();
        self.take(rest.find(|c| !wanted(c)).unwrap_or(rest.len()))
    }

    /// The next line that is not blank, or the rest of this one.
    pub(super) fn line(&mut self) -> &'a str {
        self.take_while(|c| c != '\n')
    }

    /// A name or a number.
    pub(super) fn word(&mut self) -> &'a str {
        self.take_while(|c| c.is_alphanumeric() || "_.+-@".contains(c))
    }

    pub(super) fn eat(&mut self, token: &str) -> bool {
        self.peek().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    pub(super) fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    pub(super) fn unexpected(&mut self, wanted: &str) -> Error {
        match self.peek().lines().next() {
            Some(found) => unexpected(wanted, found),
            None => error!(Invalid, "the program is cut short where {wanted} should follow"),
        }
    }

    /// Items with commas between them, up to and including `close`.
    pub(super) fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                self.expect(close)?;
                break;
            }
        }
        Ok(items)
    }

    /// What stands between two quotes of either kind, with its escapes as they are.
    pub(super) fn quoted(&mut self) -> Result<&'a str> {
        let bytes = self.peek().as_bytes();
        let Some(&quote @ (b'"' | b'\'')) = bytes.first() else { return Err(self.unexpected("a string")) };
        let mut end = 1;
        while *bytes.get(end).ok_or_else(|| error!(Invalid, "this string has no end"))? != quote {
            end += if bytes[end] == b'\\' { 2 } else { 1 };
        }
        Ok(&self.take(end + 1)[1..end])
    }

    /// From an opening bracket to its partner, both included. It must be on the same line.
    pub(super) fn bracketed(&mut self, open: char, close: char) -> Result<&'a str> {
        let mut depth = 0_isize;
        let rest = self.peek();
        let end = rest.find(|c| {
            depth += isize::from(c == open) - isize::from(c == close);
            depth <= 0 || c == '\n'
        });
        match end {
            Some(end) if rest.starts_with(open) && depth == 0 => Ok(self.take(end + 1)),
            _ => Err(self.unexpected(&format!("`{open}...{close}`"))),
        }
    }
}

pub(super) fn unexpected(wanted: &str, found: &str) -> Error {
    const SHOWN: usize = 40;
    let start: String = found.chars().take(SHOWN).collect();
    error!(
        Invalid,
        "expected {wanted}, found {start:?}{}",
        if start.len() < found.len() { "..." } else { "" }
    )
}

/// The bytes that a string with the escapes of C or Python stands for.
pub(super) fn unescape(text: &str) -> Result<Vec<u8>> {
    let (mut bytes, mut rest) = (Vec::new(), text);
    while let Some((plain, escape)) = rest.split_once('\\') {
        bytes.extend(plain.as_bytes());
        let bad = || unexpected("an escape", escape);
        let (skipped, radix, most) = match *escape.as_bytes().first().ok_or_else(bad)? {
            b'0'..=b'7' => (0, 8, 3),
            b'x' => (1, 16, 2),
            b'u' => (1, 16, 4),
            b'U' => (1, 16, 8),
            letter => {
                let index = b"abfnrtv\\'\"?".iter().position(|&known| known == letter).ok_or_else(bad)?;
                bytes.push(b"\x07\x08\x0c\n\r\t\x0b\\'\"?"[index]);
                rest = &escape[1..];
                continue;
            }
        };
        let count = escape[skipped..].chars().take(most).take_while(|c| c.is_digit(radix)).count();
        let digits;
        (digits, rest) = escape[skipped..].split_at(count);
        let code = u32::from_str_radix(digits, radix).map_err(|_| bad())?;
        if most <= 3 {
            bytes.push(code.try_into().map_err(|_| bad())?);
        } else {
            bytes.extend(char::from_u32(code).ok_or_else(bad)?.to_string().bytes());
        }
    }
    bytes.extend(rest.as_bytes());
    Ok(bytes)
}
