//! Every compute operator and gradient on edge values, against the results of real Paddle.
//! `tests/fixtures/make_edges.py` saves them.

use ringops::{DType, Executor, Plan, PlanOptions, Program, Tensor, load_tensors};

use crate::on_each_device;
use crate::support::{on_ranks, values};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/edges");

fn difference(got: &Tensor, expected: &Tensor) -> Option<String> {
    if got.spec() != expected.spec() {
        return Some(format!("{}, not {}", got.spec(), expected.spec()));
    }
    let is_exact = !matches!(got.dtype(), DType::F32 | DType::F64);
    if is_exact && got.view().as_bytes().unwrap() == expected.view().as_bytes().unwrap() {
        return None;
    }
    let agrees = |got: f64, expected: f64| {
        let is_near =
            !is_exact && expected.is_finite() && (got - expected).abs() <= 1e-5 * expected.abs() + 1e-6;
        got == expected || is_near || (got.is_nan() && expected.is_nan())
    };
    let pairs = values(got).into_iter().zip(values(expected)).enumerate();
    let wrong: Vec<_> = pairs.filter(|&(_, (got, expected))| !agrees(got, expected)).collect();
    // Doubles do not tell all int64s apart.
    (!wrong.is_empty() || got.dtype() == DType::I64).then(|| format!("(index, (got, expected)) {wrong:?}"))
}

on_each_device! {
    fn operators_give_what_paddle_gives(place) {
        let program = Program::load(format!("{FOLDER}/program.json")).unwrap();
        let [inputs, expected] = ["inputs", "expected"].map(|name| load_tensors(format!("{FOLDER}/{name}.npz")).unwrap());
        assert_eq!(program.default_fetch().len(), expected.len());
        on_ranks(place, 1, |runtime| {
            for optimize in [true, false] {
                let options = PlanOptions::default().optimize(optimize);
                let mut executor = Executor::new(Plan::with_options(runtime, &program, program.default_fetch(), options).unwrap());
                let needed: Vec<_> = executor.plan().inputs().map(str::to_owned).collect();
                // Later runs find old values in their buffers, and on a GPU may be replayed.
                for _ in 0..4 {
                    needed.iter().for_each(|name| executor.feed(name, &inputs[name]).unwrap());
                    executor.run().unwrap();
                    let differences = expected.iter().filter_map(|(name, expected)| {
                        Some(format!("{name}: {}\n", difference(&executor.fetch(name).unwrap(), expected)?))
                    });
                    let report: String = differences.collect();
                    assert!(report.is_empty(), "{report}");
                }
            }
        });
    }
}
