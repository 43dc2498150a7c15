//! Program files and tensor files, through the public interface.

mod checking;
mod limits;
mod mutations;
mod paddle;
mod parameters;
mod program_file;
mod tensors;
mod text;
mod version1;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use ringops::internal::testing::parse_program;
use ringops::{Program, Result};

const PROGRAMS: [&str; 11] = [
    "paddle2/branch.pdmodel",
    "paddle2/five_families0.pdmodel",
    "paddle2/inference.pdmodel",
    "paddle2/startup0.pdmodel",
    "paddle2/training0.pdmodel",
    "paddle3/branch.json",
    "paddle3/collectives.json",
    "paddle3/inference.json",
    "paddle3/training.json",
    "paddle3/training_startup.json",
    "toml/rings.toml",
];

const PRINTED: [&str; 5] = [
    "printed/branch.paddle2.txt",
    "printed/startup0.paddle2.txt",
    "printed/branch.paddle3.pbtxt",
    "printed/branch.pir.txt",
    "printed/printed_loop.pir.txt",
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn fixture_bytes(name: &str) -> Vec<u8> {
    std::fs::read(fixture(name)).unwrap()
}

fn program(name: &str) -> Program {
    Program::load(fixture(name)).unwrap()
}

/// Calls `read` on a temporary file with this name and these contents.
fn with_file<T>(name: &str, contents: impl AsRef<[u8]>, read: impl FnOnce(&Path) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, contents).unwrap();
    read(&path)
}

fn load(name: &str, contents: impl AsRef<[u8]>) -> Result<Program> {
    with_file(name, contents, |path| Program::load(path))
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, parts: &[&str]) {
    assert_mentions(&result.unwrap_err().to_string(), parts);
}

/// A length-delimited protobuf field.
fn field(tag: u8, contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = vec![tag << 3 | 2];
    prost::encode_length_delimiter(contents.as_ref().len(), &mut bytes).unwrap();
    [&bytes, contents.as_ref()].concat()
}

/// A PIR file with these operators, which are joined by commas.
fn pir(ops: &str) -> String {
    format!(
        r#"{{"base_code":{{"magic":"pir","version":4}},"program":{{"regions":[{{"blocks":[{{"ops":[{ops}]}}]}}]}}}}"#
    )
}
