"""The user's lines in errors, long waits, signals and `ringops status`, on scripts as users run them."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from conftest import PACKAGE_HOME
from script_jobs import ScriptJob, command, line_of, until

START = """\
import ctypes, os, signal, sys, time
import numpy as np
import ringops
ringops.init(timeout=float(os.environ.get("TIMEOUT", "600")))
ring = ringops.world()
rank, x = ring.rank, np.ones(4, np.float32)
"""

# Rank 1 reads its input until the test closes it.
STUCK = """
def load():
    if rank == 1:
        sys.stdin.read()

ring.barrier()
load()  # between
ring.all_reduce(x)
"""

# A signal then reaches all ranks at once. Otherwise the first could end before the last has its own.
IN_ONE_PROCESS_GROUP = """
os.setpgid(0, 0)
ring.broadcast(leader := np.array([os.getpid()]), 0)
os.setpgid(0, leader.item())
"""

# A short timeout must not cover the start of the other's interpreter.
START_TOGETHER = """\
import os, time, numpy, ringops
os.mkdir(f"{__file__}.{os.environ['RANK']}")
while not all(os.path.exists(f"{__file__}.{rank}") for rank in range(2)):
    time.sleep(0.01)
"""


@pytest.fixture
def write(tmp_path):
    def write(body, start=START, name="train.py"):
        path = tmp_path / name
        path.write_text(start + textwrap.dedent(body))
        return path

    return write


def is_held_up(status):
    """By rank 1 in `load`, and not by its slow start."""
    functions = [frame["function"] for stack in status["ranks"][1]["stacks"] for frame in stack["frames"]]
    return (
        "load" in functions and status["holding_up"] == [1] and len(status["waiting"]) == status["size"] - 1
    )


def test_a_mismatch_has_both_lines_their_callers_and_the_code(write, unified):
    script = write("""
        def total(tensor):
            ring.all_reduce(tensor)

        if rank == 2:
            total(np.ones((2, 3), np.float32))
        total(x)
    """)
    with ScriptJob(script, 3) as job:
        assert job.finish() == [1, 1, 1]
        helper, odd, usual = (line_of(script, text) for text in ["ring.all_reduce", "(2, 3)", "total(x)"])
        for words in (
            # One of the two may not have come yet.
            rf"(rank [01] is|ranks 0, 1 are) at \S*{helper} in total, called from \S*{usual} in <module>",
            rf"rank 2 is at \S*{helper} in total, called from \S*{odd} in <module>",
            r"6 float32 in shape \[2, 3\]",
            "ring 0 has ranks 0, 1, 2",
            r"\| if rank == 2:\n.*\|     total\(np.ones.*<-- rank 2 now",
        ):
            assert re.search(words, job.output()), words


def test_a_long_wait_is_announced_once_with_the_late_ranks_stack(write):
    script = write(STUCK)
    with ScriptJob(script, 4, RINGOPS_REPORT_AFTER="2") as job:
        until(lambda: re.search("ringops: .* for rank 1, which is busy at .* in load", job.output()))
        time.sleep(3)
        assert job.finish() == [0] * 4
        assert job.output().count(" in load\n  rank 1 is busy") == 1
        report = job.output().split("ringops: ")[-1]
        assert "ranks 0, 2, 3 wait for rank 1 in all_reduce(sum) of 4 float32 on ring 0" in report
        assert all(line_of(script, text) in report for text in ["stdin", "between", "all_reduce", "barrier"])


@pytest.mark.parametrize("absent", [0, 2])
@pytest.mark.parametrize(
    "meeting", ["", "del os.environ['RINGOPS_JOB'], os.environ['LOCAL_WORLD_SIZE']"], ids=["local", "port"]
)
def test_a_rank_that_does_not_start_is_announced(write, absent, meeting):
    start = f"import os, sys\n{meeting}\nos.environ['RANK'] == '{absent}' and sys.stdin.read()\n"
    with ScriptJob(write("", start + START), 3, RINGOPS_REPORT_AFTER="1") as job:
        until(lambda: job.has_ended() or re.search(f"ringops: .* waited .* for rank {absent}", job.output()))
        assert not job.has_ended() and job.finish() == [0, 0, 0]


def test_a_timeout_has_the_late_ranks_stack(write):
    script = write(STUCK, START_TOGETHER + START)
    with ScriptJob(script, 2, TIMEOUT="5") as job:
        assert job.ranks[0].wait() == 1
        message = job.output().split("TimeoutError: ")[-1]
        assert f"{line_of(script, 'stdin')} in load" in message and line_of(script, "all_reduce") in message


@pytest.mark.parametrize(
    ("number", "handler", "ending"),
    [
        (signal.SIGTERM, "", -signal.SIGTERM),
        (signal.SIGINT, "signal.signal(signal.SIGINT, signal.default_int_handler)", -signal.SIGINT),
        (signal.SIGTERM, "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))", 7),
    ],
    ids=["SIGTERM", "Ctrl-C", "own handler"],
)
def test_a_signal_has_its_effect_after_one_report(write, number, handler, ending):
    script = write(IN_ONE_PROCESS_GROUP + handler + STUCK)
    with ScriptJob(script, 3) as job:
        job.status_once(lambda status: is_held_up(status) and status["ranks"][0]["waits"][0]["seconds"] > 2)
        os.killpg(job.ranks[0].pid, number)
        assert [rank.wait() for rank in job.ranks] == [ending] * 3
        assert job.output().count("ringops: a signal came while ranks 0, 2 have waited") == 1
        assert f"{line_of(script, 'stdin')} in load" in job.output()


def test_handlers_that_are_set_or_signalled_during_a_wait_work_as_ever(write):
    script = write("""
        def load():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for _ in range(6):
                time.sleep(0.3)
                signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
                try:
                    signal.raise_signal(signal.SIGINT)
                    os._exit(3)
                except KeyboardInterrupt:
                    pass
            sys.stdin.read()

        ring.barrier()
        if rank == 1:
            load()
        ring.all_reduce(x)
    """)
    with ScriptJob(script, 2) as job:
        job.status_once(lambda status: f"{line_of(script, 'stdin')} in load" in status["verdict"])
        time.sleep(0.5)
        job.ranks[1].terminate()
        assert job.ranks[1].wait() == 7
        assert re.search(f"a signal came while .*{line_of(script, 'stdin')} in load", job.output())


def test_waits_that_take_turns_are_each_announced_once(write):
    script = write("""
        for _ in range(2):
            time.sleep(2.5 * rank)
            ring.all_reduce(x)
            time.sleep(2.5 * rank)
            ring.barrier()
    """)
    with ScriptJob(script, 2, RINGOPS_REPORT_AFTER="1") as job:
        assert job.finish() == [0, 0]
        # A slow start is announced too.
        in_the_loop = (
            r"rank 0 has waited .* which is busy(?s:.*)rank 0 waits for rank 1 in (all_reduce|barrier)"
        )
        assert (
            1 <= sum(bool(re.match(in_the_loop, report)) for report in job.output().split("ringops: ")) <= 2
        )


def test_a_signal_ends_a_rank_whose_report_cannot_be_written(write):
    script = write("unread, full = os.pipe()\nos.write(full, bytes(65536))\nos.dup2(full, 2)" + STUCK)
    with ScriptJob(script, 2) as job:
        job.status_once(lambda status: is_held_up(status) and status["ranks"][0]["waits"][0]["seconds"] > 2)
        job.ranks[0].terminate()
        assert job.ranks[0].wait(30) == -signal.SIGTERM


def test_status_names_a_rank_that_holds_the_gil_or_is_stopped(write):
    script = write("""
        def load():
            if rank == 1:
                ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)

        ring.barrier()
        load()
        ring.all_reduce(x)
    """)
    with ScriptJob(script, 3) as job:
        status = job.status_once(is_held_up)
        late, waiter = status["ranks"][1], status["ranks"][2]
        assert status["waiting_for"] == [1] and (late["state"], late["pid"]) == ("running", job.ranks[1].pid)
        assert [frame["function"] for frame in late["stacks"][0]["frames"]] == ["load", "<module>"]
        assert "{file}:{line}".format(**waiter["waits"][0]["at"][0]).endswith(line_of(script, "all_reduce"))
        assert f"pid {job.ranks[0].pid}, 3 ranks" in command("status").stdout
        # This process is the job's launcher.
        job.text_once("for rank 1, which is busy", os.getpid())

        job.ranks[1].send_signal(signal.SIGSTOP)
        text = job.text_once("which is stopped")
        assert re.search(f"rank 1 is stopped; it last finished barrier .*{line_of(script, 'barrier')}", text)
        job.ranks[1].send_signal(signal.SIGCONT)

        line = [sys.executable, "-m", "ringops", "status", "--watch", "--json", f"--pid={job.ranks[0].pid}"]
        with subprocess.Popen(
            line, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": PACKAGE_HOME}
        ) as watch:
            assert [json.loads(watch.stdout.readline())["waiting_for"] for _ in range(2)] == [[1], [1]]
            assert job.finish() == [0, 0, 0]
            assert watch.wait(30) == 0


def test_status_names_a_straggler(write):
    script = write("""
        for _ in range(100_000):
            time.sleep(0.06 if rank == 2 else 0.0)
            ring.all_reduce(x)
    """)
    with ScriptJob(script, 3) as job:
        status = job.status_once(
            lambda status: any(found["times_last"] > 20 for found in status["stragglers"])
        )
        found = status["stragglers"][0]
        assert found["rank"] == 2 and found["cost_seconds"] > 0.03 * found["times_last"]
        job.text_once("straggler: rank 2 arrived last in")


def test_a_ranks_text_stays_text(write):
    name = "a\x1b[2J\u009b`\n  ringops: é.py"
    script = write(STUCK.replace("# between", "# \x1b[31m`"), name=name)
    with ScriptJob(script, 2) as job:
        status = job.status_once(is_held_up)
        assert status["ranks"][1]["stacks"][0]["frames"][0]["file"] == str(script)
        answer = command("status", "--json", "--pid", job.ranks[0].pid).stdout
        assert answer.isascii() and answer.rstrip("\n").isprintable()
        lines = job.text_once("in load").splitlines()
        assert all(line.isprintable() and not line.strip().startswith("ringops:") for line in lines)
        assert any("é.py:" in line for line in lines) and any(r"# \u{1b}[31m" in line for line in lines)


def test_code_that_has_changed_is_not_quoted(write):
    script = write(STUCK)
    with ScriptJob(script, 2) as job:
        job.status_once(is_held_up)
        job.text_once("| load()")
        script.write_text("\n" + script.read_text())
        assert " | " not in job.text_once("in load")


def test_bad_input_is_refused(write):
    for pid, words in [(os.getpid(), "is in a job"), (2**31, "cannot look at process")]:
        answer = command("status", "--pid", pid)
        assert answer.returncode == 1 and words in answer.stderr
    with ScriptJob(write(""), 1, RINGOPS_REPORT_AFTER="soon") as job:
        assert job.finish() == [1] and 'RINGOPS_REPORT_AFTER is "soon"' in job.output()


TORCH_START = """\
import os, sys, torch, ringops.torch, torch.distributed as dist
dist.init_process_group("ringops")
rank, device = dist.get_rank(), torch.device(os.environ.get("DEVICE", "cpu"))
"""


def test_torch_names_the_users_line_and_the_group(write):
    pytest.importorskip("torch")
    body = """
        def attempt(call):
            try:
                call()
            except ringops.Error as error:
                print(error, flush=True)

        def skip_a_step():
            layer = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=data)
            for epoch in range(3):
                for step in range(6):
                    if (rank, epoch, step) != (1, 0, 3):
                        layer(torch.ones(1, 2)).sum().backward()
                dist.all_reduce(torch.ones(6), group=data)
            dist.barrier(data)

        def cross():
            dist.all_reduce(torch.ones(2, 5), group=unused[rank], async_op=True).wait()

        data, *unused = (dist.new_group(group_desc=name) for name in ["data", "rows", "columns"])
        attempt(skip_a_step)
        attempt(cross)
        os._exit(0)
    """
    script = write(body, TORCH_START)
    with ScriptJob(script, 2, RINGOPS_SHOW_SOURCE="0") as job:
        until(lambda: job.has_ended() or "wait for each other" in job.output())
        backward, total, crossed = (line_of(script, text) for text in ["backward", "ones(6)", "unused[rank]"])
        for words in (
            rf"parted earlier, .* on group \S+ .data.*\n +rank 0 was at \S*{backward} .*\n +rank 1 was at \S*{total} ",
            rf"rank 1 waits for rank 0 in .* .columns. of ranks 0, 1 with float32\[2, 5\] at \S*{crossed} ",
        ):
            assert re.search(words, job.output()), words
        assert " | " not in job.output()


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["", "nccl-loopback"], ids=["peer", "nccl"])
def test_a_stuck_rank_is_named_while_the_other_waits_in_the_gpus_driver(write, engine):
    body = """
        def load(step):
            if (rank, step) == (1, 3):
                sys.stdin.read()
            return torch.full((4, 8), 1.0 + rank, device=device)

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
        for step in range(5):
            model.zero_grad()
            model(load(step)).mean().backward()
            assert model.module.weight.grad[0, 0].item() == 1.5
        dist.destroy_process_group()
    """
    script = write(body, TORCH_START)
    with ScriptJob(script, 2, DEVICE="cuda:0", RINGOPS_GPU_ENGINE=engine, RINGOPS_REPORT_AFTER="2") as job:
        stuck = f"{line_of(script, 'stdin')} in load"
        until(lambda: job.has_ended() or f"{stuck}\n  rank 1 is busy" in job.output())
        status = job.status_once(is_held_up)
        [wait] = status["ranks"][0]["waits"]
        assert status["waiting_for"] == [1] and stuck in status["verdict"]
        assert "9 float32" in wait["call"] and f"{line_of(script, 'backward')} in" in wait["call"]
        assert job.finish() == [0, 0]
