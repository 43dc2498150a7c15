"""A language model's losses and their options, against plain torch on the whole problem."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from ringops import InvalidError, MismatchError
from ringops.torch import linear_cross_entropy, margin_cross_entropy, vocab_parallel_cross_entropy

from .functions import TOLERANCES, widths
from .rig import close

OPTIONS = [
    {},
    {"label_smoothing": 0.2, "ignore_index": 3},
    {"softcap": 2.5},
    {"return_entropy": True},
    {"label_smoothing": 0.1, "z_loss": 0.05, "softcap": 4.0},
    {"label_smoothing": 1.0, "z_loss": 0.02, "softcap": 3.0, "return_entropy": True},
]
REDUCTIONS = ["mean", "sum", "none"]


def plain_loss(
    logits, labels, reduction="mean", ignore_index=-100, label_smoothing=0.0, z_loss=0.0, softcap=None,
    return_entropy=False,
):  # fmt: skip
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "reduction": "none"}
    losses = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options).view(labels.shape)
    counted = labels != ignore_index
    losses = losses + z_loss * logits.logsumexp(-1).square() * counted
    loss = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]
    if not return_entropy:
        return loss
    return loss, torch.distributions.Categorical(logits=logits).entropy() * counted


def draw_labels(classes, shape, ignore_index=-100, **_):
    labels = torch.randint(classes, shape)
    labels.view(-1)[1::5] = ignore_index
    return labels


def gradients(results, leaves, seed=1, **options):
    """Those of a random weighting of all results, which is the same in any dtype."""
    results, generator = (
        (results if isinstance(results, tuple) else [results]),
        torch.Generator().manual_seed(seed),
    )
    weights = [(torch.rand(each.shape, generator=generator) + 0.5).to(each) for each in results]
    return torch.autograd.grad(results, leaves, weights, **options)


def close_results(found, wanted, tolerance):
    for ours, theirs in zip(
        *([each] if torch.is_tensor(each) else each for each in (found, wanted)), strict=True
    ):
        close(ours, theirs, tolerance)


def check_options_on_logits(rig):
    shares = widths(rig)
    for (number, options), dtype in product(enumerate(OPTIONS), TOLERANCES):
        options = options | {"reduction": REDUCTIONS[(number + dtype.itemsize // 2) % 3]}
        whole = (3 * torch.randn(2, 6, sum(shares))).to(dtype).double().requires_grad_()
        labels, own = draw_labels(sum(shares), [2, 6], **options), rig.own(whole, shares, 2).to(dtype)
        found = vocab_parallel_cross_entropy(
            own.requires_grad_(), labels.to(rig.device), group=rig.group, **options
        )
        wanted = plain_loss(whole, labels, **options)
        close_results(found, wanted, TOLERANCES[torch.promote_types(dtype, torch.float32)])
        close(gradients(found, own)[0], rig.own(gradients(wanted, whole)[0], shares, 2), TOLERANCES[dtype])


def check_masked_logits_have_no_entropy(rig):
    shares = widths(rig)
    whole, labels = torch.randn(4, sum(shares), dtype=torch.float64), torch.tensor([0, 1, 2, 3])
    whole[:, 4:] = -torch.inf
    own, few = rig.own(whole, shares, 1).requires_grad_(), whole[:, :4].clone().requires_grad_()
    options = {"z_loss": 0.1, "return_entropy": True}
    found = vocab_parallel_cross_entropy(own, labels.to(rig.device), group=rig.group, **options)
    wanted = plain_loss(few, labels, **options)
    close_results(found, wanted, 1e-9)
    padded = functional.pad(gradients(wanted, few)[0], [0, sum(shares) - 4])
    close(gradients(found, own)[0], rig.own(padded, shares, 1))


def on_logits(hidden, weight, labels, bias, **options):
    return vocab_parallel_cross_entropy(functional.linear(hidden, weight, bias), labels, **options)


class Layer:
    """An output layer in float64, and this rank's part of it in `dtype`."""

    def __init__(self, rig, dtype=torch.float64, shape=(3, 7), shares=None, **options):
        self.rig, self.shares = rig, shares or widths(rig)
        drawn = torch.randn(*shape, 8), torch.randn(sum(self.shares), 8) / 2, torch.randn(sum(self.shares))
        self.whole = [each.to(dtype).double().requires_grad_() for each in drawn]
        self.own = [each.to(dtype).requires_grad_() for each in self.split(self.whole)]
        self.labels = draw_labels(sum(self.shares), shape, **options)

    def split(self, tensors):
        hidden, *others = tensors
        return [
            hidden.detach().to(self.rig.device, copy=True),
            *(self.rig.own(each, self.shares) for each in others),
        ]

    def ours(self, call=linear_cross_entropy, **options):
        hidden, weight, bias = self.own
        return call(
            hidden, weight, self.labels.to(self.rig.device), bias=bias, group=self.rig.group, **options
        )

    def compare(self, found, tolerance=1e-9, passes=1, **options):
        wanted = plain_loss(functional.linear(*self.whole), self.labels, **options)
        close_results(found, wanted, tolerance)
        for seed in range(passes):
            grads = (
                gradients(*pair, seed, retain_graph=True)
                for pair in [(found, self.own), (wanted, self.whole)]
            )
            ours, theirs = grads
            for grad, leaf, expected in zip(ours, self.own, self.split(theirs), strict=True):
                assert grad.dtype == leaf.dtype
                close(grad, expected, tolerance)


def check_linear_cross_entropy(rig):
    """The second pass through the graph cannot use the gradients that the forward pass made."""
    for options, reduction in product(OPTIONS, REDUCTIONS):
        layer, options = Layer(rig, **options), options | {"reduction": reduction}
        layer.compare(layer.ours(chunk_size=8, **options), passes=2, **options)
    layer = Layer(rig, shares=[5, 0, 2, 0][: rig.size], shape=[6])
    layer.compare(layer.ours())


def check_linear_cross_entropy_in_less_precision(rig):
    """With 3 rows in a chunk, the weight's gradient is summed in float32."""
    tolerances = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
    for (dtype, tolerance), chunk_size, options in product(tolerances.items(), [3, 8], [{}, OPTIONS[4]]):
        layer = Layer(rig, dtype)
        layer.compare(layer.ours(chunk_size=chunk_size, **options), tolerance, **options)
    for dtype in torch.float16, torch.bfloat16:
        layer = Layer(rig, torch.float32)
        with torch.autocast(rig.device.type, dtype):
            loss = layer.ours(chunk_size=8)
        assert loss.dtype == torch.float32
        layer.compare(loss, tolerances[dtype])


def check_a_loss_scale_reaches_float16_gradients_before_they_underflow(rig):
    hidden = torch.ones(4096, 1, device=rig.device)
    for stored, lowered, logit in (
        (torch.float32, torch.float16, -10.0),
        (torch.float16, torch.bfloat16, -18.0),
    ):
        weight = torch.tensor([[0.0], [logit]], dtype=stored, device=rig.device, requires_grad=True)
        with torch.autocast(rig.device.type, lowered):
            loss = linear_cross_entropy(hidden, weight, hidden[:, 0].long() - 1, sharded=False)
        (loss * 2**16).backward()
        close(weight.grad[1].float() / 2**16, torch.tensor([logit]).sigmoid(), 1e-2)


def check_a_loss_scale_does_not_overflow_a_float32_shard_alone(rig):
    """Every token pulls rank 0's first class the same way. The other ranks would not see it overflow."""
    hidden = torch.full([32, 1], 8.0, device=rig.device)
    whole, labels = torch.zeros(8 * rig.size, 1, requires_grad=True), torch.zeros(32, dtype=torch.int64)
    own = rig.own(whole, [8] * rig.size).requires_grad_()
    with torch.autocast(rig.device.type, torch.float16):
        loss = linear_cross_entropy(hidden, own, labels.to(rig.device), group=rig.group, chunk_size=16)
    (loss * 2**16).backward()
    plain_loss(hidden.cpu() @ whole.T, labels).backward()
    close(own.grad / 2**16, rig.own(whole.grad, [8] * rig.size), 1e-2)


def check_integers_of_other_types(rig):
    layer = Layer(rig, ignore_index=3)
    wanted = plain_loss(functional.linear(*layer.whole), layer.labels)
    layer.labels = layer.labels.int()
    close(layer.ours(ignore_index=2**32 + 3, chunk_size=np.int64(8)), wanted)


def check_linear_cross_entropy_with_frozen_parts_and_nothing_to_learn(rig):
    layer = Layer(rig)
    wanted = layer.split(
        torch.autograd.grad(plain_loss(functional.linear(*layer.whole), layer.labels), layer.whole)
    )
    for index in range(3):
        for number, leaf in enumerate(layer.own):
            leaf.requires_grad_(number == index)
        close(torch.autograd.grad(layer.ours(), layer.own[index])[0], wanted[index])
    with torch.inference_mode():
        close(layer.ours(), plain_loss(functional.linear(*layer.whole), layer.labels))
    for shape in [0], [2, 3]:
        layer = Layer(rig, shape=shape)
        layer.labels.fill_(-100)
        assert layer.ours(reduction="sum") == 0 and layer.ours().isnan()
        assert not any(grad.any() for grad in torch.autograd.grad(layer.ours(), layer.own))


def check_a_bad_label_in_a_later_chunk_is_named(rig):
    layer = Layer(rig)
    layer.labels[2, 3] = total = sum(layer.shares)
    start = "(.|\n)*is token 16" if rig.device.type == "cpu" else ""
    with rig.reports(
        InvalidError, f"label {total} in row 1 is out of range: there are {total} classes{start}"
    ):
        assert layer.ours(chunk_size=8).isnan()


def check_second_derivatives_are_refused(rig):
    layer, labels = Layer(rig, shape=[5]), torch.zeros(5, dtype=torch.int64, device=rig.device)
    hidden, head = layer.own[0], rig.head(torch.randn(9, 8, dtype=torch.float64))
    for loss in [
        layer.ours,
        lambda: vocab_parallel_cross_entropy(hidden * 2, labels, group=rig.group),
        lambda: margin_cross_entropy(hidden.tanh(), labels, group=rig.group),
        lambda: head(hidden, labels),
    ]:
        (slope,) = torch.autograd.grad(loss(), hidden, create_graph=True)
        close(slope, torch.autograd.grad(loss(), hidden)[0])
        with pytest.raises(InvalidError, match="no second derivative"):
            slope.square().sum().backward()


def check_one_graph_for_the_compiler(rig):
    alone = rig.size == 1
    for call, options in [
        (linear_cross_entropy, {}),
        (linear_cross_entropy, OPTIONS[5]),
        (on_logits, OPTIONS[5]),
    ]:
        layer = Layer(rig)
        found = layer.ours(torch.compile(call, fullgraph=True, backend="aot_eager"), **options)
        if call is linear_cross_entropy or alone:
            layer.compare(found, **options)
        else:
            close(gradients(found, layer.own[1])[0], gradients(layer.ours(**options), layer.own[1])[0])
    cosines = torch.rand(4, 5, device=rig.device, requires_grad=True)
    labels = torch.arange(4, device=rig.device)
    compiled = torch.compile(margin_cross_entropy, fullgraph=True, backend="aot_eager")
    found, wanted = (
        gradients(call(cosines, labels, group=rig.group), cosines)
        for call in (compiled, margin_cross_entropy)
    )
    close(found[0], wanted[0])
    torch.compiler.reset()


def across_ranks_the_operators_shapes_are_those_of_a_lone_rank(rig):
    """The compiler's cache on disk does not know the number of ranks."""
    layer, name = Layer(rig, shape=[5]), (rig.group or dist.group.WORLD).group_name
    labels, settings = torch.arange(5, device=rig.device), (-100, [], "none", False)
    for call in [
        partial(torch.ops.ringops.cross_entropy, layer.own[0], labels, *settings),
        partial(
            torch.ops.ringops.linear_cross_entropy,
            *layer.own,
            labels,
            torch.float64,
            0,
            *settings,
            [True] * 3,
        ),
    ]:
        assert [each.shape for each in call(name)] == [each.shape for each in call(None)]


def across_ranks_dtensors(rig):
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

    mesh = DeviceMesh.from_group(rig.group or dist.group.WORLD, rig.device.type)
    shares = [len(part) for part in torch.arange(23).chunk(rig.size)]
    layer = Layer(rig, shares=shares, shape=[rig.size, 2])
    labels = DTensor.from_local(layer.labels.to(rig.device), mesh, [Replicate()])

    def sharded(local, like, axis):
        return DTensor.from_local(local, mesh, [Shard(axis)], shape=like.shape, stride=like.stride())

    weight, bias = (sharded(own, whole, 0) for own, whole in zip(layer.own[1:], layer.whole[1:], strict=True))
    hidden = DTensor.from_local(layer.own[0], mesh, [Replicate()])
    for given in hidden, layer.own[0]:
        layer.compare(linear_cross_entropy(given, weight, labels, bias=bias))
    logits = functional.linear(*layer.whole).detach().requires_grad_()
    own = rig.own(logits, shares, 2).requires_grad_()
    found, wanted = (
        vocab_parallel_cross_entropy(sharded(own, logits, 2), labels),
        plain_loss(logits, layer.labels),
    )
    close(found, wanted)
    close(gradients(found, own)[0], rig.own(gradients(wanted, logits)[0], shares, 2))
    with pytest.raises(InvalidError, match="under FSDP"):
        linear_cross_entropy(hidden, weight, labels, sharded=False)

    replicas = [each.redistribute(placements=[Replicate()]) for each in (weight, bias)]
    layer.compare(linear_cross_entropy(hidden, replicas[0], labels, bias=replicas[1]))
    own_batch = partial(linear_cross_entropy, layer.own[0], replicas[0], labels.to_local() * 0 + rig.rank)
    with rig.reports(MismatchError, "differ in row 0"):
        own_batch()
    with pytest.raises(InvalidError, match="only this rank's batch"):
        own_batch(sharded=False)


def across_ranks_a_bad_label_on_one_rank_fails_all(rig):
    calls, odd = [partial(linear_cross_entropy, chunk_size=8), on_logits], rig.rank == 1
    for call, options in product(calls, [{}, OPTIONS[4]]):
        layer = Layer(rig)
        layer.labels[2, 3] = -7 if odd else 2
        with rig.reports(*((InvalidError, "label -7") if odd else (MismatchError, "ranks 0 and 1"))):
            layer.ours(call, **options)
        layer.labels[2, 3] = 2
        wanted = plain_loss(functional.linear(*layer.whole), layer.labels, **options)
        close(layer.ours(call, **options), wanted)


def across_ranks_a_whole_weight_needs_sharded_false(rig):
    torch.manual_seed(rig.rank)
    hidden, weight = torch.randn(4, 8, device=rig.device), torch.randn(9, 8, device=rig.device)
    labels = torch.arange(4, device=rig.device) + rig.rank
    close(
        linear_cross_entropy(hidden, weight, labels, sharded=False),
        plain_loss(hidden @ weight.T, labels),
        1e-5,
    )
    with pytest.raises(MismatchError, match=r"differ in row 0(.|\n)*pass sharded=False"):
        for _ in range(2):
            assert linear_cross_entropy(hidden, weight, labels, group=rig.group).isnan()
    with pytest.raises(MismatchError, match="tokens in a chunk is 1 on rank 0"):
        linear_cross_entropy(hidden, weight, labels, group=rig.group, chunk_size=1 + rig.rank)
