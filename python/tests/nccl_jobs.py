"""Ranks that use the stand-in for NCCL as vLLM uses the real one: by its path, with ctypes.

`python nccl_jobs.py NAME` runs a function as rank RANK of WORLD_SIZE, in the folder of its job.
It knows nothing of ringops.
"""

import ctypes
import itertools
import os
import signal
import sys
import threading
import time
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

SUM, MAX, INT32, FLOAT32 = 0, 2, 2, 7
SYSTEM_ERROR, INVALID_ARGUMENT, REMOTE_ERROR, IN_PROGRESS = 2, 4, 6, 7
LARGE = 1000
GARBAGE = 8
# Longer than the checks take to call a cycle certain.
A_WHILE = 3

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
cuda = ctypes.CDLL("libcuda.so")
nccl = ctypes.CDLL(os.environ["LD_LIBRARY_PATH"] + "/wheel/libnccl.so.2")
_ids = itertools.count()
_buffers = []


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


class Config(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("magic", c_int), ("version", c_int), ("blocking", c_int)]


def until(holds):
    while not holds():
        time.sleep(0.005)


def meet(name):
    """A barrier outside NCCL."""
    Path(f"{name}-{RANK}").touch()
    until(lambda: all(Path(f"{name}-{rank}").exists() for rank in range(SIZE)))


def share_id(maker=0):
    path, made = Path(f"id-{maker}-{next(_ids)}"), UniqueId()
    if maker == RANK:
        nccl.ncclGetUniqueId(byref(made))
        Path(f"new-{RANK}").write_bytes(made)
        Path(f"new-{RANK}").rename(path)
    until(path.exists)
    return UniqueId.from_buffer_copy(path.read_bytes())


def state(comm):
    found = c_int()
    assert nccl.ncclCommGetAsyncError(comm, byref(found)) == 0
    return found.value


def complete(comm, status):
    if status == IN_PROGRESS:
        until(lambda: state(comm) != IN_PROGRESS)
    assert status in (0, IN_PROGRESS)


def init(ranks=None, blocking=True):
    ranks, comm = ranks or list(range(SIZE)), c_void_p()
    config, place = byref(Config(blocking=blocking)), ranks.index(RANK)
    complete(comm, nccl.ncclCommInitRankConfig(byref(comm), len(ranks), share_id(ranks[0]), place, config))
    return comm


def buffer(value):
    _buffers.append(c_float(value))
    return _buffers[-1]


def all_reduce(comm, stream=0, count=1, dtype=FLOAT32, op=SUM, value=1 + RANK):
    data = buffer(value)
    status = nccl.ncclAllReduce(byref(data), byref(data), c_size_t(count), dtype, op, comm, c_size_t(stream))
    complete(comm, status)
    return data


def transfer(function, comm, peer, count=1, dtype=FLOAT32, stream=0):
    data = buffer(10 + RANK)
    complete(comm, function(byref(data), c_size_t(count), dtype, peer, comm, c_size_t(stream)))
    return data


def read(data, stream=0):
    cuda.cuStreamSynchronize(c_size_t(stream))
    return data.value


def use(data, stream=0):
    print("used", read(data, stream), flush=True)


def compute_for(seconds, stream=0):
    _buffers.append(flag := c_int(1))
    cuda.fakeCompute(c_size_t(stream), byref(flag))
    threading.Timer(seconds, setattr, (flag, "value", 0)).start()


def follow(stream, other):
    event = c_void_p()
    cuda.cuEventCreate(byref(event), 0)
    cuda.cuEventRecord(event, c_size_t(other))
    cuda.cuStreamWaitEvent(c_size_t(stream), event, 0)


def split(parent, color, key, function=nccl.ncclCommSplit):
    child = c_void_p()
    assert function(parent, color, key, byref(child), None) == 0
    until(lambda: child or color < 0)
    complete(parent, IN_PROGRESS)
    return child


def two_in_opposite_orders():
    comms = [init(), init()]
    return comms[::-1] if RANK else comms


# Right jobs


def every_kind_of_call():
    comm, total, data = init(), SIZE * (SIZE + 1) / 2, buffer(1 + RANK)
    sums = [all_reduce(comm, count=1 + step, value=step * (1 + RANK)) for step in range(700)]
    assert [read(each) for each in sums] == [step * total for step in range(700)]
    # Two spellings of one call, a rank's own handle for a scaled sum, and what NCCL drops or refuses.
    one, rest = c_size_t(1), (comm, None)
    if RANK == 0:
        assert nccl.ncclAllReduceConfig(byref(data), byref(data), one, FLOAT32, 9, *rest, c_size_t(42)) == 0
        assert nccl.ncclBcast(byref(buffer(0)), one, FLOAT32, 1, *rest) == 0
        all_reduce(comm, count=0)
        assert nccl.ncclSend(byref(data), one, FLOAT32, SIZE, *rest) == INVALID_ARGUMENT
    else:
        data = all_reduce(comm)
        assert nccl.ncclBroadcast(byref(buffer(0)), byref(buffer(0)), one, FLOAT32, 1, *rest) == 0
    assert read(data) == total
    nccl.ncclGroupStart()
    nccl.ncclGroupStart()
    transfer(nccl.ncclSend, comm, (RANK + 1) % SIZE, LARGE)
    nccl.ncclGroupEnd()
    received = transfer(nccl.ncclRecv, comm, (RANK - 1) % SIZE, LARGE)
    nccl.ncclGroupEnd()
    assert read(received) == 10 + (RANK - 1) % SIZE
    assert not hasattr(nccl, "ncclGather")
    assert nccl.ncclCommDestroy(comm) == 0


def small_sends_first_behind_compute():
    comm = init()
    compute_for(A_WHILE)
    transfer(nccl.ncclSend, comm, 1 - RANK)
    assert read(transfer(nccl.ncclRecv, comm, 1 - RANK)) == 11 - RANK


def a_send_that_is_received_much_later():
    comm = init()
    if RANK == 0:
        transfer(nccl.ncclSend, comm, 1)
    assert [read(all_reduce(comm)) for _ in range(300)] == [3] * 300
    if RANK == 1:
        time.sleep(A_WHILE)
        assert read(transfer(nccl.ncclRecv, comm, 0)) == 10


def opposite_orders_on_two_streams():
    first, second = two_in_opposite_orders()
    early = all_reduce(first, stream=3)
    compute_for(A_WHILE, stream=4)
    assert (read(all_reduce(second, stream=4), 4), read(early, 3)) == (3, 3)


def a_receive_that_is_never_met():
    comm = init()
    if RANK == 0:
        transfer(nccl.ncclRecv, comm, 1)
        time.sleep(6.5)


def a_call_that_nccl_refuses():
    comm = init()
    if RANK == 0:
        assert nccl.ncclAllReduce(None, None, c_size_t(1), FLOAT32, SUM, comm, None) == INVALID_ARGUMENT
    meet("refused")
    time.sleep(0.5)
    assert read(all_reduce(comm, count=2)) == 3


def a_huge_group():
    comm = init()
    nccl.ncclGroupStart()
    sums = [all_reduce(comm, value=step + RANK) for step in range(300)]
    nccl.ncclGroupEnd()
    assert [read(each) for each in sums] == [2 * step + 1 for step in range(300)]


def an_abort_while_the_driver_is_blocked():
    comm = init()
    if RANK == 0:
        all_reduce(comm)
        (freeing := threading.Thread(target=cuda.fakeFree, args=[c_size_t(0)])).start()
        time.sleep(0.5)
        nccl.fakeFail(comm, SYSTEM_ERROR)
        assert state(comm) == SYSTEM_ERROR and freeing.is_alive()
        assert nccl.ncclCommAbort(comm) == 0
        freeing.join()
    meet("aborted")


def children_that_get_no_ring():
    parent, grown = init(blocking=False), c_void_p()
    assert split(parent, 0, 0, nccl.pncclCommSplit if RANK else nccl.ncclCommSplit)
    assert nccl.ncclCommGrow(None, SIZE, byref(share_id()), RANK, byref(grown), None) == 0
    assert read(all_reduce(parent)) == 3 == read(all_reduce(grown))


def one_sum():
    use(all_reduce(init()))


# Wrong jobs


def reductions_differ():
    use(all_reduce(init(), op=MAX if RANK == 1 else SUM))


def dtypes_differ():
    use(all_reduce(init(blocking=False), dtype=INT32 if RANK else FLOAT32))


def roots_differ():
    comm, data = c_void_p(), buffer(1)
    nccl.ncclCommInitRankScalable(byref(comm), SIZE, RANK, 1, byref(share_id()), None)
    nccl.ncclBcast(byref(data), c_size_t(1), FLOAT32, RANK, comm, None)
    use(data)


def a_receive_differs_from_a_finished_send():
    comm = init()
    if RANK == 0:
        read(transfer(nccl.ncclSend, comm, 1, count=2))
        nccl.ncclCommDestroy(comm)
    meet("sent")
    if RANK == 1:
        use(transfer(nccl.ncclRecv, comm, 0, count=3))


def counts_differ_in_a_capture():
    comm = init()
    cuda.fakeCapture(c_size_t(3), 1)
    for step in range(300):
        all_reduce(comm, stream=3, count=1 + (step == 299 and RANK))
    meet("captured")


def counts_differ_after_a_split(blocking=True):
    child = split(init(blocking=blocking), 5 if RANK else -1, -RANK)
    if RANK == 0:
        # The others need nothing more of it.
        os._exit(0)
    else:
        assert read(all_reduce(child)) == 5
        if RANK == 2:
            use(transfer(nccl.ncclSend, child, 1, count=LARGE))
        else:
            use(transfer(nccl.ncclRecv, child, 0, count=1))


def counts_differ_after_a_split_that_does_not_block():
    counts_differ_after_a_split(blocking=False)


def counts_differ_without_a_world():
    if RANK:
        use(all_reduce(init([1, 2]), count=RANK))


def one_thread_has_all_ranks(comms=None):
    if comms is None:
        comms, shared = [c_void_p(GARBAGE) for _ in range(3)], share_id()
        nccl.ncclGroupStart()
        for rank, comm in enumerate(comms):
            nccl.fakeSetDevice(rank)
            nccl.ncclCommInitRank(byref(comm), 3, shared, rank)
        nccl.ncclGroupEnd()
    for last_count in 1, 2:
        nccl.ncclGroupStart()
        sums = [all_reduce(comms[rank], 3 + rank, [1, 1, last_count][rank], value=rank) for rank in range(3)]
        nccl.ncclGroupEnd()
        assert read(sums[0], 3) == 3 and last_count == 1


def handles_come_at_the_groups_end():
    os.environ["FAKE_WRITES_LATE"] = "1"
    one_thread_has_all_ranks()


def one_call_makes_all_ranks():
    nccl.ncclCommInitAll(comms := (c_void_p * 3)(), 3, None)
    one_thread_has_all_ranks(list(map(c_void_p, comms)))


def opposite_orders():
    first, second = two_in_opposite_orders()
    all_reduce(first)
    use(all_reduce(second))


def opposite_orders_without_blocking():
    parent = init(blocking=False)
    comms = [parent, split(parent, 0, 0)]
    all_reduce(comms[RANK])
    use(all_reduce(comms[1 - RANK]))


def opposite_orders_while_connecting():
    os.environ["FAKE_CONNECTS_LATE"] = "1"
    opposite_orders()


def large_sends_first():
    comm = init()
    transfer(nccl.ncclSend, comm, 1 - RANK, LARGE)
    use(transfer(nccl.ncclRecv, comm, 1 - RANK, LARGE))


def opposite_orders_tied_by_an_event():
    first, second = two_in_opposite_orders()
    all_reduce(first, stream=3)
    follow(4, 3)
    use(all_reduce(second, stream=4), 4)


def a_rank_is_killed():
    comm = init()
    read(all_reduce(comm))
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    use(all_reduce(comm))


def a_rank_is_killed_behind_its_call():
    comm = init()
    if RANK == 1:
        compute_for(60)
        all_reduce(comm)
        os.kill(os.getpid(), signal.SIGKILL)
    use(all_reduce(comm))


def a_rank_leaves_early():
    comm = init()
    for _ in range(2 - RANK):
        read(all_reduce(comm))


def survivors_shrink():
    comm, child = init(), c_void_p()
    read(all_reduce(comm))
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    all_reduce(comm)
    until(lambda: state(comm) == REMOTE_ERROR)
    nccl.ncclCommShrink(comm, byref(c_int(1)), 1, byref(child), None, 1)
    # torch waits for this after a shrink.
    assert state(comm) == 0
    time.sleep(5.5)
    use(all_reduce(child))
    Path(f"used-{RANK}").touch()
    until(Path(f"used-{2 - RANK}").exists)
    use(all_reduce(child, count=1 + RANK))


def a_rank_is_stuck():
    comm = init()
    read(all_reduce(comm))
    if RANK == 1:
        until(Path("go").exists)  # stuck here
    use(all_reduce(comm))  # waits here


def a_rank_does_not_split():
    comm = init()
    if RANK == 1:
        until(Path("go").exists)
    use(all_reduce(split(comm, 0, 0)))


def a_rank_does_not_init():
    if RANK == 1:
        until(Path("go").exists)
    one_sum()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
