//! What only benchmarks, bindings and fuzz targets need. It is outside the compatibility promise.

use crate::comm::control::Hosts;
use crate::error::list;
pub use crate::kernels::cpu::reduce::reduce_slices;
use crate::{OpDef, Program, Registry, Result, RuntimeOptions};

/// Reads a program as [`Program::load`] would from a file with this extension and these contents.
pub fn parse_program(extension: &str, bytes: &[u8]) -> Result<Program> {
    crate::graph::format::parser(extension)?(bytes.to_vec())
}

/// The environment for one rank of a new job on this host, whose ranks share a GPU if so told.
pub fn rank_environment(
    job: &str,
    rank: usize,
    size: usize,
    shares_gpu: bool,
) -> Vec<(&'static str, String)> {
    let mut variables = vec![(crate::comm::store::JOB_VARIABLE, job.to_owned())];
    variables.extend(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
    variables.extend(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, size.to_string())));
    if shares_gpu {
        variables.extend(crate::comm::engine::nccl::shared_gpu_environment(job, rank));
    }
    variables
}

/// A job name that no other job has.
pub fn new_job() -> Result<String> {
    crate::comm::store::Seat::new_job()
}

/// A Markdown row for each built-in operator: name, summary, inputs, outputs and attributes.
pub fn operator_rows() -> String {
    let row = |def: &OpDef| {
        let name = format!("`{}`{}", def.name, if def.in_place.is_some() { " †" } else { "" });
        let summary = def.summary.replace('*', "\\*");
        format!(
            "| {name} | {summary} | {} | {} | {} |\n",
            list(&def.inputs),
            list(&def.outputs),
            list(&def.attrs)
        )
    };
    Registry::builtin().iter().map(row).collect()
}

/// Makes the engines of a job on this host act as if each rank lay on the host that `of_rank` gives.
pub fn pretend_hosts(mut options: RuntimeOptions, of_rank: &[u16]) -> RuntimeOptions {
    options.pretended_hosts = Some(Hosts::new(of_rank.to_vec(), std::net::Ipv4Addr::LOCALHOST.into()));
    options
}
