//! Ranks that live but do not come.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use ringops::{ErrorKind, Place, Reduction, Result, Ring, RuntimeOptions};
use rustix::process::Signal;

use crate::puppets::{Puppets, await_cue, say, send_signal};
use crate::support::{TIMEOUT, vendor, with_flag};
use crate::{assert_fails, under_both_flags};

const DEADLINE: Duration = Duration::from_secs(2);

/// After one all-reduce, the last rank is busy until all others have failed in `call`.
fn assert_last_rank_is_late(place: Place, size: usize, call: fn(&Ring<'_>) -> Result<()>, parts: &[&str]) {
    let (all_have_failed, fabric) = (Barrier::new(size), vendor::Fabric::default());
    let outcomes = under_both_flags(size, |options| {
        let runtime = vendor::register(options, &fabric).place(place).timeout(DEADLINE).start().unwrap();
        let ring = runtime.world().unwrap();
        ring.all_reduce(&mut [0.5_f32; 3][..], Reduction::Min).unwrap();
        let outcome = (runtime.rank() + 1 < size).then(|| call(&ring));
        all_have_failed.wait();
        outcome.unwrap_or_else(|| ring.barrier())
    });
    outcomes.into_iter().for_each(|outcome| assert_fails(outcome, ErrorKind::Timeout, parts));
}

#[test]
fn a_slow_rank_is_named_with_its_last_call() {
    let parts = [
        "timed out after 2s",
        "waits for rank 2 in broadcast of 1 uint8 with root 0 on ring 0",
        "rank 2 is busy or stopped; it last finished all_reduce(min) of 3 float32 on ring 0",
    ];
    thread::scope(|scope| {
        for place in [Place::Cpu, vendor::PLACE] {
            scope.spawn(move || {
                assert_last_rank_is_late(place, 3, |ring| ring.broadcast(&mut [1_u8][..], 0), &parts)
            });
        }
    });
}

#[test]
fn a_chain_of_waits_is_followed_to_its_end() {
    let parts = ["rank 3 waits for rank 4 in recv of 1 uint8", "rank 4 is busy or stopped"];
    assert_last_rank_is_late(Place::Cpu, 5, |ring| ring.recv(&mut [0_u8][..], ring.rank() + 1), &parts);
}

/// With few cores, they nap for longer than a timeout would otherwise watch for signs of life.
#[test]
#[ignore = "starts 200 threads"]
fn slow_a_chain_is_followed_through_ranks_that_nap_for_long() {
    let call = |ring: &Ring<'_>| ring.recv(&mut [0_u8][..], (ring.rank() + 1).max(196));
    assert_last_rank_is_late(Place::Cpu, 200, call, &["rank 199 is busy or stopped"]);
}

#[test]
fn a_rank_that_never_starts_is_named() {
    for rank in 0..2 {
        // A job for each, since a process that another test is starting may still hold rank 0's socket.
        let options = RuntimeOptions::local_job(2).unwrap().into_iter().nth(rank).unwrap();
        let absent = format!("waits for rank {} to start the job", 1 - rank);
        let outcome = options.timeout(Duration::from_millis(50)).start();
        assert_fails(outcome, ErrorKind::Timeout, &[&absent, "has not started"]);
    }
}

#[test]
fn time_that_a_job_spends_suspended_does_not_count() {
    let rank = |options: RuntimeOptions| {
        let runtime = options.timeout(DEADLINE).start().unwrap();
        let ring = runtime.world().unwrap();
        say(());
        if runtime.rank() == 1 {
            await_cue();
        }
        say(ring.barrier());
    };
    let Some(mut ranks) = Puppets::spawn(2, false, rank) else { return };
    let pause = || thread::sleep(Duration::from_millis(50));
    ranks.cue(0..2);
    (0..2).for_each(|rank| ranks.hear(rank));
    pause();
    (0..2).for_each(|rank| send_signal(ranks.pid(rank), Signal::STOP));
    thread::sleep(DEADLINE + DEADLINE / 10);
    (0..2).for_each(|rank| send_signal(ranks.pid(rank), Signal::CONT));
    pause();
    ranks.cue([1]);
    (0..2).for_each(|rank| ranks.hear::<Result<()>>(rank).unwrap());
}

#[test]
fn a_chain_of_waits_leads_to_a_rank_that_stopped_inside_its_call() {
    for unified in [true, false] {
        let rank = move |options: RuntimeOptions| {
            let timeout = if options.rank() == 0 { DEADLINE } else { TIMEOUT };
            let runtime = with_flag(options, unified).timeout(timeout).start().unwrap();
            let (ring, mut data) = (runtime.world().unwrap(), vec![0_u8; 16 << 20]);
            say(());
            await_cue();
            say(match runtime.rank() {
                2 => ring.send(&data[..], 1),
                rank => ring.recv(&mut data[..], rank + 1),
            });
        };
        let Some(mut ranks) = Puppets::spawn(3, false, rank) else { continue };
        ranks.cue(0..3);
        (0..3).for_each(|rank| ranks.hear(rank));
        ranks.cue([2]);
        thread::sleep(Duration::from_millis(200));
        send_signal(ranks.pid(2), Signal::STOP);
        ranks.cue([1, 0]);
        let parts = ["rank 0 waits for rank 1", "rank 2 is busy or stopped"];
        assert_fails(ranks.hear::<Result<()>>(0), ErrorKind::Timeout, &parts);
    }
}
