from collections.abc import Sequence

__version__: str

def run_command(prelude: Sequence[str], arguments: Sequence[str]) -> int: ...
