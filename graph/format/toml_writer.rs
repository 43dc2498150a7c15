//! Any program, written as the TOML program file.

use std::collections::{BTreeMap, BTreeSet};

use toml_writer::{ToTomlKey, ToTomlValue};

use super::TOML_VERSION;
use crate::error::list;
use crate::graph::Program;
use crate::ops::{Attr, OpDesc, Registry};

impl Program {
    /// The text of a TOML program file that runs and checks as this program does.
    pub fn to_toml(&self) -> String {
        let mut text = format!("version = {TOML_VERSION}\n");
        if OpDesc::with_nested(&self.ops).any(|op| op.from_paddle) {
            text += "from_paddle = true\n";
        }
        if !self.fetch.is_empty() {
            text += &format!("fetch = {}\n", names(&self.fetch));
        }
        let mut uses = Uses::default();
        uses.note(&self.ops);
        uses.read(&self.fetch);
        let persistable = self.variables.iter().filter(|(_, variable)| variable.persistable);
        let others = uses.written.iter().copied().chain(persistable.map(|(name, _)| name));
        let others: BTreeSet<_> = others.filter(|name| !uses.inputs.contains(name)).collect();
        for (title, names) in [("inputs", uses.inputs), ("variables", others)] {
            text += &section(title, names.into_iter().filter_map(|name| self.declaration(name)).collect());
        }
        text +=
            &section("rings", self.rings.iter().map(|(id, groups)| format!("{id} = {groups:?}\n")).collect());
        text.extend(self.ops.iter().map(|op| operator(op, "op")));
        text
    }

    fn declaration(&self, name: &str) -> Option<String> {
        let variable = self.variables.get(name)?;
        let (key, spec) = (name.to_toml_key(), variable.spec?);
        let persistable = if variable.persistable { ", persistable = true" } else { "" };
        Some(format!("{key} = {{ dtype = \"{}\", shape = {}{persistable} }}\n", spec.dtype, spec.shape))
    }
}

#[derive(Default)]
struct Uses<'a> {
    /// The variables that are read before they are written.
    inputs: BTreeSet<&'a String>,
    written: BTreeSet<&'a String>,
}

impl<'a> Uses<'a> {
    fn read(&mut self, names: impl IntoIterator<Item = &'a String>) {
        self.inputs.extend(names.into_iter().filter(|name| !self.written.contains(name)));
    }

    fn note(&mut self, ops: &'a [OpDesc]) {
        for op in ops {
            self.read(op.inputs.values().flatten());
            op.blocks.iter().for_each(|block| self.note(block));
            // `feed` marks its variable as an input, and writes nothing.
            let outputs = if op.name == "feed" { &mut self.inputs } else { &mut self.written };
            outputs.extend(op.outputs.values().flatten());
        }
    }
}

fn section(name: &str, lines: String) -> String {
    if lines.is_empty() { lines } else { format!("\n[{name}]\n{lines}") }
}

/// `table` is the name of the array of tables that it goes in.
fn operator(op: &OpDesc, table: &str) -> String {
    let mut text = format!("\n[[{table}]]\ntype = {}\n", op.name.to_toml_value());
    text += &inline_table("inputs", slots(&op.inputs));
    text += &inline_table("outputs", slots(&op.outputs));
    let attrs: BTreeMap<_, _> = match Registry::builtin().get(&op.name).filter(|_| op.from_paddle) {
        Some(def) => def.attrs_to_state(op).collect(),
        None => op.attrs.iter().map(|(name, attr)| (name.as_str(), attr)).collect(),
    };
    text += &inline_table("attrs", attrs.into_iter().map(|(name, attr)| (name, value(attr))).collect());
    for block in &op.blocks {
        text += &format!("\n[[{table}.block]]\n");
        text.extend(block.iter().map(|op| operator(op, &format!("{table}.block.op"))));
    }
    text
}

fn inline_table(name: &str, entries: Vec<(&str, String)>) -> String {
    if entries.is_empty() {
        return String::new();
    }
    format!(
        "{name} = {{ {} }}\n",
        list(entries.iter().map(|(key, value)| format!("{} = {value}", key.to_toml_key())))
    )
}

fn slots(slots: &BTreeMap<String, Vec<String>>) -> Vec<(&str, String)> {
    let variables = |variables: &[String]| match variables {
        [name] => name.to_toml_value(),
        _ => names(variables),
    };
    slots.iter().map(|(slot, names)| (slot.as_str(), variables(names))).collect()
}

fn names(names: &[String]) -> String {
    format!("[{}]", list(names.iter().map(|name| name.to_toml_value())))
}

fn value(attr: &Attr) -> String {
    match attr {
        Attr::Str(text) => text.to_toml_value(),
        Attr::List(items) => format!("[{}]", list(items.iter().map(value))),
        Attr::Float(number) if number.is_nan() => "nan".to_owned(),
        Attr::Bool(_) | Attr::Int(_) | Attr::Float(_) => attr.to_string(),
    }
}
