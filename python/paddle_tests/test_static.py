"""Paddle's executors run programs whose collective operators are ours."""

import subprocess
import sys

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from gpt import Model, assert_same_training
from numpy.testing import assert_array_equal
from paddle import static
from paddle.distributed import fleet
from test_collectives import values

import ringops


def enable_static(form):
    """A "desc" is what FLAGS_enable_pir_api=0 gives. The executor can translate it to PIR."""
    paddle.enable_static()
    if form != "pir":
        paddle.pir_utils.OldIrGuard().__enter__()
        paddle.set_flags({"FLAGS_enable_pir_in_executor": form == "translated"})


def train(sizes, mp=1, form="desc", **options):
    enable_static(form)
    size, me = dist.get_world_size(), dist.get_rank()
    model, optimizer = Model(shard=me % mp, shards=mp, **sizes), paddle.optimizer.Momentum(0.1)
    if size > 1:
        strategy = fleet.DistributedStrategy()
        strategy.tensor_parallel, strategy.tensor_parallel_configs = mp > 1, {"tensor_parallel_degree": mp}
        for name, value in options.items():
            setattr(strategy, name, value)
        fleet.init(is_collective=True, strategy=strategy)
        optimizer = optimizer if form == "pir" else fleet.distributed_optimizer(optimizer)
    ids, labels = (
        static.data("ids", [-1, model.length], "int64"),
        static.data("labels", [-1, model.length, 1], "int64"),
    )
    loss = model.loss(model.whole()(ids), labels)
    names = model.weights(lambda weight: weight.name)
    optimizer.minimize(loss)

    executor, losses = static.Executor(), []
    executor.run(static.default_startup_program())
    for step in range(model.steps):
        feed = dict(zip(["ids", "labels"], model.batch(step, me // mp, size // mp), strict=True))
        losses.append(float(executor.run(feed=feed, fetch_list=[loss])[0]))
    # With sharding, a rank keeps only some of the weights.
    main, scope = static.default_main_program(), static.global_scope()
    kept = {variable.name for variable in main.list_vars() if variable.persistable}
    weights = {key: weight for key, weight in names.items() if weight[0] in kept}
    return losses, {
        key: (np.array(scope.find_var(name).get_tensor()), place) for key, (name, place) in weights.items()
    }


@pytest.mark.parametrize(("nproc", "mp"), [(2, 1), (2, 2), (4, 2)])
def test_fleet_trains_a_gpt(ranks, unified, nproc, mp):
    assert_same_training(ranks(nproc, train, {}, mp), *ranks(1, train, {}))


def test_fleet_shards_a_gpt(ranks, unified):
    options = {"sharding": True, "sharding_configs": {"sharding_degree": 2, "segment_broadcast_MB": 0.001}}
    assert_same_training(ranks(2, lambda: train({}, **options)), *ranks(1, train, {}))


def test_tensor_parallel_layers_in_pir(ranks, unified):
    assert_same_training(ranks(2, train, {}, 2, "pir"), *ranks(1, train, {}))


def test_a_static_model_of_auto_parallel(ranks):
    def rank():
        dist.init_parallel_env()
        paddle.seed(1)
        mesh = dist.ProcessMesh(list(range(dist.get_world_size())), dim_names=["tensor"])
        network = paddle.nn.Sequential(paddle.nn.Linear(4, 8), paddle.nn.GELU(), paddle.nn.Linear(8, 2))
        for layer, axis in ((network[0], 1), (network[2], 0)):
            layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(axis)])
        data = paddle.io.TensorDataset([paddle.randn([12, 4]), paddle.randn([12, 2])])
        loader = dist.shard_dataloader(paddle.io.DataLoader(data, batch_size=4), [mesh])
        model = dist.to_static(
            network, loader, paddle.nn.MSELoss(), paddle.optimizer.SGD(0.1, network.parameters())
        )
        model.train()
        return [float(model(x, y)) for x, y in loader()]

    np.testing.assert_allclose(ranks(2, rank), 2 * ranks(1, rank), rtol=1e-5)


def test_a_saved_job_has_the_rings_that_its_startup_program_lacks(ranks, tmp_path):
    def rank():
        train({"steps": 1, "blocks": 0}, 2)
        ringops.save_paddle_job(tmp_path)

    ranks(4, rank)
    assert (tmp_path / "rings2.toml").read_text().endswith("0 = [[2, 3]]\n1 = [[0, 1, 2, 3]]\n2 = [[0, 2]]\n")
    files = [
        f"{tmp_path}/{name}" for name in ("main{rank}.pdmodel", "startup{rank}.pdmodel", "rings{rank}.toml")
    ]
    command = ["check", files[0], "--startup", files[1], "--rings", files[2], "--nproc", "4"]
    subprocess.run([sys.executable, "-m", "ringops", *command], check=True, timeout=120)


@pytest.mark.parametrize(
    ("form", "message"), [("pir", "needs FLAGS_enable_pir_api=0"), ("desc", "static pipeline needs a GPU")]
)
def test_what_fleet_cannot_build_is_named(ranks, form, message):
    def rank():
        enable_static(form)
        strategy = fleet.DistributedStrategy()
        strategy.pipeline = True
        fleet.init(is_collective=True, strategy=strategy)
        loss = paddle.nn.Linear(2, 2)(static.data("x", [1, 2])).mean()
        with pytest.raises(ringops.UnavailableError, match=message):
            fleet.distributed_optimizer(paddle.optimizer.SGD(0.1)).minimize(loss)

    ranks(2, rank)


@pytest.mark.slow
def test_a_larger_gpt_with_tensor_parallelism(ranks, unified):
    sizes = {"steps": 10, "blocks": 4, "width": 64, "heads": 8, "vocabulary": 256, "length": 32}
    assert_same_training(ranks(4, train, sizes, 4), *ranks(1, train, sizes))


def test_collectives_in_a_program_desc(ranks, unified):
    def rank():
        enable_static("desc")
        dist.init_parallel_env()
        me, everyone = dist.get_rank(), np.array([values(rank, 2, 3) for rank in (0, 1)])
        x = static.data("x", [2, 3])
        copied, reduced, received = (paddle.assign(x) for _ in range(3))
        scattered, shared = paddle.zeros([1, 3]), paddle.zeros([1, 3])
        dist.broadcast(copied, 1)
        dist.reduce(reduced, 1, dist.ReduceOp.MAX)
        dist.all_gather(gathered := [], x)
        dist.alltoall(swapped := [], paddle.split(x, 2))
        dist.scatter(scattered, paddle.split(x, 2) if me == 0 else None)
        dist.stream.reduce_scatter(shared, x)
        dist.barrier()
        dist.send(x, 1) if me == 0 else dist.recv(received, 0)
        dist.wait(received, use_calc_stream=False)
        expected = [
            (copied, everyone[1]),
            (reduced, everyone.max(0) if me == 1 else everyone[0]),
            (paddle.stack(gathered), everyone),
            (paddle.concat(swapped), everyone[:, me]),
            (scattered, everyone[:1, me]),
            (shared, everyone.sum(0)[me : me + 1]),
            (received, everyone[0]),
        ]
        executor = static.Executor()
        for _ in range(2):
            results = executor.run(feed={"x": everyone[me]}, fetch_list=[each for each, _ in expected])
            for result, (_, value) in zip(results, expected, strict=True):
                assert_array_equal(result, value)

    ranks(2, rank)


@pytest.mark.parametrize("form", ["pir", "desc", "translated"])
def test_each_operator_of_a_program_gets_its_own_ring(ranks, unified, form):
    def rank():
        enable_static(form)
        groups = [dist.new_group(members) for members in ([0, 1], [1, 2], [0, 1, 2])]
        groups, me = [group for group in groups if group.is_member()], dist.get_rank()
        x = static.data("x", [5])
        sums = [dist.collective._mp_allreduce(x, group=group) for group in groups]
        for result, group in zip(
            static.Executor().run(feed={"x": values(me, 5)}, fetch_list=sums), groups, strict=True
        ):
            assert_array_equal(result, sum(values(rank, 5) for rank in group.ranks))

    ranks(3, rank)


def test_a_ring_that_nothing_has_made_is_named(ranks):
    def rank():
        paddle.enable_static()
        total = paddle._C_ops.all_reduce(paddle.ones([2]), 7, dist.ReduceOp.SUM)
        with pytest.raises(
            RuntimeError, match="all_reduce uses ring 7, which neither a group nor Fleet has made"
        ):
            static.Executor().run(fetch_list=[total])

    ranks(1, rank)


def test_an_id_cannot_stand_for_two_rings(ranks):
    def rank():
        dist.init_parallel_env()
        with pytest.raises(
            ringops.InvalidError, match=r"ring 0 has the ranks \[0, 1, 2, 3\] in this process"
        ):
            train({}, 2)

    ranks(4, rank)
