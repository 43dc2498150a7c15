//! Writes a printed PIR program as Paddle saves one.

use std::collections::HashMap;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::pir_dump::{Dump, Id, Op, Type};
use crate::error::{Result, error};
use crate::ops::Attr;

/// Attributes with an item for each result, which a saved file keeps apart from the others.
const OF_RESULTS: [&str; 6] =
    ["persistable", "stop_gradient", "trainable", "is_parameter", "is_distributed", "need_clip"];

pub(super) fn encode(dump: Dump) -> Result<Vec<u8>> {
    let mut file = br#"{"base_code":{"magic":"pir","version":4},"program":{"regions":["#.to_vec();
    let region = Region { blocks: [Block { args: Vec::new(), ops: Ops(&dump.ops, &dump.types) }] };
    serde_json::to_writer(&mut file, &region).map_err(|cause| error!(Invalid, "{cause}"))?;
    file.extend(b"]}}");
    Ok(file)
}

type Types = HashMap<Id, Type>;

#[derive(Serialize)]
struct Region<'a> {
    blocks: [Block<'a>; 1],
}

#[derive(Serialize)]
struct Block<'a> {
    args: Vec<Value>,
    ops: Ops<'a>,
}

/// Operators are written one at a time, since a [`Value`] takes many times the memory of its text.
struct Ops<'a>(&'a [Op<'a>], &'a Types);

impl Serialize for Ops<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|op| SavedOp::new(op, self.1)))
    }
}

#[derive(Serialize)]
struct SavedOp<'a> {
    #[serde(rename = "#")]
    kind: String,
    #[serde(rename = "A")]
    attrs: Vec<Named<'a>>,
    #[serde(rename = "OA")]
    result_attrs: Vec<Named<'a>>,
    #[serde(rename = "I")]
    operands: Vec<Operand>,
    #[serde(rename = "O")]
    results: Vec<Value>,
    regions: Vec<Region<'a>>,
}

#[derive(Serialize)]
struct Operand {
    #[serde(rename = "%")]
    id: Id,
}

#[derive(Serialize)]
struct Named<'a> {
    #[serde(rename = "N")]
    name: &'a str,
    #[serde(rename = "AT")]
    value: Tagged,
}

#[derive(Serialize)]
#[serde(tag = "#", content = "D")]
enum Tagged {
    #[serde(rename = "0.a_bool")]
    Bool(bool),
    #[serde(rename = "0.a_i64")]
    Int(i64),
    /// As text, which can also say `inf`.
    #[serde(rename = "0.a_f64")]
    Float(String),
    #[serde(rename = "0.a_str")]
    Text(String),
    #[serde(rename = "0.a_array")]
    List(Vec<Tagged>),
}

impl Tagged {
    /// A whole float is printed like an integer, so `is_float` tells what the look cannot.
    fn new(value: &Attr, is_float: bool) -> Self {
        match value {
            Attr::Bool(value) => Self::Bool(*value),
            Attr::Int(value) if is_float => Self::Float(value.to_string()),
            Attr::Int(value) => Self::Int(*value),
            Attr::Float(value) => Self::Float(format!("{value:?}")),
            Attr::Str(value) => Self::Text(value.clone()),
            Attr::List(items) => {
                let is_float = items.iter().any(|item| matches!(item, Attr::Float(_)));
                Self::List(items.iter().map(|item| Self::new(item, is_float)).collect())
            }
        }
    }
}

impl<'a> SavedOp<'a> {
    fn new(op: &'a Op<'a>, types: &'a Types) -> Self {
        let name = match op.name {
            "get_parameter" => "parameter",
            "full" if is_a_rounded_integer(op, types) => "full_with_rounded_value",
            name => name,
        };
        let named = |(key, value): &'a (&str, Attr)| Named {
            name: key,
            value: Tagged::new(value, (name, *key) == ("full", "value")),
        };
        let (result_attrs, attrs) =
            op.attrs.iter().map(named).partition(|attr| OF_RESULTS.contains(&attr.name));
        // A loop's argument has the type of its result, and either may be unused.
        let arguments = op.regions.first().map_or(&[][..], |block| &block.arguments);
        let typed = |key: &str, own: &[Id], partners: &[Id]| {
            let entry = |(index, id): (usize, &Id)| {
                let declared = types.get(id).or_else(|| types.get(partners.get(index)?));
                json!({ key: id, "TT": saved_type(declared.unwrap_or(&Type::Other)) })
            };
            own.iter().enumerate().map(entry).collect()
        };
        let regions = op.regions.iter().map(|block| Region {
            blocks: [Block { args: typed("#", &block.arguments, &op.results), ops: Ops(&block.ops, types) }],
        });
        Self {
            kind: format!("{}.{name}", op.dialect),
            attrs,
            result_attrs,
            operands: op.operands.iter().map(|&id| Operand { id }).collect(),
            results: typed("%", &op.results, arguments),
            regions: regions.collect(),
        }
    }
}

/// From a million on, an integer's last digits are lost. It must not pass for a known size or count.
fn is_a_rounded_integer(op: &Op, types: &Types) -> bool {
    let declared = op.results.first().and_then(|id| types.get(id));
    matches!(declared, Some(Type::Tensor(element, _)) if element.starts_with('i'))
        && op.attrs.iter().any(|attr| matches!(attr, ("value", Attr::Float(value)) if value.abs() >= 1e6))
}

fn saved_type(declared: &Type) -> Value {
    match declared {
        Type::Null => json!({ "#": "NULL" }),
        Type::Other => json!({ "#": "other" }),
        Type::Vector(members) => {
            json!({ "#": "0.t_vec", "D": members.iter().map(saved_type).collect::<Value>() })
        }
        Type::Tensor(element, sizes) => {
            let element = match element.as_str() {
                "b" => "bool",
                "u8" => "ui8",
                other => other,
            };
            json!({ "#": "0.t_dtensor", "D": [{ "#": format!("0.t_{element}") }, sizes] })
        }
    }
}
