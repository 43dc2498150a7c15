"""Fixtures that run a test's function on several processes.

The function stands at the top level of a test module, and its arguments and result are pickled:

    def total(scale):
        ...

    def test_total(launch):
        assert launch(total, 2, 0.5) == [1.5, 1.5]
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

import pytest
from ports import free_port, release_ports  # noqa: F401

import ringops

RANK_MAIN = str(Path(__file__).with_name("rank_main.py"))
PACKAGE_HOME = str(Path(ringops.__file__).parent.parent)
# A message that quoted a test would hold the very words that the test looks for.
os.environ["RINGOPS_SHOW_SOURCE"] = "0"


def press_control_c_during(call):
    """The thread that sends the signal runs only if the waiting one has released the GIL."""

    def press():
        while not is_calling:
            time.sleep(0.01)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)

    # A shell's background jobs ignore SIGINT, and would pass that on.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    is_calling = False
    # This blocks, so the delay starts only afterwards.
    threading.Thread(target=press).start()
    is_calling = True
    call()


def let_nccl_share_the_gpu():
    """NCCL lets ranks share a GPU only if it takes them for different hosts."""
    os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {"NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


def run_job(commands, function, nproc, arguments, statuses, timeout):
    """Runs (command, variables) pairs, and returns each rank's result, or None if it left none."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        shared = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": PACKAGE_HOME}
        processes = [
            subprocess.Popen([*command, RANK_MAIN, folder], env=shared | variables)
            for command, variables in commands
        ]
        deadline = time.monotonic() + timeout
        try:
            ended = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
        finally:
            for process in processes:
                # torchrun ends its ranks on this signal, and would leave them behind if killed.
                process.terminate()
                process.send_signal(signal.SIGCONT)
            for process in processes:
                process.wait()
        assert ended == (statuses or [0] * len(processes)), "see the ranks' output"
        results = [Path(folder, str(rank)) for rank in range(nproc)]
        return [pickle.loads(result.read_bytes()) if result.exists() else None for result in results]


@pytest.fixture
def launch():
    """Starts the ranks directly, with the variables that both ringops and torch read."""

    def launch(function, nproc, *arguments, env=None, statuses=None, timeout=240, python=sys.executable):
        job = {"RINGOPS_JOB": uuid.uuid4().hex, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        job |= {"WORLD_SIZE": str(nproc), "LOCAL_WORLD_SIZE": str(nproc), **(env or {})}
        commands = [([python], job | {"RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(nproc)]
        return run_job(commands, function, nproc, arguments, statuses, timeout)

    return launch


@pytest.fixture
def torchrun():
    """Starts the ranks with torchrun."""

    def torchrun(function, nproc, *arguments, env=None, timeout=480):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={nproc}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return run_job([(command, env or {})], function, nproc, arguments, None, timeout)

    return torchrun


@pytest.fixture(params=[True, False], ids=["unified", "legacy"])
def unified(request, monkeypatch):
    """Runs the test twice: the ranks that it starts get each value of the flag."""
    monkeypatch.setenv("FLAGS_dynamic_static_unified_comm", str(request.param))
    return request.param
