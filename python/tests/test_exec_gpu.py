"""`ringops exec` on the real NCCL, with two ranks that share a GPU. It needs torch, CuPy and JAX."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import PACKAGE_HOME, free_port
from script_jobs import LIMIT, until

pytestmark = pytest.mark.gpu

JOBS = Path(__file__).with_name("nccl_gpu_jobs.py")
EXAMPLE = Path(__file__).parents[2] / "examples/fsdp_tensor_parallel.py"
EXEC = [sys.executable, "-m", "ringops", "exec"]
# NCCL lets ranks share a GPU only if it takes them for different hosts.
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


@pytest.fixture
def start(tmp_path):
    """Starts a job, and returns its ranks and the file with their output."""
    jobs = []

    def start(name, wrapper):
        (folder := tmp_path / str(len(jobs))).mkdir()
        env = os.environ | LOOPBACK | {"PYTHONPATH": PACKAGE_HOME, "OMP_NUM_THREADS": "1", "WORLD_SIZE": "2"}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        line, envs = (
            [*wrapper, sys.executable, JOBS, name],
            [env | {"RANK": r, "NCCL_HOSTID": r} for r in "01"],
        )
        with (folder / "log").open("a") as log:
            ranks = [subprocess.Popen(line, env=env, cwd=folder, stdout=log, stderr=log) for env in envs]
        jobs.append((ranks, folder / "log"))
        return jobs[-1]

    yield start
    for ranks, log in jobs:
        for rank in ranks:
            rank.kill()
            rank.wait()
        print(log.read_text())


@pytest.mark.parametrize("name", ["torch_right", "torch_right_without_blocking", "cupy_right", "jax_right"])
def test_a_right_job_gives_the_same_bits(start, name):
    results = []
    for ranks, log in start(name, []), start(name, EXEC):
        assert [rank.wait(LIMIT) for rank in ranks] == [0, 0]
        assert "ringops:" not in log.read_text()
        results.append(sorted(re.findall("used .*", log.read_text())))
    assert results[0] == results[1] and len(results[0]) == 2


def on_shared_gpu(*arguments, share="--share-gpu", **variables):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    line = [*EXEC, share, *torchrun, f"--master-port={free_port()}", *arguments]
    env = os.environ | {"PYTHONPATH": PACKAGE_HOME} | variables
    return subprocess.run(line, env=env, capture_output=True, text=True, timeout=LIMIT, check=False)


def test_four_ranks_on_a_shared_gpu_train_to_the_losses_of_one():
    one, four = (on_shared_gpu(f"--nproc-per-node={ranks}", EXAMPLE) for ranks in (1, 4))
    assert (one.returncode, four.returncode) == (0, 0), one.stderr + four.stderr
    wanted, found = ([float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)] for job in (one, four))
    assert found == pytest.approx(wanted, rel=1e-4) and wanted[-1] < wanted[0] / 2
    assert four.stderr.count('groups on "nccl" run on ringops') == 1


@pytest.mark.parametrize(
    "allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]
)
def test_a_shared_gpu_has_an_ordinal_for_each_rank(allocator):
    arguments = "--nproc-per-node=3", JOBS, "torch_on_own_gpu"
    job = on_shared_gpu(
        *arguments, share="--share-gpu=3", PYTORCH_CUDA_ALLOC_CONF=allocator, CUDA_VISIBLE_DEVICES="0"
    )
    assert job.returncode == 0, job.stderr
    used = re.findall(r"used \d (\w+)", job.stdout)
    assert len(used) == 3 and len(set(used)) == 1


def test_other_clients_of_nccl_share_a_gpu_over_loopback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = on_shared_gpu("--nproc-per-node=2", JOBS, "cupy_right")
    assert job.returncode == 0 and job.stdout.count("used ") == 2, job.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torch_reductions", "ranks disagree on the reduction"),
        ("torch_dtypes", "ranks disagree on the dtype"),
        ("torch_orders", "deadlock: ranks wait for each other"),
        ("torch_death", "rank 1 died"),
        ("cupy_reductions", "ranks disagree on the reduction"),
        ("jax_reductions", "ranks disagree on the reduction"),
    ],
)
def test_a_mistake_is_named_and_fails_the_job(start, name, message):
    ranks, log = start(name, EXEC)
    until(lambda: message in log.read_text() or all(rank.poll() is not None for rank in ranks))
    assert f"ringops: {message}" in log.read_text()
    print(f"named after {time.time() - log.with_name('mistake').stat().st_mtime:.2f} s")
    assert all(rank.wait(LIMIT) != 0 for rank in ranks) and not re.search(r"used \d", log.read_text())
    assert name.startswith("jax") or f"{JOBS.name}:" in log.read_text()
