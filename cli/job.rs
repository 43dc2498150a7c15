//! The options of every command that runs on ranks, and one rank's life under them.

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::Usage;
use super::launcher::{Launch, Share};
use super::report::{Reporter, is_launched};
use crate::bootstrap::Endpoint;
use crate::device::cuda::gpu_count;
use crate::engine::BUILT_IN_ENGINES;
use crate::monitor::{MAX_HOST_RANKS, MAX_RANKS};
use crate::{Flags, Result, Runtime, RuntimeOptions};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum DeviceKind {
    Cpu,
    Cuda,
}

#[derive(Args)]
pub(super) struct Job {
    /// Start this many ranks; without it, be one rank of the job that the environment describes
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_HOST_RANKS as i64))]
    nproc: Option<u16>,
    /// The number of hosts, on each of which this command starts --nproc ranks
    #[arg(long, value_name = "M", requires_all = ["nproc", "node_rank", "master"])]
    nnodes: Option<NonZeroU16>,
    /// Which of those hosts this is, from 0
    #[arg(long, value_name = "R", requires = "nnodes")]
    node_rank: Option<u16>,
    /// Where the hosts meet: a free port on host 0
    #[arg(long, value_name = "HOST:PORT", requires = "nnodes")]
    master: Option<Endpoint>,
    /// Where tensors live; a host's ranks take its GPUs in turn
    #[arg(long, value_enum, default_value_t = DeviceKind::Cpu)]
    pub(super) device: DeviceKind,
    /// What moves the data [default: on cpu, shm within a host and gloo
    /// between hosts; on cuda, peer if all ranks share one GPU, and else nccl]
    #[arg(long, value_name = "NAME", value_parser = BUILT_IN_ENGINES)]
    engine: Option<String>,
    /// How long any wait may go without progress [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "expected a positive number of seconds".to_owned())
}

impl Job {
    /// The ranks that this process has to start, unless it is a rank itself.
    pub(super) fn ranks_to_launch(&self) -> Result<Option<Share>, Usage> {
        let Some(count) = self.nproc.filter(|_| !is_launched()).map(usize::from) else {
            return Ok(None);
        };
        let (nodes, node) = (self.nnodes.map_or(1, NonZeroU16::get), self.node_rank.unwrap_or(0));
        let (first, size) = (count * usize::from(node), count * usize::from(nodes));
        if node >= nodes {
            return Err(Usage(format!(
                "--node-rank is {node}, but --nnodes {nodes} allows 0 to {}",
                nodes - 1
            )));
        } else if size > MAX_RANKS {
            return Err(Usage(format!("a job has at most {MAX_RANKS} ranks, not {nodes} x {count}")));
        }
        Ok(Some(Share {
            ranks: first..first + count,
            size,
            master: self.master.clone().filter(|_| nodes > 1),
        }))
    }

    /// Starts a copy of this command line for each rank. With `let_finish`, a failure gives the other
    /// ranks a moment to end by themselves.
    pub(super) fn launch(
        &self,
        share: Share,
        arguments: &[OsString],
        let_finish: bool,
    ) -> anyhow::Result<u8> {
        Flags::from_env()?;
        let shares_gpu = self.device == DeviceKind::Cuda && share.ranks.len() > gpu_count()? as usize;
        Launch { share, arguments, shares_gpu, let_finish }.run().map(|()| 0)
    }

    pub(super) fn options(&self) -> Result<RuntimeOptions> {
        let mut options = RuntimeOptions::from_env()?
            .single_threaded()
            .timeout(self.timeout.unwrap_or(RuntimeOptions::DEFAULT_TIMEOUT));
        if self.device == DeviceKind::Cuda {
            let gpu = options.local_gpu()?;
            options = options.place(gpu);
        }
        Ok(self.engine.iter().fold(options, RuntimeOptions::engine))
    }

    /// Joins the job, does `work`, and tells the other ranks and the user how that went.
    ///
    /// `prepare` runs before this rank joins, and so before any rank works.
    pub(super) fn be_rank(
        &self,
        prepare: impl FnOnce(usize) -> Result<()>,
        work: impl FnOnce(&Runtime, &mut Reporter) -> Result<()>,
    ) -> anyhow::Result<u8> {
        let mut reporter = Reporter::new()?;
        let options = self.options()?;
        let rank = options.rank();
        let runtime = match prepare(rank).and_then(|()| options.start()) {
            Ok(runtime) => runtime,
            Err(cause) => return reporter.fail(cause),
        };
        let Err(cause) = work(&runtime, &mut reporter) else { return reporter.finish() };
        runtime.abort(&cause);
        // Said before the runtime is dropped, since ending a GPU's engines takes a while.
        reporter.fail(if runtime.size() > 1 { cause.within(format_args!("rank {rank}")) } else { cause })
    }
}
