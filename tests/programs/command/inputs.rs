//! Every `--input` must be of use to some rank.

use ringops::Tensor;

use super::Folder;
use crate::support::assert_mentions;

fn write_named(folder: &Folder, file: &str, names: &[&str]) {
    let tensors: Vec<_> =
        names.iter().map(|&name| (name, Tensor::from_slice(&[5_f32], &[1]).unwrap())).collect();
    folder.write_tensors(&format!("{file}.safetensors"), &tensors);
}

/// Without an input, the job would run on the startup program's values.
fn folder() -> Folder {
    let folder = Folder::new();
    folder.write_program("start.toml", "w = fill_constant shape=[1]; b = fill_constant shape=[1]");
    for name in ["p.toml", "p0.toml", "p1.toml", "stage0.toml"] {
        folder.write_program(name, "y = relu w");
    }
    folder.write_program("stage1.toml", "y = relu b");
    folder
}

/// Under `check`, `--nproc` and another launcher.
#[track_caller]
fn assert_job(folder: &Folder, status: i32, arguments: &str, parts: &[&str]) {
    let arguments = format!("{arguments} --startup start.toml");
    for command in ["check", "run"] {
        assert_mentions(&folder.expect(status, &format!("{command} {arguments} --nproc 2"))[1], parts);
    }
    assert_mentions(folder.expect_by_hand(status, &[&*format!("run {arguments}"); 2]), parts);
}

#[test]
fn an_input_that_no_rank_uses_is_an_error() {
    let folder = folder();
    for (file, names) in [("other0", &["W"][..]), ("other1", &["W"]), ("written", &["y"]), ("empty", &[])] {
        write_named(&folder, file, names);
    }
    let cases = [
        ("other0.safetensors", "it has `W`, which the program does not have; did you mean `w`?"),
        ("other{rank}.safetensors", "it has `W`"),
        ("W=fixtures/arrays/plain.npy", "it has `W`"),
        ("written.safetensors", "it has `y`, whose given value the program never reads"),
        ("empty.safetensors", "it has no tensor that the program reads"),
        ("fixtures", "it has no tensor that the program reads"),
    ];
    for program in ["p.toml", "p{rank}.toml"] {
        for (input, reason) in cases {
            let message = format!("no rank uses --input {input}: {reason}");
            assert_job(&folder, 1, &format!("{program} --input {input}"), &[&message]);
        }
    }
}

#[test]
fn one_stage_that_uses_an_input_is_enough() {
    let folder = folder();
    write_named(&folder, "in0", &["w", "spare"]);
    write_named(&folder, "in1", &["spare"]);
    for input in ["in0", "in{rank}"] {
        assert_job(&folder, 0, &format!("stage{{rank}}.toml --input {input}.safetensors"), &[]);
    }
    let run = "run p.toml --startup start.toml";
    folder.expect_by_hand(0, &[&format!("{run} --input in0.safetensors"), run]);
}

#[test]
fn a_rank_does_not_start_afresh_because_its_own_file_has_other_names() {
    let folder = folder();
    write_named(&folder, "in0", &["w"]);
    write_named(&folder, "in1", &["model.w"]);
    for program in ["p.toml", "p{rank}.toml"] {
        let message = "no rank uses --input in1.safetensors, which lacks the `w` of in0.safetensors";
        assert_job(&folder, 1, &format!("{program} --input in{{rank}}.safetensors"), &[message]);
    }
    // As where rank 0 broadcasts what it has loaded.
    write_named(&folder, "in1", &[]);
    assert_job(&folder, 0, "p.toml --input in{rank}.safetensors", &[]);
}

#[test]
fn an_input_that_is_only_fetched_is_used() {
    let folder = folder();
    folder.write("idle.toml", "version = 1\ninputs.w = { dtype = 'float32', shape = [1] }");
    write_named(&folder, "in", &["w"]);
    assert_eq!(folder.succeed("run idle.toml --input in.safetensors --fetch w"), "w: float32[1] = [5.0]\n");
    folder.fail(1, "run idle.toml --input in.safetensors", &["no rank uses"]);
}
