//! `--nproc`: starts a process for each rank, ends them all when one fails, and reports the cause.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::Context;
use rustix::process::Signal;

use super::report::{Message, Screen};
use crate::comm::engine::nccl::shared_gpu_environment;
use crate::comm::store::{COUNT_VARIABLES, Endpoint, LAUNCHER_VARIABLE, MASTER_VARIABLE};
use crate::error::error;
use crate::{Error, ErrorKind, internal};

/// After a failure, how long ranks get to write their traces; and otherwise, to name a first cause.
const GRACE: [Duration; 2] = [Duration::from_secs(3), Duration::from_millis(300)];

/// This host's ranks of a job.
pub(super) struct Share {
    pub(super) ranks: Range<usize>,
    pub(super) size: usize,
    /// Absent if the job has no other host.
    pub(super) master: Option<Endpoint>,
}

pub(super) struct Launch<'a> {
    pub(super) share: Share,
    pub(super) arguments: &'a [OsString],
    pub(super) shares_gpu: bool,
    pub(super) let_finish: bool,
}

/// A local rank, with a message or the end of its output.
type Event = (usize, Option<Message>);

/// Dropping it ends the ranks that are left.
struct Ranks(Vec<Child>);

impl Ranks {
    fn start(&mut self, mut command: Command, events: Sender<Event>) -> anyhow::Result<()> {
        let (rank, mut child) = (self.0.len(), command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?);
        let output = child.stdout.take();
        self.0.push(child);
        let lines = BufReader::new(output.context("no pipe")?)
            .split(b'\n')
            .map_while(Result::ok)
            .filter(|line| !line.is_empty());
        // Libraries such as NCCL print there too.
        let parse = |line: Vec<u8>| {
            serde_json::from_slice(&line)
                .unwrap_or_else(|_| Message::Line(format!("{}\n", String::from_utf8_lossy(&line))))
        };
        let forward = move || {
            lines.map(parse).map(Some).chain([None]).try_for_each(|message| events.send((rank, message)))
        };
        thread::Builder::new().stack_size(128 << 10).spawn(forward)?;
        Ok(())
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|rank| drop(rank.kill()));
        self.0.iter_mut().for_each(|rank| drop(rank.wait()));
    }
}

impl Launch<'_> {
    pub(super) fn run(&self) -> anyhow::Result<()> {
        let (job, (sender, events)) = (internal::new_job()?, mpsc::channel());
        let mut ranks = Ranks(Vec::new());
        for rank in self.share.ranks.clone() {
            self.command(&job, rank)
                .and_then(|command| ranks.start(command, sender.clone()))
                .with_context(|| format!("cannot start rank {rank}"))?;
        }
        drop(sender);
        let mut screen = Screen::default();
        let results = self.supervise(&mut ranks, &events, &mut screen);
        screen.clear();
        Ok(screen.print(&results?.concat())?)
    }

    /// `job` names this host's share.
    fn command(&self, job: &str, rank: usize) -> anyhow::Result<Command> {
        let Share { ranks, size, master } = &self.share;
        let mut command = Command::new(env::current_exe()?);
        // An interpreter's own name, unlike its executable, tells which environment it is in.
        command.arg0(env::args_os().next().unwrap_or_default());
        command.args(self.arguments).env(LAUNCHER_VARIABLE, std::process::id().to_string());
        let Some(master) = master else {
            command
                .envs(internal::rank_environment(job, rank, *size, self.shares_gpu))
                .env_remove(MASTER_VARIABLE);
            return Ok(command);
        };
        let counts = [rank, *size, rank - ranks.start, ranks.len()].map(|count| count.to_string());
        command.envs(COUNT_VARIABLES.into_iter().zip(counts)).env(MASTER_VARIABLE, master.to_string());
        // The other settings would keep NCCL off the network.
        let [own_host_id, ..] = shared_gpu_environment(job, rank);
        command.envs(self.shares_gpu.then_some(own_host_id));
        Ok(command)
    }

    /// Returns each rank's results, or the first cause of a failure.
    fn supervise(
        &self,
        ranks: &mut Ranks,
        events: &Receiver<Event>,
        screen: &mut Screen,
    ) -> anyhow::Result<Vec<String>> {
        let mut results = vec![String::new(); ranks.0.len()];
        let mut failures: Vec<(usize, Error)> = Vec::new();
        let mut first_failure: Option<Instant> = None;
        // The loss of a peer follows from another failure, so it counts only if none is reported.
        let is_cause = |(_, failure): &(usize, Error)| failure.kind() != ErrorKind::PeerLost;
        while self.let_finish || !failures.iter().any(is_cause) {
            let patience = first_failure.map_or(Duration::MAX, |since| {
                GRACE[usize::from(!self.let_finish)].saturating_sub(since.elapsed())
            });
            let Ok((rank, message)) = events.recv_timeout(patience) else { break };
            match message {
                Some(Message::Line(text)) => screen.print(&text)?,
                Some(Message::Results(text)) => results[rank] = text,
                Some(Message::Progress { done, total }) => screen.progress(done, total),
                Some(Message::Failed(failure)) => failures.push((rank, failure)),
                None => {
                    let status = ranks.0[rank].wait()?;
                    if !status.success() && failures.iter().all(|(failed, _)| *failed != rank) {
                        failures.push((rank, unexplained(self.share.ranks.start + rank, status)));
                    }
                }
            }
            if !failures.is_empty() {
                first_failure.get_or_insert_with(Instant::now);
            }
        }
        match failures.iter().find(|failure| is_cause(failure)).or(failures.first()) {
            Some((_, failure)) => Err(failure.clone().into()),
            None => Ok(results),
        }
    }
}

fn unexplained(rank: usize, status: ExitStatus) -> Error {
    let hint = if status.signal() == Some(Signal::KILL.as_raw()) {
        "; the kernel does that when memory runs out"
    } else {
        ""
    };
    error!(Io, "rank {rank} died ({status}){hint}")
}
