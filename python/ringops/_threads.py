"""Which threads could still make a call, and so break a cycle of waits."""

import sys
import threading
from collections.abc import Collection


class ServiceThread(threading.Thread):
    """One of the package's own threads, which runs the program's callbacks when calls end."""

    def is_idle(self) -> bool:
        """Whether it will do nothing until another call ends."""
        raise NotImplementedError


def another_may_call(stalled: Collection[int]) -> bool:
    """`stalled` has the native ids of the threads that wait for other ranks."""
    threads = {thread.ident: thread for thread in threading.enumerate()}
    # Autograd's threads for devices are not Python's. One of them makes the calls of a thread that waits
    # in a backward pass. Any other thread in a backward pass is computing, and may make a call.
    own = threads.get(threading.get_ident())
    may_serve_backward = own is None or isinstance(own, threading._DummyThread)
    for ident, frame in sys._current_frames().items():
        thread = threads.get(ident)
        if ident == threading.get_ident() or getattr(thread, "native_id", None) in stalled:
            continue
        if may_serve_backward and frame.f_code.co_name == "_engine_run_backward":
            may_serve_backward = False
        elif not (isinstance(thread, ServiceThread) and thread.is_idle()):
            return True
    return False
