#!/usr/bin/env python3
"""Times a training step beside Paddle's executor, on the same saved program and on one thread.

Both are called from Python in this process, are fed the batch and return the loss. They take turns.
The program is PIR, which Paddle runs faster than a ProgramDesc.
"""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

import numpy as np
import paddle
from paddle import nn, static

import ringops

# The width of the MLP, and the batch.
MODELS = [(64, 1), (64, 8), (64, 64), (512, 64), (2048, 256)]
CLASSES, ROUNDS, SECONDS = 10, 9, 0.05
# Paddle's defaults, and the quickest settings found: no worker thread, and no variable is ever freed.
SETTINGS = [
    {
        "FLAGS_enable_pir_in_executor_trace_run": is_tuned,
        "FLAGS_eager_delete_tensor_gb": -1.0 if is_tuned else 0.0,
    }
    for is_tuned in (False, True)
]

Step = Callable[[], Any]


def build(width: int, batch: int) -> tuple[Any, Any, Any]:
    """The main program, the startup program and the loss."""
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        x, y = static.data("x", [batch, width], "float32"), static.data("y", [batch, 1], "int64")
        hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.ReLU())]
        loss = nn.functional.cross_entropy(nn.Sequential(*hidden, nn.Linear(width, CLASSES))(x), y)
        paddle.optimizer.SGD(1e-4).minimize(loss)
    return main, startup, loss


def steps(width: int, batch: int) -> tuple[Step, list[Step]]:
    """A step of ringops, and one of Paddle for each of the settings, after a check that they train alike."""
    random = np.random.default_rng(0)
    feed = {
        "x": random.normal(size=(batch, width)).astype("f4"),
        "y": random.integers(CLASSES, size=(batch, 1)),
    }
    main, startup, loss = build(width, batch)
    static.Executor(paddle.CPUPlace()).run(startup)
    with tempfile.TemporaryDirectory() as folder:
        ringops.save_paddle_job(folder, main, startup, feed=feed, fetch_list=[loss])
        program = ringops.Program.load(f"{folder}/main0.json")
        inputs = program.load_inputs(f"{folder}/inputs0.npz")
    name = program.default_fetch[0]
    ours = ringops.Executor(program, [name])
    start: dict[str, Any] = {key: inputs[key] for key in ours.inputs}
    theirs: list[Step] = []
    # Paddle's executors share the weights, so each goes on where the other stopped.
    for settings in SETTINGS:
        paddle.set_flags(settings)
        run = static.Executor(paddle.CPUPlace()).run
        theirs.append(partial(run, main, feed, [loss], return_numpy=False, use_program_cache=True))
        for _ in range(2):
            np.testing.assert_allclose(
                np.from_dlpack(ours.run(start)[name]), np.array(theirs[-1]()[0]), rtol=1e-4
            )
            start = feed
    return partial(ours.run, feed), theirs


def microseconds(step: Step) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        step()
        calls += 1
    return 1e6 * elapsed / calls


def main() -> None:
    paddle.enable_static()
    print(
        f"| Width | Batch | ringops, µs | Paddle {paddle.__version__}, µs | Speed-up | Tuned, µs | Speed-up |"
    )
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for width, batch in MODELS:
        ours, theirs = steps(width, batch)
        rounds = []
        for _ in range(ROUNDS):
            rounds.append([microseconds(ours)])
            for settings, step in zip(SETTINGS, theirs, strict=True):
                paddle.set_flags(settings)
                rounds[-1].append(microseconds(step))
        own, *others = map(median, zip(*rounds, strict=True))
        cells = " | ".join(f"{other:,.0f} | {other / own:.3g}x" for other in others)
        print(f"| {width:,} | {batch} | {own:,.1f} | {cells} |")


if __name__ == "__main__":
    main()
