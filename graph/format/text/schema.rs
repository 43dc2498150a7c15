//! The fields of Paddle's protobuf messages by name, and a writer of their wire form.

use prost::encoding;

pub(super) type Schema = &'static [Field];
/// A field's name, tag and kind.
pub(super) type Field = (&'static str, u32, Kind);
/// The names of an enum's values.
pub(super) type Names = &'static [(&'static str, i64)];

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Int,
    Bool,
    Float,
    Double,
    Text,
    Enum(Names),
    Message(Schema),
    /// A field that no program needs.
    Unread,
    /// A line of Python's that `to_string(with_details=True)` adds.
    Remark,
}

use Kind::{Bool, Double, Enum, Float, Int, Message, Remark, Text, Unread};

pub(super) const PROGRAM: Schema = &[
    ("blocks", 1, Message(BLOCK)),
    ("op_compatible_map", 3, Unread),
    ("version", 4, Unread),
    ("op_version_map", 5, Unread),
];

pub(super) const BLOCK: Schema = &[
    ("idx", 1, Int),
    ("parent_idx", 2, Int),
    ("vars", 3, Message(VARIABLE)),
    ("ops", 4, Message(OPERATOR)),
    ("forward_block_idx", 5, Int),
];

pub(super) const VARIABLE: Schema = &[
    ("name", 1, Text),
    ("type", 2, Message(VARIABLE_TYPE)),
    ("persistable", 3, Bool),
    ("need_check_feed", 4, Bool),
    ("is_parameter", 5, Bool),
    ("stop_gradient", 6, Bool),
    ("attrs", 7, Unread),
    ("error_clip", 0, Remark),
    ("trainable", 0, Remark),
    ("optimize_attr", 0, Remark),
    ("regularizer", 0, Remark),
    ("gradient_clip_attr", 0, Remark),
    ("do_model_average", 0, Remark),
    ("need_clip", 0, Remark),
];

/// Paddle 3 says `dense_tensor` for `lod_tensor`.
pub(super) const VARIABLE_TYPE: Schema = &[
    ("type", 1, Enum(TYPES)),
    ("selected_rows", 2, Unread),
    ("lod_tensor", 3, Message(DENSE_TENSOR)),
    ("dense_tensor", 3, Message(DENSE_TENSOR)),
    ("tensor_array", 4, Unread),
    ("reader", 5, Unread),
    ("tuple", 7, Unread),
    ("string", 8, Unread),
    ("strings", 9, Unread),
    ("vocab", 10, Unread),
    ("sparse_coo", 11, Unread),
    ("sparse_csr", 12, Unread),
];

pub(super) const DENSE_TENSOR: Schema =
    &[("tensor", 1, Message(TENSOR)), ("lod_level", 2, Int), ("legacy_lod_level", 2, Int)];

pub(super) const TENSOR: Schema = &[("data_type", 1, Enum(TYPES)), ("dims", 2, Int)];

pub(super) const OPERATOR: Schema = &[
    ("inputs", 1, Message(SLOT)),
    ("outputs", 2, Message(SLOT)),
    ("type", 3, Text),
    ("attrs", 4, Message(ATTRIBUTE)),
    ("is_target", 5, Bool),
];

pub(super) const SLOT: Schema = &[("parameter", 1, Text), ("arguments", 2, Text)];

pub(super) const ATTRIBUTE: Schema = &[
    ("name", 1, Text),
    ("type", 2, Enum(ATTRIBUTE_TYPES)),
    ("i", 3, Int),
    ("f", 4, Float),
    ("s", 5, Text),
    ("ints", 6, Int),
    ("floats", 7, Float),
    ("strings", 8, Text),
    ("b", 10, Bool),
    ("bools", 11, Bool),
    ("block_idx", 12, Int),
    ("l", 13, Int),
    ("blocks_idx", 14, Int),
    ("longs", 15, Int),
    ("float64s", 16, Double),
    ("var_name", 17, Text),
    ("vars_name", 18, Text),
    ("float64", 19, Double),
    ("scalar", 20, Message(SCALAR)),
    ("scalars", 21, Message(SCALAR)),
];

const SCALAR: Schema = &[
    ("type", 1, Enum(&[("BOOLEAN", 1), ("LONG", 2), ("FLOAT64", 3), ("COMPLEX128", 4)])),
    ("b", 2, Bool),
    ("i", 3, Int),
    ("r", 4, Double),
    ("c", 5, Unread),
];

#[rustfmt::skip]
pub(super) const ATTRIBUTE_TYPES: Names = &[
    ("INT", 0), ("FLOAT", 1), ("STRING", 2), ("INTS", 3), ("FLOATS", 4), ("STRINGS", 5), ("BOOLEAN", 6),
    ("BOOLEANS", 7), ("BLOCK", 8), ("LONG", 9), ("BLOCKS", 10), ("LONGS", 11), ("FLOAT64S", 12), ("VAR", 13),
    ("VARS", 14), ("FLOAT64", 15), ("SCALAR", 16), ("SCALARS", 17),
];

/// The types of elements and of variables, with the names that Python prints for the former.
#[rustfmt::skip]
pub(super) const TYPES: Names = &[
    ("BOOL", 0), ("INT16", 1), ("INT32", 2), ("INT64", 3), ("FP16", 4), ("FLOAT16", 4), ("FP32", 5),
    ("FLOAT32", 5), ("FP64", 6), ("FLOAT64", 6), ("LOD_TENSOR", 7), ("DENSE_TENSOR", 7), ("SELECTED_ROWS", 8),
    ("FEED_MINIBATCH", 9), ("FETCH_LIST", 10), ("STEP_SCOPES", 11), ("LOD_RANK_TABLE", 12),
    ("LOD_TENSOR_ARRAY", 13), ("DENSE_TENSOR_ARRAY", 13), ("PLACE_LIST", 14), ("READER", 15), ("RAW", 17),
    ("TUPLE", 18), ("SIZE_T", 19), ("UINT8", 20), ("INT8", 21), ("BF16", 22), ("BFLOAT16", 22),
    ("COMPLEX64", 23), ("COMPLEX128", 24), ("STRING", 25), ("STRINGS", 26), ("VOCAB", 27), ("FEED_LIST", 28),
    ("PSTRING", 29), ("SPARSE_COO", 30), ("SPARSE_CSR", 31), ("FP8_E4M3FN", 32), ("FLOAT8_E4M3FN", 32),
    ("FP8_E5M2", 33), ("FLOAT8_E5M2", 33), ("UINT16", 36), ("UINT32", 37), ("UINT64", 38),
];

pub(super) fn number_of(names: Names, wanted: &str) -> Option<i64> {
    names.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|&(_, number)| number)
}

pub(super) fn field(schema: Schema, wanted: &str) -> Option<Field> {
    schema.iter().find(|(name, ..)| *name == wanted).copied()
}

/// Writes one message. A field's name must be in its schema.
pub(super) struct Writer {
    pub schema: Schema,
    pub bytes: Vec<u8>,
}

impl Writer {
    pub(super) fn new(schema: Schema) -> Self {
        Self { schema, bytes: Vec::new() }
    }

    fn field(&self, name: &str) -> Field {
        field(self.schema, name).expect("the name is one of the schema's")
    }

    /// Also for booleans and enums.
    pub(super) fn int(&mut self, name: &str, value: i64) -> &mut Self {
        encoding::int64::encode(self.field(name).1, &value, &mut self.bytes);
        self
    }

    pub(super) fn float(&mut self, name: &str, value: f64) -> &mut Self {
        match self.field(name) {
            (_, tag, Float) => encoding::float::encode(tag, &(value as f32), &mut self.bytes),
            (_, tag, _) => encoding::double::encode(tag, &value, &mut self.bytes),
        }
        self
    }

    /// For a string, or a message's bytes.
    pub(super) fn bytes(&mut self, name: &str, value: impl AsRef<[u8]>) -> &mut Self {
        encoding::encode_key(self.field(name).1, encoding::WireType::LengthDelimited, &mut self.bytes);
        encoding::encode_varint(value.as_ref().len() as u64, &mut self.bytes);
        self.bytes.extend(value.as_ref());
        self
    }
}

impl AsRef<[u8]> for Writer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
