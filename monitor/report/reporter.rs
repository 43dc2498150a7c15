//! A rank's thread that answers requests, and prints the job's status after a long wait or at a signal.

use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::JobStatus;
use super::rank_report::{RankReport, prepare_interpreter};
use super::signals::HeldSignals;
use super::waits::{DeviceWaits, LONG};
use crate::error::{Error, Result, error};
use crate::monitor::{Monitor, RankTable};

/// In seconds, how long a wait lasts before it is announced. With 0, none is.
const VARIABLE: &str = "RINGOPS_REPORT_AFTER";
const ANNOUNCE_AFTER: Duration = Duration::from_secs(30);
/// The same wait is announced again after this many times as long.
pub(super) const REPEAT_FACTOR: u32 = 20;
const KEPT_SUBJECTS: usize = 16;
/// How often it looks at its rank's waits, and for a signal while it holds them.
const TICK: Duration = Duration::from_millis(400);
const SIGNAL_TICK: Duration = Duration::from_millis(20);
/// A lower rank that is due to announce within this time is left to do so.
const HEAD_START: Duration = Duration::from_secs(2);

/// Dropping it ends the thread.
pub(in crate::monitor) struct Reporter {
    table: Arc<RankTable>,
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Reporter {
    pub(in crate::monitor) fn start(monitor: &Arc<Monitor>) -> Result<Self> {
        prepare_interpreter();
        let (table, is_stopped) = (Arc::clone(&monitor.table), Arc::<AtomicBool>::default());
        let mut state = State {
            monitor: Arc::downgrade(monitor),
            is_stopped: Arc::clone(&is_stopped),
            announce_after: announce_after()?,
            devices: DeviceWaits::default(),
            answered: 0,
            next_check: Instant::now(),
            announced: Vec::new(),
        };
        let (own, (has_begun, begun)) = (Arc::clone(&table), mpsc::channel());
        let thread = thread::Builder::new().name("ringops-report".into()).spawn(move || {
            let _ = has_begun.send(());
            state.run(&own);
        });
        let thread = thread.map_err(|cause| Error::io("start the thread that reports long waits", cause))?;
        // A thread claims memory as it begins, and a shortage then would end the process.
        let _ = begun.recv();
        Ok(Self { table, is_stopped, thread: Some(thread) })
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
        self.table.record(self.table.rank).reports.wakeup.notify_all();
        // The thread itself may have held the last share of the monitor.
        self.thread.take().filter(|own| own.thread().id() != thread::current().id()).map(JoinHandle::join);
    }
}

pub(super) fn announce_after() -> Result<Option<Duration>> {
    let Some(text) = std::env::var_os(VARIABLE) else { return Ok(Some(ANNOUNCE_AFTER)) };
    let seconds =
        text.to_str().and_then(|text| text.parse().ok()).filter(|seconds| (0.0..1e9).contains(seconds));
    let seconds: f64 =
        seconds.ok_or_else(|| error!(Invalid, "{VARIABLE} is {text:?}, not a number of seconds"))?;
    Ok((seconds > 0.0).then(|| Duration::from_secs_f64(seconds).max(LONG)))
}

struct State {
    monitor: Weak<Monitor>,
    is_stopped: Arc<AtomicBool>,
    announce_after: Option<Duration>,
    devices: DeviceWaits,
    answered: u64,
    /// When it may next ask whether its long wait needs announcing.
    next_check: Instant,
    /// The subjects that it has last announced, oldest first.
    announced: Vec<(u32, Instant)>,
}

impl State {
    fn run(&mut self, table: &RankTable) {
        let mut signals = None;
        while self.answer(table) {
            let waited = self.monitor.upgrade().map(|monitor| monitor.longest_wait(&mut self.devices));
            let waited = waited.unwrap_or_default();
            table.set_waiting(table.rank, waited >= LONG);
            if signals.as_ref().is_some_and(HeldSignals::has_caught) {
                self.report_at_signal(table);
                signals = None;
            } else if let Some(after) = self.announce_after {
                let is_live = |rank| table.is_present(rank) && !table.has_ended(rank);
                let is_held_up = table.waiting_ranks().iter().any(is_live);
                signals = is_held_up.then(|| signals.take().or_else(HeldSignals::new)).flatten();
                signals.iter().for_each(HeldSignals::renew);
                if waited >= after && Instant::now() >= self.next_check {
                    self.announce(table, after);
                }
            }
            let has_news = || self.is_stopped.load(SeqCst) || table.last_request() > self.answered;
            let tick = if signals.is_some() { SIGNAL_TICK } else { TICK };
            table.record(table.rank).reports.wakeup.sleep(tick, has_news);
        }
        table.set_waiting(table.rank, false);
    }

    /// Writes a report if one is asked for. Returns false once the thread is to end.
    fn answer(&mut self, table: &RankTable) -> bool {
        let request = table.last_request();
        if std::mem::replace(&mut self.answered, request) < request
            && let Some(monitor) = self.monitor.upgrade()
        {
            // A request from outside the job cannot wake the relay itself.
            table.flush_relay();
            let announced = self.announced.iter().map(|(subject, at)| (*subject, at.elapsed())).collect();
            let report = RankReport::new(&monitor, &mut self.devices, announced);
            table.write_report(table.rank, request, &report.into_bytes());
            table.flush_relay();
        }
        !self.is_stopped.load(SeqCst)
    }

    fn ask<'a>(&mut self, table: &'a RankTable) -> JobStatus<'a> {
        let deadline = Instant::now() + JobStatus::PATIENCE;
        JobStatus::gather(table, table.request_reports(), deadline, || self.answer(table))
    }

    /// Of the ranks that have waited this long, the lowest prints, unless any has lately for the same wait.
    fn announce(&mut self, table: &RankTable, after: Duration) {
        let status = self.ask(table);
        self.next_check = Instant::now() + after / 2;
        let is_due = |&rank: &usize| status.waits_of(rank)[0].waited + HEAD_START >= after;
        let (subject, mut announced) =
            (status.subject(), status.reports.iter().flatten().flat_map(|report| &report.announced));
        if status.waiters.iter().find(is_due) == Some(table.rank)
            && announced.all(|&(earlier, age)| earlier != subject || age >= after * REPEAT_FACTOR)
        {
            self.announced.push((subject, Instant::now()));
            self.announced.drain(..self.announced.len().saturating_sub(KEPT_SUBJECTS));
            print_notice(status.to_text());
        }
    }

    /// One rank of the host prints. The others stay until it has, since it needs their stacks.
    fn report_at_signal(&mut self, table: &RankTable) {
        if table.claim_signal() {
            let status = self.ask(table);
            if !status.waiters.is_empty() {
                print_notice(format_args!("a signal came while {}", status.to_text()));
            }
            table.finish_signal_report();
        }
        let deadline = Instant::now() + 2 * JobStatus::PATIENCE;
        while !table.is_signal_reported() && Instant::now() < deadline && self.answer(table) {
            thread::sleep(SIGNAL_TICK / 4);
        }
    }
}

/// Writes to stderr in one piece, so that the messages of ranks that share it do not mix.
pub(crate) fn print_notice(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("ringops: {message}\n").as_bytes());
}
