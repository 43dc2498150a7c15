//! Ranks as real processes that the test talks to, stops and kills.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::Child;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ringops::RuntimeOptions;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::support::{TIMEOUT, processes};

/// Tells a rank's messages from what libraries print.
const PREFIX: &str = "puppet says ";

/// In a rank: sends a message to [`Puppets::hear`].
pub fn say(message: impl Serialize) {
    println!("\n{PREFIX}{}", serde_json::to_string(&message).unwrap());
}

/// In a rank: waits for [`Puppets::cue`].
pub fn await_cue() {
    await_line();
}

/// In a rank: waits for what [`Puppets::tell`] sends.
pub fn await_line() -> String {
    io::stdin().lines().next().transpose().unwrap().unwrap_or_default()
}

pub fn send_signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "waited in vain");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Whether the process holds a job's shared memory.
pub fn has_joined(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/maps")).is_ok_and(|maps| maps.contains("memfd:ringops"))
}

/// Dropping it kills the ranks.
pub struct Puppets(Vec<(Child, Receiver<String>)>);

impl Puppets {
    /// As [`processes::spawn`]. Returns once all ranks are up; each runs `body` at its first cue.
    pub fn spawn(size: usize, share_gpu: bool, body: impl FnOnce(RuntimeOptions)) -> Option<Self> {
        let children = processes::spawn(size, share_gpu, |options| {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            say(());
            await_cue();
            body(options);
        })?;
        let listen = |mut child: Child| {
            let (sender, messages) = mpsc::channel();
            let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
            let mut said = lines.filter_map(|line| Some(line.strip_prefix(PREFIX)?.to_owned()));
            thread::spawn(move || said.try_for_each(|message| sender.send(message)));
            (child, messages)
        };
        let mut puppets = Self(children.into_iter().map(listen).collect());
        (0..size).for_each(|rank| puppets.hear(rank));
        Some(puppets)
    }

    pub fn pid(&self, rank: usize) -> u32 {
        self.0[rank].0.id()
    }

    /// Whether the kernel has finished tearing the process down.
    #[allow(dead_code, reason = "not every binary that includes this file asks")]
    pub fn has_ended(&mut self, rank: usize) -> bool {
        self.0[rank].0.try_wait().unwrap().is_some()
    }

    pub fn cue(&mut self, ranks: impl IntoIterator<Item = usize>) {
        ranks.into_iter().for_each(|rank| self.tell(rank, ""));
    }

    pub fn tell(&mut self, rank: usize, line: &str) {
        writeln!(self.0[rank].0.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    pub fn hear<T: DeserializeOwned>(&mut self, rank: usize) -> T {
        let (child, messages) = &mut self.0[rank];
        let Ok(message) = messages.recv_timeout(TIMEOUT + TIMEOUT / 2) else {
            let mut complaint = String::new();
            child.kill().unwrap();
            child.stderr.take().unwrap().read_to_string(&mut complaint).unwrap();
            panic!("rank {rank} said no more, {}: {complaint}", child.wait().unwrap());
        };
        serde_json::from_str(&message).unwrap_or_else(|_| panic!("rank {rank} said {message}"))
    }
}

impl Drop for Puppets {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(child, _)| drop(child.kill()));
        self.0.iter_mut().for_each(|(child, _)| drop(child.wait()));
    }
}
