"""Serving under the names of torch's own backends."""

import importlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import ringops
import ringops.torch


def names_of(group):
    """The group's name and its real backend, once it has summed."""
    values = torch.arange(3.0) + 10 * dist.get_rank()
    dist.all_reduce(values, group=group)
    assert values.tolist() == [10, 12, 14]
    return dist.get_backend(group), ringops.torch.get_backend(group)


def serve_by_the_variable_and_then_by_calls():
    dist.init_process_group("gloo")
    assert names_of(None) == ("gloo", "ringops")
    assert names_of(dist.new_group()) == ("gloo", "ringops")
    assert names_of(dist.new_group(backend="ringops")) == ("ringops", "ringops")
    assert names_of(init_device_mesh("cpu", (1, 2)).get_group(1)) == ("gloo", "ringops")
    # Older torch splits only in a job whose default group has a device.
    with mock.patch.object(dist.group.WORLD._calls, "bound_device", torch.device("cpu", 0)):
        assert names_of(dist.split_group(split_ranks=[[0, 1]])) == ("gloo", "ringops")
    for name in "nccl", "cpu:gloo,cuda:nccl", "cpu:gloo,cuda:ringops":
        assert names_of(dist.new_group(backend=name)) == (name, "ringops")
    assert dist.get_backend_config(dist.new_group(backend="nccl")) == "cuda:nccl"
    assert (dist.new_group([1]) == dist.GroupMember.NON_GROUP_MEMBER) == (dist.get_rank() == 0)
    with pytest.raises(ringops.MismatchError, match="ranks disagree on the count"):
        dist.all_reduce(torch.ones(1 + dist.get_rank()), group=dist.new_group(backend="gloo"))

    ringops.torch.serve_as("nccl")
    assert names_of(dist.new_group(backend="gloo")) == ("gloo", "gloo")
    ringops.torch.serve_as("gloo")
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    with pytest.warns(match="keeps torch's backends: .* not under the name fake"):
        assert names_of(dist.new_group(backend="cpu:gloo,cuda:fake"))[1] == "cpu:gloo,cuda:fake"
    ringops.torch.serve_as()
    assert names_of(dist.new_group()) == ("gloo", "gloo")
    assert names_of(None) == ("gloo", "ringops")
    dist.destroy_process_group()


def test_groups_keep_their_names_and_run_on_ringops(launch):
    env = {"RINGOPS_SERVE_AS": "gloo, nccl", "GLOO_SOCKET_IFNAME": "lo"}
    launch(serve_by_the_variable_and_then_by_calls, 2, env=env)


def test_another_name_is_refused(monkeypatch):
    with pytest.raises(ringops.InvalidError, match="serve_as takes the names 'gloo' and 'nccl', not 'mpi'"):
        ringops.torch.serve_as("gloo", "mpi")
    monkeypatch.setitem(os.environ, "RINGOPS_SERVE_AS", "1")
    with pytest.raises(ringops.InvalidError, match="RINGOPS_SERVE_AS takes the names .*, not '1'"):
        importlib.reload(ringops.torch)
