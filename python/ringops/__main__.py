"""The `ringops` command."""

import os
import signal
import sys

from . import _native

# A rank needs nothing but this package, so it skips the search for others, which also keeps a
# folder named ringops in the working directory from being taken for it.
_RANK = "import sys; sys.path.append(sys.argv.pop(1)); from ringops.__main__ import main; main()"


def main() -> None:
    """Runs the process's command line and exits with its status."""
    # Python's handler would only take note of Ctrl-C, until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Python ignores this one, and so would a command under `ringops exec`.
    if sys.argv[1:2] == ["exec"]:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    sys.exit(_native.run_command(["-I", "-S", "-c", _RANK, home], ["ringops", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
