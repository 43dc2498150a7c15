//! The `ringops` command, as a user meets it.

mod bad_input;
mod bench;
mod inputs;
mod paddle;
mod replacing;
mod rings;
mod running;
mod sets;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ringops::{Tensor, load_tensors, save_tensors};
use tempfile::TempDir;

use crate::job::Tensors;
use crate::support::assert_mentions;
use crate::support::sketch::sketch;

/// A working directory, in which `fixtures` leads to the project's.
struct Folder {
    directory: TempDir,
    unified: &'static str,
}

impl Folder {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        std::os::unix::fs::symlink(fixtures, directory.path().join("fixtures")).unwrap();
        Self { directory, unified: "true" }
    }

    /// One for each value of the flag.
    fn both() -> [Self; 2] {
        ["true", "false"].map(|unified| Self { unified, ..Self::new() })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    fn write_program(&self, name: &str, text: &str) {
        self.write(name, sketch(text).to_toml());
    }

    fn write_tensors(&self, name: &str, tensors: &[(&str, Tensor)]) {
        save_tensors(self.path(name), tensors.iter().map(|(name, tensor)| (*name, tensor.view()))).unwrap();
    }

    fn tensors(&self, name: &str) -> Tensors {
        load_tensors(self.path(name)).unwrap()
    }

    fn file_count(&self) -> usize {
        fs::read_dir(self.directory.path()).unwrap().count()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringops"));
        command.current_dir(&self.directory).env("FLAGS_dynamic_static_unified_comm", self.unified);
        command.args(line.split_whitespace());
        command
    }

    /// Starts a rank for each line, as another launcher would. All must end with `status`. Returns their stderr.
    #[track_caller]
    fn expect_by_hand(&self, status: i32, lines: &[&str]) -> String {
        let start = |(rank, line): (usize, &&str)| {
            let mut command = self.command(line);
            command.env("RINGOPS_JOB", self.directory.path().file_name().unwrap());
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", lines.len().to_string());
            command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let ranks: Vec<_> = lines.iter().enumerate().map(start).collect();
        let ends: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
        let complaints: String = ends.iter().map(|end| String::from_utf8_lossy(&end.stderr)).collect();
        assert!(ends.iter().all(|end| end.status.code() == Some(status)), "{lines:?}\n{complaints}");
        complaints
    }

    /// Runs a command line that must end with `status`, and returns its stdout and stderr.
    #[track_caller]
    fn expect(&self, status: i32, line: &str) -> [String; 2] {
        let output = self.command(line).output().unwrap();
        let texts = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "ringops {line}\n{}", texts.concat());
        texts
    }

    #[track_caller]
    fn succeed(&self, line: &str) -> String {
        let [printed, complaints] = self.expect(0, line);
        assert_eq!(complaints, "", "ringops {line}");
        printed
    }

    /// Expects one message that holds all of `parts`, and nothing else printed.
    #[track_caller]
    fn fail(&self, status: i32, line: &str, parts: &[&str]) {
        let [printed, message] = self.expect(status, line);
        assert_eq!((&*printed, message.matches("error: ").count()), ("", 1), "ringops {line}\n{message}");
        assert_mentions(message, parts);
    }
}

#[test]
fn bad_usage_exits_with_2() {
    let folder = Folder::new();
    folder.write_program("p.toml", "y = fill_constant");
    let cases = [
        ("chek p.toml", "similar subcommand"),
        ("run", "<PROGRAM>"),
        ("run p.toml --nproc 0", "--nproc"),
        ("run p.toml --nproc 100000", "--nproc"),
        ("run p.toml --repeat 0", "--repeat"),
        ("run p.toml --timeout nan", "a positive number of seconds"),
        ("run p.toml --device tpu", "cpu, cuda"),
        ("run p.toml --engine smoke", "shm, gloo, nccl, peer"),
        ("run p.toml --nproc 2 --fetch y --output out.safetensors", "put {rank} in the path"),
        ("check p.toml", "--nproc"),
        ("bench all_reduce --sizes 1X", "such as 8, 64K or 16M"),
    ];
    cases.into_iter().for_each(|(line, part)| folder.fail(2, line, &[part]));
}

#[test]
fn ops_describes_every_operator() {
    let folder = Folder::new();
    assert_eq!(folder.succeed("ops").lines().count(), ringops::Registry::builtin().iter().count());
    assert_eq!(
        folder.succeed("ops c_allgather"),
        "c_allgather: Every rank's X, joined along axis 0\n  inputs:     X\n  outputs:    Out\n  \
         attributes: ring_id = 0, use_calc_stream = false, nranks (the ring's)\n"
    );
    assert!(folder.succeed("ops relu").ends_with("  It can write its output over its input.\n"));
    folder.fail(1, "ops c_algather", &["did you mean `c_allgather`?"]);
}

#[test]
fn doctor_reports_what_it_finds() {
    let report = Folder { unified: "0", ..Folder::new() }.succeed("doctor");
    assert_mentions(report, &["\nCPU ", "\nGPUs ", "\nNCCL ", "FLAGS_dynamic_static_unified_comm = false"]);
}

#[test]
fn a_cuda_driver_that_lacks_a_function_is_an_error() {
    let (folder, maps) = (Folder::new(), fs::read_to_string("/proc/self/maps").unwrap());
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    std::os::unix::fs::symlink(libc, folder.path("libcuda.so")).unwrap();
    folder.write_program("sum.toml", "x = fill_constant shape=[1]; y = c_allreduce_sum x");
    let mut command = folder.command("run sum.toml --device cuda");
    let output = command.env("LD_LIBRARY_PATH", folder.path("")).output().unwrap();
    assert_mentions(String::from_utf8_lossy(&output.stderr), &["libcuda.so lacks cuInit"]);
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn check_reports_like_a_compiler() {
    let folder = Folder::new();
    let program = |dtype| {
        format!(
            "version = 1\n[inputs]\nx = {{ dtype = '{dtype}', shape = [-1] }}\n\n\
             [[op]]\ntype = 'c_allreduce_sum'\ninputs = {{ X = 'x' }}\noutputs = {{ Out = 'y' }}\n"
        )
    };
    folder.write("0.toml", program("float32"));
    folder.write("1.toml", program("int32"));
    let finding = "error: ranks disagree on the dtype on ring 0
  --> rank 0, op 0 (c_allreduce_sum) at line 5, variable `x`: all_reduce(sum) of a dynamic number of float32
  --> rank 1, op 0 (c_allreduce_sum) at line 5, variable `x`: all_reduce(sum) of a dynamic number of int32\n";
    for verb in ["check", "run"] {
        folder.fail(1, &format!("{verb} {{rank}}.toml --nproc 2"), &[finding]);
    }
    assert_eq!(
        folder.succeed("check 0.toml --nproc 3"),
        "undecided: rank 0, op 0 (c_allreduce_sum) at line 5, variable `x`: its size is dynamic\n\
         ok: no fault found (ranks: 3, calls matched: 1), but what is listed as undecided was not checked\n"
    );
    folder.write_tensors("in.safetensors", &[("x", Tensor::from_slice(&[1_i32, 2], &[2]).unwrap())]);
    assert_eq!(
        folder.succeed("check 1.toml --nproc 2000 --input in.safetensors"),
        "ok: no fault found (ranks: 2000, calls matched: 1)\n"
    );
    folder.fail(1, "check 1.toml --nproc 4000000000", &["65536 ranks can be checked"]);
    folder.fail(1, "check {rank}.toml --nproc 3", &["2.toml"]);
    folder.write("typo.toml", format!("fetch = ['yy']\n{}", program("int32")));
    folder.fail(1, "check typo.toml --nproc 2", &["no variable `yy` to fetch; did you mean `y`?"]);
}

#[test]
fn check_gives_each_ranks_program_its_own_tensors_of_a_shared_input() {
    let folder = Folder::new();
    folder.write_program("0.toml", "y = c_allreduce_sum a");
    folder.write_program("1.toml", "y = c_allreduce_sum b");
    let zeros = |count| Tensor::zeros(ringops::DType::F32, &[count]).unwrap();
    let line = "check {rank}.toml --nproc 2 --input in.safetensors";
    folder.write_tensors("in.safetensors", &[("a", zeros(4)), ("b", zeros(6))]);
    folder.fail(1, line, &["ranks disagree on the count", "4 float32", "6 float32"]);
    folder.write_tensors("in.safetensors", &[("a", zeros(4)), ("b", zeros(4))]);
    assert_eq!(folder.succeed(line), "ok: no fault found (ranks: 2, calls matched: 1)\n");
}

#[test]
fn check_reads_the_headers_of_inputs_and_not_their_data() {
    let folder = Folder::new();
    folder.write_program("p.toml", "y = c_broadcast x");
    let json = r#"{"x":{"dtype":"BOOL","shape":[3],"data_offsets":[0,3]}}"#;
    let dict = "{'descr': '|b1', 'fortran_order': False, 'shape': (3,)}";
    let safetensors = [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat();
    let npy = [b"\x93NUMPY\x01\0", &(dict.len() as u16).to_le_bytes()[..], dict.as_bytes()].concat();
    for (prefix, name, header) in [("", "in.safetensors", safetensors), ("x=", "in.npy", npy)] {
        let arguments = format!("p.toml --nproc 2 --input {prefix}{name}");
        let (check, run) = (format!("check {arguments}"), format!("run {arguments} --fetch y"));
        folder.write(name, [&header[..], &[0, 1, 7]].concat());
        assert_eq!(folder.succeed(&check), "ok: no fault found (ranks: 2, calls matched: 1)\n");
        folder.fail(1, &run, &["a bool is neither 0 nor 1"]);
        for (data, part) in [(&[0; 2][..], "truncated"), (&[0; 5], "2 bytes follow")] {
            folder.write(name, [&header[..], data].concat());
            [&check, &run].into_iter().for_each(|line| folder.fail(1, line, &[part]));
        }
    }
}

#[test]
fn subcommands_keep_their_options() {
    const JOB: &str = "nproc nnodes node-rank master device engine timeout";
    let kept = [
        ("run", format!("{JOB} startup rings input fetch output repeat trace no-verify no-optimize")),
        ("check", "nproc startup rings input".to_owned()),
        (
            "bench",
            format!("{JOB} dtype sizes mode buffers both-paths num-classes rows json num-samples batch"),
        ),
    ];
    for (subcommand, options) in kept {
        let help = Folder::new().succeed(&format!("{subcommand} --help"));
        let firsts = help.lines().filter_map(|line| line.split_whitespace().next()?.strip_prefix("--"));
        assert_eq!(firsts.collect::<BTreeSet<_>>(), options.split(' ').collect(), "{subcommand}");
    }
}
