"""Jobs that real Paddle builds and saves, which ringops must train as Paddle trains them unsharded."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import PACKAGE_HOME

ROOT = Path(__file__).parents[2]
# paddle_jobs.py explains the names.
JOBS = [
    "fleet_tp_adagrad_layers",
    "fleet_dp_adam_dynamic",
    "fleet_tp_momentum_decay",
    "fleet_pp_adamw_mse",
    "fleet_sharding_momentum_schedule",
    "fleet_arcface_momentum",
    "fleet_partialfc_momentum_decay",
    "engine_dp_momentum_gelu",
    "engine_tp_adam_clip_tanh",
    "engine_pp_sgd_sigmoid_mse",
    "engine_sharding_adamw_schedule",
    "pir_arcface_momentum",
]
MERGED = "engine_tp_merged"


def shell(script, folder, **variables):
    """Runs lines in which `python` is Paddle's and `ringops` is this package's command."""
    commands = f"""python() {{ {shlex.quote(os.environ["PADDLE_PYTHON"])} "$@"; }}
        ringops() {{ {shlex.quote(sys.executable)} -m ringops "$@"; }}\n"""
    # POD_IP keeps Paddle's launcher on the loopback interface.
    env = os.environ | {"PYTHONPATH": PACKAGE_HOME, "POD_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"} | variables
    words = ["bash", "-ec", commands + script]
    return subprocess.run(
        words, cwd=folder, env=env, check=True, timeout=600, stdout=subprocess.PIPE, text=True
    ).stdout


def read_floats(path):
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    entries = {name: entry for name, entry in json.loads(raw[8:start]).items() if entry.get("dtype") == "F32"}
    return {
        name: np.frombuffer(raw[start:][slice(*entry["data_offsets"])], "<f4").reshape(entry["shape"])
        for name, entry in entries.items()
    }


UNSHARDED = """
import sys
import numpy as np, paddle
from mlp import batch, model

paddle.enable_static()
loss, optimizer = model()
optimizer.minimize(loss)
executor, scope = paddle.static.Executor(), paddle.static.global_scope()
executor.run(paddle.static.default_startup_program())
start = np.load("start.npz")
for name in start:
    scope.find_var(name).get_tensor().set(start[name], paddle.CPUPlace())
for _ in range(int(sys.argv[1])):
    executor.run(feed={name: np.concatenate([batch(0)[name], batch(1)[name]]) for name in "xy"})
np.savez("expected.npz", **{name: np.array(scope.find_var(name).get_tensor()) for name in start})
"""


@pytest.mark.paddle
def test_the_readme_trains_a_fleet_script(tmp_path, unified):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [lines] = [block for block in blocks if "examples/fleet/mlp.py" in block]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert "ok: no fault found (ranks: 2" in shell(lines, tmp_path)

    # The example's seed makes the startup program draw the same weights again.
    trained = [read_floats(tmp_path / f"job/trained{rank}.safetensors") for rank in range(2)]
    weights = [name for name in trained[0] if re.fullmatch(r"linear_\d\.[wb]_0", name)]
    assert len(weights) == 4
    fetch = f"--fetch {','.join(weights)} --output start{{rank}}.safetensors"
    shell(f"ringops run job/startup{{rank}}.pdmodel --nproc 2 {fetch}", tmp_path)
    np.savez(tmp_path / "start.npz", **read_floats(tmp_path / "start0.safetensors"))
    steps = re.search(r"--repeat (\d+)", lines)[1]
    path = f"{PACKAGE_HOME}:examples/fleet"
    shell(f"python -c {shlex.quote(UNSHARDED)} {steps}", tmp_path, PYTHONPATH=path, FLAGS_enable_pir_api="0")
    start, expected = np.load(tmp_path / "start.npz"), np.load(tmp_path / "expected.npz")
    for name in weights:
        assert abs(expected[name] - start[name]).max() > 0.01
        for results in trained:
            np.testing.assert_allclose(results[name], expected[name], atol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    shell(shlex.join(["python", str(Path(__file__).with_name("paddle_jobs.py")), ".", *JOBS, MERGED]), folder)
    return folder


@pytest.mark.paddle
@pytest.mark.parametrize("name", JOBS)
def test_a_saved_job_trains_as_paddle_does_unsharded(jobs, tmp_path, name, unified):
    folder = jobs / name
    suffix = next(folder.glob("main0.*")).suffix
    job = f"main{{rank}}{suffix} --startup startup{{rank}}{suffix} --rings rings{{rank}}.toml"
    job += " --input inputs{rank}.npz --nproc 2"
    output = shlex.quote(str(tmp_path / "{rank}.safetensors"))
    shell(f"ringops check {job}; ringops run {job} --repeat 3 --output {output}", folder)
    compared = set()
    for rank in range(2):
        expected = np.load(folder / f"expected{rank}.npz")
        for key, value in read_floats(tmp_path / f"{rank}.safetensors").items():
            if (weight := key.removesuffix(".dist")) in expected:
                np.testing.assert_allclose(value, expected[weight], atol=2e-5, err_msg=f"rank {rank}, {key}")
                compared.add(weight)
    assert compared == set(expected)


@pytest.mark.paddle
def test_the_sums_of_gradient_merging_are_saved_as_inputs(jobs):
    assert "w0.dist@GRAD@MERGE" in np.load(jobs / MERGED / "inputs0.npz")
    line = "ringops check main{rank}.json --rings rings{rank}.toml --input inputs{rank}.npz --nproc 2"
    assert "calls matched: 1" in shell(line, jobs / MERGED)


SAVING = """
import os, numpy as np, paddle, pytest, ringops
from paddle import static

paddle.enable_static()
with pytest.raises(ringops.InvalidError, match="the main program is empty"):
    ringops.save_paddle_job("job")
with pytest.raises(TypeError, match="not builtins.str"):
    ringops.save_paddle_job("job", "main")
x = static.data("x", [2, 3], "float32")
loss = paddle.mean(paddle.nn.Linear(3, 1, weight_attr=paddle.ParamAttr("w"))(x))
paddle.optimizer.Momentum(0.5).minimize(loss)
executor, feed = static.Executor(), {"x": np.arange(6, dtype="float32").reshape(2, 3)}
executor.run(static.default_startup_program())
executor.run(feed=feed)
ringops.save_paddle_job("job", feed=feed, fetch_list=[loss])

saved = {name: open(f"job/{name}", "rb").read() for name in os.listdir("job")}
assert len(saved) == 4 and not any(b"File " in contents for contents in saved.values())
with pytest.raises(ringops.InvalidError, match="`los`"):
    ringops.save_paddle_job("job", fetch_list=["los"])
assert {name: open(f"job/{name}", "rb").read() for name in os.listdir("job")} == saved

[value] = executor.run(feed=feed, fetch_list=[loss])
np.savez("expected.npz", loss=value, w=np.array(static.global_scope().find_var("w").get_tensor()))
"""


@pytest.mark.paddle
@pytest.mark.parametrize("pir", ["0", "1"])
def test_a_job_saved_between_steps_goes_on_from_there(tmp_path, pir):
    shell(f"python -c {shlex.quote(SAVING)}", tmp_path, FLAGS_enable_pir_api=pir)
    shell("ringops run job/main0.* --input job/inputs0.npz --output out.safetensors", tmp_path)
    results, expected = read_floats(tmp_path / "out.safetensors"), np.load(tmp_path / "expected.npz")
    np.testing.assert_allclose(results["w"], expected["w"], atol=1e-5)
    np.testing.assert_allclose(
        results["fetch0" if pir == "1" else "mean_0.tmp_0"], expected["loss"], atol=1e-5
    )


def test_importing_the_package_imports_no_paddle():
    code = "import sys, ringops; assert not {'paddle', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], cwd=PACKAGE_HOME, check=True, timeout=60)
