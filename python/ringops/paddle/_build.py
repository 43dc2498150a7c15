"""Compiles the C++ shim against the installed Paddle, which has no stable ABI, and keeps the result."""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import ModuleType

import paddle

from .._errors import IoError, UnavailableError
from .._notices import print_notice

_SOURCES = Path(__file__).with_name("_shim")
_FLAGS = [
    *["-std=c++17", "-O1", "-shared", "-fPIC", "-s", "-w", "-DNDEBUG"],
    # These must be as in Paddle's own build. pybind11 shares types only if the last two agree.
    *["-D_GLIBCXX_USE_CXX11_ABI=1", "-DPADDLE_WITH_CUSTOM_DEVICE"],
    *['-DPYBIND11_COMPILER_TYPE="_gcc"', '-DPYBIND11_BUILD_ABI="_cxxabi1016"'],
]
_LIBRARIES = ["base/libpaddle.so", "libs/libphi_core.so", "libs/libcommon.so"]
_SHOWN_LINES = 20


def load_shim() -> ModuleType:
    library = built_shim()
    spec = importlib.util.spec_from_file_location("_shim", library)
    assert spec is not None
    try:
        return importlib.util.module_from_spec(spec)
    except ImportError as cause:
        raise UnavailableError(f"cannot load {library}: {cause}; remove it to have it built again") from None


def built_shim() -> Path:
    """Of several processes that start at once, one compiles it and the others wait."""
    library = _cached_path()
    if not library.exists():
        try:
            library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with library.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not library.exists():
                    _compile(library)
        except OSError as cause:
            raise IoError(
                f"cannot build the Paddle backend in {library.parent}: {cause}; XDG_CACHE_HOME names another place"
            ) from None
    return library


def _cached_path() -> Path:
    digest = hashlib.sha256()
    # Hosts that share a home folder may differ in their C library.
    system = [sysconfig.get_config_var("SOABI"), os.confstr("CS_GNU_LIBC_VERSION")]
    digest.update(repr([paddle.version.commit, system, _FLAGS]).encode())
    for source in sorted([*_SOURCES.rglob("*.h"), *_SOURCES.rglob("*.cc")]):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    return cache / "ringops" / f"paddle-{paddle.__version__}-{digest.hexdigest()[:16]}.so"


def _compile(library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise UnavailableError(
            f"the Paddle backend is compiled at its first use, but there is no `{compiler[0]}`; "
            "install g++, or name a C++17 compiler in CXX"
        )
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise UnavailableError(
            f"the Paddle backend is compiled at its first use, but {headers} has no Python.h; "
            "install Python's headers, such as Debian's python3-dev"
        )
    print_notice(f"compiling the backend for Paddle {paddle.__version__}, once")
    home, partial = Path(paddle.__file__).parent, library.with_suffix(f".{os.getpid()}.partial")
    folders = [_SOURCES, home / "include", home / "include/third_party", headers]
    # The libraries are found by name when the shim is loaded, since Paddle has loaded them.
    files = [_SOURCES / "module.cc", *(home / name for name in _LIBRARIES)]
    command = [
        *compiler,
        *_FLAGS,
        *(f"-I{folder}" for folder in folders),
        *map(str, files),
        "-o",
        str(partial),
    ]
    try:
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if ended.returncode != 0:
            output = "\n".join(ended.stderr.splitlines()[:_SHOWN_LINES])
            raise UnavailableError(f"`{compiler[0]}` cannot compile the Paddle backend:\n{output}")
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(library)
    finally:
        partial.unlink(missing_ok=True)
