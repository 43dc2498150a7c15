//! The legacy table and the context manager are separate, and give the same bits.

use std::io::Read;
use std::thread;

use ringops::{DType, ErrorKind, OpDesc, Place, RuntimeOptions, Tensor};

use crate::calls::gathered;
use crate::families::{assert_all_same, run_all};
use crate::on_each_device;
use crate::support::*;

on_each_device! {
    #[vendor]
    fn a_ring_is_refused_on_the_other_path_and_both_give_the_same_bits(place) {
        on_ranks(place, if is_gpu(place) { 2 } else { 3 }, |runtime| {
            let unified = runtime.flag(UNIFIED);
            let run = || [(DType::BF16, 7), (DType::F32, 20_011)].map(|(dtype, width)| run_all(runtime, dtype, width));
            let first = run();
            assert_eq!((runtime.context_manager().has("0"), runtime.legacy_table().has(0)), (unified, !unified));

            runtime.set_flag(UNIFIED, !unified);
            let holder = if unified { "ring 0 is in the context manager" } else { "ring 0 is in the legacy table" };
            let flag = format!("FLAGS_dynamic_static_unified_comm is {}", !unified);
            let by_name = run_op(runtime, &OpDesc::new("barrier"), &[], []).err();
            for error in [runtime.ring(0).err(), runtime.world().err(), by_name].map(Option::unwrap) {
                assert_eq!(error.kind(), ErrorKind::Invalid);
                assert_mentions(error, &[holder, &flag]);
            }

            runtime.create_ring(0, &Vec::from_iter(0..runtime.size())).unwrap();
            run().iter().zip(&first).for_each(|(second, first)| assert_all_same(second, first));
        });
    }
}

#[test]
fn one_id_can_name_a_different_ring_on_each_path() {
    on_bare_ranks(Place::Cpu, 3, |runtime| {
        let rings = [(true, [2, 0, 1]), (false, [1, 2, 0])];
        for (unified, members) in rings {
            runtime.set_flag(UNIFIED, unified);
            runtime.create_ring(4, &members).unwrap();
        }
        for (unified, members) in rings {
            runtime.set_flag(UNIFIED, unified);
            assert_eq!(gathered(&runtime.ring(4).unwrap(), runtime.rank()), members);
        }
        runtime.destroy_ring(4);
        assert!(!runtime.legacy_table().has(4) && !runtime.context_manager().has("4"));
    });
}

#[test]
fn the_legacy_table_takes_an_id_that_the_caller_passes_round() {
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        runtime.set_flag(UNIFIED, false);
        let (table, rank) = (runtime.legacy_table(), runtime.rank());
        if rank == 1 {
            runtime.store().set("id", &table.unique_id(2).unwrap()).unwrap();
        }
        runtime.finish().unwrap();
        let id = runtime.store().get("id", TIMEOUT).unwrap().unwrap();
        assert_mentions(table.create_comm(&id[..9], 7, rank, 2).unwrap_err(), &["no ring's id"]);
        assert_mentions(table.create_comm(&id, 7, 2, 2).unwrap_err(), &["no position 2"]);
        table.create_comm(&id, 7, 1 - rank, 2).unwrap();
        assert_mentions(table.create_comm(&id, 7, rank, 2).unwrap_err(), &["already has ring 7"]);
        assert_eq!(gathered(&runtime.ring(7).unwrap(), rank), [1, 0]);
        assert!(table.release(7) && !table.release(7));
    });
}

#[test]
fn an_id_that_is_damaged_or_from_another_job_is_refused() {
    let start = || RuntimeOptions::local_job(1).unwrap().remove(0).start().unwrap();
    let (foreign, runtime) = (start().legacy_table().unique_id(1).unwrap(), start());
    // It lies where the other job's ring would.
    let zeros = Tensor::zeros_in(&runtime.shared_allocator(), DType::U8, &[1 << 20]).unwrap();
    let table = runtime.legacy_table();
    let own = table.unique_id(1).unwrap();
    let damaged = (0..own.len()).map(|index| {
        let mut id = own.clone();
        id[index] ^= 1;
        id
    });
    for id in damaged.chain([foreign]) {
        assert_mentions(table.create_comm(&id, 7, 0, 1).unwrap_err(), &["no ring's id in this job"]);
    }
    table.create_comm(&own, 7, 0, 1).unwrap();
    assert!(zeros.as_slice::<u8>().unwrap().iter().all(|&byte| byte == 0));
}

#[test]
fn the_debug_log_names_the_path_that_served_each_operator() {
    // In a process of its own, since a subscriber is global.
    processes::run(1, false, |options| {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        let guard =
            tracing::subscriber::set_default(subscriber.with_writer(std::sync::Mutex::new(writer)).finish());
        let log = thread::spawn(move || {
            let mut log = String::new();
            reader.read_to_string(&mut log).map(|_| log).unwrap()
        });
        let (runtime, x) = (options.start().unwrap(), tensor(DType::F32, &[2], |index| index as f64));
        let run = |name| run_op(&runtime, &OpDesc::new(name), &[("X", &x)], ["Out"]).unwrap();
        for (unified, name) in [(true, "c_allreduce_sum"), (false, "c_allgather")] {
            runtime.set_flag(UNIFIED, unified);
            runtime.create_ring(0, &[0]).unwrap();
            run(name);
        }
        runtime.new_group(&[0]).unwrap().register(0);
        run("alltoall");
        drop(guard);
        let lines = [
            "c_allreduce_sum: the context manager serves ring 0",
            "c_allgather: the legacy table serves ring 0",
            "alltoall: a process group serves ring 0",
        ];
        assert_mentions(log.join().unwrap(), &lines);
    });
}
