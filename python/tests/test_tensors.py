"""Tensors that cross through DLPack."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import let_nccl_share_the_gpu
from tensor_checks import check_autograd, check_library, raises, total, values

import ringops


@pytest.mark.parametrize(("library", "nproc"), [("numpy", 2), ("numpy", 3), ("torch", 2)])
def test_a_library(launch, unified, library, nproc):
    launch(check_library, nproc, library)


@pytest.mark.paddle
def test_paddle(launch, unified):
    launch(check_library, 2, "paddle", python=os.environ["PADDLE_PYTHON"])


def test_torchs_autograd_sees_what_a_call_overwrites(launch):
    launch(check_autograd, 2, "torch")


@pytest.mark.paddle
def test_paddles_autograd_sees_what_a_call_overwrites(launch):
    launch(check_autograd, 2, "paddle", python=os.environ["PADDLE_PYTHON"])


def sums_of_subnormals():
    import torch

    ring, sums = ringops.world(), []
    for flushes in False, True, False:
        torch.set_flush_denormal(flushes)
        data = torch.arange(1, 1 + (1 << 20), dtype=torch.int32) + ring.rank
        ring.all_reduce(data.view(torch.float32))
        sums.append((int(data.count_nonzero()), int(data[-1])))
    return sums


def test_a_sum_has_the_callers_floating_point_mode_whatever_its_helper_threads(launch):
    exact = 1 << 20, (2 << 20) + 1
    assert launch(sums_of_subnormals, 2, env={"RINGOPS_HELPER_THREADS": "3"}) == [[exact, (0, 0), exact]] * 2


def everyday_arrays():
    ring = ringops.world()
    rank, peer = ring.rank, 1 - ring.rank
    for dtype in ["uint16", "uint32", "uint64", "complex128"]:
        ring.all_reduce(array := values(rank, 5, dtype=dtype))
        np.testing.assert_array_equal(array, total(2, 5, dtype=dtype))

    for shape in [(2, 3), (4, 4)]:
        for order in ["FF", "FC", "CF"]:
            array, out = np.array(values(rank, *shape), order=order[rank]), np.zeros((2, *shape), "f4", "F")
            ring.all_gather(array, out)
            ring.all_reduce(array)
            np.testing.assert_array_equal(out, [values(0, *shape), values(1, *shape)])
            np.testing.assert_array_equal(array, total(2, *shape))
    out.flags.writeable = False
    with raises(ringops.InvalidError, "tensor is read-only"):
        ring.all_reduce(out)

    for dtype in ["f8,u1", "U3", "datetime64[s]"]:
        arrays = [values(each, 2, 3, dtype="int64").astype(dtype) for each in range(2)]
        own, both, got = (
            np.asfortranarray(arrays[rank]),
            np.zeros((2, 2, 3), dtype),
            np.zeros((2, 3), dtype, "F"),
        )
        ring.all_gather(own, both)
        ring.exchange([(own, peer)], [(got, peer)])
        ring.broadcast(own, 1)
        assert [both.tolist(), got.tolist()] == [np.stack(arrays).tolist(), arrays[peer].tolist()]
        assert own.tolist() == arrays[1].tolist()
        with raises(ringops.InvalidError, "tensor is not lent"):
            ring.all_reduce(own)
    with raises(ringops.InvalidError, "tensor holds .*f8.*, but out holds .*u8"):
        ring.all_gather(np.zeros(1, "f8,f8"), np.zeros(2, "u8,u8"))
    with raises(ringops.InvalidError, "tensor is not lent"):
        ring.broadcast(np.zeros(1, "f8,O"), 0)


def test_numpys_everyday_arrays(launch):
    launch(everyday_arrays, 2)


class Legacy:
    """A producer from before DLPack had versions."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class Copying(Legacy):
    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(copy=True, **options)


def unusual_producers():
    ring = ringops.world()
    fixed, out = values(ring.rank, 6), np.zeros(6, "float32")
    fixed.flags.writeable = False
    ring.all_reduce(fixed, out=Legacy(out))
    np.testing.assert_array_equal(out, total(2, 6))
    misaligned = np.zeros(9, "uint8")[1:].view("float32")
    for tensor, reason in [
        (fixed, "tensor is read-only"),
        (Copying(out), "handed over as a copy"),
        (out[::-1], "reversed"),
        (misaligned, "no address of float32"),
        (np.zeros((1,) * 10), "dimensions"),
        (np.zeros(3, ">f4"), "tensor is not lent by its library: .*byte order"),
        (np.zeros(3, "f4,u1")["f0"], "strides"),
    ]:
        with raises(ringops.InvalidError, reason):
            ring.all_reduce(tensor)
    with raises(TypeError, "out must be a tensor with `__dlpack__`, not list"):
        ring.all_gather(out, [0.0] * 12)
    with raises(ringops.InvalidError, "needs an output of 12 float32"):
        ring.all_gather(fixed, out)

    references = sys.getrefcount(out)
    ring.all_reduce(out)
    result = ringops.Op("scale", scale=2.0)({"X": fixed}, {"Out": out})["Out"]
    assert np.shares_memory(np.from_dlpack(Legacy(result)), out)
    unused = [result.__dlpack__(), result.__dlpack__(max_version=(1, 0))]
    del result, unused
    assert sys.getrefcount(out) == references
    np.testing.assert_array_equal(out, 2 * fixed)


def test_unusual_producers(launch, unified):
    launch(unusual_producers, 2)


def torchs_own_kinds():
    import torch

    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            return NotImplemented

    ring = ringops.world()
    halves = torch.tensor(values(ring.rank, 9), dtype=torch.bfloat16)
    result = torch.from_dlpack(ringops.Op("c_allreduce_sum")({"X": halves})["Out"])
    assert result.dtype == torch.bfloat16
    assert result.tolist() == total(2, 9).tolist()
    with raises(ringops.InvalidError, "(?i)meta|cannot pack"):
        ring.all_reduce(torch.zeros(3, device="meta"))
    with raises(ringops.InvalidError, "(?i)storage|strided|sparse"):
        ring.all_reduce(torch.eye(3).to_sparse())
    # Its address is that of no memory, and not null.
    with raises(ringops.InvalidError, "tensor is a Hollow; pass the plain tensor"):
        ring.all_reduce(Hollow._make_wrapper_subclass(Hollow, [4], [1], storage_offset=16))
    negated, out = torch.tensor([1j + ring.rank * 2j]).conj().imag, torch.zeros(1)
    with raises(ringops.InvalidError, "tensor is a negated view"):
        ring.all_reduce(negated, out=out)
    with raises(ringops.InvalidError, "out is a negated view"):
        ring.all_reduce(out, out=negated)
    ring.all_reduce(negated.resolve_neg(), out=out)
    assert out.item() == -4
    with raises(ringops.InvalidError, "conjugate"):
        ring.all_reduce(torch.tensor([1j]).conj())
    bits = torch.arange(256, dtype=torch.uint8)
    for dtype in [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]:
        pairs = [side.contiguous().view(dtype) for side in torch.meshgrid(bits, bits, indexing="ij")]
        # Versions of torch differ in whether e4m3fn saturates.
        limit = 448 if dtype is torch.float8_e4m3fn else torch.inf
        expected = (pairs[0].float() + pairs[1].float()).clamp(-limit, limit).to(dtype)
        ring.all_reduce(pairs[ring.rank])
        torch.testing.assert_close(pairs[ring.rank].float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    parameter = torch.nn.Parameter(torch.tensor(values(ring.rank, 9)), requires_grad=False)
    ring.all_reduce(parameter)
    assert parameter.tolist() == total(2, 9).tolist()
    ring.barrier()


def test_bfloat16_and_tensors_without_dense_memory(launch):
    launch(torchs_own_kinds, 2)


def in_stream_order(engine):
    import torch

    ringops.init("cuda", engine=engine, timeout=60)
    ring = ringops.world()
    step = ringops.Executor(ringops.Program.load(Path(__file__).with_name("sum.toml")))
    calls = [
        lambda x: ring.all_reduce(x) or x,
        lambda x: ring.all_reduce(Forwarding(x)) or x,
        lambda x: torch.from_dlpack(ringops.Op("c_allreduce_sum")({"X": x})["Out"]),
        lambda x: torch.from_dlpack(step.run({"x": x})["total"]),
    ]
    for stream in [torch.cuda.default_stream(), torch.cuda.Stream()]:
        # The first round loads kernels, which waits for the whole GPU.
        for call in calls * 2:
            with torch.cuda.stream(stream):
                tensor = torch.zeros(1 << 16, dtype=torch.float32, device="cuda")
                source = torch.tensor(values(ring.rank, 1 << 16), device="cuda")
                torch.cuda._sleep(50_000_000)
                tensor.add_(source)
                np.testing.assert_array_equal(call(tensor).cpu().numpy(), total(2, 1 << 16))
    on_host = values(ring.rank, 9)
    ring.all_reduce(on_host)
    np.testing.assert_array_equal(on_host, total(2, 9))
    with raises(ringops.MismatchError, "rank 1"):
        ring.all_reduce(torch.ones(4 + ring.rank, device="cuda"))


class Forwarding(Legacy):
    """Hides the C table of torch's class, so that the method is used."""

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


def on_one_gpu(check, engine, *arguments):
    if engine == "nccl":
        let_nccl_share_the_gpu()
    check(*arguments, engine)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["peer", "nccl"])
def test_torch_on_a_gpu(launch, unified, engine):
    launch(on_one_gpu, 2, check_library, engine, "torch", "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["peer", "nccl"])
def test_calls_follow_the_callers_gpu_stream(launch, engine):
    launch(on_one_gpu, 2, in_stream_order, engine)


def reused_after_a_failure(engine):
    import torch

    ringops.init("cuda", engine=engine, timeout=60)
    ring, tensor = ringops.world(), torch.tensor(values(0, 1 << 20), device="cuda")
    ring.all_reduce(tensor.fill_(3))
    # The mismatch is found seconds before the call reaches the head of its stream.
    torch.cuda._sleep(4_000_000_000)
    with raises(ringops.MismatchError, "the reduction"):
        ring.all_reduce(tensor, ["sum", "prod"][ring.rank])
    tensor.fill_(7 + ring.rank)
    torch.cuda.synchronize()
    assert tensor.eq(7 + ring.rank).all()


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["peer", "nccl"])
def test_a_failed_call_does_not_overwrite_the_callers_later_work(launch, engine):
    launch(on_one_gpu, 2, reused_after_a_failure, engine)
