"""A loaded C library, whose calls are made by argument name."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import Any

from accel_plugins.api.errors import SetupError

_INTEGERS = ("result", "rank", "peer", "root", "dtype", "op", "residence")
# The group's size is an int in most libraries and a size_t in oneCCL. In a register, the wider suits both.
_SIZES = ("count", "size")
_RETURN_TEXT = ("GetErrorString", "GetLastError")


class NonblockingConfig(ctypes.Structure):
    """``ncclConfig_t`` as NCCL 2.14 had it. Later releases read its version, and default their own fields."""

    _fields_ = [
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
    ]

    def __init__(self) -> None:
        super().__init__(size=ctypes.sizeof(self), magic=0xCAFEBEEF, version=21400, blocking=0)


class Library:
    """The calls of an NCCL-like library. Each can be made once it is bound.

    :param path: The file that was loaded.
    :param symbols: The exported name of every call, whether or not the library has it.
    """

    def __init__(
        self, path: str, *, symbols: Mapping[str, str], success: int, id_bytes: int, id_by_pointer: bool
    ) -> None:
        class UniqueId(ctypes.Structure):
            """The bytes by which the ranks of one communicator find each other."""

            _fields_ = [("data", ctypes.c_ubyte * id_bytes)]

        self.path = path
        self.cdll = ctypes.CDLL(path)
        self.id_type = UniqueId
        self._id_argument = ctypes.POINTER(UniqueId) if id_by_pointer else UniqueId
        self._symbols = symbols
        self._success = success
        self._functions: dict[str, tuple[Any, Sequence[str]]] = {}

    def bind(self, call: str, arguments: Sequence[str]) -> None:
        """Make a call available, if the library exports it."""
        if hasattr(self.cdll, self._symbols[call]):
            function = self.cdll[self._symbols[call]]
            function.argtypes = [self._c_type(name) for name in arguments]
            function.restype = ctypes.c_char_p if call in _RETURN_TEXT else ctypes.c_int
            self._functions[call] = (function, arguments)

    def has(self, call: str) -> bool:
        return call in self._functions

    def function(self, call: str) -> tuple[int, Sequence[str]]:
        """Return a call's address, which is 0 if the library lacks it, and its arguments in order."""
        function, names = self._functions.get(call, (None, ()))
        return ctypes.cast(function, ctypes.c_void_p).value or 0, names

    def call(self, call: str, **arguments: Any) -> Any:
        """Return the call's raw result. Arguments that this library doesn't take are dropped."""
        if call not in self._functions:
            raise SetupError(
                f"{self._symbols[call]} is needed, but the table or {self.path} lacks it. Name it in "
                "`symbols`, or override the CclCommunicator method that calls it."
            )
        function, names = self._functions[call]
        return function(*[arguments[name] for name in names])

    def check(self, call: str, result: int, comm: int | None = None) -> None:
        """Raise with the library's own words unless ``result`` means success."""
        if result != self._success:
            texts = [self.call(name, result=result, comm=comm) for name in _RETURN_TEXT if self.has(name)]
            words = ": ".join(dict.fromkeys(text.decode(errors="replace").strip() for text in texts if text))
            raise RuntimeError(f"{self._symbols[call]} failed with result {result}: {words or 'no text'}")

    def version(self) -> str:
        """Return the version, decoded by NCCL's rule: 22703 is 2.27.3, and the older 2604 is 2.6.4."""
        code = ctypes.c_int()
        self.check("GetVersion", self.call("GetVersion", version_out=ctypes.byref(code)))
        major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)
        return f"{major}.{rest // 100}.{rest % 100}"

    def _c_type(self, argument: str) -> Any:
        if argument == "id":
            return self._id_argument
        if argument in _INTEGERS:
            return ctypes.c_int
        return ctypes.c_size_t if argument in _SIZES else ctypes.c_void_p


def find_library(candidates: Sequence[str | os.PathLike[str]], prefix: str, path_variable: str) -> str:
    """Return the first candidate that loads. A file that ``path_variable`` names is the only candidate."""
    chosen = os.environ.get(path_variable)
    failures = []
    for path in [chosen] if chosen else [os.fspath(candidate) for candidate in candidates]:
        try:
            ctypes.CDLL(path)
            return path
        except OSError as error:
            where = path if os.sep in path else f"{path} in LD_LIBRARY_PATH and the system's folders"
            failures.append(f"{where} ({str(error).removeprefix(f'{path}: ')})")
    hint = f" {path_variable} names the file to use." if path_variable else ""
    raise SetupError(f"the {prefix} library can't be loaded. Tried: {'; '.join(failures)}.{hint}")
