//! The five families, run by name on data whose float sums depend on their order.

use ringops::{DType, OpDesc, Runtime, Tensor};

use crate::support::*;

/// The results of all five on ring 0.
pub fn run_all(runtime: &Runtime, dtype: DType, width: usize) -> Vec<Tensor> {
    let x = tensor(dtype, &[runtime.size(), width], |index| 4.0 * noise(runtime.rank(), index) - 2.0);
    let mut results = Vec::new();
    for name in ["c_allreduce_sum", "c_allreduce_prod", "c_allgather", "alltoall", "barrier"] {
        results.extend(run_op(runtime, &OpDesc::new(name), &[("X", &x)], ["Out"]).unwrap());
    }
    let labels = tensor(DType::I64, &[9], |index| noise(99, index) * 50.0 * runtime.size() as f64);
    let sample = OpDesc::new("class_center_sample").attr("num_classes", 50).attr("num_samples", 6);
    let (sample, outputs) = (sample.attr("fix_seed", true), ["RemappedLabel", "SampledLocalClassCenter"]);
    results.extend(run_op(runtime, &sample, &[("Label", &labels)], outputs).unwrap());
    results
}

#[track_caller]
pub fn assert_all_same(got: &[Tensor], expected: &[Tensor]) {
    assert_eq!(got.len(), expected.len());
    got.iter().zip(expected).for_each(|(got, expected)| assert_same(got, expected));
}
