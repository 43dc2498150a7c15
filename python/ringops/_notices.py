"""What the package says by itself, on stderr."""

import contextlib
import sys


def print_notice(text: str) -> None:
    # The process may have no stderr, or a closed one.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"ringops: {text}\n")
        sys.stderr.flush()
