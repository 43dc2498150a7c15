"""PartialFC under torch's usual tools: each is right, or refuses with the way out."""

import copy
import io
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel

from ringops import InvalidError
from ringops.torch import SparseSGD

from .checkpoints import OPTIMIZERS, step
from .head import CLASSES, WIDTH, draw_centres, loss_of
from .rig import close, head_loss


class Model(nn.Module):
    def __init__(self, rig, centres, calls_head=True, **options):
        super().__init__()
        self.backbone = nn.Linear(WIDTH, WIDTH, dtype=centres.dtype).to(rig.device)
        self.head, self.calls_head = rig.head(centres.detach(), **options), calls_head

    def forward(self, inputs, labels):
        features = self.backbone(inputs)
        return self.head(features, labels) if self.calls_head else features


def stored(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def trained(rig, name="sgd", classes=CLASSES):
    (make, rate), centres = OPTIMIZERS[name], draw_centres()[:classes]
    head = rig.head(centres.detach(), sample_rate=rate)
    optimizer = make(head.parameters(), lr=0.1)
    step(rig, head, optimizer, rig.batch(classes, WIDTH))
    return head, optimizer


def rows_of(head, optimizer):
    return [
        head.weight,
        *(value for value in optimizer.state[head.weight].values() if getattr(value, "ndim", 0)),
    ]


def assert_same_state(found, wanted):
    assert all(torch.equal(*pair) for pair in zip(rows_of(*found), rows_of(*wanted), strict=True))


def check_a_copy_shares_the_group(rig):
    head, batch = rig.head(draw_centres().detach()), rig.batch(CLASSES, WIDTH)
    twin = copy.deepcopy(nn.ModuleList([head]))[0]
    assert twin.group is head.group and twin.weight.data_ptr() != head.weight.data_ptr()
    assert loss_of(rig, twin, *batch) == loss_of(rig, head, *batch)


def check_clipping_under_ddp_is_that_of_the_unsharded_model(rig):
    """DDP holds the head, whether or not it calls it."""
    for rate, calls_head, order, foreach in [
        (1.0, True, 2, None),
        (1.0, False, torch.inf, False),
        (0.4, False, 2, None),
    ]:
        centres, (inputs, labels) = draw_centres(), rig.batch(CLASSES, WIDTH)
        model = Model(rig, centres, calls_head, sample_rate=rate)
        plain = copy.deepcopy(model.backbone).cpu()
        wrapped = DistributedDataParallel(model, process_group=rig.group) if rig.size > 1 else model
        output = loss_of(rig, wrapped, inputs, labels)
        (output if calls_head else model.head(output, rig.own(labels))).backward()
        head_loss(plain(inputs), centres, labels, None if rate == 1 else rig.sampled(model.head)).backward()
        clip = partial(nn.utils.clip_grad_norm_, max_norm=0.01, norm_type=order, foreach=foreach)
        close(clip(wrapped.parameters()), clip([*plain.parameters(), centres]))
        close(model.backbone.weight.grad, plain.weight.grad)
        grad = model.head.weight.grad
        close(rig.whole(model.head, grad.to_dense()), centres.grad)
        if rig.rank == 0 and rate == 1:
            assert stored(grad).norm() == copy.deepcopy(grad).norm() == grad.norm()


def check_sgd_with_momentum_is_that_of_the_unsharded_model(rig):
    centres, options = draw_centres(), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}
    head = rig.head(centres.detach(), sample_rate=0.4)
    ours, theirs = torch.optim.SGD(head.parameters(), **options), torch.optim.SGD([centres], **options)

    def closure():
        batch = rig.batch(CLASSES, WIDTH)
        loss_of(rig, head, *batch).backward()
        head_loss(batch[0], centres, batch[1], rig.sampled(head)).backward()

    for take_step in (
        lambda: ours.step(closure),
        lambda: ours.step(closure()),
        lambda: ours.step(closure=closure),
    ):
        take_step()
        theirs.step()
        ours.zero_grad()
        theirs.zero_grad()
    close(rig.whole(head, head.weight), centres)
    head.save_checkpoint(rig.folder / "sgd", ours)
    again = torch.optim.SGD(head.parameters(), 1.0)
    head.load_checkpoint(rig.folder / "sgd", again)
    close(
        rig.whole(head, again.state[head.weight]["momentum_buffer"]), theirs.state[centres]["momentum_buffer"]
    )


def check_each_rank_s_own_state_dicts_load(rig):
    for name, carry in product(OPTIMIZERS, [stored, copy.deepcopy]):
        saved, (head, _) = trained(rig, name), trained(rig, name)
        optimizer = OPTIMIZERS[name][0](head.parameters(), lr=0.1)
        for target, source in zip((head, optimizer), saved, strict=True):
            target.load_state_dict(carry(source.state_dict()))
        batch = rig.batch(CLASSES, WIDTH)
        for pair in saved, (head, optimizer):
            torch.manual_seed(1)
            step(rig, *pair, batch)
        assert_same_state((head, optimizer), saved)


def across_ranks_another_rank_s_momentum_is_refused(rig):
    for name in OPTIMIZERS:
        head, optimizer = trained(rig, name, classes=120)
        state = stored(optimizer.state_dict())
        state["state"][0]["first_class"] = (head.classes.start + len(head.classes)) % 120
        before = [rows.clone() for rows in rows_of(head, optimizer)]
        with pytest.raises(InvalidError, match="each rank's own state dict"):
            optimizer.load_state_dict(state)
        fresh = OPTIMIZERS[name][0](head.parameters(), lr=0.1)
        with pytest.raises(InvalidError, match="each rank's own state dict"):
            fresh.load_state_dict(state)
        assert all(map(torch.equal, rows_of(head, optimizer), before))


def across_ranks_momentum_of_another_share_is_refused(rig):
    """Also where the share starts at the same class, and has as many rows as a centre has columns, or one."""
    head, optimizer = trained(rig)
    state = stored(optimizer.state_dict())
    for rows in 1, WIDTH, WIDTH + 1:
        shorter = state["state"][0] | {"momentum_buffer": state["state"][0]["momentum_buffer"][:rows]}
        with pytest.raises(InvalidError, match=f"has {rows} classes from {head.classes.start} on"):
            optimizer.load_state_dict(state | {"state": {0: shorter}})


def across_ranks_an_optimizer_that_has_not_stepped_gives_all_classes(rig):
    """Otherwise `torch.distributed.checkpoint` would keep one rank's rows."""
    head, optimizer = trained(rig, "adamw")
    resumed, copied = torch.optim.AdamW(head.parameters()), copy.deepcopy((head, optimizer))
    resumed.load_state_dict(stored(optimizer.state_dict()))
    wanted = rig.whole(head, optimizer.state[head.weight]["exp_avg"])
    for each in resumed, copied[1]:
        assert torch.equal(each.state_dict()["state"][0]["exp_avg"].full_tensor().cpu(), wanted)
    # It has state from the start.
    adagrad = torch.optim.Adagrad(head.parameters())
    assert adagrad.state_dict()["state"][0]["sum"].shape == (CLASSES, WIDTH)


def across_ranks_state_dicts_of_version_1_load(rig):
    """They have plain tensors, and the optimiser's does not say whose they are."""
    head, optimizer = trained(rig)
    centres, velocity = (torch.randn_like(head.weight) for _ in range(2))
    head.load_state_dict(
        {"weight": centres, "_extra_state": torch.tensor([head.classes.start, head.classes.stop, CLASSES])}
    )
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"momentum_buffer": velocity}}})
    assert all(map(torch.equal, rows_of(head, optimizer), [centres, velocity]))


def across_ranks_a_state_dict_can_be_copied_and_averaged(rig):
    head, other = (rig.head(draw_centres().detach()) for _ in range(2))
    wanted = (head.weight + other.weight) / 2
    ours, theirs = head.state_dict()["weight"], other.state_dict()["weight"].cpu().clone().to(rig.device)
    assert ours.shape == (CLASSES, WIDTH) and not torch.equal(ours, theirs)
    ours.copy_(0.5 * ours + theirs / 2)
    close(head.weight, wanted)
    assert torch.equal(ours.full_tensor().cpu(), rig.whole(head, head.weight))
    with pytest.raises(InvalidError, match="full_tensor"):
        ours[0]
    with pytest.raises(InvalidError, match="full_tensor"):
        torch.empty(CLASSES, WIDTH, device=rig.device).copy_(ours)


def across_ranks_distributed_checkpoints_keep_every_class(rig):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    def state_of(head, optimizer, **options):
        return dict(
            zip(
                ["model_state_dict", "optim_state_dict"],
                get_state_dict(head, optimizer, options=StateDictOptions(**options)),
                strict=True,
            )
        )

    def fresh(rig, name, classes):
        head = rig.head(draw_centres().detach()[:classes])
        return head, OPTIMIZERS[name][0](head.parameters(), lr=0.1)

    for name, classes in [("sgd", CLASSES), ("adamw", 120)]:
        saved, where = trained(rig, name, classes), {"checkpoint_id": rig.folder / f"dcp-{name}"}
        wanted = [rig.whole(saved[0], rows) for rows in rows_of(*saved)]
        dcp.save(state_of(*saved), process_group=rig.group, **where)
        loaded = fresh(rig, name, classes)
        dcp.load(state := state_of(*loaded), process_group=rig.group, **where)
        set_state_dict(*loaded, **state)
        assert_same_state(loaded, saved)

        alone = {"model_state_dict": {"weight": torch.empty(classes, WIDTH, dtype=torch.float64)}}
        dcp.load(alone, no_dist=True, **where)
        assert torch.equal(alone["model_state_dict"]["weight"], wanted[0])

        full = stored(state_of(*saved, full_state_dict=True))
        found = [full["model_state_dict"]["weight"], *full["optim_state_dict"]["state"]["weight"].values()]
        found = [each.cpu() for each in found if getattr(each, "ndim", 0)]
        assert len(found) == len(wanted) and all(map(torch.equal, found, wanted))
        for options in {}, {"full_state_dict": True}:
            loaded = fresh(rig, name, classes)
            set_state_dict(*loaded, **copy.deepcopy(full), options=StateDictOptions(**options))
            assert_same_state(loaded, saved)


def across_ranks_adafactor_keeps_each_rank_s_means(rig):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    def stepped():
        head = rig.head(draw_centres().detach())
        step(rig, head, optimizer := torch.optim.Adafactor(head.parameters()), rig.batch(CLASSES, WIDTH))
        return head, optimizer

    saved, where = stepped(), {"checkpoint_id": rig.folder / "adafactor", "process_group": rig.group}
    dcp.save(saved[1].state_dict()["state"], **where)
    other = stepped()
    from_files = other[1].state_dict()
    dcp.load(from_files["state"], **where)
    full = get_optimizer_state_dict(*saved, options=StateDictOptions(full_state_dict=True))["state"]["weight"]
    for state in from_files["state"][0], stored(full), stored(saved[1].state_dict())["state"][0]:
        head, optimizer = stepped()
        optimizer.load_state_dict(from_files | {"state": {0: state}})
        assert all(map(torch.equal, rows_of(head, optimizer)[1:], rows_of(*saved)[1:]))


def across_ranks_state_of_any_other_shape_stays_with_its_rank(rig):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as tools

    def with_other_state():
        head, optimizer = trained(rig, "adamw")
        centres = head.weight.detach()
        others = {"rows": centres.mean(1), "square": centres.T @ centres, "nested": [centres.mean(0)]}
        optimizer.state[head.weight] |= others
        return (head, optimizer), others

    def assert_has(wanted, head, optimizer):
        torch.testing.assert_close({name: optimizer.state[head.weight][name] for name in wanted}, wanted)

    (saved, wanted), (loaded, _) = with_other_state(), with_other_state()
    where = {"checkpoint_id": rig.folder / "other", "process_group": rig.group}
    dcp.save(saved[1].state_dict()["state"], **where)
    dcp.load((state := loaded[1].state_dict())["state"], **where)
    loaded[1].load_state_dict(state)
    assert_has(wanted, *loaded)

    for foreign in {"rows": {"of_classes_1_2": torch.ones(1)}}, {"first_class": 1}:
        with pytest.raises(InvalidError, match="each rank's own state dict"):
            loaded[1].load_state_dict(state | {"state": {0: {"rows": state["state"][0]["rows"]} | foreign}})

    # As version 1 stored it.
    earlier, wanted = with_other_state()
    loaded[1].load_state_dict(state | {"state": {0: earlier[1].state[earlier[0].weight]}})
    assert_has(wanted, *loaded)

    # torch flattens no list.
    saved, wanted = with_other_state()
    del saved[1].state[saved[0].weight]["nested"], wanted["nested"]
    flat = tools.StateDictOptions(flatten_optimizer_state_dict=True)
    tools.set_optimizer_state_dict(
        *loaded, tools.get_optimizer_state_dict(*saved, options=flat), options=flat
    )
    assert_has(wanted, *loaded)


def across_ranks_averaging_a_model_leaves_the_head_out(rig):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    model = Model(rig, draw_centres()[:120])
    loss_of(rig, model, *rig.batch(120, WIDTH)).backward()
    centres, wanted = model.head.weight.clone(), model.backbone.weight + (rig.size - 1) / 2
    model.backbone.weight.data += rig.rank
    PeriodicModelAverager(2, process_group=rig.group).average_parameters(model.parameters())
    average_parameters(model.parameters(), rig.group)
    close(model.backbone.weight, wanted)
    assert torch.equal(model.head.weight, centres)


def broadcast(rig):
    """On the default group, the only one that torch broadcasts a state dict on."""
    from torch.distributed.checkpoint import state_dict

    saved, loaded = trained(rig), trained(rig)
    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    model, optimizer = state_dict.get_state_dict(*saved, options=options)
    state_dict.set_model_state_dict(loaded[0], model, options=options)
    state_dict.set_optimizer_state_dict(*loaded, optimizer, options=options)
    assert_same_state(loaded, saved)


def across_ranks_fsdp_and_zero_refuse_the_head(rig):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DeviceMesh

    group, centres, batch = rig.group or dist.group.WORLD, draw_centres()[:120], rig.batch(120, WIDTH)
    mesh = DeviceMesh.from_group(group, rig.device.type)
    with pytest.raises(InvalidError, match="ignored_params"):
        fully_shard(Model(rig, centres), mesh=mesh)
    model = Model(rig, centres)
    wanted = loss_of(rig, model, *batch)
    close(loss_of(rig, fully_shard(model, mesh=mesh, ignored_params={model.head.weight}), *batch), wanted)
    for is_kept in False, True:
        options = {"process_group": group, "device_id": rig.device, "use_orig_params": is_kept}
        with pytest.raises(InvalidError, match="ignored_states"):
            loss_of(rig, FullyShardedDataParallel(Model(rig, centres), **options), *batch)
    model = Model(rig, centres)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), SparseSGD, process_group=group, lr=0.1)
    with pytest.raises(InvalidError, match="an optimizer of its own"):
        step(rig, model, optimizer, batch)


def across_ranks_a_parametrized_weight_and_dtensor_features_are_refused(rig):
    from torch.distributed.tensor import DeviceMesh, DTensor

    head, batch = rig.head(draw_centres().detach()), rig.batch(CLASSES, WIDTH)
    mesh = DeviceMesh.from_group(rig.group or dist.group.WORLD, rig.device.type)
    with pytest.raises(InvalidError, match="to_local"):
        head.predict(DTensor.from_local(batch[0], mesh))
    with pytest.raises(InvalidError, match="parametrized or pruned"):
        loss_of(rig, nn.utils.parametrizations.weight_norm(head), *batch)


def across_ranks_a_checkpoint_in_the_background_keeps_every_class(rig):
    import torch.distributed.checkpoint as dcp

    # torch stages it through a backend for the CPU.
    group = rig.group or dist.group.WORLD
    if torch.device("cpu") in group._device_types:
        saved, loaded = (rig.head(draw_centres().detach()) for _ in range(2))
        where, wanted = (
            {"checkpoint_id": rig.folder / "background", "process_group": group},
            saved.weight.clone(),
        )
        future = dcp.async_save(saved.state_dict(), **where)
        saved.reset_parameters()
        future.result()
        dcp.load(loaded.state_dict(), **where)
        assert torch.equal(loaded.weight, wanted)
