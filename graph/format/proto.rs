//! The parts of Paddle's protobuf messages that programs need. Other fields are skipped.

use prost::Message;
use prost::bytes::Bytes;
use prost::encoding::{WireType, decode_key, decode_varint};

use super::limits;
use crate::error::{Error, Result, error};
use crate::tensor::{DType, Shape, TensorSpec};

#[derive(Message)]
pub(super) struct ProgramDesc {
    #[prost(message, repeated, tag = "1")]
    pub blocks: Vec<BlockDesc>,
}

#[derive(Message)]
pub(super) struct BlockDesc {
    #[prost(message, repeated, tag = "3")]
    pub vars: Vec<VarDesc>,
    #[prost(message, repeated, tag = "4")]
    pub ops: Vec<OpDesc>,
}

#[derive(Message)]
pub(super) struct VarDesc {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub kind: Option<VarType>,
    #[prost(bool, tag = "3")]
    pub persistable: bool,
}

#[derive(Message)]
pub(super) struct VarType {
    #[prost(message, optional, tag = "3")]
    pub dense: Option<DenseTensorDesc>,
}

#[derive(Message)]
pub(super) struct DenseTensorDesc {
    #[prost(message, optional, tag = "1")]
    pub tensor: Option<TensorDesc>,
}

#[derive(Message)]
pub(super) struct TensorDesc {
    #[prost(int64, tag = "1")]
    pub data_type: i64,
    #[prost(int64, repeated, tag = "2")]
    pub dims: Vec<i64>,
}

impl TensorDesc {
    pub(super) fn spec(&self) -> Result<TensorSpec> {
        Ok(TensorSpec::new(DType::from_paddle(self.data_type)?, Shape::from_signed(&self.dims)?))
    }
}

#[derive(Clone, Message)]
pub(super) struct OpDesc {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<Slot>,
    #[prost(message, repeated, tag = "2")]
    pub outputs: Vec<Slot>,
    #[prost(string, tag = "3")]
    pub name: String,
    /// Each an [`Attr`], decoded only if it is wanted.
    #[prost(bytes = "bytes", repeated, tag = "4")]
    pub attrs: Vec<Bytes>,
}

#[derive(Clone, Message)]
pub(super) struct Slot {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "2")]
    pub variables: Vec<String>,
}

/// An [`Attr`] without its value.
#[derive(Message)]
pub(super) struct AttrName {
    #[prost(string, tag = "1")]
    pub name: String,
}

/// `kind` says which field holds the value.
#[derive(Message)]
pub(super) struct Attr {
    #[prost(int32, tag = "2")]
    pub kind: i32,
    #[prost(int32, tag = "3")]
    pub int: i32,
    #[prost(float, tag = "4")]
    pub float: f32,
    #[prost(bytes = "bytes", tag = "5")]
    pub string: Bytes,
    #[prost(int32, repeated, tag = "6")]
    pub ints: Vec<i32>,
    #[prost(float, repeated, tag = "7")]
    pub floats: Vec<f32>,
    #[prost(string, repeated, tag = "8")]
    pub strings: Vec<String>,
    #[prost(bool, tag = "10")]
    pub bool: bool,
    #[prost(bool, repeated, tag = "11")]
    pub bools: Vec<bool>,
    #[prost(int32, tag = "12")]
    pub block: i32,
    #[prost(int64, tag = "13")]
    pub long: i64,
    #[prost(int32, repeated, tag = "14")]
    pub blocks: Vec<i32>,
    #[prost(int64, repeated, tag = "15")]
    pub longs: Vec<i64>,
    #[prost(double, repeated, tag = "16")]
    pub doubles: Vec<f64>,
    #[prost(string, tag = "17")]
    pub variable: String,
    #[prost(string, repeated, tag = "18")]
    pub variables: Vec<String>,
    #[prost(double, tag = "19")]
    pub double: f64,
    #[prost(message, optional, tag = "20")]
    pub scalar: Option<Scalar>,
    #[prost(message, repeated, tag = "21")]
    pub scalars: Vec<Scalar>,
}

#[derive(Message)]
pub(super) struct Scalar {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(bool, tag = "2")]
    pub bool: bool,
    #[prost(int64, tag = "3")]
    pub long: i64,
    #[prost(double, tag = "4")]
    pub double: f64,
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Invalid, "truncated, damaged or not saved by Paddle: {cause}")
}

/// What a length-delimited field holds, as far as counting goes.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Program,
    Block,
    Var,
    VarType,
    Dense,
    Tensor,
    Op,
    Slot,
    Attr,
}

/// Counts what decoding a [`ProgramDesc`] would allocate; two bytes are enough to make a message.
#[derive(Default)]
pub(super) struct Census {
    operators: usize,
    variables: usize,
    items: usize,
}

impl Census {
    pub(super) fn check_limits(program: &[u8]) -> Result<()> {
        Self::default().count(program, Part::Program)
    }

    fn count(&mut self, mut bytes: &[u8], part: Part) -> Result<()> {
        self.operators += usize::from(part == Part::Op);
        self.variables += usize::from(part == Part::Var);
        limits::check_operators(self.operators)?;
        limits::check_variables(self.variables)?;
        while !bytes.is_empty() {
            let (tag, wire_type) = decode_key(&mut bytes).map_err(damaged)?;
            let len = match wire_type {
                WireType::Varint => decode_varint(&mut bytes).map(|_| 0).map_err(damaged)?,
                WireType::ThirtyTwoBit => 4,
                WireType::SixtyFourBit => 8,
                WireType::LengthDelimited => decode_varint(&mut bytes).map_err(damaged)?,
                WireType::StartGroup | WireType::EndGroup => {
                    return Err(damaged("unexpected protobuf group"));
                }
            };
            let left = bytes.len();
            let field = bytes.split_off(..len as usize);
            let field =
                field.ok_or_else(|| damaged(format!("a field needs {len} bytes, and {left} are left")))?;
            self.items += 1;
            match (part, tag) {
                _ if wire_type != WireType::LengthDelimited => {}
                (Part::Program, 1) => self.count(field, Part::Block)?,
                (Part::Block, 3) => self.count(field, Part::Var)?,
                (Part::Block, 4) => self.count(field, Part::Op)?,
                (Part::Var, 2) => self.count(field, Part::VarType)?,
                (Part::VarType, 3) => self.count(field, Part::Dense)?,
                (Part::Dense, 1) => self.count(field, Part::Tensor)?,
                (Part::Op, 1 | 2) => self.count(field, Part::Slot)?,
                (Part::Op, 4) => self.count(field, Part::Attr)?,
                // Packed numbers, which may take one byte each.
                (Part::Tensor, 2) | (Part::Attr, 6 | 7 | 11 | 14..=16) => self.items += field.len(),
                _ => {}
            }
            limits::check_items(self.items)?;
        }
        Ok(())
    }
}
