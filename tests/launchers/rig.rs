//! Ranks as threads that go through the rendezvous, and jobs of `ringops run` whose results are checked.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ringops::internal::Launched;
use ringops::internal::testing::HostLayout;
use ringops::{DType, Result, load_tensors, save_tensors};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

use crate::support::{TIMEOUT, assert_same, tensor};

pub const RINGOPS: &str = env!("CARGO_BIN_EXE_ringops");
/// For a rank that is meant to time out.
pub const BRIEF: Duration = Duration::from_secs(1);

/// A port that no other test takes, below those that the kernel hands out.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next =
        || (10_000 + (std::process::id() * 97 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 10_000) as u16;
    std::iter::repeat_with(next).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

/// For tests that hold both ends of many connections.
pub fn allow_many_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// Connects as soon as something listens.
pub fn connect(port: u16) -> TcpStream {
    let start = Instant::now();
    loop {
        match TcpStream::connect(("127.0.0.1", port)) {
            Ok(stream) => return stream,
            Err(cause) => assert!(start.elapsed() < TIMEOUT, "{cause}"),
        }
        thread::sleep(Duration::from_millis(2));
    }
}

/// Splits `NAME=value NAME=value`.
pub fn variables(text: &str) -> Vec<(&str, String)> {
    let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(name, value)| (name, value.to_owned())).collect()
}

/// The environment of a rank that is started by hand.
pub fn by_hand(rank: usize, size: usize, port: u16) -> String {
    format!("RANK={rank} WORLD_SIZE={size} MASTER_ADDR=127.0.0.1 MASTER_PORT={port}")
}

/// The same with a token, without which rank 0 opens no port on loopback.
pub fn with_port(rank: usize, size: usize, port: u16) -> String {
    format!("{} RINGOPS_TOKEN=secret", by_hand(rank, size, port))
}

/// The TCP ports that are open in this thread's network, such as `10.0.0.1:29500` or `*:29500`.
pub fn open_ports() -> Vec<String> {
    let listed = Command::new("ss").arg("-Hltn").output().unwrap();
    let lines = String::from_utf8(listed.stdout).unwrap();
    let mut ports =
        Vec::from_iter(lines.lines().map(|line| line.split_whitespace().nth(3).unwrap().to_owned()));
    ports.sort();
    ports
}

pub fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT);
        thread::sleep(Duration::from_millis(2));
    }
}

/// Waits until a rendezvous server has a Unix socket whose name holds `part`, in this thread's network.
pub fn wait_for_server(part: &str) {
    let is_server = |line: &str| line.contains("@ringops/") && line.contains(part);
    wait_until(|| {
        String::from_utf8_lossy(&std::fs::read("/proc/thread-self/net/unix").unwrap()).lines().any(is_server)
    });
}

pub struct Rank(pub JoinHandle<Result<HostLayout>>);

impl Rank {
    pub fn start(environment: &str) -> Self {
        Self::within(TIMEOUT, environment)
    }

    pub fn within(timeout: Duration, environment: &str) -> Self {
        let launched = Launched::new(&variables(environment)).unwrap();
        Self(thread::spawn(move || launched.meet(&[], timeout)))
    }

    pub fn met(self) -> HostLayout {
        self.0.join().unwrap().unwrap()
    }

    pub fn failure(self) -> String {
        self.0.join().unwrap().unwrap_err().to_string()
    }
}

/// Asserts that all ranks have found `hosts`, and that just each host's first rank is linked to the others.
pub fn assert_linked(ranks: &[HostLayout], hosts: &[usize]) {
    let count = hosts.iter().max().unwrap() + 1;
    let leaders: Vec<_> = (0..count).map(|host| hosts.iter().position(|&of| of == host).unwrap()).collect();
    assert_eq!(ranks.len(), hosts.len());
    for (rank, (met, &host)) in ranks.iter().zip(hosts).enumerate() {
        assert_eq!(met.hosts, hosts);
        assert!((0..count).all(|other| (ranks[leaders[other]].job == met.job) == (other == host)));
        let others = (0..count).filter(|&other| other != host && rank == leaders[host]);
        assert!(met.links.iter().map(|(other, _)| *other).eq(others), "rank {rank}: {met:?}");
        met.links.iter().for_each(|(other, link)| { link }.write_all(&[host as u8, *other as u8]).unwrap());
    }
    for (met, &host) in ranks.iter().zip(hosts) {
        for (other, link) in &met.links {
            let mut heard = [0; 2];
            link.set_read_timeout(Some(TIMEOUT)).unwrap();
            { link }.read_exact(&mut heard).unwrap();
            assert_eq!(heard, [*other as u8, host as u8]);
        }
    }
}

/// Forwards one connection to `port`. Returns its own port, and what the client sent and received.
pub fn tap(port: u16) -> (u16, JoinHandle<[Vec<u8>; 2]>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        let (mut seen, mut bytes) = (Vec::new(), [0; 4096]);
        while let Ok(len @ 1..) = from.read(&mut bytes) {
            seen.extend(&bytes[..len]);
            let _ = to.write_all(&bytes[..len]);
        }
        let _ = to.shutdown(Shutdown::Write);
        seen
    };
    let own_port = listener.local_addr().unwrap().port();
    let forward = move || {
        let (client, server) = (listener.accept().unwrap().0, connect(port));
        thread::scope(|scope| {
            let back = scope.spawn(|| copy(&server, &client));
            [copy(&client, &server), back.join().unwrap()]
        })
    };
    (own_port, thread::spawn(forward))
}

/// A program that sums an input which differs by rank, in a folder of its own.
pub struct Job {
    folder: TempDir,
    size: usize,
}

const PROGRAM: &str = r#"
version = 1
fetch = ["total"]
inputs = { x = { dtype = "int64", shape = [3] } }
op = [{ type = "c_allreduce_sum", inputs = { X = "x" }, outputs = { Out = "total" } }]
"#;

impl Job {
    pub fn new(size: usize) -> Self {
        let job = Self { folder: tempfile::tempdir().unwrap(), size };
        std::fs::write(job.path("sum.toml"), PROGRAM).unwrap();
        for rank in 0..size {
            let input = tensor(DType::I64, &[3], |index| ((index + 1) << (4 * rank)) as f64);
            save_tensors(job.path(format!("in{rank}")), [("x", input.view())]).unwrap();
        }
        job
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// What follows `ringops`.
    pub fn arguments(&self) -> Vec<OsString> {
        let [program, input, output] =
            ["sum.toml", "in{rank}", "out{rank}"].map(|name| self.path(name).into());
        vec!["run".into(), program, "--input".into(), input, "--output".into(), output, "--timeout=60".into()]
    }

    /// Starts `ringops run` with only these variables, and with further options.
    pub fn start(&self, environment: &str, options: &str) -> Child {
        let mut command = Command::new(RINGOPS);
        command.env_clear().envs(variables(environment)).args(self.arguments());
        spawn(command.args(options.split_whitespace()))
    }

    /// Asserts that the processes succeed and leave the right sum on every rank, and removes it.
    pub fn assert_done(&self, processes: impl IntoIterator<Item = Child>) {
        for Output { status, stdout, stderr } in finish(processes) {
            assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&[stdout, stderr].concat()));
        }
        let sum = |index: usize| (0..self.size).map(|rank| (index + 1) << (4 * rank)).sum::<usize>() as f64;
        for output in (0..self.size).map(|rank| self.path(format!("out{rank}"))) {
            assert_same(&load_tensors(&output).unwrap()["total"], &tensor(DType::I64, &[3], sum));
            std::fs::remove_file(output).unwrap();
        }
    }
}

pub fn spawn(command: &mut Command) -> Child {
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    spawned.unwrap_or_else(|cause| panic!("{command:?}: {cause}"))
}

pub fn finish(processes: impl IntoIterator<Item = Child>) -> Vec<Output> {
    let wait = |process: Child| thread::spawn(|| process.wait_with_output().unwrap());
    let waiters: Vec<_> = processes.into_iter().map(wait).collect();
    waiters.into_iter().map(|waiter| waiter.join().unwrap()).collect()
}
