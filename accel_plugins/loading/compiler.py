"""Compiles a C++ source against the running torch, once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import grp
import hashlib
import importlib.util
import itertools
import os
import platform
import pwd
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import threading
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import BasePlugin, Plugin
from accel_plugins.loading import background
from accel_plugins.loading.registry import registry

#: The SDK's own sources, and the header for those of plugins.
SOURCES, INCLUDE = Path(__file__).parents[1] / "csrc", Path(__file__).parents[1] / "include"
VARIABLE = "ACCEL_PLUGINS_COMPILED"
_CHECKSUM_BYTES = 32
_loading = threading.Lock()
_usable: set[Path] = set()
#: What each build has come to in this process, whose groups should all take one path.
_chosen: dict[tuple[Build, str | None], Path | None] = {}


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

    If it is missing, it is built in the background for later runs. ``ACCEL_PLUGINS_COMPILED=1`` builds it
    now, and ``0`` forbids it.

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
    def stem(self) -> str:
        import torch

        identity = [
            torch.__version__,
            torch.version.git_version,
            sys.implementation.cache_tag,
            sys.abiflags,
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
        return f"{self.source.stem}-{digest}"

    @property
    def library(self) -> Path:
        """Its place in the cache, which hosts with different C libraries may share."""
        return cache_folder() / _file_name(self.stem)

    def carried(self) -> Path | None:
        """Return the library from a plugin's package, which is trusted as far as its Python is."""
        modules = (sys.modules.get(type(plugin).__module__) for plugin in registry.plugins())
        folders = {
            Path(file).with_name("built") for each in modules if (file := getattr(each, "__file__", None))
        }
        found = (each for folder in sorted(folders) for each in folder.glob(f"{_stem(self)}-*.so"))
        return next((each for each in found if not self.problem(each, is_trusted=True)), None)

    def is_built(self) -> bool:
        return bool(self.carried() or not self.problem(self.library))

    def optional(self) -> Path | None:
        """Return the library if the compiled path is to be used."""
        if (setting := compiled_path_setting()) is False:
            return None
        if setting:
            return self.make(f"unset {VARIABLE}")
        if (key := (self, os.environ.get("ACCEL_PLUGINS_CACHE"))) not in _chosen:
            _chosen[key] = self._found_or_begun()
        return _chosen[key]

    def _found_or_begun(self) -> Path | None:
        with contextlib.suppress(SetupError, OSError):  # no job fails for this
            if carried := self.carried():
                return carried
            if not (problem := self.problem(library := self.library)):
                return library
            if os.path.lexists(library):
                warnings.warn(
                    f"{library} is not used, since {problem}. Run `accel-plugins build`.", stacklevel=1
                )
                return None
            command = [*self.find_compiler(), str(self.source.absolute()), *self._flags()]
            _make_folder(library.parent)
            if not _open_to_others(library.parent):
                background.start(command, library.absolute())
        return None

    def find_compiler(self, alternative: str = "") -> list[str]:
        import torch

        compiler = shlex.split(os.environ.get("CXX") or "c++")
        if shutil.which(compiler[0]) is None:
            raise SetupError(
                f"{self.source.name} must be compiled once for torch {torch.__version__}, but the C++ "
                "compiler "
                f"{compiler[0]!r} was not found. Install one (g++ 11 or later) or set CXX"
                + (f", or {alternative}." if alternative else ".")
            )
        return compiler

    def make(self, alternative: str = "") -> Path:
        from filelock import FileLock

        source, library = self.source, self.library
        if self.problem(library) is None:
            return library
        if carried := self.carried():
            return carried
        compiler = self.find_compiler(alternative)
        try:
            _make_folder(library.parent)
            if problem := _open_to_others(library.parent):
                raise PermissionError(problem)
            # The kernel drops this lock with its holder, and the rename shows only a whole library.
            with FileLock(library.with_suffix(".lock")):
                if self.problem(library):
                    _compile([*compiler, str(source), *self._flags()], library)
            if problem := self.problem(library):
                raise OSError(problem)
        except OSError as error:
            raise SetupError(
                f"could not build {source.name} in {library.parent}: {error}. "
                "Set ACCEL_PLUGINS_CACHE to a folder that only you can write to, and whose files can be run."
            ) from error
        return library

    def problem(self, library: Path, is_trusted: bool = False) -> str | None:
        """Say why the cache's library can't be used, if it can't."""
        if library in _usable:
            return None
        try:
            if not is_trusted and (problem := _open_to_others(library)):
                return problem
            if not _is_whole(library.read_bytes()):  # the loader would crash on it
                return "it is damaged"
            if self.python_module or self.is_tuned:  # loading any other may do more than its user wants yet
                ctypes.CDLL(str(library))
        except OSError as error:
            return f"it can't be loaded ({error})"
        _usable.add(library)
        return None

    def _flags(self) -> list[str]:
        import torch

        root = Path(torch.__file__).parent
        includes = [root / "include", root / "include/torch/csrc/api/include"]
        libraries = ["c10", "torch_cpu"]
        if self.python_module:
            includes.append(Path(sysconfig.get_path("include")))
            libraries.append("torch_python")
        return [
            *("-shared", "-fPIC", "-std=c++20"),
            # No result changes without traps, and a loop that compares floats can then be vectorised.
            *(("-O3", "-fno-trapping-math", "-fopenmp-simd") if self.is_tuned else ("-O1",)),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            # On 2.8 pybind11 shares torch's types only with a module that claims the same toolchain.
            *(
                f'-DPYBIND11_{name}="{value}"'
                for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")
                if (value := getattr(torch._C, f"_PYBIND11_{name}", None))
            ),
            *(f"-isystem{folder}" for folder in includes),
            f"-I{INCLUDE}",
            f"-L{root / 'lib'}",
            *(f"-l{name}" for name in libraries),
        ]


#: The bridge for torch 2.8 to 2.13, and the engine's part of the compiled path.
CPP_BRIDGE = Build(SOURCES / "cpp_backend.cpp", python_module=True)
COMPILED_PATH = Build(SOURCES / "compiled_path.cpp", python_module=True)
#: What torch's symmetric memory and windows need.
ONE_SIDED = Build(SOURCES / "one_sided.cpp", python_module=True)


def builds_for(plugin: BasePlugin) -> list[Build]:
    """Return all that a plugin's compiled path needs, which is nothing if it has none."""
    # On a device, C++ has no tensors to give a step in Python.
    if not isinstance(plugin, Plugin) or (plugin.compiled_sources is None and plugin.device_type != "cpu"):
        return []
    return [*(Build(Path(source), is_tuned=True) for source in plugin.compiled_sources or ()), COMPILED_PATH]


def load_module(library: Path) -> ModuleType:
    with _loading:  # ranks may be threads, and a module can be loaded only once
        return _load_once(library)


def cache_folder() -> Path:
    if folder := os.environ.get("ACCEL_PLUGINS_CACHE"):
        return Path(folder)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel-plugins"
    except RuntimeError:
        raise SetupError("this user has no home folder. Set ACCEL_PLUGINS_CACHE to a folder.") from None


def _open_to_others(path: Path) -> str | None:
    """Say how a user other than this one and root could have written or replaced a file, if one could."""
    real = path.resolve()
    for each in dict.fromkeys(
        (real, *real.parents, *(parent.resolve() for parent in path.absolute().parents))
    ):
        status = each.stat()
        if status.st_uid not in (0, os.geteuid()):
            return f"{each} belongs to another user"
        is_shared = status.st_mode & stat.S_IWOTH or (
            status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
        )
        # In a sticky folder, such as /tmp, nobody can replace another's files.
        if is_shared and not (stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX):
            return f"other users can write to {each}"
    return None


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group, and let it write all that the user makes."""
    with contextlib.suppress(KeyError):
        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid())
        return (number, group.gr_name) == (user.pw_gid, user.pw_name) and {*group.gr_mem} <= {user.pw_name}
    return False


def _make_folder(folder: Path) -> None:
    """Whatever the umask is, only this user may write to it."""
    for each in (*reversed(folder.absolute().parents), folder):
        if not each.is_dir():
            each.mkdir(0o755, exist_ok=True)


def _is_whole(contents: bytes) -> bool:
    """A build ends with the checksum of all before it, which the loader ignores."""
    return contents[-_CHECKSUM_BYTES:] == hashlib.sha256(contents[:-_CHECKSUM_BYTES]).digest()


@functools.cache
def _stem(build: Build) -> str:
    """Every new group asks, and reading the sources again would double the time to make one."""
    return build.stem


def _file_name(stem: str) -> str:
    return f"{stem}-{'-'.join(platform.libc_ver()).replace('.', '_')}.so"


@functools.cache
def _load_once(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(library.name.partition("-")[0], library)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _compile(command: list[str], library: Path) -> None:
    # A compiler can outlive the process that started it, so each build has its own output.
    partial = library.with_suffix(f".{uuid.uuid4().hex}.partial")
    result = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True, check=False)
    if result.returncode:
        # From the first error on: the includes that led to it can fill pages.
        errors = "\n".join(itertools.dropwhile(lambda line: "error" not in line, result.stderr.splitlines()))
        raise SetupError(
            "compiling failed. It needs a C++20 compiler and Python's headers (python3-dev).\n"
            f"{shlex.join(command)}\n{(errors or result.stderr)[:4000]}"
        )
    with partial.open("r+b") as file:
        file.write(hashlib.sha256(file.read()).digest())
    partial.chmod(0o755)
    partial.replace(library)


if __name__ == "__main__":
    background.run(Path(sys.argv[1]), lambda: _compile(sys.argv[2:], Path(sys.argv[1])))
