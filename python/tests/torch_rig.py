"""Runs many checks of the torch backend in one job, since starting torch takes seconds."""

import os
import time
import traceback
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist

import ringops.torch  # noqa: F401

TIMEOUT = timedelta(seconds=float(os.environ.get("RINGOPS_TEST_TIMEOUT", "60")))
SHORT = timedelta(seconds=0.5)
LAYOUTS = ["dense", "transposed", "sliced", "offset"]
GPU_ENGINES = {"peer": {}, "nccl": {"RINGOPS_GPU_ENGINE": "nccl-loopback"}}


def checks_of(*modules):
    found = [item for module in modules for item in vars(module).items()]
    return {name.removeprefix("check_"): check for name, check in found if name.startswith("check_")}


def attempt(check, *arguments):
    """Returns the traceback, or None. If the job hangs, its output shows where."""
    print(f"{time.strftime('%X')} rank {os.environ['RANK']}: {check.__name__}", flush=True)
    try:
        check(*arguments)
    except BaseException:  # noqa: BLE001 - pytest's own failures are no `Exception`.
        traceback.print_exc()
        return traceback.format_exc()
    return None


def assert_passed(outcomes, name):
    failures = [f"rank {rank}: {found[name]}" for rank, found in enumerate(outcomes) if found[name]]
    assert not failures, "\n".join(failures)


class Rig:
    """What a check gets. The default group is ours, and `gloo` has the same ranks."""

    def __init__(self, device, gloo):
        self.device, self.gloo = torch.device(device), gloo
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size

    def values(self, shape, dtype=torch.float32, rank=None, salt=""):
        """Small whole numbers on the CPU, so that every order of reducing gives the same result."""
        seed = zlib.crc32(f"{self.rank if rank is None else rank} {salt}".encode())
        numbers = torch.randint(1, 6, shape, generator=torch.Generator().manual_seed(seed))
        if dtype.is_complex:
            return torch.complex(numbers.double(), 7.0 - numbers.double()).to(dtype)
        return numbers > 2 if dtype == torch.bool else numbers.to(dtype)

    def of_all(self, shape, dtype=torch.float32, salt=""):
        return torch.stack([self.values(shape, dtype, rank, salt) for rank in range(self.size)])

    def tensor(self, shape, dtype=torch.float32, layout="dense", salt=""):
        """This rank's `values` on the device."""
        values = self.values(shape, dtype, salt=salt).to(self.device)
        if layout == "dense":
            return values
        if layout == "transposed":
            return values.new_empty(shape[::-1]).permute(*range(len(shape))[::-1]).copy_(values)
        if layout == "sliced":
            return values.new_empty(*shape, 2)[..., 1].copy_(values)
        return values.new_empty(values.numel() + 1)[1:].view(shape).copy_(values)

    def compare(self, call, dtypes, layouts=LAYOUTS):
        """`call(make, **options)` returns its work and its results. Gloo gets dense tensors on the CPU."""
        for dtype in dtypes:
            _, expected = call(
                lambda *shape, salt="", dtype=dtype: self.values(shape, dtype, salt=salt), group=self.gloo
            )
            for layout in layouts:
                for is_async in False, True:

                    def make(*shape, salt="", dtype=dtype, layout=layout):
                        return self.tensor(shape, dtype, layout, salt)

                    work, results = call(make, async_op=is_async)
                    assert not is_async or work.wait()
                    same(results, expected, f"{dtype}, {layout}, async_op={is_async}")


def same(actual, expected, context=""):
    options = {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(actual, expected, msg=lambda text: f"{context}: {text}", **options)


def sums(rig, group=None):
    dist.all_reduce(data := rig.tensor((5,)), group=group)
    same(data, rig.of_all((5,)).sum(0))


def run_checks(checks, device):
    """Returns each check's traceback, or None. A failure is followed by a new job."""
    store, rank, size = next(dist.rendezvous("env://"))
    options = {"rank": rank, "world_size": size, "timeout": TIMEOUT}
    if device != "cpu" and size == 3:
        options["device_id"] = torch.device(device)
    outcomes, rig = {}, None
    for name, check in checks.items():
        if rig is None:
            dist.init_process_group("ringops", store=dist.PrefixStore(name, store), **options)
            rig = Rig(device, dist.new_group(backend="gloo", timeout=TIMEOUT))
        outcomes[name] = attempt(check, rig)
        if outcomes[name]:
            attempt(dist.distributed_c10d._abort_process_group)
        store.set(f"{name}/passed/{rank}", "" if outcomes[name] else "yes")
        if not all(store.multi_get([f"{name}/passed/{other}" for other in range(size)])):
            attempt(dist.distributed_c10d._abort_process_group)
            rig = None
    if rig:
        dist.barrier()
        dist.destroy_process_group()
    return outcomes
