//! The verifier and the executor agree on generated jobs.

use ringops::{ErrorKind, Place, PlanOptions, Tensor};

use crate::generator::{Dice, Generated};
use crate::support::{assert_same, values, vendor};

/// The reference sums in rank order, as shared memory does. The simulated device rounds less often.
#[track_caller]
fn assert_matches(place: Place, got: &Tensor, expected: &Tensor) {
    let close = |(got, expected): (f64, f64)| (got - expected).abs() <= 1e-5 * expected;
    if place == Place::Cpu
        || got.spec() != expected.spec()
        || !values(got).into_iter().zip(values(expected)).all(close)
    {
        assert_same(got, expected);
    }
}

fn assert_runs_match_one_process(place: Place, seeds: std::ops::Range<usize>) {
    for seed in seeds {
        let generated = Generated::new(seed);
        let (job, expected) = (generated.job(), generated.expected());
        println!("seed {seed}{}", job.listing());
        assert_eq!(job.check().unwrap().undecided().count(), 0);
        for optimize in [true, false] {
            let options = PlanOptions::default().optimize(optimize).spare_cores(seed % 4 < 2);
            for (results, expected) in job.run_with(place, seed % 2 == 0, options).into_iter().zip(&expected)
            {
                let results = results.unwrap();
                expected.iter().for_each(|(name, expected)| assert_matches(place, &results[name], expected));
            }
        }
    }
}

#[test]
fn valid_jobs_are_accepted_and_give_the_same_bits_optimised_or_plain() {
    assert_runs_match_one_process(Place::Cpu, 0..80);
}

#[test]
fn valid_jobs_run_on_a_device_with_streams() {
    assert_runs_match_one_process(vendor::PLACE, 80..100);
}

#[test]
#[ignore = "takes minutes"]
fn slow_valid_jobs_by_the_thousand() {
    assert_runs_match_one_process(Place::Cpu, 100..2100);
}

#[test]
fn a_mutant_runs_to_its_end_if_accepted_and_never_hangs_if_not() {
    let mut verdicts = Vec::new();
    for seed in 10_000..10_040 {
        let (generated, mut dice) = (Generated::new(seed), Dice::new(seed + (1 << 20)));
        for round in 0..5 {
            let job = generated.mutant(&mut dice);
            let fault = job.check().err();
            let failures: Vec<_> = job.run(round % 2 == 0).into_iter().filter_map(Result::err).collect();
            let as_foretold = match fault.as_ref().map(|fault| fault.kind()) {
                None => failures.is_empty(),
                // An engine may buffer a small send, which breaks some cycles.
                Some(ErrorKind::Deadlock) => true,
                Some(_) => !failures.is_empty(),
            };
            let hung = failures.iter().any(|failure| failure.kind() == ErrorKind::Timeout);
            assert!(as_foretold && !hung, "seed {seed}: {fault:?}, then {failures:?}{}", job.listing());
            verdicts.push(fault.map(|fault| fault.kind()));
        }
    }
    for verdict in [None, Some(ErrorKind::Mismatch), Some(ErrorKind::Deadlock), Some(ErrorKind::Invalid)] {
        let count = verdicts.iter().filter(|&&other| other == verdict).count();
        assert!(count >= 5, "only {count} mutants got the verdict {verdict:?}");
    }
}
