//! DLPack's structures, as its header declares them in major version 1.

use std::ffi::{CStr, c_void};

use pyo3::ffi::PyObject;
use ringops::{DType, Place};

pub const MAJOR_VERSION: u32 = 1;
pub const READ_ONLY: u64 = 1;
pub const IS_COPIED: u64 = 2;

pub const LEGACY_CAPSULE: &CStr = c"dltensor";
pub const VERSIONED_CAPSULE: &CStr = c"dltensor_versioned";
pub const EXCHANGE_CAPSULE: &CStr = c"dlpack_exchange_api";

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Device {
    pub kind: i32,
    pub index: i32,
}

impl Device {
    pub const CPU: i32 = 1;
    pub const CUDA: i32 = 2;
    const PINNED: i32 = 3;

    pub fn place(self) -> Option<Place> {
        match self.kind {
            Self::CPU | Self::PINNED => Some(Place::Cpu),
            Self::CUDA => Some(Place::Cuda(self.index as u32)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

/// Each of our dtypes, with its code.
const DTYPES: [(DType, u8); 19] = [
    (DType::F32, 2),
    (DType::F64, 2),
    (DType::F16, 2),
    (DType::BF16, 4),
    (DType::I64, 0),
    (DType::I32, 0),
    (DType::I8, 0),
    (DType::U8, 1),
    (DType::Bool, 6),
    (DType::I16, 0),
    (DType::U16, 1),
    (DType::U32, 1),
    (DType::U64, 1),
    (DType::Complex64, 5),
    (DType::Complex128, 5),
    (DType::F8E4M3FN, 10),
    (DType::F8E4M3FNUZ, 11),
    (DType::F8E5M2, 12),
    (DType::F8E5M2FNUZ, 13),
];

impl From<DType> for DataType {
    fn from(dtype: DType) -> Self {
        Self::of(DTYPES.into_iter().find(|(known, _)| *known == dtype).expect("every dtype has a code"))
    }
}

impl DataType {
    fn of((dtype, code): (DType, u8)) -> Self {
        Self { code, bits: 8 * dtype.size() as u8, lanes: 1 }
    }

    pub fn dtype(self) -> ringops::Result<DType> {
        let found = DTYPES.into_iter().find(|&known| Self::of(known) == self);
        // No dtype of ours has the name, so the library says which there are.
        found.map_or_else(|| self.name().parse(), |(dtype, _)| Ok(dtype))
    }

    fn name(self) -> String {
        let Self { code, bits, lanes } = self;
        let families = ["int", "uint", "float", "handle", "bfloat", "complex", "boolean"];
        let family = families.get(usize::from(code)).unwrap_or(&"float");
        format!("{family}{bits}{}", if lanes == 1 { String::new() } else { format!("x{lanes}") })
    }
}

#[repr(C)]
pub struct Tensor {
    pub data: *mut u8,
    pub device: Device,
    pub ndim: i32,
    pub dtype: DataType,
    pub shape: *const i64,
    /// In elements. Null stands for row-major.
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
pub struct Managed<Head = Tensor> {
    pub head: Head,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut c_void)>,
}

#[repr(C)]
pub struct Versioned {
    /// Its head is the major and the minor version. Only this is the same in all major versions.
    pub managed: Managed<[u32; 2]>,
    pub flags: u64,
    pub tensor: Tensor,
}

/// Functions that a tensor's class may offer, which spare the call of `__dlpack__`. They return 0,
/// or else have set an exception.
#[repr(C)]
pub struct Exchange {
    pub version: [u32; 2],
    older: *const c_void,
    allocate: *const c_void,
    pub export: unsafe extern "C" fn(*mut PyObject, *mut *mut Versioned) -> i32,
    import: *const c_void,
    describe: *const c_void,
    pub current_stream: unsafe extern "C" fn(i32, i32, *mut usize) -> i32,
}

// SAFETY: the table never changes, and its pointers are not followed.
unsafe impl Sync for Exchange {}
