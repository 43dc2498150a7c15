//! What only benchmarks, bindings and fuzz targets need. It is outside the compatibility promise.

use crate::{Program, Result};

/// Reads a program as [`Program::load`] would from a file with this extension and these contents.
pub fn parse_program(extension: &str, bytes: &[u8]) -> Result<Program> {
    crate::graph::format::parser(extension)?(bytes.to_vec())
}
