//! The command line: a file for each subcommand, and the launcher that `--nproc` uses.

#![forbid(unsafe_code)]

mod bench;
mod check;
mod doctor;
mod exec;
mod inputs;
mod job;
mod launcher;
mod ops;
mod programs;
mod render;
mod report;
mod run;
mod sets;
mod signals;
mod status;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;

use crate::Program;
use crate::error::printable;

/// Runs and checks the collective operators of ML jobs.
#[derive(Parser)]
#[command(
    name = "ringops",
    version,
    after_help = "In any path of `run` and `check`, {rank} becomes the rank."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an unchanged job, and check its collective calls
    #[command(after_long_help = include_str!("help/exec.txt"))]
    Exec(exec::Exec),
    /// Run a program
    #[command(after_long_help = include_str!("help/run.txt"))]
    Run(run::Run),
    /// Check all ranks' programs against each other, without running them
    #[command(after_long_help = include_str!("help/check.txt"))]
    Check(check::Check),
    /// Print a program of any format as TOML
    #[command(after_long_help = include_str!("help/show.txt"))]
    Show {
        /// A .toml, .pdmodel or .json file
        program: PathBuf,
    },
    /// Say where a running job's ranks are, and whom they wait for
    #[command(after_long_help = include_str!("help/status.txt"))]
    Status(status::Status),
    /// Time a collective, the sampler or the executor
    #[command(after_long_help = include_str!("help/bench.txt"))]
    Bench(bench::Bench),
    /// List the operators, or one's slots and attributes
    Ops {
        /// An operator's type
        name: Option<String>,
    },
    /// Report the CPU features, GPUs, libraries, job and flags that were found
    Doctor,
}

/// A mistake in the command line that clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

/// Runs a command line, and returns the exit status: 0 done, 1 failed, 2 bad usage.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    main_in_interpreter(&[], None, arguments)
}

/// As [`main`], in a process whose executable runs this command only if `prelude` comes first.
/// `extension` is the library through which it does.
pub fn main_in_interpreter(
    prelude: &[OsString],
    extension: Option<&Path>,
    arguments: impl IntoIterator<Item = OsString>,
) -> u8 {
    let arguments: Vec<_> = arguments.into_iter().collect();
    let command = match parse(&arguments) {
        Ok(command) => command,
        Err(refusal) => {
            let _ = refusal.print();
            return refusal.exit_code() as u8;
        }
    };
    match start_log().and_then(|()| dispatch(command, extension, &[prelude, &arguments[1..]].concat())) {
        Ok(status) => status,
        // A reader such as `head` has seen enough.
        Err(cause)
            if cause
                .downcast_ref()
                .is_some_and(|cause: &io::Error| cause.kind() == io::ErrorKind::BrokenPipe) =>
        {
            0
        }
        Err(cause) => {
            let _ = report::complain("error", format_args!("{cause:#}"));
            if cause.is::<Usage>() { 2 } else { 1 }
        }
    }
}

fn parse(arguments: &[OsString]) -> Result<Command, clap::Error> {
    let matches = Arguments::command().try_get_matches_from(arguments)?;
    let command = Arguments::from_arg_matches(&matches)?.command;
    if let (Command::Bench(bench), Some((_, given))) = (&command, matches.subcommand()) {
        bench.warn_of_idle_options(given);
    }
    Ok(command)
}

fn dispatch(command: Command, extension: Option<&Path>, arguments: &[OsString]) -> anyhow::Result<u8> {
    let text = match command {
        Command::Exec(exec) => return exec.execute(extension),
        Command::Run(run) => return run.execute(arguments),
        Command::Bench(bench) => return bench.execute(arguments),
        Command::Status(status) => return status.execute(),
        Command::Check(check) => check.execute()?.lines().map(|line| printable(line) + "\n").collect(),
        Command::Show { program } => Program::load(program)?.to_toml(),
        Command::Ops { name } => ops::describe(name.as_deref())?,
        Command::Doctor => doctor::examine(),
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(0)
}

fn start_log() -> anyhow::Result<()> {
    if let Some(level) = std::env::var_os("RINGOPS_LOG") {
        let level: LevelFilter =
            level.to_string_lossy().parse().with_context(|| format!("RINGOPS_LOG is {level:?}"))?;
        // An embedding program may have set its own.
        let _ = tracing_subscriber::fmt()
            .with_max_level(level)
            .with_writer(io::stderr)
            .with_target(false)
            .try_init();
    }
    Ok(())
}
