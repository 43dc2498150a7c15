//! Ranks whose tensors have equally many elements in other shapes.

use ringops::operator::CallKind::{self, *};
use ringops::{DType, ErrorKind, Executor, Place, Plan, Reduction, Result, Runtime, Tensor};

use crate::support::sketch::sketch;
use crate::support::{assert_same, on_bare_ranks, on_ranks, tensor};
use crate::{assert_fails, on_each_device};

const CALLS: [CallKind; 9] =
    [AllReduce, Reduce, ReduceScatter, AllGather, Broadcast, Scatter, AllToAll, Gather, Send];

/// Makes a call on a new ring of all ranks, on blocks of the shape `dims`.
fn call(runtime: &Runtime, kind: CallKind, dims: &[usize]) -> Result<()> {
    runtime.destroy_ring(0);
    let ring = runtime.world()?;
    let zeros = |blocks| runtime.upload(&Tensor::zeros(DType::F32, &[&[blocks], dims].concat())?);
    let (mut block, mut whole) = (zeros(1)?, zeros(ring.size())?);
    match kind {
        AllReduce => ring.all_reduce(&mut block, Reduction::Sum),
        Reduce => ring.reduce(&mut block, Reduction::Sum, 0),
        ReduceScatter => ring.reduce_scatter(&whole, &mut block, Reduction::Sum),
        AllGather if ring.rank() == 0 => ring.all_gather(&mut whole),
        AllGather => ring.all_gather((&block, &mut whole)),
        Broadcast => ring.broadcast(&mut block, 0),
        Scatter => ring.scatter(&whole, &mut block, 0),
        AllToAll => ring.all_to_all(&zeros(ring.size())?, &mut whole),
        Gather => ring.gather(&block, &mut whole, 0),
        _ if ring.rank() == 0 => ring.recv(&mut block, 1),
        _ => ring.send(&block, 0),
    }
}

fn transposes_are_refused(runtime: &Runtime) {
    for (kind, long) in CALLS.into_iter().flat_map(|kind| [(kind, 3), (kind, 30_001)]) {
        let outcome = call(runtime, kind, &[[2, long], [long, 2]][runtime.rank()]);
        // Between hosts, a transfer's shape is compared by its receiver.
        if runtime.rank() == 0 || !matches!(kind, Send | Gather) || outcome.is_err() {
            assert_fails(outcome, ErrorKind::Mismatch, &["on the shape", &format!(", {long}]"), ", 2]"]);
        }
    }
    runtime.destroy_ring(0);
}

fn merged_axes_agree(runtime: &Runtime) {
    let pairs: [[&[usize]; 2]; 3] = [[&[24], &[2, 3, 4]], [&[2, 1, 12], &[1, 2, 12]], [&[6, 4], &[2, 3, 4]]];
    for (kind, pair) in CALLS.into_iter().flat_map(|kind| pairs.map(|pair| (kind, pair))) {
        call(runtime, kind, pair[runtime.rank()]).unwrap();
    }
}

on_each_device! {
    #[vendor]
    fn every_call_compares_shapes(place) {
        on_bare_ranks(place, 2, |runtime| {
            merged_axes_agree(runtime);
            transposes_are_refused(runtime);
        });
    }

    #[vendor]
    fn a_flat_rank_hears_that_two_others_disagree(place) {
        on_bare_ranks(place, 3, |runtime| {
            let dims: [&[usize]; 3] = [&[6], &[2, 3], &[3, 2]];
            assert_fails(call(runtime, AllReduce, dims[runtime.rank()]), ErrorKind::Mismatch, &["[2, 3]", "[3, 2]"]);
        });
    }
}

#[cfg(feature = "gloo")]
#[test]
fn shapes_are_compared_between_hosts() {
    use crate::support::hosts::Cluster;

    Cluster::pretend(&[0, 1]).run(|options| {
        let runtime = options.start().unwrap();
        merged_axes_agree(&runtime);
        transposes_are_refused(&runtime);
    });
    Cluster::pretend(&[0, 0, 1, 1]).run(|options| {
        let runtime = options.start().unwrap();
        let dims: [&[usize]; 4] = [&[6], &[2, 3], &[6], &[3, 2]];
        for kind in [AllReduce, Reduce, ReduceScatter, Broadcast, Scatter] {
            assert_fails(call(&runtime, kind, dims[runtime.rank()]), ErrorKind::Mismatch, &[", 3]", ", 2]"]);
        }
    });
}

#[test]
fn a_plan_does_not_hide_a_shape_in_a_bucket() {
    for (second, is_right) in [("[3,2]", false), ("[6]", true)] {
        on_ranks(Place::Cpu, 2, |runtime| {
            let shape = ["[2,3]", second][runtime.rank()];
            let program = sketch(&format!(
                "a = fill_constant shape=[4] value=1.0; b = fill_constant shape={shape} value={}.0
                 c = c_allreduce_sum a; d = c_allreduce_sum b",
                runtime.rank() + 1
            ));
            let mut executor = Executor::new(Plan::new(runtime, &program, &["c", "d"]).unwrap());
            if !is_right {
                return assert_fails(executor.run(), ErrorKind::Mismatch, &["on the shape"]);
            }
            executor.run().unwrap();
            let sum = executor.fetch("d").unwrap();
            assert_same(&sum, &tensor(DType::F32, sum.dims(), |_| 3.0));
        });
    }
}
