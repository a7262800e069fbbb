"""The plugin of an NCCL-like library: its table says all that the plugin would have to declare."""

from __future__ import annotations

import functools
import pkgutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accel_plugins.api.capabilities import Capabilities, Support
from accel_plugins.api.errors import PluginError, SetupError
from accel_plugins.api.plugin import Plugin, Probe
from accel_plugins.ccl.communicator import CclCommunicator
from accel_plugins.ccl.compiled import SOURCE, can_compile
from accel_plugins.ccl.table import CALL_OF_METHOD, CclTable


class CclPlugin(Plugin):
    """A Plugin whose ``communicator`` is a ``CclCommunicator``. It reads its declaration off the table.

    To declare more, override the property: ``dataclasses.replace(super().capabilities, ...)``.
    """

    @property
    def compiled_sources(self) -> Sequence[Path] | None:  # type: ignore[override]
        return [SOURCE] if can_compile(self._communicator()) else None

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        return self._declared

    def probe(self) -> Probe:
        table = self._table()
        try:
            table.library  # noqa: B018 - loads it
        except SetupError as error:
            return Probe(0, "package missing", str(error))
        return super().probe()

    def versions(self) -> Mapping[str, str]:
        table = self._table()
        try:
            return {table.prefix: table.library.version()}
        except SetupError:
            return {}

    @functools.cached_property
    def _declared(self) -> Capabilities:
        table = self._table()
        moved = Support(dtypes=tuple(table.dtypes))
        reduced = _reductions(table)
        names_streams = self._communicator().stream is not CclCommunicator.stream
        return Capabilities(
            ops={
                op: (reduced if "reduce" in op else moved) if _has(table, call) else ()
                for op, call in CALL_OF_METHOD.items()
                if op != "all_to_all_v" or table.all_to_all_v
            },
            blocking_only=not _has(table, "GroupStart"),
            abort=_has(table, "CommAbort"),
            multi_host=table.multi_host,
            stream_ordered=table.stream_ordered,
            ordered_launches=names_streams if table.ordered_launches is None else table.ordered_launches,
        )

    def _table(self) -> CclTable:
        return self._communicator().table

    def _communicator(self) -> Any:
        communicator = self.communicator
        found = pkgutil.resolve_name(communicator) if isinstance(communicator, str) else communicator
        if not hasattr(found, "table"):
            raise PluginError(self.name, "`communicator` has no `table`. Use a CclCommunicator that sets it.")
        return found


def _reductions(table: CclTable) -> tuple[Support, ...]:
    can_premultiply = table.premul_sum and _has(table, "RedOpCreatePreMulSum") and _has(table, "RedOpDestroy")
    dtypes_by_ops = defaultdict(list)
    for dtype in table.dtypes:
        ops = [op for op in table.reduce_ops if dtype in table.dtypes_reduced_by(op)]
        ops = [op for op in ops if table.min_max_keep_nan or "float" not in dtype or op not in ("min", "max")]
        ops += ["premul_sum"] * (can_premultiply and "sum" in ops and dtype in ("float32", "float64"))
        dtypes_by_ops[tuple(ops)].append(dtype)
    return tuple(Support(dtypes=dtypes, reduce_ops=ops) for ops, dtypes in dtypes_by_ops.items() if ops)


def _has(table: CclTable, call: str) -> bool:
    try:
        return table.library.has(call)
    except SetupError:
        # The support matrix also describes libraries that aren't installed.
        return call not in (*table.unused, *table.optional)
