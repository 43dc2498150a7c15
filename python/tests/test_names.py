"""The public names and signatures, which a release must keep."""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

from conftest import PACKAGE_HOME

SNAPSHOT = Path(__file__).with_name("public_names.txt")
MODULES = ["ringops", "ringops.torch"]
SPECIAL = {"__init__", "__call__", "__dlpack__", "__dlpack_device__"}


def signature(function):
    """Without annotations, whose spelling differs between versions of Python and torch."""
    parameters = inspect.signature(function).parameters.values()
    kept = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(kept))


def describe(name, value):
    if isinstance(value, str):
        yield name
        return
    assert inspect.getdoc(value) or name.endswith("__"), f"{name} has no docstring"
    if inspect.isroutine(value):
        yield name + signature(value)
    elif not inspect.isclass(value):
        yield name
    else:
        yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
        if name == "ringops.TensorLike":
            return
        fields = getattr(value, "__dataclass_fields__", {})
        yield from (f"{name}.{field}" for field in fields)
        for member in sorted(vars(value).keys() - fields.keys()):
            if member in SPECIAL or not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member))


def test_public_names_are_those_of_the_snapshot():
    lines = []
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    text = "\n".join(lines) + "\n"
    if os.environ.get("REWRITE_DOCS"):
        SNAPSHOT.write_text(text)
    assert text == SNAPSHOT.read_text(), "if the change is meant, run this test with REWRITE_DOCS=1"


def test_the_stub_matches_the_extension(tmp_path):
    # Following torch's own annotations would take a minute.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-torch.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    (tmp_path / "allowed").write_text("ringops._native.__all__\n")
    command = [sys.executable, "-m", "mypy.stubtest", "ringops._native"]
    command += ["--mypy-config-file=mypy.ini", "--allowlist=allowed"]
    env = os.environ | {"PYTHONPATH": PACKAGE_HOME, "MYPYPATH": PACKAGE_HOME}
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=300)
