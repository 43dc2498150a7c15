//! `--nproc`: starts a process for each rank, ends them all when one fails, and reports the cause.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process};

use super::report::{Message, Screen};
use super::signals::{DeferredSignals, LOOK_EVERY, die_of};
use crate::bootstrap::{COUNT_VARIABLES, Endpoint, LAUNCHER_VARIABLE, MASTER_VARIABLE};
use crate::engine::nccl::shared_gpu_environment;
use crate::error::error;
use crate::{Error, ErrorKind, internal};

/// After a failure or a signal, how long ranks get to turn to their files; and otherwise, to name a
/// first cause.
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

    fn pass_on(&mut self, signal: i32) {
        let signal = Signal::from_named_raw(signal).unwrap_or(Signal::TERM);
        for rank in &mut self.0 {
            // The pid of a rank that has been waited for may be another process's by now.
            if matches!(rank.try_wait(), Ok(None)) {
                let _ = kill_process(Pid::from_child(rank), signal);
            }
        }
    }
}

/// What the launcher knows of its ranks.
#[derive(Default)]
struct Course {
    results: BTreeMap<usize, String>,
    failures: Vec<(usize, Error)>,
    /// The first signal that the launcher got.
    signal: Option<i32>,
    /// When that or the first failure came.
    ending_since: Option<Instant>,
    is_committing: bool,
    /// The ranks that are writing their traces.
    tracing: BTreeSet<usize>,
}

impl Course {
    /// The loss of a peer follows from another failure, so it counts only if none is reported.
    fn cause(&self) -> Option<&Error> {
        self.failures.iter().map(|(_, failure)| failure).find(|failure| failure.kind() != ErrorKind::PeerLost)
    }

    /// Whether the ranks have had their time to end by themselves.
    fn is_past_grace(&self, let_finish: bool) -> bool {
        let grace = match let_finish || self.is_committing {
            // To end the ranks now could leave some outputs old and some new.
            _ if self.is_committing && self.failures.is_empty() => return false,
            true => GRACE[0],
            false if self.cause().is_some() && self.signal.is_none() => return true,
            false => GRACE[1],
        };
        self.ending_since.is_some_and(|since| since.elapsed() >= grace)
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
        let (signals, mut ranks) = (DeferredSignals::new()?, Ranks(Vec::new()));
        for rank in self.share.ranks.clone() {
            self.command(&job, rank)
                .and_then(|command| ranks.start(command, sender.clone()))
                .with_context(|| format!("cannot start rank {rank}"))?;
        }
        drop(sender);
        let mut screen = Screen::default();
        let course = self.supervise(&mut ranks, &events, &signals, &mut screen);
        screen.clear();
        drop((ranks, signals));
        let course = course?;
        course.signal.inspect(|&signal| die_of(signal));
        match course.cause().or(course.failures.first().map(|(_, failure)| failure)) {
            Some(failure) => Err(failure.clone().into()),
            None => Ok(screen.print(&course.results.into_values().collect::<String>())?),
        }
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

    /// Follows the ranks until all have ended, or those that are left may be killed.
    fn supervise(
        &self,
        ranks: &mut Ranks,
        events: &Receiver<Event>,
        signals: &DeferredSignals,
        screen: &mut Screen,
    ) -> anyhow::Result<Course> {
        let mut course = Course::default();
        loop {
            match events.recv_timeout(LOOK_EVERY) {
                Ok((_, Some(Message::Line(text)))) => screen.print(&text)?,
                Ok((rank, Some(Message::Results(text)))) => drop(course.results.insert(rank, text)),
                Ok((_, Some(Message::Progress { done, total }))) => screen.progress(done, total),
                Ok((rank, Some(Message::Failed(failure)))) => course.failures.push((rank, failure)),
                Ok((_, Some(Message::Committing))) => course.is_committing = true,
                Ok((rank, Some(Message::Tracing))) => drop(course.tracing.insert(rank)),
                Ok((rank, None)) => {
                    course.tracing.remove(&rank);
                    let status = ranks.0[rank].wait()?;
                    if !status.success() && course.failures.iter().all(|(failed, _)| *failed != rank) {
                        course.failures.push((rank, unexplained(self.share.ranks.start + rank, status)));
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(course),
            }
            let signal = signals.take().inspect(|&signal| ranks.pass_on(signal));
            course.signal = course.signal.or(signal);
            if signal.is_some() || !course.failures.is_empty() {
                course.ending_since.get_or_insert_with(Instant::now);
            }
            // A long trace takes longer than the grace, and only a further signal cuts it short.
            if course.is_past_grace(self.let_finish) && (course.tracing.is_empty() || signal.is_some()) {
                return Ok(course);
            }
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
