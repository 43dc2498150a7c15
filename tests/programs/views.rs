//! The outputs of `coalesce_tensor` are views of one buffer.

use ringops::{DType, Executor, Plan, PlanOptions, Runtime};

use crate::job::Job;
use crate::on_each_device;
use crate::support::sketch::sketch;
use crate::support::{assert_mentions, on_ranks, tensor, values};

fn executors<'rt>(runtime: &'rt Runtime, program: &str, fetch: &[&str]) -> [Executor<'rt>; 2] {
    [true, false].map(|optimize| {
        let options = PlanOptions::default().optimize(optimize);
        Executor::new(Plan::with_options(runtime, &sketch(program), fetch, options).unwrap())
    })
}

fn fetched(executor: &Executor<'_>, name: &str) -> Vec<f64> {
    values(&executor.fetch(name).unwrap())
}

on_each_device! {
    fn a_call_on_the_buffer_reaches_its_views(place) {
        let program = "FusedOutput:fused Output:a Output:b = coalesce_tensor Input:x Input:y dtype=float32
                       a = scale x scale=2; b = scale y scale=3
                       fused = c_allreduce_sum fused use_calc_stream=false
                       after = scale b bias=1";
        on_ranks(place, 2, |runtime| {
            for mut executor in executors(runtime, program, &["a", "after", "fused"]) {
                for (round, rows) in [2, 2, 700, 1].into_iter().enumerate() {
                    let element = |rank: usize, index: usize| (index + 5 * rank + round) as f64;
                    for (name, dims) in [("x", [rows, 3]), ("y", [1, 5])] {
                        executor.feed(name, &tensor(DType::F32, &dims, |index| element(runtime.rank(), index))).unwrap();
                    }
                    executor.run().unwrap();
                    let sums = |count, factor: f64, bias: f64| -> Vec<_> {
                        (0..count).map(|index| factor * (element(0, index) + element(1, index)) + bias).collect()
                    };
                    assert_eq!(executor.fetch("a").unwrap().dims(), [rows, 3]);
                    assert_eq!(fetched(&executor, "a"), sums(3 * rows, 2.0, 0.0));
                    assert_eq!(fetched(&executor, "after"), sums(5, 3.0, 1.0));
                    assert_eq!(fetched(&executor, "fused"), [sums(3 * rows, 2.0, 0.0), sums(5, 3.0, 0.0)].concat());
                }
            }
        });
    }

    fn parameters_keep_their_values_in_a_padded_buffer(place) {
        let program = "parameter a float32 [3]; parameter b float32 [2]
            FusedOutput:fused Output:a Output:b = coalesce_tensor Input:a Input:b dtype=float32 copy_data=true align_size=16
            fused = scale fused scale=2";
        on_ranks(place, 1, |runtime| {
            for mut executor in executors(runtime, program, &["fused"]) {
                executor.feed("a", &[1.0_f32, 2.0, 3.0]).unwrap();
                executor.feed("b", &[4.0_f32, 5.0]).unwrap();
                (0..4).for_each(|_| executor.run().unwrap());
                executor.feed("b", &[6.0_f32, 7.0]).unwrap();
                executor.run().unwrap();
                assert_eq!(fetched(&executor, "fused"), [32.0, 64.0, 96.0, 0.0, 12.0, 14.0, 0.0, 0.0]);
                assert_eq!(fetched(&executor, "b"), [12.0, 14.0]);
            }
        });
    }

    fn a_view_that_cannot_be_written_in_place_stays_a_view(place) {
        let program = "x = assign_value shape=[2,2] values=[1,2,3,4]
            FusedOutput:fused Output:a Output:b = coalesce_tensor Input:x Input:x dtype=float32 set_constant=true constant=9
            a = elementwise_add a Y:x; a = transpose2 a axis=[1,0]";
        on_ranks(place, 1, |runtime| {
            for mut executor in executors(runtime, program, &["fused"]) {
                for _ in 0..4 {
                    executor.run().unwrap();
                    assert_eq!(fetched(&executor, "fused"), [10.0, 12.0, 11.0, 13.0, 9.0, 9.0, 9.0, 9.0]);
                }
            }
        });
    }
}

#[test]
fn a_view_cannot_change_its_size_or_hold_other_views() {
    let start =
        "x = fill_constant shape=[2]; FusedOutput:fused Output:a = coalesce_tensor Input:x dtype=float32";
    let cases = [
        ("a = fill_constant shape=[3]", "fused buffer"),
        ("FusedOutput:a Output:b = coalesce_tensor Input:x dtype=float32", "both a fused buffer and a view"),
    ];
    for (statement, cause) in cases {
        let mut outcomes = Job::of(&[format!("{start}; {statement}")]).run(true);
        assert_mentions(outcomes.remove(0).unwrap_err(), &[cause]);
    }
}
