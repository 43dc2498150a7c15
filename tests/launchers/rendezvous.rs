//! Ranks are sorted into hosts, and the hosts are linked.

use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use ringops::Reduction;
use ringops::internal::Launched;

use crate::rig::{Rank, allow_many_files, assert_linked, by_hand, free_port, tap, variables, with_port};
use crate::support::{TIMEOUT, with_flag};

#[test]
fn hosts_are_numbered_by_their_first_ranks_and_linked_in_pairs() {
    for hosts in [&[0, 0][..], &[0, 1], &[0, 0, 0, 1], &[0, 1, 0, 1], &[0, 1, 2, 1, 3, 4, 2, 0]] {
        let (port, size) = (free_port(), hosts.len());
        let start = |rank: usize| {
            Rank::start(&format!("{} RINGOPS_HOST={}", by_hand(rank, size, port), 9 - hosts[rank]))
        };
        // Rank 0 comes last.
        let ranks: Vec<_> = (0..size).rev().map(start).collect();
        assert_linked(&ranks.into_iter().rev().map(Rank::met).collect::<Vec<_>>(), hosts);
    }
}

#[test]
fn ranks_that_meet_at_an_address_can_start_one_runtime_after_another() {
    let port = free_port();
    let be_rank = |rank| {
        let options = Launched::new(&variables(&by_hand(rank, 3, port))).unwrap().options();
        for unified in [true, false, true] {
            let runtime = with_flag(options.clone(), unified).start().unwrap();
            let mut values = [1 << rank, 10 * rank as i32];
            runtime.world().unwrap().all_reduce(&mut values[..], Reduction::Sum).unwrap();
            assert_eq!(values, [7, 30]);
        }
    };
    thread::scope(|scope| (0..3).for_each(|rank| drop(scope.spawn(move || be_rank(rank)))));
}

#[test]
fn a_job_on_one_machine_leaves_its_port_alone() {
    let held = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = held.local_addr().unwrap().port();
    for changes in [["LOCAL_WORLD_SIZE=2"; 2], ["", ""], ["MASTER_ADDR=localhost", ""]] {
        let ranks = [0, 1].map(|rank| Rank::start(&format!("{} {}", by_hand(rank, 2, port), changes[rank])));
        assert_linked(&ranks.map(Rank::met), &[0, 0]);
    }
    held.set_nonblocking(true).unwrap();
    assert!(held.accept().is_err());
}

#[test]
fn the_port_is_closed_once_the_ranks_have_met() {
    let port = free_port();
    let _met = [0, 1].map(|rank| Rank::start(&with_port(rank, 2, port))).map(Rank::met);
    // A process that another test is starting holds a copy of every socket for a moment.
    let start = Instant::now();
    while TcpStream::connect(("127.0.0.1", port)).is_ok() {
        assert!(start.elapsed() < TIMEOUT);
    }
}

/// Prints the time and the traffic that docs/performance.md reports.
#[test]
#[ignore = "slow on a busy machine, and needs 4,096 open files"]
fn slow_1024_ranks_meet_with_little_traffic_each() {
    allow_many_files();
    let (size, per_host, port) = (1024, 32, free_port());
    let settings = [
        ("the ringops release", "0.1.0"),
        ("the build of ringops, whose shared layout differs", "0123456789abcdef"),
        ("the rank count", "1024"),
        ("the engine", "gloo"),
        ("FLAGS_dynamic_static_unified_comm", "true"),
        ("FLAGS_deterministic_reduce", "false"),
    ]
    .map(|(name, value)| (name.to_owned(), value.to_owned()));
    // The last host's first rank, which is told the most, and its last.
    let taps = [size - per_host, size - 1].map(|rank| (rank, tap(port)));
    let start = Instant::now();
    let start_rank = |rank: usize| {
        let port = taps.iter().find(|(tapped, _)| *tapped == rank).map_or(port, |(_, (port, _))| *port);
        let environment =
            format!("{} RINGOPS_TOKEN=x RINGOPS_HOST={}", by_hand(rank, size, port), rank / per_host);
        let (launched, settings) = (Launched::new(&variables(&environment)).unwrap(), settings.clone());
        Rank(thread::spawn(move || launched.meet(&settings, TIMEOUT)))
    };
    let ranks: Vec<_> = (0..size).map(start_rank).collect();
    let ranks: Vec<_> = ranks.into_iter().map(Rank::met).collect();
    println!("{size} ranks on {} hosts met in {:.2?}", size / per_host, start.elapsed());
    assert_linked(&ranks, &(0..size).map(|rank| rank / per_host).collect::<Vec<_>>());
    drop(ranks);
    for (rank, (_, traffic)) in taps {
        let [sent, received] = traffic.join().unwrap().map(|bytes| bytes.len());
        println!("rank {rank} sent {sent} bytes to rank 0, and received {received}");
        assert!(sent < 512 && received < 2048);
    }
}
