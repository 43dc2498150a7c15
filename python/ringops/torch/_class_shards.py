"""A head's rows in a state dict. Importing DTensor takes long, so this module is loaded at the first need."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import InvalidError
from ._heads import share
from ._peers import Peers

_aten = torch.ops.aten
# With the pointwise operators, these leave each row where it is.
_ROW_BY_ROW = {
    *(
        _aten.alias,
        _aten.clone,
        _aten.copy_,
        _aten.detach,
        _aten._to_copy,
        _aten._pin_memory,
        _aten.is_pinned,
    ),
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.zero_, _aten.fill_),
    *(_aten.equal, _aten.allclose, _aten.is_same_size, _aten._has_compatible_shallow_copy_type),
}


class _Shares(Shard):
    """Tells `broadcast_from_rank0` which rows to cut for a rank."""

    def _local_shard_size_and_offset(
        self, curr_local_size: int, num_chunks: int, rank: Any
    ) -> tuple[int, Any]:
        own = share(curr_local_size, rank, num_chunks)
        return len(own), own.start


class ClassShards(DTensor):
    """A DTensor that is sharded by rows as a head's classes are, which may differ from `torch.chunk`'s way.

    torch's own rules would misplace those rows, so it never lets them see it. It pickles as this rank's
    plain tensor.
    """

    classes: range

    @classmethod
    def of(cls, rows: Tensor, classes: range, num_classes: int, group: dist.ProcessGroup) -> "ClassShards":
        mesh = DeviceMesh.from_group(group, "cpu" if rows.is_meta else rows.device.type)
        return cls._on(rows, classes, num_classes, mesh)

    @classmethod
    def _on(cls, rows: Tensor, classes: range, num_classes: int, mesh: DeviceMesh) -> "ClassShards":
        whole = torch.empty(num_classes, *rows.shape[1:], dtype=rows.dtype, device="meta")
        spec = DTensor.from_local(whole, mesh, [_Shares(0)], shape=whole.shape, stride=whole.stride())._spec
        shards = cls(rows, spec, requires_grad=False)
        shards.classes = classes
        return shards

    def _with(self, rows: Tensor) -> "ClassShards":
        return self._on(rows, self.classes, len(self), self.device_mesh)

    def full_tensor(self, **_: Any) -> Tensor:
        peers = Peers(self.device_mesh.get_group(), self.device)
        peers.agree("full_tensor of a PartialFC's state", {"the shape": list(self.shape)})
        return peers.join(
            self._local_tensor, [len(share(len(self), rank, peers.size)) for rank in range(peers.size)]
        )

    def redistribute(
        self, device_mesh: DeviceMesh | None = None, placements: Sequence[Any] | None = None, **options: Any
    ) -> DTensor:
        whole = DTensor.from_local(self.full_tensor(), self.device_mesh, [Replicate()])
        return whole.redistribute(device_mesh, placements, **options)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Some versions of torch pass over a DTensor's own `__torch_dispatch__`, but none over a mode.
        with torch._C.DisableTorchFunctionSubclass(), _OnOwnRows():  # type: ignore[no-untyped-call]
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._local_tensor.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> "ClassShards":
        return self._with(self._local_tensor.clone())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ClassShards({self._local_tensor}, classes={self.classes} of {len(self)})"

    # How `torch.distributed.checkpoint` learns where a rank's part lies.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        offsets = torch.Size([self.classes.start, *[0] * (self.ndim - 1)])
        return [ChunkStorageMetadata(offsets, self._local_tensor.shape)]

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        (chunk,) = self.__create_chunk_list__()
        data = TensorWriteData(chunk, TensorProperties.create_from_tensor(self._local_tensor), self.shape)
        return [
            WriteItem(index=MetadataIndex(fqn, chunk.offsets), type=WriteItemType.SHARD, tensor_data=data)
        ]


class _OnOwnRows(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = next((each for each in tree_leaves((args, kwargs)) if isinstance(each, ClassShards)), None)
        if first is None:
            return func(*args, **kwargs)
        if func.overloadpacket is _aten.new_empty and tuple(args[1]) == first.shape:
            args = first, first._local_tensor.shape
        elif func.overloadpacket not in _ROW_BY_ROW and torch.Tag.pointwise not in func.tags:
            raise InvalidError(
                f"{func} cannot run on a PartialFC's sharded state; use its to_local() or full_tensor()"
            )

        def local(tensor: Tensor) -> Tensor:
            if isinstance(tensor, DTensor):
                return own_rows(tensor, first.classes)
            return tensor[first.classes.start : first.classes.stop] if tensor.shape == first.shape else tensor

        local_args, local_kwargs = tree_map_only(Tensor, local, (args, kwargs))
        if not func._schema.is_mutable:
            return tree_map_only(Tensor, first._with, func(*local_args, **local_kwargs))
        written = kwargs.get("out", args[0])
        if not isinstance(written, ClassShards) and written.shape == first.shape:
            raise InvalidError(
                f"{func} would write only this rank's classes of a PartialFC; use its full_tensor()"
            )
        func(*local_args, **local_kwargs)
        return written


def own_rows(tensor: Any, classes: range) -> Tensor:
    """These rows of a DTensor. Unless it is a `ClassShards`, all ranks of its mesh call this together."""
    if not isinstance(tensor, ClassShards):
        is_cut = type(tensor.placements[0]) is _Shares
        rows: Tensor = (
            tensor.to_local() if is_cut else _gathered(tensor)[classes.start : classes.stop].clone()
        )
        return rows
    if tensor.classes != classes:
        raise InvalidError(f"the state has the classes in {tensor.classes}, and this rank needs {classes}")
    return tensor._local_tensor


def _gathered(tensor: DTensor) -> Tensor:
    """Rows are joined here, since `full_tensor` crashes torch 2.11 for a CUDA tensor on Gloo."""
    if tensor.placements != (Shard(0),):
        return tensor.full_tensor()
    peers = Peers(tensor.device_mesh.get_group(), tensor.device)
    chunk = -(-len(tensor) // peers.size)
    lengths = [len(range(len(tensor))[rank * chunk :][:chunk]) for rank in range(peers.size)]
    return peers.join(tensor.to_local(), lengths)
