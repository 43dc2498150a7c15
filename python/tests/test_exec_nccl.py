"""`ringops exec` around jobs on a stand-in for NCCL, which needs no GPU. nccl_jobs.py has the jobs.

The jobs mostly wait, so a test starts all of its own at once.
"""

import functools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import PACKAGE_HOME
from script_jobs import LIMIT, command, line_of, until

JOBS = Path(__file__).with_name("nccl_jobs.py")
EXEC = [sys.executable, "-m", "ringops", "exec"]
KILLED = -signal.SIGKILL


@pytest.fixture(scope="module")
def fakes(tmp_path_factory):
    """The variables with which a process finds the stand-ins."""
    folder = tmp_path_factory.mktemp("fakes")
    subprocess.run([Path(__file__).parents[2] / "tests/exec/fake/build", folder], check=True)
    variables = {"LD_LIBRARY_PATH": folder, "XDG_CACHE_HOME": folder, "PYTHONPATH": PACKAGE_HOME}
    variables["RINGOPS_JOB"] = "any"
    return os.environ | {name: str(value) for name, value in variables.items()}


class Job:
    """Each rank is under a `ringops exec` of its own, as inside a launcher, unless it is one of `outside`."""

    def __init__(self, folder, env, name, size, outside, hosts):
        self.name, self.folder, self.ranks = name, folder, []
        folder.mkdir()
        with (folder / "log").open("a") as log:
            for rank in range(size):
                own = {"RANK": str(rank), "WORLD_SIZE": str(size), "RINGOPS_HOST": str(rank % hosts)}
                line = [*EXEC * (rank not in outside), sys.executable, JOBS, name]
                self.ranks.append(subprocess.Popen(line, env=env | own, cwd=folder, stdout=log, stderr=log))

    def output(self):
        return (self.folder / "log").read_text()

    def finish(self, *statuses):
        ended = tuple(rank.wait(LIMIT) for rank in self.ranks)
        assert ended == (statuses or (0,) * len(ended)), f"{self.name}: {self.output()}"
        return self.output()

    def prints(self, pattern):
        until(
            lambda: re.search(pattern, self.output()) or all(rank.poll() is not None for rank in self.ranks)
        )
        assert re.search(pattern, self.output()), f"{self.name}: {self.output()}"


@pytest.fixture
def start(fakes, tmp_path):
    jobs = []

    def start(name, size=2, outside=(), hosts=1, **variables):
        jobs.append(Job(tmp_path / str(len(jobs)), fakes | variables, name, size, outside, hosts))
        return jobs[-1]

    yield start
    for job in jobs:
        print(job.name, job.output(), sep="\n")
        for rank in job.ranks:
            rank.kill()
            rank.wait()


@pytest.fixture(params=[1, pytest.param(2, marks=pytest.mark.slow)], ids=["one host", "two hosts"])
def hosts(request):
    return request.param


def test_right_jobs_are_left_alone(start, hosts):
    quiet = [
        start("every_kind_of_call", 3, hosts=hosts),
        start("small_sends_first_behind_compute", hosts=hosts),
        start("a_send_that_is_received_much_later", hosts=hosts),
    ]
    streams = start("opposite_orders_on_two_streams", hosts=hosts)
    refused, huge = start("a_call_that_nccl_refuses", hosts=hosts), start("a_huge_group", hosts=hosts)
    assert [job.finish() for job in quiet] == [""] * 3
    assert "deadlock" not in streams.finish()
    assert "rank 0 stops checking communicator 0: NCCL has failed a call with status 4" in refused.finish()
    assert "stops checking communicator 0: a group holds more than 256 calls" in huge.finish()


def test_an_abort_and_a_new_handle_do_not_wait_for_the_checks(start):
    aborted, children = start("an_abort_while_the_driver_is_blocked"), start("children_that_get_no_ring")
    assert aborted.finish() == ""
    assert children.finish().count("ringops: a communicator runs unchecked: ncclCommGrow has made it") == 2


def test_mismatches_are_named_and_no_result_is_used(start):
    cases = {
        ("reductions_differ", 1, 1, 1): r"reduction on communicator 0: .*all_reduce\(max\) of 1 float32",
        ("dtypes_differ", 1, 1): "dtype on communicator 0: .* of 1 float32, but .* of 1 int32",
        ("roots_differ", 1, 1): "root on communicator 0: .* with root 0, but .* with root 1",
        ("a_receive_differs_from_a_finished_send", 0, 1): "count .* send of 2 float32 to rank 1, but",
        ("counts_differ_in_a_capture", 1, 1): "count on communicator 0",
        ("counts_differ_after_a_split", 0, 1, 1): "count on communicator 1: rank 2 is in send of 1000",
        ("counts_differ_after_a_split_that_does_not_block", 0, 1, 1): "count on communicator 1: rank 2 is",
        ("counts_differ_without_a_world", 0, 1, 1): r"count on communicator 0 \(0 is RANK 1, 1 is RANK 2\)",
        ("one_thread_has_all_ranks", 1): "count on communicator 0: .* but rank 2 is in",
        ("handles_come_at_the_groups_end", 1): "count on communicator 0: .* but rank 2 is in",
        ("one_call_makes_all_ranks", 1): "count on communicator 0: .* but rank 2 is in",
    }
    jobs = {case: start(case[0], len(case) - 1) for case in cases}
    for case, job in jobs.items():
        output = job.finish(*case[1:])
        assert re.search(f"ringops: ranks disagree on the {cases[case]}", output) and "used" not in output
    line = line_of(JOBS, "op=MAX if RANK == 1")
    assert re.search(f" at .*{line} in reductions_differ", jobs["reductions_differ", 1, 1, 1].output())


def test_a_mismatch_between_hosts_fails_the_job(start):
    job = start("reductions_differ", hosts=2)
    assert "ringops: ranks disagree on the reduction" in job.finish(1, 1)


def test_cycles_are_named_and_end_the_job_if_they_are_certain(start, hosts):
    names = ["opposite_orders", "opposite_orders_without_blocking", "opposite_orders_while_connecting"]
    jobs = [start(name, hosts=hosts) for name in [*names, "large_sends_first"]]
    uncertain = start("opposite_orders_tied_by_an_event", hosts=hosts)
    for job in jobs:
        output = job.finish(1, 1)
        assert "ringops: deadlock: ranks wait for each other" in output and "used" not in output
        assert "rank 0 waits for rank 1 in" in output and "rank 1 waits for rank 0 in" in output
    assert "rank 1 waits for rank 0 in all_reduce(sum) of 1 float32 on communicator 1" in jobs[0].output()
    uncertain.prints("ranks wait for each other, and will hang unless(.*\n)*.*rank 1 waits for rank 0")


def test_a_lost_rank_is_named_and_survivors_may_go_on(start):
    killed = [start("a_rank_is_killed"), start("a_rank_is_killed_behind_its_call")]
    far, left, shrunk = (
        start("a_rank_is_killed", hosts=2),
        start("a_rank_leaves_early"),
        start("survivors_shrink", 3),
    )
    unmet = start("a_receive_that_is_never_met")
    for job in killed:
        assert "ringops: rank 1 died while rank 0 waits for it in all_reduce(sum)" in job.finish(1, KILLED)
    assert "so rank 1 probably died" in far.finish(1, KILLED)
    assert "ringops: rank 1 left the job while rank 0 waits for it" in left.finish(1, 0)
    assert "while rank 0 waits for it in recv" in unmet.finish()
    output = shrunk.finish(1, KILLED, 1)
    assert output.count("used") == 2 == output.count("4.0") and "ranks disagree on the count" in output


def test_long_waits_are_announced_and_have_a_status(start):
    names = "a_rank_is_stuck", "a_rank_does_not_split", "a_rank_does_not_init"
    stuck, splitting, making = jobs = [start(name, RINGOPS_REPORT_AFTER="1") for name in names]
    stuck.prints("rank 0 waits for rank 1")
    parts = [line_of(JOBS, text) for text in ("# stuck here", "# waits here")]
    parts.append("all_reduce(sum) of 1 float32 on communicator 0")
    # That wait may still be the one at start-up, and a status may lack a rank that is slow to answer.
    ask = functools.partial(command, "status", "--pid", stuck.ranks[0].pid)
    until(lambda: (status := ask().stdout) and all(part in status for part in parts))
    splitting.prints("for rank 1 to split communicator 0")
    making.prints("rank 0 has waited .* for the others to make a communicator of 2 ranks at")
    for job in jobs:
        (job.folder / "go").touch()
    assert [job.finish().count("3.0") for job in jobs] == [2] * 3


@pytest.mark.parametrize("outside", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_job_with_a_rank_outside_runs_unchecked(start, outside):
    output = start("one_sum", outside=[outside]).finish()
    assert output.count("3.0") == 2 and "ringops: no call was seen" in output
    assert re.search("ringops: a communicator runs unchecked: .*`ringops exec`", output)


def test_a_program_without_python_is_checked_too(fakes, tmp_path):
    def run(*arguments):
        line = [*EXEC, Path(fakes["LD_LIBRARY_PATH"], "client"), *arguments]
        options = {"capture_output": True, "text": True, "timeout": LIMIT}
        return subprocess.run(line, env=fakes, cwd=tmp_path, check=False, **options)

    right, wrong = run(), run("wrong")
    assert (right.stdout, right.stderr, right.returncode) == ("3 42\n3 42\n", "", 0)
    assert (wrong.stdout, wrong.returncode) == ("", 1) and "disagree on the reduction" in wrong.stderr
