"""A group's calls, under the names and with the arguments that c10d gives a backend."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidError, MismatchError
from . import _moves, _reductions
from ._plan import Plan
from ._routes import CPU, Routes
from ._work import CpuWork, JointWork, Work

# The most axes that ranks compare in a sparse tensor.
_SPARSE_DIMS = 64

Tensors = Sequence[Tensor]
Transfer = tuple[Tensor, int, bool]
"""A tensor, its peer, and whether it is sent."""

# c10d's value for a call that has no timeout of its own.
NO_TIMEOUT = timedelta(milliseconds=-1)
# A wait takes a timeout of 0 for none.
_SHORTEST_TIMEOUT = timedelta(milliseconds=1)
_DEFAULTS = SimpleNamespace(asyncOp=True)


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise InvalidError(f"a rank passes one tensor or list to a call, not {len(tensors)}")
    return tensors[0]


class _Batch(threading.local):
    """The calls that a thread coalesces."""

    def __init__(self) -> None:
        self.work: JointWork | None = None
        # The sends and receives on a GPU, which wait for the batch's end.
        self.transfers: list[Transfer] = []
        # If the batch ends by itself: the number of transfers that it then has, and the frame that makes them.
        self.length: int | None = None
        self.maker: FrameType | None = None

    def clear(self) -> None:
        self.work, self.transfers, self.length, self.maker = None, [], None, None

    def clear_if_cut_short(self) -> None:
        """An exception may have left its maker before the last transfer."""
        frame = inspect.currentframe()
        while frame is not None and frame is not self.maker:
            frame = frame.f_back
        if frame is not self.maker:
            self.clear()


class Calls:
    def __init__(self, routes: Routes, has_cpu: bool) -> None:
        self.routes, self.has_cpu = routes, has_cpu
        self.bound_device: torch.device | None = None
        self.sequence_number = 0
        self._batch = _Batch()
        # `Join` counts ranks by an all-reduce of one number, and leaves its work to DDP's C++ code.
        # That code does not keep a Python object alive.
        self._counts: deque[Work] = deque(maxlen=1024)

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
        channel, is_async = self.routes.collectives(some.device), opts.asyncOp
        if not is_async:
            channel.catch_up()
        plan = channel.plan(is_async)
        build(plan, *arguments)
        self.sequence_number += build is not Plan.exchange
        work = channel.run(label, plan, outputs, is_async)
        if self._batch.work is not None:
            self._batch.work.parts.append(work)
            if self._batch.maker is not None:
                self._batch.clear_if_cut_short()
        return work

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        first = tensors[0]
        if (
            not opts.asyncOp
            and len(tensors) == 1
            and (call := _reductions.plain_all_reduce(first, opts.reduceOp))
        ):
            work = self.routes.collectives(first.device).run_plain("dist.all_reduce", call)
            if work is not None:
                self.sequence_number += 1
                return work
        if first.is_sparse:
            return self._allreduce_sparse(_only(tensors), opts.reduceOp)
        work = self._issue(
            "dist.all_reduce", opts, first, tensors, _reductions.all_reduce, tensors, opts.reduceOp
        )
        if type(work) is CpuWork:
            work.ends_with_backward = True
        if opts.asyncOp and first.shape == (1,) and first._base is None and not first.requires_grad:
            self._counts.append(work)
        return work

    allreduce_coalesced = allreduce

    def _allreduce_sparse(self, tensor: Tensor, op: Any) -> Work:
        """Its size must be known first, so it ends before it returns."""
        if op.op != dist.ReduceOp.SUM:
            raise InvalidError(f"ReduceOp.{op.op.name} cannot reduce sparse tensors")
        own, device = tensor.detach().coalesce(), tensor.device
        # One size on all ranks, whatever their shapes, so that this call itself cannot mismatch.
        header = [own._nnz(), own.sparse_dim(), own.dim(), *own.shape, *[0] * _SPARSE_DIMS][
            : 3 + _SPARSE_DIMS
        ]
        headers = torch.empty(len(self.routes.members), len(header), dtype=torch.int64, device=device)
        self.all_gather_single(headers, torch.tensor(header, device=device), _DEFAULTS).wait()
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
            for rank, (_, sparse_dims, dims, *shape) in zip(self.routes.members, headers, strict=True)
        ]
        for side, header in zip(sides, headers, strict=True):
            if header[1:] != headers[0][1:]:
                where = f"dist.all_reduce of sparse tensors on {self.routes.name}"
                raise MismatchError(f"ranks disagree on the shape in {where}: {sides[0]}, but {side}")
        return [header[0] for header in headers]

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor, op, root = _only(tensors), opts.reduceOp, opts.rootRank
        return self._issue("dist.reduce", opts, tensor, tensors, _reductions.reduce, tensor, tensor, op, root)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        output, build = _only(outputs), _reductions.reduce_scatter_list
        return self._issue(
            "dist.reduce_scatter", opts, output, outputs, build, output, _only(inputs), opts.reduceOp
        )

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        build = _reductions.reduce_scatter
        return self._issue(
            "dist.reduce_scatter", opts, inputs[0], outputs, build, outputs, inputs, opts.reduceOp
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        tensor = _only(tensors)
        return self._issue("dist.broadcast", opts, tensor, tensors, _moves.broadcast, tensor, opts.rootRank)

    def allgather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        outputs = [output for outputs in lists for output in outputs]
        return self._issue(
            "dist.all_gather", opts, inputs[0], outputs, _moves.all_gather_lists, lists, inputs
        )

    def allgather_coalesced(self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any) -> Any:
        return self.allgather(list(zip(*by_rank, strict=True)), inputs, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._issue("dist.all_gather", opts, inputs[0], outputs, _moves.all_gather, outputs, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def gather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        outputs, input = lists[0] if lists else [], _only(inputs)
        return self._issue("dist.gather", opts, input, outputs, _moves.gather, outputs, input, opts.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._issue(
            "dist.gather", opts, input, [output], _moves.gather_single, output, input, opts.rootRank
        )

    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        output, inputs = _only(outputs), lists[0] if lists else []
        return self._issue(
            "dist.scatter", opts, output, outputs, _moves.scatter, output, inputs, opts.rootRank
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._issue("dist.all_to_all", opts, inputs[0], outputs, _moves.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any,
    ) -> Work:
        arguments = _moves.all_to_all_single, output, input, output_rows, input_rows
        return self._issue("dist.all_to_all_single", opts, input, [output], *arguments)

    def barrier(self, opts: Any) -> Work:
        self.routes.settle_gpus()
        # Without a GPU either, the CPU's error says what the build lacks.
        on_cpu = self.has_cpu or not torch.cuda.is_available()
        channel = self.routes.collectives(CPU if on_cpu else self._gpu_for_barrier(opts))
        limit = max(opts.timeout, _SHORTEST_TIMEOUT) if opts.timeout >= timedelta(0) else None
        plan = channel.plan()
        plan.barrier()
        plan.steps += reversed(channel.deliveries())
        self.sequence_number += 1
        if limit and channel.device != CPU and not opts.asyncOp:
            # On a GPU the ring's own deadline runs whether or not anyone waits.
            channel.ring.set_timeout(max(limit, self.routes.timeout))
        try:
            work = channel.run("dist.barrier", plan, [], opts.asyncOp or bool(limit))
            if limit:
                work.default_timeout = limit
                if not opts.asyncOp:
                    work.wait()
        finally:
            if limit:
                channel.ring.set_timeout(self.routes.timeout)
        return work

    def _gpu_for_barrier(self, opts: Any) -> torch.device:
        """The first there is of: the caller's, the group's, the only one that this rank uses, the current one."""
        if opts.device_ids:
            return torch.device("cuda", opts.device_ids[0])
        if self.bound_device is not None and self.bound_device.type == "cuda":
            return self.bound_device
        gpus = list(self.routes.job.gpus)
        return torch.device("cuda", gpus[0] if len(gpus) == 1 else torch.cuda.current_device())

    def monitored_barrier(self, timeout: timedelta) -> None:
        self.barrier(SimpleNamespace(asyncOp=False, timeout=timeout, device_ids=[]))

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work | None:
        return self._transfer(_only(tensors), peer, tag, sends=True)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work | None:
        return self._transfer(_only(tensors), peer, tag, sends=False)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work | None:
        return self._transfer(_only(tensors), None, tag, sends=False)

    def _transfer(self, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Work | None:
        batch = self._batch
        if batch.maker is not None:
            batch.clear_if_cut_short()
        if batch.work is None:
            return self.routes.transfer(tensor, peer, tag, sends)
        if batch.length is None and not tensor.is_cuda:
            batch.work.parts.append(work := self.routes.transfer(tensor, peer, tag, sends))
            return work
        if peer is None:
            batch.clear()
            raise InvalidError("a receive on CUDA must name its source, as with NCCL")
        batch.transfers.append((tensor, peer, sends))
        if batch.length is None:
            return batch.work
        return self.end_coalescing() if len(batch.transfers) == batch.length else None

    def start_coalescing(self, length: int | None = None, maker: FrameType | None = None) -> None:
        """With a `length`, that many transfers from `maker` are a batch, whose last returns the work of all."""
        batch = self._batch
        batch.work, batch.transfers, batch.length, batch.maker = JointWork(), [], length, maker

    def end_coalescing(self) -> Work:
        """On a GPU, the batch's sends and receives are one call on the group's own ring, as with NCCL."""
        batch = self._batch
        sends = [(tensor, peer) for tensor, peer, sends in batch.transfers if sends]
        receives = [(tensor, peer) for tensor, peer, sends in batch.transfers if not sends]
        try:
            if batch.transfers:
                some, outputs = batch.transfers[0][0], [tensor for tensor, _ in receives]
                self._issue(
                    "dist.batch_isend_irecv", _DEFAULTS, some, outputs, Plan.exchange, sends, receives
                )
            return batch.work or Work()
        finally:
            batch.clear()
