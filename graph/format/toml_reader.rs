//! The program file that people write. Every mistake is reported with its line.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::lexer::TokenKind;

use super::{TOML_VERSION, limits};
use crate::error::{Error, Result, error, list, suggestion};
use crate::graph::program::{Program, Variable};
use crate::ops::{Attr, OpDesc, Registry};
use crate::tensor::{Shape, TensorSpec};

type Value<'a> = Spanned<DeValue<'a>>;

pub(super) fn parse(bytes: Vec<u8>) -> Result<Program> {
    let reader = Reader { text: &bytes, ..Reader::default() };
    let text = str::from_utf8(&bytes).map_err(|cause| {
        reader.error(cause.valid_up_to(), "this is not UTF-8 text; save the file as UTF-8")
    })?;
    check_size(text)?;
    let document = DeTable::parse(text).map_err(|cause| reader.syntax_error(&cause))?;
    reader.program(document.get_ref())
}

fn check_size(text: &str) -> Result<()> {
    /// A token that can open a table stands for far more memory than the others.
    const TABLE_ITEMS: usize = 8;
    let mut items = 0;
    toml_parser::Source::new(text).lex().try_for_each(|token| {
        items += match token.kind() {
            TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket | TokenKind::Dot => TABLE_ITEMS,
            _ => 1,
        };
        limits::check_items(items)
    })
}

/// Whether an operator has just the attributes that the writer would give it. One that someone has
/// added to Paddle's program, or given a misspelt attribute, is read as hand-written.
fn is_as_shown(op: &OpDesc) -> bool {
    Registry::builtin().get(&op.name).is_none_or(|def| {
        def.attrs_to_state(op).count() == op.attrs.len()
            && def.attrs_to_state(op).all(|(name, _)| op.attrs.contains_key(name))
    })
}

fn count_lines(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| byte == b'\n').count()
}

#[derive(Default)]
struct Reader<'a> {
    text: &'a [u8],
    /// Where the last operator starts, and the number of lines before that.
    counted: Cell<(usize, usize)>,
    operators: Cell<usize>,
    from_paddle: Cell<bool>,
}

impl Reader<'_> {
    fn program(&self, document: &DeTable<'_>) -> Result<Program> {
        // A newer file may well have keys that this version does not know.
        let version = document.get("version").map(|version| self.check_version(version)).transpose()?;
        let keys = ["version", "from_paddle", "fetch", "inputs", "variables", "rings", "op"];
        let [_, from_paddle, fetch, inputs, variables, rings, ops] = self.fields(document, keys)?;
        version
            .ok_or_else(|| self.error(0, format!("the file must begin with `version = {TOML_VERSION}`")))?;
        let mut program = Program::new();
        program.fetch = fetch.map_or(Ok(Vec::new()), |names| self.names(names, "fetch"))?;
        for (name, input) in self.entries(inputs, "inputs")? {
            program.variables.insert(name.to_owned(), self.input(name, input)?);
        }
        for (name, variable) in self.entries(variables, "variables")? {
            if program.variables.insert(name.to_owned(), self.input(name, variable)?).is_some() {
                return Err(self.at(variable, format!("`{name}` is declared as an input too")));
            }
        }
        for (id, groups) in self.entries(rings, "rings")? {
            let number = id
                .parse()
                .map_err(|_| self.at(groups, format!("ring id `{id}` is not a number from 0 up")))?;
            if program.rings.insert(number, self.groups(id, groups)?).is_some() {
                return Err(self.at(groups, format!("ring {number} is declared twice")));
            }
        }
        self.from_paddle.set(self.flag(from_paddle, "from_paddle")?);
        program.ops = self.operators(ops, 0)?;
        Ok(program)
    }

    fn check_version(&self, value: &Value<'_>) -> Result<()> {
        match self.integer(value, "version")? {
            TOML_VERSION => Ok(()),
            version if version > TOML_VERSION => Err(self.at(
                value,
                format!("version {version} is newer than this ringops, which reads version {TOML_VERSION}"),
            )),
            version => Err(self.at(value, format!("there is no version {version}; write {TOML_VERSION}"))),
        }
    }

    fn input(&self, name: &str, value: &Value<'_>) -> Result<Variable> {
        let table = value.get_ref().as_table();
        let table = table
            .ok_or_else(|| self.expected(value, name, "like { dtype = \"float32\", shape = [-1, 4] }"))?;
        let [dtype, shape, persistable] = self.fields(table, ["dtype", "shape", "persistable"])?;
        let missing = |key| self.at(value, format!("input `{name}` has no `{key}`"));
        let (dtype, shape) = (dtype.ok_or_else(|| missing("dtype"))?, shape.ok_or_else(|| missing("shape"))?);
        let dims =
            self.array(shape, "shape", "a list of sizes")?.iter().map(|dim| self.integer(dim, "shape"));
        let spec = TensorSpec::new(
            self.string(dtype, "dtype")?.parse().map_err(|cause| self.at(dtype, cause))?,
            Shape::from_signed(&dims.collect::<Result<Vec<_>>>()?).map_err(|cause| self.at(shape, cause))?,
        );
        Ok(Variable { spec: Some(spec), persistable: self.flag(persistable, "persistable")? })
    }

    /// A boolean that is false if absent.
    fn flag(&self, value: Option<&Value<'_>>, key: &str) -> Result<bool> {
        value.map_or(Ok(false), |flag| {
            flag.get_ref().as_bool().ok_or_else(|| self.expected(flag, key, "true or false"))
        })
    }

    fn groups(&self, id: &str, value: &Value<'_>) -> Result<Vec<Vec<usize>>> {
        const FORM: &str = "a list of groups of ranks, like [[0, 1], [2, 3]]";
        let key = format!("rings.{id}");
        let (mut groups, mut seen) = (Vec::new(), BTreeSet::new());
        for group in self.array(value, &key, FORM)? {
            let mut ranks = Vec::new();
            for member in self.array(group, &key, FORM)? {
                let rank = self.integer(member, &key)?;
                if rank < 0 || !seen.insert(rank) {
                    let fault = if rank < 0 { "is negative" } else { "is listed twice" };
                    return Err(self.at(member, format!("rank {rank} of ring {id} {fault}")));
                }
                ranks.push(rank as usize);
            }
            if ranks.is_empty() {
                return Err(self.at(group, format!("ring {id} has an empty group")));
            }
            groups.push(ranks);
        }
        Ok(groups)
    }

    fn operators(&self, value: Option<&Value<'_>>, depth: usize) -> Result<Vec<OpDesc>> {
        let Some(value) = value else { return Ok(Vec::new()) };
        let form = format!("written [[{}op]], once for each operator", "op.block.".repeat(depth));
        let tables = self.array(value, "op", &form)?;
        self.operators.set(self.operators.get() + tables.len());
        limits::check_operators(self.operators.get())?;
        tables.iter().map(|table| self.operator(table, depth)).collect()
    }

    fn blocks(&self, value: &Value<'_>, depth: usize) -> Result<Vec<Vec<OpDesc>>> {
        limits::check_block_depth(depth).map_err(|cause| self.at(value, cause))?;
        let block = |table| {
            let [ops] = self.fields(self.table(table, "block")?, ["op"])?;
            self.operators(ops, depth)
        };
        self.array(value, "block", "written [[op.block]], once for each block")?.iter().map(block).collect()
    }

    /// The line of the next operator. Each count goes on from the last.
    fn line(&self, value: &Value<'_>) -> usize {
        let (counted, lines) = self.counted.get();
        let start = value.span().start.max(counted);
        let lines = lines + count_lines(&self.text[counted..start]);
        self.counted.set((start, lines));
        lines + 1
    }

    fn operator(&self, value: &Value<'_>, depth: usize) -> Result<OpDesc> {
        let [name, inputs, outputs, attrs, blocks] =
            self.fields(self.table(value, "op")?, ["type", "inputs", "outputs", "attrs", "block"])?;
        let name = name.ok_or_else(|| self.at(value, "this operator has no `type`"))?;
        let mut op = OpDesc::new(self.string(name, "type")?);
        op.inputs = self.slots(inputs, "inputs")?;
        op.outputs = self.slots(outputs, "outputs")?;
        for (name, value) in self.entries(attrs, "attrs")? {
            let attr = match value.get_ref().as_array() {
                Some(items) => {
                    Attr::List(items.iter().map(|item| self.scalar(item, name)).collect::<Result<_>>()?)
                }
                None => self.scalar(value, name)?,
            };
            op.attrs.insert(name.to_owned(), attr);
        }
        op.line = Some(self.line(value));
        op.from_paddle = self.from_paddle.get() && is_as_shown(&op);
        op.blocks = blocks.map_or(Ok(Vec::new()), |blocks| self.blocks(blocks, depth + 1))?;
        Ok(op)
    }

    fn slots(&self, table: Option<&Value<'_>>, key: &str) -> Result<BTreeMap<String, Vec<String>>> {
        let mut slots = BTreeMap::new();
        for (slot, value) in self.entries(table, key)? {
            let names = self.names(value, slot)?;
            slots.extend((!names.is_empty()).then(|| (slot.to_owned(), names)));
        }
        Ok(slots)
    }

    fn scalar(&self, value: &Value<'_>, key: &str) -> Result<Attr> {
        match value.get_ref() {
            DeValue::Boolean(flag) => Ok(Attr::Bool(*flag)),
            DeValue::Integer(_) => self.integer(value, key).map(Attr::Int),
            DeValue::Float(number) => {
                let digits = number.as_str();
                let number = digits
                    .parse()
                    .ok()
                    .filter(|number: &f64| !number.is_infinite() || digits.ends_with("inf"));
                number
                    .map(Attr::Float)
                    .ok_or_else(|| self.at(value, format!("{digits} does not fit in a float64")))
            }
            DeValue::String(text) => Ok(Attr::from(&**text)),
            _ => Err(self.expected(value, key, "a boolean, a number, a string or one list of those")),
        }
    }

    /// One name, or a list of them.
    fn names(&self, value: &Value<'_>, key: &str) -> Result<Vec<String>> {
        let names = value.get_ref().as_array().map_or(std::slice::from_ref(value), |names| names);
        names.iter().map(|name| self.string(name, key).map(str::to_owned)).collect()
    }

    /// The values of a table's keys, which must all be among `known`.
    fn fields<'v, 'i, const N: usize>(
        &self,
        table: &'v DeTable<'i>,
        known: [&str; N],
    ) -> Result<[Option<&'v Value<'i>>; N]> {
        let unknown = table.keys().filter(|key| !known.contains(&&**key.get_ref()));
        if let Some(key) = unknown.min_by_key(|key| key.span().start) {
            let (name, start) = (key.get_ref(), key.span().start);
            let hint = suggestion(name, known);
            return Err(
                self.error(start, format!("unknown key `{name}` (known here: {}){hint}", list(known)))
            );
        }
        Ok(known.map(|key| table.get(key)))
    }

    /// The entries of a table that may be absent.
    fn entries<'v, 'i>(
        &self,
        value: Option<&'v Value<'i>>,
        key: &str,
    ) -> Result<impl Iterator<Item = (&'v str, &'v Value<'i>)>> {
        let table = value.map(|value| self.table(value, key)).transpose()?;
        Ok(table.into_iter().flatten().map(|(name, value)| (&**name.get_ref(), value)))
    }

    fn table<'v, 'i>(&self, value: &'v Value<'i>, key: &str) -> Result<&'v DeTable<'i>> {
        value.get_ref().as_table().ok_or_else(|| self.expected(value, key, "a table"))
    }

    fn array<'v, 'i>(&self, value: &'v Value<'i>, key: &str, form: &str) -> Result<&'v [Value<'i>]> {
        Ok(value.get_ref().as_array().ok_or_else(|| self.expected(value, key, form))?)
    }

    fn string<'v>(&self, value: &'v Value<'_>, key: &str) -> Result<&'v str> {
        value.get_ref().as_str().ok_or_else(|| self.expected(value, key, "a name in quotes"))
    }

    fn integer(&self, value: &Value<'_>, key: &str) -> Result<i64> {
        let number = value.get_ref().as_integer().ok_or_else(|| self.expected(value, key, "an integer"))?;
        i64::from_str_radix(number.as_str(), number.radix())
            .map_err(|_| self.at(value, format!("{number} does not fit in an int64")))
    }

    fn expected(&self, value: &Value<'_>, key: &str, form: &str) -> Error {
        self.at(value, format!("`{key}` must be {form}, not this {}", value.get_ref().type_str()))
    }

    fn syntax_error(&self, cause: &toml::de::Error) -> Error {
        const EXCERPT_CHARS: usize = 40;
        let Some(span) = cause.span() else { return error!(Invalid, "{}", cause.message()) };
        let rest = String::from_utf8_lossy(self.text.get(span.start..).unwrap_or_default());
        let excerpt: String =
            rest.chars().take_while(|char| !char.is_control()).take(EXCERPT_CHARS).collect();
        let place = if excerpt.is_empty() { String::new() } else { format!(", at `{excerpt}`") };
        self.error(span.start, format!("{}{place}", cause.message()))
    }

    fn at(&self, value: &Value<'_>, message: impl Display) -> Error {
        self.error(value.span().start, message)
    }

    fn error(&self, offset: usize, message: impl Display) -> Error {
        error!(Invalid, "line {}: {message}", 1 + count_lines(&self.text[..offset.min(self.text.len())]))
    }
}
