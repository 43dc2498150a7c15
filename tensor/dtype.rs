use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::error::{Error, Result, error, list};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// One byte, 0 or 1. Read it as `u8`.
    Bool,
    /// `i8`
    I8,
    /// `u8`
    U8,
    /// `i32`
    I32,
    /// `i64`
    I64,
    /// [`f16`](struct@f16)
    F16,
    /// [`bf16`]
    BF16,
    /// `f32`
    F32,
    /// `f64`
    F64,
}

impl DType {
    /// In the order of the variants.
    pub(crate) const ALL: [DType; 9] =
        [Self::Bool, Self::I8, Self::U8, Self::I32, Self::I64, Self::F16, Self::BF16, Self::F32, Self::F64];

    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// Its numpy name, or `bfloat16`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
        }
    }

    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// The dtype of the [`Element`] that holds it.
    #[inline]
    pub(crate) fn stored(self) -> Self {
        if self == Self::Bool { Self::U8 } else { self }
    }

    /// Reads the number that Paddle's files and `dtype` attributes use.
    pub(crate) fn from_paddle(code: i64) -> Result<Self> {
        Ok(match code {
            0 => Self::Bool,
            2 => Self::I32,
            3 => Self::I64,
            4 => Self::F16,
            5 => Self::F32,
            6 => Self::F64,
            20 => Self::U8,
            21 => Self::I8,
            22 => Self::BF16,
            1 => return Err(Self::unsupported("int16")),
            23 => return Err(Self::unsupported("complex64")),
            24 => return Err(Self::unsupported("complex128")),
            _ => return Err(Self::unsupported(&format!("number {code}"))),
        })
    }

    /// The error for a dtype that a file names and we lack.
    pub(super) fn unsupported(name: &str) -> Error {
        error!(Invalid, "dtype {name} is not one of {}", list(Self::ALL))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Reads a [`DType::name`], in any letter case.
    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| Self::unsupported(&format!("`{name}`")))
    }
}

/// A Rust type that tensors can hold. Sealed.
pub trait Element: Copy + Send + Sync + PartialOrd + fmt::Debug + fmt::Display + sealed::Sealed {
    /// Its tag at run time.
    const DTYPE: DType;
}

mod sealed {
    /// Methods here would reach other crates through any `T: Element`, and clash with their own.
    pub trait Sealed: bytemuck::Pod {}
}

/// Conversions as by `as`: floats round to nearest; integers saturate, toward zero.
pub(crate) trait Convert: Element {
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident, $from:expr, $to:expr;)+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Sealed for $type {}

        impl Convert for $type {
            #[inline]
            fn from_f64(value: f64) -> Self {
                $from(value)
            }

            #[inline]
            fn to_f64(self) -> f64 {
                $to(self)
            }
        }
    )+};
}

elements! {
    i8: I8, |value| value as i8, f64::from;
    u8: U8, |value| value as u8, f64::from;
    i32: I32, |value| value as i32, f64::from;
    i64: I64, |value| value as i64, |value| value as f64;
    f16: F16, f16::from_f64, f64::from;
    bf16: BF16, bf16::from_f64, f64::from;
    f32: F32, |value| value as f32, f64::from;
    f64: F64, f64::from, f64::from;
}

/// Evaluates `$body` with `$alias` naming the [`Element`] of a dtype; `u8` stands for bool.
macro_rules! with_element {
    ($dtype:expr, $alias:ident => $body:expr) => {
        $crate::tensor::with_element!(@match $dtype, $alias, $body,
            Bool u8, I8 i8, U8 u8, I32 i32, I64 i64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    (@match $dtype:expr, $alias:ident, $body:expr, $($variant:ident $type:ty),+) => {
        match $dtype {$(
            $crate::tensor::DType::$variant => {
                type $alias = $type;
                $body
            }
        )+}
    };
}
pub(crate) use with_element;
