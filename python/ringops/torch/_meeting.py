"""How ranks find each other through torch's store.

That store outlives a restart or an earlier process group, old keys and all. So rank 0 calls the
roll under a new name, and a rank accepts only an answer that holds its own new nonce.
"""

import json
import os
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .._errors import TimeoutError
from .._native import Hub

T = TypeVar("T")

_CALL = "ringops/job"
_LONGEST_PAUSE = 0.05


def meet(store: Store, rank: int, size: int, timeout: timedelta) -> dict[str, str]:
    """Returns the environment variables that would make this process that rank of a new job."""
    variables = {name: os.environ.get(name, "") for name in ("RINGOPS_HOST", "RINGOPS_TOKEN")}
    meeting = _Meeting(store, rank, size, timeout, Hub.machine(variables["RINGOPS_HOST"]))
    job, answer = meeting.attend() if rank else meeting.preside()
    variables |= {"RINGOPS_JOB": job, "RANK": str(rank), "WORLD_SIZE": str(size)}
    if port := answer["port"]:
        host = _host_of(store) or answer["host"]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        variables["RINGOPS_MASTER"] = os.environ.get("RINGOPS_MASTER") or address
    return variables


def _host_of(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


class _Meeting:
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta, machine: str) -> None:
        self.store, self.rank, self.size, self.timeout = store, rank, size, timeout
        self.reply = f"{machine} {uuid.uuid4().hex}"

    def preside(self) -> tuple[str, Any]:
        job = uuid.uuid4().hex
        self.store.set(_CALL, job)
        keys = [f"ringops/{job}/{rank}" for rank in range(1, self.size)]
        self._poll(lambda: not keys or self.store.check(keys), lambda: self._absent(job))
        replies = [self.reply, *(self.store.get(key).decode() for key in keys)]
        # Ranks that are all on one host open no port.
        spans_hosts = len({reply.split()[0] for reply in replies}) > 1
        answer = {"replies": replies, "host": socket.gethostname(), "port": spans_hosts and _free_port()}
        self.store.set(f"ringops/{job}", json.dumps(answer))
        return job, answer

    def attend(self) -> tuple[str, Any]:
        job = None

        def attempt() -> tuple[str, Any] | None:
            nonlocal job
            if (called := self._find(_CALL)) != job:
                job = called
                self.store.set(f"ringops/{job}/{self.rank}", self.reply)
            if job and (text := self._find(f"ringops/{job}")) and self.reply in text:
                return job, json.loads(text)
            return None

        return self._poll(attempt, lambda: self._absent(job) if job else [])

    def _find(self, key: str) -> str | None:
        return self.store.get(key).decode() if self.store.check([key]) else None

    def _absent(self, job: str) -> list[int]:
        return [rank for rank in range(1, self.size) if not self.store.check([f"ringops/{job}/{rank}"])]

    def _poll(self, attempt: Callable[[], T | None], absent: Callable[[], Sequence[int]]) -> T:
        start = time.monotonic()
        while not (found := attempt()):
            waited, limit = time.monotonic() - start, self.timeout.total_seconds()
            if waited > limit:
                late = absent() or [0]
                whom = f"rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}"
                raise TimeoutError(
                    f"timed out after {limit:g}s: rank {self.rank} waits for {whom} to start the job"
                )
            time.sleep(min(0.001 + waited / 8, _LONGEST_PAUSE))
        return found
