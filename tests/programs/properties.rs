//! The verifier and the executor agree on generated jobs.

use ringops::ErrorKind;

use crate::generator::{Dice, Generated};
use crate::support::assert_same;

#[test]
fn valid_jobs_are_accepted_and_match_one_process() {
    for seed in 0..120 {
        let generated = Generated::new(seed);
        let job = generated.job();
        println!("seed {seed}{}", job.listing());
        assert_eq!(job.check().unwrap().undecided().count(), 0);
        for (results, expected) in job.run(seed % 2 == 0).into_iter().zip(generated.expected()) {
            let results = results.unwrap();
            expected.iter().for_each(|(name, expected)| assert_same(&results[name], expected));
        }
    }
}

#[test]
fn a_mutant_runs_to_its_end_if_accepted_and_never_hangs_if_not() {
    let mut verdicts = Vec::new();
    for seed in 1000..1060 {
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
        assert!(count >= 10, "only {count} mutants got the verdict {verdict:?}");
    }
}
