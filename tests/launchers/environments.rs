//! What each launcher's variables mean.

use ringops::internal::Launched;

use crate::rig::variables;
use crate::support::assert_mentions;

const TORCHRUN: &str = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 MASTER_ADDR=node0 \
    MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_USE_AGENT_STORE=True";
const PADDLE: &str = "PADDLE_TRAINER_ID=3 PADDLE_TRAINERS_NUM=4 PADDLE_LOCAL_RANK=1 PADDLE_LOCAL_SIZE=2 \
    PADDLE_MASTER=10.0.0.1:40100 PADDLE_TRAINER_ENDPOINTS=10.0.0.1:40101,10.0.0.1:40102,10.0.0.2:7,10.0.0.2:8";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 \
    OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=prterun-node0-71@1";
const MPICH: &str = "PMI_RANK=3 PMI_SIZE=4 PMI_FD=6 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const SRUN: &str = "SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_NODEID=3 SLURM_JOB_ID=812 \
    SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=n[07-10]";

fn launched(environment: &str) -> Launched {
    Launched::new(&variables(environment)).unwrap()
}

fn seen(environment: &str) -> String {
    launched(environment).describe()
}

#[test]
fn each_launcher_gives_a_rank_and_a_place_to_meet() {
    let cases = [
        (TORCHRUN, "", "torchrun; ranks meet through torchrun's store at node0:29500, with a fresh secret"),
        (
            TORCHRUN,
            "TORCHELASTIC_USE_AGENT_STORE=False",
            "torchrun; ranks meet at node0:29500, with the user's token file",
        ),
        (TORCHRUN, "LOCAL_WORLD_SIZE=4", "torchrun; ranks meet on this host"),
        (
            TORCHRUN,
            "LOCAL_WORLD_SIZE=4 RINGOPS_MASTER=[::1]:7",
            "torchrun; ranks meet at [::1]:7, as one user and with no port",
        ),
        (PADDLE, "", "Paddle's launcher; ranks meet at 10.0.0.1:40101"),
        (PADDLE, "PADDLE_TRAINER_ENDPOINTS=", "Paddle's launcher; ranks meet at 10.0.0.1:40100"),
        (PADDLE, "PADDLE_LOCAL_SIZE=4", "Paddle's launcher; ranks meet on this host"),
        (OPEN_MPI, "MASTER_ADDR=fd00::1 MASTER_PORT=7", "Open MPI; ranks meet at [fd00::1]:7"),
        (OPEN_MPI, "MASTER_ADDR=[fd00::1] RINGOPS_TOKEN=x", "Open MPI; ranks meet at [fd00::1]:2"),
        (OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=4", "Open MPI; ranks meet on this host"),
        (MPICH, "RINGOPS_TOKEN=x", "MPICH; ranks meet through PMI, with a token"),
        (MPICH, "MPI_LOCALNRANKS=4 PMI_FD=-1 RINGOPS_JOB=mine", "MPICH; ranks meet on this host"),
        (MPICH, "MASTER_ADDR=node0 MASTER_PORT=7", "MPICH; ranks meet at node0:7"),
        (
            "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1",
            "MASTER_ADDR=node0 MASTER_PORT=7",
            "hand; ranks meet at node0:7",
        ),
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1", "MASTER_PORT=7", "hand; ranks meet on this host"),
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1", "RINGOPS_JOB=mine", "hand; ranks meet on this host"),
    ];
    for (launcher, changes, expected) in cases {
        let expected = format!("rank 3 of 4, local rank 1, started by {expected}");
        assert_mentions(seen(&format!("{launcher} {changes}")), &[&expected]);
    }
}

#[test]
fn srun_meets_on_the_first_node_at_a_port_of_the_step() {
    assert_mentions(seen(SRUN), &["rank 6 of 7, local rank 0, started by srun; ranks meet at n07:2"]);
    assert_ne!(seen(SRUN), seen(&format!("{SRUN} SLURM_STEP_ID=1")));
    assert_mentions(seen(&format!("{SRUN} SLURM_STEP_TASKS_PER_NODE=7")), &["on this host"]);
    assert_mentions(seen(&format!("{SRUN} MASTER_ADDR=fast0 MASTER_PORT=7")), &["at fast0:7,"]);
    for (list, first) in
        [("a-1,b[2-3]", "a-1"), ("gpu[3,5-6],login", "gpu3"), ("r[2-3]-n[08-11].ib", "r2-n08.ib")]
    {
        assert_mentions(seen(&format!("{SRUN} SLURM_STEP_NODELIST={list}")), &[&format!("at {first}:")]);
    }
}

#[test]
fn without_a_launcher_a_process_is_a_job_of_one() {
    for environment in
        ["", "RANK= WORLD_SIZE=", "MASTER_PORT=7", "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=812"]
    {
        assert_eq!(launched(environment).options().size(), 1);
    }
}

#[test]
fn one_rank_of_several_is_a_job_of_one_only_on_request() {
    let unknown = [
        ("PMI_RANK=0 PMI_SIZE=4", "PMI_SIZE is 4"),
        ("PMIX_RANK=0", "PMIX_RANK is 0"),
        ("PALS_RANKID=1", "PALS_RANKID is 1"),
        ("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=4", "FLUX_JOB_SIZE is 4"),
        ("SLURM_PROCID=3", "SLURM_PROCID is 3"),
    ];
    let known = [
        (OPEN_MPI, "OMPI_COMM_WORLD_SIZE is 4"),
        (MPICH, "PMI_SIZE is 4"),
        ("MPI_LOCALNRANKS=2 PMI_PORT=node0:7 PMI_ID=0", "PMI_ID is 0"),
        (SRUN, "SLURM_STEP_NUM_TASKS is 7"),
    ];
    let inherited = known.iter().chain(&unknown).map(|case| ("RANK=0 WORLD_SIZE=1", case));
    let others = [
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", &unknown[0]),
        ("PADDLE_TRAINER_ID=0 PADDLE_TRAINERS_NUM=1", &known[0]),
    ];
    for (outer, (inner, evidence)) in unknown.iter().map(|case| ("", case)).chain(inherited).chain(others) {
        let refusal = Launched::new(&variables(&format!("{outer} {inner}"))).err().unwrap();
        assert_mentions(refusal, &[evidence, "set RINGOPS_ALONE=1"]);
        assert_eq!(launched(&format!("{outer} {inner} RINGOPS_ALONE=1")).options().size(), 1);
    }
    let swept = launched(&format!("{OPEN_MPI} RINGOPS_ALONE=1"));
    assert_eq!((swept.gpu_among(8), swept.options().size()), (1, 1));
}

#[test]
fn a_launcher_that_starts_one_rank_makes_a_job_of_one() {
    let one = "RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1";
    for environment in [
        "PMI_RANK=0 PMI_SIZE=1 PMIX_RANK=0".to_owned(),
        format!("{one} SLURM_PROCID=0 SLURM_NTASKS=8"),
        format!("{one} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0"),
        format!("{SRUN} OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0"),
        format!("{SRUN} {TORCHRUN} {one}"),
        format!("{SRUN} RINGOPS_LAUNCHER=7 {one}"),
    ] {
        assert_eq!(launched(&environment).options().size(), 1);
    }
}

#[test]
fn the_innermost_launcher_counts() {
    for inner in [TORCHRUN, PADDLE, MPICH, "RANK=1 WORLD_SIZE=2 RINGOPS_JOB=mine"] {
        assert_eq!(seen(&format!("{SRUN} {inner}")), seen(inner));
    }
    assert_eq!(seen(&format!("{OPEN_MPI} {TORCHRUN}")), seen(TORCHRUN));
    assert_eq!(seen(&format!("RANK=1 WORLD_SIZE=2 {PADDLE}")), seen(PADDLE));
    assert_eq!(seen(&format!("{SRUN} PMI_RANK=6 PMI_SIZE=7 PMI_FD=9")), seen(SRUN));
}

#[test]
fn a_rank_takes_the_gpu_of_its_local_rank_among_those_that_it_sees() {
    assert_eq!([8, 2, 1].map(|visible| launched(TORCHRUN).gpu_among(visible)), [1, 1, 0]);
    assert_eq!(launched(&format!("{PADDLE} FLAGS_selected_gpus=5")).gpu_among(8), 5);
    assert_eq!(launched(&format!("{TORCHRUN} FLAGS_selected_gpus=5")).gpu_among(8), 1);
    assert_eq!(launched("RANK=9 WORLD_SIZE=16 MASTER_PORT=7").gpu_among(8), 1);
    assert_eq!(launched(PADDLE).options().local_rank(), 1);
}

#[test]
fn what_is_missing_or_unreadable_is_named() {
    let cases = [
        ("RANK=1", "", "set both RANK and WORLD_SIZE"),
        ("RANK=one WORLD_SIZE=2", "", "RANK is \"one\", not a whole number"),
        ("RANK=2 WORLD_SIZE=2", "", "no rank 2 in a job of 2"),
        ("RANK=0 WORLD_SIZE=1025", "", "1 to 1024 ranks"),
        ("RANK=1 WORLD_SIZE=2", "", "set MASTER_ADDR and MASTER_PORT, or on one host RINGOPS_JOB"),
        ("RANK=1 WORLD_SIZE=2", "MASTER_ADDR=node0", "MASTER_PORT is not"),
        (TORCHRUN, "MASTER_PORT=0", "MASTER_PORT is \"0\", not a port"),
        (TORCHRUN, "MASTER_PORT=65536", "MASTER_PORT is \"65536\", not a port"),
        (TORCHRUN, "RINGOPS_MASTER=::1", "RINGOPS_MASTER is \"::1\", not HOST:PORT"),
        (TORCHRUN, "RINGOPS_TOKEN=\u{fffd}", "RINGOPS_TOKEN is not UTF-8"),
        (PADDLE, "PADDLE_TRAINERS_NUM=", "PADDLE_TRAINER_ID is set, but PADDLE_TRAINERS_NUM is not"),
        (OPEN_MPI, "", "not all 4 ranks are on this host; set MASTER_ADDR"),
        (MPICH, "MPI_LOCALNRANKS=4 PMI_FD=-1", "cannot talk to MPICH's launcher on PMI_FD"),
    ];
    for (launcher, changes, expected) in cases {
        assert_mentions(
            Launched::new(&variables(&format!("{launcher} {changes}"))).err().unwrap(),
            &[expected],
        );
    }
}
