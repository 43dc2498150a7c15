//! `ringops doctor`

use std::net::Ipv4Addr;

use crate::bootstrap::RankConfig;
use crate::device::cuda::{cublas, gpu_count, gpu_name, nvrtc};
use crate::engine::{gloo_network, nccl};
use crate::error::list;
use crate::kernels::cpu::Level;
use crate::{Flag, Flags, Result};

/// What is missing is a finding, not a failure.
pub(super) fn examine() -> String {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let gpus = gpu_count().and_then(|count| (0..count).map(gpu_name).collect::<Result<Vec<_>>>()).map(list);
    let job = RankConfig::from_env().map(|config| match config.size {
        1 => "none in the environment, so this process is a job of one".to_owned(),
        _ => config.to_string(),
    });
    let mut findings = vec![
        ("ringops", Ok(env!("CARGO_PKG_VERSION").to_owned())),
        (
            "CPU",
            Ok(format!(
                "{cores} cores; kernels use {} (of {})",
                Level::detect().name(),
                list(Level::supported().map(Level::name))
            )),
        ),
        ("Gloo", gloo_network(Ipv4Addr::LOCALHOST.into()).map(|_| "built in".to_owned())),
        ("GPUs", gpus),
        ("NCCL", nccl::describe()),
        ("NVRTC", nvrtc::describe()),
        ("cuBLAS", cublas::describe()),
        ("launcher", job),
    ];
    match Flags::from_env() {
        Ok(flags) => findings
            .extend(Flag::all().map(|flag| {
                ("flag", Ok(format!("{} = {} ({})", flag.name(), flags.get(flag), flag.help())))
            })),
        Err(cause) => findings.push(("flag", Err(cause))),
    }
    findings
        .into_iter()
        .map(|(topic, finding)| format!("{topic:9} {}\n", finding.unwrap_or_else(|cause| cause.to_string())))
        .collect()
}
