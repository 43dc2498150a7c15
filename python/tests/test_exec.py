"""`ringops exec` with Python programs: the start-up hook, and the switch from Gloo."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from conftest import PACKAGE_HOME, free_port

EXEC = [sys.executable, "-m", "ringops", "exec"]
SWITCHED = 'ringops: groups on "gloo" run on ringops'
NOTHING = "ringops: no call was seen"

SUMS = """
import datetime, sys, torch, torch.distributed as dist

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=float(sys.argv[1])))
rank = dist.get_rank()
for group in dist.group.WORLD, dist.new_group([0, 1]):
    values = torch.arange(3.0) + 10 * rank
    dist.all_reduce(values, group=group)
    assert values.tolist() == [10, 12, 14] and dist.get_backend(group) == "gloo"
    sys.stdout.write(f"served by {type(group).__module__.split('.')[0]}\\n")
dist.new_group([1])
"""
# torch now and then aborts a process that exits while Gloo's threads still run.
SUMS_ON_GLOO = SUMS + "del group\ndist.destroy_process_group()\n"


@pytest.fixture
def start(tmp_path):
    """Starts a command, whose output is its stdout and its stderr."""
    started = []

    def start(*command, stdin=None, **variables):
        shared = {"PYTHONPATH": PACKAGE_HOME, "XDG_CACHE_HOME": str(tmp_path / "cache")}
        env = os.environ | shared | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(list(map(str, command)), env=env, cwd=tmp_path, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def finish(process, status=0):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == status, output
    return output


def start_ranks(start, *commands):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(len(commands))}
    return [start(*command, RANK=str(rank), **job) for rank, command in enumerate(commands)]


@pytest.mark.parametrize("setup", ["", "os.setpgid(0, 0)"], ids=["same group", "own group"])
def test_ctrl_c_reaches_the_command_once(start, setup):
    script = f"""
        import os, signal

        {setup}
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted := [signal.SIGINT, signal.SIGUSR1])
        print(flush=True)
        for _ in range(2):
            print(signal.sigtimedwait(wanted, 60).si_signo, flush=True)
    """
    keyboard, terminal = os.openpty()
    line = ["setsid", "--ctty", *EXEC, sys.executable, "-c", textwrap.dedent(script)]
    process = start(*line, stdin=terminal)
    process.stdout.readline()
    os.write(keyboard, b"\x03")
    assert process.stdout.readline() == f"{signal.SIGINT:d}\n"
    process.send_signal(signal.SIGUSR1)
    assert finish(process).startswith(f"{signal.SIGUSR1:d}\n")
    os.close(keyboard)
    os.close(terminal)


def test_the_command_keeps_the_c_locale(start):
    probe = ["sh", "-c", 'echo "${LC_CTYPE-unset}"']
    for setting, expected in ("--unset=LC_CTYPE", "unset\n"), ("LC_CTYPE=C", "C\n"):
        process = start("env", "--unset=LC_ALL", "--unset=LANG", setting, *EXEC, *probe)
        assert finish(process).startswith(expected)


def test_the_users_sitecustomize_still_runs_and_nothing_else_is_imported(start, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("answer = 42\n")
    probe = "import sys, sitecustomize; print(sitecustomize.answer, sys.path, sorted(sys.modules))"
    path = f"{tmp_path / 'site'}:{PACKAGE_HOME}"
    plain = finish(start(sys.executable, "-c", probe, PYTHONPATH=path))
    assert plain.startswith("42 ")
    for command in EXEC, EXEC + EXEC:
        checked = finish(start(*command, sys.executable, "-c", probe, PYTHONPATH=path))
        assert checked == f"{plain}{NOTHING}, so nothing was checked\n"


def test_around_torchrun_gloo_is_switched_and_a_mistake_is_named(start, tmp_path):
    mistake = "dist.all_reduce(values, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)\n"
    (tmp_path / "job.py").write_text(SUMS + mistake)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    output = finish(start(*EXEC, *torchrun, "job.py", 200), status=1)
    assert output.count(SWITCHED) == 1 and output.count("served by ringops") == 4
    assert "ranks disagree on the reduction" in output and "job.py:12" in output
    assert NOTHING not in output


@pytest.mark.slow
def test_ranks_that_are_not_all_switched_stay_on_gloo(start):
    script = [sys.executable, "-c", SUMS_ON_GLOO, 20]
    ranks = start_ranks(start, [*EXEC, "--keep-gloo", *script], [*EXEC, *script])
    kept, willing = map(finish, ranks)
    for output in kept, willing:
        assert output.count("served by torch") == 2 and NOTHING in output and SWITCHED not in output
    assert "stays on Gloo" not in kept
    assert willing.count("stays on Gloo, unchecked: some of its ranks are late, or not under") == 1


def test_a_group_that_cannot_be_served_stays_on_gloo(start):
    script = """
        import sys, torch.distributed as dist, torch.testing._internal.distributed.fake_pg

        dist.init_process_group("cpu:gloo,cuda:fake", store=dist.HashStore(), rank=0, world_size=1)
        sys.stderr = None  # As in a process that starts without one. The next group has a note to print.
        print([type(group).__module__ for group in (dist.group.WORLD, dist.new_group(backend="gloo"))])
    """
    output = finish(start(*EXEC, sys.executable, "-c", textwrap.dedent(script)))
    assert "stays on Gloo, unchecked: it has another backend too" in output
    assert "['torch.distributed.distributed_c10d', 'ringops.torch._group']" in output


def test_groups_on_nccl_are_served_only_on_a_shared_gpu(start):
    script = """
        import contextlib, torch.distributed as dist

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for backend in "nccl", "cpu:gloo,cuda:nccl":
            # torch's own needs a GPU.
            with contextlib.suppress(RuntimeError, ValueError):
                group = dist.new_group(backend=backend)
                print(dist.get_backend(group), "is", type(group).__module__)
    """
    shared, plain = (
        start(*EXEC, *option, sys.executable, "-c", textwrap.dedent(script))
        for option in (["--share-gpu"], [])
    )
    output = finish(shared)
    assert output.count('groups on "nccl" run on ringops') == 1 and output.count("nccl is ringops") == 2
    assert "nccl is ringops" not in finish(plain)


@pytest.mark.slow
def test_without_the_package_groups_stay_on_gloo(start):
    script = [sys.executable, "-c", "import sys; sys.modules['ringops'] = None\n" + SUMS_ON_GLOO, 200]
    for output in map(finish, start_ranks(start, [*EXEC, *script], [*EXEC, *script])):
        assert output.count("groups stay on Gloo, unchecked") == 1 and output.count("served by torch") == 2


@pytest.mark.without_gloo
def test_a_build_without_gloo_leaves_several_hosts_on_gloo(start):
    script = [sys.executable, "-c", SUMS_ON_GLOO, 200]
    commands = [["env", f"RINGOPS_HOST={host}", *EXEC, *script] for host in "ab"]
    first, second = map(finish, start_ranks(start, *commands))
    assert "are on several hosts and the build lacks Gloo" in first
    assert (first + second).count("served by torch") == 4
