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
    for ident, frame in sys._current_frames().items():
        thread = threads.get(ident)
        if ident == threading.get_ident() or getattr(thread, "native_id", None) in stalled:
            continue
        # This one waits for autograd's threads, which make its calls.
        is_in_backward = frame.f_code.co_name == "_engine_run_backward"
        if not is_in_backward and not (isinstance(thread, ServiceThread) and thread.is_idle()):
            return True
    return False
