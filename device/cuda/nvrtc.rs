//! Compiles our kernels with NVRTC.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use lazy_static::lazy_static;
use prost::Message;

use super::library::{Wanted, function_table};
use crate::error::{Result, error};

/// One `.cu` file, as `build.rs` embeds it.
pub(crate) struct Source {
    pub(crate) name: &'static str,
    pub(crate) text: &'static CStr,
    /// The name and text of each file that it may include.
    pub(crate) headers: &'static [(&'static CStr, &'static CStr)],
    /// Covers the text and the headers.
    pub(crate) digest: u64,
}

/// Machine code for one architecture.
#[derive(Message)]
pub(crate) struct Compiled {
    #[prost(string, repeated, tag = "1")]
    pub(crate) kernels: Vec<String>,
    #[prost(bytes, tag = "2")]
    pub(crate) cubin: Vec<u8>,
}

type Program = *mut c_void;
type Strings = *const *const c_char;

function_table!(Nvrtc as in cudarc::nvrtc::sys {
    nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
    nvrtcCompileProgram(Program, c_int, Strings) -> c_int;
    nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
    nvrtcGetProgramLog(Program, *mut u8) -> c_int;
    nvrtcGetPTXSize(Program, *mut usize) -> c_int;
    nvrtcGetPTX(Program, *mut u8) -> c_int;
    nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
    nvrtcGetCUBIN(Program, *mut u8) -> c_int;
    nvrtcDestroyProgram(*mut Program) -> c_int;
});

const WANTED: Wanted = Wanted {
    title: "NVRTC",
    variable: "RINGOPS_NVRTC_LIBRARY",
    files: &["libnvrtc.so.13", "libnvrtc.so.12"],
    wheel: "nvidia-cuda-nvrtc-cu12",
};

lazy_static! {
    static ref NVRTC: Result<Nvrtc> = WANTED.open().and_then(Nvrtc::load);
}

fn nvrtc() -> Result<&'static Nvrtc> {
    NVRTC.as_ref().map_err(Clone::clone)
}

pub(super) fn version() -> Result<String> {
    let (nvrtc, mut major, mut minor) = (nvrtc()?, 0, 0);
    // SAFETY: it writes the two integers.
    unsafe { (nvrtc.nvrtcVersion)(&mut major, &mut minor) };
    Ok(format!("{major}.{minor}"))
}

/// The version and the file in use.
pub(crate) fn describe() -> Result<String> {
    Ok(format!("{} ({})", version()?, nvrtc()?.found.path.display()))
}

/// Compiles for a compute capability such as 90.
pub(crate) fn compile(source: &Source, capability: u32) -> Result<Compiled> {
    let nvrtc = nvrtc()?;
    let (names, texts): (Vec<_>, Vec<_>) =
        source.headers.iter().map(|(name, text)| (name.as_ptr(), text.as_ptr())).unzip();
    let file = CString::new(format!("{}.cu", source.name)).unwrap_or_default();
    let architecture = CString::new(format!("--gpu-architecture=sm_{capability}")).unwrap_or_default();
    let options = [architecture.as_ptr(), c"--std=c++17".as_ptr()];
    let mut program = ptr::null_mut();
    // SAFETY: every string outlives the program, and each buffer has the size that NVRTC gave.
    let (status, [log, ptx, cubin]) = unsafe {
        let (text, count) = (source.text.as_ptr(), names.len() as c_int);
        let status = (nvrtc.nvrtcCreateProgram)(
            &mut program,
            text,
            file.as_ptr(),
            count,
            texts.as_ptr(),
            names.as_ptr(),
        );
        if status != 0 {
            return Err(error!(Device, "NVRTC cannot read {}.cu (status {status})", source.name));
        }
        let status = (nvrtc.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
        let outputs = [
            (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
            (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
            (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
        ]
        .map(|(size_of, read)| {
            let mut size = 0;
            size_of(program, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                read(program, bytes.as_mut_ptr());
            }
            bytes
        });
        (nvrtc.nvrtcDestroyProgram)(&mut program);
        (status, outputs)
    };
    if status != 0 {
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches('\0').trim_end().replace('\n', "\n  ");
        return Err(error!(Device, "NVRTC cannot compile {}.cu for sm_{capability}: {log}", source.name));
    }
    let ptx = String::from_utf8_lossy(&ptx);
    let entries = ptx.split(".entry ").skip(1).filter_map(|rest| rest.split_once('('));
    Ok(Compiled { kernels: entries.map(|(name, _)| name.to_owned()).collect(), cubin })
}
