//! `ringops run --nproc`: jobs keep apart, and nothing outlives one.

use std::fs;
use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::puppets::{has_joined, send_signal, wait_until};
use crate::support::{assert_mentions, values};

const SIZE: usize = 3;
const FOR_EVER: [&str; 2] = ["--repeat", "1000000000000"];

/// A job that sums a constant, with a folder of its own for output and temporary files.
struct Job {
    launcher: Child,
    folder: TempDir,
}

impl Job {
    fn start(value: usize, arguments: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let program = format!(
            r#"version = 1
            fetch = ["x"]
            op = [
                {{ type = "fill_constant", outputs = {{ Out = "x" }}, attrs = {{ shape = [2], value = {value}.0 }} }},
                {{ type = "c_allreduce_sum", inputs = {{ X = "x" }}, outputs = {{ Out = "x" }} }},
            ]"#
        );
        fs::write(folder.path().join("sum.toml"), program).unwrap();
        // A shell's background jobs ignore SIGINT, and would pass that on.
        let launcher = Command::new("env")
            .args(["--default-signal=INT", env!("CARGO_BIN_EXE_ringops"), "run", "sum.toml"])
            .args(["--nproc", &SIZE.to_string(), "--output", "out{rank}.safetensors"])
            .args(arguments)
            .current_dir(&folder)
            .env("TMPDIR", folder.path())
            .process_group(0)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Self { launcher, folder }
    }

    /// The ranks' pids in rank order, once all have joined.
    fn ranks(&self) -> Vec<u32> {
        let (parent, mut ranks) = (self.launcher.id().to_string(), Vec::new());
        wait_until(|| {
            let pids = fs::read_dir("/proc")
                .unwrap()
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            ranks = pids
                .filter(|&pid| status(pid, "PPid").is_some_and(|of| of == parent) && has_joined(pid))
                .collect();
            ranks.len() == SIZE
        });
        ranks.sort_by_key(|&pid| variable(pid, "RANK"));
        ranks
    }

    fn end(&mut self) -> (ExitStatus, String) {
        wait_until(|| self.launcher.try_wait().unwrap().is_some());
        let mut complaint = String::new();
        self.launcher.stderr.take().unwrap().read_to_string(&mut complaint).unwrap();
        (self.launcher.wait().unwrap(), complaint)
    }

    /// Lets `blow` end the running job, checks that nothing of it is left, and returns its end.
    fn interrupt(mut self, blow: impl FnOnce(u32, &[u32])) -> (ExitStatus, String) {
        let ranks = self.ranks();
        let name = variable(ranks[0], "RINGOPS_JOB");
        for &pid in &ranks {
            // Shared memory with no name ends with its last process.
            let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
            assert!(
                maps.lines().filter(|line| line.contains(" rw-s ")).all(|line| line.contains("/memfd:")),
                "{maps}"
            );
        }
        blow(self.launcher.id(), &ranks);
        wait_until(|| {
            ranks.iter().all(|&pid| status(pid, "State").is_none_or(|state| state.starts_with('Z')))
        });
        let end = self.end();
        assert!(!String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).contains(&name));
        let files: Vec<_> =
            fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(files, ["sum.toml"]);
        end
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.launcher.kill().and_then(|()| self.launcher.wait());
    }
}

fn status(pid: u32, field: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

fn variable(pid: u32, name: &str) -> String {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap();
    let environment = String::from_utf8_lossy(&environment);
    environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')).unwrap().to_owned()
}

#[test]
fn ending_the_launcher_ends_its_ranks() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let (status, _) = Job::start(1, &FOR_EVER).interrupt(|launcher, ranks| {
            send_signal(ranks[1], Signal::STOP);
            send_signal(launcher, signal);
        });
        assert_eq!(status.signal(), Some(signal.as_raw()));
    }
}

#[test]
fn ctrl_c_reaches_the_whole_group() {
    let press = |launcher, _: &[u32]| {
        kill_process_group(Pid::from_raw(launcher as i32).unwrap(), Signal::INT).unwrap()
    };
    assert_eq!(Job::start(1, &FOR_EVER).interrupt(press).0.signal(), Some(Signal::INT.as_raw()));
}

/// Asserts exit status 1, and one error that holds every one of `parts`.
#[track_caller]
fn assert_one_error((status, complaint): (ExitStatus, String), parts: &[&str]) {
    println!("{complaint}");
    assert_eq!((status.code(), complaint.matches("error:").count()), (Some(1), 1));
    assert_mentions(complaint, parts);
}

#[test]
fn a_killed_rank_is_reported_once() {
    for victim in 0..SIZE {
        let end = Job::start(1, &FOR_EVER).interrupt(|_, ranks| send_signal(ranks[victim], Signal::KILL));
        assert_one_error(end, &[&format!("rank {victim} died")]);
    }
}

#[test]
fn a_stopped_rank_is_reported_and_ended() {
    let job = Job::start(1, &[FOR_EVER, ["--timeout", "3"]].concat());
    let end = job.interrupt(|_, ranks| send_signal(ranks[1], Signal::STOP));
    assert_one_error(end, &["timed out after 3s", "rank 1 is busy or stopped"]);
}

#[test]
fn twenty_jobs_at_once_do_not_meet() {
    let jobs: Vec<_> = (1..=20).map(|value| (value, Job::start(value, &["--repeat", "20"]))).collect();
    for (value, mut job) in jobs {
        let (status, complaint) = job.end();
        assert!(status.success(), "{complaint}");
        for rank in 0..SIZE {
            let results =
                ringops::load_tensors(job.folder.path().join(format!("out{rank}.safetensors"))).unwrap();
            assert_eq!(values(&results["x"]), [(SIZE * value) as f64; 2]);
        }
    }
}
