"""The recipes of docs/losses.md: distilgpt2 is fine-tuned to the losses that its own forward pass gives."""

from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ringops.torch import linear_cross_entropy

pytestmark = pytest.mark.slow

MODEL, TEXT = "distilbert/distilgpt2", Path(__file__).parents[2] / "LICENSE"
STEPS, BATCH, LENGTH = 8, 2, 48


class WholeHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        hidden = self.model.transformer(tokens).last_hidden_state
        weight = self.model.lm_head.weight
        return linear_cross_entropy(hidden[:, :-1], weight, tokens[:, 1:], sharded=False, chunk_size=32)


def load(is_tied):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # It comes in eval mode, so there is no dropout.
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    if not is_tied:
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(TEXT.read_text().split()[:300])).input_ids
    batches = torch.tensor(tokens[: 2 * BATCH * LENGTH]).view(2, BATCH, LENGTH)
    return model, batches.repeat(STEPS // 2, 1, 1)


def train(model, loss_of, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    for tokens in batches:
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@cache
def plain_losses(is_tied):
    model, batches = load(is_tied)
    return train(model, lambda tokens: model(tokens, labels=tokens).loss, batches)


def split_batch():
    dist.init_process_group("ringops")
    model, batches = load(is_tied=True)
    wrapped = DistributedDataParallel(WholeHead(model))
    return train(wrapped, wrapped, batches.chunk(dist.get_world_size(), 1)[dist.get_rank()])


def split_vocabulary():
    """Its 50,257 classes do not split evenly."""
    dist.init_process_group("ringops")
    model, batches = load(is_tied=False)
    own = model.lm_head.weight.detach().tensor_split(dist.get_world_size())[dist.get_rank()]
    model.lm_head.weight = nn.Parameter(own.clone())

    def loss_of(tokens):
        hidden = model.transformer(tokens).last_hidden_state
        return linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, tokens[:, 1:], chunk_size=32)

    return train(model, loss_of, batches)


@pytest.mark.parametrize(("recipe", "ranks"), [(split_batch, 1), (split_batch, 2), (split_vocabulary, 2)])
def test_fine_tuning_follows_the_plain_losses(recipe, ranks, launch):
    wanted = torch.tensor(plain_losses(recipe is split_batch))
    found = torch.tensor(launch(recipe, ranks, timeout=600)).mean(0)
    print(f"from {wanted[0]:.4f} to {wanted[-1]:.4f}, within {(found - wanted).abs().max():.1e}")
    assert wanted[-2] < 0.7 * wanted[0]
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=0)
