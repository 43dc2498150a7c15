//! The exit status of a process with a failed call that its program never saw.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn fflush(stream: *mut c_void) -> c_int;
    safe fn _exit(status: c_int) -> !;
}

/// By the time that this takes effect, Python has run all its exit handlers and closed its files.
pub fn fail_at_exit() {
    extern "C" fn fail(status: c_int, _: *mut c_void) {
        if status == 0 {
            // SAFETY: null stands for all streams.
            unsafe { fflush(null_mut()) };
            _exit(1);
        }
    }
    // SAFETY: Python never unloads an extension, and the handler does not use its argument.
    unsafe { on_exit(fail, null_mut()) };
}
