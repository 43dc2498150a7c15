"""The torch.distributed backend beside Gloo, under torchrun."""

import pytest
import torch
import torch_collectives
import torch_contract
import torch_ordering
import torch_program_order
import torch_training
from torch.distributed.device_mesh import init_device_mesh
from torch_rig import GPU_ENGINES, assert_passed, checks_of, run_checks
from torch_training import close, replicated, sharded, sharded_on_gloo, train

CHECKS = checks_of(torch_collectives, torch_ordering, torch_program_order, torch_contract, torch_training)
# Groups belong to neither path, so each job takes one value of the flag.
JOBS = {
    "cpu-2": (2, "cpu", {"FLAGS_dynamic_static_unified_comm": "1"}),
    "cpu-3": (3, "cpu", {"FLAGS_dynamic_static_unified_comm": "0"}),
    **{f"{name}-{size}": (size, "cuda:0", env) for name, env in GPU_ENGINES.items() for size in (2, 3)},
}
outcomes = {}


def marked(jobs):
    return [pytest.param(job, marks=[] if job.startswith("cpu") else [pytest.mark.gpu]) for job in jobs]


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("job", marked(JOBS))
def test_check(torchrun, job, name):
    if name == "a_pipeline" and torch.__version__ < "2.11":
        pytest.skip("older torch starts a pipeline by sending an int64 to a receive of a float32")
    size, device, env = JOBS[job]
    if job not in outcomes:
        outcomes[job] = [dict.fromkeys(CHECKS, "the job did not end well")]
        outcomes[job] = torchrun(run_checks, size, CHECKS, device, env=env)
    assert_passed(outcomes[job], name)


class Gpt2(torch.nn.Module):
    def __init__(self):
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()

    @property
    def layers(self):
        return self.model.transformer.h

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss / 100


def distilgpt2(rig):
    mesh = init_device_mesh(rig.device.type, (rig.size,))
    ddp = replicated(bucket_cap_mb=25), replicated(rig.gloo, bucket_cap_mb=25)
    for wraps in ddp, (sharded(mesh), sharded_on_gloo(rig)):
        close(*(train(rig, wrap, Gpt2, steps=3) for wrap in wraps))


@pytest.mark.slow
@pytest.mark.parametrize("job", ["cpu-2", "cpu-3"])
def test_distilgpt2_trains_as_on_gloo(torchrun, job):
    size, device, env = JOBS[job]
    assert_passed(torchrun(run_checks, size, {"distilgpt2": distilgpt2}, device, env=env), "distilgpt2")
