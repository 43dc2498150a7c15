//! Where the auditor of `ringops exec` enters this library, which the program need not have imported.

use pyo3::ffi;
use pyo3::prelude::*;
use ringops::internal::{self, NcclFunctions, Site};

use crate::{caller, stacks, waiting};

#[unsafe(no_mangle)]
extern "C" fn ringops_check_nccl_in_python(real: &'static NcclFunctions) -> &'static NcclFunctions {
    internal::find_callers_with(waiting::another_thread_may_call);
    internal::read_stacks_with(stacks::INTERPRETER);
    // Otherwise a thread of ours would need the GIL for this, while the program may wait for that thread.
    if is_python_thread() {
        (stacks::INTERPRETER.prepare)();
    }
    internal::check_nccl(real, Some(find_site))
}

/// For a process without Python, which loads a copy whose references to Python are weak.
#[unsafe(no_mangle)]
extern "C" fn ringops_check_nccl(real: &'static NcclFunctions) -> &'static NcclFunctions {
    internal::check_nccl(real, None)
}

/// A framework's own threads have no line to find, and must not wait for the GIL.
fn is_python_thread() -> bool {
    // SAFETY: neither needs the GIL.
    unsafe { ffi::Py_IsInitialized() != 0 && !ffi::PyGILState_GetThisThreadState().is_null() }
}

fn find_site() -> Site {
    is_python_thread().then(|| Python::try_attach(caller::site)).flatten().unwrap_or_default()
}
