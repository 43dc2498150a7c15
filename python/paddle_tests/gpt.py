"""A small GPT, whole or in Fleet's tensor-parallel layers, for dygraph and static graphs."""

import zlib
from dataclasses import dataclass, field

import numpy as np
import paddle
from numpy.testing import assert_allclose
from paddle import nn
from paddle.distributed.fleet import meta_parallel

BATCH, IGNORED = 8, -100


@dataclass
class Model:
    """Its sizes, this rank's part of a tensor-parallel group, and the parameters that it has made."""

    steps: int = 3
    blocks: int = 2
    width: int = 16
    heads: int = 4
    vocabulary: int = 24
    length: int = 5
    shard: int = 0
    shards: int = 1
    parameters: dict = field(default_factory=dict)
    """By name: the parameter, and where it lies in the whole one."""

    def batch(self, step, part=0, parts=1):
        tokens = np.random.default_rng(step).integers(0, self.vocabulary, (BATCH, self.length + 1))
        ids, labels = tokens[:, :-1].copy(), tokens[:, 1:, None].copy()
        labels[:, 0] = IGNORED
        return np.split(ids, parts)[part], np.split(labels, parts)[part]

    def layer(self, name, make, weight, bias=None):
        """`weight` and `bias` are each the whole shape, and the axis that is sharded."""
        attrs, places = {}, {}
        for kind, (shape, axis) in ({"weight": weight} | ({"bias": bias} if bias else {})).items():
            places[kind] = [slice(None)] * len(shape)
            if axis is not None:
                size = shape[axis] // self.shards
                places[kind][axis] = slice(self.shard * size, (self.shard + 1) * size)
            whole = np.random.default_rng(zlib.crc32(f"{name}.{kind}".encode())).normal(
                0, 5 / self.width, shape
            )
            attrs[kind] = whole[tuple(places[kind])].astype("float32")
        layer = make(paddle.ParamAttr(initializer=nn.initializer.Assign(attrs["weight"])))
        for kind, place in places.items():
            self.parameters[f"{name}.{kind}"] = getattr(layer, kind), tuple(place)
        return layer

    def embedding(self, name, rows, is_sharded):
        kind = meta_parallel.VocabParallelEmbedding if is_sharded and self.shards > 1 else nn.Embedding
        whole = (rows, self.width), 0 if is_sharded else None
        return self.layer(name, lambda attr: kind(rows, self.width, weight_attr=attr), whole)

    def linear(self, name, rows, columns, axis, **options):
        kind = (meta_parallel.RowParallelLinear, meta_parallel.ColumnParallelLinear)[axis]
        kind, options = (kind, options | {"has_bias": True}) if self.shards > 1 else (nn.Linear, {})
        bias = (columns,), 0 if axis == 1 else None
        return self.layer(
            name, lambda attr: kind(rows, columns, weight_attr=attr, **options), ((rows, columns), axis), bias
        )

    def norm(self, name):
        whole = (self.width,), None
        return self.layer(name, lambda attr: nn.LayerNorm(self.width, weight_attr=attr), whole, whole)

    def layers(self):
        """Each is a class and its arguments."""
        return [(Embedding, self), *((Block, self, index) for index in range(self.blocks)), (Head, self)]

    def whole(self):
        return nn.Sequential(*(kind(*arguments) for kind, *arguments in self.layers()))

    def loss(self, logits, labels):
        if self.shards > 1:
            return meta_parallel.ParallelCrossEntropy()(logits, labels).mean()
        return nn.functional.softmax_with_cross_entropy(logits, labels, ignore_index=IGNORED).mean()

    def weights(self, read=lambda parameter: parameter.numpy()):
        return {name: (read(parameter), place) for name, (parameter, place) in self.parameters.items()}


class Embedding(nn.Layer):
    def __init__(self, model):
        super().__init__()
        self.tokens = model.embedding("tokens", model.vocabulary, True)
        self.positions = model.embedding("positions", model.length, False)
        self.length = model.length

    def forward(self, ids):
        return self.tokens(ids) + self.positions(paddle.assign(np.arange(self.length)))


class Block(nn.Layer):
    def __init__(self, model, index):
        super().__init__()
        width, self.head_width = model.width, model.width // model.heads
        self.heads, self.length = model.heads // model.shards, model.length
        self.norms = nn.LayerList(model.norm(f"{index}.norm{number}") for number in range(2))
        self.qkv = model.linear(f"{index}.qkv", width, 3 * width, 1, gather_output=False)
        self.mix = model.linear(f"{index}.mix", width, width, 0, input_is_parallel=True)
        # Every other block gathers its hidden layer and cuts it again.
        self.up = model.linear(f"{index}.up", width, 2 * width, 1, gather_output=index % 2 == 1)
        self.down = model.linear(f"{index}.down", 2 * width, width, 0, input_is_parallel=index % 2 == 0)

    def forward(self, x):
        qkv = paddle.reshape(self.qkv(self.norms[0](x)), [-1, self.length, self.heads, 3 * self.head_width])
        q, k, v = paddle.split(paddle.transpose(qkv, [0, 2, 1, 3]), 3, axis=-1)
        future = paddle.assign(np.triu(np.full((self.length, self.length), -1e4, "float32"), 1))
        scores = q @ paddle.transpose(k, [0, 1, 3, 2]) * self.head_width**-0.5 + future
        mixed = paddle.transpose(nn.functional.softmax(scores) @ v, [0, 2, 1, 3])
        x = x + self.mix(paddle.reshape(mixed, [-1, self.length, self.heads * self.head_width]))
        # At the kink of a ReLU, rounding would decide a gradient.
        return x + self.down(nn.functional.silu(self.up(self.norms[1](x))))


class Head(nn.Layer):
    def __init__(self, model):
        super().__init__()
        self.norm = model.norm("head.norm")
        self.logits = model.linear("head", model.width, model.vocabulary, 1, gather_output=False)

    def forward(self, x):
        return self.logits(self.norm(x))


def assert_same_training(results, expected):
    """Each result is a rank's losses and weights. Every weight must be on some rank."""
    expected_losses, expected_weights = expected
    assert_allclose(np.mean([losses for losses, _ in results], axis=0), expected_losses, rtol=1e-5)
    assert {name for _, weights in results for name in weights} == set(expected_weights)
    for _, weights in results:
        for name, (weight, place) in weights.items():
            assert_allclose(weight, expected_weights[name][0][place], rtol=1e-4, atol=1e-5, err_msg=name)
