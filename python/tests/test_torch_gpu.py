"""What the torch backend does only on CUDA: graphs, and failures that the script does not wait for."""

import io
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch_rig import GPU_ENGINES, TIMEOUT, Rig, same

import ringops
from ringops.torch._dispatch import HAS_PYTHON_BACKENDS

pytestmark = pytest.mark.gpu


def start():
    dist.init_process_group("ringops", timeout=TIMEOUT)
    rig = Rig("cuda:0", None)
    dist.all_reduce(rig.tensor((5,)))
    return rig


def capture(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def capture_beside_calls(rig):
    """The capture outlasts the watchdog's interval, while a call is in flight."""
    dist.all_reduce(data := rig.tensor((5,)))
    capture(lambda: (data.mul_(2), time.sleep(0.2))).replay()
    same(data, 2 * rig.of_all((5,)).sum(0))


def replay_calls(rig):
    # NCCL reduces the first itself, and the second goes through our kernel.
    sums, maxima, gathered, got = (rig.tensor(shape) for shape in [(300,), (7,), (rig.size, 7), (7,)])
    transfers = [dist.P2POp(dist.isend, maxima, rig.next), dist.P2POp(dist.irecv, got, rig.previous)]

    def step():
        work = dist.all_reduce(sums.mul_(2), async_op=True)
        dist.all_gather_into_tensor(gathered, maxima)
        for transfer in dist.batch_isend_irecv(transfers):
            transfer.wait()
        dist.all_reduce(maxima, dist.ReduceOp.MAX)
        work.wait()
        sums.add_(1)

    step()
    graph = capture(step)
    for salt in range(3):
        for tensor in sums, maxima:
            tensor.copy_(rig.values(tensor.shape, salt=salt))
        graph.replay()
        dist.all_reduce(between := rig.tensor((5,), salt=salt))
        everyones = rig.of_all((7,), salt=salt)
        same(sums, 2 * rig.of_all((300,), salt=salt).sum(0) + 1)
        same([gathered, got, maxima], [everyones, everyones[rig.previous], everyones.amax(0)])
        same(between, rig.of_all((5,), salt=salt).sum(0))
    return graph


def use_graphs(engine):
    rig = start()
    capture_beside_calls(rig)
    if engine == "nccl":
        _outlives_the_group = replay_calls(rig)
    else:
        data = rig.tensor((5,))
        with pytest.raises(ringops.InvalidError, match="only on the nccl engine"):
            capture(lambda: dist.all_reduce(data.mul_(2)))
        capture_beside_calls(rig)
    dist.barrier()
    if rig.size == 2:
        dist.irecv(rig.tensor((5,)), rig.previous)
    time.sleep(rig.rank / 2)
    dist.destroy_process_group()


@pytest.mark.parametrize(("engine", "size"), [("peer", 2), ("nccl", 2), ("nccl", 3)])
def test_graphs_and_an_unmet_receive(launch, engine, size):
    launch(use_graphs, size, engine, env=GPU_ENGINES[engine])


def send_after_an_interrupted_batch():
    def interrupted(*arguments, **named):
        raise KeyboardInterrupt

    rig = start()
    data, got = rig.tensor((5,)), torch.zeros(5, device="cuda")
    batch = [dist.P2POp(dist.isend, data, rig.next) for _ in range(3)]
    batch[0].op = interrupted
    with pytest.raises(KeyboardInterrupt):
        dist.batch_isend_irecv(batch)
    dist.send(data, 1) if rig.rank == 0 else dist.recv(got, 0)
    same(got, rig.rank * rig.of_all((5,))[0])
    dist.destroy_process_group()


@pytest.mark.skipif(HAS_PYTHON_BACKENDS, reason="torch itself then starts and ends a batch")
def test_an_interrupted_batch_does_not_swallow_later_sends(launch):
    launch(send_after_an_interrupted_batch, 2, env=GPU_ENGINES["peer"])


def read_after_a_failure(cause):
    """Rank 0 reads its output, and rank 1 handles the error, which must not let rank 0's call end."""
    rig = start()
    dist.all_reduce(data := rig.tensor((1 << 16,)))
    graph = capture(lambda: dist.all_reduce(data)) if cause == "death in a replay" else None
    dist.barrier()
    if rig.rank == 2:
        time.sleep(1)
        if cause != "mismatch":
            os._exit(0)
    if rig.rank == 0:
        graph.replay() if graph else dist.all_reduce(data)
        torch.save(data, io.BytesIO())
        return "saved"
    with pytest.raises(ringops.MismatchError if cause == "mismatch" else ringops.PeerLostError):
        graph.replay() if graph else dist.all_reduce(data.view(torch.int32) if rig.rank == 2 else data)
        dist.barrier()
    torch.cuda.synchronize()
    return "handled"


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        *((engine, cause) for engine in GPU_ENGINES for cause in ("death", "mismatch")),
        ("nccl", "death in a replay"),
    ],
)
def test_a_failed_calls_output_cannot_be_read(launch, capfd, engine, cause):
    results = launch(read_after_a_failure, 3, cause, env=GPU_ENGINES[engine], statuses=[1, 0, 0])
    assert results == [None, "handled", "handled" if cause == "mismatch" else None]
    said = capfd.readouterr().err
    assert ("ranks disagree on the dtype" if cause == "mismatch" else "rank 2 died") in said
    assert "rank 0 ends here" in said
