"""What one process shows of PartialFC: refusals, stored checkpoints, and the kernels on a GPU."""

import copy
import errno
import fcntl
import json
import os
import shutil
import struct
import warnings
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count, product
from pathlib import Path
from unittest import mock

import pytest
import torch
from sharded.rig import close, head_loss
from torch import nn
from torch.utils.serialization import config as serialization_config

from ringops import InvalidError, IoError
from ringops.torch import PartialFC, SparseSGD, _kernels, class_center_sample, margin_cross_entropy

# Two ranks wrote it. It must never be written again: every release has to read it.
VERSION_1 = Path(__file__).parent / "fixtures" / "partial_fc_v1"

FEATURES, LABELS = torch.linspace(-1, 1, 8).view(2, 4), torch.tensor([1, 3])


@pytest.mark.parametrize(
    ("message", "call"),
    {
        "in_features is 0": lambda: PartialFC(0, 5),
        "num_classes is 0": lambda: PartialFC(4, 0),
        "sample_rate is 0": lambda: PartialFC(4, 5, sample_rate=0),
        "sample_rate is nan": lambda: PartialFC(4, 5, sample_rate=float("nan")),
        "scale is inf": lambda: PartialFC(4, 5, scale=float("inf")),
        "use torch.autocast": lambda: PartialFC(4, 5).bfloat16()(FEATURES, LABELS),
        r"must be floats \[batch, 3\]": lambda: PartialFC(3, 5)(FEATURES, LABELS),
        "features are torch.int64": lambda: PartialFC(4, 5).predict(FEATURES.long()),
        "features are on meta": lambda: PartialFC(4, 5)(FEATURES.to("meta"), LABELS),
        "labels are on meta": lambda: PartialFC(4, 5)(FEATURES, LABELS.to("meta")),
        "only on the CPU or a CUDA GPU": lambda: PartialFC(4, 5, device="meta").predict(FEATURES.to("meta")),
        r"shape \[1\], and must have \[2\]": lambda: PartialFC(4, 5)(FEATURES, LABELS[:1]),
        "int32 or int64, not torch.float32": lambda: margin_cross_entropy(FEATURES, LABELS.float()),
        "logits are floats": lambda: margin_cross_entropy(FEATURES.long(), LABELS),
        "not 'max'": lambda: margin_cross_entropy(FEATURES, LABELS, reduction="max"),
        "num_samples is -1": lambda: class_center_sample(LABELS, 5, -1),
        r"limit of 2\^48": lambda: class_center_sample(LABELS, 2**60, 1),
        "lr is -1": lambda: SparseSGD([nn.Parameter(FEATURES)], -1),
        "nesterov needs a momentum": lambda: SparseSGD([nn.Parameter(FEATURES)], 1, nesterov=True),
    }.items(),
)
def test_a_bad_argument_is_named(message, call):
    with pytest.raises(InvalidError, match=message):
        call()


def test_rows_of_zeros_have_the_gradient_that_torch_gives():
    head, features = PartialFC(4, 5, scale=16, dtype=torch.float64), FEATURES.double()
    head.weight.detach()[2] = features[0] = 0
    centres = head.weight.detach().clone().requires_grad_()
    found = torch.autograd.grad(head(features.requires_grad_(), LABELS), [features, head.weight])
    wanted = torch.autograd.grad(head_loss(features, centres, LABELS), [features, centres])
    torch.testing.assert_close(found, wanted)


def test_a_large_sample_is_a_multiple_of_eight():
    head = PartialFC(4, 10_070, sample_rate=0.5)
    head(FEATURES, LABELS).backward()
    assert head.weight.grad._nnz() == 5032


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_head_survives_copying_and_compiling():
    head = PartialFC(4, 5)
    compiled = torch.compile(copy.deepcopy(head), backend="eager")
    assert compiled(FEATURES, LABELS) == head(FEATURES, LABELS)


def test_sparse_sgd_trains_an_embedding_and_refuses_scattered_elements():
    table = nn.Embedding(5, 4, sparse=True)
    optimizer, before = SparseSGD(table.parameters(), 0.5), table.weight.detach().clone()
    optimizer.step(lambda: table(torch.tensor([3, 0, 3])).sum().backward())
    close(before - table.weight, torch.tensor([0.5, 0, 0, 1, 0])[:, None].expand(5, 4), 1e-6)
    table.weight.grad = before.to_sparse()
    with pytest.raises(InvalidError, match="whole rows"):
        optimizer.step()


def test_a_checkpoint_of_version_1_loads():
    head = PartialFC(2, 5)
    optimizer = SparseSGD(head.parameters(), 1.0)
    head.load_checkpoint(VERSION_1, optimizer)
    assert torch.equal(head.weight, torch.arange(10.0).view(5, 2))
    assert torch.equal(optimizer.state[head.weight]["momentum_buffer"], -head.weight)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.125, 0.5)


def test_a_checkpoint_has_checksums_even_if_torch_is_told_to_leave_them_out(tmp_path):
    saved, loaded = PartialFC(2, 5), PartialFC(2, 5)
    with serialization_config.patch({"save.compute_crc32": False}):
        saved.save_checkpoint(tmp_path)
        assert not torch.serialization.get_crc32_options()
    loaded.load_checkpoint(tmp_path)
    assert torch.equal(loaded.weight, saved.weight)


def test_state_dicts_of_version_1_load():
    """Every release has to read these two as they stand here."""
    centres, velocity = torch.arange(10.0).view(5, 2), torch.arange(10.0).view(5, 2) % 3
    group = {"lr": 0.5, "momentum": 0.25, "weight_decay": 0.0, "nesterov": False, "params": [0]}
    head = PartialFC(2, 5)
    optimizer = SparseSGD(head.parameters(), 1.0)
    head.load_state_dict({"weight": centres, "_extra_state": torch.tensor([0, 5, 5])})
    optimizer.load_state_dict({"state": {0: {"momentum_buffer": velocity.clone()}}, "param_groups": [group]})
    head.weight.grad = torch.zeros(5, 2)
    optimizer.step()
    assert torch.equal(head.weight, centres - 0.5 * 0.25 * velocity)


def test_a_checkpoint_holds_settings_of_any_number_type(tmp_path):
    head = PartialFC(2, 5)
    head.save_checkpoint(tmp_path, SparseSGD(head.parameters(), torch.tensor(0.25)))
    optimizer = SparseSGD(head.parameters(), 1.0)
    head.load_checkpoint(str(tmp_path), optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize(
    ("message", "change"),
    {
        "is version 2 of": lambda index, _: index.update(version=2),
        "num_classes is 6 in": lambda index, _: index.update(num_classes=6),
        "in_features is 3 in": lambda index, _: index.update(in_features=3),
        "each class once": lambda index, _: index["shards"].pop(),
        "KeyError": lambda index, _: index.pop("shards"),
        "state of no optimizer": lambda index, _: index.update(optimizer=None),
        "state of Adam, not of SparseSGD": lambda index, _: index["optimizer"].update(type="Adam"),
        r"shape is not \[3, 2\]": lambda index, _: index["shards"][1].update(file=index["shards"][0]["file"]),
        r"cannot read .*\.pt": lambda _, shard: shard.write_bytes(shard.read_bytes()[:500]),
        "is damaged": lambda _, shard: shard.write_bytes(
            shard.read_bytes().replace(struct.pack("<f", 9), struct.pack("<f", 9.5))
        ),
        "No such file": lambda _, shard: shard.unlink(),
    }.items(),
)
def test_a_checkpoint_that_does_not_fit_is_named_and_changes_nothing(message, change, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    index = json.loads((folder / "partial_fc.json").read_text())
    change(index, folder / index["shards"][1]["file"])
    (folder / "partial_fc.json").write_text(json.dumps(index))
    head = PartialFC(2, 5)
    before = head.weight.detach().clone()
    with pytest.raises((InvalidError, IoError), match=message):
        head.load_checkpoint(folder, SparseSGD(head.parameters(), 1.0))
    assert torch.equal(head.weight, before)


def test_an_optimizer_whose_state_cannot_be_sharded_is_refused(tmp_path):
    head = PartialFC(4, 5, sample_rate=0.5)
    with pytest.raises(InvalidError, match="does not train"):
        head.save_checkpoint(tmp_path, SparseSGD([nn.Parameter(FEATURES)], 1.0))
    head.sample_rate, optimizer = 1, torch.optim.Adafactor(head.parameters())
    optimizer.step(lambda: head(FEATURES, LABELS).backward())
    with pytest.raises(InvalidError, match="row_var is neither"):
        head.save_checkpoint(tmp_path, optimizer)
    assert not list(tmp_path.iterdir())


def test_a_weight_that_cannot_hold_a_checkpoint_is_refused(tmp_path):
    PartialFC(2, 5).save_checkpoint(tmp_path)
    meta, computed = PartialFC(2, 5, device="meta"), nn.utils.parametrizations.weight_norm(PartialFC(2, 5))
    for call in meta.save_checkpoint, meta.load_checkpoint:
        with pytest.raises(InvalidError, match="to_empty"):
            call(tmp_path)
    with pytest.raises(InvalidError, match="would be lost"):
        computed.load_checkpoint(tmp_path)


def test_sparse_momentum_of_version_1_loads():
    head = PartialFC(4, 5, sample_rate=0.5)
    optimizer, velocity = torch.optim.SGD(head.parameters(), 0.5, momentum=0.5), torch.eye(5, 4)
    optimizer.load_state_dict(
        optimizer.state_dict() | {"state": {0: {"momentum_buffer": velocity.to_sparse(1)}}}
    )
    before, head.weight.grad = head.weight.detach().clone(), torch.zeros(5, 4).to_sparse(1)
    optimizer.step()
    assert torch.equal(head.weight, before - velocity / 4)


def test_no_flipped_bit_in_the_index_changes_what_is_loaded(tmp_path):
    head, index = PartialFC(2, 5), tmp_path / "partial_fc.json"
    optimizer = SparseSGD(head.parameters(), 0.1, momentum=0.5)
    head.save_checkpoint(tmp_path, optimizer)
    text, settings = index.read_bytes(), optimizer.state_dict()["param_groups"]
    for place in range(len(text)):
        index.write_bytes(text[:place] + bytes([text[place] ^ 1 << place % 4]) + text[place + 1 :])
        with suppress(InvalidError, IoError):
            head.load_checkpoint(tmp_path, optimizer)
        assert optimizer.state_dict()["param_groups"] == settings
    index.write_bytes(text.replace(b"0.1", b"0.9"))
    with pytest.raises(InvalidError, match="its checksum is wrong"):
        head.load_checkpoint(tmp_path, optimizer)


def test_a_save_keeps_the_modes_of_the_files_that_it_replaces(tmp_path):
    head, modes = PartialFC(2, 5), {".json": 0o640, ".pt": 0o600}
    head.save_checkpoint(tmp_path)
    for path in tmp_path.iterdir():
        path.chmod(modes[path.suffix])
    head.save_checkpoint(tmp_path)
    assert {path.suffix: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == modes


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
@pytest.mark.parametrize("syncs", [0, 1])
def test_a_failed_save_leaves_the_folder_as_it_was(failure, syncs, tmp_path):
    PartialFC(2, 5).save_checkpoint(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with mock.patch("os.fsync", side_effect=[*[None] * syncs, failure]), pytest.raises(type(failure)):
        PartialFC(2, 5).save_checkpoint(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_save_first_removes_the_files_of_one_that_was_killed(tmp_path):
    head = PartialFC(2, 5)
    head.save_checkpoint(tmp_path)
    before = set(tmp_path.iterdir())
    if (child := os.fork()) == 0:
        os.fsync = os._exit
        head.save_checkpoint(tmp_path)
    os.waitpid(child, 0)
    assert len(set(tmp_path.iterdir()) - before) == 2
    with mock.patch("torch.save", side_effect=OSError), pytest.raises(IoError):
        head.save_checkpoint(tmp_path)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("moment", range(3))
def test_a_save_in_the_middle_of_another_leaves_one_that_loads(moment, has_locks, tmp_path, monkeypatch):
    """The second runs while the first syncs its shard, its index or the folder."""
    first, second, loaded = (PartialFC(2, 5) for _ in range(3))
    syncs = count()
    monkeypatch.setattr(os, "fsync", lambda _: next(syncs) == moment and second.save_checkpoint(tmp_path))
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    is_displaced = not has_locks and moment < 2
    with pytest.raises(IoError, match="another save") if is_displaced else nullcontext():
        first.save_checkpoint(tmp_path)
    loaded.load_checkpoint(tmp_path)
    assert torch.equal(loaded.weight, (second if is_displaced or moment == 2 else first).weight)
    assert len(list(tmp_path.iterdir())) == 2


def first_step_on_a_gpu():
    warnings.simplefilter("error")
    PartialFC(4, 5, device="cuda")(torch.randn(2, 4, device="cuda"), LABELS.cuda()).backward()


@pytest.mark.gpu
def test_the_first_step_on_a_gpu_gives_no_warning(launch):
    launch(first_step_on_a_gpu, 1)


@pytest.mark.gpu
def test_the_gpu_gives_the_bits_of_the_cpu():
    def passes(device, dtype, width, offset):
        def draw(rows, dtype):
            return torch.randn(offset + rows * width).to(device, dtype)[offset:].view(rows, width)

        torch.manual_seed(width)
        table, velocity = (draw(50, torch.promote_types(dtype, torch.float32)) for _ in range(2))
        rows = torch.randint(50, [70]).to(device)
        table[rows[0]] = 0
        outputs = [_kernels.normalise(table, chosen, dtype) for chosen in (rows, None)]
        grad = _kernels.normalise_grad(table, rows, draw(70, dtype))
        for nesterov, buffer in [(False, velocity), (True, velocity), (False, None)]:
            _kernels.descend((0.1, 0.9, 0.01, nesterov), rows, grad, table, buffer)
        outputs += [grad, table, velocity, *class_center_sample(rows, 1000, 100, seed=1)]
        return [output.cpu() for output in outputs]

    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
    for case in product(dtypes, [1, 4, 131, 512, 772], [0, 1]):
        torch.testing.assert_close(passes("cuda", *case), passes("cpu", *case), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_step_on_a_gpu_runs_in_the_order_of_the_current_stream():
    def step(stream):
        torch.manual_seed(0)
        head = PartialFC(4, 1000, sample_rate=0.1, device="cuda")
        optimizer, features, labels = SparseSGD(head.parameters(), 0.1), FEATURES.cuda(), LABELS.cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            loss = head(features.neg_(), labels.add_(1))
            torch.cuda._sleep(10**8)
            (2 * loss).backward()
            optimizer.step()
            return head.weight.cpu()

    assert torch.equal(step(torch.cuda.Stream()), step(torch.cuda.default_stream()))


def test_a_sampling_head_is_recomputed_under_selective_checkpointing():
    from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

    def keep_random_draws(context, operator, *arguments, **options):
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        return CheckpointPolicy.MUST_SAVE if is_random else CheckpointPolicy.PREFER_RECOMPUTE

    def checkpointed(*inputs):
        contexts = partial(create_selective_checkpoint_contexts, keep_random_draws)
        return checkpoint(head, *inputs, use_reentrant=False, context_fn=contexts)

    head, features, grads = PartialFC(4, 50, sample_rate=0.2), torch.randn(2, 4, requires_grad=True), []
    for call in head, checkpointed:
        torch.manual_seed(3)
        grads += torch.autograd.grad(call(features, LABELS), features)
    assert torch.equal(*grads)
