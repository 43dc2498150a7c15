"""The process group that torch calls. Where torch has renamed a method, both names are here."""

# torch's stubs describe these methods as their callers see them, with overloads.
# mypy: disable-error-code="override, assignment"

import functools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidError, MismatchError
from . import _moves, _reductions
from ._job import Job
from ._plan import Plan
from ._routes import CPU, Routes
from ._work import CpuWork, JointWork, Work

NAME = "ringops"
# The most axes that ranks compare in a sparse tensor.
_SPARSE_DIMS = 64

Tensors = Sequence[Tensor]
Transfer = tuple[Tensor, int, bool]
"""A tensor, its peer, and whether it is sent."""

_DEFAULTS = SimpleNamespace(
    asyncOp=True, reduceOp=dist.ReduceOp(dist.ReduceOp.SUM), rootRank=0, timeout=timedelta(0)
)


def register() -> None:
    """Makes "ringops" a backend of torch.distributed."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, _backend_options: object) -> "Group":
    members, world = list(options.global_ranks_in_group), dist.group.WORLD
    if members and isinstance(world, Group):
        return Group(options, world._routes.job, members, owns_job=False)
    job = Job(options.store, options.group_rank, options.group_size, options.timeout)
    return Group(options, job, list(range(options.group_size)), owns_job=True)


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise InvalidError(f"a rank passes one tensor or list to a call, not {len(tensors)}")
    return tensors[0]


def _with_short_forms(method: Callable[..., Work]) -> Callable[..., Any]:
    """Hands calls such as `group.broadcast(tensor, 0)` to torch, which makes their options and calls back."""
    inherited = getattr(dist.ProcessGroup, method.__name__)

    @functools.wraps(method)
    def dispatch(*arguments: Any, **named: Any) -> Any:
        has_options = hasattr(named.get("opts", arguments[-1]), "asyncOp")
        return (method if has_options else inherited)(*arguments, **named)

    return dispatch


def _batch_frame() -> FrameType | None:
    """The call of batch_isend_irecv that this thread is in. Older torch tells a Python group of none."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not dist.batch_isend_irecv.__code__:
        frame = frame.f_back
    return frame


class Group(dist.ProcessGroup):
    def __init__(self, options: Any, job: Job, members: list[int], owns_job: bool) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._name: str = options.group_id
        self._description = ""
        self._store = options.store
        self._routes = Routes(job, self._name, members, options.timeout)
        self._owns_job = owns_job
        self._has_cpu = job.runtime.serves_on_cpu(members)
        # While calls are coalesced: their works, and the sends and receives that wait for the end.
        self._joint: JointWork | None = None
        self._batch: list[Transfer] = []

    def _issue(
        self,
        label: str,
        opts: Any,
        some: Tensor,
        outputs: Tensors,
        build: Callable[..., None],
        *arguments: Any,
    ) -> Work:
        """Runs the plan that `build` makes of `arguments`, on the device of `some` tensor."""
        channel = self._routes.collectives(some.device)
        if not opts.asyncOp:
            channel.catch_up()
        plan = channel.plan()
        build(plan, *arguments)
        work = channel.run(label, plan, outputs, opts.asyncOp)
        if self._joint is not None:
            self._joint.parts.append(work)
        return work

    @_with_short_forms
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        first = tensors[0]
        if first.is_sparse:
            return self._allreduce_sparse(_only(tensors), opts.reduceOp)
        work = self._issue(
            "dist.all_reduce", opts, first, tensors, _reductions.all_reduce, tensors, opts.reduceOp
        )
        if type(work) is CpuWork:
            work.ends_with_backward = True
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Any:
        return self.allreduce(tensors, opts)

    def _allreduce_sparse(self, tensor: Tensor, op: Any) -> Work:
        """Its size must be known first, so it ends before it returns."""
        if op.op != dist.ReduceOp.SUM:
            raise InvalidError(f"ReduceOp.{op.op.name} cannot reduce sparse tensors")
        own, device = tensor.detach().coalesce(), tensor.device
        # One size on all ranks, whatever their shapes, so that this call itself cannot mismatch.
        header = [own._nnz(), own.sparse_dim(), own.dim(), *own.shape, *[0] * _SPARSE_DIMS][
            : 3 + _SPARSE_DIMS
        ]
        headers = torch.empty(self.size(), len(header), dtype=torch.int64, device=device)
        self.all_gather_single(headers, torch.tensor(header, device=device)).wait()
        rows, joined = self._sparse_rows(headers.tolist()), []
        for part in own.indices().t(), own.values():
            joined.append(part.new_empty(sum(rows), *part.shape[1:]))
            self.allgather([joined[-1].split_with_sizes(rows)], [part], _DEFAULTS).wait()
        total = torch.sparse_coo_tensor(joined[0].t(), joined[1], own.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return Work([tensor])

    def _sparse_rows(self, headers: list[list[int]]) -> list[int]:
        """Each rank's number of entries, if all have one shape: an index means nothing under another."""
        sides = [
            f"rank {rank} has shape {shape[:dims]} with {sparse_dims} sparse axes"
            for rank, (_, sparse_dims, dims, *shape) in zip(self._routes.members, headers, strict=True)
        ]
        for side, header in zip(sides, headers, strict=True):
            if header[1:] != headers[0][1:]:
                where = f"dist.all_reduce of sparse tensors on group {self._name}"
                raise MismatchError(f"ranks disagree on the shape in {where}: {sides[0]}, but {side}")
        return [header[0] for header in headers]

    @_with_short_forms
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor, op, root = _only(tensors), opts.reduceOp, opts.rootRank
        return self._issue("dist.reduce", opts, tensor, tensors, _reductions.reduce, tensor, tensor, op, root)

    @_with_short_forms
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        output, build = _only(outputs), _reductions.reduce_scatter_list
        return self._issue(
            "dist.reduce_scatter", opts, output, outputs, build, output, _only(inputs), opts.reduceOp
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        build = _reductions.reduce_scatter
        return self._issue(
            "dist.reduce_scatter", opts, inputs[0], outputs, build, outputs, inputs, opts.reduceOp
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_with_short_forms
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        tensor = _only(tensors)
        return self._issue("dist.broadcast", opts, tensor, tensors, _moves.broadcast, tensor, opts.rootRank)

    @_with_short_forms
    def allgather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        outputs = [output for outputs in lists for output in outputs]
        return self._issue(
            "dist.all_gather", opts, inputs[0], outputs, _moves.all_gather_lists, lists, inputs
        )

    def allgather_coalesced(self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> Any:
        return self.allgather(list(zip(*by_rank, strict=True)), inputs, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._issue("dist.all_gather", opts, inputs[0], outputs, _moves.all_gather, outputs, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_with_short_forms
    def gather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        outputs, input = lists[0] if lists else [], _only(inputs)
        return self._issue("dist.gather", opts, input, outputs, _moves.gather, outputs, input, opts.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self._issue(
            "dist.gather", opts, input, [output], _moves.gather_single, output, input, opts.rootRank
        )

    @_with_short_forms
    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        output, inputs = _only(outputs), lists[0] if lists else []
        return self._issue(
            "dist.scatter", opts, output, outputs, _moves.scatter, output, inputs, opts.rootRank
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._issue("dist.all_to_all", opts, inputs[0], outputs, _moves.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = _DEFAULTS,
    ) -> Work:
        arguments = _moves.all_to_all_single, output, input, output_rows, input_rows
        return self._issue("dist.all_to_all_single", opts, input, [output], *arguments)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = _DEFAULTS) -> Work:
        self._routes.settle_gpus()
        channel = self._routes.collectives(CPU if self._has_cpu else self._gpu_for_barrier(opts))
        plan, has_limit = channel.plan(), opts.timeout > timedelta(0)
        plan.barrier()
        plan.steps += reversed(channel.deliveries())
        if has_limit and channel.device != CPU and not opts.asyncOp:
            # On a GPU the ring's own deadline runs whether or not anyone waits.
            channel.ring.set_timeout(max(opts.timeout, self._routes.timeout))
        try:
            work = channel.run("dist.barrier", plan, [], opts.asyncOp or has_limit)
            work.default_timeout = opts.timeout if has_limit else None
            if has_limit and not opts.asyncOp:
                work.wait()
        finally:
            if has_limit:
                channel.ring.set_timeout(self._routes.timeout)
        return work

    def _gpu_for_barrier(self, opts: Any) -> torch.device:
        """The one that the caller names, or else the only one that this rank uses, or else the current one."""
        gpus = getattr(opts, "device_ids", None) or list(self._routes.job.gpus)
        return torch.device("cuda", gpus[0] if len(gpus) == 1 else torch.cuda.current_device())

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self.barrier(SimpleNamespace(asyncOp=False, timeout=timeout))

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._transfer(_only(tensors), peer, tag, sends=True)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._transfer(_only(tensors), peer, tag, sends=False)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._routes.transfer(_only(tensors), None, tag, sends=False)

    def _transfer(self, tensor: Tensor, peer: int, tag: int, sends: bool) -> Work | None:
        if tensor.is_cuda and self._joint is not None:
            self._batch.append((tensor, peer, sends))
            return self._joint
        if tensor.is_cuda and (frame := _batch_frame()):
            # The batch's first call makes all of it, and only that one returns a work.
            ops, works = frame.f_locals["p2p_op_list"], frame.f_locals["reqs"]
            return (
                None
                if works
                else self._exchange([(op.tensor, op.group_peer, op.op is dist.isend) for op in ops])
            )
        work = self._routes.transfer(tensor, peer, tag, sends)
        if self._joint is not None:
            self._joint.parts.append(work)
        return work

    def _exchange(self, batch: Sequence[Transfer]) -> Work:
        """On a GPU a batch is one call on the group's own ring, as with NCCL."""
        sends = [(tensor, peer) for tensor, peer, sends in batch if sends]
        receives = [(tensor, peer) for tensor, peer, sends in batch if not sends]
        outputs = [tensor for tensor, _ in receives]
        return self._issue(
            "dist.batch_isend_irecv", _DEFAULTS, batch[0][0], outputs, Plan.exchange, sends, receives
        )

    def _start_coalescing(self, device: torch.device) -> None:
        self._joint, self._batch = JointWork(), []

    def _end_coalescing(self, device: torch.device) -> Work:
        try:
            if self._batch:
                self._exchange(self._batch)
            return self._joint or Work()
        finally:
            self._joint, self._batch = None, []

    start_coalescing = _start_coalescing
    end_coalescing = _end_coalescing

    def shutdown(self) -> None:
        self._close(settle=True)

    def abort(self) -> None:
        self._close(settle=False)

    def _close(self, settle: bool) -> None:
        try:
            self._routes.close(settle)
        finally:
            if self._owns_job:
                self._routes.job.close(settle)

    def set_timeout(self, timeout: timedelta) -> None:
        self._routes.set_timeout(timeout)

    def _get_backend(self, device: torch.device) -> Any:
        """The group has none of torch's backend objects, but torch asks one what it can do."""
        return SimpleNamespace(
            name=self.getBackendName,
            supports_coalescing=device.type == "cuda",
            supports_splitting=False,
            supports_tensor_alloc=lambda _device: False,
        )

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes a group, torch would attach a recorder to the backend objects of these.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [CPU] * self._has_cpu + [torch.device("cuda")]

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
