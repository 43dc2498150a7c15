//! Lines, partings and `ringops status` between hosts.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Barrier;

use ringops::{ErrorKind, Reduction, Runtime};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::puppets::{await_cue, say, send_signal, wait_until};
use crate::rig::*;
use crate::support::hosts::Cluster;
use crate::support::{TIMEOUT, assert_mentions, on_threads};

fn status_command(pid: u32) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringops"));
    command.args(["status", "--pid", &pid.to_string()]);
    command
}

/// The first status of which `holds` is true.
fn status_once(pid: u32, holds: impl Fn(&Value) -> bool) -> Value {
    let mut status = Value::Null;
    wait_until(|| {
        let output = status_command(pid).arg("--json").output().unwrap();
        status = serde_json::from_slice(&output.stdout).unwrap_or_default();
        holds(&status)
    });
    status
}

#[test]
fn a_parting_on_another_host_is_found() {
    let outcomes = Cluster::pretend(UNEVEN).run(|options| {
        let runtime = start(mute(options));
        let ring = runtime.world().unwrap();
        let stray = line!() + 3;
        for step in 0..1200 {
            if (runtime.rank(), step) == (3, 100) {
                ring.all_reduce(&mut [1.0_f32], Reduction::Sum).unwrap();
            } else {
                ring.all_reduce(&mut [2.0_f32], Reduction::Sum).unwrap();
            }
        }
        (sum(&runtime, 0, 1 + runtime.rank() / 3).unwrap_err(), stray)
    });
    for (failure, stray) in outcomes {
        let parts = ["parted earlier, in call 101", &format!("rank 3 was at {}:{stray}", file!())];
        assert_failure(&failure, ErrorKind::Mismatch, &parts);
    }
}

/// Rank 3 stays out of the second call until it gets a cue.
fn with_a_late_rank(runtime: &Runtime) {
    sum(runtime, 0, 7).unwrap();
    if runtime.rank() == 3 {
        await_cue();
    }
    say(sum(runtime, 0, 8).is_ok());
    await_cue();
}

#[test]
fn status_sees_a_late_rank_and_a_stopped_one_on_another_host() {
    let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(EVEN), mute, TIMEOUT, with_a_late_rank)
    else {
        return;
    };
    let status = status_once(puppets.pid(1), |status| {
        status["waiting"] == json!([0, 1, 2]) && status["ranks"][3]["state"] == "running"
    });
    assert_eq!((&status["waiting_for"], &status["ranks"][3]["pid"]), (&json!([3]), &json!(puppets.pid(3))));
    assert_mentions(
        &status["ranks"][2]["waits"][0]["call"],
        &["of 8 float32 on ring 0 of ranks 0, 1, 2, 3 at tests/"],
    );

    send_signal(puppets.pid(3), Signal::STOP);
    let status = status_once(puppets.pid(0), |status| status["ranks"][3]["state"] == "stopped");
    assert_mentions(
        &status["ranks"][3]["last_call"]["call"],
        &["last finished all_reduce(sum) of 7", "at tests/"],
    );
    send_signal(puppets.pid(3), Signal::CONT);
    puppets.cue([3]);
    assert!((0..4).all(|rank| puppets.hear::<bool>(rank)));
    status_once(puppets.pid(2), |status| status["verdict"] == "no rank is held up");
}

#[test]
fn status_folds_a_chain_of_ranks() {
    assert_chain_is_folded(12);
}

#[test]
#[ignore = "starts 256 threads"]
fn slow_status_folds_a_chain_of_256_ranks() {
    assert_chain_is_folded(256);
}

/// Each rank waits for the one before it. They are threads of a process that is in no other job.
fn assert_chain_is_folded(size: usize) {
    let last = size - 1;
    crate::support::processes::run(1, false, |_| {
        let asked = Barrier::new(2);
        let late = |runtime: Runtime| {
            let (ring, rank) = (runtime.world().unwrap(), runtime.rank());
            if rank == 0 {
                asked.wait();
            } else {
                ring.recv(&mut [0_u8], rank - 1).unwrap();
            }
            (rank < last).then(|| ring.send(&[1_u8], rank + 1).unwrap());
            runtime.finish().unwrap();
        };
        std::thread::scope(|scope| {
            scope.spawn(|| on_threads(size, |options| late(start(mute(options)))));
            let is_chain = |status: &Value| status["waiting_for"] == Value::from_iter(0..last);
            let status = status_once(std::process::id(), |status| {
                is_chain(status) && status["holding_up"] == json!([0])
            });
            let text =
                String::from_utf8(status_command(std::process::id()).output().unwrap().stdout).unwrap();
            asked.wait();
            assert_mentions(
                &status["verdict"],
                &[&format!("ranks 1-{last} have waited"), "for rank 0, which is busy"],
            );
            assert_mentions(&text, &[" wait alike; rank ", &format!("of ranks 0-{last}")]);
            assert!(text.lines().count() < 12 && text.len() < 2000, "{text}");
        });
    });
}

#[test]
#[ignore = "needs root"]
fn root_another_user_cannot_read_a_status() {
    const NOBODY: u32 = 65534;
    let Some((_cluster, puppets)) = launch(|| Cluster::pretend(EVEN), mute, TIMEOUT, with_a_late_rank) else {
        return;
    };
    status_once(puppets.pid(0), |status| status["waiting_for"] == json!([3]));
    // That user may have no way into the build's folder.
    let copy = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    // Were it written here, a process that another test is starting could keep it open, and so from being run.
    assert!(
        Command::new("install").arg(env!("CARGO_BIN_EXE_ringops")).arg(&copy).status().unwrap().success()
    );
    let ask = |arguments: &[&str]| {
        Command::new(&copy).arg("status").args(arguments).uid(NOBODY).gid(NOBODY).output().unwrap()
    };
    let refused = ask(&["--pid", &puppets.pid(0).to_string()]);
    assert_eq!((refused.status.code(), &refused.stdout[..]), (Some(1), &b""[..]));
    assert_mentions(
        String::from_utf8_lossy(&refused.stderr),
        &["cannot look at process", "Permission denied"],
    );
    assert_eq!(ask(&[]).stdout, b"you have no job on this host\n");
}
