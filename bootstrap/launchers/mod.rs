//! Reads a rank's place in its job from the variables that its launcher has set.

mod job_of_one;
mod variables;

use std::env;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use variables::{Environment, Variables};

use super::host::host_name;
use super::rank_config::{RendezvousAddress, TOKEN_VARIABLE};
use super::rendezvous::pmi::PmiAddress;
use super::{Endpoint, RankConfig, RingId, Store};
use crate::error::{Result, ensure, error};

/// Ranks that differ in it count as being on different hosts.
pub(super) const HOST_VARIABLE: &str = "RINGOPS_HOST";
/// Names the job, so that its ranks find each other and no other job's.
pub(crate) const JOB_VARIABLE: &str = "RINGOPS_JOB";
/// Holds the pid of `ringops --nproc` in its ranks.
pub(crate) const LAUNCHER_VARIABLE: &str = "RINGOPS_LAUNCHER";
/// Where rank 0 listens, whatever the launcher says.
pub(crate) const MASTER_VARIABLE: &str = "RINGOPS_MASTER";
/// The rank, the size, the local rank and the local size, as torchrun names them.
pub(crate) const COUNT_VARIABLES: [&str; 4] = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];

/// The names that one launcher gives to things.
struct Launcher {
    name: &'static str,
    /// All are set under this launcher.
    recognised_by: &'static [&'static str],
    /// Its names for [`COUNT_VARIABLES`].
    counts: [&'static str; 4],
    /// Together, those that are set name the job.
    job: &'static [&'static str],
    kind: Kind,
}

/// Launchers that need more than their variables' names.
#[derive(PartialEq)]
enum Kind {
    Plain,
    Hand,
    Torch,
    Paddle,
    Mpich,
    Slurm,
}

/// Launchers nest, and all values come from the innermost. These are in order from the inside out.
const LAUNCHERS: [Launcher; 7] = [
    Launcher {
        name: "ringops",
        recognised_by: &[LAUNCHER_VARIABLE],
        counts: COUNT_VARIABLES,
        job: &[],
        kind: Kind::Plain,
    },
    Launcher {
        name: "torchrun",
        recognised_by: &["TORCHELASTIC_RUN_ID"],
        counts: COUNT_VARIABLES,
        job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
        kind: Kind::Torch,
    },
    Launcher {
        name: "Paddle's launcher",
        recognised_by: &["PADDLE_TRAINER_ID"],
        counts: ["PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE"],
        job: &["PADDLE_MASTER"],
        kind: Kind::Paddle,
    },
    Launcher {
        name: "hand",
        recognised_by: &["RANK", "WORLD_SIZE"],
        counts: COUNT_VARIABLES,
        job: &[],
        kind: Kind::Hand,
    },
    Launcher {
        name: "Open MPI",
        recognised_by: &["OMPI_COMM_WORLD_RANK"],
        counts: [
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_RANK",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
        ],
        // Version 4's namespace has only 16 bits that differ between jobs; the other is a random key.
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
        kind: Kind::Plain,
    },
    Launcher {
        name: "MPICH",
        // srun can set PMI_RANK too.
        recognised_by: &["MPI_LOCALNRANKS"],
        counts: ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
        job: &[],
        kind: Kind::Mpich,
    },
    Launcher {
        name: "srun",
        // A batch script has SLURM_PROCID too, but is in no step.
        recognised_by: &["SLURM_STEP_NUM_TASKS"],
        // The last is a list, such as `2(x3),1`, which is one number only on one host.
        counts: ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        kind: Kind::Slurm,
    },
];

fn process_variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

impl RankConfig {
    pub(crate) fn from_env() -> Result<Self> {
        Self::read(&process_variable)
    }

    pub(crate) fn read(environment: Environment<'_>) -> Result<Self> {
        let variables = Variables(environment);
        let is_set = |name: &&str| variables.is_set(name);
        let launcher = LAUNCHERS.iter().find(|launcher| launcher.recognised_by.iter().all(is_set));
        let mut alone = Self::local(String::new(), 0, 1);
        if job_of_one::is_requested(&variables)? && !variables.is_set(LAUNCHER_VARIABLE) {
            // The processes of a sweep still take different GPUs.
            let local_rank = |launcher: &Launcher| variables.text(launcher.counts[2])?.parse().ok();
            alone.gpu = LAUNCHERS.iter().find_map(local_rank).unwrap_or(0);
            return Ok(alone);
        }
        let Some(launcher) = launcher else {
            ensure!(!COUNT_VARIABLES[..2].iter().any(is_set), "set both RANK and WORLD_SIZE, or neither");
            return job_of_one::check(&variables, "ringops does not know its launcher").map(|()| alone);
        };
        launcher.config(&variables)
    }

    /// One of the ranks that a framework's `store` connects. `host` serves that store, if any host does.
    pub(crate) fn from_store(
        store: Arc<dyn Store + Send + Sync>,
        host: Option<String>,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let master = Variables(&process_variable).endpoint(MASTER_VARIABLE)?;
        Self::without_launcher(RendezvousAddress::FrameworkStore { store, host, master }, rank, size)
    }

    /// One member of the ring with this id.
    pub(crate) fn from_id(id: &RingId, rank: usize, size: usize) -> Result<Self> {
        Self::without_launcher(RendezvousAddress::RingId(id.clone()), rank, size)
    }

    fn without_launcher(rendezvous: RendezvousAddress, rank: usize, size: usize) -> Result<Self> {
        let mut config = Self { rendezvous, ..Self::local(String::new(), rank, size) };
        config.validate()?;
        config.read_own_variables(&Variables(&process_variable)).map(|()| config)
    }

    fn read_own_variables(&mut self, variables: &Variables<'_>) -> Result<()> {
        self.host_label = variables.text(HOST_VARIABLE).unwrap_or_default();
        self.home = variables.text("HOME").map(Into::into);
        self.token = variables.text(TOKEN_VARIABLE).unwrap_or_default();
        ensure!(!self.token.contains(char::REPLACEMENT_CHARACTER), "{TOKEN_VARIABLE} is not UTF-8 text");
        Ok(())
    }
}

impl Launcher {
    fn config(&self, variables: &Variables<'_>) -> Result<RankConfig> {
        let required = |name| {
            let first = self.recognised_by[0];
            variables.number(name)?.ok_or_else(|| error!(Invalid, "{first} is set, but {name} is not"))
        };
        let [rank, size, local_rank, local_size] = self.counts;
        let (own_rank, job_size) = match self.pmi_address(variables)? {
            Some(address @ PmiAddress::Port(_, id)) => (id, address.job_size()?),
            _ => (required(rank)?, required(size)?),
        };
        let mut config = RankConfig::local(String::new(), own_rank, job_size);
        config.validate()?;
        config.read_own_variables(variables)?;
        config.launcher = self.name;
        config.launcher_pid = variables.number(LAUNCHER_VARIABLE)?;
        config.local_rank = variables.number(local_rank)?.unwrap_or(config.rank);
        let selected = variables.text("FLAGS_selected_gpus").filter(|_| self.kind == Kind::Paddle);
        config.gpu =
            selected.and_then(|list| list.split(',').next()?.parse().ok()).unwrap_or(config.local_rank);
        if config.size == 1 {
            // These variables may be left over from an image or a shell, with another launcher inside.
            let is_preset = self.kind == Kind::Paddle && !variables.is_set(local_size);
            if is_preset || matches!(self.kind, Kind::Hand | Kind::Slurm) {
                job_of_one::check(variables, &format!("{size} is 1"))?;
            }
            return Ok(config);
        }
        let names = [JOB_VARIABLE].iter().chain(self.job).filter_map(|name| variables.text(name));
        config.job = names.collect::<Vec<_>>().join(" ");
        let all_here = variables.text(local_size).map(|count| count.parse() == Ok(config.size));
        let rendezvous = match variables.endpoint(MASTER_VARIABLE)? {
            Some(endpoint) => Some(RendezvousAddress::Endpoint(endpoint)),
            None if all_here == Some(true) => None,
            None => self.rendezvous(variables, &config.job)?,
        };
        ensure!(
            rendezvous.is_some() || all_here != Some(false),
            "{local_size} says that not all {} ranks are on this host; set MASTER_ADDR to rank 0's host, on \
             every rank",
            config.size
        );
        match rendezvous {
            Some(rendezvous) => config.rendezvous = rendezvous,
            None => config.job = self.name_on_one_host(variables, config.job)?,
        }
        Ok(config)
    }

    /// With `-pmi-port`, MPICH's launcher gives a port and the rank, instead of a socket, the rank and the size.
    fn pmi_address(&self, variables: &Variables<'_>) -> Result<Option<PmiAddress>> {
        if self.kind != Kind::Mpich {
            return Ok(None);
        }
        Ok(match variables.endpoint("PMI_PORT")?.zip(variables.number("PMI_ID")?) {
            Some((endpoint, id)) => Some(PmiAddress::Port(endpoint, id)),
            None => variables.number("PMI_FD")?.map(PmiAddress::Inherited),
        })
    }

    fn rendezvous(&self, variables: &Variables<'_>, job: &str) -> Result<Option<RendezvousAddress>> {
        let master = variables.text("MASTER_ADDR");
        let host = match self.kind {
            Kind::Paddle => match paddle_endpoint(variables)? {
                Some(endpoint) => return Ok(Some(RendezvousAddress::Endpoint(endpoint))),
                None => master,
            },
            Kind::Mpich if master.is_none() => {
                let host = variables.text("MPIR_CVAR_CH3_INTERFACE_HOSTNAME").unwrap_or_else(host_name);
                return Ok(self.pmi_address(variables)?.map(|pmi| RendezvousAddress::Pmi(pmi, host)));
            }
            Kind::Slurm => {
                master.or_else(|| variables.text("SLURM_STEP_NODELIST").map(|list| first_node(&list)))
            }
            _ => master,
        };
        let Some(host) = host else { return Ok(None) };
        let port = variables.master_port()?.or_else(|| (!job.is_empty()).then(|| port_of(job)));
        let port = port.ok_or_else(|| error!(Invalid, "MASTER_ADDR is set, but MASTER_PORT is not"))?;
        let has_store = self.kind == Kind::Torch
            && variables.text("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text == "True");
        let address = if has_store { RendezvousAddress::TorchrunStore } else { RendezvousAddress::Endpoint };
        Ok(Some(address(Endpoint::new(&host, port))))
    }

    /// With no port to keep jobs apart, the name must.
    fn name_on_one_host(&self, variables: &Variables<'_>, job: String) -> Result<String> {
        let own = match self.kind {
            Kind::Paddle => paddle_endpoint(variables)?.map(|endpoint| endpoint.to_string()),
            Kind::Mpich if job.is_empty() => {
                self.pmi_address(variables)?.map(|pmi| pmi.launcher_name()).transpose()?
            }
            _ => None,
        };
        match own {
            Some(own) => Ok(format!("{job} {own}").trim_start().to_owned()),
            None if !job.is_empty() => Ok(job),
            None => variables.master_port()?.map(|port| format!("port {port}")).ok_or_else(|| {
                error!(
                    Invalid,
                    "set MASTER_ADDR and MASTER_PORT, or on one host {JOB_VARIABLE}, on every rank"
                )
            }),
        }
    }
}

/// Rank 0's own port if it has one, since a Paddle script puts its store on PADDLE_MASTER.
fn paddle_endpoint(variables: &Variables<'_>) -> Result<Option<Endpoint>> {
    let first = |name: &str| Some(variables.text(name)?.split(',').next()?.to_owned());
    let own = Variables(&first).endpoint("PADDLE_TRAINER_ENDPOINTS")?;
    own.map_or_else(|| variables.endpoint("PADDLE_MASTER"), |own| Ok(Some(own)))
}

/// A port from 20000 to 29999, below those that Linux gives to outgoing connections.
fn port_of(job: &str) -> u16 {
    let digest = Sha256::digest(job);
    20_000 + u16::from_le_bytes([digest[0], digest[1]]) % 10_000
}

/// The first name in one of Slurm's lists, such as `rack[2-3]n[07-10,12],login`.
fn first_node(list: &str) -> String {
    let (mut name, mut in_brackets, mut past_first) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' | ']' => (in_brackets, past_first) = (character == '[', false),
            '-' | ',' if in_brackets => past_first = true,
            ',' => break,
            _ if !past_first => name.push(character),
            _ => {}
        }
    }
    name
}
