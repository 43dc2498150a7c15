//! The waits between the calc stream and a ring's comm stream.

use ringops::{Executor, Plan, PlanOptions, Tensor};

use crate::on_each_device;
use crate::support::sketch::sketch;
use crate::support::{assert_same, is_gpu, on_ranks};

fn square(side: usize, element: impl Fn(usize, usize) -> usize) -> Tensor {
    let values: Vec<_> = (0..side * side).map(|index| element(index / side, index % side) as f32).collect();
    Tensor::from_slice(&values, &[side, side]).unwrap()
}

/// Rotates the columns of `x` by a matrix product each, then sums `late` on the comm stream.
fn delayed_sum(rotations: usize, states_waits: bool) -> String {
    let rotation = |step: usize| format!("h{} = matmul_v2 h{} Y:rotate\n", (step + 1) % 2, step % 2);
    let wait = |name| if states_waits { name } else { "" };
    format!(
        "h0 = assign x
         {}
         late = assign h{}
         {}
         sum = c_allreduce_sum late use_calc_stream=false
         {}
         twice = scale sum scale=2",
        (0..rotations).map(rotation).collect::<String>(),
        rotations % 2,
        wait("c_wait_compute"),
        wait("c_wait_comm"),
    )
}

on_each_device! {
    // On a GPU the host is tens of milliseconds ahead of both streams. Without the first wait, a rank
    // would send the last round's `late`; without the second, the faster rank would scale the last
    // round's `sum`.
    #[vendor]
    fn the_plan_inserts_the_waits_that_a_program_omits(place) {
        let (side, rotations) = if is_gpu(place) { (2048, [60, 180]) } else { (32, [3, 7]) };
        on_ranks(place, 2, |runtime| {
            let rank = runtime.rank();
            for (states_waits, optimize) in [(true, true), (false, true), (false, false)] {
                let program = sketch(&delayed_sum(rotations[rank], states_waits));
                let plan = Plan::with_options(runtime, &program, &["twice"], PlanOptions::default().optimize(optimize));
                let mut executor = Executor::new(plan.unwrap());
                executor.feed("rotate", &square(side, |row, column| usize::from(column == (row + 1) % side))).unwrap();
                for round in 0..3 {
                    let x = |rank: usize, row: usize, column: usize| (3 * row + 7 * column + 13 * rank + 29 * round) % 251;
                    executor.feed("x", &square(side, |row, column| x(rank, row, column))).unwrap();
                    executor.run().unwrap();
                    let late = |rank: usize, row, column| x(rank, row, (column + side - rotations[rank]) % side);
                    let expected = square(side, |row, column| 2 * (late(0, row, column) + late(1, row, column)));
                    assert_same(&executor.fetch("twice").unwrap(), &expected);
                }
            }
        });
    }
}
