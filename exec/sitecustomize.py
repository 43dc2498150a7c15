"""Runs at the start of every Python process under `ringops exec`, whether or not it has the package.

It imports nothing of ringops until the program uses a framework, and runs on Python 3.6 too, which some
systems keep for their own tools.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _import_or_warn(name: str, consequence: str) -> "ModuleType | None":
    """Imports a part of ringops. The job goes on without one that its environment lacks or cannot run."""
    import contextlib
    import importlib

    try:
        return importlib.import_module(name)
    except Exception as error:  # noqa: BLE001
        # The process may have no stderr, or a closed one.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"ringops: {consequence}: {sys.executable} cannot import {name}: {error}\n")
        return None


def _switch_backends(c10d: "Any") -> None:
    names = set() if os.environ.get("RINGOPS_EXEC_KEEP_GLOO") else {"gloo"}
    if _shown_gpus():
        names.add("nccl")
    if not names:
        return
    import functools
    import inspect

    make_group = c10d._new_process_group_helper

    @functools.lru_cache(maxsize=None)  # noqa: UP033
    def load_switch() -> "Any":
        consequence = "groups keep torch's backends" if "nccl" in names else "groups stay on Gloo, unchecked"
        return _import_or_warn("ringops.torch._exec", consequence)

    @functools.wraps(make_group)
    def make_switched_group(*arguments: "Any", **named: "Any") -> "Any":
        call = inspect.signature(make_group).bind(*arguments, **named)
        asked = call.arguments["backend"]
        backends = str(c10d.BackendConfig(asked) if asked == "undefined" else asked)
        switch = any(name in backends for name in names) and load_switch()
        return switch.make_group(make_group, call, names) if switch else make_group(*arguments, **named)

    c10d._new_process_group_helper = make_switched_group


def _shown_gpus() -> int:
    """0 unless the job runs with `--share-gpu`."""
    return int(os.environ.get("RINGOPS_EXEC_SHARE_GPU") or 0)


def _show_one_gpu_as_several(cuda: "Any") -> None:
    """torch counts and watches GPUs through NVML, which knows only the real ones."""
    if _shown_gpus() and hasattr(cuda, "_get_nvml_device_index"):
        count, find = cuda._device_count_nvml, cuda._get_nvml_device_index
        cuda._device_count_nvml = lambda: _shown_gpus() if count() > 0 else count()
        cuda._get_nvml_device_index = cuda.memory._get_nvml_device_index = lambda device: find(0)


def _switch_paddle(paddle: "Any") -> None:
    # A build for an accelerator keeps its own backend. And a module of the user's may have this name.
    if os.environ.get("RINGOPS_EXEC_KEEP_GLOO") or not hasattr(paddle, "is_compiled_with_cuda"):
        return
    if not (paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu()):
        _import_or_warn("ringops.paddle", "Paddle's groups stay on Gloo, unchecked")


# What to do with a module once the program has imported it.
_AFTER_IMPORT: "dict[str, Callable[[ModuleType], object]]" = {
    "torch.distributed.distributed_c10d": _switch_backends,
    "torch.cuda": _show_one_gpu_as_several,
    "paddle": _switch_paddle,
}


class _Loader:
    """Stands in for a module's loader until that has run the module."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__dict__.get("_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        self._spec.loader = module.__loader__ = self._loader
        self.__getattr__("exec_module")(module)
        _AFTER_IMPORT.pop(self._spec.name, lambda _: None)(module)


class _Finder:
    def find_spec(self, name: str, path: "Sequence[str] | None", target: "Any" = None) -> "ModuleSpec | None":
        if name not in _AFTER_IMPORT:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                # A namespace package has no loader, and is no framework.
                spec.loader = spec.loader and _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


def _run_the_hidden_sitecustomize() -> None:
    """This module has the name of one that the user or the system may have. That one takes its place."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = own


sys.meta_path.insert(0, _Finder())
_run_the_hidden_sitecustomize()
