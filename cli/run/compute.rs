//! Runs one rank's programs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cli::report::{Message, Reporter};
use crate::graph::trace::Trace;
use crate::{Executor, Place, Plan, PlanOptions, Program, Result, Runtime, Tensor};

/// A run that has taken this long reports its progress, and then every tenth of that.
const LONG_RUN: Duration = Duration::from_secs(1);

type Tensors = BTreeMap<String, Tensor>;

/// What a rank has to compute.
pub(super) struct Work {
    pub(super) program: Program,
    pub(super) startup: Option<Program>,
    pub(super) inputs: Tensors,
    pub(super) fetch: Vec<String>,
    pub(super) repeat: u64,
    pub(super) optimize: bool,
}

impl Work {
    /// The fetched tensors, on the CPU and in the order asked for.
    pub(super) fn compute(
        self,
        runtime: &Runtime,
        trace: Option<&Arc<Trace>>,
        reporter: &mut Reporter,
    ) -> Result<Vec<(String, Tensor)>> {
        let Self { program, startup, mut inputs, fetch, repeat, optimize } = self;
        let prepare = |program: &Program, fetch: &[String]| {
            let options = PlanOptions::default().optimize(optimize);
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
        for run in 1..=repeat {
            // An input is kept back only if a later run needs a fresh copy of it.
            let handed_over = inputs
                .extract_if(.., |name, _| run == repeat || !executor.plan().consumes(name))
                .collect::<Vec<_>>();
            handed_over.into_iter().try_for_each(|(name, tensor)| executor.feed_owned(&name, tensor))?;
            inputs.iter().try_for_each(|(name, tensor)| executor.feed(name, tensor))?;
            executor.run()?;
            if runtime.rank() == 0 && run < repeat && Instant::now() > next_report {
                reporter.say(Message::Progress { done: run, total: repeat });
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
