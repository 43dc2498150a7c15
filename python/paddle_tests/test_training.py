"""Each kind of parallelism in dygraph trains a GPT to the losses and weights of the whole model on one rank."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from gpt import BATCH, Model, assert_same_training
from numpy.testing import assert_allclose
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.sharding import group_sharded_parallel

import ringops


def optimizer_for(network, kind="momentum"):
    # The limit is below the gradients' norm, so a wrong global norm would show.
    options = {"parameters": network.parameters(), "grad_clip": paddle.nn.ClipGradByGlobalNorm(0.2)}
    if kind == "momentum":
        return paddle.optimizer.Momentum(0.5, **options)
    # Without clipping, a gradient that is wrong by a factor shows.
    if kind == "sgd":
        return paddle.optimizer.SGD(0.3, parameters=network.parameters())
    return paddle.optimizer.AdamW(0.02, epsilon=1e-3, **options)


def train(model, network, optimizer, part=0, parts=1):
    losses = []
    for step in range(model.steps):
        ids, labels = map(paddle.to_tensor, model.batch(step, part, parts))
        loss = model.loss(network(ids), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


def unsharded(kind, **sizes):
    network = (model := Model(**sizes)).whole()
    return train(model, network, optimizer_for(network, kind)), model.weights()


@pytest.mark.parametrize("nproc", [2, 4])
@pytest.mark.parametrize("find_unused", [False, True])
def test_data_parallel(ranks, nproc, find_unused):
    def rank():
        dist.init_parallel_env()
        network = (model := Model()).whole()
        # Several buckets.
        network = paddle.DataParallel(
            network, comm_buffer_size=0.004, last_comm_buffer_size=0.001, find_unused_parameters=find_unused
        )
        return train(model, network, optimizer_for(network, "sgd"), dist.get_rank(), nproc), model.weights()

    assert_same_training(ranks(nproc, rank), *ranks(1, unsharded, "sgd"))


@pytest.mark.parametrize(("nproc", "kind"), [(2, "sgd"), (4, "adamw")])
@pytest.mark.parametrize("level", ["os", "os_g", "p_g_os"])
def test_sharding(ranks, nproc, level, kind):
    def rank():
        dist.init_parallel_env()
        network = (model := Model()).whole()
        # Stage 3 cuts the parameters that are larger than a segment.
        network, optimizer, _ = group_sharded_parallel(
            network, optimizer_for(network, kind), level, segment_size=100
        )
        losses = train(model, network, optimizer, dist.get_rank(), nproc)
        if level == "p_g_os":
            network.get_all_parameters(convert2cpu=nproc == 4)
        return losses, model.weights()

    assert_same_training(ranks(nproc, rank), *ranks(1, unsharded, kind))


def test_sparse_gradients(ranks):
    def rank():
        me = dist.init_parallel_env().rank
        table, linear = paddle.nn.Embedding(4, 1, sparse=True), paddle.nn.Linear(1, 1)
        network = paddle.DataParallel(paddle.nn.Sequential(table, linear))
        before = table.weight.numpy().copy()
        network(paddle.to_tensor([me, 3])).sum().backward()
        paddle.optimizer.SGD(1.0, table.parameters()).step()
        assert_allclose(
            (before - table.weight.numpy())[:, 0] / linear.weight.item(), [0.5, 0.5, 0, 1], atol=1e-5
        )

    ranks(2, rank)


def test_data_parallel_keeps_to_its_group(ranks):
    def rank():
        me = dist.init_parallel_env().rank
        group = [dist.new_group(members) for members in ([0, 1], [2, 3])][me // 2]
        linear = paddle.nn.Linear(2, 1)
        linear.weight.set_value(paddle.to_tensor([[me], [me + 10]], "float32"))
        network = paddle.DataParallel(linear, group=group)
        network(paddle.to_tensor([[me, 3 * me]], "float32")).sum().backward()
        return linear.weight.flatten().tolist(), linear.weight.grad.flatten().tolist()

    assert ranks(4, rank) == 2 * [([0, 10], [0.5, 1.5])] + 2 * [([2, 12], [2.5, 7.5])]


def test_offloading_is_refused(ranks):
    def rank():
        dist.init_parallel_env()
        network = Model().whole()
        with pytest.raises(ringops.UnavailableError, match="offload=True needs an accelerator"):
            group_sharded_parallel(network, optimizer_for(network), "p_g_os", offload=True)

    ranks(2, rank)


def hybrid(
    kind,
    sizes,
    dp=1,
    mp=1,
    pp=1,
    sharding=1,
    chunks=None,
    to_static=False,
    pp_configs=None,
    sharding_configs=None,
    recompute=None,
):
    strategy = fleet.DistributedStrategy()
    degrees = {"dp_degree": dp, "mp_degree": mp, "pp_degree": pp, "sharding_degree": sharding}
    strategy.hybrid_configs = degrees
    for name, configs in (("pp_configs", pp_configs), ("sharding_configs", sharding_configs)):
        for key, value in (configs or {}).items():
            setattr(strategy.hybrid_configs[name], key, value)
    strategy.pipeline_configs = {"accumulate_steps": 4, "micro_batch_size": BATCH // dp // sharding // 4}
    fleet.init(is_collective=True, strategy=strategy)
    groups = fleet.get_hybrid_communicate_group()
    model = Model(shard=groups.get_model_parallel_rank(), shards=mp, **sizes)
    part = groups.get_data_parallel_rank() * sharding + groups.get_sharding_parallel_rank()
    if pp == 1:
        network = paddle.jit.to_static(model.whole(), full_graph=True) if to_static else model.whole()
    else:
        layers = [meta_parallel.LayerDesc(*layer) for layer in model.layers()]
        network = meta_parallel.PipelineLayer(
            layers,
            topology=groups.topology(),
            loss_fn=model.loss,
            seg_method="layer:Block",
            num_virtual_pipeline_stages=chunks,
            recompute_interval=1 if recompute else 0,
            recompute_ctx=recompute and recompute | {"mp_group": groups.get_model_parallel_group()},
        )
    optimizer = optimizer_for(network, kind)
    network, optimizer = fleet.distributed_model(network), fleet.distributed_optimizer(optimizer)
    if pp == 1:
        return train(model, network, optimizer, part, dp * sharding), model.weights()
    batches = (
        list(map(paddle.to_tensor, model.batch(step, part, dp * sharding))) for step in range(model.steps)
    )
    return [network.train_batch(batch, optimizer).item() for batch in batches], model.weights()


def check_hybrid(ranks, kind, options, **sizes):
    nproc = 1
    for degree in ("dp", "mp", "pp", "sharding"):
        nproc *= options.get(degree, 1)
    results = ranks(nproc, lambda: hybrid(kind, sizes, **options))
    assert_same_training(results, *ranks(1, lambda: unsharded(kind, **sizes)))


HYBRIDS = {
    "tensor_2": ("sgd", {"mp": 2}),
    "tensor_4": ("momentum", {"mp": 4}),
    "tensor_data": ("sgd", {"mp": 2, "dp": 2}),
    "tensor_to_static": ("sgd", {"mp": 2, "to_static": True}),
    "pipeline_2": ("sgd", {"pp": 2}),
    "pipeline_4": ("momentum", {"pp": 4}),
    "pipeline_unbatched_data": ("sgd", {"pp": 2, "dp": 2, "pp_configs": {"use_batch_p2p_comm": False}}),
    "pipeline_interleaved": ("sgd", {"pp": 4, "chunks": 2}),
    "pipeline_tensor": ("momentum", {"pp": 2, "mp": 2}),
    "pipeline_recomputed": ("sgd", {"pp": 2, "mp": 2, "recompute": {"partition": True, "offload": True}}),
    "pipeline_overlapped_data": ("sgd", {"pp": 2, "dp": 2, "pp_configs": {"dp_comm_overlap": True}}),
    "pipeline_overlapped_sharding": (
        "sgd",
        {"pp": 2, "sharding": 2, "pp_configs": {"sharding_comm_overlap": True}},
    ),
    "sharding_2": ("sgd", {"sharding": 2}),
    "sharding_overlapped": (
        "sgd",
        {"sharding": 2, "sharding_configs": {"tensor_fusion": True, "comm_overlap": True}},
    ),
    "sharding_tensor": ("adamw", {"sharding": 2, "mp": 2}),
    "sharding_split_parameters": ("adamw", {"sharding": 2, "sharding_configs": {"split_param": True}}),
    "sharding_pipeline": ("adamw", {"sharding": 2, "pp": 2, "sharding_configs": {"split_param": True}}),
}


@pytest.mark.parametrize("name", HYBRIDS)
def test_fleet(ranks, name):
    kind, options = HYBRIDS[name]
    check_hybrid(ranks, kind, options, blocks=max(2, options.get("pp", 1) * options.get("chunks", 1)))


class Seeded(paddle.nn.Linear):
    def __init__(self, seed):
        weight = np.random.default_rng(seed).normal(0, 0.5, (4, 4)).astype(paddle.get_default_dtype())
        super().__init__(4, 4, paddle.nn.initializer.Assign(weight), bias_attr=False)


def regression():
    return list(paddle.to_tensor(np.random.default_rng(9).normal(size=(2, 4, 4)), paddle.get_default_dtype()))


def regress(network, optimizer):
    losses, (x, y) = [], regression()
    for _ in range(3):
        (loss := paddle.nn.functional.mse_loss(network(x), y)).backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("sharding", "option"), [(1, None), (2, "split_param"), (2, "tensor_fusion")])
def test_a_weight_that_stages_share_counts_once_in_the_norm(ranks, sharding, option):
    def whole():
        shared = Seeded(0)
        network = paddle.nn.Sequential(shared, Seeded(1), Seeded(2))
        return regress(lambda x: shared(network(x)), optimizer_for(network))

    def rank():
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 2, "sharding_degree": sharding}
        if option:
            setattr(strategy.hybrid_configs["sharding_configs"], option, True)
        strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
        fleet.init(is_collective=True, strategy=strategy)
        shared = meta_parallel.SharedLayerDesc("shared", Seeded, seed=0)
        network = meta_parallel.PipelineLayer(
            [shared, Seeded(1), Seeded(2), shared],
            topology=fleet.get_hybrid_communicate_group().topology(),
            loss_fn=paddle.nn.MSELoss(),
        )
        optimizer = optimizer_for(network)
        network, optimizer = fleet.distributed_model(network), fleet.distributed_optimizer(optimizer)
        return [network.train_batch(regression(), optimizer).item() for _ in range(3)]

    assert_allclose(ranks(2 * sharding, rank), 2 * sharding * ranks(1, whole), rtol=1e-5)


def test_float64_counts_in_the_norm(ranks):
    def rank():
        paddle.set_default_dtype("float64")
        network = paddle.nn.Sequential(Seeded(0), Seeded(1))
        optimizer = optimizer_for(network)
        if dist.get_world_size() > 1:
            strategy = fleet.DistributedStrategy()
            strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
            fleet.init(is_collective=True, strategy=strategy)
            network, optimizer = fleet.distributed_model(network), fleet.distributed_optimizer(optimizer)
        return regress(network, optimizer)

    assert_allclose(ranks(2, rank), 2 * ranks(1, rank), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"pp": 2, "mp": 2}, {"pp": 4, "mp": 2, "chunks": 2}], ids=str)
def test_a_larger_gpt_with_tensor_and_pipeline_parallelism(ranks, options):
    check_hybrid(ranks, "adamw", options, steps=10, blocks=8, width=64, heads=8, vocabulary=256, length=32)
