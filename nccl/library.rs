//! The checks as a library of their own, for the command that cargo builds.
//!
//! `cargo install` copies only executables. So cargo takes this for one, and build.rs has it linked as a
//! shared library. An executable keeps no symbol but `main`, which the linker exports as `ringops_check_nccl`.
//! With LTO, rustc would compile all thread-local data as an executable's, and that link would fail.

#![no_main]

#[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
mod library {
    use ringops::internal::{NcclFunctions, check_nccl};

    #[unsafe(no_mangle)]
    extern "C" fn main(real: &'static NcclFunctions) -> &'static NcclFunctions {
        check_nccl(real, None)
    }

    // `cargo test --all-targets` runs it, though a shared library has no entry point. These exit with 0.
    #[cfg(all(test, target_arch = "x86_64"))]
    std::arch::global_asm!(".globl _start", "_start: xor edi, edi", "mov eax, 60", "syscall");
    #[cfg(all(test, target_arch = "aarch64"))]
    std::arch::global_asm!(".globl _start", "_start: mov x0, 0", "mov x8, 93", "svc 0");
}

/// Without glibc's loader there is no use for the library, and this is a program that does nothing.
#[cfg(any(not(target_env = "gnu"), target_feature = "crt-static"))]
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    0
}
