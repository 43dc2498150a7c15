//! `ringops ops`

use std::fmt::Display;

use crate::error::list;
use crate::{Registry, Result};

pub(super) fn describe(name: Option<&str>) -> Result<String> {
    let registry = Registry::builtin();
    let Some(name) = name else {
        let width = registry.iter().map(|def| def.name.len()).max().unwrap_or(0);
        return Ok(registry.iter().map(|def| format!("{:width$}  {}\n", def.name, def.summary)).collect());
    };
    let def = registry.get(name).ok_or_else(|| registry.unknown(name))?;
    let sections =
        [section("inputs", &def.inputs), section("outputs", &def.outputs), section("attributes", &def.attrs)];
    let in_place = if def.in_place.is_empty() { "" } else { "  It can write its output over its input.\n" };
    Ok(format!("{}: {}\n{}{in_place}", def.name, def.summary, sections.concat()))
}

fn section(title: &str, items: &[impl Display]) -> String {
    if items.is_empty() { String::new() } else { format!("  {:11} {}\n", format!("{title}:"), list(items)) }
}
