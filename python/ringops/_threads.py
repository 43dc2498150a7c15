"""Which threads could still make a call, and so break a cycle of waits."""

import sys
import threading
import traceback
from collections.abc import Collection
from types import FrameType

# Paddle's executor is entered from these, for a program, and for the two passes of a `to_static` layer.
_PADDLE_FILES = (
    "/paddle/base/executor.py",
    "/paddle/jit/dy2static/pir_partial_program.py",
    "/paddle/base/dygraph/tensor_patch_methods.py",
)


class ServiceThread(threading.Thread):
    """One of the package's own threads, which runs the program's callbacks when calls end."""

    def is_idle(self) -> bool:
        """Whether it will do nothing until another call ends."""
        raise NotImplementedError


def _waits_for_workers(frame: FrameType) -> bool:
    """Whether a thread with this innermost frame may have handed its work to the current one."""
    if frame.f_code.co_filename.endswith(_PADDLE_FILES):
        own = traceback.walk_stack(sys._getframe())
        return any(each.f_code.co_filename.endswith("/ringops/paddle/_kernels.py") for each, _ in own)
    return frame.f_code.co_name == "_engine_run_backward"


def served_frame() -> FrameType | None:
    """For one of a framework's own threads: where the thread is that it works for."""
    return next(filter(_waits_for_workers, sys._current_frames().values()), None)


def another_may_call(stalled: Collection[int]) -> bool:
    """`stalled` has the native ids of the threads that wait for other ranks."""
    threads = {thread.ident: thread for thread in threading.enumerate()}
    # Autograd's threads for devices are not Python's, nor are those of Paddle's executor. One of them makes
    # the calls of a thread that waits for them. Any other such thread is computing, and may make a call.
    own = threads.get(threading.get_ident())
    may_be_worker = own is None or isinstance(own, threading._DummyThread)
    for ident, frame in sys._current_frames().items():
        thread = threads.get(ident)
        if ident == threading.get_ident() or getattr(thread, "native_id", None) in stalled:
            continue
        if may_be_worker and _waits_for_workers(frame):
            may_be_worker = False
        elif not (isinstance(thread, ServiceThread) and thread.is_idle()):
            return True
    return False
