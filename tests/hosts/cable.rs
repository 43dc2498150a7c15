//! Two hosts, with the test in the middle of their link.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use ringops::{Error, ErrorKind, Result};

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

fn rank_1_after(damage: fn(&TcpStream) -> io::Result<()>) -> Error {
    let ((cluster, plug), steps) = (two_hosts_and_a_cable(), Barrier::new(2));
    let mut outcomes = cluster.run(|options| -> Result<()> {
        let runtime = start(mute(options));
        steps.wait();
        let outcome = if runtime.rank() == 1 {
            damage(plug.lock().unwrap().as_ref().unwrap()).unwrap();
            sum(&runtime, 0, 8)
        } else {
            Ok(())
        };
        steps.wait();
        outcome
    });
    outcomes.remove(1).unwrap_err()
}

#[test]
fn a_link_that_closes_or_carries_nonsense_loses_its_ranks() {
    let closed = rank_1_after(|plug| plug.shutdown(Shutdown::Both));
    assert_failure(
        &closed,
        ErrorKind::PeerLost,
        &["rank 0 was lost", "the link to the host of rank 0 closed"],
    );
    let too_long = rank_1_after(|mut plug| plug.write_all(&[0xff; 64]));
    let unknown = rank_1_after(|mut plug| plug.write_all(&[1, 0, 0, 0, 99]));
    for failure in [too_long, unknown] {
        assert_failure(&failure, ErrorKind::PeerLost, &["rank 0 was lost", "makes no sense"]);
    }
}
