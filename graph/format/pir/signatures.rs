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
    (&["assign", "relu"], &["X"], &["Out"]),
    (&["relu_grad"], &["Out", "Out@GRAD"], &["X@GRAD"]),
    (&["scale"], &["X", "=scale"], &["Out"]),
    (&["gather"], &["X", "Index", "=axis"], &["Out"]),
    (&["gather_grad"], &["X", "Index", "Out@GRAD", "=axis"], &["X@GRAD"]),
    (&["norm"], &["X"], &["Out", "Norm"]),
    (&["norm_grad"], &["X", "Norm", "Out@GRAD"], &["X@GRAD"]),
    (&["sgd"], &["Param", "LearningRate", "Grad", "MasterParam"], &["ParamOut", "MasterParamOut"]),
];

/// The others: PIR's name, ours, operands, results.
const RENAMED: &[(&str, &str, &[&str], &[&str])] = &[
    ("sync_calc_stream", "c_sync_calc_stream", &["X"], &["Out"]),
    ("sync_comm_stream", "c_sync_comm_stream", &["X"], &["Out"]),
    ("global_scatter_grad", "global_gather", &["local_count", "global_count", "X"], &["Out"]),
    ("global_gather_grad", "global_scatter", &["local_count", "global_count", "X"], &["Out"]),
    ("full", "fill_constant", &[], &["Out"]),
    ("full_like", "fill_constant", &[UNREAD, "=value"], &["Out"]),
    ("uniform", "uniform_random", &["=shape", "=min", "=max"], &["Out"]),
    ("gaussian", "gaussian_random", &["=shape"], &["Out"]),
    ("assign_out", "assign", &["X", UNREAD], &["Out"]),
    ("add", "elementwise_add", &["X", "Y"], &["Out"]),
    ("matmul", "matmul_v2", &["X", "Y"], &["Out"]),
    ("matmul_grad", "matmul_v2_grad", &["X", "Y", "Out@GRAD"], &["X@GRAD", "Y@GRAD"]),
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
    match pir_name {
        _ if result > 0 => None,
        "assign_out_" => Some(1),
        "margin_cross_entropy_grad_" => Some(2),
        "relu_grad_" => Some(1),
        "sync_calc_stream" | "sync_comm_stream" => Some(0),
        _ => pir_name.ends_with('_').then_some(0),
    }
}

/// The registry's name for an attribute.
pub(super) fn attribute_name(pir_name: &str) -> &str {
    match pir_name {
        "transpose_x" => "trans_x",
        "transpose_y" => "trans_y",
        "keepdim" => "keep_dim",
        _ => pir_name,
    }
}
