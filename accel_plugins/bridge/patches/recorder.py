"""Adds the SDK's groups to the dumps of torch's flight recorder, which takes no entries from Python."""

from __future__ import annotations

import functools
import json
import pickle
from collections.abc import Callable

from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from accel_plugins.engine.supervision import dump


def add_to_dumps() -> None:
    """A release that lacks one of these ways to dump is left as it is."""
    if as_pickle := getattr(c10d, "_dump_fr_trace", None):
        c10d._dump_fr_trace = _with_ours_as_pickle(as_pickle)  # type: ignore[attr-defined]
    if as_json := getattr(c10d, "_dump_fr_trace_json", None):
        c10d._dump_fr_trace_json = _with_ours_as_json(as_json)  # type: ignore[attr-defined]


def note_self_recording(backend: str) -> None:
    """Newer releases would record each of its calls again, through a hook that makes a future for each."""
    if (names := getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", None)) is not None:
        names.add(backend)


def _with_ours_as_pickle(original: Callable[..., bytes]) -> Callable[..., bytes]:
    @functools.wraps(original)
    def dump_all(
        includeCollectives: bool | None = None,
        includeStackTraces: bool | None = None,
        onlyActive: bool | None = None,
        backend: str | None = None,
    ) -> bytes:
        trace = pickle.loads(
            original(includeCollectives, includeStackTraces, onlyActive, *filter(None, [backend]))
        )
        return pickle.dumps(dump.added_to(trace, includeCollectives is not False, bool(onlyActive), backend))

    return dump_all


def _with_ours_as_json(original: Callable[..., bytes]) -> Callable[..., bytes]:
    @functools.wraps(original)
    def dump_all(
        includeCollectives: bool | None = None, onlyActive: bool | None = None, backend: str | None = None
    ) -> bytes:
        trace = json.loads(original(includeCollectives, onlyActive, *filter(None, [backend])))
        return json.dumps(
            dump.added_to(trace, includeCollectives is not False, bool(onlyActive), backend)
        ).encode()

    return dump_all
