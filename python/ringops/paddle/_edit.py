"""Changes to Paddle's Python, which also reach those who have already imported a function.

They take effect together, so a Paddle in which one of them finds no place is left as it was.
"""

import __future__

import functools
import importlib
import inspect
import linecache
import re
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from .._errors import UnavailableError


def find(path: str) -> Any:
    """`path` is a module within Paddle, a colon, and any attributes from there."""
    module, _, names = path.partition(":")
    attributes = filter(None, names.split("."))
    return functools.reduce(getattr, attributes, importlib.import_module(f"paddle.{module}"))


class Edits:
    def __init__(self) -> None:
        self._sources: dict[str, str] = {}
        self._steps: list[Callable[[], object]] = []

    def set(self, path: str, **attributes: Any) -> None:
        self._steps += [functools.partial(setattr, find(path), *each) for each in attributes.items()]

    def replace(self, path: str, changes: Mapping[str, str], **names: Any) -> None:
        """Replaces each key in a function's source, where `...` stands for any text.

        Lines keep their numbers. `names` are added to the function's module.
        """
        function = inspect.unwrap(find(path))
        code, owner = function.__code__, function.__qualname__.rpartition(".")[0]
        source = self._sources.get(path) or _source_of(code)
        for old, new in changes.items():
            pattern = ".*?".join(map(re.escape, old.split("...")))
            source, count = re.subn(pattern, _keeping_lines(new), source, flags=re.DOTALL)
            if not count:
                raise UnavailableError(f"ringops does not know this Paddle: {path} lacks `{old}`")
        self._sources[path] = source
        self._steps.append(functools.partial(function.__globals__.update, names))
        self._steps.append(functools.partial(setattr, function, "__code__", _compile(source, code, owner)))

    def apply(self) -> None:
        for step in self._steps:
            step()


def _source_of(code: CodeType) -> str:
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    return "".join(inspect.getblock(lines))


def _keeping_lines(text: str) -> Callable[[re.Match[str]], str]:
    return lambda match: text + "\n" * match[0].count("\n")


def _compile(source: str, old: CodeType, owner: str) -> CodeType:
    # Inside a class of its own name, a method gets the same cell for `super`.
    header = "\n" * (old.co_firstlineno - 2) + (f"class {owner}:\n" if owner else "\n")
    flags = old.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(header + source, old.co_filename, "exec", flags, dont_inherit=True)
    for name in filter(None, (owner, old.co_name)):
        code = next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    return code
