"""Compiles a C++ source against the running torch, once."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from accel_plugins.errors import SetupError


def build_extension(source: Path, *, python_module: bool = False, alternative: str = "") -> Path:
    """Return the shared library built from ``source``, compiling it if the cache lacks it.

    Any number of processes may call this at once, and a build that was killed leaves nothing in the way.
    The cache is ``ACCEL_PLUGINS_CACHE``, by default ``~/.cache/accel-plugins``. A change to the source, or to
    a header beside it, gives a new build.

    :param python_module: The source uses Python's and pybind11's headers.
    :param alternative: What the user can do instead of installing a compiler.
    :raises SetupError: If there is no compiler, or it fails.
    """
    import torch
    from filelock import FileLock

    identity = [
        torch.__version__,
        torch.version.git_version,
        sys.implementation.cache_tag,
        platform.machine(),
    ]
    text = b"".join(path.read_bytes() for path in [source, *sorted(source.parent.glob("*.h"))])
    digest = hashlib.sha256(text + repr(identity).encode()).hexdigest()[:16]
    library = cache_folder() / f"{source.stem}-{digest}.so"
    if library.exists():
        return library
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise SetupError(
            f"{source.name} must be compiled once for torch {torch.__version__}, but the C++ compiler "
            f"{compiler[0]!r} was not found. Install one (g++ 10 or later) or set CXX"
            + (f", or {alternative}." if alternative else ".")
        )
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # The kernel drops this lock with its holder, and the rename shows only a whole library.
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile([*compiler, str(source), *_flags(python_module)], library)
    except OSError as error:
        raise SetupError(
            f"could not build {source.name} in {library.parent}: {error}. "
            "Set ACCEL_PLUGINS_CACHE to a folder that you can write to."
        ) from error
    return library


def cache_folder() -> Path:
    if folder := os.environ.get("ACCEL_PLUGINS_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel-plugins"


def _flags(python_module: bool) -> list[str]:
    import torch

    root = Path(torch.__file__).parent
    includes = [root / "include", root / "include/torch/csrc/api/include"]
    libraries = ["c10", "torch_cpu"]
    if python_module:
        includes.append(Path(sysconfig.get_path("include")))
        libraries.append("torch_python")
    return [
        *("-shared", "-fPIC", "-O1", "-w", "-std=c++20"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        # On 2.8 pybind11 shares torch's types only with a module that claims the same toolchain.
        *(
            f'-DPYBIND11_{name}="{value}"'
            for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")
            if (value := getattr(torch._C, f"_PYBIND11_{name}", None))
        ),
        *(f"-I{folder}" for folder in includes),
        f"-L{root / 'lib'}",
        *(f"-l{name}" for name in libraries),
    ]


def _compile(command: list[str], library: Path) -> None:
    # A compiler can outlive the process that started it, so each build has its own output.
    partial = library.with_suffix(f".{os.getpid()}.partial")
    result = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True, check=False)
    if result.returncode:
        raise SetupError(
            "compiling failed. It needs a C++20 compiler and Python's headers (python3-dev).\n"
            f"{shlex.join(command)}\n{result.stderr[-4000:]}"
        )
    partial.replace(library)
