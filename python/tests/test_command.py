"""The `ringops` command, as the package provides it."""

import subprocess
import sys
from pathlib import Path

from conftest import PACKAGE_HOME

EXAMPLES = Path(__file__).parents[2] / "examples"


def ringops(*arguments):
    command = [sys.executable, "-m", "ringops", *map(str, arguments)]
    return subprocess.run(command, cwd=PACKAGE_HOME, capture_output=True, text=True, timeout=120, check=False)


def test_nproc_starts_ranks(unified):
    done = ringops("run", EXAMPLES / "five_families.toml", "--nproc", 2)
    assert done.returncode == 0, done.stderr
    assert "rank 0" in done.stdout and "rank 1" in done.stdout


def test_failures_have_their_exit_status():
    absent, usage = ringops("show", "absent.toml"), ringops("frobnicate")
    assert (absent.returncode, usage.returncode) == (1, 2)
    assert "absent.toml" in absent.stderr
    assert "Usage: ringops" in usage.stderr
