//! What a rank says about itself when it is asked.

use std::sync::OnceLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::memory::REPORT_BYTES;
use super::stragglers::RecentWaits;
use super::waits::{DeviceWaits, LastCall, Wait};
use crate::monitor::{Frame, Monitor};

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// Where one of a rank's threads is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    /// Whether it is the thread that the program began on.
    pub is_main: bool,
    /// Innermost first.
    pub frames: Vec<Frame>,
}

/// How reports get the stacks of an interpreter that embeds this library.
pub struct Interpreter {
    /// Runs on the thread that joins a job.
    pub prepare: fn(),
    /// Runs on a reporter's thread, and returns within 0.15 s. The stacks that matter most come first.
    pub stacks: fn() -> Vec<Stack>,
}

/// Only the first call counts.
pub fn read_stacks_with(interpreter: Interpreter) {
    INTERPRETER.get_or_init(|| interpreter);
}

pub(super) fn prepare_interpreter() {
    INTERPRETER.get().inspect(|interpreter| (interpreter.prepare)());
}

#[derive(Serialize, Deserialize)]
pub(super) struct RankReport {
    pub(super) pid: u32,
    pub(super) host: String,
    /// The longest first.
    pub(super) waits: Vec<Wait>,
    pub(super) last_call: Option<LastCall>,
    pub(super) stacks: Vec<Stack>,
    pub(super) recent_waits: Vec<RecentWaits>,
    /// The [subjects](super::JobStatus::subject) that it has last announced, and how long ago.
    pub(super) announced: Vec<(u32, Duration)>,
}

impl RankReport {
    pub(super) fn new(monitor: &Monitor, devices: &mut DeviceWaits, announced: Vec<(u32, Duration)>) -> Self {
        let rings = monitor.rings();
        Self {
            pid: std::process::id(),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            waits: monitor.long_waits(devices),
            last_call: rings
                .iter()
                .find(|ring| ring.has_last_call())
                .map(|ring| ring.last_call(ring.position)),
            recent_waits: RecentWaits::of(&rings),
            stacks: INTERPRETER.get().map(|interpreter| (interpreter.stacks)()).unwrap_or_default(),
            announced,
        }
    }

    /// Leaves out what matters least until it fits.
    pub(super) fn into_bytes(mut self) -> Vec<u8> {
        loop {
            let bytes = postcard::to_stdvec(&self).unwrap_or_default();
            match &mut self.stacks[..] {
                _ if bytes.len() <= REPORT_BYTES => return bytes,
                [_, _, ..] => drop(self.stacks.pop()),
                [Stack { frames, .. }] if !frames.is_empty() => frames.truncate(frames.len() / 2),
                _ if self.recent_waits.pop().is_some() || self.waits.pop().is_some() => {}
                _ => return bytes,
            }
        }
    }
}
