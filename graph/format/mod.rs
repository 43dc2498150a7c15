//! The files that hold programs and their inputs.

pub(crate) mod inputs;
pub(super) mod limits;
mod parameters;
mod pir;
mod program_desc;
mod proto;
pub(crate) mod rings;
mod text;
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
    /// A program that Paddle printed is recognised under any name. Protobuf text is as good as the
    /// saved file; `str(program)` can be checked and shown, but not run.
    ///
    /// ```
    /// let program = ringops::Program::load("examples/five_families.toml")?;
    /// assert!(program.to_toml().contains("c_allreduce_sum"));
    /// # Ok::<(), ringops::Error>(())
    /// ```
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read_file(path, |source| {
            let len = source.left();
            ensure!(
                len <= limits::MAX_FILE_BYTES,
                "a program of {len} bytes is past the limit of {} MiB",
                limits::MAX_FILE_BYTES >> 20
            );
            parse(&extension(path), source.bytes(len)?)
        })
    }
}

/// Reads the contents of a file with this extension.
pub(crate) fn parse(extension: &str, bytes: Vec<u8>) -> Result<Program> {
    if let Some(printed) = text::Printed::find(&bytes, extension) {
        return printed.parse();
    }
    match extension {
        "pdmodel" | "" => program_desc::parse(bytes),
        "json" => pir::parse(bytes),
        "toml" => toml_reader::parse(bytes),
        _ if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) => {
            Err(error!(Invalid, "the text is UTF-16; save it as UTF-8"))
        }
        _ => Err(error!(
            Invalid,
            "it holds no program that Paddle printed, and a saved program's name ends in .toml, .pdmodel or \
             .json, not .{extension}"
        )),
    }
}
