"""Loads a table's library, and makes its calls by argument name."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from accel_plugins.ccl.table import CALLS, CclTable
from accel_plugins.errors import SetupError

_INTEGERS = ("result", "rank", "peer", "root", "dtype", "op")
# The group's size is an int in most libraries and a size_t in oneCCL. In a register, the wider suits both.
_SIZES = ("count", "size")
_RETURN_TEXT = ("GetErrorString", "GetLastError")


class Library:
    """:param path: The file that was loaded."""

    def __init__(self, table: CclTable) -> None:
        self.table = table
        self.path, self.cdll = _open(table)

        class UniqueId(ctypes.Structure):
            _fields_ = [("data", ctypes.c_ubyte * table.id_bytes)]

        self.id_type = UniqueId
        self._functions: dict[str, tuple[Any, tuple[str, ...]]] = {}
        for call in CALLS:
            if call not in table.lacks and hasattr(self.cdll, table.symbol(call)):
                self._bind(call)
        expected = [call for call in CALLS if call not in (*table.lacks, *table.optional)]
        if missing := [table.symbol(call) for call in expected if not self.has(call)]:
            raise SetupError(
                f"{self.path} does not export {', '.join(missing)}. Install a release that does, or correct "
                "the table: `prefix` and `symbols` spell the names, and `lacks` lists calls to do without."
            )

    def has(self, call: str) -> bool:
        return call in self._functions

    def call(self, call: str, **arguments: Any) -> Any:
        """Return the call's raw result. Arguments that this library doesn't take are dropped."""
        if call not in self._functions:
            raise SetupError(
                f"{self.table.symbol(call)} is needed, but the table or {self.path} lacks it. Name it in "
                "`symbols`, or override the CclCommunicator method that calls it."
            )
        function, names = self._functions[call]
        return function(*[arguments[name] for name in names])

    def check(self, call: str, result: int, comm: int | None = None) -> None:
        """Raise with the library's own words unless ``result`` means success."""
        if result != self.table.success:
            texts = [self.call(name, result=result, comm=comm) for name in _RETURN_TEXT if self.has(name)]
            words = ": ".join(dict.fromkeys(text.decode(errors="replace").strip() for text in texts if text))
            raise RuntimeError(f"{self.table.symbol(call)} failed with result {result}: {words or 'no text'}")

    def version(self) -> str:
        """Return the version, decoded by NCCL's rule: 22703 is 2.27.3, and the older 2604 is 2.6.4."""
        code = ctypes.c_int()
        self.check("GetVersion", self.call("GetVersion", version_out=ctypes.byref(code)))
        major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)
        return f"{major}.{rest // 100}.{rest % 100}"

    def _bind(self, call: str) -> None:
        names = tuple(self.table.arguments.get(call, CALLS[call]))
        function = self.cdll[self.table.symbol(call)]
        function.argtypes = [self._c_type(name) for name in names]
        function.restype = ctypes.c_char_p if call in _RETURN_TEXT else ctypes.c_int
        self._functions[call] = (function, names)

    def _c_type(self, argument: str) -> Any:
        if argument == "id":
            return ctypes.POINTER(self.id_type) if self.table.id_by_pointer else self.id_type
        if argument in _INTEGERS:
            return ctypes.c_int
        return ctypes.c_size_t if argument in _SIZES else ctypes.c_void_p


def _open(table: CclTable) -> tuple[str, ctypes.CDLL]:
    chosen = os.environ.get(table.path_variable)
    failures = []
    for path in [chosen] if chosen else [os.fspath(library) for library in table.libraries]:
        try:
            return path, ctypes.CDLL(path)
        except OSError as error:
            where = path if os.sep in path else f"{path} in LD_LIBRARY_PATH and the system's folders"
            failures.append(f"{where} ({str(error).removeprefix(f'{path}: ')})")
    hint = f" {table.path_variable} names the file to use." if table.path_variable else ""
    raise SetupError(f"the {table.prefix} library can't be loaded. Tried: {'; '.join(failures)}.{hint}")
