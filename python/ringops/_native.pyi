from collections.abc import Sequence
from typing import final

__version__: str

def run_command(prelude: Sequence[str], arguments: Sequence[str]) -> int: ...

# Tensors are DLPack capsules.
@final
class Kernels:
    HEADER_WORDS: int
    SUMMARY_WORDS: int
    def __new__(cls, gpu: int | None) -> Kernels: ...
    def on(self, stream: int) -> Kernels: ...
    def take_fault(self) -> None: ...
    def describe(self, shard: tuple[int, ...], labels: object, header: object) -> None: ...
    def sample_scratch_words(self, shard: tuple[int, ...], batch: int) -> int: ...
    def sample(
        self,
        shard: tuple[int, ...],
        seed: int,
        labels: object,
        headers: object,
        scratch: object,
        remapped: object,
        sampled: object,
    ) -> int: ...
    def loss_scratch_bytes(self, dtype: str, rows: int, classes: int) -> int: ...
    def summarise(self, shard: object, logits: object, scratch: object, summaries: object) -> None: ...
    def finish(
        self,
        shard: object,
        logits: object,
        scratch: object,
        summaries: object,
        losses: object,
        log_sums: object,
    ) -> None: ...
    def loss_gradient(
        self,
        shard: object,
        logits: object,
        scratch: object,
        log_sums: object,
        losses_grad: object,
        logits_grad: object,
    ) -> None: ...
    def normalise(self, table: object, rows: object, units: object) -> None: ...
    def normalise_grad(self, table: object, rows: object, units_grad: object, rows_grad: object) -> None: ...
    def descend(
        self,
        descent: tuple[float, float, float, bool],
        rows: object,
        positions: object,
        values: object,
        table: object,
        velocity: object,
    ) -> None: ...
