"""Runs torch's own distributed_test.py on three CPU ranks of ringops. A test must pass wherever Gloo does.

The suite is loaded as for Gloo, so that none of Gloo's tests is skipped for the backend's name, and the
groups that a test asks of Gloo are served too. A test that does not pass is run again on Gloo itself.
The ranks are forked, since importing torch takes seconds.
"""

import argparse
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
import unittest
from collections import Counter
from pathlib import Path

RANKS = 3
TIMEOUT_SECONDS = 120
# torch reads these while it is imported.
os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": str(RANKS), "CUDA_VISIBLE_DEVICES": ""}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}

from torch.testing._internal import common_distributed

import ringops.torch

# The original finds out only in the ranks.
common_distributed.skip_if_no_gpu = unittest.skip("needs a GPU")

from torch.testing._internal.distributed import distributed_test

SKIP_STATUSES = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}

# The first kind of exception: these build no model for a backend whose name they do not know, so they ask for
# "gloo", and ringops serves that.
NEED_GLOOS_NAME = {
    "test_accumulate_gradients_no_sync",
    "test_accumulate_gradients_no_sync_allreduce_hook",
    "test_accumulate_gradients_no_sync_allreduce_with_then_hook",
    "test_accumulate_gradients_no_sync_grad_is_view",
}
# The second kind: these expect an error in Gloo's words. They run whole, and must get one in ours.
OWN_WORDING = {
    "test_barrier_timeout_full_group": "timed out after 1s: rank 0 waits for ranks 1, 2 in",
    "test_monitored_barrier_gloo": "timed out after 2s: rank [02] waits for rank 1 in",
    "test_monitored_barrier_gloo_rank_0_timeout": "timed out after 1ms: rank 0 waits for ranks 1, 2 in",
    "test_monitored_barrier_gloo_subgroup": "timed out after 100ms: rank 0 waits for rank 1 in",
}


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    wording = None

    def assertRaisesRegex(self, kind, pattern, *arguments, **named):
        return super().assertRaisesRegex(kind, self.wording or pattern, *arguments, **named)


def run_rank(rank, name, backend, folder):
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    os.environ["TEMP_DIR"] = str(folder)
    distributed_test.INIT_METHOD = f"file://{folder}/second_store"
    if backend == "ringops":
        ringops.torch.serve_as("gloo")
        Suite.wording = OWN_WORDING.get(name)
        if name not in NEED_GLOOS_NAME:
            distributed_test.BACKEND = os.environ["BACKEND"] = backend
    pipe, _other_end = multiprocessing.Pipe()
    Suite._run(rank, name, str(folder / "store"), pipe)


def run_test(name, backend):
    """Returns "passed", "skipped" or "failed", and the ranks' output."""
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        (folder / "barrier").mkdir()
        (folder / "test_dir").mkdir()
        (folder / "log").touch()
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=run_rank, args=(rank, name, backend, folder)) for rank in range(RANKS)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            statuses = [rank.exitcode for rank in ranks]
            if None not in statuses or any(statuses):
                break
            running = [rank.sentinel for rank, status in zip(ranks, statuses) if status is None]
            multiprocessing.connection.wait(running, deadline - time.monotonic())
        for rank in ranks:
            rank.kill()
            rank.join()
        output = (folder / "log").read_text(errors="replace") + f"exit statuses: {statuses}\n"
    if statuses == [0] * RANKS:
        return "passed", output
    return "skipped" if any(statuses) and set(statuses) <= {None, 0, *SKIP_STATUSES} else "failed", output


def judge(name):
    """Returns the test's verdict, and the output of a failure."""
    test = getattr(Suite, name)
    if getattr(test, "__unittest_skip__", False) or getattr(test, "_skipped_reason", None):
        return "not for 3 CPU ranks", ""
    outcome, output = run_test(name, "ringops")
    if outcome == "passed":
        return "passed with an exception" if name in {*NEED_GLOOS_NAME, *OWN_WORDING} else "passed", ""
    reference, _ = run_test(name, "gloo")
    return ("FAILED", output) if reference == "passed" else (f"{reference} on Gloo too", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tests' names")
    pattern = parser.parse_args().pattern
    names = unittest.defaultTestLoader.getTestCaseNames(Suite)
    names = [name for name in names if re.search(pattern, name)]
    verdicts = Counter()
    for name in names:
        start = time.monotonic()
        verdict, output = judge(name)
        verdicts[verdict] += 1
        if not verdict.startswith("not for"):
            print(f"{name}: {verdict} ({time.monotonic() - start:.1f} s)\n{output}".rstrip(), flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    return verdicts["FAILED"] > 0 or not any(verdict.startswith("passed") for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
