//! The syntax of a PIR file.

use std::fmt;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::error::{Result, ensure, error};
use crate::graph::format::limits;
use crate::ops::Attr;
use crate::tensor::{DType, Shape, TensorSpec};

/// The newest `version` that is read, which Paddle 3.3 writes.
const NEWEST_VERSION: u64 = 4;

/// The operators of a file's main block.
pub(super) fn read(bytes: &[u8]) -> Result<Vec<Op>> {
    limits::check_items(bytes.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count())?;
    // A list of ignored operators takes no memory.
    limits::check_operators(main_block::<IgnoredAny>(bytes)?.len())?;
    main_block(bytes)
}

fn main_block<'a, O: Deserialize<'a>>(bytes: &'a [u8]) -> Result<Vec<O>> {
    let file: File<O> = serde_json::from_slice(bytes).map_err(|cause| {
        let verdict =
            if cause.is_eof() { "the file is truncated" } else { "not a program saved by Paddle 3" };
        error!(Invalid, "{verdict}: {cause}")
    })?;
    let BaseCode { magic, version } = file.base_code;
    ensure!(magic == "pir", "its magic is `{magic}`, not `pir`");
    // A new version can move an operator's operands and rename its attributes.
    ensure!(
        version <= NEWEST_VERSION,
        "PIR version {version} is newer than this ringops, which reads up to version {NEWEST_VERSION}"
    );
    let block = file.program.regions.into_iter().flat_map(|region| region.blocks).next();
    Ok(block.ok_or_else(|| error!(Invalid, "the program has no block"))?.ops)
}

#[derive(Deserialize)]
struct File<O> {
    base_code: BaseCode,
    program: Module<O>,
}

#[derive(Deserialize)]
struct BaseCode {
    magic: String,
    version: u64,
}

#[derive(Deserialize)]
struct Module<O> {
    regions: Vec<Region<O>>,
}

#[derive(Deserialize)]
pub(super) struct Region<O> {
    pub blocks: Vec<Block<O>>,
}

#[derive(Deserialize)]
pub(super) struct Block<O> {
    #[serde(default)]
    pub args: Vec<Argument>,
    #[serde(default)]
    pub kwargs: Vec<Argument>,
    pub ops: Vec<O>,
}

/// A value that a block is entered with.
#[derive(Deserialize)]
pub(super) struct Argument {
    #[serde(rename = "#")]
    pub id: i64,
    #[serde(rename = "TT", default)]
    pub declared: Data,
}

#[derive(Deserialize)]
pub(super) struct Op {
    /// A dialect's number, a dot and a name; or `p` for a parameter.
    #[serde(rename = "#")]
    pub kind: String,
    #[serde(rename = "A", default)]
    pub attrs: Vec<Data>,
    #[serde(rename = "I", default)]
    pub operands: Vec<Operand>,
    #[serde(rename = "O", default)]
    results: Data,
    #[serde(rename = "OA", default)]
    result_attrs: Data,
    #[serde(default)]
    pub regions: Vec<Region<Op>>,
}

impl Op {
    /// Its name without the dialect.
    pub(super) fn name(&self) -> &str {
        self.kind.split_once('.').map_or(&self.kind, |(_, name)| name)
    }

    /// Each result's id and type.
    pub(super) fn results(&self) -> impl Iterator<Item = (i64, &Data)> {
        self.results.items().iter().filter_map(Data::node).map(|result| (result.id, &result.value))
    }

    /// The attributes that [`Attr`] can hold.
    pub(super) fn attributes(&self) -> impl Iterator<Item = (&str, Attr)> {
        named(&self.attrs)
    }

    pub(super) fn attribute(&self, wanted: &str) -> Option<Attr> {
        self.attributes().find_map(|(name, value)| (name == wanted).then_some(value))
    }

    pub(super) fn result_is_persistable(&self) -> bool {
        named(self.result_attrs.items()).any(|attr| attr == ("persistable", vec![true].into()))
    }
}

fn named(attrs: &[Data]) -> impl Iterator<Item = (&str, Attr)> {
    attrs.iter().filter_map(Data::node).filter_map(|attr| Some((&*attr.label, attr.value.attribute()?)))
}

#[derive(Deserialize)]
pub(super) struct Operand {
    /// 0 if the operand is absent.
    #[serde(rename = "%")]
    pub id: i64,
}

/// An object: a named attribute, a result with its type, or a value with its kind.
#[derive(Deserialize)]
pub(super) struct Node {
    #[serde(rename = "#", alias = "N", default)]
    label: Box<str>,
    #[serde(rename = "%", default)]
    id: i64,
    /// `VD` spells the floats that JSON lacks.
    #[serde(rename = "D", alias = "AT", alias = "TT", alias = "VD", default)]
    value: Data,
}

/// Any JSON value, in a tenth of the memory that `serde_json::Value` takes for PIR's small objects.
#[derive(Default)]
pub(super) enum Data {
    #[default]
    Null,
    Scalar(Attr),
    List(Box<[Data]>),
    Node(Box<Node>),
}

impl Data {
    fn node(&self) -> Option<&Node> {
        if let Self::Node(node) = self { Some(node) } else { None }
    }

    /// The items of a list; any other value is its own only item.
    fn items(&self) -> &[Data] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }

    pub(super) fn scalar(&self) -> Option<Attr> {
        match self {
            Self::Scalar(value) => Some(value.clone()),
            Self::Node(node) => match (&*node.label, node.value.scalar()?) {
                ("0.a_f32" | "0.a_f64", Attr::Str(word)) => word.parse().ok().map(Attr::Float),
                (_, value) => Some(value),
            },
            Self::Null | Self::List(_) => None,
        }
    }

    fn attribute(&self) -> Option<Attr> {
        let node = self.node().filter(|node| &*node.label != "1.a_place")?;
        match &node.value {
            Self::List(items) => items.iter().map(Self::scalar).collect::<Option<_>>().map(Attr::List),
            _ => self.scalar(),
        }
    }

    /// The types of the tensors that a value of this type holds: none if it is a result that
    /// nothing needs, and any number if it is a vector.
    pub(super) fn members(&self) -> &[Data] {
        match self.node().map(|node| (&*node.label, &node.value)) {
            None | Some(("NULL", _)) => &[],
            Some(("0.t_vec", members)) => members.items(),
            Some(_) => self.items(),
        }
    }

    /// The spec of a dense tensor type with one of our dtypes.
    pub(super) fn spec(&self) -> Result<Option<TensorSpec>> {
        let dense = self.node().filter(|node| &*node.label == "0.t_dtensor");
        let Some([element, dims, ..]) = dense.map(|node| node.value.items()) else { return Ok(None) };
        let dtype = match element.node().map_or("", |node| &node.label) {
            "0.t_bool" => DType::Bool,
            "0.t_i8" => DType::I8,
            "0.t_ui8" => DType::U8,
            "0.t_i32" => DType::I32,
            "0.t_i64" => DType::I64,
            "0.t_f16" => DType::F16,
            "0.t_bf16" => DType::BF16,
            "0.t_f32" => DType::F32,
            "0.t_f64" => DType::F64,
            "0.t_i16" => DType::I16,
            "0.t_c64" => DType::Complex64,
            "0.t_c128" => DType::Complex128,
            _ => return Ok(None),
        };
        let size = |dim: &Data| match dim {
            // Paddle may have multiplied an unknown size.
            Self::Scalar(Attr::Int(size)) => Ok((*size).max(-1)),
            _ => Err(error!(Invalid, "a result's shape is not a list of integers")),
        };
        let dims = dims.items().iter().map(size).collect::<Result<Vec<_>>>()?;
        Ok(Some(TensorSpec::new(dtype, Shape::from_signed(&dims)?)))
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(DataVisitor)
    }
}

struct DataVisitor;

impl<'de> Visitor<'de> for DataVisitor {
    type Value = Data;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Data, E> {
        Ok(Data::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Data, E> {
        Ok(Data::Scalar(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Data, E> {
        Ok(Data::Scalar(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Data, E> {
        Ok(Data::Scalar(i64::try_from(value).map_or(Attr::Float(value as f64), Attr::Int)))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Data, E> {
        Ok(Data::Scalar(value.into()))
    }

    fn visit_str<E>(self, value: &str) -> Result<Data, E> {
        Ok(Data::Scalar(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Data, A::Error> {
        Deserialize::deserialize(SeqAccessDeserializer::new(items)).map(Data::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Data, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(fields)).map(Data::Node)
    }
}
