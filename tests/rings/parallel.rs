use ringops::{DType, ParallelContext, ParallelStrategy, Place, Runtime, Tensor};

use crate::calls::gathered;
use crate::on_each_device;
use crate::support::*;

/// A context of all ranks, with its rings made.
pub fn context(runtime: &Runtime, nrings: u32) -> ParallelContext<'_> {
    let mut strategy = ParallelStrategy::new(runtime.size(), runtime.rank());
    strategy.nrings = nrings;
    let context = ParallelContext::new(runtime, strategy, runtime.place()).unwrap();
    context.init().unwrap();
    context
}

on_each_device! {
    #[vendor]
    fn gradients_are_summed_on_either_stream_and_parameters_broadcast(place) {
        on_bare_ranks(place, 2, |runtime| {
            let context = context(runtime, 2);
            assert_eq!(runtime.context_manager().has("1"), runtime.flag(UNIFIED));
            assert_eq!(context.device_context(1).unwrap().place(), place);
            let data = |rank, bucket| tensor(DType::F32, &[5, 601], |index| small(2 * bucket + rank, index));
            let own = |bucket| runtime.upload(&data(runtime.rank(), bucket)).unwrap();
            let tasks = [(0, false), (1, false), (0, true), (0, false)].into_iter().enumerate().map(|(bucket, (ring_id, on_calc))| {
                let gradients = own(bucket);
                context.wait_compute(ring_id).unwrap();
                context.all_reduce_by_stream(gradients, ring_id, on_calc).unwrap()
            });
            let tasks: Vec<_> = tasks.collect();
            (0..2).for_each(|ring_id| context.wait_comm(ring_id).unwrap());
            context.synchronize_compute().unwrap();
            for (bucket, task) in tasks.into_iter().enumerate() {
                assert!(task.is_done().unwrap());
                let sum = tensor(DType::F32, &[5, 601], |index| small(2 * bucket, index) + small(2 * bucket + 1, index));
                assert_same(&runtime.download(&task.wait().unwrap()).unwrap(), &sum);
            }
            let parameters = context.broadcast(own(9), 1).unwrap().join_calc_stream().unwrap();
            assert_same(&runtime.download(&parameters).unwrap(), &data(0, 9));
        });
    }
}

#[test]
fn endpoints_tell_disjoint_contexts_apart() {
    on_bare_ranks(Place::Cpu, 4, |runtime| {
        let (rank, members) = (runtime.rank(), [[2, 0], [3, 1]][runtime.rank() % 2]);
        let mut strategy = ParallelStrategy::new(2, 1 - rank / 2);
        strategy.trainer_endpoints = members.map(|member| format!("trainer-{member}")).to_vec();
        let context = ParallelContext::new(runtime, strategy, Place::Cpu).unwrap();
        for _ in 0..2 {
            context.init_with_ring_id(6).unwrap();
            assert_eq!(gathered(&runtime.ring(6).unwrap(), rank), members);
        }
        assert_mentions(context.wait_comm(0).unwrap_err(), &["ring 0 does not exist"]);
    });
}

#[test]
fn bad_strategies_places_and_rings_are_refused() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let error = |change: fn(&mut ParallelStrategy), place| {
            let mut strategy = ParallelStrategy::new(2, runtime.rank());
            change(&mut strategy);
            ParallelContext::new(runtime, strategy, place).and_then(|context| context.init()).unwrap_err()
        };
        assert_mentions(error(|_| (), Place::Cuda(0)), &["on cpu cannot use cuda:0"]);
        assert_mentions(error(|strategy| strategy.local_rank = 2, Place::Cpu), &["no position 2"]);
        assert_mentions(error(|strategy| strategy.nranks = 3, Place::Cpu), &["a ring of 3"]);
        assert_mentions(error(|strategy| strategy.nrings = 0, Place::Cpu), &["no rings"]);
        assert_mentions(error(|strategy| strategy.local_rank ^= 1, Place::Cpu), &["ring 0 already exists"]);
        let lone = error(|strategy| strategy.trainer_endpoints.push("a".into()), Place::Cpu);
        assert_mentions(lone, &["1 endpoints for 2 ranks"]);
        let data = Tensor::zeros(DType::F32, &[1]).unwrap();
        assert_mentions(context(runtime, 1).broadcast(data, 1).err().unwrap(), &["ring 1 does not exist"]);
    });
}
