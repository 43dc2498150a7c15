//! A `torch.distributed.Store`, as the store through which the library's ranks meet.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringops::{Error, ErrorKind, Result, Store};

pub struct TorchStore(pub Py<PyAny>);

impl TorchStore {
    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        let failure = |cause| Error::new(ErrorKind::Io, format!("cannot use torch's store: {cause}"));
        Python::attach(|py| call(self.0.bind(py)).map_err(failure))
    }
}

impl Store for TorchStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call(|store| store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop))
    }

    /// It never waits, since torch's own wait cannot be interrupted.
    fn get(&self, key: &str, _timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.call(|store| {
            let is_set = store.call_method1("check", (vec![key],))?.is_truthy()?;
            is_set.then(|| store.call_method1("get", (key,))?.extract()).transpose()
        })
    }
}
