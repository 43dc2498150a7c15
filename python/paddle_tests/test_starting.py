"""Real interpreters: Paddle's launchers, the build of the shim, and the end of a process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import paddle
import pytest
from conftest import TIMEOUT, environments

import ringops
from ringops.paddle import _build, _edit, _support

EXAMPLE = Path(__file__).parents[2] / "examples/paddle_data_parallel.py"
# POD_IP keeps Paddle's launcher on the loopback interface.
VARIABLES = {"PYTHONPATH": f"{Path(ringops.__file__).parents[1]}:{EXAMPLE.parent}", "POD_IP": "127.0.0.1"}
# It picks ports long before its ranks listen, so they must be below those that the kernel hands out.
VARIABLES |= {"PORT_RANGE": "20000:32000"}


def python(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen(
        [sys.executable, *arguments], **options | {"env": os.environ | VARIABLES | options.get("env", {})}
    )


def output_of(process, status=0):
    try:
        output, _ = process.communicate(timeout=TIMEOUT)
    finally:
        process.terminate()
    assert process.returncode == status, output
    return output


def assert_trained(output):
    [first, second] = sorted(set(re.findall(r"rank (\d) on RINGOPS: the mean loss is (\d\.\d+)", output)))
    assert first[1] == second[1] < "0.4"


def test_an_unedited_script_under_exec(tmp_path):
    (tmp_path / "train.py").write_text(EXAMPLE.read_text().replace("import ringops.paddle", ""))
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", "2", "train.py"]
    output = output_of(python("-m", "ringops", "exec", *launch, cwd=tmp_path))
    assert "Paddle's groups run on ringops" in output
    assert "no call was seen" not in output
    assert_trained("".join(log.read_text() for log in tmp_path.glob("log/workerlog.*")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "compiler", "warning"),
    [(["--keep-gloo"], "c++", ""), ([], "absent++", "stay on Gloo.*absent")],
)
def test_exec_leaves_paddle_alone_if_it_must(tmp_path, options, compiler, warning):
    script = "import paddle; print(paddle.distributed.collective._new_process_group_impl.__module__)"
    variables = {"CXX": compiler, "XDG_CACHE_HOME": str(tmp_path)}
    output = output_of(python("-m", "ringops", "exec", *options, sys.executable, "-c", script, env=variables))
    assert "paddle.distributed.collective" in output
    assert re.search(warning, output)


@pytest.mark.slow
def test_paddles_launcher(tmp_path):
    output_of(python("-m", "paddle.distributed.launch", "--nproc_per_node", "2", EXAMPLE, cwd=tmp_path))
    assert_trained("".join(log.read_text() for log in tmp_path.glob("log/workerlog.*")))


@pytest.mark.slow
def test_spawn(tmp_path):
    script = f"import paddle, {EXAMPLE.stem} as example; paddle.distributed.spawn(example.train, nprocs=2)"
    assert_trained(output_of(python("-c", script, cwd=tmp_path)))


@pytest.mark.slow
def test_a_failure_that_nobody_waited_for_fails_the_process():
    script = """import paddle, ringops.paddle, paddle.distributed as dist
dist.all_reduce(paddle.ones([dist.init_parallel_env().rank + 1]), sync_op=False)"""
    for process in [python("-c", script, env=variables) for variables in environments(2)]:
        assert "never waited for a call that failed: MismatchError" in output_of(process, status=1)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Returns the library that has been built already."""
    built = _build._cached_path()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return built


def test_ranks_that_start_at_once_compile_once(ranks, tmp_path, monkeypatch, empty_cache):
    # It leaves half a library for a while, which no rank may load.
    compiler, calls = tmp_path / "slow compiler", tmp_path / "calls"
    steps = f'echo >>"{calls}"; for out; do :; done; echo half >"$out"; sleep 0.5; cp "{empty_cache}" "$out"'
    compiler.write_text(f"#!/bin/sh\n{steps}\n")
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", f"'{compiler}'")
    assert ranks(4, lambda: _build.built_shim().read_bytes() == empty_cache.read_bytes()) == [True] * 4
    assert calls.read_text() == "\n"


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("absent++", r"there is no `absent\+\+`; install g\+\+"),
        ("sh -c 'echo why >&2; false'", "cannot compile.*\nwhy"),
    ],
)
def test_a_compiler_that_is_missing_or_fails(monkeypatch, empty_cache, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(ringops.UnavailableError, match=message):
        _build.load_shim()
    assert [file.suffix for file in _build._cached_path().parent.iterdir()] == [".lock"]


def test_a_cache_that_cannot_be_written(tmp_path, empty_cache):
    (tmp_path / "cache").touch()
    with pytest.raises(ringops.IoError, match="XDG_CACHE_HOME names another place"):
        _build.load_shim()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("__version__", "3.30.0", "works with Paddle 3.3, but this is 3.30.0"),
        ("is_compiled_with_cuda", lambda: True, "CPU build"),
    ],
)
def test_another_paddle_is_refused(monkeypatch, name, value, message):
    monkeypatch.setattr(paddle, name, value)
    with pytest.raises(ringops.UnavailableError, match=message):
        _support.check_support()


def test_a_paddle_with_other_source_is_refused_and_left_alone():
    edits, code = _edit.Edits(), paddle.distributed.wait.__code__
    edits.replace("distributed:wait", {"if use_calc_stream": "if False"})
    with pytest.raises(ringops.UnavailableError, match="distributed:barrier lacks `absent`"):
        edits.replace("distributed:barrier", {"absent": "pass"})
    assert paddle.distributed.wait.__code__ is code


def test_an_import_that_comes_too_late_is_refused(ranks):
    def rank():
        paddle.distributed.init_parallel_env()
        with pytest.raises(ringops.InvalidError, match="before init_parallel_env"):
            _support.check_support()

    ranks(2, rank)
