"""Mends faults of Paddle's Python that would make a parallel model differ from the whole one, with any backend."""

from typing import Any

import paddle
from paddle.base import core

from ._edit import Edits

_OPERATORS = "distributed.fleet.layers.mpu.mp_ops"
_OPTIMIZERS = "distributed.fleet.meta_optimizers"


def _is_shard(program: Any, name: str) -> bool:
    return bool(getattr(program.global_block().vars.get(name), "is_distributed", False))


def mend_faults(edits: Edits) -> None:
    # It would use the ring of all ranks with a smaller group's rank and size.
    edits.replace(
        "nn.functional.common:class_center_sample", {"ring_id = 0": "ring_id = group.id if group else 0"}
    )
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
    _mend_tensor_parallelism_in_pir(edits)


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
