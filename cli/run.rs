//! `ringops run`

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;

use super::job::Job;
use super::programs::{Aim, Programs, depends_on_rank, for_rank};
use super::report::{Message, Reporter};
use super::{Usage, render};
use crate::error::ensure;
use crate::graph::trace::Trace;
use crate::tensor::file::{probe_output, stage_tensors, write_target};
use crate::{Executor, Place, Plan, PlanOptions, Program, Result, Runtime, Tensor};

/// A run that has taken this long reports its progress, and then every tenth of that.
const LONG_RUN: Duration = Duration::from_secs(1);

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

type Tensors = BTreeMap<String, Tensor>;

impl Run {
    pub(super) fn execute(&self, arguments: &[OsString]) -> anyhow::Result<u8> {
        let Some(share) = self.job.ranks_to_launch()? else {
            self.check_output(self.job.options()?.size())?;
            return self.job.be_rank(
                |rank| self.prepare_files(rank),
                |runtime, reporter| self.run_traced(runtime, reporter),
            );
        };
        self.check_output(share.size)?;
        share.ranks.clone().try_for_each(|rank| self.prepare_files(rank))?;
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

    /// Checks the files to write before any work is done, and starts the trace. Every rank does
    /// this before it joins, since another host may not see rank 0's file.
    fn prepare_files(&self, rank: usize) -> Result<()> {
        let [programs, inputs] = self.programs.files();
        let others = programs.iter().chain(&inputs).copied().chain(self.output.as_deref()).collect();
        // An output may replace an input, as a checkpoint does.
        for (option, path, kept) in [("--output", &self.output, programs), ("--trace", &self.trace, others)] {
            let Some(path) = path.as_ref().map(|path| for_rank(path, rank)) else { continue };
            let target = write_target(&path).map_err(|cause| cause.within(path.display()))?;
            let is_target =
                |other: &Path| write_target(&for_rank(other, rank)).is_ok_and(|other| other == target);
            ensure!(
                !kept.into_iter().any(is_target),
                "{option} would overwrite {}, which this command also uses",
                path.display()
            );
        }
        self.output.as_ref().map_or(Ok(()), |path| probe_output(&for_rank(path, rank)))?;
        self.trace.as_ref().map_or(Ok(()), |path| Trace::create_file(&for_rank(path, rank)))
    }

    fn run_traced(&self, runtime: &Runtime, reporter: &mut Reporter) -> Result<()> {
        let rank = runtime.rank();
        let trace =
            self.trace.as_ref().map(|path| (for_rank(path, rank), Trace::new(&runtime.calc_stream())));
        let computed = self.compute(runtime, trace.as_ref().map(|(_, trace)| trace), reporter);
        let staged = computed.and_then(|results| {
            let views = results.iter().map(|(name, tensor)| (name.as_str(), tensor.view()));
            let file =
                self.output.as_ref().map(|path| stage_tensors(&for_rank(path, rank), views)).transpose()?;
            runtime.finish().map(|()| (results, file))
        });
        // The other ranks need not wait for this one's trace.
        let failure = staged.as_ref().err().inspect(|cause| runtime.abort(cause));
        let traced = trace.map_or(Ok(()), |(path, trace)| trace.append_to(&path, rank, failure));
        match staged? {
            (_, Some(file)) => file.commit()?,
            (results, None) => reporter.say(Message::Results(render::results(runtime, &results)?)),
        }
        traced
    }

    /// The fetched tensors, on the CPU and in the order asked for.
    fn compute(
        &self,
        runtime: &Runtime,
        trace: Option<&Arc<Trace>>,
        reporter: &mut Reporter,
    ) -> Result<Vec<(String, Tensor)>> {
        let (program, startup) = self.programs.load(runtime.rank(), runtime.size())?;
        let mut inputs = self.programs.load_inputs(&program, startup.as_ref(), runtime.rank())?;
        let mut fetch =
            if self.fetch.is_empty() { program.default_fetch().to_vec() } else { self.fetch.clone() };
        let mut seen = HashSet::new();
        fetch.retain(|name| seen.insert(name.clone()));
        // Some stages of a pipeline have no results.
        ensure!(
            self.output.is_none() || !fetch.is_empty() || depends_on_rank(&self.programs.program),
            "the program names no results for --output; name some with --fetch"
        );
        let prepare = |program: &Program, fetch: &[String]| {
            let options = PlanOptions::default().optimize(!self.no_optimize);
            let mut executor = Executor::new(Plan::with_options(runtime, program, fetch, options)?);
            executor.record_to(trace.cloned());
            Ok(executor)
        };
        if let Some(startup) = startup {
            run_startup(&prepare, &startup, &program, &fetch, &mut inputs)
                .map_err(|cause| cause.within("startup program"))?;
        }

        let mut executor = prepare(&program, &fetch)?;
        let needed: Vec<_> = executor.plan().inputs().map(str::to_owned).collect();
        let mut inputs: Tensors = needed.into_iter().filter_map(|name| inputs.remove_entry(&name)).collect();
        let mut next_report = Instant::now() + LONG_RUN;
        for run in 1..=self.repeat {
            // An input is kept back only if a later run needs a fresh copy of it.
            let handed_over = inputs
                .extract_if(.., |name, _| run == self.repeat || !executor.plan().consumes(name))
                .collect::<Vec<_>>();
            handed_over.into_iter().try_for_each(|(name, tensor)| executor.feed_owned(&name, tensor))?;
            inputs.iter().try_for_each(|(name, tensor)| executor.feed(name, tensor))?;
            executor.run()?;
            if runtime.rank() == 0 && run < self.repeat && Instant::now() > next_report {
                reporter.say(Message::Progress { done: run, total: self.repeat });
                next_report = Instant::now() + LONG_RUN / 10;
            }
        }
        let on_cpu = runtime.place() == Place::Cpu;
        fetch
            .into_iter()
            .map(|name| {
                if on_cpu { executor.take(&name) } else { executor.fetch(&name) }.map(|tensor| (name, tensor))
            })
            .collect()
    }
}

/// Adds what the startup program computes for the main one to `inputs`, whose own tensors win.
fn run_startup<'rt>(
    prepare: &dyn Fn(&Program, &[String]) -> Result<Executor<'rt>>,
    startup: &Program,
    main: &Program,
    fetch: &[String],
    inputs: &mut Tensors,
) -> Result<()> {
    let mut handed_on = startup.hands_on_to(main, fetch);
    handed_on.retain(|name| !inputs.contains_key(name));
    let mut executor = prepare(startup, &handed_on)?;
    let given: Vec<_> = executor.plan().inputs().filter_map(|name| inputs.get_key_value(name)).collect();
    given.into_iter().try_for_each(|(name, tensor)| executor.feed(name, tensor))?;
    executor.run()?;
    handed_on
        .into_iter()
        .try_for_each(|name| executor.take(&name).map(|tensor| drop(inputs.insert(name, tensor))))
}
