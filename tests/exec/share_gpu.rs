//! What `--share-gpu` shows a program of the GPUs. python/tests/test_exec_gpu.py has real jobs.

use std::process::Command;

use crate::{RINGOPS, exec, stderr, stdout};

#[test]
fn every_ordinal_is_the_first_gpu_but_only_if_asked() {
    let folder = tempfile::tempdir().unwrap();
    assert!(Command::new("tests/exec/fake/build").arg(folder.path()).status().unwrap().success());
    let seen = |options: &[&str], gpu: &str| {
        let mut command = exec();
        command.args(options).args(["./ordinals", gpu]).env("LD_LIBRARY_PATH", folder.path());
        stdout(&command.current_dir(&folder).output().unwrap())
    };
    assert_eq!(seen(&[], "1"), "GPU 1 of 2, pointer on 1, other thread on 0; really 1, 1 and 1\n");
    assert_eq!(seen(&[], "5"), "no GPU 5 of 2\n");
    let shared = "GPU 5 of 8, pointer on 5, other thread on 0; really 0, 0 and 0\n";
    assert_eq!(seen(&["--share-gpu"], "5"), shared);
    assert_eq!(seen(&["--share-gpu", RINGOPS, "exec"], "5"), shared);
    assert_eq!(seen(&["--share-gpu=3", RINGOPS, "exec", "--share-gpu"], "5"), shared);
    assert_eq!(seen(&["--share-gpu=1"], "1"), "no GPU 1 of 1\n");
    assert_eq!(seen(&["--share-gpu"], "-1"), "no GPU -1 of 8\n");
}

#[test]
fn a_number_of_gpus_past_the_limits_is_refused() {
    for count in ["0", "17"] {
        let output = exec().args([&format!("--share-gpu={count}"), "true"]).output().unwrap();
        assert!(!output.status.success() && stderr(&output).contains("not in 1..=16"), "{output:?}");
    }
}
