//! Keeps one rank of a larger job from running alone, and returning its own data as the sum.

use super::Variables;
use crate::error::{Result, error};

/// Makes a process a job of one, whatever its launcher says.
pub(super) const ALONE_VARIABLE: &str = "RINGOPS_ALONE";

/// The variables for the rank and, where there is one, the size, of launchers known and unknown.
const RANKS_AND_SIZES: [(&str, Option<&str>); 17] = [
    ("OMPI_COMM_WORLD_RANK", Some("OMPI_COMM_WORLD_SIZE")),
    ("MV2_COMM_WORLD_RANK", Some("MV2_COMM_WORLD_SIZE")),
    ("PMI_RANK", Some("PMI_SIZE")),
    ("FLUX_TASK_RANK", Some("FLUX_JOB_SIZE")),
    ("JSM_NAMESPACE_RANK", Some("JSM_NAMESPACE_SIZE")),
    ("MPIRUN_RANK", Some("MPIRUN_NPROCS")),
    ("MPI_RANKID", Some("MPI_NRANKS")),
    ("MP_CHILD", Some("MP_PROCS")),
    ("HOROVOD_RANK", Some("HOROVOD_SIZE")),
    ("DMLC_TASK_ID", Some("DMLC_NUM_WORKER")),
    ("PADDLE_GLOBAL_RANK", Some("PADDLE_GLOBAL_SIZE")),
    ("SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS")),
    ("PMI_ID", None),
    ("PMIX_RANK", None),
    ("PALS_RANKID", None),
    ("ALPS_APP_PE", None),
    ("MLX_RANK", None),
];

pub(super) fn is_requested(variables: &Variables<'_>) -> Result<bool> {
    match variables.text(ALONE_VARIABLE).as_deref() {
        None | Some("0") => Ok(false),
        Some("1") => Ok(true),
        Some(other) => Err(error!(Invalid, "{ALONE_VARIABLE} is {other:?}, not 0 or 1")),
    }
}

/// Fails if a launcher may have started this process as one of several. `why_alone` says why it would
/// otherwise be a job of one.
pub(super) fn check(variables: &Variables<'_>, why_alone: &str) -> Result<()> {
    let number = |name: &'static str| Some((name, variables.text(name)?.parse::<u64>().ok()?));
    let launchers =
        RANKS_AND_SIZES.iter().filter_map(|&(rank, size)| Some((number(rank)?, size.and_then(number))));
    let launchers: Vec<_> = launchers.collect();
    // Rank 0 of a launcher that states no size must refuse as the others do. A batch script is no rank.
    let has_size = launchers.iter().any(|(_, size)| size.is_some());
    let evidence = launchers.iter().find_map(|&((name, rank), size)| {
        let is_suspect = rank > 0 || (!has_size && name != "SLURM_PROCID");
        size.filter(|&(_, size)| size > 1).or(is_suspect.then_some((name, rank)))
    });
    let Some((name, value)) = evidence else { return Ok(()) };
    Err(error!(
        Invalid,
        "this process seems to be one rank of several, since {name} is {value}, but {why_alone}\n  \
         to run them as one job, give each its own RANK, and WORLD_SIZE, MASTER_ADDR and MASTER_PORT\n  \
         to run each as a job of one, as in a sweep, set {ALONE_VARIABLE}=1"
    ))
}
