use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use num_complex::Complex;

use crate::error::{Error, Result, error, list};

/// The type of a tensor's elements. Rings take all of them; compute operators take those up to `F64`.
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
    /// `i16`
    I16,
    /// `u16`
    U16,
    /// `u32`
    U32,
    /// `u64`
    U64,
    /// [`Complex<f32>`]
    Complex64,
    /// [`Complex<f64>`]
    Complex128,
    /// A float with 4 bits of exponent and 3 of fraction, and no infinity. Read it as `u8`.
    F8E4M3FN,
    /// As `F8E4M3FN`, with half the scale and with NaN in the place of -0. Read it as `u8`.
    F8E4M3FNUZ,
    /// A float with 5 bits of exponent and 2 of fraction. Read it as `u8`.
    F8E5M2,
    /// As `F8E5M2`, with half the scale, no infinity, and NaN in the place of -0. Read it as `u8`.
    F8E5M2FNUZ,
}

/// Each dtype with its name and size, in the order of the variants.
const TABLE: [(DType, &str, u8); 19] = [
    (DType::Bool, "bool", 1),
    (DType::I8, "int8", 1),
    (DType::U8, "uint8", 1),
    (DType::I32, "int32", 4),
    (DType::I64, "int64", 8),
    (DType::F16, "float16", 2),
    (DType::BF16, "bfloat16", 2),
    (DType::F32, "float32", 4),
    (DType::F64, "float64", 8),
    (DType::I16, "int16", 2),
    (DType::U16, "uint16", 2),
    (DType::U32, "uint32", 4),
    (DType::U64, "uint64", 8),
    (DType::Complex64, "complex64", 8),
    (DType::Complex128, "complex128", 16),
    (DType::F8E4M3FN, "float8_e4m3fn", 1),
    (DType::F8E4M3FNUZ, "float8_e4m3fnuz", 1),
    (DType::F8E5M2, "float8_e5m2", 1),
    (DType::F8E5M2FNUZ, "float8_e5m2fnuz", 1),
];

impl DType {
    /// In the order of the variants.
    pub(crate) const ALL: [DType; TABLE.len()] = {
        let (mut all, mut index) = ([Self::Bool; _], 0);
        while index < all.len() {
            assert!(TABLE[index].0 as usize == index);
            all[index] = TABLE[index].0;
            index += 1;
        }
        all
    };

    /// Those that compute operators and every engine take. The others only communicate.
    pub(crate) const BASIC: [DType; 9] =
        [Self::Bool, Self::I8, Self::U8, Self::I32, Self::I64, Self::F16, Self::BF16, Self::F32, Self::F64];

    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        TABLE[self as usize].2 as usize
    }

    /// Its name in numpy or torch.
    pub const fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    /// Whether it is float16, bfloat16, float32 or float64: a float that operators compute with.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether it is one of [`Self::BASIC`].
    #[inline]
    pub(crate) const fn is_basic(self) -> bool {
        (self as usize) < Self::BASIC.len()
    }

    pub(crate) const fn is_integer(self) -> bool {
        self.is_unsigned() || matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    pub(crate) const fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    pub(crate) const fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }

    pub(crate) const fn is_float8(self) -> bool {
        matches!(self, Self::F8E4M3FN | Self::F8E4M3FNUZ | Self::F8E5M2 | Self::F8E5M2FNUZ)
    }

    /// The dtype of a complex number's parts, or else itself. Elements are aligned to its size.
    #[inline]
    pub(crate) const fn real_part(self) -> Self {
        match self {
            Self::Complex64 => Self::F32,
            Self::Complex128 => Self::F64,
            real => real,
        }
    }

    /// `value` as an element of a basic dtype holds it.
    pub(crate) fn round(self, value: f64) -> Result<f64> {
        with_element!(self, T => Ok(Convert::to_f64(<T as Convert>::from_f64(value))))
    }

    /// Refuses a dtype that compute operators lack.
    pub(crate) fn expect_basic(self) -> Result<()> {
        if self.is_basic() { Ok(()) } else { Err(self.not_basic()) }
    }

    #[cold]
    pub(crate) fn not_basic(self) -> Error {
        error!(Invalid, "{self} can only be communicated; computing takes one of {}", list(Self::BASIC))
    }

    /// The dtype of the [`Element`] that holds it.
    #[inline]
    pub(crate) fn stored(self) -> Self {
        if self == Self::Bool || self.is_float8() { Self::U8 } else { self }
    }

    /// Reads the number that Paddle's files and `dtype` attributes use.
    pub(crate) fn from_paddle(code: i64) -> Result<Self> {
        Ok(match code {
            0 => Self::Bool,
            1 => Self::I16,
            2 => Self::I32,
            3 => Self::I64,
            4 => Self::F16,
            5 => Self::F32,
            6 => Self::F64,
            20 => Self::U8,
            21 => Self::I8,
            22 => Self::BF16,
            23 => Self::Complex64,
            24 => Self::Complex128,
            32 => Self::F8E4M3FN,
            33 => Self::F8E5M2,
            36 => Self::U16,
            37 => Self::U32,
            38 => Self::U64,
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
pub trait Element: Copy + Send + Sync + PartialEq + fmt::Debug + fmt::Display + sealed::Sealed {
    /// Its tag at run time.
    const DTYPE: DType;
}

mod sealed {
    /// Methods here would reach other crates through any `T: Element`, and clash with their own.
    pub trait Sealed: bytemuck::Pod {}
}

/// Conversions as by `as`: floats round to nearest; integers saturate, toward zero.
pub(crate) trait Convert: Element + PartialOrd {
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident $(, $from:expr, $to:expr)?;)+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Sealed for $type {}

        $(impl Convert for $type {
            #[inline]
            fn from_f64(value: f64) -> Self {
                $from(value)
            }

            #[inline]
            fn to_f64(self) -> f64 {
                $to(self)
            }
        })?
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
    i16: I16;
    u16: U16;
    u32: U32;
    u64: U64;
    Complex<f32>: Complex64;
    Complex<f64>: Complex128;
}

/// Evaluates `$body` with `$alias` naming the [`Element`] of a basic dtype; `u8` stands for bool.
/// For any other dtype, it returns an error from the calling function.
macro_rules! with_element {
    ($dtype:expr, $alias:ident => $body:expr) => {
        $crate::tensor::with_element!(@match $dtype, $alias, $body,
            Bool u8, I8 i8, U8 u8, I32 i32, I64 i64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    (@match $dtype:expr, $alias:ident, $body:expr, $($variant:ident $type:ty),+) => {
        match $dtype {
            $($crate::tensor::DType::$variant => {
                type $alias = $type;
                $body
            })+
            other => return Err(other.not_basic()),
        }
    };
}
pub(crate) use with_element;
