//! `ringops run` as a rank that is started by hand, and as one host's launcher.

use std::process::{Child, Command};

use crate::rig::{Job, RINGOPS, Rank, by_hand, finish, free_port, spawn, variables};
use crate::support::assert_mentions;

fn assert_fail(processes: impl IntoIterator<Item = Child>, status: i32, expected: &str) {
    for output in finish(processes) {
        assert_mentions(String::from_utf8_lossy(&output.stderr), &[expected]);
        assert_eq!(output.status.code(), Some(status));
    }
}

fn node(nproc: usize, rank: usize, port: u16) -> String {
    format!("--nproc {nproc} --nnodes 2 --node-rank {rank} --master 127.0.0.1:{port}")
}

#[test]
fn ranks_that_are_started_by_hand_run_a_program() {
    let (job, port) = (Job::new(3), free_port());
    job.assert_done([0, 1, 2].map(|rank| job.start(&by_hand(rank, 3, port), "")));
}

#[test]
fn each_node_starts_its_share() {
    let (job, port) = (Job::new(4), free_port());
    job.assert_done([1, 0].map(|rank| job.start("RINGOPS_TOKEN=secret", &node(2, rank, port))));
}

#[test]
fn nproc_makes_a_job_of_its_own_under_another_launcher() {
    let job = Job::new(2);
    let outer =
        format!("PADDLE_TRAINER_ID=5 PADDLE_TRAINERS_NUM=8 RINGOPS_MASTER=nonsense {}", by_hand(5, 8, 7));
    job.assert_done([job.start(&outer, "--nproc 2")]);
}

#[test]
fn nodes_that_start_different_counts_are_told() {
    let (job, port) = (Job::new(4), free_port());
    let nodes = [job.start("", &node(1, 0, port)), job.start("", &node(2, 1, port))];
    assert_fail(nodes, 1, "ranks disagree on the rank count: rank 0 has 2");
}

#[test]
fn rank_0_takes_more_ranks_than_its_soft_limit_on_files() {
    let (job, port) = (Job::new(1), free_port());
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -Sn 16; exec "$@""#, "sh", RINGOPS]).args(job.arguments());
    let mut first = spawn(limited.envs(variables(&by_hand(0, 32, port))));
    let others: Vec<_> = (1..32).map(|rank| Rank::start(&by_hand(rank, 32, port))).collect();
    others.into_iter().for_each(|rank| assert_eq!(rank.met().hosts, [0; 32]));
    first.kill().and_then(|()| first.wait()).unwrap();
}

#[test]
fn options_for_several_hosts_are_checked() {
    let job = Job::new(1);
    let cases = [
        ("--nproc 2 --nnodes 2 --node-rank 0", "--master"),
        ("--nproc 2 --master 127.0.0.1:7", "--nnodes"),
        ("--nnodes 2 --node-rank 0 --master 127.0.0.1:7", "--nproc"),
        ("--nproc 2 --nnodes 2 --node-rank 2 --master 127.0.0.1:7", "allows 0 to 1"),
        ("--nproc 2 --nnodes 0 --node-rank 0 --master 127.0.0.1:7", "--nnodes"),
        ("--nproc 2 --nnodes 513 --node-rank 0 --master 127.0.0.1:7", "at most 1024 ranks"),
        ("--nproc 2 --nnodes 2 --node-rank 0 --master 127.0.0.1", "expected HOST:PORT"),
    ];
    cases.into_iter().for_each(|(options, expected)| assert_fail([job.start("", options)], 2, expected));
}

#[test]
fn doctor_shows_the_launcher_but_not_the_token() {
    let environment = format!("{} LOCAL_RANK=0 RINGOPS_TOKEN=hunter2", by_hand(1, 2, 7));
    let output =
        Command::new(RINGOPS).arg("doctor").env_clear().envs(variables(&environment)).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_mentions(
        &text,
        &["rank 1 of 2, local rank 0, started by hand; ranks meet at 127.0.0.1:7, with a token"],
    );
    assert!(!text.contains("hunter2"));
}
