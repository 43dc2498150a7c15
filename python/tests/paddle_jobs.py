"""Builds two-rank training jobs with real Paddle, saves them, and trains each unsharded for comparison.

    python paddle_jobs.py FOLDER NAME...

A name is words joined by `_`:

    fleet, engine, pir     Fleet; auto_parallel; a PIR program with its collectives written out
    dp, tp, pp, sharding   an MLP, and how it is divided
    arcface, partialfc     a margin head, divided by class
    sgd, momentum, adam, adamw, rmsprop, adagrad
    decay, clip, schedule  weight decay, clipping by global norm, a learning-rate schedule
    gelu, tanh, sigmoid    in place of relu
    mse                    in place of cross-entropy
    layers                 also prelu, both norms, hardswish, other losses and metrics; with `fleet_tp`
    merged                 auto_parallel merges the gradients of two micro-batches
    dynamic                no batch size is declared

FOLDER/NAME gets the files of `save_paddle_job`, and `expected{rank}.npz` with the rank's share of the weights
after STEPS steps. The CPU wheels have no collectives, but they can build every program. Outside auto_parallel,
`clip` takes the norm of a rank's own shards, so a divided model trains differently with it.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn, static
from paddle.distributed import fleet
from paddle.distributed.fleet import auto
from paddle.nn import functional

import ringops

sys.path.append(str(Path(__file__).parents[2] / "examples" / "fleet"))
from cpu_wheel import pretend_cuda

RANKS, STEPS, BATCH, CLASSES, SCALE, MARGIN = 2, 3, 8, 12, 8.0, 0.5
MLP = {"w0": (6, 10), "b0": (10,), "w1": (10, 8), "b1": (8,), "w2": (8, 4), "b2": (4,)}
HEAD = {"w0": (6, 10), "b0": (10,), "centres": (CLASSES, 10)}
IS_PADDLE_2 = paddle.__version__.startswith("2.")


class Job:
    def __init__(self, name):
        self.words = set(name.split("_"))
        self.is_head = self.pick("arcface", "partialfc") is not None
        random = np.random.default_rng(0)
        shapes = HEAD if self.is_head else MLP
        self.weights = {key: random.normal(0, 0.4, shape).astype("f4") for key, shape in shapes.items()}
        self.x = random.normal(size=(BATCH, 6)).astype("f4")
        self.y = random.integers(CLASSES if self.is_head else 4, size=(BATCH, 1))
        if "mse" in self.words:
            self.y = random.normal(size=(BATCH, 4)).astype("f4")
        # The axis along which each array is divided among the ranks.
        self.axes = {"w0": 1, "b0": 0, "w1": 0} if "tp" in self.words else {"centres": 0}
        if self.pick("dp", "sharding"):
            self.axes |= {"x": 0, "y": 0}
        self.activation = getattr(functional, self.pick("gelu", "tanh", "sigmoid") or "relu")
        self.loss = functional.mse_loss if "mse" in self.words else functional.cross_entropy

    def pick(self, *choices):
        return next((word for word in choices if word in self.words), None)

    def share(self, arrays, rank):
        def part(name, array):
            return np.split(array, RANKS, self.axes[name])[rank] if name in self.axes else array

        return {name: np.ascontiguousarray(part(name, array)) for name, array in arrays.items()}

    def optimizer(self, **options):
        kind = self.pick("momentum", "adam", "adamw", "rmsprop", "adagrad") or "sgd"
        rate = 0.01 if kind.startswith(("ada", "rms")) else 0.1
        if "schedule" in self.words:
            rate = paddle.optimizer.lr.StepDecay(rate, 1, 0.5)
            rate.step()
        if "decay" in self.words:
            options["weight_decay"] = 0.1
        if "clip" in self.words:
            options["grad_clip"] = nn.ClipGradByGlobalNorm(0.2)
        names = {"sgd": "SGD", "momentum": "Momentum", "adam": "Adam", "adamw": "AdamW"}
        names |= {"rmsprop": "RMSProp", "adagrad": "Adagrad"}
        return getattr(paddle.optimizer, names[kind])(rate, **options)

    def declare(self, feed):
        rows = -1 if "dynamic" in self.words else len(feed["x"])
        return [static.data(name, [rows, *feed[name].shape[1:]], feed[name].dtype) for name in "xy"]

    def linear(self, index):
        return nn.Linear(*MLP[f"w{index}"], **attributes(index))

    def mlp(self, feed, division=None):
        def stage(index):
            return static.device_guard(f"gpu:{index}") if division == "pp" else nullcontext()

        def layer(index, x):
            if division == "tp" and index < 2:
                options = {"num_partitions": RANKS, "gather_out": index == 1, **attributes(index)}
                return dist.split(x, MLP[f"w{index}"], "linear", axis=1 - index, **options)
            return self.linear(index)(x)

        with stage(0):
            x, y = self.declare(feed)
            hidden = self.activation(layer(0, x))
        with stage(1):
            if "layers" not in self.words:
                return self.loss(layer(2, self.activation(layer(1, hidden))), y)
            layers = nn.Sequential(nn.Silu(), nn.PReLU(8), nn.BatchNorm1D(8), nn.Hardswish(), nn.LayerNorm(8))
            logits = layer(2, layers(layer(1, hidden)))
            paddle.metric.accuracy(logits, y, k=2)
            if IS_PADDLE_2:  # Paddle 3.3's raises a TypeError in a ProgramDesc.
                paddle.argmax(logits, 1)
            binary = functional.binary_cross_entropy_with_logits(logits, functional.one_hot(y.flatten(), 4))
            return functional.nll_loss(functional.log_softmax(logits), y.flatten()) + binary

    def head(self, feed, is_divided):
        x, y = self.declare(feed)
        features = self.linear(0)(x)
        # PIR has no gradient for c_identity.
        features.stop_gradient = "pir" in self.words
        shape = feed["centres"].shape
        centres = paddle.create_parameter(shape, "float32", attr=paddle.ParamAttr("centres"))
        if not is_divided:
            cosines = cosines_of(features, centres)
            is_target = functional.one_hot(y.flatten(), CLASSES)
            logits = is_target * paddle.cos(paddle.acos(cosines) + MARGIN) + (1 - is_target) * cosines
            return functional.cross_entropy(logits * SCALE, y)
        centres.is_distributed = True
        features = fleet.layers.mpu.mp_ops._c_identity(features)
        if "partialfc" in self.words:
            # A sample of all the rank's classes makes the result that of the unsharded head.
            y, sampled = functional.class_center_sample(y.flatten(), shape[0], shape[0])
            centres = paddle.gather(centres, sampled)
        cosines = cosines_of(features, centres)
        return functional.margin_cross_entropy(cosines, y, margin2=MARGIN, scale=SCALE)

    def train_unsharded(self):
        paddle.enable_static()
        feed = {"x": self.x, "y": self.y}
        loss = self.head(feed | self.weights, False) if self.is_head else self.mlp(feed)
        self.optimizer().minimize(loss)
        executor, scope = static.Executor(paddle.CPUPlace()), static.global_scope()
        executor.run(static.default_startup_program())
        for name, value in self.weights.items():
            scope.find_var(name).get_tensor().set(value, paddle.CPUPlace())
        for _ in range(STEPS):
            executor.run(feed=feed)
        return {name: np.array(scope.find_var(name).get_tensor()) for name in self.weights}

    def save_static(self, folder, rank):
        paddle.enable_static()
        feed = self.share({"x": self.x, "y": self.y} | self.weights, rank)
        division, optimizer = self.pick("dp", "tp", "pp", "sharding"), self.optimizer()
        if "fleet" in self.words:
            fleet.init(is_collective=True, strategy=fleet_strategy(division or "tp"))
            optimizer = fleet.distributed_optimizer(optimizer)
        loss = self.head(feed, True) if self.is_head else self.mlp(feed, division)
        with pretend_cuda() if "fleet" in self.words else nullcontext():
            optimizer.minimize(loss)
        programs = [static.default_main_program(), static.default_startup_program()]
        save_and_compare(programs, folder, feed=feed, fetch_list=[loss])

    def save_engine(self, folder, rank):
        division = self.pick("dp", "tp", "pp", "sharding")
        meshes = [
            dist.ProcessMesh(ranks, ["x"]) for ranks in ([[0], [1]] if division == "pp" else [[0, 1]] * 2)
        ]
        job, layers = self, [self.linear(index) for index in range(3)]

        def placements(name):
            return [dist.Shard(self.axes[name]) if name in self.axes else dist.Replicate()]

        for index, layer in enumerate(layers):
            for field, name in (("weight", f"w{index}"), ("bias", f"b{index}")):
                getattr(layer, field).set_value(self.weights[name])
                placed = dist.shard_tensor(getattr(layer, field), meshes[min(index, 1)], placements(name))
                setattr(layer, field, placed)

        class Model(nn.Sequential):
            def forward(self, x):
                hidden = job.activation(self[0](x))
                if division == "pp":
                    hidden = dist.reshard(hidden, meshes[1], [dist.Replicate()])
                return self[2](job.activation(self[1](hidden)))

        model = Model(*layers)
        optimizer = self.optimizer(parameters=model.parameters())
        if division == "sharding":
            optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("x", meshes[0]))
        specs = [
            dist.auto_parallel.static.dist_input_spec.DistributedInputSpec.from_dtensor(
                dist.shard_tensor(array, mesh, placements(name)), name
            )
            for name, array, mesh in zip("xy", (self.x, self.y), meshes, strict=True)
        ]
        if "dynamic" in self.words:
            for spec in specs:
                spec.shape = (-1, *spec.shape[1:])
        strategy = dist.Strategy({"gradient_merge": {"enable": "merged" in self.words, "k_steps": 2}})
        with ExitStack() as absent:
            groups = dist.auto_parallel.static.process_group.ProcessGroup
            absent.enter_context(patch.object(groups, "instantiate"))
            absent.enter_context(patch.object(paddle._legacy_C_ops, "barrier", create=True))
            absent.enter_context(patch.object(paddle.base.core, "reshard", lambda tensor, _: tensor))
            model = dist.to_static(
                model, None, self.loss, optimizer, strategy, input_spec=[[spec] for spec in specs]
            )
            model.train()
        programs = [model.dist_main_program(), model.dist_startup_program(), model._engine.main_program]
        save_and_compare(programs, folder, model, feed=self.share({"x": self.x, "y": self.y}, rank))

    def save_paddle2_engine(self, folder, rank):
        paddle.enable_static()
        division, job = self.pick("dp", "tp", "pp", "sharding"), self
        meshes = [
            auto.ProcessMesh(ranks, ["x"]) for ranks in ([[0], [1]] if division == "pp" else [[0, 1]] * 2)
        ]

        def place(tensor, mesh, name):
            axes = ["x" if axis == self.axes.get(name) else None for axis in range(len(tensor.shape))]
            auto.shard_tensor(tensor, mesh, axes)

        class Model(nn.Sequential):
            def forward(self, x):
                place(x, meshes[0], "x")
                for index in range(3):
                    place(self[index].weight, meshes[min(index, 1)], f"w{index}")
                return self[2](job.activation(self[1](job.activation(self[0](x)))))

        strategy = auto.Strategy()
        if division == "sharding":
            strategy.sharding.enable, strategy.sharding.degree, strategy.sharding.stage = True, RANKS, 2
        model = Model(*map(self.linear, range(3)))
        cluster = dist.auto_parallel.static.cluster.Cluster()
        engine = auto.Engine(model, self.loss, self.optimizer(), cluster=cluster, strategy=strategy)
        specs = [
            static.InputSpec(array.shape, array.dtype, name) for name, array in (("x", self.x), ("y", self.y))
        ]
        with patch.object(engine, "_init_comm"), patch.object(engine, "_initialize"):
            engine.prepare(specs[:1], specs[1:], mode="train")
        feed = self.share({"x": self.x, "y": self.y} | self.weights, rank)
        save_and_compare([engine.main_program, engine.startup_program], folder, engine, feed=feed)


def cosines_of(*matrices):
    if IS_PADDLE_2 or paddle.framework.in_pir_mode():
        return paddle.matmul(*map(functional.normalize, matrices), transpose_y=True)
    # In a ProgramDesc, Paddle 3.3's `matmul` and `normalize` raise a TypeError.
    features, centres = (each / paddle.linalg.norm(each, 2, 1, keepdim=True) for each in matrices)
    return functional.linear(features, paddle.transpose(centres, [1, 0]))


def attributes(index):
    weight = paddle.ParamAttr(f"w{index}", nn.initializer.TruncatedNormal() if index == 2 else None)
    return {"weight_attr": weight, "bias_attr": paddle.ParamAttr(f"b{index}")}


def fleet_strategy(division):
    strategy = fleet.DistributedStrategy()
    if division == "tp":
        strategy.tensor_parallel = True
        strategy.tensor_parallel_configs = {"tensor_parallel_degree": RANKS}
    elif division == "pp":
        strategy.pipeline = True
        strategy.pipeline_configs = {"accumulate_steps": 1, "micro_batch_size": BATCH}
    elif division == "sharding":
        strategy.sharding = True
        strategy.sharding_configs = {"sharding_degree": RANKS, "segment_broadcast_MB": 32}
    return strategy


def save_and_compare(programs, *arguments, **options):
    before = [str(program) for program in programs]
    ringops.save_paddle_job(*arguments, **options)
    assert [str(program) for program in programs] == before, "saving changed a live program"


def use_representation(job):
    if not IS_PADDLE_2 and "fleet" in job.words:
        paddle.pir_utils.OldIrGuard().__enter__()


def declare_margin_gradient():
    """PIR builds no operator without a kernel, and the CPU wheel has none for this one. An empty one will do."""
    source = """#include "paddle/phi/core/kernel_factory.h"
        static auto& kernel = phi::KernelFactory::Instance().kernels()["margin_cross_entropy_grad"]
            [{phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, phi::DataType::FLOAT32}];"""
    include = paddle.sysconfig.get_include()
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = ["g++", "-xc++", "-", "-std=c++17", "-shared", "-fPIC", "-w", "-DPADDLE_WITH_CUSTOM_DEVICE"]
        command += [f"-I{include}", f"-I{include}/third_party", f"-L{paddle.sysconfig.get_lib()}"]
        subprocess.run(
            [*command, "-lphi_core", "-lcommon", "-o", library.name], input=source.encode(), check=True
        )
        ctypes.CDLL(library.name)


def infer_margin_gradient():
    """In a ProgramDesc, only the operator's shape inference needs that kernel."""
    infer_shape = paddle.base.core.OpDesc.infer_shape

    def infer(op, block):
        if op.type() != "margin_cross_entropy_grad":
            return infer_shape(op, block)
        logits, gradient = (
            block.find_var(name.encode()) for name in op.input("Logits") + op.output_arg_names()
        )
        return gradient.set_shape(logits.shape())

    paddle.base.core.OpDesc.infer_shape = infer


def save_rank(folder, job, rank):
    endpoints = [f"127.0.0.1:{6170 + each}" for each in range(RANKS)]
    os.environ |= {"PADDLE_TRAINER_ID": str(rank), "PADDLE_TRAINERS_NUM": str(RANKS)}
    os.environ |= {
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
    }
    if job.is_head:
        infer_margin_gradient()
    use_representation(job)
    # Fleet's sharding prints its programs into the working directory.
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        save_engine = job.save_paddle2_engine if IS_PADDLE_2 else job.save_engine
        (save_engine if "engine" in job.words else job.save_static)(folder, rank)


def save_expected(folder, job):
    weights = job.train_unsharded()
    for rank in range(RANKS):
        np.savez(folder / f"expected{rank}.npz", **job.share(weights, rank))


def main(home, *names):
    """Each part gets a forked process, since Paddle keeps much global state and is slow to import."""
    failed = []
    if any(name.startswith("pir") for name in names):
        declare_margin_gradient()
    for name in names:
        folder, job = Path(home, name).absolute(), Job(name)
        folder.mkdir(parents=True, exist_ok=True)
        parts = [(save_rank, (folder, job, rank)) for rank in range(RANKS)] + [(save_expected, (folder, job))]
        for target, arguments in parts:
            process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
            process.start()
            process.join()
            if process.exitcode:
                failed.append(name)
                break
    sys.exit(f"not built: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
