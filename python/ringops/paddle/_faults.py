"""Mends faults of Paddle's Python that would make a parallel model differ from the whole one, with any backend."""

import itertools
from collections.abc import Iterable
from typing import Any

import paddle
from paddle.base import core

from ._edit import Edits

_OPERATORS = "distributed.fleet.layers.mpu.mp_ops"
_OPTIMIZERS = "distributed.fleet.meta_optimizers"
_PARALLEL = "distributed.fleet.meta_parallel"


def _is_shard(program: Any, name: str) -> bool:
    return bool(getattr(program.global_block().vars.get(name), "is_distributed", False))


def mend_faults(edits: Edits) -> None:
    _mend_ignored_groups(edits)
    _mend_global_norms(edits)
    # The gradient of a cut along the last axis would be joined along the first.
    join = "return _C_ops.c_concat(dy, group.rank, group.nranks, group.id, True, True)"
    edits.replace(f"{_OPERATORS}:c_split_eager.backward", {"out_shape = dy.shape...return out": join})
    # In a static graph that gradient cannot be built at all. This slice has the right one.
    cut = "return paddle.split(_c_identity(tensor, group), nranks, -1)[rank]"
    edits.replace(f"{_OPERATORS}:_c_split", {"op_type = 'c_split'": cut})
    # Only the main program says which parameters are shards, so rank 0's would be broadcast over the others.
    edits.replace(
        f"{_OPTIMIZERS}.tensor_parallel_optimizer:TensorParallelOptimizer._broadcast_params",
        {"param.is_distributed": "(param.is_distributed or _is_shard(self.main_program, param.name))"},
        _is_shard=_is_shard,
    )
    # The next backward pass would replace the gradient, which must stay a view of the buffer that is reduced.
    edits.replace(
        f"{_OPTIMIZERS}.dygraph_optimizer.dygraph_sharding_optimizer:DygraphShardingOptimizerV2.clear_grad",
        {"p.clear_gradient(set_to_zero)": "p.clear_gradient(set_to_zero); p._unset_fake_empty()"},
    )
    edits.replace(
        f"{_PARALLEL}.pipeline_parallel:PipelineParallel._optimizer_step",
        {
            "self.optimizer.clear_grad()": "self.optimizer.clear_grad(); _keep_views(self._chunk_2_comm_buffers)"
        },
        _keep_views=_keep_views,
    )
    _mend_tensor_parallelism_in_pir(edits)


def _keep_views(buffers_by_chunk: dict[int, list[Any]]) -> None:
    for buffers in buffers_by_chunk.values():
        for buffer in buffers:
            for parameter in buffer.params:
                parameter._unset_fake_empty()


def _mend_ignored_groups(edits: Edits) -> None:
    """Each would call all ranks, though it was given a group."""
    edits.replace(
        "nn.functional.common:class_center_sample", {"ring_id = 0": "ring_id = group.id if group else 0"}
    )
    edits.replace(
        "distributed.communication.scatter:scatter_object_list",
        {"broadcast(max_obj_size_tensor, src": "broadcast(max_obj_size_tensor, src, group"},
    )
    edits.replace(
        "distributed.parallel:DataParallel.__init__",
        {
            "sync_params_buffers(self._layers": "sync_params_buffers(self._layers, self.group, self.group.ranks[0]"
        },
    )


def _counts(parameter: Any) -> bool:
    """Whether it counts in the global norm, as all do but a later stage's copy of a shared weight."""
    return bool(getattr(parameter, "is_firstly_shared", True))


def _copies_apart(buckets: Iterable[list[Any]]) -> list[list[Any]]:
    """A fused bucket counts in the norm as a whole or not at all."""
    return [list(run) for bucket in buckets for _, run in itertools.groupby(bucket, _counts)]


def _mend_global_norms(edits: Edits) -> None:
    # A weight that stages share is sought by its own name among its layer's attributes, and so counts twice.
    is_shared = "if (any(param is getattr(comm['layer'], name) for name in comm['weight_attr'])"
    edits.replace(
        f"{_PARALLEL}.parallel_layers.pp_layers:PipelineLayer._synchronize_shared_weights",
        {"if param.name in comm[...]": is_shared, "min(comm['ranks']):": "min(comm['ranks'])):"},
    )
    edits.replace(
        f"{_OPTIMIZERS}.dygraph_optimizer.dygraph_sharding_optimizer:DygraphShardingOptimizerV2._create_slice_param",
        {'copy_attr("is_distributed")': 'copy_attr("is_distributed"); copy_attr("is_firstly_shared")'},
    )
    edits.replace(
        "distributed.fleet.utils.tensor_fusion_helper:obtain_storage",
        {
            "var_groups.items()": "enumerate(_copies_apart(var_groups.values()))",
            "storage.append(": "param_buffer.is_firstly_shared = _counts(parameters[0]); storage.append(",
        },
        _copies_apart=_copies_apart,
        _counts=_counts,
    )
    # Gradients in float64 would not count. The norm is a float32 for every dtype.
    hybrid = f"{_OPTIMIZERS}.dygraph_optimizer.hybrid_parallel_optimizer:HybridParallelClipGrad"
    square = "clip._squared_l2_norm(merge_grad)"
    edits.replace(
        f"{hybrid}._dygraph_clip",
        {
            square: f"{square}.astype('float32') if g.dtype == paddle.float64 else {square}",
            "== paddle.float32": "in (paddle.float32, paddle.float64)",
        },
    )
    edits.replace(
        f"{hybrid}._comm_and_clip", {"g.multiply_(clip_var)": "g.multiply_(clip_var.astype(g.dtype))"}
    )


def _mend_tensor_parallelism_in_pir(edits: Edits) -> None:
    """In PIR, which `to_static` uses too, no gradient passes `c_identity`, so earlier layers would not learn."""
    call_vjp = core.call_vjp

    def gradients(op: Any, inputs: Any, outputs: Any, output_grads: Any, stops: Any) -> Any:
        if op.name() != "pd_op.c_identity":
            return call_vjp(op, inputs, outputs, output_grads, stops)
        return [
            [
                None
                if stops[0][0]
                else paddle._C_ops.mp_allreduce_sum(output_grads[0][0], op.attrs()["ring_id"])
            ]
        ]

    edits.set("base.core", call_vjp=gradients)
    edits.replace(
        "autograd.backward_utils:op_has_vjp", {"return ": "return op.name() == 'pd_op.c_identity' or "}
    )
    edits.replace(
        "autograd.backward_utils:get_grad_semantic_info",
        {"op.name() in [": "op.name() in ['pd_op.c_identity', "},
    )
    edits.replace(
        f"{_OPERATORS}:_c_softmax_with_cross_entropy", {"in_dynamic_mode()": "in_dynamic_or_pir_mode()"}
    )
    # The layers set this on their parameters, for checkpoints in dygraph.
    edits.set("pir:Value", split_axis=property(fset=lambda value, axis: None))
