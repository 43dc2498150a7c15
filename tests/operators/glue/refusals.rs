//! Attributes and shapes that the operators of training programs do not take.

use ringops::{DType, Executor, OpDesc, Place, Plan};

use crate::support::sketch::sketch;
use crate::support::{assert_mentions, on_ranks, run_op};

const INPUTS: &str =
    "x = fill_constant shape=[2,3,4]; v = fill_constant shape=[4]; r = fill_constant shape=[1]
                      n = fill_constant shape=[4] dtype=int32; m = fill_constant shape=[4,3]
                      l = fill_constant shape=[4] dtype=int64 value=3";

#[rustfmt::skip]
const CASES: [(&str, &str); 36] = [
    ("y = reshape2 x shape=[5,-1]", "cannot reshape float32[2, 3, 4] to [5, -1]"),
    ("y = reshape2 x shape=[-1,-1]", "cannot reshape"),
    ("y = reshape2 x shape=[0,0,0,0]", "cannot reshape"),
    ("y = reshape2 x shape=[1,1,1,1,1,1,1,1,1,24]", "lists 10 axes"),
    ("y = transpose2 x axis=[0,0,1]", "must name each axis"),
    ("y = unsqueeze2 x axes=[5]", "`axes` names axis 5"),
    ("y = flatten_contiguous_range x start_axis=2 stop_axis=1", "comes after `stop_axis`"),
    ("y = slice Input:x axes=[0] starts=[0,1] ends=[1]", "differ in length"),
    ("y = slice Input:x axes=[1] starts=[0] ends=[2] decrease_axis=[1]", "whose size is 2"),
    ("a b = split x axis=1 num=2", "2 equal parts do not divide 3"),
    ("a b = split v sections=[1,2]", "sections [1, 2] do not make 4"),
    ("a b = split v sections=[-1,-1]", "-1 at most once"),
    ("a b = split v num=1000000000", "1 to 65536 parts"),
    ("y = concat x v", "input X is float32[4]"),
    ("y = sum v r", "input X is float32[1], but must be float32[4]"),
    ("y = elementwise_div n Y:n", "input X is int32[4]"),
    ("y = reduce_sum n", "input X is int32[4]"),
    ("y = softmax x axis=1", "only the last axis"),
    ("Out:y Total_weight:w = nll_loss m Label:l", "label 3 in row 0 is out of range for 3 classes"),
    ("Out:y Total_weight:w = nll_loss m Label:l Weight:v", "Weight is float32[4], but must be float32[3]"),
    ("Out:y Total_weight:w = nll_loss x Label:l", "only 2-D"),
    ("Out:y Indices:i = top_k_v2 x k=5", "`k` is 5"),
    ("y = arg_max x dtype=float32", "must be int32 or int64"),
    ("y = prelu r Alpha:v", "does not fit X"),
    ("y = prelu x Alpha:v mode=channel", "cannot broadcast"),
    ("y = hard_swish x offset=2", "`offset` is 2.0"),
    ("Y:y = layer_norm x begin_norm_axis=3", "`begin_norm_axis` is 3"),
    ("Y:y MeanOut:a VarianceOut:b = batch_norm x Mean:v Variance:v", "Mean is float32[4], but must be float32[3]"),
    ("y = truncated_gaussian_random a=1 b=0", "no range"),
    ("y = clip x min=1 max=0", "no range"),
    ("y = clip_by_norm x max_norm=0", "must be positive"),
    ("y = dropout x dropout_prob=1.5", "`dropout_prob` is 1.5"),
    ("y = dropout x dropout_implementation=other", "is `other`"),
    ("y = assign_value shape=[3] values=[1,2]", "2 values for the shape [3]"),
    ("ParamOut:v VelocityOut:r = momentum Param:v Grad:v Velocity:r LearningRate:r mu=0.9", "Velocity is float32[1]"),
    ("FusedOutput:f Output:n = coalesce_tensor Input:n dtype=float32 copy_data=true", "cannot copy an input of int32[4]"),
];

#[test]
fn a_run_names_the_cause() {
    on_ranks(Place::Cpu, 1, |runtime| {
        for (statement, cause) in CASES {
            let plan = Plan::new(runtime, &sketch(&format!("{INPUTS}; {statement}")), &["x"]);
            assert_mentions(plan.and_then(|plan| Executor::new(plan).run()).expect_err(statement), &[cause]);
        }
    });
}

#[test]
fn views_cannot_be_made_outside_a_program() {
    on_ranks(Place::Cpu, 1, |runtime| {
        let desc = OpDesc::new("coalesce_tensor").attr("dtype", "float32");
        let x = super::scalar(DType::F32, 1.0);
        let refusal = run_op(runtime, &desc, &[("Input", &x)], ["FusedOutput", "Output"]).unwrap_err();
        assert_mentions(refusal, &["cannot be called alone"]);
    });
}
