"""Checks that torch's parallel wrappers train as they do on Gloo."""

import copy
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch_rig import same

VOCABULARY = 50


class Transformer(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 24, sparse=sparse)
        layer = nn.TransformerEncoderLayer(24, 2, 48, dropout=0, batch_first=True)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(2))
        self.head = nn.Linear(24, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return nn.functional.cross_entropy(self.head(hidden[:, :-1]).transpose(1, 2), tokens[:, 1:])


def train(rig, wrap, make=Transformer, steps=4):
    """Returns this rank's losses and the whole weights."""
    torch.manual_seed(0)
    model = wrap(make().to(rig.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    batches, losses = torch.Generator().manual_seed(rig.rank), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randint(VOCABULARY, (3, 8), generator=batches).to(rig.device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), [whole(weight).detach() for weight in model.parameters()]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def replicated(group=None, hook=None, **options):
    def wrap(model):
        model = DistributedDataParallel(model, process_group=group, **{"bucket_cap_mb": 0.01, **options})
        if hook:
            model.register_comm_hook(group, hook)
        return model

    return wrap


def sharded(mesh):
    def wrap(model):
        for layer in model.layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    return wrap


def sharded_on_gloo(rig):
    """On CUDA, Gloo's data parallelism stands in: it computes the same."""
    return (
        sharded(DeviceMesh.from_group(rig.gloo, "cpu")) if rig.device.type == "cpu" else replicated(rig.gloo)
    )


def close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def check_ddp(rig):
    expected = train(rig, replicated(rig.gloo))
    assert (expected[1][-1] - train(rig, lambda model: model)[1][-1]).abs().max() > 1e-3
    close(train(rig, replicated()), expected)
    close(train(rig, replicated(find_unused_parameters=True, gradient_as_bucket_view=True)), expected)
    close(train(rig, replicated(static_graph=True)), expected)
    close(train(rig, replicated(hook=fp16_compress_hook)), expected, 2e-3)
    close(train(rig, replicated(), lambda: Transformer(sparse=True)), expected)


def check_ddp_with_uneven_inputs(rig):
    def weights(group):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Linear(3, 2).to(rig.device), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with model.join():
            for step in range(2 + rig.rank):
                model(rig.tensor((4, 3), salt=step)).sum().backward()
                optimizer.step()
        return list(model.parameters())

    close(weights(None), weights(rig.gloo))


def check_a_hook_whose_callbacks_make_calls_on_the_cpu(rig):
    def gradients(hook):
        torch.manual_seed(0)
        plain = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
        model = DistributedDataParallel(plain, bucket_cap_mb=0.02)
        model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), hook)
        with model.join():
            for step in range(8 - rig.rank):
                model.zero_grad()
                model(rig.values((4, 64), salt=step)).sum().backward()
        return [weight.grad for weight in plain.parameters()]

    def one_bucket_at_a_time(state, bucket):
        (future := powerSGD_hook(state, bucket)).wait()
        return future

    # The hook would wait for the GPU of a tensor on the CPU.
    with mock.patch("torch.cuda.synchronize"):
        same(gradients(powerSGD_hook), gradients(one_bucket_at_a_time))


def check_fsdp(rig):
    expected = train(rig, sharded_on_gloo(rig))
    close(train(rig, sharded(init_device_mesh(rig.device.type, (rig.size,)))), expected)
    for shape in (1, rig.size), (rig.size, 1):
        mesh = init_device_mesh(rig.device.type, shape, mesh_dim_names=("replicate", "shard"))
        close(train(rig, sharded(mesh)), expected)


def check_tensor_parallelism(rig):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 12), nn.GELU(), nn.Linear(12, 4)).to(rig.device)
    mesh, data = init_device_mesh(rig.device.type, (rig.size,)), torch.randn(6, 5).to(rig.device)
    split = parallelize_module(copy.deepcopy(plain), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for model in plain, split:
        model(data).square().sum().backward()
    close(*([whole(weight.grad) for weight in model.parameters()] for model in (split, plain)))

    rows = distribute_tensor(rig.tensor((7, 5)), mesh, [Shard(0)])
    columns = rows.redistribute(mesh, [Shard(1)])
    same(columns.redistribute(mesh, [Replicate()]).to_local().cpu(), rig.values((7, 5), rank=0))


def check_a_pipeline(rig):
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(5, 5) for _ in range(rig.size))).to(rig.device)
    data, target = torch.randn(2, 8, 5).to(rig.device)
    layer, group = copy.deepcopy(plain[rig.rank]), dist.new_group()
    stage = PipelineStage(layer, rig.rank, rig.size, rig.device, group=group)
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    schedule.step(*[data] * (rig.rank == 0), target=None if rig.next else target)
    nn.functional.mse_loss(plain(data), target).backward()
    close(layer.weight.grad, plain[rig.rank].weight.grad)


def check_a_compiled_collective(rig):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def doubled_sum(data):
        dist.all_reduce(data)
        return data * 2

    same(doubled_sum(rig.tensor((5,))), rig.of_all((5,)).sum(0) * 2)


def check_a_checkpoint_is_saved_in_the_background(rig):
    mesh = init_device_mesh(rig.device.type, (rig.size,))
    saved, loaded = (
        {"x": distribute_tensor(rig.tensor((7, 5), salt=salt), mesh, [Shard(0)])} for salt in "ab"
    )
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own], 0)
        checkpoint.async_save(saved, checkpoint_id=folder[0], process_group=dist.new_group()).result()
        checkpoint.load(loaded, checkpoint_id=folder[0])
        same(loaded["x"].full_tensor().cpu(), rig.values((7, 5), rank=0, salt="a"))
        dist.barrier()
