"""The way from a group's methods through c10d's dispatcher to its calls.

The dispatcher costs more than a small collective does. So a method skips it unless something would see the
call there: a dispatch mode, a tracer, the profiler, a tensor subclass, or a hook such as the flight recorder.
"""

# mypy: disable-error-code="no-untyped-call"

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C import _dispatch_tls_is_dispatch_key_included as _is_key_included
from torch._C._autograd import _profiler_enabled
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input as _registers_works

from .._errors import InvalidError
from ._calls import Calls
from ._work import Work

# Before that, a backend cannot be a Python class, so the operators need kernels of ours.
HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14"

_Key = torch._C.DispatchKey
_PRE_DISPATCH = _Key.PreDispatch
_PLAIN = (Tensor, torch.nn.Parameter)


class _Operator(NamedTuple):
    name: str
    # The method of `Calls`, and the name that older torch has for it.
    method: str
    older_method: str | None = None


_OPERATORS = [
    _Operator("allreduce_", "allreduce"),
    _Operator("allreduce_coalesced_", "allreduce_coalesced"),
    _Operator("reduce_", "reduce"),
    _Operator("reduce_scatter_", "reduce_scatter"),
    _Operator("_reduce_scatter_base_", "reduce_scatter_single", "_reduce_scatter_base"),
    _Operator(
        "reduce_scatter_tensor_coalesced_",
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced",
    ),
    _Operator("broadcast_", "broadcast"),
    _Operator("allgather_", "allgather"),
    _Operator("allgather_coalesced_", "allgather_coalesced"),
    _Operator("_allgather_base_", "all_gather_single", "_allgather_base"),
    _Operator(
        "allgather_into_tensor_coalesced_", "all_gather_single_coalesced", "allgather_into_tensor_coalesced"
    ),
    _Operator("gather_", "gather"),
    _Operator("gather_into_tensor_", "gather_single", "gather_into_tensor"),
    _Operator("scatter_", "scatter"),
    _Operator("alltoall_", "alltoall"),
    _Operator("alltoall_base_", "all_to_all_single", "alltoall_base"),
    _Operator("barrier", "barrier"),
    _Operator("send", "send"),
    _Operator("recv_", "recv"),
    _Operator("recv_any_source_", "recv_anysource"),
]
# torch's C++ code calls these without asking a Python group first.
_UNANNOUNCED = ("_allgather_base_", "_reduce_scatter_base_")


class _Dispatched(threading.local):
    """The dispatcher wraps a work in a C++ object with fewer methods, so the work itself comes back here."""

    works: list[Work | None] | None = None
    # What the caller has passed to the group's method.
    arguments: Sequence[Any] = ()


_dispatched = _Dispatched()


def _skip_frames(function: Any) -> None:
    """Makes `torch.compile` run a function, and what that calls, as it is. It costs a call nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)


def hide_from_dynamo(*classes: type) -> None:
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(function := getattr(member, "fget", member), FunctionType):
            _skip_frames(function)


def _has_special_tensor(values: Sequence[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            if value.is_meta:
                return True
        elif kind is list or kind is tuple:
            if _has_special_tensor(value):
                return True
        elif kind is not int and Tensor in kind.__mro__:
            return True
    return False


def _has_lazy_tensor(values: Sequence[Any]) -> bool:
    """The dispatcher would pass on a copy of such a tensor, and the result would never reach it."""
    return any(
        type(value) in _PLAIN
        and (value.is_neg() or value.is_conj())
        or type(value) in (list, tuple)
        and _has_lazy_tensor(value)
        for value in values
    )


def _group_method(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    inherited, arity = getattr(dist.ProcessGroup, name), call.__code__.co_argcount - 1
    takes_options = "opts" in call.__code__.co_varnames[: arity + 1]

    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        if len(named) == 1 and "opts" in named:
            arguments += (named.pop("opts"),)
        outer = _dispatched.works
        is_short = (
            named or len(arguments) != arity or (takes_options and not hasattr(arguments[-1], "asyncOp"))
        )
        needs_dispatcher = (
            self._has_hooks_of_c10d
            or _len_torch_dispatch_stack()
            or _profiler_enabled()
            or _is_key_included(_PRE_DISPATCH)
            or _are_functorch_transforms_active()
            or _is_tracing()
            or _registers_works()
            or _has_special_tensor(arguments[:-1])
        )
        if is_short or (needs_dispatcher and not _has_lazy_tensor(arguments)):
            register_kernels()
            works: list[Work | None] = []
            _dispatched.works, _dispatched.arguments = works, (*arguments, *named.values())
            try:
                work = complete(self, *arguments, **named) if is_short else inherited(self, *arguments)
            finally:
                _dispatched.works, _dispatched.arguments = outer, ()
            work = works[0] if len(works) == 1 and not _registers_works() else work
        else:
            work = call(self._calls, *arguments)
        if outer is not None:
            outer.append(work)
        return work

    def complete(*arguments: Any, **named: Any) -> Any:
        """torch makes the options of a short form, such as `group.broadcast(tensor, 0)`, and calls back."""
        return inherited(*arguments, **named)

    # By the frame's name, pybind11 tells that `inherited` is called from its override, and does not call back.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__ = method.__qualname__ = name
    return method


def _run(call: Callable[..., Work | None], calls: Calls, *arguments: Any) -> Work:
    work = call(calls, *arguments)
    if _dispatched.works is not None:
        _dispatched.works.append(work)
    return work or Work()


def _backend_method(call: Callable[..., Work | None]) -> Callable[..., Work]:
    return lambda self, *arguments: _run(call, self._calls, *arguments)


def add_calls(group: type, backend: type) -> None:
    """Gives both classes a method for each operator. Their instances have `_calls`."""
    for operator in _OPERATORS:
        call = getattr(Calls, operator.method)
        setattr(backend, operator.method, _backend_method(call))
        # Where torch has both names, the older one leads to the newer.
        name = operator.method if hasattr(dist.ProcessGroup, operator.method) else operator.older_method
        if name and hasattr(dist.ProcessGroup, name):
            setattr(group, name, _group_method(name, call))
    setattr(backend, "allreduce_sparse", _backend_method(Calls.allreduce))  # noqa: B010


def _reduction(boxed: Any) -> Any:
    """A boxed reduction hides the factor of PREMUL_SUM, and in torch 2.9 its kind. The group's method has both."""
    kinds = dist.ReduceOp.RedOpType
    if hasattr(boxed, "op") and (kind := kinds(boxed.op())).name != "PREMUL_SUM":
        return dist.ReduceOp(kind)
    if not _dispatched.arguments:
        raise InvalidError(
            "this torch does not tell a backend the reduction of an operator that is called directly"
        )
    given = (getattr(argument, "reduceOp", argument) for argument in _dispatched.arguments)
    reduction: Any = next((each for each in given if type(each) in (dist.ReduceOp, kinds)), dist.ReduceOp.SUM)
    return dist.ReduceOp(reduction) if type(reduction) is kinds else reduction


def _kernel(operator: _Operator) -> Callable[..., Any]:
    """It stands just before the kernels for devices, and passes other groups and meta tensors on to those."""
    overload, call = getattr(torch.ops.c10d, operator.name).default, getattr(Calls, operator.method)
    schema, devices = overload._schema, torch._C._dispatch_keyset_full_after(_Key.BackendSelect)
    names = [argument.name for argument in schema.arguments]
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    at = names.index("process_group")

    def kernel(keys: Any, *arguments: Any) -> Any:
        calls = getattr(dist.ProcessGroup.unbox(arguments[at]), "_calls", None)
        keys &= devices
        if not isinstance(calls, Calls) or keys.highestPriorityTypeId() == _Key.Meta:
            return overload.redispatch(keys, *arguments)
        given = defaults | dict(zip(names, arguments, strict=False))
        if "tag" in given:
            rest = arguments[at + 1 :]
        else:
            options = SimpleNamespace(
                asyncOp=given["async_op"],
                reduceOp=_reduction(given["reduce_op"]) if "reduce_op" in given else None,
                rootRank=given.get("root_rank"),
                timeout=timedelta(milliseconds=given.get("timeout", -1)),
                device_ids=given.get("device_ids"),
            )
            rest = (*(given[name] for name in names if name.endswith("split_sizes")), options)
        # A barrier's tensor only chooses the kernel.
        work = _run(call, calls, *arguments[: 0 if operator.name == "barrier" else at], *rest).boxed()
        return work if len(schema.returns) == 1 else (arguments[0], work)

    _skip_frames(kernel)
    return kernel


_libraries: dict[str, torch.library.Library] = {}
_registering = threading.Lock()


@functools.cache
def register_kernels(only_unannounced: bool = False) -> None:
    """Other backends' calls then take a detour through Python, so it is put off until a kernel is needed."""
    if HAS_PYTHON_BACKENDS:
        return
    with _registering:
        for operator in _OPERATORS:
            is_wanted = operator.name in _UNANNOUNCED or not only_unannounced
            if is_wanted and operator.name not in _libraries and hasattr(torch.ops.c10d, operator.name):
                library = _libraries[operator.name] = torch.library.Library("c10d", "IMPL")
                library.impl(operator.name, _kernel(operator), "BackendSelect", with_keyset=True)


@functools.cache
def announce_batches() -> None:
    """Older torch coalesces `batch_isend_irecv` for no Python group, so its check of the list starts the batch."""
    if HAS_PYTHON_BACKENDS:
        return
    c10d: Any = dist.distributed_c10d
    check = c10d._check_p2p_op_list

    def check_and_announce(ops: Sequence[dist.P2POp]) -> None:
        check(ops)
        calls = getattr(ops[0].group or dist.group.WORLD, "_calls", None)
        if isinstance(calls, Calls) and ops[0].tensor.is_cuda:
            calls.start_coalescing(len(ops), sys._getframe(1))

    _skip_frames(check_and_announce)
    c10d._check_p2p_op_list = check_and_announce
