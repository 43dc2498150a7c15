//! The library that `LD_AUDIT` names under `ringops exec`. build.rs compiles it, and the command carries it.
//!
//! The loader shows it every library of every process, before anything binds to that library. When NCCL
//! comes, however it was found, this points some of its symbols at the stubs below. The rest stay NCCL's
//! own, so nothing has to be forwarded. The checks are only loaded by a stub's first call.

#![no_std]

mod elf;
#[path = "../functions.rs"]
mod functions;

use core::ffi::{CStr, c_char, c_int, c_long, c_uint, c_void};
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use elf::{LinkMap, MAIN_NAMESPACE, Symbols};
use functions::{Buffer, Comm, Functions, Opaque, Status, Stream, UniqueId, with_functions};

const RTLD_NOW: c_int = 2;
/// Variables that may name a library of checks, each with its entry point. The first that loads is taken.
const LIBRARIES: [(&CStr, &CStr); 2] = [
    (c"RINGOPS_EXEC_PYTHON_LIBRARY", c"ringops_check_nccl_in_python"),
    (c"RINGOPS_EXEC_LIBRARY", c"ringops_check_nccl"),
];

const NO_LIBRARY: &CStr = c"the command lacks libringops-nccl, which cargo puts beside it with the \
    default feature `nccl-library`";

type Entry = unsafe extern "C" fn(real: *const Functions) -> *const Functions;

#[link(name = "c")]
#[link(name = "dl")]
unsafe extern "C" {
    safe fn abort() -> !;
    fn getenv(name: *const c_char) -> *const c_char;
    fn strdup(text: *const c_char) -> *mut c_char;
    fn dprintf(file: c_int, format: *const c_char, ...) -> c_int;
    fn dlmopen(namespace: c_long, file: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> Option<Entry>;
    fn dlerror() -> *const c_char;
}

/// What those variables held at the start, or null. A program that sets its title overwrites them.
static FILES: [AtomicPtr<c_char>; LIBRARIES.len()] = [const { AtomicPtr::new(ptr::null_mut()) }; _];
/// NCCL's own functions, laid out as [`Functions`].
static REAL: [AtomicUsize; size_of::<Functions>() / size_of::<usize>()] = [const { AtomicUsize::new(0) }; _];
/// The copy of NCCL that is redirected. Any other runs unchecked.
static NCCL: AtomicPtr<LinkMap> = AtomicPtr::new(ptr::null_mut());
/// Where the stubs lead, once one has been called.
static TARGETS: AtomicPtr<Functions> = AtomicPtr::new(ptr::null_mut());

macro_rules! define_stubs {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {
        $(
            #[allow(non_snake_case)]
            unsafe extern "C" fn $name($($argument: $type),*) -> Status {
                // SAFETY: the caller keeps NCCL's rules.
                unsafe { (targets().$name)($($argument),*) }
            }
        )+

        fn stubs() -> [(&'static str, usize); REAL.len()] {
            [$((stringify!($name), ($name as *const ()).addr())),+]
        }
    };
}
with_functions!(define_stubs);

#[inline]
fn targets() -> &'static Functions {
    // SAFETY: it points to a table that is complete, and never freed.
    unsafe { TARGETS.load(Acquire).as_ref() }.unwrap_or_else(load_checks)
}

/// Threads may race here, since both the loader and the entry point give all of them one result.
#[cold]
fn load_checks() -> &'static Functions {
    let real = REAL.as_ptr().cast::<Functions>();
    // SAFETY: the strings end in 0, and the command names only libraries whose entry has this type.
    unsafe {
        let mut reason = NO_LIBRARY.as_ptr();
        let entry = LIBRARIES.iter().zip(&FILES).find_map(|((_, entry), file)| {
            let file = Some(file.load(Relaxed)).filter(|file| !file.is_null())?;
            let library = dlmopen(MAIN_NAMESPACE, file, RTLD_NOW);
            let entry = if library.is_null() { None } else { dlsym(library, entry.as_ptr()) };
            reason = if entry.is_none() { dlerror() } else { reason };
            entry
        });
        if entry.is_none() {
            dprintf(2, c"ringops: NCCL runs unchecked in this process: %s\n".as_ptr(), reason);
        }
        let targets = entry.map_or(real, |entry| entry(real));
        TARGETS.store(targets.cast_mut(), Release);
        &*targets
    }
}

/// Stands for a function that this release of NCCL lacks, so that no entry of a table is null.
extern "C" fn absent() {
    abort()
}

#[unsafe(no_mangle)]
extern "C" fn la_version(newest: c_uint) -> c_uint {
    for ((variable, _), file) in LIBRARIES.iter().zip(&FILES) {
        // SAFETY: the name ends in 0, as does a value.
        unsafe {
            let value = getenv(variable.as_ptr());
            file.store(if value.is_null() { ptr::null_mut() } else { strdup(value) }, Relaxed);
        }
    }
    elf::audit_version(newest)
}

/// The loader holds its lock meanwhile. Returning 0 asks for no news of the library's bindings.
#[unsafe(no_mangle)]
unsafe extern "C" fn la_objopen(map: *mut LinkMap, namespace: c_long, _cookie: *mut usize) -> c_uint {
    // SAFETY: the loader has just mapped this library.
    let library = unsafe { &*map };
    let is_free = NCCL.load(Relaxed).is_null() && TARGETS.load(Relaxed).is_null();
    if is_free
        && namespace == MAIN_NAMESPACE
        && library.file_name().starts_with(b"libnccl")
        && let Some(symbols) = Symbols::of(library).filter(|symbols| symbols.has("ncclCommInitRank"))
    {
        NCCL.store(map, Relaxed);
        for ((name, stub), real) in stubs().into_iter().zip(&REAL) {
            // SAFETY: the stub has the function's type, and no thread can use the library yet.
            let address = unsafe { symbols.redirect(name, stub) };
            real.store(address.unwrap_or((absent as *const ()).addr()), Release);
        }
    }
    0
}

/// A program may open NCCL only to read its version, and open it again later.
#[unsafe(no_mangle)]
unsafe extern "C" fn la_objclose(cookie: *mut usize) -> c_uint {
    // SAFETY: the loader starts each cookie as the address of its library's map.
    if unsafe { *cookie } == NCCL.load(Relaxed).addr() {
        NCCL.store(ptr::null_mut(), Relaxed);
    }
    0
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    abort()
}
