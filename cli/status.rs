//! `ringops status`
//!
//! A job is found through `/proc`, by its shared memory. The kernel lets only the job's user open that.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::error::{count_of_ranks, printable};
use crate::monitor::{JobStatus, RankTable};
use crate::shmem::SharedFile;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub(super) struct Status {
    /// Any rank of the job on this host, or its launcher [default: list your jobs]
    #[arg(long)]
    pid: Option<u32>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Print it again every second, until the job ends
    #[arg(long)]
    watch: bool,
}

struct Job {
    /// A process that has its memory open.
    pid: u32,
    /// An error if it cannot be read.
    table: crate::Result<RankTable>,
}

impl Status {
    pub(super) fn execute(&self) -> anyhow::Result<u8> {
        let mut is_first = true;
        loop {
            let (text, has_job) = match self.pid {
                None => (self.list()?, true),
                Some(pid) => match self.describe(pid) {
                    Err(_) if !is_first => return Ok(0),
                    described => described?,
                },
            };
            let clears = self.watch && !self.json && io::stdout().is_terminal();
            writeln!(io::stdout(), "{}{text}", if clears { CLEAR_SCREEN } else { "" })?;
            if !(self.watch && has_job) {
                return Ok(0);
            }
            is_first = false;
            thread::sleep(WATCH_INTERVAL);
        }
    }

    /// Also says whether any rank is left. A process can be in several jobs; the longest wait comes first.
    fn describe(&self, pid: u32) -> anyhow::Result<(String, bool)> {
        fs::read_dir(format!("/proc/{pid}/fd")).with_context(|| format!("cannot look at process {pid}"))?;
        let mut jobs = jobs_of([pid]);
        if jobs.is_empty() {
            jobs = jobs_of(descendants(pid)?);
        }
        ensure!(
            !jobs.is_empty(),
            "neither process {pid} nor any that it started is in a job that you can read"
        );
        if let Some(Err(cause)) = jobs.iter().map(|job| &job.table).min_by_key(|table| table.is_err()) {
            return Err(cause.clone().into());
        }
        let mut found = ask(&jobs);
        found.sort_by_key(|(_, status)| std::cmp::Reverse(status.longest_wait()));
        let has_job = found.iter().any(|(_, status)| !status.is_over());
        if !self.json {
            let texts = found.iter().map(|(job, status)| format!("{}\n{}", status.to_text(), job.title()));
            return Ok((Vec::from_iter(texts).join("\n\n"), has_job));
        }
        let mut values = found.iter().map(|(job, status)| job.to_json(status));
        let mut first = values.next().unwrap_or_default();
        first["other_jobs"] = values.collect();
        Ok((in_ascii(&first), has_job))
    }

    fn list(&self) -> anyhow::Result<String> {
        let user = rustix::process::geteuid().as_raw();
        let is_own = |pid: &u32| fs::metadata(format!("/proc/{pid}")).is_ok_and(|facts| facts.uid() == user);
        let jobs = jobs_of(processes()?.filter(is_own));
        let found = ask(&jobs).into_iter().filter(|(_, status)| !status.is_over());
        let unread = jobs.iter().filter_map(|job| Some((job, job.table.as_ref().err()?.to_string())));
        if self.json {
            let unread = unread.map(|(job, cause)| json!({"pid": job.pid, "error": cause}));
            let jobs = Value::from_iter(found.map(|(job, status)| job.to_json(&status)).chain(unread));
            return Ok(in_ascii(&json!({"jobs": jobs})));
        }
        let verdicts = found.map(|(job, status)| (job, status.verdict())).chain(unread);
        let lines = Vec::from_iter(verdicts.map(|(job, verdict)| format!("{}\n  {verdict}", job.title())));
        Ok(if lines.is_empty() { "you have no job on this host".to_owned() } else { lines.join("\n") })
    }
}

/// Asks all jobs at once.
fn ask(jobs: &[Job]) -> Vec<(&Job, JobStatus<'_>)> {
    let tables = jobs.iter().filter_map(|job| Some((job, job.table.as_ref().ok()?)));
    let asked = Vec::from_iter(tables.map(|(job, table)| (job, table, table.request_reports())));
    let deadline = Instant::now() + JobStatus::PATIENCE;
    asked
        .into_iter()
        .map(|(job, table, request)| (job, JobStatus::gather(table, request, deadline, || true)))
        .collect()
}

impl Job {
    fn command(&self) -> String {
        let bytes = fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).trim_end_matches('\0').replace('\0', " ")
    }

    fn title(&self) -> String {
        let size = self.table.as_ref().map(|table| format!(", {}", count_of_ranks(table.size)));
        let command: String = self.command().chars().take(120).collect();
        format!("pid {}{}: {}", self.pid, size.unwrap_or_default(), printable(&command))
    }

    fn to_json(&self, status: &JobStatus<'_>) -> Value {
        let mut value = status.to_json();
        (value["pid"], value["command"]) = (self.pid.into(), self.command().into());
        value
    }
}

/// JSON that is harmless on a terminal, whose control characters are not all below the space.
fn in_ascii(value: &Value) -> String {
    value.to_string().encode_utf16().fold(String::new(), |mut text, unit| {
        _ = if unit < 0x7f { text.write_char((unit as u8).into()) } else { write!(text, "\\u{unit:04x}") };
        text
    })
}

fn processes() -> anyhow::Result<impl Iterator<Item = u32>> {
    let entries = fs::read_dir("/proc").context("cannot list processes")?.flatten();
    Ok(entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|&pid| pid != std::process::id()))
}

fn descendants(ancestor: u32) -> anyhow::Result<Vec<u32>> {
    let parent_of = |pid| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?.parse::<u32>().ok()
    };
    let parents: BTreeMap<_, _> = processes()?.filter_map(|pid| Some((pid, parent_of(pid)?))).collect();
    let ancestors =
        |pid| std::iter::successors(Some(pid), |pid| parents.get(pid).copied()).take(parents.len() + 1);
    Ok(parents.keys().copied().filter(|&pid| ancestors(pid).any(|other| other == ancestor)).collect())
}

/// Each job once.
fn jobs_of(pids: impl IntoIterator<Item = u32>) -> Vec<Job> {
    let (mut seen, mut jobs) = (BTreeSet::new(), Vec::new());
    let is_shared =
        |path: &PathBuf| fs::read_link(path).is_ok_and(|link| link.as_os_str() == SharedFile::LINK);
    for pid in pids {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        for path in descriptors.map(|entry| entry.path()).filter(is_shared) {
            // A process may end, or close it, at any time.
            if let Ok(file) = File::options().read(true).write(true).open(path)
                && file.metadata().is_ok_and(|facts| seen.insert(facts.ino()))
            {
                let table = SharedFile::adopt(file.into()).and_then(RankTable::observe).transpose();
                jobs.extend(table.map(|table| Job { pid, table }));
            }
        }
    }
    jobs
}
