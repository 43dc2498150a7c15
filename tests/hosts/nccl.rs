//! NCCL between pretended hosts, whose ranks share one GPU.

use ringops::{ErrorKind, Place, Reduction, Runtime, RuntimeOptions};

use crate::puppets::{await_cue, say};
use crate::rig::*;
use crate::support::TIMEOUT;
use crate::support::hosts::Cluster;

fn sum_and_disagree(runtime: &Runtime) {
    let mut data = [1.0 + runtime.rank() as f32, 10.0 * runtime.rank() as f32];
    runtime.world().unwrap().all_reduce(&mut data[..], Reduction::Sum).unwrap();
    runtime.finish().unwrap();
    say(data);
    say(sum(runtime, 0, 8 + runtime.rank() / 3).err());
    await_cue();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_ranks_on_two_hosts_sum_and_name_a_mismatch() {
    let on_gpu = |options: RuntimeOptions| options.place(Place::Cuda(0));
    let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(EVEN), on_gpu, TIMEOUT, sum_and_disagree)
    else {
        return;
    };
    for rank in 0..4 {
        assert_eq!(puppets.hear::<[f32; 2]>(rank), [10.0, 60.0]);
        assert_failure(
            &puppets.hear(rank),
            ErrorKind::Mismatch,
            &["the count", "rank 3 is in all_reduce(sum) of 9"],
        );
    }
}
