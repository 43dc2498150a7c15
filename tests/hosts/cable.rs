//! Two hosts, with the test in the middle of their link.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use ringops::ErrorKind;

use crate::rig::*;
use crate::support::hosts::Cluster;

/// The end that leads to rank 1. While it is locked, nothing from rank 0 gets through.
type Plug = Arc<Mutex<Option<TcpStream>>>;

fn two_hosts_and_a_cable() -> (Cluster, Plug) {
    let (mut cluster, plug) = (Cluster::pretend(&[0, 1]), Plug::default());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let master = std::mem::replace(&mut cluster.sites[1].master, listener.local_addr().unwrap());
    let far_end = Arc::clone(&plug);
    thread::spawn(move || {
        // Rank 1 calls again if rank 0 is not there yet.
        let connect = |far: TcpStream| Some((far, TcpStream::connect(master).ok()?));
        let (far, near) = listener.incoming().flatten().find_map(connect).unwrap();
        *far_end.lock().unwrap() = far.try_clone().ok();
        thread::scope(|scope| {
            scope.spawn(|| (io::copy(&mut &far, &mut &near), near.shutdown(Shutdown::Write)));
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = (&near).read(&mut bytes) {
                let _ = far_end.lock().unwrap().as_ref().unwrap().write_all(&bytes[..length]);
            }
            let _ = far.shutdown(Shutdown::Write);
        });
    });
    (cluster, plug)
}

/// Rank 0 finishes a call and enters the next, while rank 1 still lacks it in the first.
#[test]
fn late_news_is_not_taken_for_a_cycle() {
    let ((cluster, plug), held) = (two_hosts_and_a_cable(), Barrier::new(2));
    cluster.run(|options| {
        let runtime = start(mute(options));
        sum(&runtime, 0, 1).unwrap();
        thread::scope(|scope| {
            if runtime.rank() == 1 {
                scope.spawn(|| {
                    let _holding = plug.lock().unwrap();
                    held.wait();
                    thread::sleep(Duration::from_secs(1));
                });
            } else {
                held.wait();
            }
            (2..4).for_each(|count| sum(&runtime, 0, count).unwrap());
        });
    });
}

#[test]
fn a_link_that_closes_loses_its_ranks() {
    let ((cluster, plug), steps) = (two_hosts_and_a_cable(), Barrier::new(2));
    cluster.run(|options| {
        let runtime = start(mute(options));
        steps.wait();
        let outcome = (runtime.rank() == 1).then(|| {
            plug.lock().unwrap().as_ref().unwrap().shutdown(Shutdown::Both).unwrap();
            sum(&runtime, 0, 8)
        });
        steps.wait();
        let parts = ["rank 0 was lost", "the link to the host of rank 0 closed"];
        outcome.inspect(|outcome| assert_failure(outcome.as_ref().unwrap_err(), ErrorKind::PeerLost, &parts));
    });
}

/// Stray bytes land between frames and inside them, as those of a replaced relay can.
#[test]
fn damaged_frames_are_sent_again() {
    let (cluster, plug) = two_hosts_and_a_cable();
    cluster.run(|options| {
        let runtime = start(mute(options));
        let (rank, store) = (runtime.rank(), runtime.store());
        for round in 0..12_usize {
            let value = Vec::from_iter((0..round * 50_001).map(|index| (index % 251 + round) as u8));
            if rank == 0 {
                store.set(&format!("key {round}"), &value).unwrap();
            }
            for _ in 0..5 {
                plug.lock().unwrap().as_ref().unwrap().write_all(&[round as u8, 99, 0, 255]).unwrap();
                thread::sleep(Duration::from_millis(1));
            }
            sum(&runtime, 0, round).unwrap();
            runtime.finish().unwrap();
            assert!(store.get(&format!("key {round}"), Duration::ZERO).unwrap() == Some(value));
        }
        assert_failure(&sum(&runtime, 0, 8 + rank).unwrap_err(), ErrorKind::Mismatch, &["the count"]);
    });
}
