//! Every rank's program and inputs, to check or to run on threads.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringops::{Executor, Place, Plan, PlanOptions, Result, Runtime, Tensor, Verifier, VerifierReport};

use crate::support::sketch::sketch;
use crate::support::{on_threads, vendor, with_flag};

pub type Tensors = BTreeMap<String, Tensor>;

#[derive(Default)]
pub struct Rank {
    /// A [`sketch`].
    pub program: String,
    /// Those that the program does not read are left out.
    pub inputs: Tensors,
    pub fetch: Vec<String>,
}

pub struct Job(pub Vec<Rank>);

impl Job {
    /// Ranks with no inputs.
    pub fn of(programs: &[impl AsRef<str>]) -> Self {
        Self(
            programs
                .iter()
                .map(|text| Rank { program: text.as_ref().to_owned(), ..Rank::default() })
                .collect(),
        )
    }

    pub fn check(&self) -> Result<VerifierReport> {
        let mut verifier = Verifier::new(self.0.len())?;
        for rank in &self.0 {
            let specs = rank.inputs.iter().map(|(name, tensor)| (name.as_str(), *tensor.spec()));
            verifier.add_rank(&Arc::new(sketch(&rank.program)), None, specs)?;
        }
        verifier.finish()
    }

    /// Each rank's results from the second of two runs, whose buffers are no longer fresh.
    pub fn run(&self, unified: bool) -> Vec<Result<Tensors>> {
        self.run_with(Place::Cpu, unified, PlanOptions::default())
    }

    pub fn run_with(&self, place: Place, unified: bool, plan: PlanOptions<'_>) -> Vec<Result<Tensors>> {
        let fabric = vendor::Fabric::default();
        on_threads(self.0.len(), |options| {
            let runtime = with_flag(vendor::register(options, &fabric), unified).place(place).start()?;
            self.0[runtime.rank()].run(&runtime, plan).inspect_err(|cause| runtime.abort(cause))
        })
    }

    pub fn listing(&self) -> String {
        self.0.iter().enumerate().map(|(index, rank)| format!("\n# rank {index}\n{}", rank.program)).collect()
    }
}

impl Rank {
    fn run(&self, runtime: &Runtime, options: PlanOptions<'_>) -> Result<Tensors> {
        let mut executor =
            Executor::new(Plan::with_options(runtime, &sketch(&self.program), &self.fetch, options)?);
        let needed: Vec<_> = executor.plan().inputs().map(str::to_owned).collect();
        for _ in 0..2 {
            needed.iter().try_for_each(|name| executor.feed(name, &self.inputs[name]))?;
            executor.run()?;
        }
        runtime.finish()?;
        self.fetch.iter().map(|name| Ok((name.clone(), executor.fetch(name)?))).collect()
    }
}
