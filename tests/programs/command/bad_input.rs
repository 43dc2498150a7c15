//! Bad input exits with 1 and one message, and leaves no output, on any number of ranks.

use ringops::DType;

use super::Folder;
use crate::support::sketch::sketch;
use crate::support::tensor;

const SUM: &str = "input x float32 [-1,2]; y = c_allreduce_sum x";

fn folder() -> Folder {
    let folder = Folder::new();
    let count = |dtype, dims: &[usize]| tensor(dtype, dims, |index| index as f64);
    folder.write_tensors(
        "in.safetensors",
        &[("x", count(DType::F32, &[4, 2])), ("label", count(DType::I64, &[40]))],
    );
    folder.write_program("sum.toml", SUM);
    folder
}

/// With the check that `--nproc` makes first, and with the ranks' own.
#[track_caller]
fn assert_refused(folder: &Folder, arguments: &str, parts: &[&str]) {
    let files = folder.file_count();
    for ranks in ["", "--nproc 3", "--nproc 3 --no-verify"] {
        folder.fail(1, &format!("run {arguments} {ranks} --output out{{rank}}.safetensors"), parts);
        assert_eq!(folder.file_count(), files, "{arguments} {ranks}");
    }
}

#[test]
fn bad_programs() {
    let folder = folder();
    let sample = "RemappedLabel:y SampledLocalClassCenter:s = class_center_sample Label:label num_classes=5";
    let cases: [(&str, &[&str]); 10] = [
        ("y = c_alreduce_sum x", &["unknown operator `c_alreduce_sum`", "`c_allreduce_sum`?"]),
        ("h = log_loss x; y = lamb h", &["2 unknown operators", "`lamb`", "`log_loss`"]),
        ("y = c_allreduce_sum x ring_id=7", &["op 0 (c_allreduce_sum)", "ring 7 does not exist"]),
        ("out:y = all_reduce x:x reduce_type=9", &["`reduce_type` is 9"]),
        ("y = c_allgather x nranks=2", &["`nranks` is 2"]),
        ("y = elementwise_add x Y:z", &["input `z` was not given"]),
        ("input x int32 [4,2]; y = c_allreduce_sum x", &["`x` is float32[4, 2]", "declares int32[4, 2]"]),
        ("input x float32 [-1,3]; y = c_allreduce_sum x", &["declares float32[-1, 3]"]),
        (&format!("{sample} num_samples=2"), &["class_center_sample", "out of range"]),
        ("z = relu x; y = fill_constant shape=[65536,65536,65536]", &["out of memory"]),
    ];
    for (program, parts) in cases {
        folder.write_program("bad.toml", program);
        assert_refused(&folder, "bad.toml --input in.safetensors --fetch y", parts);
    }
}

#[test]
fn bad_files_and_options() {
    let folder = folder();
    for name in ["in.safetensors", "fixtures/paddle2/inference.pdmodel"] {
        let (bytes, extension) =
            (std::fs::read(folder.path(name)).unwrap(), name.rsplit('.').next().unwrap());
        folder.write(&format!("cut.{extension}"), &bytes[..bytes.len() - 9]);
    }
    folder.write("syntax.toml", "version = 1\n[[op]\n");
    let cases: [(&str, &[&str]); 14] = [
        (
            "sum.toml --fetch y --input X=fixtures/arrays/plain.npy",
            &["no rank uses --input X=", "did you mean `x`?"],
        ),
        ("sum.toml --fetch y --input in.safetensors --trace ./sum.toml", &["--trace would overwrite"]),
        (
            "sum.toml --fetch y --input in.safetensors --trace out{rank}.safetensors",
            &["--trace would overwrite"],
        ),
        ("sum.toml --fetch y --input in.safetensors --trace /dev/null", &["not a regular file"]),
        ("absent.toml", &["absent.toml", "No such file"]),
        ("syntax.toml", &["syntax.toml", "line 2"]),
        ("cut.pdmodel", &["cut.pdmodel"]),
        ("sum.toml --fetch y --input cut.safetensors", &["cut.safetensors"]),
        (
            "sum.toml --fetch y --input in.safetensors --input in.safetensors",
            &["an earlier --input also has"],
        ),
        ("sum.toml --fetch y --input in.safetensors --startup absent.toml", &["absent.toml"]),
        ("sum.toml --fetch yy --input in.safetensors", &["no variable `yy` to fetch; did you mean `y`?"]),
        ("sum.toml --input in.safetensors", &["name some with --fetch"]),
        ("sum.toml --fetch y --input in.safetensors --engine nccl", &["the nccl engine does not run on cpu"]),
        ("sum.toml --fetch y --input in.safetensors --trace absent/trace.json", &["absent/trace.json"]),
    ];
    cases.into_iter().for_each(|(arguments, parts)| assert_refused(&folder, arguments, parts));
    let unreadable_flag = Folder { unified: "yes", ..folder };
    assert_refused(&unreadable_flag, "sum.toml --fetch y", &["FLAGS_dynamic_static_unified_comm", "yes"]);
}

#[test]
fn an_output_goes_through_a_link_and_never_over_the_program() {
    let (folder, run) = (folder(), "run sum.toml --fetch y --input in.safetensors --output");
    std::os::unix::fs::symlink("target.safetensors", folder.path("link")).unwrap();
    folder.fail(1, &format!("{run} link"), &["a link to a file that does not exist"]);
    folder.write_tensors("target.safetensors", &[]);
    folder.succeed(&format!("{run} link"));
    assert!(folder.path("link").is_symlink() && folder.tensors("target.safetensors").contains_key("y"));
    folder.fail(1, &format!("{run} sum.toml"), &["--output would overwrite sum.toml"]);
}

#[test]
fn an_output_that_cannot_be_written_is_refused_before_the_run() {
    let folder = folder();
    // The run itself would fail for lack of its input.
    for ranks in ["", "--nproc 2"] {
        let run = format!("run sum.toml --fetch y {ranks} --output");
        folder.fail(1, &format!("{run} out{{rank}}.npz"), &["out0.npz", "safetensors only"]);
        folder.fail(1, &format!("{run} absent/{{rank}}"), &["absent/0", "No such file"]);
    }
}

#[test]
fn one_rank_that_fails_keeps_all_from_writing() {
    let folder = folder();
    for (rank, rows) in [3, 3, 6].into_iter().enumerate() {
        folder.write_tensors(
            &format!("in{rank}.safetensors"),
            &[("x", tensor(DType::F32, &[rows, 2], |_| 1.0))],
        );
    }
    folder.write_program("swap.toml", "y = alltoall x");
    folder.write_program("local.toml", "y = relu x");
    // Only rank 2's result has a name that cannot be written.
    for (rank, name) in ["y", "y", "__metadata__"].into_iter().enumerate() {
        let program = sketch(&format!("{name} = relu x")).to_toml();
        folder.write(
            &format!("named{rank}.toml"),
            program.replacen('\n', &format!("\nfetch = [{name:?}]\n"), 1),
        );
    }
    (0..4).for_each(|rank| std::fs::create_dir(folder.path(&rank.to_string())).unwrap());
    let cases: [(&str, &[&str]); 4] = [
        (
            "sum.toml --fetch y --nproc 3 --input in{rank}.safetensors",
            &["count", "rank 2", "6 float32", "12 float32"],
        ),
        ("swap.toml --fetch y --nproc 3 --input in.safetensors", &["3 ranks do not divide 4"]),
        ("local.toml --fetch y --nproc 4 --input in{rank}.safetensors", &["rank 3", "in3.safetensors"]),
        ("named{rank}.toml --nproc 3 --input in.safetensors", &["rank 2", "2/out.safetensors"]),
    ];
    for (arguments, parts) in cases {
        folder.fail(1, &format!("run {arguments} --output {{rank}}/out.safetensors"), parts);
        assert!(!folder.path("0/out.safetensors").exists() && !folder.path("1/out.safetensors").exists());
    }
}

#[test]
fn only_a_tensor_that_the_program_names_needs_a_known_dtype() {
    let folder = folder();
    let header = r#"{"step":{"dtype":"F8_E8M0","shape":[4],"data_offsets":[0,4]},
                     "x":{"dtype":"F32","shape":[1,2],"data_offsets":[4,12]}}"#;
    let (len, data) =
        ((header.len() as u64).to_le_bytes(), [0.0_f32, 1.5, 2.5].map(f32::to_le_bytes).concat());
    folder.write("mixed.safetensors", [&len, header.as_bytes(), &data].concat());
    let inputs = "--input mixed.safetensors";
    let printed = folder.succeed(&format!("run sum.toml {inputs} --fetch y"));
    let archive = "run sum.toml --input fixtures/arrays/int16.npz --fetch y";
    folder.fail(1, archive, &["no rank uses", "which the program does not have"]);
    assert_eq!(printed, "y: float32[1, 2] =\n  [[1.5, 2.5]]\n");
    folder.write_program("step.toml", "y = c_allreduce_sum step");
    assert_refused(&folder, &format!("step.toml {inputs} --fetch y"), &["tensor `step`", "F8_E8M0"]);
    let cut = folder.path("mixed.safetensors");
    std::fs::File::options().write(true).open(cut).unwrap().set_len(8 + header.len() as u64 + 2).unwrap();
    assert_refused(&folder, &format!("sum.toml {inputs} --fetch y"), &["tensor `step`", "truncated"]);
}

#[test]
fn a_name_before_a_file_of_named_tensors() {
    for file in ["in.safetensors", "fixtures/paddle2/inference.pdiparams"] {
        let message = format!("`x=` is only for a file of one tensor; pass {file} alone");
        assert_refused(&folder(), &format!("sum.toml --input x={file} --fetch y"), &[&message]);
    }
}

#[test]
fn a_lone_rank_is_counted_in_the_singular() {
    let folder = folder();
    folder.write_program("p.toml", "y = c_allgather x nranks=2");
    folder.fail(1, "run p.toml --input in.safetensors --fetch y", &["the ring has 1 rank\n"]);
}

#[test]
fn control_characters_in_names_are_escaped_in_every_message() {
    const NAME: &str = r"\u001b[31m\r\u202ex\nerror:fake\n  --> y";
    const SHOWN: &str = r"\u{1b}[31m\r\u{202e}x\nerror:fake\n  --> y";
    let folder = Folder::new();
    let input = format!("[inputs]\n\"{NAME}\" = {{ dtype = 'float32', shape = [-1] }}");
    let op = |name: &str, attrs: &str| {
        format!(
            "[[op]]\ntype = \"{name}\"\ninputs = {{ X = \"{NAME}\" }}\noutputs = {{ Out = 'y' }}\nattrs = {{ {attrs} }}"
        )
    };
    let cases = [
        ("run", 1, format!("fetch = [\"{NAME}\"]\n{input}")),
        ("run", 1, format!("\"{NAME}\" = 1")),
        ("run", 1, op(NAME, "")),
        ("check", 0, op(NAME, "")),
        ("check", 1, op("c_allreduce_sum", "ring_id = 7")),
        ("check", 1, format!("{input}\n{}", op("c_broadcast", "root = 5"))),
        ("check", 0, format!("{input}\n{}", op("c_allreduce_sum", ""))),
    ];
    for (command, status, program) in cases {
        folder.write("p.toml", format!("version = 1\n{program}"));
        let said = folder.expect(status, &format!("{command} p.toml --nproc 2")).concat();
        assert!(
            said.contains(SHOWN) && !said.contains(['\u{1b}', '\r']) && !said.contains("\nerror"),
            "{said:?}"
        );
    }
    folder.fail(1, "show \u{1b}größe\\.toml", &[r"\u{1b}größe\.toml"]);
}
