"""The exit status of a rank whose calls failed, by whether its program saw that."""

import atexit
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from conftest import PACKAGE_HOME
from torch_rig import TIMEOUT

import ringops

# Run by a handler that was registered before the first group was made.
AT_EXIT = []


def mismatch(rank, group=None):
    return dist.all_reduce(torch.ones(4 + rank), group=group, async_op=True)


def handle(wait):
    with pytest.raises(ringops.Error):
        wait()


def unawaited(rank):
    mismatch(rank)


def unawaited_with_a_status_of_its_own(rank):
    mismatch(rank)
    sys.exit(3)


def future_ignored(rank):
    done = threading.Event()
    mismatch(rank).get_future().add_done_callback(lambda _: done.set())
    done.wait()


def unawaited_after_a_handled_error(rank):
    handle(mismatch(rank, dist.new_group()).wait)
    mismatch(rank)


def unawaited_and_destroyed_at_exit(rank):
    atexit.register(dist.destroy_process_group)
    mismatch(rank)


def handled_from_the_result(rank):
    handle(mismatch(rank).result)


def called_by_an_earlier_exit_handler(rank):
    AT_EXIT.extend([dist.barrier, dist.destroy_process_group])


def receive_feeds_a_group_that_is_destroyed_later(rank):
    group, data = dist.new_group(), torch.zeros(1)
    if rank == 0:
        dist.irecv(data, 1, group)
    else:
        time.sleep(0.3)
        dist.send(torch.ones(1), 0, group)
    dist.all_reduce(data, async_op=True)
    dist.destroy_process_group()
    assert data.item() == 1


def handled(rank):
    first, _same_failure = mismatch(rank), mismatch(rank)
    handle(first.wait)


def handled_in_a_callback(rank):
    with pytest.raises(RuntimeError, match="disagree"):
        mismatch(rank).get_future().then(lambda future: future.value()).wait()


def handled_from_destroy(rank):
    mismatch(rank)
    handle(dist.destroy_process_group)


def send_never_received(rank):
    if rank == 0:
        dist.isend(torch.ones(1), 1)


def buffered_send_never_received(rank):
    if rank == 0:
        dist.send(torch.ones(1), 1, tag=1)
        dist.send(torch.ones(1), 1, tag=2)
    else:
        dist.recv(torch.ones(1), 0, tag=2)


def receive_never_met(rank):
    dist.irecv(torch.ones(1), 1 - rank)
    dist.irecv(torch.ones(1), tag=1)


def receive_met_wrongly(rank):
    if rank == 0:
        handle(lambda: dist.send(torch.ones(1), 1))
    else:
        work = dist.irecv(torch.ones(2), 0)
        while not work.is_completed():
            pass


def given_up(rank):
    if rank == 0:
        handle(lambda: dist.group.WORLD.monitored_barrier(TIMEOUT * 0))
    dist.barrier(dist.new_group())


STATUSES = {
    unawaited: [1, 1],
    unawaited_with_a_status_of_its_own: [3, 3],
    future_ignored: [1, 1],
    unawaited_after_a_handled_error: [1, 1],
    unawaited_and_destroyed_at_exit: [1, 1],
    handled_from_the_result: [0, 0],
    called_by_an_earlier_exit_handler: [0, 0],
    receive_feeds_a_group_that_is_destroyed_later: [0, 0],
    handled: [0, 0],
    handled_in_a_callback: [0, 0],
    handled_from_destroy: [0, 0],
    send_never_received: [1, 0],
    buffered_send_never_received: [0, 1],
    receive_never_met: [0, 0],
    receive_met_wrongly: [0, 1],
    given_up: [0, 0],
}

# Ranks are forked from one process, since importing torch takes seconds. They leave as a script does.
SCRIPT = """
import atexit, gc, multiprocessing, os, sys
import torch.distributed as dist
from test_torch_exit import AT_EXIT, STATUSES, TIMEOUT, unawaited

def run(case, rank, name):
    atexit.register(lambda: ([step() for step in AT_EXIT], print("handler ", end="")))
    dist.init_process_group("ringops", f"file://{sys.argv[1]}/{name}", TIMEOUT, 2, rank)
    case(rank)

gc.freeze()
for case in STATUSES:
    pids = [os.fork() or sys.exit(run(case, rank, case.__name__)) for rank in range(2)]
    print(case.__name__, [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids], flush=True)

ranks = [multiprocessing.get_context("fork").Process(target=run, args=(unawaited, rank, "fork")) for rank in range(2)]
for step in "start", "join":
    [getattr(rank, step)() for rank in ranks]
print("multiprocessing", [rank.exitcode for rank in ranks])
"""


def test_the_status_tells_of_failures_that_the_program_never_saw(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{PACKAGE_HOME}:{__file__.rpartition('/')[0]}")
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
    *lines, last = done.stdout.splitlines()
    expected = [f"handler handler {case.__name__} {statuses}" for case, statuses in STATUSES.items()]
    assert lines == expected and last.endswith("multiprocessing [1, 1]"), done.stderr
    assert (
        "rank 1 never waited for a call that failed: MismatchError: ranks disagree on the count"
        in done.stderr
    )
    assert "Traceback" not in done.stderr
