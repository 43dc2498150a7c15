"""Operators by name, and checking and running programs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from . import _native
from ._errors import InvalidError
from ._job import job
from ._native import Program, Tensor


class TensorLike(Protocol):
    """A tensor of numpy, torch, Paddle or any other library that speaks DLPack."""

    def __dlpack__(self) -> Any: ...


class Op:
    """An operator, built once from its type and attributes. `ringops ops` lists them.

    >>> gather = Op("c_allgather", ring_id=0)
    >>> numpy.from_dlpack(gather({"X": x})["Out"])
    """

    def __init__(self, name: str, /, **attrs: float | str | Sequence[float | str]) -> None:
        self._operator = _native.Operator(name, attrs)

    def __call__(
        self,
        inputs: Mapping[str, TensorLike] | None = None,
        outputs: Mapping[str, TensorLike | None] | None = None,
    ) -> dict[str, Tensor]:
        """Runs it on tensors that lie on this rank's device, waits, and returns the outputs by slot.

        An output that is given is written without a copy, and may be the input if the operator works
        in place. The others are made; an optional one only if it is given as None.
        """
        return self._operator.run(job(), dict(inputs or {}), dict(outputs or {}))


@dataclass(frozen=True)
class Report:
    """What a check that found no fault has to say.

    Attributes:
        calls: How many collectives and transfers were matched.
        undecided: A sentence for each thing that only running can tell, such as a dynamic size.
        opaque_operators: The types that ringops cannot run, whose declared shapes were trusted.
    """

    calls: int
    undecided: list[str]
    opaque_operators: list[str]


def check(
    programs: Sequence[Program],
    *,
    startups: Sequence[Program] | None = None,
    inputs: Sequence[Mapping[str, TensorLike]] | None = None,
) -> Report:
    """Checks all ranks' programs against each other, with no job and no device, and raises a fault.

    Each argument has an item for each rank. Only the dtypes and shapes of `inputs` are read.
    """
    for name, items in (("startups", startups), ("inputs", inputs)):
        if items is not None and len(items) != len(programs):
            raise InvalidError(f"{name} needs an item for each rank: {len(programs)}, not {len(items)}")
    ranks = [
        (program, startups[rank] if startups else None, dict(inputs[rank]) if inputs else {})
        for rank, program in enumerate(programs)
    ]
    return Report(*_native.check(ranks))


class Executor:
    """Runs a program any number of times. All ranks make their executors together.

    Args:
        program: This rank's program.
        fetch: The variables that a run returns. The default is those that the program names.
        startup: A program with no inputs, which runs once now to make rings and parameters.
        optimize: False runs every operator as written.
    """

    def __init__(
        self,
        program: Program,
        fetch: Sequence[str] | None = None,
        *,
        startup: Program | None = None,
        optimize: bool = True,
    ) -> None:
        names = program.default_fetch if fetch is None else [fetch] if isinstance(fetch, str) else fetch
        self._runner = _native.Runner(job(), program, list(dict.fromkeys(names)), startup, optimize)

    @property
    def inputs(self) -> list[str]:
        """The variables that the program reads before it writes them."""
        return self._runner.inputs

    def run(self, feed: Mapping[str, TensorLike] | None = None) -> dict[str, Tensor]:
        """Copies `feed` in, runs the program, and returns copies on the CPU of the fetched variables.

        An input keeps its value until it is fed again or overwritten. Persistable ones carry over.
        """
        return self._runner.run(dict(feed or {}))
