//! A ring outlives the ranks that are not in it, even those that were their hosts' relays.

use std::time::Duration;

use ringops::{Error, ErrorKind, Reduction, Result, Runtime};
use rustix::process::Signal;

use crate::puppets::{Puppets, await_line, say, send_signal};
use crate::rig::*;
use crate::support::TIMEOUT;
use crate::support::hosts::Cluster;

/// They have a ring of their own. Ranks 0 and 2 start as the relays.
const MEMBERS: [usize; 2] = [1, 3];

/// Checks the data too if the engine moves any.
fn use_ring(runtime: &Runtime, ring_id: u32, moves_data: bool) -> Result<()> {
    let ring = runtime.ring(ring_id)?;
    (0..300_i32).try_for_each(|round| {
        let (own, mut block) = (ring.rank() as i32, [0]);
        let mut data = vec![round + 1000 * own; 1 + round as usize];
        ring.all_reduce(&mut data[..], Reduction::Sum)?;
        ring.scatter(&[round, round + 1][..], &mut block[..], round as usize % 2)?;
        assert!(!moves_data || (data[round as usize], block) == (2 * round + 1000, [round + own]));
        Ok(())
    })
}

/// Has `upset` act twice on ranks 0 and 2, each time while the members make calls. Then they make a new ring.
fn check_survival(engine: Setup, moves_data: bool, upset: fn(&mut Puppets, usize, usize)) {
    let body = |runtime: &Runtime| {
        if !MEMBERS.contains(&runtime.rank()) {
            if await_line() == "fail" {
                runtime.abort(&Error::new(ErrorKind::Io, "the disk is full"));
            }
            return;
        }
        runtime.create_ring(1, &MEMBERS).unwrap();
        for _ in 0..2 {
            say(());
            use_ring(runtime, 1, moves_data).unwrap();
            await_line();
            use_ring(runtime, 1, moves_data).unwrap();
        }
        runtime.create_ring(2, &[3, 1]).and_then(|()| use_ring(runtime, 2, moves_data)).unwrap();
        say(sum(runtime, 1, 8 + runtime.rank()).err());
        await_line();
    };
    let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(EVEN), engine, TIMEOUT, body) else {
        return;
    };
    for step in 0..2 {
        MEMBERS.into_iter().for_each(|rank| puppets.hear(rank));
        [0, 2].into_iter().for_each(|rank| upset(&mut puppets, rank, step));
        puppets.cue(MEMBERS);
    }
    // The ring has not even lost its checks.
    for rank in MEMBERS {
        assert_failure(&puppets.hear(rank), ErrorKind::Mismatch, &["of 9 float32", "of 11 float32"]);
    }
}

fn check_every_upset(engine: Setup, moves_data: bool) {
    check_survival(engine, moves_data, |puppets, rank, step| {
        if rank == 2 * step {
            send_signal(puppets.pid(rank), Signal::KILL);
        }
    });
    check_survival(engine, moves_data, |puppets, rank, step| {
        send_signal(puppets.pid(rank), [Signal::STOP, Signal::CONT][step]);
    });
    check_survival(engine, moves_data, |puppets, rank, step| {
        if rank == 2 * step {
            puppets.tell(rank, ["fail", "leave"][step]);
        }
    });
}

#[test]
fn a_ring_outlives_other_ranks_that_die_stop_fail_or_leave() {
    check_every_upset(mute, false);
}

#[test]
#[cfg(feature = "gloo")]
fn a_gloo_ring_outlives_other_ranks_that_die_stop_fail_or_leave() {
    check_every_upset(std::convert::identity, true);
}

/// Whichever rank is the relay is stopped again and again, at any point of its work.
#[test]
fn calls_and_the_store_stay_right_while_the_relay_changes_hands() {
    let body = |runtime: &Runtime| {
        let (rank, store) = (runtime.rank(), runtime.store());
        for round in 0..40_usize {
            store.set(&format!("{round}/{rank}"), &vec![(round + rank) as u8; 999 * round]).unwrap();
            (0..25).for_each(|count| sum(runtime, 0, round * 25 + count).unwrap());
            runtime.finish().unwrap();
            let value = store.get(&format!("{round}/{}", 3 - rank), Duration::ZERO).unwrap();
            assert!(value == Some(vec![(round + 3 - rank) as u8; 999 * round]));
        }
        say(());
        await_line();
    };
    let Some((_cluster, mut puppets)) = launch(|| Cluster::pretend(EVEN), mute, TIMEOUT, body) else {
        return;
    };
    for turn in 0..24 {
        let pid = puppets.pid([0, 2, 1, 3][turn % 4]);
        send_signal(pid, Signal::STOP);
        std::thread::sleep(Duration::from_millis(130));
        send_signal(pid, Signal::CONT);
        std::thread::sleep(Duration::from_millis(turn as u64));
    }
    (0..4).for_each(|rank| puppets.hear(rank));
}
