"""The tests of Paddle's backend, for an interpreter that has Paddle.

Importing Paddle takes seconds, so a test's ranks are forked from this process, which only imports it:

    def test_total(ranks):
        assert ranks(2, lambda: float(total())) == [3.0, 3.0]
"""

import atexit
import os
import pickle
import signal
import sys
import traceback

os.environ["OMP_NUM_THREADS"] = "1"
# A message that quoted a test would hold the very words that the test looks for.
os.environ["RINGOPS_SHOW_SOURCE"] = "0"

import pytest
from ports import free_port, release_ports  # noqa: F401

import ringops.paddle  # noqa: F401

TIMEOUT = 240


def environments(nproc):
    """What Paddle's launcher gives each rank."""
    master, *endpoints = [f"127.0.0.1:{free_port()}" for _ in range(nproc + 1)]
    job = {"PADDLE_MASTER": master, "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints)}
    job |= {"PADDLE_TRAINERS_NUM": str(nproc), "PADDLE_LOCAL_SIZE": str(nproc)}
    return [
        job | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
        for rank, endpoint in enumerate(endpoints)
    ]


def be_rank(variables, function, arguments, result):
    status = 1
    try:
        os.environ.update(variables)
        os.chdir(result.parent)
        atexit._clear()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(TIMEOUT)
        result.write_bytes(pickle.dumps(function(*arguments)))
        status = 0
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


@pytest.fixture
def ranks(tmp_path_factory):
    """Returns each rank's result, or None if it left none."""

    def ranks(nproc, function, *arguments, statuses=None):
        folder, pids = tmp_path_factory.mktemp("job"), []
        results = [folder / str(rank) for rank in range(nproc)]
        for variables, result in zip(environments(nproc), results, strict=True):
            pids.append(os.fork() or be_rank(variables, function, arguments, result))
        ended = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        assert ended == (statuses or [0] * nproc), "see the ranks' output"
        return [pickle.loads(result.read_bytes()) if result.exists() else None for result in results]

    return ranks


@pytest.fixture(params=[True, False], ids=["unified", "legacy"])
def unified(request, monkeypatch):
    """Runs the test twice: the ranks that it starts get each value of the flag."""
    monkeypatch.setenv("FLAGS_dynamic_static_unified_comm", str(request.param))
    return request.param
