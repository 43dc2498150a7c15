//! Reads a rank's seat from the variables that its launcher has set.

use std::env;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use super::rank_config::{RendezvousAddress, TOKEN_VARIABLE};
use super::rendezvous::pmi;
use super::{Endpoint, RankConfig};
use crate::error::{Result, ensure, error};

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
    signs: &'static [&'static str],
    /// Its names for [`COUNT_VARIABLES`].
    counts: [&'static str; 4],
    /// Together, those that are set name the job.
    job: &'static [&'static str],
    kind: Kind,
}

/// What a launcher offers for finding rank 0, besides `MASTER_ADDR`.
#[derive(PartialEq)]
enum Kind {
    Plain,
    Torch,
    Paddle,
    Mpich,
    Slurm,
}

/// Launchers nest, and all values come from the innermost. These are in order from the inside out.
const LAUNCHERS: [Launcher; 7] = [
    Launcher {
        name: "ringops",
        signs: &[LAUNCHER_VARIABLE],
        counts: COUNT_VARIABLES,
        job: &[],
        kind: Kind::Plain,
    },
    Launcher {
        name: "torchrun",
        signs: &["TORCHELASTIC_RUN_ID"],
        counts: COUNT_VARIABLES,
        job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
        kind: Kind::Torch,
    },
    Launcher {
        name: "Paddle's launcher",
        signs: &["PADDLE_TRAINER_ID"],
        counts: ["PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE"],
        job: &["PADDLE_MASTER"],
        kind: Kind::Paddle,
    },
    Launcher {
        name: "hand",
        signs: &["RANK", "WORLD_SIZE"],
        counts: COUNT_VARIABLES,
        job: &[],
        kind: Kind::Plain,
    },
    Launcher {
        name: "Open MPI",
        signs: &["OMPI_COMM_WORLD_RANK"],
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
        signs: &["MPI_LOCALNRANKS"],
        counts: ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
        job: &[],
        kind: Kind::Mpich,
    },
    Launcher {
        name: "srun",
        // A batch script has SLURM_PROCID too, but is in no step.
        signs: &["SLURM_STEP_NUM_TASKS"],
        // The last is a list, such as `2(x3),1`, which is one number only on one host.
        counts: ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        kind: Kind::Slurm,
    },
];

/// An environment, in which an empty variable counts as unset.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|text| !text.is_empty())
    }

    /// `expected` completes "... is not ...".
    fn parsed<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let parse =
            |text: String| text.parse().map_err(|_| error!(Invalid, "{name} is {text:?}, not {expected}"));
        self.text(name).map(parse).transpose()
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.parsed(name, "a whole number")
    }

    fn endpoint(&self, name: &str) -> Result<Option<Endpoint>> {
        self.parsed(name, "HOST:PORT")
    }

    fn master_port(&self) -> Result<Option<u16>> {
        Ok(self.parsed("MASTER_PORT", "a port from 1 to 65535")?.map(std::num::NonZeroU16::get))
    }

    /// Rank 0's own port if it has one, since a Paddle script puts its store on PADDLE_MASTER.
    fn paddle_endpoint(&self) -> Result<Option<Endpoint>> {
        let first = |name: &str| Some(self.text(name)?.split(',').next()?.to_owned());
        let own = Variables(&first).endpoint("PADDLE_TRAINER_ENDPOINTS")?;
        own.map_or_else(|| self.endpoint("PADDLE_MASTER"), |own| Ok(Some(own)))
    }
}

impl RankConfig {
    pub(crate) fn from_env() -> Result<Self> {
        Self::read(&|name| env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    pub(crate) fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let variables = Variables(variable);
        let is_set = |name: &&str| variables.text(name).is_some();
        let Some(launcher) = LAUNCHERS.iter().find(|launcher| launcher.signs.iter().all(is_set)) else {
            ensure!(!COUNT_VARIABLES[..2].iter().any(is_set), "set both RANK and WORLD_SIZE, or neither");
            return Ok(Self::local(String::new(), 0, 1));
        };
        launcher.seat(&variables)
    }
}

impl Launcher {
    fn seat(&self, variables: &Variables<'_>) -> Result<RankConfig> {
        let required = |name| {
            let sign = self.signs[0];
            variables.number(name)?.ok_or_else(|| error!(Invalid, "{sign} is set, but {name} is not"))
        };
        let [rank, size, local_rank, local_size] = self.counts;
        let mut seat = RankConfig::local(String::new(), required(rank)?, required(size)?);
        seat.validate()?;
        seat.launcher = self.name;
        seat.local_rank = variables.number(local_rank)?.unwrap_or(seat.rank);
        let selected = variables.text("FLAGS_selected_gpus").filter(|_| self.kind == Kind::Paddle);
        seat.gpu = selected.and_then(|list| list.split(',').next()?.parse().ok()).unwrap_or(seat.local_rank);
        seat.host_label = variables.text("RINGOPS_HOST").unwrap_or_default();
        seat.token = variables.text(TOKEN_VARIABLE).unwrap_or_default();
        ensure!(!seat.token.contains(char::REPLACEMENT_CHARACTER), "{TOKEN_VARIABLE} is not UTF-8 text");
        if seat.size == 1 {
            return Ok(seat);
        }
        let names = [JOB_VARIABLE].iter().chain(self.job).filter_map(|name| variables.text(name));
        seat.job = names.collect::<Vec<_>>().join(" ");
        let all_here = variables.text(local_size).map(|count| count.parse() == Ok(seat.size));
        let rendezvous = match variables.endpoint(MASTER_VARIABLE)? {
            Some(endpoint) => Some(RendezvousAddress::Address(endpoint)),
            None if all_here == Some(true) => None,
            None => self.rendezvous(variables, &seat.job)?,
        };
        ensure!(
            rendezvous.is_some() || all_here != Some(false),
            "{local_size} says that not all {} ranks are on this host; set MASTER_ADDR to rank 0's host, on \
             every rank",
            seat.size
        );
        match rendezvous {
            Some(rendezvous) => seat.rendezvous = rendezvous,
            None => seat.job = self.name_on_one_host(variables, seat.job)?,
        }
        Ok(seat)
    }

    fn rendezvous(&self, variables: &Variables<'_>, job: &str) -> Result<Option<RendezvousAddress>> {
        let master = variables.text("MASTER_ADDR");
        let host = match self.kind {
            Kind::Paddle => match variables.paddle_endpoint()? {
                Some(endpoint) => return Ok(Some(RendezvousAddress::Address(endpoint))),
                None => master,
            },
            Kind::Mpich if master.is_none() => {
                let host = variables.text("MPIR_CVAR_CH3_INTERFACE_HOSTNAME").unwrap_or_else(host_name);
                return Ok(variables.number("PMI_FD")?.map(|socket| RendezvousAddress::Pmi(socket, host)));
            }
            Kind::Slurm => {
                master.or_else(|| variables.text("SLURM_STEP_NODELIST").map(|list| first_node(&list)))
            }
            _ => master,
        };
        let Some(host) = host else { return Ok(None) };
        let port = variables.master_port()?.or_else(|| (!job.is_empty()).then(|| port_of(job)));
        let port = port.ok_or_else(|| error!(Invalid, "MASTER_ADDR is set, but MASTER_PORT is not"))?;
        let is_taken = self.kind == Kind::Torch
            && variables.text("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text == "True");
        Ok(Some(if is_taken { RendezvousAddress::TorchStore } else { RendezvousAddress::Address }(
            Endpoint::new(&host, port),
        )))
    }

    /// With no port to keep jobs apart, the name must.
    fn name_on_one_host(&self, variables: &Variables<'_>, job: String) -> Result<String> {
        let own = match self.kind {
            Kind::Paddle => variables.paddle_endpoint()?.map(|endpoint| endpoint.to_string()),
            Kind::Mpich if job.is_empty() => {
                variables.number("PMI_FD")?.map(pmi::launcher_name).transpose()?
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

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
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
