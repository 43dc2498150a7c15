//! The checks as a library of their own, for the command that cargo builds.
//!
//! `cargo install` copies only executables. So cargo takes this for one, and build.rs has it linked as a
//! shared library. An executable keeps no symbol but `main`, which the linker exports as `ringops_check_nccl`.
//! With LTO, rustc would compile all thread-local data as an executable's, and that link would fail.

#![no_main]

use ringops::internal::{NcclFunctions, check_nccl};

#[unsafe(no_mangle)]
extern "C" fn main(real: &'static NcclFunctions) -> &'static NcclFunctions {
    check_nccl(real, None)
}
