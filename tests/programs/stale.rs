//! An operator that writes only part of its output must not show what the buffer held before.

use ringops::{Executor, Plan, PlanOptions};

use crate::on_each_device;
use crate::support::sketch::sketch;
use crate::support::{on_ranks, values};

/// Leaves buffers of the size of `z` free, and full of 4242. So does what follows `z`, for the next run.
fn around(statement: &str, rank: usize) -> String {
    let litter = "secret = fill_constant shape=[4] value=4242; more = assign secret
                  twice = elementwise_max secret Y:more; mean = reduce_mean twice";
    let values = [1, 2, 3, 4].map(|index| (10 * rank + index).to_string()).join(",");
    format!(
        "x = assign_value shape=[4] values=[{values}]; go = fill_constant shape=[1] dtype=bool value=0
         {litter}; {statement}; y = scale z; {litter}"
    )
}

on_each_device! {
    fn unwritten_elements_hold_no_other_variable(place) {
        let cases = [
            (
                ["partial_send x peer=1 num=2 id=1; z = assign x", "z = partial_recv out_shape=[4] num=2 id=1"],
                [[1.0, 2.0, 3.0, 4.0], [0.0, 0.0, 3.0, 4.0]],
            ),
            (["z = c_allreduce_sum x Cond:go; w = scale x"; 2], [[0.0; 4]; 2]),
            (["z = c_reduce_sum x; w = scale x"; 2], [[12.0, 14.0, 16.0, 18.0], [11.0, 12.0, 13.0, 14.0]]),
        ];
        on_ranks(place, 2, |runtime| {
            let rank = runtime.rank();
            for ((statements, expected), optimize) in cases.into_iter().flat_map(|case| [(case, true), (case, false)]) {
                let (program, options) = (sketch(&around(statements[rank], rank)), PlanOptions::default().optimize(optimize));
                let mut executor = Executor::new(Plan::with_options(runtime, &program, &["y"], options).unwrap());
                for _ in 0..3 {
                    executor.run().unwrap();
                    assert_eq!(values(&executor.fetch("y").unwrap()), expected[rank], "{}", statements[rank]);
                }
            }
        });
    }
}
