//! What `--output` and `--trace` may replace.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use super::Folder;
use crate::support::values;

fn folder() -> Folder {
    let folder = Folder::new();
    folder
        .write_program("make.toml", "w = fill_constant shape=[1] value=3; frozen = fill_constant shape=[2]");
    folder.write_program("step.toml", "w = scale w scale=2");
    folder
}

#[track_caller]
fn assert_kept(folder: &Folder, name: &str, line: &str, parts: &[&str]) {
    let before = fs::read(folder.path(name)).unwrap();
    folder.fail(1, line, parts);
    assert!(fs::read(folder.path(name)).unwrap() == before, "ringops {line} changed {name}");
}

#[test]
fn only_a_writable_file_of_the_options_own_kind_is_replaced() {
    let folder = folder();
    folder.succeed("run make.toml --fetch w --output tensors --trace trace");
    folder.write("notes", "Do not lose this line.");
    fs::copy(folder.path("fixtures/paddle3/inference.json"), folder.path("program")).unwrap();
    for (option, own, other) in [("--output", "tensors", "trace"), ("--trace", "trace", "tensors")] {
        let locked = format!("locked_{own}");
        fs::copy(folder.path(own), folder.path(&locked)).unwrap();
        fs::set_permissions(folder.path(&locked), Permissions::from_mode(0o444)).unwrap();
        let run = format!("run make.toml --fetch w {option}");
        for (name, reason) in
            [(other, "is not a"), ("notes", "is not a"), ("program", "is not a"), (&locked, "is read-only")]
        {
            for link in [symlink, fs::hard_link] {
                link(folder.path(name), folder.path("link1")).unwrap();
                let parts = [option, "would overwrite link1", reason];
                assert_kept(&folder, name, &format!("{run} link1"), &parts);
                assert_kept(&folder, name, &format!("{run} link{{rank}} --nproc 2"), &parts);
                assert!(!folder.path("link0").exists());
                fs::remove_file(folder.path("link1")).unwrap();
            }
        }
        folder.write("empty", "");
        for name in [own, "empty"] {
            folder.succeed(&format!("{run} {name}"));
        }
    }
}

#[test]
fn no_two_results_share_a_file() {
    let folder = folder();
    fs::create_dir(folder.path("0")).unwrap();
    symlink("0", folder.path("1")).unwrap();
    let (run, files) = ("run make.toml --fetch w --nproc 2 --output", folder.file_count());
    folder.fail(1, &format!("{run} out{{rank}} --trace 0/../out1"), &["--trace would", "rank 1's --output"]);
    folder.fail(1, &format!("{run} {{rank}}/out"), &["--output would overwrite 1/out", "rank 0's --output"]);
    assert_eq!(folder.file_count(), files);
}

#[test]
fn an_output_replaces_an_input_only_if_no_tensor_is_lost() {
    let folder = folder();
    folder.succeed("run make.toml --nproc 2 --fetch w,frozen --output model{rank}");
    symlink("model1", folder.path("latest")).unwrap();
    for files in [
        "--input model1 --output model1",
        "--input latest --output ./model1",
        "--input model1 --output latest",
        "--input model{rank} --output model{rank} --nproc 2",
        "--input model1 --output model{rank} --nproc 2",
    ] {
        let line = format!("run step.toml --fetch w {files}");
        assert_kept(&folder, "model1", &line, &["would overwrite the input", "lose its tensor `frozen`"]);
    }
    // An earlier output that is not an input may hold anything.
    folder.succeed("run make.toml --nproc 2 --fetch w --output model{rank}");
    for expected in [6.0, 12.0] {
        folder.succeed("run step.toml --nproc 2 --fetch w --input model{rank} --output model{rank}");
        assert_eq!(values(&folder.tensors("model1")["w"]), [expected]);
    }
}

#[test]
fn a_job_that_never_starts_leaves_the_trace_alone() {
    let folder = folder();
    folder.write_program("ringless.toml", "y = c_allreduce_sum x ring_id=7");
    folder.succeed("run make.toml --trace t.json");
    let cases = [
        ("absent.toml", "absent.toml"),
        ("ringless.toml", "error"),
        ("step.toml", "was not given"),
        ("step.toml --input absent.npz", "absent.npz"),
    ];
    for (arguments, part) in cases {
        for ranks in ["", "--nproc 2", "--nproc 2 --no-verify"] {
            assert_kept(&folder, "t.json", &format!("run {arguments} {ranks} --trace t.json"), &[part]);
        }
        folder.fail(1, &format!("run {arguments} --trace new.json"), &[part]);
        assert!(!folder.path("new.json").exists());
    }
}

#[test]
fn ranks_of_another_launcher_replace_an_earlier_trace_together() {
    let folder = folder();
    folder.write("t.json", "{\"traceEvents\":[\n{\"name\":\"fill_constant\"},\n{}]}\n");
    for repeat in [3, 1] {
        folder.expect_by_hand(0, &[&*format!("run make.toml --repeat {repeat} --trace t.json"); 3]);
        let trace: serde_json::Value =
            serde_json::from_slice(&fs::read(folder.path("t.json")).unwrap()).unwrap();
        let steps =
            trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == "fill_constant");
        assert_eq!(steps.count(), 2 * 3 * repeat);
    }
}
