"""Lets Fleet build its programs where Paddle has no CUDA. Paddle cannot run them there, but ringops can."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import paddle
from paddle.base import core, framework


@contextmanager
def pretend_cuda() -> Iterator[None]:
    """Goes around `minimize`, and does nothing on a GPU wheel."""
    if core.is_compiled_with_cuda():
        yield
        return
    append_known_op, get_known_flags = framework.Block.append_op, paddle.get_flags

    def get_flags(flags: Any) -> Any:
        # Paddle 2.6 asks for this one, and would wait for the other ranks' ports if it were off.
        return {flags: True} if flags == "FLAGS_dynamic_static_unified_comm" else get_known_flags(flags)

    def append_op(block: Any, *arguments: Any, **fields: Any) -> Any:
        # The one operator of Fleet's that the CPU wheel does not register.
        if fields.get("type") != "c_gen_nccl_id":
            return append_known_op(block, *arguments, **fields)
        desc = block.desc.append_op()
        desc.set_type("c_gen_nccl_id")
        desc.set_output("Out", [fields["outputs"]["Out"].name])
        for name, value in fields["attrs"].items():
            desc._set_attr(name, int(value) if name == "op_role" else value)
        block.ops.append(framework.Operator(block, desc))
        return block.ops[-1]

    with (
        patch.object(core, "is_compiled_with_cuda", lambda: True),
        patch.object(core, "CUDAPlace", lambda _: core.CPUPlace()),
        patch.object(paddle, "get_flags", get_flags),
        patch.object(framework.Block, "append_op", append_op),
    ):
        yield
