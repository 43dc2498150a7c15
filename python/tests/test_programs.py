"""Operators by name, and loading, checking and running programs."""

from pathlib import Path

import numpy as np
import pytest
from tensor_checks import raises, total, values

import ringops
from ringops import Executor, Op, Program

ROOT = Path(__file__).parents[2]
SUM = Path(__file__).with_name("sum.toml")


def operators():
    rank = ringops.world().rank
    filled = Op("fill_constant", shape=(2, np.int64(3)), value=np.float32(1.5), dtype="float64")()["Out"]
    np.testing.assert_array_equal(np.from_dlpack(filled), np.full((2, 3), 1.5), strict=True)
    np.testing.assert_array_equal(np.asarray(filled, "float32"), np.full((2, 3), 1.5, "float32"), strict=True)
    assert np.shares_memory(np.asarray(filled), np.from_dlpack(filled))
    assert not np.shares_memory(np.array(filled), np.from_dlpack(filled))

    # Only running tells how many classes are sampled, so the buffer is larger than the result.
    labels, buffer = np.array([3, 12, 17, 3, 11, 14]), np.full(10, -1)
    sample = Op("class_center_sample", num_classes=10, num_samples=2, fix_seed=True)
    made = sample({"Label": labels}, {"SampledLocalClassCenter": buffer})
    sampled = np.from_dlpack(made["SampledLocalClassCenter"])
    assert np.shares_memory(sampled, buffer)
    assert sampled.tolist() == [1, 2, 4, 7] if rank else (sampled[0], len(sampled)) == (3, 2)
    assert np.from_dlpack(made["RemappedLabel"]).tolist() == [0, 3, 5, 0, 2, 4]

    if rank == 0:
        assert Op("send_v2", peer=1, dynamic_shape=True)({"X": values(0, 2, 5)}) == {}
    else:
        received = Op("recv_v2", peer=0, dynamic_shape=True)()["Out"]
        np.testing.assert_array_equal(np.from_dlpack(received), values(0, 2, 5))

    for call, reason in [
        (lambda: Op("c_allgather", ringid=0), "did you mean `ring_id`"),
        (lambda: Op("scale")({"Y": labels}), "`Y`"),
        (lambda: Op("scale")(), "X"),
        (lambda: Op("scale")({"X": values(0, 4)}, {"Out": values(0, 3)}), "its buffer is"),
    ]:
        with raises(ringops.InvalidError, reason):
            call()
    with raises(ringops.UnavailableError, "did you mean `c_allgather`"):
        Op("c_allgater")
    with raises(TypeError, "attribute scale must be"):
        Op("scale", scale=None)


def test_operators(launch, unified):
    launch(operators, 2)


def feed_and_fetch():
    executor = Executor(Program.load(SUM))
    assert executor.inputs == ["x"]
    with raises(ringops.InvalidError, "input `x` is .*int64.*declares"):
        executor.run({"x": np.arange(3)})
    runs = {count: executor.run({"x": values(ringops.get_rank(), count)}) for count in [3, 50_000, 0, 3000]}
    ringops.shutdown(wait=True)
    for count, fetched in runs.items():
        np.testing.assert_array_equal(np.from_dlpack(fetched["total"]), total(2, count))
    with raises(ringops.InvalidError, "has left its job"):
        executor.run()


def test_results_outlive_later_runs_and_the_job(launch, unified):
    launch(feed_and_fetch, 2)


def train(optimize):
    step, startup = (
        Program.load(ROOT / f"examples/data_parallel/{name}.toml") for name in ["step", "startup"]
    )
    executor = Executor(step, startup=startup, optimize=optimize)
    return [np.from_dlpack(executor.run()["loss"]).item() for _ in range(10)]


def test_parameters_carry_over(launch, unified):
    [alone], [first, second] = launch(train, 1, False), launch(train, 2, True)
    assert first == second == pytest.approx(alone, rel=1e-5)
    assert alone[-1] < 0.9 * alone[0]


def test_check():
    program = Program.load(SUM)
    report = ringops.check([program] * 3)
    assert (report.calls, report.opaque_operators) == (1, [])
    assert "c_allreduce_sum" in report.undecided[0]
    assert ringops.check([program] * 2, inputs=[{"x": values(0, 4)}] * 2).undecided == []
    with pytest.raises(ringops.MismatchError, match="rank 1"):
        ringops.check([program] * 2, inputs=[{"x": values(0, count)} for count in [4, 5]])
    with pytest.raises(ringops.InvalidError, match="startups needs an item for each rank: 2, not 1"):
        ringops.check([program] * 2, startups=[program])


def test_files(tmp_path):
    program = Program.load(str(SUM))
    assert program.default_fetch == ["total"]
    (tmp_path / "again.toml").write_text(str(program))
    assert str(Program.load(tmp_path / "again.toml")) == str(program)
    np.savez(tmp_path / "inputs.npz", x=values(2, 7))
    np.testing.assert_array_equal(
        np.from_dlpack(program.load_inputs(tmp_path / "inputs.npz")["x"]), values(2, 7)
    )
    assert "c_allgather" in str(Program.load(ROOT / "tests/fixtures/paddle2/five_families0.pdmodel"))
    with pytest.raises(OSError, match=r"absent\.toml"):
        Program.load(tmp_path / "absent.toml")
