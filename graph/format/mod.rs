//! The files that hold programs and their inputs.

pub(crate) mod inputs;
mod limits;
mod parameters;
mod pir;
mod program_desc;
mod proto;
pub(crate) mod rings;
mod toml_reader;
mod toml_writer;

use std::path::Path;

use super::Program;
use crate::error::{Result, ensure, error};
use crate::tensor::file::{extension, read_file};

/// The `version` of the TOML program file.
const TOML_VERSION: i64 = 1;

impl Program {
    /// Reads a program in the format that its extension names: `.toml`, Paddle 3's `.json`, or
    /// Paddle 2's `.pdmodel` (also a file with no extension, such as `__model__`).
    ///
    /// ```
    /// let program = ringops::Program::load("examples/five_families.toml")?;
    /// assert!(program.to_toml().contains("c_allreduce_sum"));
    /// # Ok::<(), ringops::Error>(())
    /// ```
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read_file(path, |source| {
            let (parse, len) = (parser(&extension(path))?, source.left());
            ensure!(
                len <= limits::MAX_FILE_BYTES,
                "a program of {len} bytes is past the limit of {} MiB",
                limits::MAX_FILE_BYTES >> 20
            );
            parse(source.bytes(len)?)
        })
    }
}

/// The function that reads the contents of a file with this extension.
pub(crate) fn parser(extension: &str) -> Result<fn(Vec<u8>) -> Result<Program>> {
    match extension {
        "pdmodel" | "" => Ok(program_desc::parse),
        "json" => Ok(pir::parse),
        "toml" => Ok(toml_reader::parse),
        _ => Err(error!(Invalid, "a program's name ends in .toml, .pdmodel or .json, not .{extension}")),
    }
}
