"""The recipes of docs/frameworks.md: each trains a small model on two ranks, to the losses that Gloo gives."""

import importlib
import itertools
import multiprocessing
import os
import signal
import socket
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conftest import free_port

import ringops
import ringops.torch

pytestmark = pytest.mark.slow

STEPS = 6
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "TORCHFT_USE_OTEL": "false",
}
# What must outlive the function that started it.
SERVERS = []


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def samples():
    inputs = torch.randn(STEPS * 8, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))


def own_batches():
    rank = int(os.environ["RANK"])
    return torch.utils.data.DataLoader(samples(), batch_size=4, sampler=range(rank, STEPS * 8, 2))


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))


def sentences():
    return torch.randint(16, (STEPS * 8, 12), generator=torch.Generator().manual_seed(1))


def serve(backend):
    if backend == "ringops":
        ringops.torch.serve_as("gloo", "nccl")


# Each recipe returns its losses, and the group that carried its gradients or activations.


def trainer(backend, folder):
    from transformers import Trainer, TrainingArguments

    serve(backend)
    options = {"use_cpu": True, "per_device_train_batch_size": 4, "max_steps": STEPS, "learning_rate": 0.01}
    options |= {"logging_steps": 1, "save_steps": STEPS, "report_to": "none", "disable_tqdm": True}
    data = [{"input_ids": tokens, "labels": tokens} for tokens in sentences()]
    job = Trainer(llama(), TrainingArguments(folder, **options), train_dataset=data, eval_dataset=data[:13])
    job.train()
    losses = [entry["loss"] for entry in job.state.log_history if "loss" in entry]
    return [*losses, job.evaluate()["eval_loss"]], job.model_wrapped.process_group


def accelerate(backend, folder):
    from accelerate import Accelerator

    serve(backend)
    accelerator, model, losses = Accelerator(cpu=True), network(), []
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(samples(), batch_size=4)
    )
    for batch in batches:
        loss = loss_of(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses += accelerator.gather(loss.detach()).tolist()
    accelerator.save_state(folder)
    return losses, model.process_group


def tp_plan(backend, folder):
    from transformers import AutoModelForCausalLM, DistributedConfig

    serve(backend)
    saved = folder / os.environ["RANK"]
    llama().save_pretrained(saved)
    model = AutoModelForCausalLM.from_pretrained(saved, distributed_config=DistributedConfig(tp_plan="auto"))
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.5), []
    for tokens in sentences().split(8):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    weight = model.model.layers[0].mlp.up_proj.weight
    assert weight.to_local().shape == (16, 16)
    return losses, weight.device_mesh.get_group()


def lightning(backend, folder):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

    losses = []

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            loss = loss_of(self.network, batch)
            losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            self.log("error", loss_of(self.network, batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    strategy = DDPStrategy(process_group_backend=backend)
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "default_root_dir": folder}
    job = Trainer(strategy=strategy, logger=False, enable_progress_bar=False, **options)
    batches = torch.utils.data.DataLoader(samples(), batch_size=4)
    job.fit(Model(), batches, batches)
    return [*losses, job.callback_metrics["error"].item()], dist.group.WORLD


def deepspeed(backend, folder):
    import deepspeed

    # Its all-reduce for inference on the CPU, which would take a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(backend)
    losses = []
    for stage in range(4):
        model = network()
        zero = {"stage": stage, "reduce_bucket_size": 100, "allgather_bucket_size": 100}
        zero |= {"stage3_param_persistence_threshold": 0}
        config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 1.0, "zero_optimization": zero}
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for batch in own_batches():
            loss = loss_of(engine, batch)
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        engine.save_checkpoint(folder / str(stage))
    return losses, engine.data_parallel_group


def torchft_replica(backend, model):
    """Each process is a replica of one rank, and the first one also runs the lighthouse."""
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.coordination import LighthouseServer, ManagerServer

    from ringops.torch.torchft import ProcessGroupRingops

    timeout, replica = timedelta(seconds=60), os.environ["RANK"]
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    lighthouse = (
        LighthouseServer(address, min_replicas=2, heartbeat_timeout_ms=3000) if replica == "0" else None
    )
    # torchft's servers would listen on every interface.
    torchft.manager.ManagerServer = lambda **options: ManagerServer(**options | {"bind": "127.0.0.1:0"})
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    group = (ProcessGroupRingops if backend == "ringops" else torchft.ProcessGroupGloo)(timeout)
    manager = torchft.Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=2,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=store.host,
        store_port=store.port,
        lighthouse_addr=f"http://{address}",
        replica_id=replica,
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
    )
    SERVERS.extend([lighthouse, store, manager])
    return manager, group, torchft.Optimizer(manager, optimizer)


def torchft(backend, folder):
    from torchft import DistributedDataParallel

    model, losses = network(), []
    # Only the checkpoint that the first quorum sends makes the replicas equal.
    torch.nn.init.constant_(model[2].bias, float(os.environ["RANK"]))
    manager, group, optimizer = torchft_replica(backend, model)
    model = DistributedDataParallel(manager, model)
    for batch in own_batches():
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert manager.current_step() == STEPS
    return losses, group.parent


def train_on_both(recipe, modules, folder, gloo_port):
    for module in modules:
        importlib.import_module(module)
    # Frameworks keep their state in globals, so Gloo gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        expected = child.submit(train_on_gloo, recipe, folder / "gloo", gloo_port).result()
    # From here on, an attempt to make a Gloo group raises.
    os.environ["GLOO_SOCKET_IFNAME"] = "absent"
    losses, group = recipe("ringops", folder / "ringops")
    assert ringops.torch.get_backend(group) == "ringops"
    assert group._get_sequence_number_for_group() >= STEPS
    with pytest.raises(ringops.MismatchError, match="ranks disagree on the count"):
        group.allreduce([torch.ones(1 + group.rank())]).wait()
    return losses, expected


def train_on_gloo(recipe, folder, port):
    os.environ["MASTER_PORT"] = str(port)
    losses, group = recipe("gloo", folder)
    assert group.name() == "gloo"
    group.barrier().wait()
    return losses


RECIPES = {
    trainer: ["transformers.trainer", "transformers.models.llama.modeling_llama"],
    accelerate: ["accelerate"],
    tp_plan: ["transformers.models.llama.modeling_llama"],
    lightning: ["lightning"],
    deepspeed: ["deepspeed"],
    torchft: ["torchft", "torch._dynamo"],
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_trains_to_gloos_losses(launch, tmp_path, recipe):
    results = launch(train_on_both, 2, recipe, RECIPES[recipe], tmp_path, free_port(), env=ENVIRONMENT)
    for losses, expected in results:
        assert len(losses) >= STEPS and losses[-1] < losses[0]
        assert losses == pytest.approx(expected, rel=1e-6)


def lose_a_replica():
    """Replica 2 is killed in the third step that has all three. The others return their errors and parameters."""
    model, errors, full_steps, steps_since = network(), [], 0, 0
    manager, _, optimizer = torchft_replica("ringops", model)
    for batch in itertools.cycle(own_batches()):
        optimizer.zero_grad()
        full_steps += manager.num_participants() == 3
        if os.environ["RANK"] == "2" and full_steps == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        loss_of(model, batch).backward()
        # The DDP hook of torchft 0.2 fails an assertion after any failed call.
        for parameter in model.parameters():
            manager.allreduce(parameter.grad).wait()
        optimizer.step()
        if error := manager.errored():
            errors.append(str(error.original_exception))
        elif errors and (steps_since := steps_since + 1) == STEPS:
            break
    assert manager.num_participants() == 2
    return errors, [parameter.tolist() for parameter in model.parameters()]


def test_torchft_goes_on_without_a_killed_replica(launch):
    *survivors, _ = launch(lose_a_replica, 3, env=ENVIRONMENT, statuses=[0, 0, -signal.SIGKILL])
    for errors, parameters in survivors:
        assert "rank 2 died" in errors[0]
        assert parameters == survivors[0][1] != [parameter.tolist() for parameter in network().parameters()]


def head_in_deepspeed(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("ringops")
    head = ringops.torch.PartialFC(4, 10)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    engine, *_ = deepspeed.initialize(
        model=head, optimizer=torch.optim.AdamW(head.parameters()), config=config
    )
    with pytest.raises(ringops.InvalidError, match="give it only the backbone"):
        engine(torch.ones(1, 4), torch.tensor([1]))


@pytest.mark.parametrize("stage", [0, 3])
def test_a_head_refuses_deepspeed(launch, stage):
    launch(head_in_deepspeed, 2, stage, env=ENVIRONMENT)
