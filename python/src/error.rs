//! The library's errors as Python's exceptions, which `ringops/_errors.py` defines.

use pyo3::prelude::*;
use ringops::{Error, ErrorKind};

mod classes {
    macro_rules! import {
        ($($class:ident),+) => { $(pyo3::import_exception!(ringops._errors, $class);)+ };
    }
    import!(Error, InvalidError, UnavailableError, IoError, OutOfMemoryError, DeviceError);
    import!(MismatchError, DeadlockError, PeerLostError, TimeoutError);
}

/// An exception. `?` makes one from either side's error, and needs no GIL for it.
pub struct Raised(PyErr);

/// What functions that Python calls return.
pub type Outcome<T> = Result<T, Raised>;

/// The error for a bad argument.
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

impl Raised {
    /// Whether it is the error for a bad argument.
    pub fn is_invalid(&self, py: Python<'_>) -> bool {
        self.0.is_instance_of::<classes::InvalidError>(py)
    }
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error.kind() {
            ErrorKind::Invalid => classes::InvalidError::new_err(message),
            ErrorKind::Unavailable => classes::UnavailableError::new_err(message),
            ErrorKind::Io => classes::IoError::new_err(message),
            ErrorKind::OutOfMemory => classes::OutOfMemoryError::new_err(message),
            ErrorKind::Device => classes::DeviceError::new_err(message),
            ErrorKind::Mismatch => classes::MismatchError::new_err(message),
            ErrorKind::Deadlock => classes::DeadlockError::new_err(message),
            ErrorKind::PeerLost => classes::PeerLostError::new_err(message),
            ErrorKind::Timeout => classes::TimeoutError::new_err(message),
            _ => classes::Error::new_err(message),
        })
    }
}

impl From<PyErr> for Raised {
    fn from(exception: PyErr) -> Self {
        Self(exception)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}
