//! Hooks for the tests, the benchmarks and the fuzzer.

use std::io;
use std::net::{IpAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use super::Launched;
use crate::bootstrap::rendezvous;
use crate::device::cuda::CudaDevice;
use crate::error::{Error, list};
pub use crate::kernels::cpu::reduce::reduce_slices;
use crate::monitor::CloseOnFork;
use crate::operator::OpDef;
use crate::{Program, Registry, Result, Runtime};

/// Reads a program as [`Program::load`] would from a file with this extension and these contents.
pub fn parse_program(extension: &str, bytes: &[u8]) -> Result<Program> {
    crate::graph::format::parse(extension, bytes.to_vec())
}

/// How often a rank has allocated on its GPU, or copied between that and the host.
pub fn gpu_host_steps(runtime: &Runtime) -> u64 {
    runtime.calc_stream().device().and_then(CudaDevice::of).map_or(0, CudaDevice::host_steps)
}

/// A Markdown row for each built-in operator: name, summary, inputs, outputs and attributes.
pub fn operator_rows() -> String {
    let row = |def: &OpDef| {
        let name = format!("`{}`{}", def.name, if def.in_place.is_empty() { "" } else { " †" });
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

/// What a rank knows after the rendezvous.
#[derive(Debug)]
pub struct HostLayout {
    /// Names its host's share of the job.
    pub job: String,
    /// Each rank's host.
    pub hosts: Vec<usize>,
    /// Where the other hosts reach its own.
    pub address: IpAddr,
    /// The other hosts, if it is the first rank of its own.
    pub links: Vec<(usize, TcpStream)>,
}

impl Launched {
    /// What `ringops doctor` would say.
    pub fn describe(&self) -> String {
        self.0.to_string()
    }

    /// The index that [`crate::RuntimeOptions::local_gpu`] would give.
    pub fn gpu_among(&self, visible: u32) -> u32 {
        self.0.gpu_among(visible)
    }

    /// Goes through the rendezvous alone, without starting a runtime.
    pub fn meet(&self, settings: &[(String, String)], timeout: Duration) -> Result<HostLayout> {
        let rendezvous::Topology { job, hosts, links } = rendezvous::rendezvous(&self.0, settings, timeout)?;
        let copy = |(host, link): (usize, CloseOnFork)| Ok((host, link.as_fd().try_clone_to_owned()?.into()));
        let links = links.into_iter().map(copy).collect::<io::Result<_>>();
        Ok(HostLayout {
            job,
            hosts: (0..self.0.size).map(|rank| hosts.of(rank)).collect(),
            address: hosts.address,
            links: links.map_err(|cause| Error::io("copy a link", cause))?,
        })
    }
}
