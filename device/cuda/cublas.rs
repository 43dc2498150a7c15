//! Matrix products through cuBLAS, which is opened at the first one.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use lazy_static::lazy_static;

use super::api::CUstream;
use super::driver::Context;
use super::library::{Wanted, constants, function_table};
use super::{CudaDevice, CudaStream};
use crate::device::{Stream, lock};
use crate::error::{Result, error};

type Handle = *mut c_void;
type Operation = c_int;
type DataType = c_int;

constants! {
    cudarc::cublas::sys::cublasComputeType_t { CUBLAS_COMPUTE_32F = 68, CUBLAS_COMPUTE_64F = 70 }
    cudarc::cublas::sys::cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT = -1 }
    cudarc::cublas::sys::cublasMath_t { CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16 }
    cudarc::cublas::sys::cublasOperation_t { CUBLAS_OP_N = 0, CUBLAS_OP_T = 1 }
    cudarc::cublas::sys::cudaDataType_t { CUDA_R_32F = 0, CUDA_R_64F = 1, CUDA_R_16F = 2, CUDA_R_16BF = 14 }
    cudarc::cublas::sys::libraryPropertyType_t { MAJOR_VERSION = 0, MINOR_VERSION = 1 }
}

function_table!(Cublas as in cudarc::cublas::sys {
    cublasGetProperty(c_int, *mut c_int) -> c_int;
    cublasGetStatusString(c_int) -> *const c_char;
    cublasCreate_v2(*mut Handle) -> c_int;
    cublasDestroy_v2(Handle) -> c_int;
    cublasSetMathMode(Handle, c_int) -> c_int;
    cublasSetStream_v2(Handle, CUstream) -> c_int;
    cublasGemmEx_64(
        Handle, Operation, Operation, i64, i64, i64,
        *const c_void, *const c_void, DataType, i64, *const c_void, DataType, i64,
        *const c_void, *mut c_void, DataType, i64, c_int, c_int
    ) -> c_int;
});

const WANTED: Wanted = Wanted {
    title: "cuBLAS",
    variable: "RINGOPS_CUBLAS_LIBRARY",
    files: &["libcublas.so.13", "libcublas.so.12"],
    wheel: "nvidia-cublas-cu12",
};

lazy_static! {
    static ref CUBLAS: Result<Cublas> = WANTED.open().and_then(Cublas::load);
}

fn cublas() -> Result<&'static Cublas> {
    CUBLAS.as_ref().map_err(Clone::clone)
}

/// The version and the file in use.
pub(crate) fn describe() -> Result<String> {
    let cublas = cublas()?;
    let [major, minor] = [MAJOR_VERSION, MINOR_VERSION].map(|property| {
        let mut value = 0;
        // SAFETY: it writes the one integer.
        unsafe { (cublas.cublasGetProperty)(property, &mut value) };
        value
    });
    Ok(format!("{major}.{minor} ({})", cublas.found.path.display()))
}

impl Cublas {
    /// Turns a status into an error; `action` completes "cuBLAS cannot ...".
    fn checked(&self, action: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let reason = unsafe { CStr::from_ptr((self.cublasGetStatusString)(status)) }.to_string_lossy();
        Err(error!(Device, "cuBLAS cannot {action}: {reason} (status {status})"))
    }
}

/// One GPU's cuBLAS handle.
pub(super) struct Blas {
    cublas: &'static Cublas,
    handle: usize,
    context: Arc<Context>,
}

impl Blas {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let cublas = cublas()?;
        let _current = context.make_current()?;
        let mut handle = ptr::null_mut();
        // SAFETY: it writes the handle, which belongs to the current context.
        cublas.checked("start", unsafe { (cublas.cublasCreate_v2)(&mut handle) })?;
        let blas = Self { cublas, handle: handle as usize, context: Arc::clone(context) };
        // TF32 stays off, and partial sums of 16-bit products stay in f32.
        let mode = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle lives.
        cublas.checked("set its precision", unsafe { (cublas.cublasSetMathMode)(handle, mode) })?;
        Ok(blas)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let _current = self.context.make_current();
        // SAFETY: made in `new`. The call waits for queued products.
        unsafe { (self.cublas.cublasDestroy_v2)(self.handle as Handle) };
    }
}

/// The element types that cuBLAS multiplies for us.
#[derive(Clone, Copy)]
pub(crate) enum Precision {
    F16,
    BF16,
    F32,
    F64,
}

impl CudaDevice {
    /// Queues the product of two row-major matrices, each an address and whether it is transposed.
    ///
    /// # Safety
    /// After transposing they are `rows` x `depth` and `depth` x `columns`, and `output` is
    /// `rows` x `columns`, all on this GPU.
    pub(crate) unsafe fn multiply(
        &self,
        stream: &Stream,
        precision: Precision,
        [rows, depth, columns]: [usize; 3],
        [(left, left_transposed), (right, right_transposed)]: [(u64, bool); 2],
        output: u64,
    ) -> Result<()> {
        let mut slot = lock(&self.blas);
        let blas = match &mut *slot {
            Some(blas) => blas,
            empty => empty.insert(Blas::new(&self.context)?),
        };
        let (cublas, handle) = (blas.cublas, blas.handle as Handle);
        let launch = stream.native::<CudaStream>()?.begin_launch()?;
        // SAFETY: both handles live, and the lock keeps other threads from cuBLAS's.
        cublas.checked("select a stream", unsafe { (cublas.cublasSetStream_v2)(handle, launch.stream) })?;

        let single = (CUBLAS_COMPUTE_32F, ptr::from_ref(&1f32).cast());
        let (data, (compute, one)) = match precision {
            Precision::F16 => (CUDA_R_16F, single),
            Precision::BF16 => (CUDA_R_16BF, single),
            Precision::F32 => (CUDA_R_32F, single),
            Precision::F64 => (CUDA_R_64F, (CUBLAS_COMPUTE_64F, ptr::from_ref(&1f64).cast())),
        };
        let zero_of_either_width = ptr::from_ref(&0u64).cast();
        let layout = |rows: usize, columns: usize, transposed| match transposed {
            true => (CUBLAS_OP_T, rows as i64),
            false => (CUBLAS_OP_N, columns as i64),
        };
        let (left_operation, left_stride) = layout(rows, depth, left_transposed);
        let (right_operation, right_stride) = layout(depth, columns, right_transposed);
        // cuBLAS is column-major and so sees every matrix transposed: it is asked for right x left.
        // SAFETY: the caller vouches for the matrices; the two scalars are static.
        let status = unsafe {
            (cublas.cublasGemmEx_64)(
                handle,
                right_operation,
                left_operation,
                columns as i64,
                rows as i64,
                depth as i64,
                one,
                right as *const c_void,
                data,
                right_stride,
                left as *const c_void,
                data,
                left_stride,
                zero_of_either_width,
                output as *mut c_void,
                data,
                columns as i64,
                compute,
                CUBLAS_GEMM_DEFAULT,
            )
        };
        cublas.checked("multiply matrices", status)
    }
}
