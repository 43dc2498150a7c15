"""The communication layer: flags, rings, the store, the context manager and ParallelContext."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from tensor_checks import raises, total, values

import ringops
from ringops import CommContextManager

UNIFIED = "FLAGS_dynamic_static_unified_comm"


def summed(ring):
    tensor = values(ringops.get_rank(), 5)
    ring.all_reduce(tensor)
    np.testing.assert_array_equal(tensor, sum(values(rank, 5) for rank in ring.members))
    return ring.members


def flags(unified):
    assert ringops.get_flags(UNIFIED) == {UNIFIED: unified}
    with raises(ringops.InvalidError, "did you mean `FLAGS_deterministic_reduce`"):
        ringops.set_flags({UNIFIED: not unified, "FLAGS_deterministic": True})
    with raises(ringops.InvalidError, "takes True or False, not 'false'"):
        ringops.set_flags({UNIFIED: "false"})
    assert ringops.get_flags([UNIFIED]) == {UNIFIED: unified}

    ringops.set_flags({UNIFIED: not unified})
    ring = ringops.world()
    assert CommContextManager.has("0") != unified
    ringops.set_flags({UNIFIED: unified})
    with raises(ringops.InvalidError, f"ring 0 is in .*{UNIFIED} is {str(unified).lower()}"):
        ring.barrier()
    ringops.set_flags({UNIFIED: not unified})
    summed(ring)


def test_the_flag_selects_the_path_at_every_call(launch, unified):
    launch(flags, 2, unified)


def rings():
    for arguments, reason in [({"device": "gpu"}, "not `gpu`"), ({"timeout": -1}, "positive number")]:
        with raises(ringops.InvalidError, reason):
            ringops.init(**arguments)
    ringops.init()
    with raises(ringops.InvalidError, "already joined"):
        ringops.init()
    rank = ringops.get_rank()
    assert (rank, ringops.get_world_size(), ringops.get_device()) == (int(os.environ["RANK"]), 4, "cpu")
    pair = ringops.create_ring(1, [rank | 1, rank & 2])
    seen = summed(ringops.get_ring(1)), pair.rank
    ringops.destroy_ring(1)
    with raises(ringops.InvalidError, "ring 1 does not exist"):
        pair.barrier()
    old = ringops.world()
    ringops.shutdown(wait=True)
    with raises(ringops.InvalidError, "has left its job"):
        old.barrier()
    assert summed(ringops.world()) == [0, 1, 2, 3]
    return seen


def test_rings_and_a_second_job(launch, unified):
    assert launch(rings, 4) == [([1, 0], 1), ([1, 0], 0), ([3, 2], 1), ([3, 2], 0)]


def make_store(timeout=100):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return ringops.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), rank == 0, size, timeout), rank, size


def contexts(unified):
    store, rank, size = make_store()
    store.set(f"from {rank}", f"é{rank}" if rank else b"\0\xff")
    store.wait("from 1")
    assert [store.get(f"from {peer}") for peer in range(3)] == [b"\0\xff", "é1".encode(), "é2".encode()]
    for _ in range(2):
        assert not CommContextManager.has("0")
        for _ in range(2):
            CommContextManager.create_gloo_comm_context(store, "0", rank, size)
        assert summed(CommContextManager.get("0")) == [0, 1, 2]
        if unified:
            gathered = ringops.Op("c_allgather", ring_id=0, nranks=3)({"X": np.array([rank])})["Out"]
            assert np.from_dlpack(gathered).tolist() == [0, 1, 2]
        else:
            with raises(ringops.InvalidError, "ring 0 is in the context manager"):
                ringops.get_ring(0)
        if rank > 0:
            CommContextManager.create_gloo_comm_context(store, "pair", 2 - rank, 2)
            assert summed(CommContextManager.get("pair")) == [2, 1]
        assert [CommContextManager.release("pair") for _ in range(2)] == [rank > 0, False]
        with raises(ringops.InvalidError, "on cpu, not cuda"):
            CommContextManager.create_nccl_comm_context(store, "1", rank, size)
        ringops.shutdown(wait=True)


def test_contexts_through_a_store(launch, unified):
    launch(contexts, 3, unified)


def lose_a_writer(is_killed):
    """Rank 2 goes first. Only its death ends the others' waits."""
    store, rank, _ = make_store()
    if rank == 2:
        store.wait("ready 0")
        store.wait("ready 1")
        store.set("last words", "bye")
        # This thread's frame is never freed, and the store with it.
        threading.Thread(target=lambda _: time.sleep(1000), args=[store], daemon=True).start()
        return os.kill(os.getpid(), signal.SIGKILL) if is_killed else None
    store.set(f"ready {rank}", "")
    if is_killed or rank == 0:
        assert is_killed or store.get("late") == b"1"
        reason = "rank 2 died" if is_killed else "left the job"
        with raises(ringops.PeerLostError, f"{reason} while rank {rank} waits for the key 'absent'"):
            store.get("absent")
    else:
        store.wait("last words")
        time.sleep(0.5)
        store.set("late", "1")
    assert store.get("last words") == b"bye"


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_wait_for_a_key_notices_lost_ranks(launch, is_killed):
    launch(lose_a_writer, 3, is_killed, statuses=[0, 0, -signal.SIGKILL if is_killed else 0])


def test_a_store_refuses_and_times_out():
    with pytest.raises(ringops.InvalidError, match="pass `rank`"):
        ringops.TCPStore("127.0.0.1", 1, False, 3)
    with pytest.raises(ringops.InvalidError, match="the master is rank 0"):
        ringops.TCPStore("127.0.0.1", 1, True, 3, rank=2)
    with pytest.raises(TimeoutError, match="no rank has set the key 'absent'"):
        ringops.TCPStore("127.0.0.1", 1, True, 1, 0.2).get("absent")


def parallel(unified, device):
    strategy = ringops.ParallelStrategy(nranks=2, local_rank=1 - int(os.environ["RANK"]), nrings=2)
    context = ringops.ParallelContext(strategy, device)
    context.init()
    context.init_with_ring_id(7)
    assert [summed(ringops.get_ring(ring_id)) for ring_id in [0, 1, 7]] == [[1, 0]] * 3
    assert CommContextManager.has("7") == unified
    with raises(ringops.InvalidError, "not cuda:5"):
        ringops.ParallelContext(strategy, "cuda:5").init()


def test_parallel_context(launch, unified):
    launch(parallel, 2, unified, "cpu")


def gpu_contexts():
    import torch

    store, rank, size = make_store()
    CommContextManager.set_device_id(0)
    CommContextManager.create_nccl_comm_context(store, "0", rank, size)
    CommContextManager.create_gloo_comm_context(store, "host", rank, size)
    tensor = torch.tensor(values(rank, 5), device="cuda")
    CommContextManager.get("0").all_reduce(tensor)
    np.testing.assert_array_equal(tensor.cpu().numpy(), total(size, 5))
    summed(CommContextManager.get("host"))
    return ringops.get_device()


@pytest.mark.gpu
def test_contexts_on_a_gpu(launch, unified):
    assert launch(gpu_contexts, 2) == ["cuda:0"] * 2
    launch(parallel, 2, unified, "cuda:0")
