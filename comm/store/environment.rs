//! Which rank of which job this process is.

use std::env;

use crate::comm::control::MAX_RANKS;
use crate::error::{Error, Result, ensure, error};

/// Names the job, so that its ranks find each other and no other job's.
pub(crate) const JOB_VARIABLE: &str = "RINGOPS_JOB";

/// One rank's place in a job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Seat {
    pub(crate) job: String,
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

impl Seat {
    /// A name that no other job has.
    pub(crate) fn new_job() -> Result<String> {
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
            .map_err(|cause| Error::io("name the job", cause))?;
        Ok(format!("{:032x}", u128::from_le_bytes(random)))
    }

    pub(crate) fn from_env() -> Result<Self> {
        Self::read(|name| env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name| {
            let parse = |text: String| {
                text.parse().map_err(|_| error!(Invalid, "{name} is {text:?}, not a whole number"))
            };
            variable(name).map(parse).transpose()
        };
        let (rank, size) = match (number("RANK")?, number("WORLD_SIZE")?) {
            (Some(rank), Some(size)) => (rank, size),
            (None, None) => (0, 1),
            _ => return Err(error!(Invalid, "set both RANK and WORLD_SIZE, or neither")),
        };
        let on_this_host = number("LOCAL_WORLD_SIZE")?.unwrap_or(size);
        if on_this_host < size {
            return Err(error!(
                Unavailable,
                "only {on_this_host} of the {size} ranks are on this host, and a job cannot span hosts"
            ));
        }
        let job = variable(JOB_VARIABLE).or_else(|| Some(format!("port {}", variable("MASTER_PORT")?)));
        ensure!(
            size == 1 || job.is_some(),
            "set {JOB_VARIABLE} or MASTER_PORT, to one value on all {size} ranks"
        );
        Ok(Self { job: job.unwrap_or_default(), rank, size })
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Self { rank, size, .. } = *self;
        ensure!((1..=MAX_RANKS).contains(&size), "a job has 1 to {MAX_RANKS} ranks, not {size}");
        ensure!(rank < size, "there is no rank {rank} in a job of {size}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seat(variables: &[(&str, &str)]) -> Result<Seat> {
        Seat::read(|name| {
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn an_empty_environment_is_a_job_of_one() {
        assert_eq!(seat(&[]).unwrap(), Seat { job: String::new(), rank: 0, size: 1 });
    }

    #[test]
    fn a_port_can_name_the_job() {
        let found = seat(&[("RANK", "2"), ("WORLD_SIZE", "3"), ("MASTER_PORT", "29500")]).unwrap();
        assert_eq!(found, Seat { job: "port 29500".into(), rank: 2, size: 3 });
    }

    #[test]
    fn what_is_missing_or_unreadable_is_named() {
        let message = |variables| seat(variables).unwrap_err().to_string();
        assert!(message(&[("RANK", "1")]).contains("WORLD_SIZE"));
        assert!(message(&[("RANK", "one"), ("WORLD_SIZE", "2")]).contains("RANK is \"one\""));
        assert!(message(&[("RANK", "1"), ("WORLD_SIZE", "2")]).contains("RINGOPS_JOB"));
        assert!(
            message(&[("RANK", "1"), ("WORLD_SIZE", "4"), ("LOCAL_WORLD_SIZE", "2")]).contains("span hosts")
        );
    }
}
