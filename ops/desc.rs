//! An operator as a program states it: a type name, variable names and untyped attributes.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::error::list;

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attr {
    /// A boolean.
    Bool(bool),
    /// An integer of any width.
    Int(i64),
    /// A float of any width.
    Float(f64),
    /// A string.
    Str(String),
    /// A list of values of one kind.
    List(Vec<Attr>),
}

macro_rules! conversions {
    ($($type:ty => $variant:ident),+) => {$(
        impl From<$type> for Attr {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )+};
}
conversions!(bool => Bool, i32 => Int, u32 => Int, i64 => Int, f32 => Float, f64 => Float, &str => Str, String => Str);

impl<T: Into<Attr>> From<Vec<T>> for Attr {
    fn from(values: Vec<T>) -> Self {
        Self::List(values.into_iter().map(Into::into).collect())
    }
}

impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Str(value) => write!(f, "{value:?}"),
            Self::List(values) => write!(f, "[{}]", list(values)),
        }
    }
}

/// One use of an operator: its type, the variables in its slots, and its attributes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OpDesc {
    pub(crate) name: String,
    /// Slot to variables. A slot with no variables is left out.
    pub(crate) inputs: BTreeMap<String, Vec<String>>,
    pub(crate) outputs: BTreeMap<String, Vec<String>>,
    pub(crate) attrs: BTreeMap<String, Attr>,
    /// Saved by Paddle: unknown attributes are bookkeeping, and `rank` and `nranks` default to
    /// Paddle's values instead of the ring's.
    pub(crate) from_paddle: bool,
    /// Its line in a hand-written file.
    pub(crate) line: Option<usize>,
    /// The blocks that it controls, if it is `while`, `conditional_block` or the like. They use
    /// the program's variables.
    pub(crate) blocks: Vec<Vec<OpDesc>>,
    /// Where the file has it, if operators have been added or blocks laid out in line.
    pub(crate) position: Option<Position>,
}

/// An operator's place among nested blocks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Position {
    /// The index in the main block of this operator, or of the one whose blocks hold it.
    pub(crate) outermost: usize,
    /// Its index in its own block.
    pub(crate) index: usize,
    /// Names the operators around it, as in ` in op 3 (while)`.
    pub(crate) within: Arc<str>,
}

impl OpDesc {
    /// An operator of the named type, with no variables or attributes yet.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// These operators and those in their blocks, in the order written.
    pub(crate) fn with_nested(ops: &[Self]) -> impl Iterator<Item = &Self> {
        let mut open = vec![ops.iter()];
        std::iter::from_fn(move || {
            loop {
                if let Some(op) = open.last_mut()?.next() {
                    open.extend(op.blocks.iter().rev().map(|block| block.iter()));
                    return Some(op);
                }
                open.pop();
            }
        })
    }

    /// Adds a variable to an input slot.
    #[must_use]
    pub fn input(mut self, slot: &str, variable: impl Into<String>) -> Self {
        self.inputs.entry(slot.to_owned()).or_default().push(variable.into());
        self
    }

    /// Adds a variable to an output slot.
    #[must_use]
    pub fn output(mut self, slot: &str, variable: impl Into<String>) -> Self {
        self.outputs.entry(slot.to_owned()).or_default().push(variable.into());
        self
    }

    /// Adds a block for control flow to run, such as the body of a `while`.
    #[must_use]
    pub fn block(mut self, ops: impl IntoIterator<Item = Self>) -> Self {
        self.blocks.push(ops.into_iter().collect());
        self
    }

    /// Sets an attribute.
    #[must_use]
    pub fn attr(mut self, name: &str, value: impl Into<Attr>) -> Self {
        self.attrs.insert(name.to_owned(), value.into());
        self
    }
}
