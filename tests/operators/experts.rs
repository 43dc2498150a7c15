use ringops::{DType, ErrorKind, OpDesc, Place, Result, Runtime, Tensor};

use crate::blocks::{Case, ring_sizes};
use crate::on_each_device;
use crate::support::*;

/// The rows that one rank has for another's expert.
type Counts = fn(usize, usize, usize) -> usize;

const RAGGED: Counts = |from, to, expert| (4.0 * noise(7 * from + to, expert)) as usize;
const NONE: Counts = |_, _, _| 0;
const ALL_TO_THE_FIRST: Counts = |from, to, expert| if to + expert == 0 { from + 2 } else { 0 };

fn route(runtime: &Runtime, name: &str, x: &Tensor, local: &[i64], global: &[i64]) -> Result<Tensor> {
    let [local, global] = [local, global].map(|counts| Tensor::from_slice(counts, &[counts.len()]).unwrap());
    let inputs = [("X", x), ("local_count", &local), ("global_count", &global)];
    run_op(runtime, &OpDesc::new(name), &inputs, ["Out"]).map(|[out]| out)
}

fn check_round_trip(runtime: &Runtime, case: Case, experts: usize, counts: Counts) {
    let (rank, entries) = (runtime.rank(), runtime.size() * experts);
    let sent = |from: usize, entry: usize| counts(from, entry / experts, entry % experts);
    let local: Vec<_> = (0..entries).map(|entry| sent(rank, entry) as i64).collect();
    let global: Vec<_> =
        (0..entries).map(|entry| counts(entry / experts, rank, entry % experts) as i64).collect();
    let mut sources = Vec::new();
    for entry in rank * experts..(rank + 1) * experts {
        for from in 0..runtime.size() {
            let first: usize = (0..entry).map(|earlier| sent(from, earlier)).sum();
            sources.extend((first..first + sent(from, entry)).map(|row| (from, row)));
        }
    }
    let x = case.input(rank, local.iter().sum::<i64>() as usize);
    let scattered = route(runtime, "global_scatter", &x, &local, &global).unwrap();
    assert_same(&scattered, &case.rows_from(sources.len(), |row| sources[row]));
    assert_same(&route(runtime, "global_gather", &scattered, &local, &global).unwrap(), &x);
}

on_each_device! {
    #[vendor]
    fn rows_reach_their_experts_and_come_back(place) {
        for &size in ring_sizes(place) {
            on_ranks(place, size, |runtime| {
                for case in Case::all(place) {
                    check_round_trip(runtime, case, 3, RAGGED);
                }
                for counts in [NONE, ALL_TO_THE_FIRST] {
                    check_round_trip(runtime, Case { dtype: DType::F32, width: 4 }, 2, counts);
                }
            });
        }
    }
}

#[test]
fn there_can_be_more_experts_than_one_exchange_holds() {
    on_ranks(Place::Cpu, 3, |runtime| {
        check_round_trip(runtime, Case { dtype: DType::I32, width: 2 }, 600, RAGGED);
    });
}

#[test]
fn bad_counts_are_refused() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let x = Tensor::zeros(DType::F32, &[4, 2]).unwrap();
        for name in ["global_scatter", "global_gather"] {
            let error =
                |x, local: &[i64], global: &[i64]| route(runtime, name, x, local, global).unwrap_err();
            assert_mentions(error(&x, &[1, -1], &[1, 1]), &["local_count[1] is -1"]);
            assert_mentions(error(&x, &[3, 3], &[3, 3]), &["adds up to 6", "4 rows"]);
            assert_mentions(error(&x, &[i64::MAX; 2], &[i64::MAX; 2]), &["4 rows"]);
            assert_mentions(error(&x, &[1, 1], &[2, 2]), &["own experts"]);
            assert_mentions(error(&x, &[1, 1, 1], &[1, 1, 1]), &["3 entries", "2 ranks"]);
            assert_mentions(error(&x, &[], &[]), &["0 entries"]);
            assert_mentions(error(&x, &[1, 1], &[1; 4]), &["int64[2]", "int64[4]"]);
            let flat = Tensor::zeros(DType::F32, &[4]).unwrap();
            assert_mentions(error(&flat, &[1, 1], &[1, 1]), &["matrix"]);
        }
    });
}

#[test]
fn ranks_whose_counts_disagree_are_both_told() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let global = [[1, 0], [1, 1]][runtime.rank()];
        let x = Tensor::zeros(DType::F32, &[2, 3]).unwrap();
        let error = route(runtime, "global_scatter", &x, &[1, 1], &global).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    });
}
