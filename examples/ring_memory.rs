//! Prints the memory that each rank takes for 1, 8 and 32 rings, unused and used.
//!
//! `ring_memory [cpu|cuda] [RANKS] [ENGINE]` starts new ranks for each row. With `cuda` they share GPU 0,
//! which nothing else should be using.

#[allow(dead_code, reason = "the tests use more of it")]
#[path = "../tests/support/footprint.rs"]
mod footprint;

use std::env;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::{CudaContext, result::mem_get_info};
use footprint::Footprint;
use ringops::{DType, Place, Reduction, Runtime, RuntimeOptions, Tensor, internal};

/// Set in the ranks, to the number of rings.
const RINGS_VARIABLE: &str = "RING_MEMORY_RINGS";
/// Large enough to fill all of a ring's buffers.
const BYTES_PER_RANK: usize = 2 << 20;

fn main() -> Result<()> {
    let place = match env::args().nth(1).as_deref() {
        None | Some("cpu") => Place::Cpu,
        Some("cuda") => Place::Cuda(0),
        Some(other) => bail!("the device is cpu or cuda, not `{other}`"),
    };
    if let Ok(rings) = env::var(RINGS_VARIABLE) {
        let options =
            env::args().nth(3).into_iter().fold(RuntimeOptions::from_env()?, RuntimeOptions::engine);
        return run_rank(&options.place(place).start()?, rings.parse()?);
    }
    let size = env::args().nth(2).map_or(Ok(2), |size| size.parse()).context("the number of ranks")?;
    RuntimeOptions::local_job(size)?;
    println!("Added to each of {size} ranks on {place}:");
    println!("rings   state   host KiB    GPU KiB  threads  descriptors");
    for rings in ["1", "8", "32"] {
        let job = internal::new_job()?;
        let start = |rank| {
            let variables = internal::rank_environment(&job, rank, size, place != Place::Cpu);
            Command::new(env::current_exe()?)
                .args(env::args().skip(1))
                .envs(variables)
                .env(RINGS_VARIABLE, rings)
                .spawn()
        };
        let ranks: Vec<_> = (0..size).map(start).collect::<Result<_, _>>()?;
        let statuses: Vec<_> = ranks.into_iter().map(|mut rank| rank.wait()).collect::<Result<_, _>>()?;
        ensure!(statuses.iter().all(|status| status.success()), "a rank failed");
    }
    Ok(())
}

fn run_rank(runtime: &Runtime, rings: u32) -> Result<()> {
    let members = Vec::from_iter(0..runtime.size());
    let zeros = Tensor::zeros(DType::F32, &[runtime.size(), BYTES_PER_RANK / 4])?;
    let (input, mut output) = (runtime.upload(&zeros)?, runtime.upload(&zeros)?);
    let (before, gpu_before) = measure(runtime)?;
    let report = |state| -> Result<()> {
        let (now, gpu) = measure(runtime)?;
        let (host, gpu) = (now.kib - before.kib, gpu - gpu_before);
        let (threads, descriptors) = (now.threads - before.threads, now.descriptors - before.descriptors);
        if runtime.rank() == 0 {
            println!("{rings:5} {state:>7} {host:10} {gpu:10} {threads:8} {descriptors:12}");
        }
        Ok(())
    };
    (0..rings).try_for_each(|ring_id| runtime.create_ring(ring_id, &members))?;
    report("unused")?;
    for ring_id in 0..rings {
        let ring = runtime.ring(ring_id)?;
        ring.all_reduce((&input, &mut output), Reduction::Sum)?;
        ring.all_to_all(&input, &mut output)?;
    }
    report("used")
}

/// Also gives a rank's share of the KiB in use on the GPU.
fn measure(runtime: &Runtime) -> Result<(Footprint, i64)> {
    let host = Footprint::measure(runtime)?;
    let mut gpu_bytes = 0;
    if let Place::Cuda(index) = runtime.place() {
        let _current = CudaContext::new(index as usize)?;
        let (free, total) = mem_get_info()?;
        gpu_bytes = total - free;
    }
    runtime.finish()?;
    Ok((host, (gpu_bytes / runtime.size() / 1024) as i64))
}
