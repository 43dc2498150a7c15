//! Any program, written as the TOML program file.

use std::collections::{BTreeMap, BTreeSet};

use toml_writer::{ToTomlKey, ToTomlValue};

use super::TOML_VERSION;
use crate::error::list;
use crate::graph::Program;
use crate::ops::{Attr, OpDesc, Registry};

impl Program {
    /// The text of a TOML program file that does what this program does.
    pub fn to_toml(&self) -> String {
        let mut text = format!("version = {TOML_VERSION}\n");
        if !self.fetch.is_empty() {
            text += &format!("fetch = {}\n", names(&self.fetch));
        }
        let inputs = self.read_before_written().into_iter().filter_map(|name| self.declaration(name));
        text += &section("inputs", inputs.collect());
        text +=
            &section("rings", self.rings.iter().map(|(id, groups)| format!("{id} = {groups:?}\n")).collect());
        text.extend(self.ops.iter().map(operator));
        text
    }

    fn read_before_written(&self) -> BTreeSet<&String> {
        let (mut read, mut written) = (BTreeSet::new(), BTreeSet::new());
        for op in &self.ops {
            read.extend(op.inputs.values().flatten().filter(|name| !written.contains(name)));
            // `feed` marks its variable as an input, and writes nothing.
            let outputs = if op.name == "feed" { &mut read } else { &mut written };
            outputs.extend(op.outputs.values().flatten());
        }
        read.extend(self.fetch.iter().filter(|name| !written.contains(name)));
        read
    }

    fn declaration(&self, name: &str) -> Option<String> {
        let variable = self.variables.get(name)?;
        let (key, spec) = (name.to_toml_key(), variable.spec?);
        let persistable = if variable.persistable { ", persistable = true" } else { "" };
        Some(format!("{key} = {{ dtype = \"{}\", shape = {}{persistable} }}\n", spec.dtype, spec.shape))
    }
}

fn section(name: &str, lines: String) -> String {
    if lines.is_empty() { lines } else { format!("\n[{name}]\n{lines}") }
}

fn operator(op: &OpDesc) -> String {
    let mut text = format!("\n[[op]]\ntype = {}\n", op.name.to_toml_value());
    text += &inline_table("inputs", slots(&op.inputs));
    text += &inline_table("outputs", slots(&op.outputs));
    let attrs: BTreeMap<_, _> = match Registry::builtin().get(&op.name).filter(|_| op.from_paddle) {
        Some(def) => def.attrs_to_state(op).collect(),
        None => op.attrs.iter().map(|(name, attr)| (name.as_str(), attr)).collect(),
    };
    text += &inline_table("attrs", attrs.into_iter().map(|(name, attr)| (name, value(attr))).collect());
    if !op.nested.is_empty() {
        text += &format!(
            "# Its blocks are not shown: {}\n",
            list(op.nested.iter().map(|name| name.to_toml_key()))
        );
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
