//! A device and an engine that another crate registers.

use ringops::{DType, ErrorKind, OpDesc, Place, Reduction, Registry, Runtime, RuntimeOptions};

use crate::calls::gathered;
use crate::families::{assert_all_same, run_all};
use crate::parallel::context;
use crate::support::vendor::device::Usage;
use crate::support::vendor::{Fabric, NAME, PLACE, Queue, register};
use crate::support::*;

/// No test here has a call fail on it, which would defer the frees of those that run beside it.
const SECOND: Place = Place::Custom(NAME, 1);

fn usage(runtime: &Runtime) -> Usage {
    runtime.device_context().stream().native::<Queue>().unwrap().usage()
}

#[test]
fn the_five_families_give_what_the_cpu_gives() {
    let fabric = Fabric::default();
    on_threads(3, |options| {
        let [on_cpu, on_device] = [Place::Cpu, PLACE].map(|place| {
            let runtime = with_flag(register(options.clone(), &fabric), true).place(place).start().unwrap();
            runtime.context_manager().create_comm_context(runtime.store(), "0", runtime.rank(), 3).unwrap();
            run_all(&runtime, DType::F64, 301)
        });
        assert_all_same(&on_device, &on_cpu);
    });
}

#[test]
fn its_memory_is_closed_to_the_host_and_all_given_back() {
    on_ranks(SECOND, 1, |runtime| {
        let x = runtime.upload(&[1.5_f32; 3][..]).unwrap();
        assert_eq!((x.place(), usage(runtime).bytes_held), (SECOND, 12));
        assert_mentions(x.as_slice::<f32>().unwrap_err(), &["sim:1"]);
        let op = Registry::builtin().create(&OpDesc::new("c_allreduce_sum")).unwrap();
        assert_mentions(op.call(runtime).in_place(&mut [1_i32][..]).run().unwrap_err(), &["cpu", "sim:1"]);
        let (group, on_host) = (runtime.new_group(&[0]).unwrap(), runtime.download(&x).unwrap());
        assert_mentions(group.all_reduce(on_host, Reduction::Sum).err().unwrap(), &["cpu", "sim:1"]);
        drop(x);
        assert_eq!(usage(runtime).bytes_held, 0);
    });
}

#[test]
fn an_unused_context_takes_only_two_events_and_they_are_pooled() {
    on_bare_ranks(PLACE, 2, |runtime| {
        let (manager, before) = (runtime.context_manager(), usage(runtime));
        for round in 0..20 {
            let keys = ["a", "b", "c"].map(|name| format!("{name}{round}"));
            for key in &keys {
                manager.create_comm_context(runtime.store(), key, runtime.rank(), 2).unwrap();
            }
            assert_eq!(usage(runtime), Usage { events: before.events + 6, ..before });
            assert!(keys.iter().all(|key| manager.release(key)));
        }
    });
}

#[test]
fn a_used_ring_takes_one_stream_and_no_more_events_as_it_goes_on() {
    on_bare_ranks(PLACE, 2, |runtime| {
        let (context, mut data) = (context(runtime, 1), runtime.upload(&[0_i32][..]).unwrap());
        for _ in 0..100 {
            data = context.broadcast(data, 0).unwrap().wait().unwrap();
            context.wait_comm(0).unwrap();
        }
        let Usage { streams, events, .. } = usage(runtime);
        assert!(streams == 2 && events < 8, "{streams} streams, {events} events");
    });
}

#[test]
fn an_event_serves_again_until_its_stream_gets_more_work() {
    on_bare_ranks(SECOND, 2, |runtime| {
        let (group, rank) = (runtime.new_group(&[0, 1]).unwrap(), runtime.rank() as i32);
        let mut data = runtime.upload(&[rank, 5 - rank][..]).unwrap();
        group.ring().all_reduce(&mut data, Reduction::Max).unwrap();
        let before = usage(runtime).records;
        (0..10).for_each(|_| group.ring().all_reduce(&mut data, Reduction::Sum).unwrap());
        assert_eq!(usage(runtime).records - before, 10);
        assert_eq!(runtime.download(&data).unwrap().as_slice::<i32>().unwrap(), [1024, 5120]);
    });
}

#[test]
fn set_device_id_chooses_where_later_rings_are_made() {
    on_bare_ranks(PLACE, 2, |runtime| {
        let (manager, second) = (runtime.context_manager(), Place::Custom(NAME, 1));
        assert_mentions(manager.set_device_id(2).unwrap_err(), &["no accelerator 2"]);
        for (index, place) in [(0, PLACE), (1, second)] {
            manager.set_device_id(index).unwrap();
            runtime.create_ring(index, &[0, 1]).unwrap();
            let ring = runtime.ring(index).unwrap();
            assert_eq!((runtime.place(), ring.stream().place()), (place, place));
            assert_eq!(gathered(&ring, runtime.rank()), [0, 1]);
        }
        let error =
            run_in_place(runtime, &OpDesc::new("c_allreduce_sum"), &tensor(DType::I32, &[1], |_| 1.0), &[]);
        assert_mentions(error.unwrap_err(), &["sim:0", "sim:1"]);
        manager.set_device_id(0).unwrap();
        assert_eq!(gathered(&runtime.ring(0).unwrap(), runtime.rank()), [0, 1]);
    });
}

#[test]
fn its_engine_is_aborted_when_a_peer_leaves() {
    on_ranks(PLACE, 2, |runtime| {
        if runtime.rank() == 0 {
            let error = runtime.world().unwrap().all_reduce(&mut [1_i32][..], Reduction::Sum).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            assert_mentions(error, &["rank 1"]);
        }
    });
}

#[test]
fn unregistered_devices_and_engines_are_named() {
    let error = |change: fn(RuntimeOptions) -> RuntimeOptions| {
        let options = register(RuntimeOptions::local_job(1).unwrap().remove(0), &Fabric::default());
        change(options).start().err().unwrap()
    };
    assert_mentions(error(|options| options.place(Place::Custom("npu", 0))), &["no device", "`npu`"]);
    assert_mentions(error(|options| options.place(PLACE).engine("hccl")), &["no engine `hccl`", NAME]);
    assert_mentions(error(|options| options.place(PLACE).engine("shm")), &["does not run on sim:0"]);
}
