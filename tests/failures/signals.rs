//! What a signal leaves of the files of `ringops run`.

use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;

use crate::puppets::{send_signal, wait_until};

/// A folder with a program for each of two ranks, in which a job may be running.
struct Job {
    folder: TempDir,
    process: Option<Child>,
}

impl Job {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), process: None }
    }

    /// Each rank fills `w` with its count of elements, and then does `last`. `signals` is an option of `env`.
    fn start(&mut self, signals: &str, counts: [usize; 2], last: &str, arguments: &str) -> u32 {
        for (rank, count) in counts.into_iter().enumerate() {
            let program = format!(
                "version = 1\nfetch = ['w']\n\
                 op = [{{ type = 'fill_constant', outputs = {{ Out = 'w' }}, attrs = {{ shape = [{count}] }} }}, {last}]"
            );
            fs::write(self.folder.path().join(format!("{rank}.toml")), program).unwrap();
        }
        let mut command = Command::new("env");
        command
            .args([signals, env!("CARGO_BIN_EXE_ringops"), "run", "{rank}.toml"])
            .args(arguments.split(' '));
        command.current_dir(&self.folder).process_group(0).stdout(Stdio::null());
        self.process.insert(command.spawn().unwrap()).id()
    }

    fn end(&mut self) -> ExitStatus {
        let process = self.process.as_mut().unwrap();
        wait_until(|| process.try_wait().unwrap().is_some());
        process.wait().unwrap()
    }

    fn size_of(&self, name: &str) -> u64 {
        self.folder.path().join(name).metadata().unwrap().len()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.process.as_mut().map(|process| process.kill().and_then(|()| process.wait()));
    }
}

fn signal_group(leader: u32, signal: Signal) {
    kill_process_group(Pid::from_raw(leader as i32).unwrap(), signal).unwrap();
}

#[test]
fn a_signal_after_the_first_new_output_does_not_keep_the_others_old() {
    const ARGUMENTS: &str = "--nproc 2 --output out{rank}";
    let mut job = Job::new();
    for signal in [Signal::TERM, Signal::INT, Signal::HUP, Signal::USR1] {
        for send in [send_signal, signal_group] {
            job.start("--default-signal", [1, 1], "", ARGUMENTS);
            assert!(job.end().success());
            let launcher = job.start("--default-signal", [1000, 8_000_000], "", ARGUMENTS);
            let are_new = |job: &Job| ["out0", "out1"].map(|name| job.size_of(name) > 4000);
            wait_until(|| are_new(&job).contains(&true));
            send(launcher, signal);
            let status = job.end();
            assert!(status.success() || status.signal() == Some(signal.as_raw()), "{status}");
            assert_eq!(are_new(&job), [true; 2]);
        }
    }
}

/// The processor time of a process's main thread, in clock ticks.
fn ticks(pid: &str) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit(") ")
        .next()
        .unwrap()
        .split(' ')
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

/// Returns once the job's ranks have computed for so long that they must have run steps.
fn wait_for_steps(process: u32, size: usize) {
    wait_until(|| {
        let children = fs::read_to_string(format!("/proc/{process}/task/{process}/children")).unwrap();
        let ranks = if size == 1 { process.to_string() } else { children };
        ranks.split_whitespace().filter(|rank| ticks(rank) >= 20).count() == size
    });
}

#[test]
fn a_trace_is_written_after_a_signal_and_no_output_is() {
    type Send = fn(u32, Signal);
    let cases: [(_, _, Send, _); 4] = [
        (2, "{ type = 'barrier' }", signal_group, Signal::INT),
        (2, "{ type = 'barrier' }", send_signal, Signal::TERM),
        (2, "", signal_group, Signal::HUP),
        (1, "", send_signal, Signal::INT),
    ];
    for (size, last, send, signal) in cases {
        let mut job = Job::new();
        let ranks = if size == 1 { "" } else { "--nproc 2 " };
        let arguments = format!("{ranks}--repeat 1000000000000 --trace t.json --output out{{rank}}");
        let process = job.start("--default-signal", [4_000_000; 2], last, &arguments);
        wait_for_steps(process, size);
        send(process, signal);
        assert_eq!(job.end().signal(), Some(signal.as_raw()));
        let trace: Value =
            serde_json::from_slice(&fs::read(job.folder.path().join("t.json")).unwrap()).unwrap();
        for rank in 0..size {
            let has = |name: &str| {
                trace["traceEvents"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|event| event["pid"] == rank && event["name"] == name)
            };
            assert!(has("fill_constant") && has("failed"), "rank {rank} after {signal:?}");
        }
        assert!(!job.folder.path().join("out0").exists());
    }
}

#[test]
fn a_signal_that_nohup_ignores_stays_ignored() {
    let mut job = Job::new();
    let arguments = "--nproc 2 --repeat 1000000000000 --trace t.json";
    let launcher = job.start("--ignore-signal=HUP", [4_000_000; 2], "", arguments);
    wait_for_steps(launcher, 2);
    for pid in
        fs::read_to_string(format!("/proc/{launcher}/task/{launcher}/children")).unwrap().split_whitespace()
    {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
        assert_eq!(u64::from_str_radix(ignored, 16).unwrap() & 1, 1);
    }
    signal_group(launcher, Signal::HUP);
    send_signal(launcher, Signal::TERM);
    assert_eq!(job.end().signal(), Some(Signal::TERM.as_raw()));
}
