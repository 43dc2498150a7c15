"""A mistake in a Paddle script is named, with the script's line."""

import inspect
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import paddle
import paddle.distributed as dist
import pytest
from paddle import static
from test_static import enable_static

import ringops


def next_line():
    return f"test_failures.py:{inspect.currentframe().f_back.f_lineno + 1}"


def failure_of(function):
    """A rank's function, which returns what `function` raises and the lines that it has noted."""

    def rank():
        lines = []
        with pytest.raises(Exception) as raised:
            function(lines)
        return type(raised.value), str(raised.value), lines

    return rank


def assert_named(results, kind, *words):
    lines = [line for result in results for line in result[2]]
    assert lines
    for raised, message, _ in results:
        assert issubclass(raised, kind), message
        for word in [*words, *lines]:
            assert word in message


@pytest.mark.parametrize("sync_op", [True, False])
def test_a_mismatch(ranks, sync_op):
    def script(lines):
        if dist.init_parallel_env().rank == 0:
            lines.append(next_line())
            dist.all_reduce(paddle.ones([4]), sync_op=sync_op).wait()
        else:
            lines.append(next_line())
            dist.all_reduce(paddle.ones([5]), sync_op=sync_op).wait()

    assert_named(ranks(2, failure_of(script)), ringops.MismatchError, "dist.all_reduce", "group 0")


def test_a_mismatch_in_the_backward_pass(ranks):
    def script(lines):
        me = dist.init_parallel_env().rank
        network = paddle.DataParallel(paddle.nn.Linear(3, 2))
        loss = network(paddle.ones([1, 3])).sum()
        if me == 0:
            lines.append(next_line())
            loss.backward()
        else:
            lines.append(next_line())
            dist.barrier()

    assert_named(ranks(2, failure_of(script)), RuntimeError, "dist.all_reduce", "dist.barrier")


def test_a_mismatch_in_an_operator(ranks):
    def script(lines):
        rows = 2 + dist.init_parallel_env().rank
        lines.append(next_line())
        paddle.nn.functional.margin_cross_entropy(paddle.zeros([rows, 4]), paddle.arange(rows))

    assert_named(ranks(2, failure_of(script)), RuntimeError, "MismatchError", "margin_cross_entropy")


def test_a_deadlock_of_two_sends(ranks):
    def script(lines):
        me = dist.init_parallel_env().rank
        lines.append(next_line())
        dist.send(paddle.ones([4]), 1 - me)

    assert_named(ranks(2, failure_of(script)), ringops.DeadlockError, "dist.send")


def test_a_deadlock_across_groups(ranks):
    def script(lines):
        me = dist.init_parallel_env().rank
        groups = [dist.new_group([0, 1]) for _ in range(2)]
        lines.append(next_line())
        dist.all_reduce(paddle.ones([4]), group=groups[me])

    assert_named(ranks(2, failure_of(script)), ringops.DeadlockError, "group 10", "group 11")


@pytest.mark.parametrize("form", ["pir", "desc"])
def test_a_deadlock_in_a_static_graph(ranks, form):
    def script(lines):
        enable_static(form)
        groups, x = [dist.new_group([0, 1]) for _ in range(2)], paddle.ones([4])
        for group in groups[:: 1 - 2 * dist.get_rank()]:
            x = dist.collective._mp_allreduce(x, group=group)
        lines.append(next_line())
        static.Executor().run(fetch_list=[x])

    assert_named(ranks(2, failure_of(script)), RuntimeError, "DeadlockError", "ring 10", "ring 11")


def test_a_killed_rank(ranks):
    def script(lines):
        me = dist.init_parallel_env().rank
        dist.barrier()
        if me == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        lines.append(next_line())
        dist.all_reduce(paddle.ones([4]))

    first, _, last = ranks(3, failure_of(script), statuses=[0, -signal.SIGKILL, 0])
    assert_named([first, last], ringops.PeerLostError, "rank 1")


def test_a_groups_timeout(ranks, tmp_path):
    def script(lines):
        me = dist.init_parallel_env().rank
        group = dist.new_group([0, 1], timeout=timedelta(seconds=0.3))
        while me == 1 and not (tmp_path / "over").exists():
            time.sleep(0.01)
        assert me == 0
        try:
            lines.append(next_line())
            dist.barrier(group)
        finally:
            (tmp_path / "over").touch()

    assert_named(ranks(2, failure_of(script))[:1], ringops.TimeoutError, "rank 1")


def test_status_shows_where_a_rank_waits(ranks):
    def rank():
        me = dist.init_parallel_env().rank
        dist.barrier()
        command, shown = [sys.executable, "-m", "ringops", "status", "--pid", str(os.getpid())], ""
        line = f"test_failures.py:{inspect.currentframe().f_lineno + 3}"
        while me == 1 and line not in shown:
            shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        dist.all_reduce(paddle.ones([4]))
        return shown

    assert "dist.all_reduce" in ranks(2, rank)[1]
