//! What the auditor does to programs. python/tests/test_exec_nccl.py has the checks themselves.

use std::path::Path;
use std::process::Command;

use crate::{NOTHING_SEEN, RINGOPS, exec, stderr, stdout};

#[test]
#[cfg(all(feature = "nccl-library", target_env = "gnu"))]
fn the_command_finds_its_library_and_names_a_mismatch() {
    let folder = tempfile::tempdir().unwrap();
    assert!(Command::new("tests/exec/fake/build").arg(folder.path()).status().unwrap().success());
    let run = |arguments: &[&str]| {
        exec().args(arguments).current_dir(&folder).env("LD_LIBRARY_PATH", folder.path()).output().unwrap()
    };
    let (right, wrong) = (run(&["./client"]), run(&["./client", "wrong"]));
    assert_eq!((stdout(&right).as_str(), stderr(&right).as_str()), ("3 42\n3 42\n", ""));
    assert_eq!((right.status.code(), wrong.status.code()), (Some(0), Some(1)));
    assert!(stderr(&wrong).contains("ranks disagree on the reduction"), "{}", stderr(&wrong));
}

#[test]
fn without_its_library_the_command_says_that_nccl_runs_unchecked() {
    let folder = tempfile::tempdir_in(Path::new(env!("CARGO_TARGET_TMPDIR"))).unwrap();
    assert!(Command::new("tests/exec/fake/build").arg(folder.path()).status().unwrap().success());
    let alone = folder.path().join("ringops");
    std::fs::hard_link(RINGOPS, &alone).unwrap();
    let mut command = Command::new(alone);
    command.args(["exec", "./client"]).current_dir(&folder);
    let output =
        command.env("XDG_CACHE_HOME", folder.path()).env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
    assert_eq!((stdout(&output).as_str(), output.status.code()), ("3 42\n3 42\n", Some(0)));
    let said = stderr(&output);
    assert!(said.starts_with("ringops: NCCL runs unchecked in this process: the command lacks"), "{said}");
    assert!(said.ends_with(NOTHING_SEEN), "{said}");
}

#[test]
fn a_library_with_much_thread_local_data_still_loads() {
    let folder = tempfile::tempdir().unwrap();
    let source = "__attribute__((tls_model(\"initial-exec\"))) __thread char data[8000]; \
                  char *find(void) { return data; }";
    std::fs::write(folder.path().join("big.c"), source).unwrap();
    let mut compiler = Command::new("cc");
    assert!(
        compiler
            .args(["-shared", "-fPIC", "-o", "big.so", "big.c"])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    let output = exec().args(["env", "LD_PRELOAD=./big.so", "true"]).current_dir(&folder).output().unwrap();
    assert_eq!((stderr(&output).as_str(), output.status.code()), (NOTHING_SEEN, Some(0)));
}
