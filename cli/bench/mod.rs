//! `ringops bench`. Every benchmark checks its results before it times anything.

mod collective;
mod executor;
mod gpu;
mod losses;
mod sampler;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::time::Instant;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, ValueEnum};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::{Value, json};

use super::job::Job;
use super::report::{Message, is_launched, warn};
use crate::{DType, Reduction, Result, Runtime};

const BATCHES: usize = 7;
/// How long a batch should take.
const BATCH_MICROSECONDS: f64 = 8000.0;

#[derive(Clone, Copy, PartialEq, ValueEnum, serde::Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
enum Subject {
    AllReduce,
    AllGather,
    AllToAll,
    ReduceScatter,
    Broadcast,
    Barrier,
    ClassCenterSample,
    /// Fused, forward and backward, beside a copy of the bytes that its three passes move
    MarginCrossEntropy,
    /// The same
    CSoftmaxWithCrossEntropy,
    /// The time per operator in a chain of 1000 tiny `scale`s
    Executor,
    /// A plan of 200 all-reduces of 1 KiB, optimised and not
    Buckets,
    /// A plan of matrix products and large all-reduces, optimised and on either stream
    Overlap,
    /// A plan of 200 small operators on a GPU, as one CUDA graph and launched one by one
    Replay,
    /// An 8-byte all-reduce of one rank on a GPU, through the registry and by NCCL alone; use --engine nccl
    HostTime,
}

impl Subject {
    /// Its options, beside the job's and `--json`.
    fn options(self) -> &'static [&'static str] {
        match self {
            Self::AllReduce | Self::AllGather | Self::AllToAll | Self::ReduceScatter | Self::Broadcast => {
                &["dtype", "sizes", "mode", "buffers", "both_paths"]
            }
            Self::Barrier => &["mode", "both_paths"],
            Self::ClassCenterSample => &["num_classes", "num_samples", "batch"],
            Self::MarginCrossEntropy | Self::CSoftmaxWithCrossEntropy => &["dtype", "num_classes", "rows"],
            Self::Executor | Self::Buckets | Self::Overlap | Self::Replay | Self::HostTime => &[],
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    /// Before each call the input is rewritten, and afterwards the output is read
    Fresh,
    /// The same, with the rewriting and the reading timed too
    Step,
}

#[derive(Clone, Copy, ValueEnum)]
enum Buffers {
    /// Ordinary process memory
    Private,
    /// An arena that the ranks share
    Planned,
}

#[derive(Args)]
pub(super) struct Bench {
    #[arg(value_enum, value_name = "OP")]
    subject: Subject,
    #[command(flatten)]
    job: Job,
    /// The type of a collective's elements, or of logits
    #[arg(long, value_name = "T", default_value = "float32")]
    dtype: DType,
    /// The bytes in a rank's larger buffer; K, M and G are powers of 2
    #[arg(long, value_delimiter = ',', default_value = "8,1K,64K,1M,16M,128M", value_parser = byte_count)]
    sizes: Vec<usize>,
    /// What is done to the buffers between calls, on the CPU
    #[arg(long, value_enum, default_value_t = Mode::Fresh)]
    mode: Mode,
    /// Where the tensors lie
    #[arg(long, value_enum, default_value_t = Buffers::Private)]
    buffers: Buffers,
    /// Also time a collective on the other communication path, in alternating batches
    #[arg(long)]
    both_paths: bool,
    /// The classes on each rank [default: 1000000 for the sampler, 100000 for a loss]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(1..1 << 48))]
    num_classes: Option<i64>,
    /// The rows of a loss's logits
    #[arg(long, value_name = "R", default_value = "512")]
    rows: NonZeroUsize,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    // Its heading would take in any later option too.
    #[command(flatten)]
    sampler: sampler::Sizes,
}

fn byte_count(text: &str) -> Result<usize, String> {
    let units = [("K", 10), ("M", 20), ("G", 30), ("", 0)];
    let (digits, shift) = units
        .into_iter()
        .find_map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)))
        .unwrap_or((text, 0));
    let bytes = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(1 << shift));
    bytes.filter(|&bytes| bytes > 0).ok_or_else(|| "expected a size such as 8, 64K or 16M".to_owned())
}

/// One measurement.
struct Row {
    /// The case, for people.
    title: String,
    /// The case, as a JSON object.
    fields: Value,
    time_us: f64,
}

impl Bench {
    /// Warns of the options among `given` that only other subjects have.
    pub(super) fn warn_of_idle_options(&self, given: &ArgMatches) {
        let all: BTreeSet<_> =
            Subject::value_variants().iter().flat_map(|subject| subject.options()).collect();
        let is_given = |option| given.value_source(option) == Some(ValueSource::CommandLine);
        for option in all {
            if is_given(option) && !self.subject.options().contains(option) && !is_launched() {
                let (option, subject) = (option.replace('_', "-"), json!(self.subject));
                warn(format_args!("--{option} has no effect on {subject}"));
            }
        }
    }

    pub(super) fn execute(&self, arguments: &[OsString]) -> anyhow::Result<u8> {
        if let Some(share) = self.job.ranks_to_launch()? {
            return self.job.launch(share, arguments, false);
        }
        self.job.be_rank(
            |_| Ok(()),
            |runtime, reporter| {
                // A comm stream's thread would inherit its rank's one core.
                if self.subject != Subject::Overlap {
                    pin(runtime);
                }
                let mut report = |row| {
                    if runtime.rank() == 0 {
                        reporter.say(Message::Line(self.line(runtime, row)));
                    }
                };
                match self.subject {
                    Subject::Executor => report(executor::measure(runtime)?),
                    Subject::Buckets => executor::buckets(runtime)?.into_iter().for_each(report),
                    Subject::Overlap => executor::overlap(runtime)?.into_iter().for_each(report),
                    Subject::Replay => report(gpu::replay(runtime)?),
                    Subject::HostTime => gpu::host_time(runtime)?.into_iter().for_each(report),
                    Subject::ClassCenterSample => {
                        report(self.sampler.measure(runtime, self.num_classes.unwrap_or(1_000_000))?)
                    }
                    Subject::MarginCrossEntropy | Subject::CSoftmaxWithCrossEntropy => {
                        report(losses::measure(runtime, self)?)
                    }
                    Subject::Barrier => report(collective::measure(runtime, self, 0)?),
                    _ => self
                        .sizes
                        .iter()
                        .try_for_each(|&bytes| collective::measure(runtime, self, bytes).map(&mut report))?,
                }
                runtime.finish()
            },
        )
    }

    fn line(&self, runtime: &Runtime, Row { title, mut fields, time_us }: Row) -> String {
        let op = json!(self.subject);
        if !self.json {
            return format!(
                "{} on {} x {}, {title}: {time_us:.3} us\n",
                op.as_str().unwrap_or_default(),
                runtime.size(),
                runtime.place()
            );
        }
        (fields["op"], fields["ranks"], fields["time_us"]) =
            (op, runtime.size().into(), ((time_us * 1e5).round() / 1e5).into());
        fields["device"] = runtime.place().to_string().into();
        format!("{fields}\n")
    }
}

/// Gives each rank a core of its own, where they fit.
fn pin(runtime: &Runtime) {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let core = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(runtime.rank());
    if let Some(core) = core.filter(|_| allowed.count() as usize >= runtime.size()) {
        let mut own = CpuSet::new();
        own.set(core);
        let _ = sched_setaffinity(None, &own);
    }
}

fn microseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e6
}

/// For each of `N` contestants, which take turns: the median, over batches after a warm-up, of the
/// slowest rank's mean time per call.
///
/// `batch` makes a number of calls for a contestant, and returns the microseconds that count.
fn median_times<const N: usize>(
    runtime: &Runtime,
    batch: impl FnMut(usize, usize) -> Result<f64>,
) -> Result<[f64; N]> {
    Ok(batch_times(runtime, BATCHES, batch)?.map(median))
}

fn median(mut values: Vec<f64>) -> f64 {
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// The times behind [`median_times`], of each contestant in each of a number of `turns`.
fn batch_times<const N: usize>(
    runtime: &Runtime,
    turns: usize,
    mut batch: impl FnMut(usize, usize) -> Result<f64>,
) -> Result<[Vec<f64>; N]> {
    let ring = runtime.world()?;
    // The slowest rank's counted time and whole time.
    let mut run = |contestant, calls| {
        ring.barrier()?;
        let start = Instant::now();
        let mut times = [batch(contestant, calls)?, microseconds_since(start)];
        ring.all_reduce(&mut times[..], Reduction::Max).map(|()| times)
    };
    let mut calls = [1; N];
    for (contestant, calls) in calls.iter_mut().enumerate() {
        // Twice, since one slow batch may be a page fault or another process.
        let mut is_short = |calls| run(contestant, calls).map(|[_, whole]| whole < BATCH_MICROSECONDS * 0.7);
        while is_short(*calls)? || is_short(*calls)? {
            *calls *= 2;
        }
    }
    let mut times = [const { Vec::new() }; N];
    for contestant in (0..N).cycle().take(N * turns) {
        times[contestant].push(run(contestant, calls[contestant])?[0] / calls[contestant] as f64);
    }
    Ok(times)
}

/// The microseconds that a number of calls take.
fn time_calls(calls: usize, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..calls).try_for_each(|_| call()).map(|()| microseconds_since(start))
}

/// [`median_times`] for one call that needs nothing done around it.
fn median_time_of(runtime: &Runtime, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    median_times(runtime, |_, calls| time_calls(calls, &mut call)).map(|[time]| time)
}
