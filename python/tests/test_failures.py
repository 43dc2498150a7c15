"""Typed exceptions, Ctrl-C, threads and forks."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from conftest import free_port, press_control_c_during
from tensor_checks import raises, total, values

import ringops


def await_file(path):
    while not path.exists():
        time.sleep(0.01)


def mismatch():
    ring = ringops.world()
    for _ in range(2):
        with raises(ringops.MismatchError, r"(?s)rank 0.*rank 1|rank 1.*rank 0"):
            ring.all_reduce(values(0, 4 + ring.rank))


def deadlock():
    ring = ringops.world()
    with raises(ringops.DeadlockError, "rank 1"):
        ring.recv(values(0, 4), 1 - ring.rank)


@pytest.mark.parametrize("mistake", [mismatch, deadlock])
def test_mistakes(launch, unified, mistake):
    launch(mistake, 2)


def lose_peer(how, reason):
    ring = ringops.world()
    if ring.rank == 0:
        with raises(ringops.PeerLostError, reason):
            ring.barrier()
    elif how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        raise ZeroDivisionError


@pytest.mark.parametrize(
    ("how", "reason", "status"), [("killed", "rank 1 died", -signal.SIGKILL), ("raises", "rank 1 left", 1)]
)
def test_a_lost_peer(launch, unified, how, reason, status):
    launch(lose_peer, 2, how, reason, statuses=[0, status])


def time_out(folder):
    # The short timeout must not cover the start of the other's interpreter.
    (folder / os.environ["RANK"]).touch()
    await_file(folder / str(1 - int(os.environ["RANK"])))
    ringops.init(timeout=3)
    ring = ringops.world()
    if ring.rank == 1:
        return await_file(folder / "over")
    with raises(ringops.TimeoutError, "rank 0 waits for rank 1"):
        ring.barrier()
    (folder / "over").touch()


def test_a_timeout(launch, tmp_path):
    launch(time_out, 2, tmp_path)


def control_c(folder, behind_a_thread):
    ring = ringops.world()
    if ring.rank == 1:
        await_file(folder / "over")
        with raises(ringops.PeerLostError, "rank 0 was interrupted"):
            ring.barrier()
        return
    if behind_a_thread:
        threading.Thread(target=pytest.raises, args=[ringops.PeerLostError, ring.barrier]).start()
        time.sleep(0.1)
    with raises(KeyboardInterrupt, ""):
        press_control_c_during(ring.barrier)
    (folder / "over").touch()


@pytest.mark.parametrize("behind_a_thread", [False, True])
def test_control_c_ends_a_wait_and_tells_the_peers(launch, unified, tmp_path, behind_a_thread):
    launch(control_c, 2, tmp_path, behind_a_thread)


def control_c_at_the_start(rank, over_tcp):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    if over_tcp:
        os.environ["RINGOPS_MASTER"] = f"127.0.0.1:{free_port()}"
    with raises(KeyboardInterrupt, ""):
        press_control_c_during(ringops.init)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("over_tcp", [False, True])
def test_control_c_ends_the_wait_for_other_ranks_to_start(launch, rank, over_tcp):
    launch(control_c_at_the_start, 1, rank, over_tcp, timeout=60)


def harmless_handler(folder):
    ring = ringops.world()
    rank = ring.rank

    def handle(*_):
        (folder / "handled").touch()

    if rank == 0:
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    else:
        await_file(folder / "handled")
    tensor = values(rank, 5)
    ring.all_reduce(tensor)
    np.testing.assert_array_equal(tensor, total(2, 5))

    if rank == 1:
        return await_file(folder / "over")
    signal.signal(signal.SIGALRM, lambda *_: ring.barrier())
    with raises(ringops.InvalidError, "a signal handler cannot make a call"):
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        ring.barrier()
    (folder / "over").touch()


def test_signal_handlers_run_during_a_wait(launch, tmp_path):
    launch(harmless_handler, 2, tmp_path)


def leave_a_daemon_waiting(folder):
    ring = ringops.world()
    if ring.rank == 0:
        (folder / "pid.new").write_text(str(os.getpid()))
        (folder / "pid.new").rename(folder / "pid")
        threading.Thread(target=pytest.raises, args=[ringops.Error, ring.barrier], daemon=True).start()
        return time.sleep(0.3)
    await_file(folder / "pid")
    while Path("/proc", (folder / "pid").read_text()).exists():
        time.sleep(0.01)
    with raises(ringops.PeerLostError, "rank 0"):
        ring.barrier()
        ring.barrier()


def test_a_waiting_daemon_thread_does_not_hold_up_the_exit(launch, tmp_path):
    launch(leave_a_daemon_waiting, 2, tmp_path, timeout=60)


def fork_workers():
    ring = ringops.world()
    rank = ring.rank
    executor = ringops.Executor(ringops.Program.load(Path(__file__).with_name("sum.toml")))
    for ending in ["exit", "shutdown", "kill", None]:
        result = executor.run({"x": values(rank, 100_000)})["total"]
        np.testing.assert_array_equal(np.from_dlpack(result), total(2, 100_000))
        if ending is None:
            break
        if (child := os.fork()) == 0:
            assert (ringops.get_rank(), ringops.get_world_size()) == (rank, 2)
            for call in [ring.barrier, executor.run, ringops.world]:
                with raises(ringops.InvalidError, "forked"):
                    call()
            np.testing.assert_array_equal(np.from_dlpack(result), total(2, 100_000))
            if ending == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if ending == "shutdown":
                ringops.shutdown()
            # Unlike os._exit, this runs exit handlers and destructors.
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (
            -signal.SIGKILL if ending == "kill" else 7
        )
    ringops.shutdown(wait=True)


def test_a_forked_child_harms_nothing(launch, unified):
    launch(fork_workers, 2)


def is_listening():
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                with socket.fromfd(int(number), socket.AF_UNIX, socket.SOCK_STREAM) as copy:
                    if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        return True
    return False


def restart_beside_a_forked_child(forked):
    rank, (reader, writer) = int(os.environ["RANK"]), os.pipe()
    if rank == 0:
        (starting := threading.Thread(target=ringops.init)).start()
        while not is_listening():
            time.sleep(0.01)
        if (child := os.fork()) == 0:
            os.close(writer)
            forked.touch()
            os.read(reader, 1)
            os._exit(is_listening())
        starting.join()
    else:
        await_file(forked)
        ringops.init()
    ringops.shutdown(wait=True)
    ringops.init(timeout=30)
    ringops.world().all_reduce(summed := values(rank, 5))
    np.testing.assert_array_equal(summed, total(2, 5))
    os.close(writer)
    assert rank == 1 or os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("env", [{}, {"LOCAL_WORLD_SIZE": "", "RINGOPS_TOKEN": "a"}], ids=["local", "port"])
def test_a_child_that_is_forked_during_start_up_holds_no_name_or_port(launch, tmp_path, env):
    launch(restart_beside_a_forked_child, 2, tmp_path / "forked", env=env)


def data_loader():
    import torch

    ring = ringops.world()
    rows = torch.tensor(values(ring.rank, 8, 3))
    for _ in range(2):
        batches = []
        for batch in torch.utils.data.DataLoader(rows, 2, num_workers=2, multiprocessing_context="fork"):
            ring.all_reduce(batch)
            batches.append(batch)
        np.testing.assert_array_equal(torch.cat(batches).numpy(), total(2, 8, 3))


def test_data_loader_workers_under_torchrun(torchrun):
    torchrun(data_loader, 2)
