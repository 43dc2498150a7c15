//! The store, rings and the end of a job, when nothing goes wrong.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use ringops::{ErrorKind, Runtime};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::*;
use crate::support::hosts::Cluster;
use crate::support::{TIMEOUT, assert_mentions, with_flag};

fn wait_for_value(runtime: &Runtime, key: &str, value: &[u8]) {
    let start = Instant::now();
    while runtime.store().get(key, TIMEOUT).unwrap().as_deref() != Some(value) {
        assert!(start.elapsed() < TIMEOUT, "{key} never got its value");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn every_rank_reads_what_any_rank_sets() {
    let value = |rank: usize| Vec::from_iter((0..rank * 300_001).map(|index| (index % 251 + rank) as u8));
    Cluster::pretend(INTERLEAVED).run(|options| {
        let runtime = mute(options).start().unwrap();
        runtime.store().set(&format!("größe {}", runtime.rank()), &value(runtime.rank())).unwrap();
        (0..runtime.size()).for_each(|rank| wait_for_value(&runtime, &format!("größe {rank}"), &value(rank)));
    });
}

#[test]
fn all_hosts_keep_the_same_value_of_a_key_and_a_later_one_replaces_it() {
    let kept = Cluster::pretend(INTERLEAVED).run(|options| {
        let runtime = mute(options).start().unwrap();
        let (rank, store) = (runtime.rank() as u8, runtime.store());
        (0..500_u16).for_each(|round| store.set(&format!("key {}", round % 50), &[rank]).unwrap());
        runtime.finish().unwrap();
        let kept =
            Vec::from_iter((0..50).map(|key| store.get(&format!("key {key}"), Duration::ZERO).unwrap()));
        if rank < 5 {
            wait_for_value(&runtime, "countdown", &[rank + 1]);
        }
        store.set("countdown", &[rank]).unwrap();
        wait_for_value(&runtime, "countdown", &[0]);
        kept
    });
    assert!(kept[0].iter().all(Option::is_some));
    assert!(kept.iter().all(|values| *values == kept[0]), "{kept:?}");
}

#[test]
fn the_store_reuses_the_room_of_refused_replaced_and_removed_values_on_every_host() {
    const MIB: usize = 1 << 20;
    Cluster::pretend(&[0, 1]).run(|options| {
        let runtime = mute(options).start().unwrap();
        let (rank, store) = (runtime.rank(), runtime.store());
        if rank == 0 {
            store.set("large", &vec![1; 33 * MIB]).unwrap();
            assert_mentions(store.set("refused", &vec![2; 33 * MIB]).unwrap_err(), &["store is full"]);
        }
        // These would fill the rest three times over.
        for round in 0..12_u8 {
            let value = vec![round; 4 * MIB + usize::from(round)];
            let keys = ["replaced".to_owned(), format!("removed {round}")];
            if rank == usize::from(round % 2) {
                keys.iter().for_each(|key| store.set(key, &value).unwrap());
            }
            runtime.finish().unwrap();
            assert!(keys.iter().all(|key| store.get(key, Duration::ZERO).unwrap().as_ref() == Some(&value)));
            runtime.finish().unwrap();
            if rank == usize::from(round % 2) {
                store.remove(&keys[1]).unwrap();
            }
            runtime.finish().unwrap();
            assert_eq!(store.get(&keys[1], Duration::ZERO).unwrap(), None);
        }
        assert_eq!(store.get("large", Duration::ZERO).unwrap().map(|value| value.len()), Some(33 * MIB));
    });
}

#[test]
fn a_value_is_read_whole_while_other_ranks_replace_it() {
    Cluster::pretend(&[0, 0, 0, 1]).run(|options| {
        let runtime = mute(options).start().unwrap();
        for round in 0..2000 {
            let (key, byte) = (format!("key {}", round % 3), (round * 4 + runtime.rank()) as u8);
            runtime.store().set(&key, &vec![byte; 1 + 9 * usize::from(byte)]).unwrap();
            let value = runtime.store().get(&key, Duration::ZERO).unwrap().unwrap();
            assert_eq!(value, vec![value[0]; 1 + 9 * usize::from(value[0])]);
        }
        runtime.finish().unwrap();
    });
}

#[test]
fn rings_are_made_used_and_made_again_in_any_layout() {
    for (layout, unified) in [(EVEN, true), (UNEVEN, false), (INTERLEAVED, true), (INTERLEAVED, false)] {
        Cluster::pretend(layout).run(|options| {
            let runtime = start(mute(with_flag(options, unified)));
            let (rank, size) = (runtime.rank(), runtime.size());
            for stride in [1, 2, 2, size] {
                let members = Vec::from_iter((rank % stride..size).step_by(stride).rev());
                runtime.create_ring(1, &members).unwrap();
                assert_eq!(runtime.ring(1).unwrap().members(), members);
                (0..5).for_each(|count| sum(&runtime, 1, count).unwrap());
                runtime.destroy_ring(1);
            }
            // A member that closes a ring straight after its first call has still made that call.
            for _ in 0..30 {
                runtime.create_ring(1, &Vec::from_iter(0..size)).and_then(|()| sum(&runtime, 1, 1)).unwrap();
                runtime.destroy_ring(1);
            }
            // More transfers than a lane holds, each with a signature of its own.
            let (world, sent) = (runtime.world().unwrap(), [0_u8; 700]);
            for round in 0..7 {
                let mut received = Vec::from_iter((0..100).map(|index| vec![0_u8; 100 * round + index]));
                let mut exchange = world.exchange();
                for buffer in &mut received {
                    exchange.send(&sent[..buffer.len()], (rank + 1) % size).unwrap();
                    exchange.recv(&mut buffer[..], (rank + size - 1) % size).unwrap();
                }
                exchange.run().unwrap();
            }
            runtime.finish().unwrap();
        });
    }
}

#[test]
#[ignore = "starts 1,024 threads"]
fn slow_the_largest_job_makes_a_ring_and_names_a_mismatch() {
    let open_files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files }).unwrap();
    let (members, over) = (Vec::from_iter((15..1024).step_by(16)), Barrier::new(1024));
    let failures = Cluster::pretend(&Vec::from_iter((0..1024).map(|rank| rank / 128))).run(|options| {
        let runtime = mute(options).start().unwrap();
        let disagree = || {
            runtime.create_ring(1, &members)?;
            sum(&runtime, 1, 8)?;
            sum(&runtime, 1, 8 + runtime.rank() / 1023)
        };
        let failure = members.contains(&runtime.rank()).then(disagree);
        over.wait();
        failure
    });
    for failure in failures.into_iter().flatten() {
        assert_failure(&failure.unwrap_err(), ErrorKind::Mismatch, &["rank 1023 is in all_reduce(sum) of 9"]);
    }
}

#[test]
fn a_ring_is_made_after_the_first_ranks_have_left() {
    let leaving = Barrier::new(4);
    Cluster::pretend(EVEN).run(|options| {
        let runtime = mute(options).start().unwrap();
        leaving.wait();
        if runtime.rank() % 2 == 1 {
            thread::sleep(Duration::from_millis(300));
            runtime.create_ring(1, &[1, 3]).unwrap();
            (0..20).for_each(|count| sum(&runtime, 1, count).unwrap());
        }
    });
}
