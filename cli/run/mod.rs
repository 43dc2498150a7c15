//! `ringops run`

mod compute;
mod ending;
mod targets;

use std::collections::HashSet;
use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;

use clap::Args;
use compute::Work;
use ending::{Ending, TraceFile};
use targets::Target;

use super::inputs::{self, InputUse};
use super::job::Job;
use super::programs::{Aim, Programs, depends_on_rank, for_rank};
use super::report::{Message, Reporter};
use super::sets::Stamp;
use super::{Usage, render};
use crate::error::ensure;
use crate::graph::trace::Trace;
use crate::tensor::file::stage_tensors;
use crate::{Result, Runtime};

#[derive(Args)]
pub(super) struct Run {
    #[command(flatten)]
    programs: Programs,
    #[command(flatten)]
    job: Job,
    /// The variables to return [default: those that the program names]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    fetch: Vec<String>,
    /// Write them as safetensors, once every rank has succeeded, instead of printing them
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Run the program this many times; persistable variables carry over
    #[arg(long, value_name = "K", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    repeat: u64,
    /// Write a Chrome/Perfetto trace of all ranks and streams, on failure too
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Skip the check of all ranks' programs that --nproc makes first
    #[arg(long)]
    no_verify: bool,
    /// Run every operator as written: no buckets, fused losses, moved streams, shared buffers or replay
    #[arg(long)]
    no_optimize: bool,
}

impl Run {
    pub(super) fn execute(&self, arguments: &[OsString]) -> anyhow::Result<u8> {
        let Some(share) = self.job.ranks_to_launch()? else {
            let size = self.job.options()?.size();
            self.check_output(size)?;
            return self.job.be_rank(
                |rank| self.check_targets(rank..rank + 1, size),
                |runtime, reporter| self.run_rank(runtime, reporter),
            );
        };
        self.check_output(share.size)?;
        self.check_targets(share.ranks.clone(), share.size)?;
        if !self.no_verify {
            self.programs.verify(share.size, Aim::Run)?;
        }
        self.job.launch(share, arguments, self.trace.is_some())
    }

    fn check_output(&self, size: usize) -> Result<(), Usage> {
        match &self.output {
            Some(path) if size > 1 && !depends_on_rank(path) => Err(Usage(format!(
                "{size} ranks cannot all write {}; put {{rank}} in the path of --output",
                path.display()
            ))),
            _ => Ok(()),
        }
    }

    /// Checks the files to write before any work is done.
    fn check_targets(&self, ranks: Range<usize>, size: usize) -> Result<()> {
        let given = [(Target::Output, &self.output), (Target::Trace, &self.trace)];
        let given: Vec<_> =
            given.into_iter().filter_map(|(target, path)| Some((target, path.as_deref()?))).collect();
        targets::check_all(&given, ranks, size)
    }

    fn run_rank(&self, runtime: &Runtime, reporter: &mut Reporter) -> Result<()> {
        let (work, usage) = self.load(runtime)?;
        let (rank, stamp) = (runtime.rank(), self.agree_on_files(runtime, usage)?);
        let trace = self.trace.as_ref().map(|path| TraceFile {
            trace: Trace::new(&runtime.calc_stream()),
            path: for_rank(path, rank),
            job: stamp.id,
        });
        Ending::after(runtime, trace.as_ref(), |ending| {
            let results = work.compute(runtime, trace.as_ref().map(|file| &file.trace), reporter)?;
            let stage = |pattern: &PathBuf| {
                let path = for_rank(pattern, rank);
                // A long run leaves time for another file to appear.
                Target::Output.check(&path)?;
                let annotations = depends_on_rank(pattern).then(|| stamp.annotations());
                stage_tensors(
                    &path,
                    results.iter().map(|(name, tensor)| (name.as_str(), tensor.view())),
                    annotations,
                )
            };
            let file = self.output.as_ref().map(stage).transpose()?;
            // Until the slowest rank has staged its file, a signal can still end the job at once.
            runtime.finish()?;
            file.is_some().then(|| ending.hold_off_signals()).transpose()?;
            // A rank that a signal has ended by now keeps all from passing this.
            runtime.finish()?;
            match file {
                Some(file) => file.commit(),
                None => render::results(runtime, &results).map(|text| reporter.say(Message::Results(text))),
            }
        })
    }

    /// Reads this rank's programs and inputs.
    fn load(&self, runtime: &Runtime) -> Result<(Work, InputUse)> {
        let (rank, size) = (runtime.rank(), runtime.size());
        let (program, startup) = self.programs.load(rank, size)?;
        let mut fetch =
            if self.fetch.is_empty() { program.default_fetch().to_vec() } else { self.fetch.clone() };
        let mut seen = HashSet::new();
        fetch.retain(|name| seen.insert(name.clone()));
        program.check_fetch(&fetch)?;
        let (inputs, usage) =
            inputs::load(&self.programs.inputs, (&program, startup.as_ref()), &fetch, rank)?;
        if let Some(output) = &self.output {
            // Some stages of a pipeline have no results.
            ensure!(
                !fetch.is_empty() || depends_on_rank(&self.programs.program),
                "the program names no results for --output; name some with --fetch"
            );
            let of_all_ranks =
                self.programs.inputs.iter().flat_map(|input| (0..size).map(|rank| for_rank(input, rank)));
            targets::check_keeps_tensors(&for_rank(output, rank), of_all_ranks, &fetch)?;
        }
        let (repeat, optimize) = (self.repeat, !self.no_optimize);
        Ok((Work { program, startup, inputs, fetch, repeat, optimize }, usage))
    }

    /// Compares all ranks' inputs, and returns the stamp for the job's outputs.
    fn agree_on_files(&self, runtime: &Runtime, usage: InputUse) -> Result<Stamp> {
        let rank = runtime.rank();
        let replaced = self.output.as_ref().and_then(|pattern| Stamp::of(&for_rank(pattern, rank)));
        let own = (usage, (Stamp::new(self.output.as_deref())?, replaced.map(|replaced| replaced.id)));
        let mut notes = runtime.store_all_gather("the job's files", &own, runtime.monitor.table.others())?;
        notes.insert(rank, own);
        let (uses, mut outputs): (Vec<_>, Vec<_>) = notes.into_values().unzip();
        inputs::compare(&uses)?;
        let (_, next_replaces) = outputs[(rank + 1) % runtime.size()];
        let (mut stamp, _) = outputs.swap_remove(0);
        stamp.next_replaces = next_replaces;
        Ok(stamp)
    }
}
