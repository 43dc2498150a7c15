"""What one process shows of the losses: refusals, the operators, memory, and a GPU that is never waited for."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import torch.distributed as dist
from sharded.language import OPTIONS, close_results, draw_labels, gradients, plain_loss
from sharded.rig import close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ringops import InvalidError
from ringops.torch import (
    PartialFC,
    SparseSGD,
    class_center_sample,
    linear_cross_entropy,
    margin_cross_entropy,
    vocab_parallel_cross_entropy,
)
from ringops.torch._notes import StoreExchange

HIDDEN, WEIGHT, LABELS = torch.linspace(-1, 1, 8).view(2, 4), torch.eye(5, 4), torch.tensor([1, 3])


@pytest.mark.parametrize(
    ("message", "arguments"),
    {
        "label_smoothing is 1.5": {"label_smoothing": 1.5},
        "z_loss is -1": {"z_loss": -1},
        "z_loss is nan": {"z_loss": float("nan")},
        "softcap is 0": {"softcap": 0},
        "no int64": {"ignore_index": 2**63},
        "chunk_size is 0": {"chunk_size": 0},
        r"weight \[4, 5\]; they must be": {"weight": WEIGHT.T},
        r"bias has the shape \[4\]": {"bias": torch.zeros(4)},
        "weight is torch.float64 and hidden torch.float32": {"weight": WEIGHT.double()},
        "hidden is torch.int64": {"hidden": HIDDEN.long()},
        "weight is on meta": {"weight": WEIGHT.to("meta")},
        r"labels have the shape \[1\]": {"labels": LABELS[:1]},
        "there can be no group": {"sharded": False, "group": object()},
    }.items(),
)
def test_a_bad_argument_is_named(message, arguments):
    with pytest.raises(InvalidError, match=message):
        linear_cross_entropy(**{"hidden": HIDDEN, "weight": WEIGHT, "labels": LABELS} | arguments)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [([], "mean", False), ([0.1, 0.01, 3.0], "none", True)])
def test_the_operators_keep_torch_s_rules(settings):
    hidden, weight = HIDDEN.clone().requires_grad_(), WEIGHT.clone().requires_grad_()
    torch.library.opcheck(torch.ops.ringops.cross_entropy, (hidden, LABELS, -100, *settings, ""))
    layer = hidden, weight, None, LABELS, torch.float32, 0
    torch.library.opcheck(
        torch.ops.ringops.linear_cross_entropy, (*layer, -100, *settings, [True, True, False], "")
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_tensor_has_more_than_a_quarter_of_the_logits(reduction):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            results = func(*args, **(kwargs or {}))
            self.largest = max(
                [self.largest, *(each.numel() for each in tree_leaves(results) if torch.is_tensor(each))]
            )
            return results

    hidden, weight = torch.randn(4096, 4, requires_grad=True), torch.randn(100, 4, requires_grad=True)
    with Sizes() as sizes:
        linear_cross_entropy(hidden, weight, torch.randint(100, [4096]), reduction=reduction).sum().backward()
    assert sizes.largest == 1024 * 100


def test_notes_cross_a_store_and_leave_only_the_last_round_there():
    def rank_main(rank):
        exchange = StoreExchange(dist.TCPStore("127.0.0.1", server.port), "name", rank, 3)
        return [exchange([rank, f"{step}\n"]) for step in range(20)]

    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(rank_main, range(3)))
    assert found == [[[[rank, f"{step}\n"] for rank in range(3)] for step in range(20)]] * 3
    assert server.num_keys() <= 5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_rows_of_any_length_on_a_gpu(dtype):
    """With the identity for `hidden`, the logits are the weight, and its gradient is theirs."""
    tolerance = {torch.bfloat16: 1e-2, torch.float32: 1e-4, torch.float64: 1e-9}[dtype]
    for classes, options in product([4, 63, 1031, 8192, 50_257, 300_007], OPTIONS):
        whole = (3 * torch.randn(9, classes, device="cuda")).to(dtype).double().requires_grad_()
        labels = draw_labels(classes, [9], **options).cuda()
        labels[2], labels[3] = 0, classes - 1
        wanted, logits = plain_loss(whole, labels, **options), whole.detach().to(dtype).requires_grad_()
        wanted_grad = gradients(wanted, whole)[0]
        for found in (
            vocab_parallel_cross_entropy(logits, labels, **options),
            linear_cross_entropy(torch.eye(9).to(logits), logits.T, labels, **options),
        ):
            close_results(found, wanted, min(tolerance, 1e-4))
            grad = gradients(found, logits)[0].double()
            # Element by element, since the labels' columns are far the largest.
            least = tolerance * float(wanted_grad.abs().mean())
            torch.testing.assert_close(grad, wanted_grad, rtol=2 * tolerance, atol=least)


def gpu_calls():
    """Each takes 8 labels of 1000 classes, and gives a loss."""
    logits = torch.rand(8, 1000, device="cuda", requires_grad=True)
    heads = [PartialFC(1000, 1000, sample_rate=rate, device="cuda") for rate in (1.0, 0.1)]
    return (
        logits,
        [
            lambda labels: vocab_parallel_cross_entropy(logits, labels),
            lambda labels: vocab_parallel_cross_entropy(logits, labels, label_smoothing=0.1),
            lambda labels: margin_cross_entropy(logits, labels),
            lambda labels: linear_cross_entropy(logits, heads[0].weight, labels, chunk_size=3),
            lambda labels: linear_cross_entropy(logits, heads[0].weight, labels, reduction="none").sum(),
            lambda labels: margin_cross_entropy(logits, class_center_sample(labels, 1000, 100)[0]),
            *(lambda labels, head=head: head(logits, labels) for head in heads),
        ],
        SparseSGD([head.weight for head in heads], 0.1, momentum=0.9),
    )


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu():
    (_, calls, optimizer), labels = gpu_calls(), torch.arange(8, device="cuda")
    # The first round loads the kernels.
    for cycles in 0, 4 * 10**9:
        torch.cuda._sleep(cycles)
        slept = torch.cuda.current_stream().record_event()
        for call in calls:
            call(labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not slept.query()


@pytest.mark.gpu
def test_a_bad_label_on_a_gpu_gives_nan_and_no_gradient_and_fails_the_next_call():
    (logits, calls, _), good = gpu_calls(), torch.arange(8, device="cuda")
    for call, bad in product(calls, [-1, 1000]):
        # The first call loads the kernels. Then the GPU lags, or a loss could already report its sampler's fault.
        assert call(good).isfinite()
        labels = good.index_fill(0, good[4:5], bad)
        torch.cuda._sleep(4 * 10**8)
        loss = call(labels)
        (grad,) = torch.autograd.grad(loss, logits)
        assert loss.isnan() and grad.isfinite().all() and not grad[4].any()
        with pytest.raises(InvalidError, match=f"earlier call.*label {bad} .*out of range"):
            call(good)
    assert call(good).isfinite()


@pytest.mark.gpu
def test_a_bad_label_in_the_last_call_fails_the_process():
    code = "import torch, ringops.torch as r; x = torch.ones(1, 1).cuda(); r.margin_cross_entropy(x, x.long()).item()"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert ended.returncode == 1 and "label 1 in row 0 is out of range" in ended.stderr


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_losses_and_refuses_the_sampler():
    labels, stream = torch.arange(8, device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        logits, calls, _ = gpu_calls()

        def step():
            return [torch.autograd.grad(call(labels), logits)[0] for call in calls[:5]]

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            replayed = step()
            with pytest.raises(InvalidError, match="same sample in every replay"):
                class_center_sample(labels, 1000, 100)
        labels += 5
        graph.replay()
        for found, wanted in zip(replayed, step(), strict=True):
            close(found, wanted, 1e-6)


def test_a_loss_lets_go_of_its_scratch_and_can_be_differentiated_again():
    logits = torch.randn(3, 5, requires_grad=True)
    loss = vocab_parallel_cross_entropy(logits, torch.tensor([4, 0, 2]))
    first, second = (torch.autograd.grad(loss, logits, retain_graph=True)[0] for _ in range(2))
    assert loss.grad_fn.steps is None and torch.equal(first, second) and first.any()
