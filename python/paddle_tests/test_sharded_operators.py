"""The sampler, the losses and the experts' exchange across ranks."""

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed.utils import moe_utils
from test_static import enable_static

FEATURES, BATCH, STEPS = 6, 4, 4


def batch(step, rank, classes):
    random = np.random.default_rng([step, rank])
    return random.normal(size=(BATCH, 5)).astype("float32"), random.integers(0, classes, BATCH)


def first_weights(classes):
    random = np.random.default_rng(1)
    shapes = (5, FEATURES), (classes, FEATURES)
    return [random.normal(size=shape).astype("float32") for shape in shapes]


def cosines(features, centres):
    return paddle.matmul(F.normalize(features), F.normalize(centres), transpose_y=True)


def full_softmax(nproc, classes):
    """ArcFace in Paddle's ordinary operators."""
    backbone, centres = (paddle.to_tensor(each, stop_gradient=False) for each in first_weights(classes))
    optimizer, losses = paddle.optimizer.SGD(0.1, [backbone, centres]), []
    for step in range(STEPS):
        parts = zip(*(batch(step, rank, classes) for rank in range(nproc)), strict=True)
        x, labels = (paddle.to_tensor(np.concatenate(part)) for part in parts)
        logits, is_label = cosines(x @ backbone, centres), F.one_hot(labels, classes)
        with_margin = paddle.cos(paddle.acos(logits) + 0.3) - 0.1
        loss = F.cross_entropy(8 * (is_label * with_margin + (1 - is_label) * logits), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses, backbone.numpy(), centres.numpy()


def gather(x, group):
    dist.all_gather(parts := [], x, group=group)
    return paddle.concat(parts)


def partial_fc(shards, members):
    """The ranks in `members` have as many classes as `shards` says."""
    dist.init_parallel_env()
    group = None if len(members) == dist.get_world_size() else dist.new_group(members)
    if dist.get_rank() not in members:
        return None
    at = members.index(dist.get_rank())
    backbone, centres = first_weights(sum(shards))
    centres = centres[sum(shards[:at]) :][: shards[at]]
    backbone, centres = (paddle.to_tensor(each, stop_gradient=False) for each in (backbone, centres))
    optimizer, losses = paddle.optimizer.SGD(0.1, [backbone, centres]), []
    for step in range(STEPS):
        x, labels = map(paddle.to_tensor, batch(step, at, sum(shards)))
        features = x @ backbone
        all_features = gather(features.detach(), group)
        all_features.stop_gradient = False
        labels, sampled = F.class_center_sample(gather(labels, group), shards[at], shards[at], group)
        logits = cosines(all_features, centres[sampled])
        loss = F.margin_cross_entropy(logits, labels, 1.0, 0.3, 0.1, 8.0, group)
        loss.backward()
        dist.stream.reduce_scatter(gradient := paddle.empty_like(features), all_features.grad, group=group)
        features.backward(gradient)
        dist.all_reduce(backbone.grad, group=group)
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses, backbone.numpy(), centres.numpy()


@pytest.mark.parametrize(("nproc", "members", "shards"), [(2, [0, 1], [9, 9]), (4, [0, 2, 3], [5, 5, 5])])
def test_a_partial_fc_head_at_rate_1_is_the_full_softmax(ranks, unified, nproc, members, shards):
    results = [result for result in ranks(nproc, partial_fc, shards, members) if result]
    [(losses, backbone, centres)] = ranks(1, full_softmax, len(members), sum(shards))
    assert_allclose(np.concatenate([result[2] for result in results]), centres, rtol=1e-4, atol=1e-5)
    for result in results:
        assert_allclose(result[0], losses, rtol=1e-5)
        assert_allclose(result[1], backbone, rtol=1e-4, atol=1e-5)


def test_samples_hold_every_label_and_follow_paddles_seed(ranks):
    labels = np.array([3, 140, 77, 3, 101, 199])

    def rank():
        dist.init_parallel_env()
        draws = []
        for seed in (5, None, 5):
            seed and paddle.seed(seed)
            draws.append([each.numpy() for each in F.class_center_sample(paddle.to_tensor(labels), 100, 10)])
        assert not np.array_equal(draws[0][1], draws[1][1])
        assert_array_equal(draws[0][1], draws[2][1])
        return draws[0]

    results = ranks(2, rank)
    classes = np.concatenate([sampled + 100 * rank for rank, (_, sampled) in enumerate(results)])
    assert len(set(classes)) == 20
    for remapped, _ in results:
        assert_array_equal(classes[remapped], labels)


def test_one_rank_can_use_the_margin_loss_alone(ranks):
    def rank():
        if dist.get_rank() == 1:
            logits, labels = paddle.uniform([3, 7], seed=1), paddle.to_tensor([6, 0, 2])
            loss = F.margin_cross_entropy(logits, labels, 1.0, 0.0, 0.0, 2.0, group=False)
            assert_allclose(loss.numpy(), F.cross_entropy(2 * logits, labels).numpy(), rtol=1e-5)

    ranks(2, rank)


def test_losses_on_two_groups_keep_their_rings_in_the_backward_pass(ranks):
    def rank():
        dist.init_parallel_env()
        groups = [dist.new_group(members) for members in ([0, 1], [0, 1, 2])]
        total, pairs, labels = 0, [], paddle.to_tensor([[1], [7], [4]])
        for group in filter(lambda group: group.is_member(), groups):
            whole = paddle.uniform([3, 4 * group.nranks], seed=group.id)
            own = whole.split(group.nranks, 1)[group.rank].clone()
            whole.stop_gradient = own.stop_gradient = False
            total += dist.collective._c_softmax_with_cross_entropy(own, labels, group).sum()
            F.cross_entropy(whole, labels, reduction="sum").backward()
            pairs.append((own, whole.grad.split(group.nranks, 1)[group.rank]))
        total.backward()
        for own, expected in pairs:
            assert_allclose(own.grad.numpy(), expected.numpy(), atol=1e-6)

    ranks(3, rank)


def test_rows_go_to_their_experts_and_back(ranks):
    counts = np.array([[1, 3], [2, 0]])

    def rank():
        me = dist.init_parallel_env().rank
        rows = np.arange(2 * counts[me].sum(), dtype="float32").reshape(-1, 2) + 100 * me
        x, sizes = (
            paddle.to_tensor(rows, stop_gradient=False),
            map(paddle.to_tensor, (counts[me], counts[:, me])),
        )
        sent, received = sizes
        at_expert = moe_utils.global_scatter(x, sent, received)
        assert at_expert[:, 0].tolist() == [[0, 100, 102], [2, 4, 6]][me]
        back = moe_utils.global_gather(at_expert * (me + 2), sent, received)
        back.sum().backward()
        factors = np.repeat([2, 3], counts[me])[:, None]
        assert_array_equal(back.numpy(), rows * factors)
        assert_array_equal(x.grad.numpy(), np.ones_like(rows) * factors)

    ranks(2, rank)


@pytest.mark.parametrize("form", ["pir", "desc"])
def test_the_sampler_and_the_margin_loss_in_a_static_graph(ranks, form):
    labels, whole = np.array([1, 9, 4]), np.random.default_rng(0).uniform(-1, 1, (3, 12))

    def rank():
        enable_static(form)
        own = np.split(whole, dist.get_world_size(), 1)[dist.get_rank()]
        logits = paddle.create_parameter(
            own.shape, "float32", default_initializer=paddle.nn.initializer.Assign(own)
        )
        remapped, sampled = F.class_center_sample(paddle.assign(labels), 6, 6)
        loss = F.margin_cross_entropy(logits, paddle.assign(labels), 1.0, 0.0, 0.0, 4.0)
        [gradient], executor = paddle.static.gradients(loss, [logits]), paddle.static.Executor()
        executor.run(paddle.static.default_startup_program())
        return executor.run(fetch_list=[remapped, sampled, loss, gradient])

    remapped, sampled, losses, gradients = zip(*ranks(2, rank), strict=True)
    assert_array_equal(np.concatenate([sampled[0], sampled[1] + 6])[np.array(remapped)], [labels] * 2)
    softmax = np.exp(4 * whole) / np.exp(4 * whole).sum(1, keepdims=True)
    assert_allclose(losses, -np.log(softmax[range(3), labels]).mean(), rtol=1e-5)
    assert_allclose(np.hstack(gradients), 4 / 3 * (softmax - np.eye(12)[labels]), atol=1e-5)
