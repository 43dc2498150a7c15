"""What each library's tensors must do in a rank. Paddle's interpreter needs no pytest for it."""

import contextlib
import re

import numpy as np

import ringops

DTYPES = ["int8", "uint8", "int32", "int64", "float16", "float32", "float64"]


@contextlib.contextmanager
def raises(kind, pattern):
    try:
        yield
    except kind as caught:
        assert re.search(pattern, str(caught)), caught
    else:
        raise AssertionError(f"no {kind.__name__} that matches {pattern!r}")


def values(rank, *shape, dtype="float32"):
    return (np.arange(np.prod(shape, dtype=int)) % 11 + 3 * rank + 1).reshape(shape).astype(dtype)


def total(size, *shape, dtype="float32"):
    return sum(values(rank, *shape, dtype=dtype) for rank in range(size))


class Numpy:
    make, read, take = map(staticmethod, [np.array, np.asarray, np.from_dlpack])
    expand, permute = staticmethod(np.broadcast_to), staticmethod(np.transpose)


class Torch:
    def __init__(self, device):
        import torch

        self.make = lambda array: torch.tensor(array, device=device)
        self.read = lambda tensor: tensor.cpu().numpy()
        self.take, self.expand, self.permute = torch.from_dlpack, torch.broadcast_to, torch.permute


class Paddle:
    def __init__(self):
        import paddle

        self.make, self.read, self.take = paddle.to_tensor, paddle.Tensor.numpy, paddle.from_dlpack
        self.expand = lambda row, shape: paddle.as_strided(row, shape, [0, 1])
        self.permute = paddle.transpose


def check_library(name, device="cpu", engine=None):
    library = {"numpy": Numpy, "torch": lambda: Torch(device), "paddle": Paddle}[name]()
    ringops.init(device, engine=engine, timeout=100)
    ring = ringops.world()
    for check in [collectives, reductions, layouts, overlaps, results]:
        check(library, ring)
    ringops.shutdown(wait=True)


def collectives(library, ring):
    rank, size = ring.rank, ring.size
    after, before = (rank + 1) % size, (rank - 1) % size
    for dtype in DTYPES:

        def of(rank, *shape, dtype=dtype):
            return values(rank, *shape, dtype=dtype)

        def call(method, shape, out_shape, *arguments, dtype=dtype):
            tensor, out = library.make(of(rank, *shape)), library.make(np.zeros(out_shape, dtype))
            method(tensor, out, *arguments)
            assert np.array_equal(library.read(tensor), of(rank, *shape))
            return library.read(out)

        def relay(tensor, out):
            steps = [lambda: ring.send(tensor, after), lambda: ring.recv(out, before)]
            for step in steps if rank == 0 else reversed(steps):
                step()

        whole, row, summed = (size, 5), (5,), total(size, size, 5, dtype=dtype)
        reduced = call(lambda x, out: ring.reduce(x, 1, out=out), whole, whole)
        for got, expected in [
            (call(lambda x, out: ring.all_reduce(x, out=out), whole, whole), summed),
            (reduced, summed if rank == 1 else reduced),
            (call(lambda x, out: ring.broadcast(x, 1, out=out), row, row), of(1, 5)),
            (call(ring.all_gather, row, whole), [of(peer, 5) for peer in range(size)]),
            (call(ring.reduce_scatter, whole, row), summed[rank]),
            (call(ring.scatter, whole, row, 1), of(1, *whole)[rank]),
            (call(ring.all_to_all, whole, whole), [of(peer, *whole)[rank] for peer in range(size)]),
            (call(lambda x, out: ring.exchange([(x, after)], [(out, before)]), row, row), of(before, 5)),
            (call(relay, row, row), of(before, 5)),
        ]:
            np.testing.assert_array_equal(got, expected)


def reductions(library, ring):
    everyone = np.stack([values(rank, 40_000) for rank in range(ring.size)])
    for op, reference in {
        "sum": np.sum,
        "max": np.max,
        "min": np.min,
        "prod": np.prod,
        "avg": np.mean,
    }.items():
        tensor = library.make(everyone[ring.rank])
        ring.all_reduce(tensor, op)
        np.testing.assert_allclose(library.read(tensor), reference(everyone, axis=0), rtol=1e-6)
    flags = library.make(np.array([True, False, ring.rank == 1]))
    ring.all_reduce(flags, "max")
    assert library.read(flags).tolist() == [True, False, True]
    with raises(ringops.InvalidError, "op is sum, .* not `mean`"):
        ring.all_reduce(flags, "mean")
    masks = everyone.astype("int16")
    for op, reference in {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}.items():
        ring.all_reduce(tensor := library.make(masks[ring.rank]), op)
        np.testing.assert_array_equal(library.read(tensor), reference.reduce(masks))
    numbers = (everyone + 1j * everyone[:, ::-1]).astype("complex64")
    ring.all_reduce(tensor := library.make(numbers[ring.rank]))
    np.testing.assert_array_equal(library.read(tensor), numbers.sum(0))
    with raises(ringops.InvalidError, "complex64 has no order"):
        ring.all_reduce(tensor, "max")


def layouts(library, ring):
    own, summed = values(ring.rank, 4, 6), total(ring.size, 4, 6)
    # These are contiguous, though they start inside their storage or have unusual strides.
    for index in [np.s_[1:3], np.s_[2], np.s_[1:2, 2:5], np.s_[::4], np.s_[2:2], np.s_[:, 3:3]]:
        tensor, expected = library.make(own), own.copy()
        ring.all_reduce(tensor[index])
        expected[index] = summed[index]
        np.testing.assert_array_equal(library.read(tensor), expected, str(index))
    scalar, row = library.make(np.float32(ring.rank)), library.make(own[:1])
    ring.all_reduce(scalar, "max")
    ring.all_reduce(row.T)
    assert library.read(scalar) == ring.size - 1
    np.testing.assert_array_equal(library.read(row), summed[:1])

    tensor, out = library.make(own), library.make(own)
    for awkward, reason in [
        (tensor[:, 1:3], r"sliced \(shape \[4, 2\], strides \[6, 1\]"),
        (tensor[::2], "sliced"),
        (library.permute(library.make(own.reshape(2, 2, 6)), [1, 0, 2]), "transposed"),
        (library.expand(tensor[0], [4, 6]), "expanded"),
    ]:
        with raises(ringops.InvalidError, f"tensor: it is {reason}.*contiguous"):
            ring.all_reduce(awkward, out=out)
        with raises(ringops.InvalidError, f"out: it is {reason}"):
            ring.all_reduce(out, out=awkward)
    np.testing.assert_array_equal(library.read(tensor), own)


def overlaps(library, ring):
    rank, size = ring.rank, ring.size
    tensor = library.make(values(rank, size, 4))
    ring.all_gather(tensor[rank], tensor)
    np.testing.assert_array_equal(library.read(tensor), [values(peer, size, 4)[peer] for peer in range(size)])
    flat = library.make(values(rank, 12))
    ring.all_reduce(flat[:4], out=flat[:4])
    ring.all_reduce(flat[4:8], out=flat[8:])
    expected = [total(size, 12)[:4], values(rank, 12)[4:8], total(size, 12)[4:8]]
    np.testing.assert_array_equal(library.read(flat), np.concatenate(expected))
    for call in [
        lambda: ring.all_reduce(flat[:8], out=flat[4:]),
        lambda: ring.all_gather(tensor[(rank + 1) % size], tensor),
        lambda: ring.all_to_all(tensor, tensor),
        lambda: ring.reduce_scatter(tensor, tensor[rank]),
        lambda: ring.exchange([(flat[:8], 0)], [(flat[4:], 1)]),
        lambda: ring.exchange([], [(flat[:8], 0), (flat[4:], 1)]),
        lambda: ringops.Op("scale")({"X": flat[:8]}, {"Out": flat[4:]}),
        lambda: ringops.Op("alltoall")({"X": tensor}, {"Out": tensor}),
    ]:
        with raises(ringops.InvalidError, "overlaps"):
            call()


def results(library, ring):
    for dtype in DTYPES:
        own = library.make(values(ring.rank, 2, 3, dtype=dtype))
        result = ringops.Op("c_allgather")({"X": own})["Out"]
        assert (result.shape, result.dtype, result.device) == (
            (2 * ring.size, 3),
            dtype,
            ringops.get_device(),
        )
        taken = library.take(result)
        # What was taken is the same memory, and keeps it alive.
        ring.all_reduce(result)
        del result
        gathered = np.concatenate([values(peer, 2, 3, dtype=dtype) for peer in range(ring.size)])
        np.testing.assert_array_equal(library.read(taken), gathered * ring.size)
    tensor = library.make(values(ring.rank, 7))
    ringops.Op("c_allreduce_sum")({"X": tensor}, {"Out": tensor})
    np.testing.assert_array_equal(library.read(tensor), total(ring.size, 7))


def check_autograd(name):
    """A backward pass must raise if a call has overwritten what it saved, and only then."""
    library = {"torch": lambda: Torch("cpu"), "paddle": Paddle}[name]()
    ring = ringops.world()
    rank, peer = ring.rank, 1 - ring.rank

    def tensor():
        return library.make(values(rank, 4))

    def refused(saved):
        with raises(ringops.InvalidError, "root"):
            ring.reduce(saved, 2)

    for call, writes in [
        (ring.all_reduce, True),
        (lambda saved: ring.all_reduce(saved[1:]), True),
        (lambda saved: ring.all_to_all(tensor(), saved), True),
        (lambda saved: ring.exchange([(tensor(), peer)], [(saved, peer)]), True),
        (lambda saved: ringops.Op("scale", scale=2.0)({"X": tensor()}, {"Out": saved}), True),
        (lambda saved: ring.broadcast(saved, 0), rank != 0),
        (lambda saved: ring.all_reduce(saved, out=tensor()), False),
        (refused, False),
    ]:
        weight, saved = tensor(), tensor()
        weight.requires_grad = True
        loss = (weight * saved).sum()
        call(saved)
        with raises(Exception, "inplace") if writes else contextlib.nullcontext():
            loss.backward()
            np.testing.assert_array_equal(library.read(weight.grad), values(rank, 4))
