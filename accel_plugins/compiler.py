"""Compiles a C++ source against the running torch, once."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from accel_plugins.errors import SetupError
from accel_plugins.plugin import BasePlugin

#: The SDK's own sources, and the header for those of plugins.
SOURCES, INCLUDE = Path(__file__).with_name("csrc"), Path(__file__).with_name("include")
VARIABLE = "ACCEL_PLUGINS_COMPILED"
_loading = threading.Lock()


def build_extension(source: Path, *, python_module: bool = False, alternative: str = "") -> Path:
    """Return the shared library built from ``source``, compiling it if the cache lacks it.

    Any number of processes may call this at once, and a build that was killed leaves nothing in the way.
    The cache is ``ACCEL_PLUGINS_CACHE``, by default ``~/.cache/accel-plugins``. A change to the source, or to
    a header beside it, gives a new build.

    :param python_module: The source uses Python's and pybind11's headers.
    :param alternative: What the user can do instead of installing a compiler.
    :raises SetupError: If there is no compiler, or it fails.
    """
    return Build(source, python_module).make(alternative)


def compiled_library(source: Path) -> Path | None:
    """Return the library of one of a plugin's ``compiled_sources``, or ``None`` if it is not to be used.

    It is used once it is built. ``ACCEL_PLUGINS_COMPILED=1`` builds it now if need be, and ``0`` forbids it.

    :raises SetupError: If it is to be built, and that fails.
    """
    return Build(source, is_tuned=True).optional()


def compiled_path_setting() -> bool | None:
    """Say whether the user demands the compiled path or forbids it, or ``None`` for neither."""
    text = os.environ.get(VARIABLE, "").lower()
    if text not in ("", "0", "false", "off", "no", "1", "true", "on", "yes"):
        raise SetupError(f"{VARIABLE} is {os.environ[VARIABLE]!r}. Set it to 0 or 1, or unset it.")
    return text in ("1", "true", "on", "yes") if text else None


@dataclass(frozen=True)
class Build:
    """One source, and how it is compiled.

    :param is_tuned: It moves data, so its speed is worth a longer build.
    """

    source: Path
    python_module: bool = False
    is_tuned: bool = False

    @property
    def library(self) -> Path:
        import torch

        identity = [
            torch.__version__,
            torch.version.git_version,
            sys.implementation.cache_tag,
            platform.machine(),
            self.is_tuned,
        ]
        files = [self.source, *sorted(self.source.parent.glob("*.h")), *INCLUDE.glob("*.h")]
        try:
            text = b"".join(path.read_bytes() for path in files)
        except OSError as error:
            raise SetupError(
                f"a source to compile can't be read: {error}. Install it with its package."
            ) from error
        digest = hashlib.sha256(text + repr(identity).encode()).hexdigest()[:16]
        return cache_folder() / f"{self.source.stem}-{digest}.so"

    def optional(self) -> Path | None:
        """Return the library if the compiled path is to be used."""
        if (setting := compiled_path_setting()) is False:
            return None
        if os.path.exists(library := cache_folder() / _library_name(self)):
            return library
        return self.make(f"unset {VARIABLE}") if setting else None

    def make(self, alternative: str = "") -> Path:
        import torch
        from filelock import FileLock

        source, library = self.source, self.library
        if library.exists():
            return library
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        if shutil.which(compiler[0]) is None:
            raise SetupError(
                f"{source.name} must be compiled once for torch {torch.__version__}, but the C++ compiler "
                f"{compiler[0]!r} was not found. Install one (g++ 11 or later) or set CXX"
                + (f", or {alternative}." if alternative else ".")
            )
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            # The kernel drops this lock with its holder, and the rename shows only a whole library.
            with FileLock(library.with_suffix(".lock")):
                if not library.exists():
                    _compile([*compiler, str(source), *self._flags()], library)
        except OSError as error:
            raise SetupError(
                f"could not build {source.name} in {library.parent}: {error}. "
                "Set ACCEL_PLUGINS_CACHE to a folder that you can write to."
            ) from error
        return library

    def _flags(self) -> list[str]:
        import torch

        root = Path(torch.__file__).parent
        includes = [root / "include", root / "include/torch/csrc/api/include", INCLUDE]
        libraries = ["c10", "torch_cpu"]
        if self.python_module:
            includes.append(Path(sysconfig.get_path("include")))
            libraries.append("torch_python")
        return [
            *("-shared", "-fPIC", "-w", "-std=c++20"),
            # No result changes without traps, and a loop that compares floats can then be vectorised.
            *(("-O3", "-fno-trapping-math", "-fopenmp-simd") if self.is_tuned else ("-O1",)),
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


#: The bridge for torch 2.8 to 2.13, and the engine's part of the compiled path.
CPP_BRIDGE = Build(SOURCES / "cpp_backend.cpp", python_module=True)
COMPILED_PATH = Build(SOURCES / "compiled_path.cpp", python_module=True)


def builds_for(plugin: BasePlugin) -> list[Build]:
    """Return all that a plugin's compiled path needs, which is nothing if it has none."""
    own = [Build(Path(source), is_tuned=True) for source in getattr(plugin, "compiled_sources", ())]
    return [*own, COMPILED_PATH] if own else []


def load_module(library: Path) -> ModuleType:
    with _loading:  # ranks may be threads, and a module can be loaded only once
        return _load_once(library)


def cache_folder() -> Path:
    if folder := os.environ.get("ACCEL_PLUGINS_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel-plugins"


@functools.cache
def _library_name(build: Build) -> str:
    """Every new group asks, and reading the sources again would double the time to make one."""
    return build.library.name


@functools.cache
def _load_once(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(library.name.partition("-")[0], library)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _compile(command: list[str], library: Path) -> None:
    # A compiler can outlive the process that started it, so each build has its own output.
    partial = library.with_suffix(f".{os.getpid()}.partial")
    result = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True, check=False)
    if result.returncode:
        # From the first error on: the includes that led to it can fill pages.
        errors = "\n".join(itertools.dropwhile(lambda line: "error" not in line, result.stderr.splitlines()))
        raise SetupError(
            "compiling failed. It needs a C++20 compiler and Python's headers (python3-dev).\n"
            f"{shlex.join(command)}\n{(errors or result.stderr)[:4000]}"
        )
    partial.replace(library)
