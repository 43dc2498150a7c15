"""Training scripts with the usual causes of a hang. What ringops prints must show the faulty line."""

import re
from pathlib import Path

import pytest
from script_jobs import ScriptJob, line_of, until

pytestmark = pytest.mark.slow

# Each script's faulty line, the lines that ranks are reported at, and words of the verdict.
CASES = {
    "01": ("samples[rank::world]", ["loss.backward()", "dist.all_reduce"], "disagree on the count"),
    "02": ("torch.isfinite", ["loss.backward()", "dist.all_reduce"], "the ranks parted earlier"),
    "03": ("get_rank() == 0", ["losses = [", "dist.barrier"], "disagree on the operator"),
    "04": ("dist.barrier", ["dist.barrier", ".backward()"], "disagree on the operator"),
    "05": ("continue", ["loss.backward()"], "while rank 0 waits for it"),
    "06": ("    return", ["ready.get()", ".backward()"], "for rank 1, which is busy"),
    "07": ("loss.item() <", ["loss.backward()", "all_gather_object"], "disagree on the operator"),
    "08": ("step == 100", ['print("loss"', "scale = average"], "the ranks parted earlier"),
    "09": ("in sorted(", ["dist.all_reduce"], "(?s)wait for each other.*experts"),
    "10": ("torch.empty_like", ["dist.all_gather"], "disagree on the count"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_report_shows_the_faulty_line(name):
    pytest.importorskip("torch")
    script, (fault, places, verdict) = Path(__file__).with_name("broken") / f"{name}.py", CASES[name]
    with ScriptJob(script, 2, RINGOPS_REPORT_AFTER="10") as job:
        until(lambda: job.has_ended() or re.search("ringops: .*, which is busy", job.output()))
        output = job.output()
    assert re.search(verdict, output)
    assert all(f"{line_of(script, place)} in " in output for place in places)
    number = line_of(script, fault).split(":")[1]
    assert re.search(rf" {number} \| .*{re.escape(fault)}", output)
