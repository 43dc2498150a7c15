//! Jobs under the real launchers, which `.ci/launchers` installs. Each test has a network of its own.
//!
//! Each launcher runs a job as one node, and as two on this machine, which makes its ranks go through the rendezvous.

use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};

use crate::namespaces::Network;
use crate::rig::{Job, RINGOPS, spawn};

/// Runs `launcher`, then `script` if there is one, and then the job's command.
fn launch(job: &Job, launcher: &str, script: &str) -> Child {
    let mut command = Command::new("timeout");
    command.arg("120").args(launcher.split_whitespace()).current_dir(job.path(""));
    if !script.is_empty() {
        command.args(["sh", "-ec", script, "sh"]);
    }
    spawn(
        command
            .env("HOME", job.path(""))
            .env("SLURM_CONF", job.path("slurm.conf"))
            .arg(RINGOPS)
            .args(job.arguments()),
    )
}

/// A script that checks that the ranks are on several nodes, and with Gloo makes each node a host.
fn on_nodes(local_size: &str, node: &str) -> String {
    let host = if cfg!(feature = "gloo") { format!("$(({node}))") } else { String::new() };
    format!(r#"[ "${local_size}" != 4 ]; RINGOPS_HOST={host} exec "$@""#)
}

const TORCHRUN: &str = "torchrun --no-python --master-addr localhost --master-port 29500";

#[test]
#[ignore = "needs a launcher"]
fn launcher_torchrun() {
    let job = Job::new(4);
    Network::new().run(|| {
        job.assert_done([launch(&job, &format!("{TORCHRUN} --nproc-per-node 4"), "")]);
        let script = on_nodes("LOCAL_WORLD_SIZE", "GROUP_RANK");
        let node = |rank| format!("{TORCHRUN} --nnodes 2 --node-rank {rank} --nproc-per-node 2");
        job.assert_done([0, 1].map(|rank| launch(&job, &node(rank), &script)));
        let elastic = "torchrun --no-python --nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:29400 \
                       --rdzv-id sum --local-addr localhost --nproc-per-node";
        job.assert_done([3, 1].map(|count| launch(&job, &format!("{elastic} {count}"), &script)));
    });
}

#[test]
#[ignore = "needs a launcher"]
fn launcher_torchrun_restarts_after_a_failure() {
    // The first attempt meets and then fails. In the second, rank 1 starts before rank 0.
    let attempts = r#"
        case $TORCHELASTIC_RESTART_COUNT$RANK in
            00) "$@"; exec sleep 100;;
            01) "$@"; until [ -e out0 ]; do sleep 0.1; done; rm out0 out1; touch failed; exit 1;;
            10) sleep 1;;
        esac
        exec "$@""#;
    // With no local size, ranks go through the store, which still has the first attempt's address.
    for setup in ["", "unset LOCAL_WORLD_SIZE"] {
        let (job, launcher) = (Job::new(2), format!("{TORCHRUN} --nproc-per-node 2 --max-restarts 1"));
        Network::new().run(|| job.assert_done([launch(&job, &launcher, &format!("{setup}{attempts}"))]));
        assert!(job.path("failed").exists());
    }
}

#[test]
#[ignore = "needs a launcher"]
fn launcher_paddle() {
    // The command that Paddle installs for `python -m paddle.distributed.launch`.
    let (job, paddle) = (Job::new(4), "fleetrun --nproc_per_node");
    Network::new().run(|| {
        job.assert_done([launch(&job, &format!("{paddle} 4"), "")]);
        let node = |rank| {
            format!("{paddle} 2 --nnodes 2 --rank {rank} --master 127.0.0.1:29500 --log_dir log{rank}")
        };
        let script = on_nodes("PADDLE_LOCAL_SIZE", "PADDLE_TRAINER_ID - PADDLE_LOCAL_RANK");
        job.assert_done([0, 1].map(|rank| launch(&job, &node(rank), &script)));
    });
}

#[test]
#[ignore = "needs a launcher"]
fn launcher_open_mpi() {
    let (job, mpirun) = (Job::new(4), "mpirun.openmpi --allow-run-as-root --oversubscribe -n 4");
    // Stands in for ssh, and starts the other node's daemon here.
    std::fs::write(job.path("shell"), "#!/bin/sh\nshift; exec sh -c \"$*\"").unwrap();
    std::fs::set_permissions(job.path("shell"), PermissionsExt::from_mode(0o700)).unwrap();
    let remote = format!("--mca plm_rsh_agent {}", job.path("shell").display());
    Network::new().run(|| {
        job.assert_done([launch(&job, mpirun, "")]);
        let nodes = format!("{mpirun} {remote} --host localhost:2,127.0.0.3:2 -x MASTER_ADDR=localhost");
        job.assert_done([launch(
            &job,
            &nodes,
            &on_nodes("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_RANK / 2"),
        )]);
    });
}

#[test]
#[ignore = "needs a launcher"]
fn launcher_mpich() {
    let job = Job::new(4);
    for (option, rank) in [("", "PMI_RANK"), ("-pmi-port", "PMI_ID")] {
        let mpiexec = format!("mpiexec.mpich -launcher fork -n 4 {option}");
        Network::new().run(|| {
            job.assert_done([launch(&job, &mpiexec, "")]);
            let nodes = format!("{mpiexec} -hosts 127.0.0.2:3,127.0.0.3:1");
            let script = on_nodes("MPI_LOCALNRANKS", &format!("{rank} - MPI_LOCALRANKID"));
            job.assert_done([launch(&job, &nodes, &script)]);
        });
    }
}

/// gVisor imitates parts of /proc, and its ranks must still count as one host.
#[test]
#[ignore = "needs a launcher"]
fn launcher_gvisor() {
    let job = Job::new(2);
    let ranks = r#"export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500
        RANK=1 "$@" --engine shm & RANK=0 "$@" --engine shm; wait $!"#;
    let sandbox = format!(
        "runsc --root {} --network none --ignore-cgroups do --force-overlay=false",
        job.path("runsc").display()
    );
    job.assert_done([launch(&job, &sandbox, ranks)]);
}

/// Ends when dropped.
struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs a launcher"]
fn launcher_srun() {
    let job = Job::new(4);
    let folder = job.path("").display().to_string();
    // The nodes' names resolve without a name server. Nothing outside the namespace can reach them, so
    // they need no authentication.
    let settings = format!(
        "ClusterName=test\nSlurmctldHost=localhost\nSlurmUser=root\nAuthType=auth/none\nCredType=cred/none\n\
         ProctrackType=proctrack/pgid\nMpiDefault=none\nSlurmdParameters=config_overrides\n\
         SlurmctldDebug=fatal\nSlurmdDebug=fatal\nStateSaveLocation={folder}state\nSlurmdSpoolDir={folder}%n\n\
         SlurmctldPidFile={folder}controller.pid\nSlurmdPidFile={folder}%n.pid\n\
         NodeName=127.0.0.[2-3] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7002-7003] CPUs=4\n\
         PartitionName=all Nodes=ALL Default=YES\n"
    );
    std::fs::write(job.path("slurm.conf"), settings).unwrap();
    Network::new().run(|| {
        let _daemons = ["slurmctld -D", "slurmd -D -N 127.0.0.2", "slurmd -D -N 127.0.0.3"].map(|line| {
            let words: Vec<_> = line.split(' ').collect();
            Daemon(
                Command::new(words[0])
                    .args(&words[1..])
                    .env("SLURM_CONF", job.path("slurm.conf"))
                    .spawn()
                    .unwrap(),
            )
        });
        job.assert_done([launch(&job, "srun --nodes 1 --ntasks 4", "")]);
        job.assert_done([launch(
            &job,
            "srun --nodes 2 --ntasks 4",
            &on_nodes("SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID"),
        )]);
    });
}
