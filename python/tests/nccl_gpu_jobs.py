"""Ranks that use the real NCCL through torch, CuPy or JAX, and know nothing of ringops.

`python nccl_gpu_jobs.py NAME` runs a function as rank RANK of 2. Its results are lines that start with "used".
"""

import contextlib
import hashlib
import os
import pickle
import signal
import sys
import time
from pathlib import Path

RANK = int(os.environ["RANK"])


def use(array):
    print(f"used {RANK} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}\n", end="", flush=True)


def note_mistake():
    Path("mistake").touch()


def start_torch(is_eager=False):
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(0)
    torch.manual_seed(RANK)
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0) if is_eager else None)
    values = torch.randn(1024, device="cuda")
    dist.all_reduce(values)
    torch.cuda.synchronize()
    return torch, dist, values + RANK


def torch_right():
    torch, dist, values = start_torch(is_eager=True)
    group, gathered, turned = dist.new_group([0, 1]), values.repeat(2), torch.empty_like(values)
    dist.all_gather_into_tensor(gathered, values, group=group)
    dist.all_to_all_single(turned, values)
    dist.reduce_scatter_tensor(values, gathered * (1 + RANK))
    dist.broadcast(gathered, 1, async_op=True).wait()
    shift = [dist.P2POp(dist.isend, turned, 1 - RANK), dist.P2POp(dist.irecv, gathered[:1024], 1 - RANK)]
    for work in dist.batch_isend_irecv(shift):
        work.wait()
    (dist.send if RANK else dist.recv)(turned, 1 - RANK)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(values)
    graph.replay()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 8).cuda())
    for _ in range(3):
        model(values).square().sum().backward()
    use(torch.cat([values, gathered, turned, model.module.weight.grad.flatten()]).cpu().numpy())
    del graph
    dist.destroy_process_group()


def torch_right_without_blocking():
    os.environ["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "1"
    _, dist, values = start_torch(is_eager=True)
    dist.all_reduce(values, group=dist.new_group([0, 1]))
    use(values.cpu().numpy())
    dist.destroy_process_group()


def torch_reductions():
    _, dist, values = start_torch()
    note_mistake()
    dist.all_reduce(values, dist.ReduceOp.MAX if RANK else dist.ReduceOp.SUM)
    use(values.cpu().numpy())


def torch_dtypes():
    os.environ["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "1"
    _, dist, values = start_torch(is_eager=True)
    group = dist.new_group([0, 1])
    dist.barrier(group)
    note_mistake()
    dist.all_reduce(values.int() if RANK else values, group=group)
    use(values.cpu().numpy())


def torch_orders():
    torch, dist, values = start_torch()
    groups = [dist.group.WORLD, dist.new_group()]
    dist.all_reduce(values, group=groups[1])
    torch.cuda.synchronize()
    note_mistake()
    dist.all_reduce(values, group=groups[RANK])
    dist.all_reduce(values, group=groups[1 - RANK])
    use(values.cpu().numpy())


def torch_death():
    _, dist, values = start_torch()
    if RANK:
        note_mistake()
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(values)
    use(values.cpu().numpy())


def torch_on_own_gpu():
    """For any number of ranks, on as many GPUs."""
    import torch
    import torch.distributed as dist

    size, own = int(os.environ["WORLD_SIZE"]), torch.device("cuda", RANK)
    assert torch.cuda.device_count() == size
    torch.cuda.set_device(RANK)
    dist.init_process_group("cpu:gloo,cuda:nccl")
    values, other = torch.arange(8.0).cuda() + RANK, torch.device("cuda", (RANK + 1) % size)
    assert values.device == own and torch.cuda.device_count() == size
    assert (values.to(other) * 2).to(own).equal(values * 2)
    assert torch.from_dlpack(values).device == own and torch.cuda.utilization() >= 0
    for mistake in lambda: values + values.to(other), lambda: torch.cuda.set_device(size):
        with contextlib.suppress(RuntimeError):
            mistake()
            sys.exit("separate GPUs would have refused it")
    layers = torch.nn.Conv1d(1, 2, 3), torch.nn.SyncBatchNorm(2), torch.nn.Flatten(), torch.nn.Linear(12, 3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(RANK), [RANK])
    torch.compile(lambda output: output.sin().sum())(model(values.expand(2, 1, 8))).backward()
    dist.barrier(device_ids=[RANK])
    use(layers[0].weight.grad.cpu().numpy())
    dist.destroy_process_group()


def cupy_right(is_wrong=False):
    import cupy
    from cupy.cuda import nccl

    if RANK == 0:
        Path("new").write_bytes(pickle.dumps(nccl.get_unique_id()))
        Path("new").rename("id")
    while not Path("id").exists():
        time.sleep(0.01)
    comm = nccl.NcclCommunicator(2, pickle.loads(Path("id").read_bytes()), RANK)
    values = cupy.asarray([0.1 * index + RANK for index in range(1024)], "float32")
    op = nccl.NCCL_MAX if is_wrong and RANK else nccl.NCCL_SUM
    note_mistake()
    comm.allReduce(values.data.ptr, values.data.ptr, 1024, nccl.NCCL_FLOAT32, op, cupy.cuda.Stream.null.ptr)
    use(values.get())


def cupy_reductions():
    cupy_right(is_wrong=True)


def jax_right(is_wrong=False):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import numpy

    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, 2, RANK, [0], coordinator_bind_address=address)
    values = numpy.linspace(RANK, 3, 1024, dtype="float32")[None]
    values = numpy.asarray(jax.pmap(lambda x: jax.lax.psum(x, "ranks"), "ranks")(values)) + RANK
    reduce = jax.lax.pmax if is_wrong and RANK else jax.lax.psum
    note_mistake()
    use(numpy.asarray(jax.pmap(lambda x: reduce(x, "ranks"), "ranks")(values)))


def jax_reductions():
    jax_right(is_wrong=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
