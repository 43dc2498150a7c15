//! Errors name each side's line, and the place where the ranks parted.

use std::sync::Barrier;
use std::time::Duration;

use ringops::{ErrorKind, Flag, Reduction, Registry, Result, Ring};

use super::{assert_fails, under_both_flags};

/// Makes the call, and gives its outcome with the words that name this line in a message.
macro_rules! located {
    ($call:expr) => {
        ($call, format!("at {}:{}", file!(), line!()))
    };
}

fn sum(ring: &Ring<'_>) -> (Result<()>, String) {
    located!(ring.all_reduce(&mut [1.0_f32], Reduction::Sum))
}

fn other_sum(ring: &Ring<'_>) -> (Result<()>, String) {
    located!(ring.all_reduce(&mut [2.0_f32], Reduction::Sum))
}

/// Asserts that each rank's error has every rank's line.
#[track_caller]
fn assert_all_have_all_lines(outcomes: Vec<(Result<()>, String)>, kind: ErrorKind) {
    let lines = Vec::from_iter(outcomes.iter().map(|(_, line)| line.as_str()));
    outcomes.iter().for_each(|(outcome, _)| assert_fails(outcome.clone(), kind, &lines));
}

#[test]
fn a_mismatch_has_the_line_of_every_kind_of_call() {
    for kind in 0..4 {
        let outcomes = under_both_flags(2, |options| {
            let runtime = options.start().unwrap();
            let group = runtime.new_group(&[0, 1]).unwrap();
            group.register(0);
            let (ring, tensor) = (group.ring(), runtime.upload(&[1_i32, 2]).unwrap());
            let op = Registry::builtin().create(&ringops::OpDesc::new("c_allreduce_sum")).unwrap();
            match (runtime.rank(), kind) {
                (0, 3) => located!(ring.send(&[1_u8], 1)),
                (0, _) => sum(&ring),
                (_, 0) => located!(ring.gather(&[1_u8], &mut [0_u8; 0], 0)),
                (_, 1) => located!(group.all_reduce(tensor, Reduction::Sum).unwrap().wait().map(drop)),
                (_, 2) => located!(op.call(&runtime).in_place(&mut [1_i64]).run().map(drop)),
                _ => located!(ring.recv(&mut [0_u8; 2], 0)),
            }
        });
        assert_all_have_all_lines(outcomes, ErrorKind::Mismatch);
    }
}

#[test]
fn a_deadlock_has_each_ranks_line() {
    let outcomes = under_both_flags(3, |options| {
        let runtime = options.single_threaded().start().unwrap();
        let ring = runtime.world().unwrap();
        match runtime.rank() {
            0 => sum(&ring),
            1 => located!(runtime.create_ring(1, &[0, 1])),
            _ => located!(runtime.finish()),
        }
    });
    assert_fails(outcomes[0].0.clone(), ErrorKind::Deadlock, &["on ring 0 of ranks 0, 1, 2 at"]);
    assert_all_have_all_lines(outcomes, ErrorKind::Deadlock);
}

#[test]
fn the_parting_is_found_behind_an_intended_one_and_any_number_of_matches() {
    for (before, after) in [(1, 0), (254, 1), (255, 300), (2000, 5000)] {
        for ending in [ErrorKind::Mismatch, ErrorKind::Timeout, ErrorKind::PeerLost] {
            let over = Barrier::new(3);
            let outcomes = under_both_flags(3, |options| {
                let runtime = options.start().unwrap();
                let (ring, is_odd) = (runtime.world().unwrap(), runtime.rank() == 2);
                #[expect(clippy::if_same_then_else, reason = "the lines differ")]
                if runtime.rank() == 0 {
                    ring.barrier().unwrap();
                } else {
                    ring.barrier().unwrap();
                }
                (0..before).for_each(|_| sum(&ring).0.unwrap());
                let (_, line) = if is_odd { other_sum(&ring) } else { sum(&ring) };
                (0..after).for_each(|_| sum(&ring).0.unwrap());
                if ending == ErrorKind::Timeout {
                    ring.set_timeout(Duration::from_millis(100));
                }
                let outcome = match ending {
                    _ if !is_odd => Some(sum(&ring).0),
                    ErrorKind::Mismatch => Some(ring.barrier()),
                    _ => None,
                };
                (ending != ErrorKind::PeerLost).then(|| over.wait());
                (outcome, line)
            });
            let parting = format!(
                "in call {} on ring 0, which matched though it came from different lines:\n    \
                 ranks 0, 1 were {}\n    rank 2 was {}",
                before + 2,
                outcomes[0].1,
                outcomes[2].1
            );
            for outcome in outcomes.into_iter().filter_map(|(outcome, _)| outcome) {
                assert_fails(outcome, ending, &["in call 1 on ring 0, ranks came from branches", &parting]);
            }
        }
    }
}

#[test]
fn the_strict_check_refuses_only_collectives_from_different_lines() {
    let outcomes = under_both_flags(2, |options| {
        let runtime = options.start().unwrap();
        let (ring, is_first) = (runtime.world().unwrap(), runtime.rank() == 0);
        let call = if is_first { sum } else { other_sum };
        call(&ring).0.unwrap();
        runtime.set_flag(Flag::StrictCheck, true);
        (0..600).for_each(|_| sum(&ring).0.unwrap());
        if is_first { ring.send(&[1_u8], 1) } else { ring.recv(&mut [0_u8], 0) }.unwrap();
        call(&ring)
    });
    assert_fails(outcomes[0].0.clone(), ErrorKind::Mismatch, &["ranks disagree on the line on ring 0"]);
    assert_all_have_all_lines(outcomes, ErrorKind::Mismatch);
}

#[test]
fn all_members_word_a_mismatch_alike() {
    let messages = under_both_flags(3, |options| {
        let runtime = options.start().unwrap();
        let fail = |_| {
            let group = runtime.new_group(&[0, 1, 2]).unwrap();
            let mut data = vec![1_i32; 4 + runtime.rank()];
            group.ring().all_reduce(&mut data, Reduction::Sum).unwrap_err().to_string()
        };
        Vec::from_iter((0..20).map(fail))
    });
    assert!(messages.chunks(3).all(|job| job[0] == job[1] && job[0] == job[2]), "{messages:#?}");
}
