"""Compiles ``csrc``. The wheel's build runs this too, so it imports only the standard library."""

import hashlib
import os
import shlex
import subprocess
import uuid
from pathlib import Path

_PACKAGE = Path(__file__).parent
_STANDARD = "-std=c++20"
# No result changes without traps, and a loop that compares floats can then be vectorised.
_FLAGS = (_STANDARD, "-shared", "-fPIC", "-s", "-O3", "-fno-trapping-math", "-fopenmp-simd")


def library_path(include: Path) -> Path:
    """Its name stands for the sources, so a checkout never runs a library that is out of date.

    :param include: The folder of ``accel_plugins.h``.
    """
    sources = [*sorted(_PACKAGE.glob("csrc/*.[ch]*")), include / "accel_plugins.h"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    return _PACKAGE / f"libshm-{os.uname().machine}-{digest}.so"


def system_compiler() -> list[str] | None:
    """Return ``CXX`` or ``c++``, if it is there and knows C++20's coroutines."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    trial = [*command, _STANDARD, "-fsyntax-only", "-x", "c++", "-"]
    try:
        subprocess.run(trial, input=b"#include <coroutine>", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return command


def build(compiler: list[str], include: Path) -> Path:
    """Make the library, in place of any older one."""
    library = library_path(include)
    partial = library.with_suffix(f".{uuid.uuid4().hex}.partial")
    source = _PACKAGE / "csrc/shm.cpp"
    subprocess.run([*compiler, *_FLAGS, f"-I{include}", str(source), "-o", str(partial)], check=True)
    partial.replace(library)
    for older in set(_PACKAGE.glob("libshm-*.so")) - {library}:
        older.unlink(missing_ok=True)
    return library
