"""ringops for torchft, which must be installed."""

from typing import Any

from torch._C._distributed_c10d import ProcessGroup, Store
from torchft.process_group import ProcessGroupWrapper

from ._group import NAME, create_group

__all__ = ["ProcessGroupRingops"]

# To mypy it is a class only where torchft is installed.
_Wrapper: Any = ProcessGroupWrapper


class ProcessGroupRingops(_Wrapper):  # type: ignore[misc]
    """Takes the place of torchft's `ProcessGroupGloo` or `ProcessGroupNCCL`, and the same `timeout`.

    Each quorum gets a new group. Errors name its ranks, which are the replicas' positions in the quorum.
    """

    def _create_pg(self, store: Store, rank: int, world_size: int) -> ProcessGroup:
        name = "torchft" if self._quorum_id is None else f"torchft quorum {self._quorum_id}"
        return create_group(store, rank, world_size, self._timeout, name=name)

    def shutdown(self) -> None:
        """torchft only drops its reference, which would leave the group in its job until the process ends."""
        self.abort(errored=False)

    def getBackendName(self) -> str:
        return f"torchft-{NAME}"
