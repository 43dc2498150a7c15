//! Input past a limit, and paths that are no files.

use std::fs::File;

use ringops::{Program, load_tensors, save_tensors};
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::*;

#[test]
fn what_is_no_regular_file_is_refused_without_being_opened() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    for (path, cause) in [(folder.path(), "directory"), (&pipe, "pipe")] {
        let parts = [path.to_str().unwrap(), "it is a", cause];
        assert_refused(Program::load(path), &parts);
        assert_refused(load_tensors(path), &parts);
        assert_refused(save_tensors(path, []), &parts);
    }
    assert_refused(Program::load(folder.path().join("absent.toml")), &["absent.toml", "No such file"]);
}

#[test]
fn a_huge_file_is_refused_by_its_size() {
    with_file("huge.toml", "", |path| {
        File::create(path).unwrap().set_len((256 << 20) + 1).unwrap();
        assert_refused(Program::load(path), &["huge.toml", "limit of 256 MiB"]);
    });
}

#[test]
fn too_many_operators_are_refused() {
    const COUNT: usize = 1_000_001;
    assert_refused(parse_program("pdmodel", &field(1, field(4, "").repeat(COUNT))), &["1000000 operators"]);
    assert_refused(
        parse_program("json", pir(&vec!["{}"; COUNT].join(",")).as_bytes()),
        &["1000000 operators"],
    );
}

#[test]
fn too_many_variables_are_refused() {
    const COUNT: usize = 2_000_001;
    assert_refused(parse_program("pdmodel", &field(1, field(3, "").repeat(COUNT))), &["2000000 variables"]);
    let members = vec!["0"; COUNT].join(",");
    let split = format!(r##"{{"#":"1.split","O":{{"%":1,"TT":{{"#":"0.t_vec","D":[{members}]}}}}}}"##);
    assert_refused(parse_program("json", pir(&split).as_bytes()), &["2000000 variables"]);
}

#[test]
fn too_many_items_are_refused() {
    const COUNT: usize = 16_000_001;
    let packed_integers = field(1, field(4, field(4, field(6, vec![0; COUNT]))));
    assert_refused(parse_program("pdmodel", &packed_integers), &["16000000 items"]);
    assert_refused(parse_program("json", "[".repeat(COUNT).as_bytes()), &["16000000 items"]);
    assert_refused(parse_program("toml", "a.".repeat(COUNT / 8).as_bytes()), &["16000000 items"]);
}

#[test]
fn deep_nesting_is_refused() {
    const DEPTH: usize = 100_000;
    let lists = "[".repeat(DEPTH) + &"]".repeat(DEPTH);
    assert_refused(load("p.json", pir(&format!(r##"{{"#":"1.a","A":{lists}}}"##))), &["recursion limit"]);
    assert_refused(load("p.toml", format!("version = 1\nfetch = {lists}")), &["line 2", "recurs"]);
    assert_refused(load("p.toml", format!("version = 1\n{}a = 1", "a.".repeat(DEPTH))), &["recurs"]);
}

#[test]
fn a_long_name_cannot_be_multiplied() {
    let parameter = format!(r##"{{"#":"p","A":[0,0,0,"{}"],"O":{{"%":1}}}}"##, "n".repeat(1 << 20));
    let reader = format!(r##"{{"#":"1.add_n","I":[{}]}}"##, vec![r#"{"%":1}"#; 100_000].join(","));
    assert_refused(load("p.json", pir(&format!("{parameter},{reader}"))), &["names", "limit"]);
}
