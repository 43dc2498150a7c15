//! The library that `ringops exec --share-gpu` adds to `LD_AUDIT`. It shows a process's first GPU under several ordinals.
//!
//! It redirects the functions of CUDA's shared runtime and of the driver that take or give an ordinal. So a
//! framework sees `cuda:3` and keeps it apart from `cuda:0`, while CUDA sees only GPU 0. A runtime that is linked
//! statically, as cuBLAS's and NCCL's are, gets the driver's functions another way, and so knows only real GPUs.

mod elf;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_long, c_uint};
use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{env, mem, slice};

use elf::{LinkMap, MAIN_NAMESPACE, Symbols};

type Status = c_int;
const SUCCESS: Status = 0;

/// All redirected functions take at most six integers or pointers, which are passed in registers.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> Status;

/// `CUmemAllocationProp` and `CUmemAccessDesc`, each with the index of its location's type. The ordinal follows that.
type Properties = [c_int; 8];
const PROPERTIES_LOCATION: usize = 2;
type Access = [c_int; 3];
const ACCESS_LOCATION: usize = 0;
const LOCATION_IS_GPU: c_int = 1;

/// The number of GPUs that the process sees. The command has checked it.
static COUNT: LazyLock<c_int> =
    LazyLock::new(|| env::var("RINGOPS_EXEC_SHARE_GPU").ok().and_then(|text| text.parse().ok()).unwrap_or(1));

thread_local! {
    /// The ordinal that this thread has selected.
    static CURRENT: Cell<c_int> = const { Cell::new(0) };
}

/// What is changed in a function's call. A number is the index of an argument.
enum Change {
    Ordinals(&'static [usize]),
    Properties(usize),
    /// An array, which its length follows.
    Accesses(usize),
    Selects,
    GivesCount,
    GivesCurrent,
    GivesPointersGpu,
    GivesDriverFunction,
}

struct Hook {
    name: &'static str,
    stub: Function,
    real: &'static AtomicUsize,
}

struct Library {
    /// The start of its file's name.
    name: &'static [u8],
    /// The address of the map of the copy that is redirected, or 0.
    map: AtomicUsize,
    hooks: &'static [Hook],
}

macro_rules! hooks {
    ($($name:ident: $change:expr,)+) => {
        &[$({
            static REAL: AtomicUsize = AtomicUsize::new(0);
            unsafe extern "C" fn stub(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> Status {
                use Change::*;
                // SAFETY: nothing leads here before `REAL` is set, and the caller keeps CUDA's rules.
                unsafe { $change.call(mem::transmute::<usize, Function>(REAL.load(Acquire)), [a, b, c, d, e, f]) }
            }
            Hook { name: stringify!($name), stub, real: &REAL }
        }),+]
    };
}

static RUNTIME: Library = Library {
    name: b"libcudart",
    map: AtomicUsize::new(0),
    hooks: hooks! {
        cudaGetDeviceCount: GivesCount,
        cudaSetDevice: Selects,
        cudaGetDevice: GivesCurrent,
        cudaPointerGetAttributes: GivesPointersGpu,
        cudaGetDriverEntryPoint: GivesDriverFunction,
        cudaGetDriverEntryPointByVersion: GivesDriverFunction,
        cudaInitDevice: Ordinals(&[0]),
        cudaGetDeviceProperties: Ordinals(&[1]),
        cudaGetDeviceProperties_v2: Ordinals(&[1]),
        cudaDeviceGetAttribute: Ordinals(&[2]),
        cudaDeviceGetPCIBusId: Ordinals(&[2]),
        cudaDeviceCanAccessPeer: Ordinals(&[1, 2]),
        cudaMemcpyPeer: Ordinals(&[1, 3]),
        cudaMemcpyPeerAsync: Ordinals(&[1, 3]),
        cudaDeviceGetDefaultMemPool: Ordinals(&[1]),
        cudaDeviceGetMemPool: Ordinals(&[1]),
        cudaDeviceSetMemPool: Ordinals(&[0]),
        cudaKernelSetAttributeForDevice: Ordinals(&[3]),
        cudaDeviceGraphMemTrim: Ordinals(&[0]),
        cudaDeviceGetGraphMemAttribute: Ordinals(&[0]),
        cudaDeviceSetGraphMemAttribute: Ordinals(&[0]),
    },
};

/// The driver's handle of a GPU is its ordinal, and frameworks pass one for the other.
static DRIVER: Library = Library {
    name: b"libcuda.so",
    map: AtomicUsize::new(0),
    hooks: hooks! {
        cuDeviceGetCount: GivesCount,
        cuDeviceGet: Ordinals(&[1]),
        cuDeviceGetAttribute: Ordinals(&[2]),
        cuDeviceGetName: Ordinals(&[2]),
        cuDevicePrimaryCtxGetState: Ordinals(&[0]),
        cuDevicePrimaryCtxRetain: Ordinals(&[1]),
        cuDevicePrimaryCtxRelease_v2: Ordinals(&[0]),
        cuMemGetAllocationGranularity: Properties(1),
        cuMemCreate: Properties(2),
        cuMemSetAccess: Accesses(2),
    },
};

/// An ordinal past the last stays invalid, even on a host that has such a GPU. Negative ones are no GPUs.
fn real_ordinal(shown: c_int) -> c_int {
    if shown < *COUNT { shown.min(0) } else { c_int::MAX }
}

fn with_real_location<const N: usize>(mut fields: [c_int; N], location: usize) -> [c_int; N] {
    if fields[location] == LOCATION_IS_GPU {
        fields[location + 1] = real_ordinal(fields[location + 1]);
    }
    fields
}

impl Change {
    /// # Safety
    /// `arguments` are valid for `real`, which is a function that this change describes.
    unsafe fn call(self, real: Function, arguments: [usize; 6]) -> Status {
        let (mut changed, first) = (arguments, arguments[0] as *mut c_int);
        let mut replace_ordinal =
            |index: usize| changed[index] = real_ordinal(changed[index] as c_int) as usize;
        let (properties, accesses);
        // SAFETY: the caller's. The copies outlive the call, and only a call that has succeeded has its result changed.
        unsafe {
            match self {
                Self::Ordinals(indices) => indices.iter().copied().for_each(replace_ordinal),
                Self::Selects => replace_ordinal(0),
                Self::Properties(index) if arguments[index] != 0 => {
                    properties =
                        with_real_location(*(arguments[index] as *const Properties), PROPERTIES_LOCATION);
                    changed[index] = properties.as_ptr() as usize;
                }
                Self::Accesses(index) if arguments[index] != 0 => {
                    let given =
                        slice::from_raw_parts(arguments[index] as *const Access, arguments[index + 1]);
                    accesses =
                        Vec::from_iter(given.iter().map(|&one| with_real_location(one, ACCESS_LOCATION)));
                    changed[index] = accesses.as_ptr() as usize;
                }
                _ => {}
            }
            let [a, b, c, d, e, f] = changed;
            let status = real(a, b, c, d, e, f);
            match self {
                _ if status != SUCCESS => {}
                Self::Selects => CURRENT.set(arguments[0] as c_int),
                Self::GivesCount if *first > 0 => *first = *COUNT,
                Self::GivesCurrent => *first = CURRENT.get(),
                // The attributes start with the memory's type and its GPU.
                Self::GivesPointersGpu if *first.add(1) == 0 => *first.add(1) = CURRENT.get(),
                Self::GivesDriverFunction => {
                    let (name, found) = (CStr::from_ptr(first.cast::<c_char>()), arguments[1] as *mut usize);
                    let is_it = |hook: &&Hook| {
                        hook.name.as_bytes() == name.to_bytes() && hook.real.load(Acquire) != 0
                    };
                    DRIVER.hooks.iter().find(is_it).inspect(|hook| *found = hook.stub as usize);
                }
                _ => {}
            }
            status
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn la_version(newest: c_uint) -> c_uint {
    // A program that sets its title later overwrites the environment that this library sees.
    LazyLock::force(&COUNT);
    elf::audit_version(newest)
}

/// The loader holds its lock meanwhile. Returning 0 asks for no news of the library's bindings.
#[unsafe(no_mangle)]
unsafe extern "C" fn la_objopen(map: *mut LinkMap, namespace: c_long, _cookie: *mut usize) -> c_uint {
    // SAFETY: the loader has just mapped this library.
    let opened = unsafe { &*map };
    let is_it = |library: &&Library| opened.file_name().starts_with(library.name);
    if namespace == MAIN_NAMESPACE
        && let Some(library) = [&RUNTIME, &DRIVER].into_iter().find(is_it)
        && let Some(symbols) = Symbols::of(opened)
    {
        if library.map.load(Relaxed) != 0 {
            let name = String::from_utf8_lossy(opened.file_name());
            let notice =
                format!("ringops: {name} sees only real GPUs, since another copy was loaded first\n");
            let _ = io::stderr().write_all(notice.as_bytes());
            return 0;
        }
        library.map.store(map.addr(), Relaxed);
        for hook in library.hooks {
            // SAFETY: the stub passes on all of the function's arguments, and no thread can use the library yet.
            hook.real.store(unsafe { symbols.redirect(hook.name, hook.stub as usize) }.unwrap_or(0), Release);
        }
    }
    0
}

/// A program may open the driver only to see that it is there, and open it again later.
#[unsafe(no_mangle)]
unsafe extern "C" fn la_objclose(cookie: *mut usize) -> c_uint {
    for library in [&RUNTIME, &DRIVER] {
        // SAFETY: the loader starts each cookie as the address of its library's map.
        let _ = library.map.compare_exchange(unsafe { *cookie }, 0, Relaxed, Relaxed);
    }
    0
}
