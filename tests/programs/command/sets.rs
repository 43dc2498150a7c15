//! Outputs of which some are old and some new are noticed when they are read.

use std::fs;

use ringops::Tensor;

use super::Folder;
use crate::support::assert_mentions;

fn folder() -> Folder {
    let folder = Folder::new();
    folder.write_program("make.toml", "w = fill_constant shape=[1] value=3");
    folder.write_program("read.toml", "y = c_allreduce_sum w");
    folder
}

fn make(folder: &Folder, pattern: &str) {
    folder.succeed(&format!("run make.toml --nproc 3 --fetch w --output {pattern}"));
}

/// As another tool or an earlier release writes it.
fn write_plain(folder: &Folder, name: &str) {
    folder.write_tensors(name, &[("w", Tensor::from_slice(&[10_f32], &[1]).unwrap())]);
}

/// Leaves the files as `job` does if it is killed before one rank renames its own.
fn killed_before(folder: &Folder, name: &str, job: impl FnOnce()) {
    fs::hard_link(folder.path(name), folder.path("old")).unwrap();
    job();
    fs::rename(folder.path("old"), folder.path(name)).unwrap();
}

#[track_caller]
fn assert_mixed(folder: &Folder, prefix: &str, old_rank: usize) {
    let (read, parts) =
        (format!("read.toml --input {prefix}"), ["a mixed set", &format!("{prefix}{old_rank}")]);
    for command in ["check", "run"] {
        folder.fail(1, &format!("{command} {read}{{rank}} --nproc 3"), &parts);
    }
    let lines = [0, 1, 2].map(|rank| format!("run {read}{rank}"));
    assert_mentions(folder.expect_by_hand(1, &lines.each_ref().map(String::as_str)), &parts);
}

#[track_caller]
fn assert_sum(folder: &Folder, pattern: &str, sum: &str) {
    folder.succeed(&format!("check read.toml --nproc 3 --input {pattern}"));
    assert_mentions(folder.succeed(&format!("run read.toml --nproc 3 --input {pattern} --fetch y")), &[sum]);
}

#[test]
fn a_file_that_was_not_replaced_is_noticed() {
    let folder = folder();
    make(&folder, "out{rank}");
    for rank in 0..3 {
        killed_before(&folder, &format!("out{rank}"), || make(&folder, "out{rank}"));
        assert_mixed(&folder, "out", rank);
        make(&folder, "out{rank}");
        assert_sum(&folder, "out{rank}", "[9.0]");
    }
    killed_before(&folder, "out1", || (0..3).for_each(|_| make(&folder, "out{rank}")));
    assert_mixed(&folder, "out", 1);
}

#[test]
fn so_is_one_from_another_tool_or_another_folder() {
    let folder = folder();
    (0..3).for_each(|rank| write_plain(&folder, &format!("out{rank}")));
    killed_before(&folder, "out2", || make(&folder, "out{rank}"));
    assert_mixed(&folder, "out", 2);

    fs::create_dir(folder.path("first")).unwrap();
    make(&folder, "first/{rank}");
    fs::rename(folder.path("first"), folder.path("second")).unwrap();
    let line = "run make.toml --fetch w --output second/{rank}";
    killed_before(&folder, "second/0", || drop(folder.expect_by_hand(0, &[line; 3])));
    assert_mixed(&folder, "second/", 0);
}

#[test]
fn so_are_the_files_that_a_smaller_job_has_left() {
    let folder = folder();
    make(&folder, "out{rank}");
    folder.succeed("run make.toml --fetch w --output out{rank}");
    assert_mixed(&folder, "out", 1);
}

#[test]
fn a_set_that_is_put_together_on_purpose_loads() {
    let folder = folder();
    make(&folder, "a{rank}");
    make(&folder, "b{rank}");
    fs::copy(folder.path("b1"), folder.path("a1")).unwrap();
    assert_sum(&folder, "a{rank}", "[9.0]");
    write_plain(&folder, "a2");
    assert_sum(&folder, "a{rank}", "[16.0]");
    (0..2).for_each(|rank| write_plain(&folder, &format!("a{rank}")));
    assert_sum(&folder, "a{rank}", "[30.0]");
}
