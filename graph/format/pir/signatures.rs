//! PIR's operators, whose operands are positional, under the registry's names and slots.

/// An operand written `=name` is a constant that becomes the attribute `name`.
#[derive(Clone, Copy)]
pub(super) struct Signature {
    pub name: &'static str,
    pub operands: &'static [&'static str],
    pub results: &'static [&'static str],
}

/// The operators that keep their names: names, operands, results.
const UNCHANGED: &[(&[&str], &[&str], &[&str])] = &[
    (&["all_reduce", "all_gather", "all_to_all", "broadcast", "reduce", "reduce_scatter"], &["x"], &["out"]),
    (&["p_send", "p_recv"], &["x"], &["out"]),
    (&["c_allreduce_sum", "c_allreduce_max", "c_allreduce_min", "c_allreduce_prod"], &["X"], &["Out"]),
    (&["mp_allreduce_sum", "c_identity", "c_concat", "c_split", "c_scatter", "barrier"], &["X"], &["Out"]),
    (&["send_v2", "recv_v2", "partial_send", "partial_recv", "partial_allgather"], &["X"], &["Out"]),
    (&["global_scatter", "global_gather"], &["X", "local_count", "global_count"], &["Out"]),
    (&["class_center_sample"], &["Label"], &["RemappedLabel", "SampledLocalClassCenter"]),
    (&["margin_cross_entropy", "c_softmax_with_cross_entropy"], &["Logits", "Label"], &["Softmax", "Loss"]),
    (&["margin_cross_entropy_grad"], &["Logits", "Label", "Softmax", "Loss@GRAD"], &["Logits@GRAD"]),
    (&["c_softmax_with_cross_entropy_grad"], &["Softmax", "Label", "Loss@GRAD"], &["Logits@GRAD"]),
    (&["c_embedding"], &["W", "Ids"], &["Out"]),
    (&["c_embedding_grad"], &["W", "Ids", "Out@GRAD"], &["W@GRAD"]),
    (&["assign", "cast", "nop", "softmax", "p_norm", "squared_l2_norm"], &["X"], &["Out"]),
    (&["relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh"], &["X"], &["Out"]),
    (&["abs", "exp", "log", "pow", "reciprocal", "rsqrt", "sqrt", "square"], &["X"], &["Out"]),
    (&["relu6", "elu", "softplus", "swish", "sign", "cos", "acos", "clip_by_norm"], &["X"], &["Out"]),
    (
        &["relu_grad", "relu6_grad", "sigmoid_grad", "tanh_grad", "softmax_grad"],
        &["Out", "Out@GRAD"],
        &["X@GRAD"],
    ),
    (&["exp_grad", "reciprocal_grad", "rsqrt_grad", "sqrt_grad"], &["Out", "Out@GRAD"], &["X@GRAD"]),
    (&["leaky_relu_grad", "gelu_grad", "softplus_grad", "swish_grad"], &["X", "Out@GRAD"], &["X@GRAD"]),
    (
        &["abs_grad", "log_grad", "pow_grad", "square_grad", "cos_grad", "acos_grad"],
        &["X", "Out@GRAD"],
        &["X@GRAD"],
    ),
    (&["silu_grad", "elu_grad", "p_norm_grad"], &["X", "Out", "Out@GRAD"], &["X@GRAD"]),
    (&["clip"], &["X", "=min", "=max"], &["Out"]),
    (&["clip_grad"], &["X", "Out@GRAD", "=min", "=max"], &["X@GRAD"]),
    (&["dropout"], &["X", "Seed", "=dropout_prob"], &["Out", "Mask"]),
    (&["dropout_grad"], &["Mask", "Out@GRAD", "=dropout_prob"], &["X@GRAD"]),
    (&["equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"], PAIR, &["Out"]),
    (&["elementwise_pow"], PAIR, &["Out"]),
    (&["elementwise_pow_grad"], PAIR_AND_GRADIENT, PAIR_GRADIENTS),
    (&["slice"], &["Input", "=starts", "=ends"], &["Out"]),
    (&["slice_grad"], &["Input", "Out@GRAD", "=starts", "=ends"], &["Input@GRAD"]),
    (&["concat"], &["X", "=axis"], &["Out"]),
    (&["concat_grad"], &["X", "Out@GRAD", "=axis"], &["X@GRAD"]),
    (&["stack"], &["X"], &["Y"]),
    (&["stack_grad"], &[UNREAD, "Y@GRAD"], &["X@GRAD"]),
    (&["split"], &["X", "=sections", "=axis"], &["Out"]),
    (&["depend"], &["X", "Dep"], &["Out"]),
    (&["coalesce_tensor"], &["Input"], &["Output", "FusedOutput"]),
    (&["assign_value"], &[UNREAD], &["Out"]),
    (&["randint"], &["=shape"], &["Out"]),
    (&["scale"], &["X", "=scale"], &["Out"]),
    (&["gather"], &["X", "Index", "=axis"], &["Out"]),
    (&["gather_grad"], &["X", "Index", "Out@GRAD", "=axis"], &["X@GRAD"]),
    (&["norm"], &["X"], &["Out", "Norm"]),
    (&["norm_grad"], &["X", "Norm", "Out@GRAD"], &["X@GRAD"]),
    (&["sgd"], &["Param", "LearningRate", "Grad", "MasterParam"], &["ParamOut", "MasterParamOut"]),
    (
        &["momentum"],
        &["Param", "Grad", "Velocity", "LearningRate", "MasterParam"],
        &["ParamOut", "VelocityOut", "MasterParamOut"],
    ),
    (&["adam", "adamw"], ADAM_OPERANDS, ADAM_RESULTS),
    (
        &["adagrad"],
        &["Param", "Grad", "Moment", "LearningRate", "MasterParam"],
        &["ParamOut", "MomentOut", "MasterParamOut"],
    ),
    (
        &["rmsprop"],
        &["Param", "MeanSquare", "Grad", "Moment", "LearningRate", "MeanGrad", "MasterParam"],
        &["ParamOut", "MomentOut", "MeanSquareOut", "MeanGradOut", "MasterParamOut"],
    ),
    (&["log_softmax"], &["X"], &["Out"]),
    (&["log_softmax_grad"], &["Out", "Out@GRAD"], &["X@GRAD"]),
    (&["nll_loss"], &["X", "Label", "Weight"], &["Out", "Total_weight"]),
    (&["nll_loss_grad"], &["X", "Label", "Weight", "Total_weight", "Out@GRAD"], &["X@GRAD"]),
    (&["sigmoid_cross_entropy_with_logits"], &["X", "Label", "pos_weight"], &["Out"]),
    (&["sigmoid_cross_entropy_with_logits_grad"], &["X", "Label", "pos_weight", "Out@GRAD"], &["X@GRAD"]),
    (&["accuracy"], &[UNREAD, "Indices", "Label"], &["Accuracy", "Correct", "Total"]),
    (&["truncated_gaussian_random"], &[], &["Out"]),
    (&["prelu"], &["X", "Alpha"], &["Out"]),
    (&["prelu_grad"], &["X", "Alpha", "Out@GRAD"], &["X@GRAD", "Alpha@GRAD"]),
    (
        &["batch_norm"],
        &["X", "Mean", "Variance", "Scale", "Bias"],
        &["Y", "MeanOut", "VarianceOut", "SavedMean", "SavedVariance", "ReserveSpace"],
    ),
    (
        &["batch_norm_grad"],
        &["X", "Scale", "Bias", "MeanOut", "VarianceOut", UNREAD, UNREAD, UNREAD, "Y@GRAD"],
        NORM_GRADIENTS,
    ),
    (&["layer_norm"], &["X", "Scale", "Bias"], &["Y", "Mean", "Variance"]),
    (&["layer_norm_grad"], &["X", "Scale", "Bias", UNREAD, UNREAD, "Y@GRAD"], NORM_GRADIENTS),
];

const NORM_GRADIENTS: &[&str] = &["X@GRAD", "Scale@GRAD", "Bias@GRAD"];
const PAIR: &[&str] = &["X", "Y"];
const PAIR_AND_GRADIENT: &[&str] = &["X", "Y", "Out@GRAD"];
const PAIR_GRADIENTS: &[&str] = &["X@GRAD", "Y@GRAD"];

#[rustfmt::skip]
const ADAM_OPERANDS: &[&str] = &[
    "Param", "Grad", "LearningRate", "Moment1", "Moment2", "Moment2Max", "Beta1Pow", "Beta2Pow", "MasterParam",
    "SkipUpdate", "=beta1", "=beta2", "=epsilon",
];
const ADAM_RESULTS: &[&str] = &[
    "ParamOut",
    "Moment1Out",
    "Moment2Out",
    "Moment2MaxOut",
    "Beta1PowOut",
    "Beta2PowOut",
    "MasterParamOut",
];

/// The others: PIR's name, ours, operands, results.
const RENAMED: &[(&str, &str, &[&str], &[&str])] = &[
    ("sync_calc_stream", "c_sync_calc_stream", &["X"], &["Out"]),
    ("sync_comm_stream", "c_sync_comm_stream", &["X"], &["Out"]),
    ("global_scatter_grad", "global_gather", &["local_count", "global_count", "X"], &["Out"]),
    ("global_gather_grad", "global_scatter", &["local_count", "global_count", "X"], &["Out"]),
    ("full", "fill_constant", &[UNREAD], &["Out"]),
    ("full_int_array", "assign_value", &[], &["Out"]),
    ("full_like", "fill_any_like", &["X", "=value"], &["Out"]),
    ("one_hot", "one_hot_v2", &["X", "=depth"], &["Out"]),
    ("uniform", "uniform_random", &["=shape", "=min", "=max"], &["Out"]),
    ("gaussian", "gaussian_random", &["=shape"], &["Out"]),
    ("assign_out", "assign", &["X", UNREAD], &["Out"]),
    ("share_data", "assign", &["X"], &["Out"]),
    ("add", "elementwise_add", PAIR, &["Out"]),
    ("add_grad", "elementwise_add_grad", PAIR_AND_GRADIENT, PAIR_GRADIENTS),
    ("subtract", "elementwise_sub", PAIR, &["Out"]),
    ("subtract_grad", "elementwise_sub_grad", PAIR_AND_GRADIENT, PAIR_GRADIENTS),
    ("multiply", "elementwise_mul", PAIR, &["Out"]),
    ("multiply_grad", "elementwise_mul_grad", PAIR_AND_GRADIENT, PAIR_GRADIENTS),
    ("divide", "elementwise_div", PAIR, &["Out"]),
    ("divide_grad", "elementwise_div_grad", &["X", "Y", UNREAD, "Out@GRAD"], PAIR_GRADIENTS),
    ("maximum", "elementwise_max", PAIR, &["Out"]),
    ("maximum_grad", "elementwise_max_grad", PAIR_AND_GRADIENT, PAIR_GRADIENTS),
    ("minimum", "elementwise_min", PAIR, &["Out"]),
    ("minimum_grad", "elementwise_min_grad", PAIR_AND_GRADIENT, PAIR_GRADIENTS),
    ("matmul", "matmul_v2", PAIR, &["Out"]),
    ("matmul_grad", "matmul_v2_grad", PAIR_AND_GRADIENT, PAIR_GRADIENTS),
    ("add_n", "sum", &["X"], &["Out"]),
    ("sum", "reduce_sum", &["X", "=dim"], &["Out"]),
    ("sum_grad", "reduce_sum_grad", &["X", "Out@GRAD", "=dim"], &["X@GRAD"]),
    ("mean_all", "mean", &["X"], &["Out"]),
    ("mean_all_grad", "mean_grad", &["X", "Out@GRAD"], &["X@GRAD"]),
    ("cross_entropy_with_softmax", "softmax_with_cross_entropy", &["Logits", "Label"], &["Softmax", "Loss"]),
    (
        "cross_entropy_with_softmax_grad",
        "softmax_with_cross_entropy_grad",
        &["Label", "Softmax", "Loss@GRAD"],
        &["Logits@GRAD"],
    ),
    ("reshape", "reshape2", &["X", "=shape"], &["Out", "XShape"]),
    ("reshape_grad", "reshape2_grad", &["X", "Out@GRAD"], &["X@GRAD"]),
    ("squeeze", "squeeze2", &["X", "=axes"], &["Out", "XShape"]),
    ("squeeze_grad", "squeeze2_grad", &["X", "Out@GRAD", UNREAD], &["X@GRAD"]),
    ("unsqueeze", "unsqueeze2", &["X", "=axes"], &["Out", "XShape"]),
    ("unsqueeze_grad", "unsqueeze2_grad", &["X", "Out@GRAD", UNREAD], &["X@GRAD"]),
    ("flatten", "flatten_contiguous_range", &["X"], &["Out", "XShape"]),
    ("flatten_grad", "flatten_contiguous_range_grad", &["X", "Out@GRAD"], &["X@GRAD"]),
    ("transpose", "transpose2", &["X"], &["Out"]),
    ("transpose_grad", "transpose2_grad", &["Out@GRAD"], &["X@GRAD"]),
    ("split_with_num", "split", &["X", "=axis"], &["Out"]),
    ("split_grad", "concat", &["X", "=axis"], &["Out"]),
    ("split_with_num_grad", "concat", &["X", "=axis"], &["Out"]),
    ("topk", "top_k_v2", &["X", "=k"], &["Out", "Indices"]),
    ("argmax", "arg_max", &["X", "=axis"], &["Out"]),
    ("hardswish", "hard_swish", &["X"], &["Out"]),
    ("hardswish_grad", "hard_swish_grad", &["X", "Out@GRAD"], &["X@GRAD"]),
    ("mean", "reduce_mean", &["X", "=dim"], &["Out"]),
    ("mean_grad", "reduce_mean_grad", &["X", "Out@GRAD", "=dim"], &["X@GRAD"]),
];

/// In place of a slot: an operand whose contents do not matter.
pub(super) const UNREAD: &str = "";

/// Looks an operator up by its PIR name, in place or not.
pub(super) fn find(pir_name: &str) -> Option<Signature> {
    let wanted = pir_name.strip_suffix('_').unwrap_or(pir_name);
    let unchanged = UNCHANGED.iter().find_map(|&(names, operands, results)| {
        names.iter().find(|&&name| name == wanted).map(|name| Signature { name, operands, results })
    });
    let renamed = || RENAMED.iter().find(|entry| entry.0 == wanted);
    unchanged.or_else(|| renamed().map(|&(_, name, operands, results)| Signature { name, operands, results }))
}

/// The operand that one of an operator's results is another id for.
pub(super) fn overwritten_operand(pir_name: &str, result: usize) -> Option<usize> {
    let operands: &[usize] = match pir_name {
        "assign_out_" | "relu_grad_" => &[1],
        "margin_cross_entropy_grad_" => &[2],
        "sgd_" => &[0, 3],
        "momentum_" | "adagrad_" => &[0, 2, 4],
        "rmsprop_" => &[0, 3, 1, 5, 6],
        "batch_norm" | "batch_norm_" => return (1..3).contains(&result).then_some(result),
        "adam_" | "adamw_" => &[0, 3, 4, 5, 6, 7, 8],
        "sync_calc_stream" | "sync_comm_stream" | "depend" | "nop" => &[0],
        // Paddle lets these reuse an operand's memory only because nothing reads that later.
        _ if pir_name.ends_with("_grad_") => &[],
        _ if pir_name.ends_with('_') => &[0],
        _ => &[],
    };
    operands.get(result).copied()
}

/// The registry's name for an attribute, where that does not depend on the operator.
pub(super) fn attribute_name(pir_name: &str) -> &str {
    match pir_name {
        "transpose_x" => "trans_x",
        "transpose_y" => "trans_y",
        _ => pir_name,
    }
}

/// PIR's names and ours for the attributes of one of the registry's operators, or of its gradient.
pub(super) fn renamed_attributes(name: &str) -> &'static [(&'static str, &'static str)] {
    match name.strip_suffix("_grad").unwrap_or(name) {
        "reduce_mean" => &[("keepdim", "keep_dim")],
        "reduce_sum" => &[("keepdim", "keep_dim"), ("dtype", "out_dtype")],
        "cast" => &[("dtype", "out_dtype")],
        "assign_value" => &[("value", "values")],
        "leaky_relu" => &[("negative_slope", "alpha")],
        "batch_norm" => &[("data_format", "data_layout")],
        "pow" => &[("y", "factor")],
        "dropout" => &[("mode", "dropout_implementation")],
        "transpose2" => &[("perm", "axis")],
        _ => &[],
    }
}
