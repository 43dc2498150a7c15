//! What a rank has to say, and how it reaches the user: directly, or through the launcher.

use std::env;
use std::fmt::Display;
use std::io::{self, Write};

use anyhow::ensure;
use indicatif::ProgressBar;
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::bootstrap::LAUNCHER_VARIABLE;
use crate::error::printable_lines;

/// A launched rank writes these to its standard output, as a line of JSON each.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// Shown at once.
    Line(String),
    /// Shown in rank order, once every rank has succeeded.
    Results(String),
    Progress {
        done: u64,
        total: u64,
    },
    Failed(Error),
    /// The rank is about to give its output its name, and no signal stops it now.
    Committing,
    /// The rank is writing its trace.
    Tracing,
}

/// Writes the line at once, since other ranks share the stream.
pub(super) fn complain(level: &str, text: impl Display) -> io::Result<()> {
    io::stderr().write_all(format!("{level}: {}\n", printable_lines(&text.to_string())).as_bytes())
}

pub(super) fn warn(text: impl Display) {
    let _ = complain("warning", text);
}

/// The user's terminal.
#[derive(Default)]
pub(super) struct Screen {
    bar: Option<ProgressBar>,
}

impl Screen {
    pub(super) fn print(&self, text: &str) -> io::Result<()> {
        io::stdout().write_all(text.as_bytes())
    }

    /// The bar draws itself only on a terminal.
    pub(super) fn progress(&mut self, done: u64, total: u64) {
        self.bar.get_or_insert_with(|| ProgressBar::new(total)).set_position(done);
    }

    pub(super) fn clear(&mut self) {
        self.bar.take().inspect(ProgressBar::finish_and_clear);
    }
}

pub(super) fn is_launched() -> bool {
    env::var_os(LAUNCHER_VARIABLE).is_some()
}

fn send(message: &Message) -> io::Result<()> {
    writeln!(io::stdout(), "\n{}", serde_json::to_string(message)?)
}

/// For news that only a launcher needs, from any thread.
pub(super) fn tell_launcher(message: &Message) {
    let _ = is_launched().then(|| send(message));
}

/// Has the kernel kill this rank when the launcher ends, however that happens.
fn end_with_launcher() -> anyhow::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let parent = getppid().map(|pid| pid.as_raw_pid().to_string());
    ensure!(parent == env::var(LAUNCHER_VARIABLE).ok(), "the launcher has ended");
    Ok(())
}

/// One rank's voice.
pub(super) struct Reporter {
    /// Absent under the launcher.
    screen: Option<Screen>,
    /// The first failure to write.
    written: io::Result<()>,
}

impl Reporter {
    pub(super) fn new() -> anyhow::Result<Self> {
        let screen =
            if is_launched() { end_with_launcher().map(|()| None)? } else { Some(Screen::default()) };
        Ok(Self { screen, written: Ok(()) })
    }

    pub(super) fn say(&mut self, message: Message) {
        let written = match (&mut self.screen, message) {
            (None, message) => send(&message),
            (Some(_), Message::Committing | Message::Tracing) => return,
            (Some(screen), Message::Progress { done, total }) => return screen.progress(done, total),
            (Some(screen), Message::Line(text) | Message::Results(text)) => {
                screen.clear();
                screen.print(&text)
            }
            (Some(screen), Message::Failed(cause)) => {
                screen.clear();
                complain("error", cause)
            }
        };
        if self.written.is_ok() {
            self.written = written;
        }
    }

    /// Reports the rank's failure, and returns its exit status.
    pub(super) fn fail(mut self, cause: Error) -> anyhow::Result<u8> {
        self.say(Message::Failed(cause));
        Ok(1)
    }

    pub(super) fn finish(mut self) -> anyhow::Result<u8> {
        self.screen.iter_mut().for_each(Screen::clear);
        Ok(self.written.map(|()| 0)?)
    }
}
