"""Whether a group still works, and the explanation when it doesn't."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

from torch.distributed import DistBackendError, Store

from accel_plugins.engine import recorder
from accel_plugins.engine.recorder import Record
from accel_plugins.engine.rendezvous import presence_key
from accel_plugins.engine.threads import call_with_timeout, start_daemon

Result = TypeVar("Result")
# The store may have died with a peer, and an error is wanted more than its explanation.
_STORE_PATIENCE = 0.5


class Health:
    """The first failure is final: it stops the group, and every later call reports it."""

    def __init__(self, label: str, store: Store, rank: int, global_ranks: tuple[int, ...]) -> None:
        self.label = label
        self.failure: str | None = None
        self.on_failure: Callable[[], None] | None = None
        self._cause: BaseException | None = None
        self._store: Store | None = store
        self._rank = rank
        self._global_ranks = global_ranks
        self._failing = threading.RLock()
        self._announced: Record | None = None

    def error(self, record: Record | None = None) -> DistBackendError:
        """Return a new exception for the failure, as seen by the operation of ``record``."""
        text = self.failure or ""
        if record is not None and str(record) not in text:
            text = f"{record} failed: {text}"
        error = DistBackendError(f"{self.label}: {text}")
        error.__cause__ = self._cause
        return error

    def fail(self, what: str, record: Record | None = None, cause: BaseException | None = None) -> None:
        """Stop the group because of ``what``, which happened during the operation of ``record``."""
        with self._failing:
            if self.failure is not None:
                return
            text = f"{record} {what}" if record else what
            is_late = not isinstance(cause, ValueError)
            details = self.absentees(record if is_late else None) + self._share(text)
            if path := recorder.dump():
                details += f" Recent operations are in {path}."
            self.stop(f"{text}.{details} Destroy this group and make a new one.", cause)

    def fail_with(self, error: BaseException, record: Record | None) -> BaseException:
        """Stop the group because an operation raised ``error``. Return what its caller should see."""
        if not isinstance(error, Exception):
            self.stop(f"{record} was interrupted half way. Destroy this group and make a new one.")
            return error
        self.fail(f"failed with {type(error).__name__}: {str(error).rstrip('.')}", record, error)
        return self.error(record)

    def stop(self, failure: str, cause: BaseException | None = None) -> None:
        """Stop the group without looking for an explanation."""
        with self._failing:
            if self.failure is not None:
                return
            self._cause, self.failure = cause, failure
            if self.on_failure is not None:
                self.on_failure()

    def release(self) -> None:
        """Let go of the store and of the failed call's frames. A file store is removed with its last user."""
        if self._cause is not None:
            traceback.clear_frames(self._cause.__traceback__)
        self._store = self._cause = self.on_failure = None

    def announce_wait(self, record: Record) -> None:
        """Tell the store, once, that this rank has long been inside a collective."""
        if record is not self._announced and self._has_waited(record, 1):
            self._announced = record
            key, seq = presence_key(self._rank), str(record.seq)
            start_daemon("report", lambda: self._ask_store(lambda store: store.set(key, seq)))

    def absentees(self, record: Record | None) -> str:
        """Return a sentence on the ranks that an operation has been waiting for, if they can be told."""
        if record is not None and (peer := record.call.peer) is not None and peer >= 0:
            return f" It was waiting for rank {self._global_ranks[peer]}."
        if record is None or not self._has_waited(record, 2):
            return ""
        keys = [presence_key(rank) for rank in range(len(self._global_ranks))]
        if (reached := self._ask_store(lambda store: store.multi_get(keys))) is None:
            return " The store is gone, so the missing ranks are unknown."
        late = [rank for rank, seq in enumerate(reached) if int(seq) < record.seq and rank != self._rank]
        absent = [self._global_ranks[rank] for rank in late]
        return f" Ranks that never arrived: {absent}." if absent else " Every rank had arrived."

    def peer_failure(self) -> str | None:
        """Return the failure that another rank has published, if any."""
        found = self._ask_store(lambda store: store.check(["failure"]) and store.get("failure").decode())
        return found or None

    def _has_waited(self, record: Record, periods: int) -> bool:
        # Large groups wait longer before they speak, so that one straggler doesn't flood the store.
        period = min(record.timeout / 4, 0.2 + len(self._global_ranks) / 100)
        is_running = bool(record.started) and not record.call.is_p2p
        return is_running and time.monotonic() - record.started > periods * period

    def _share(self, text: str) -> str:
        """Publish this failure unless another rank was first: theirs is then likely the cause."""
        mine = f"rank {self._global_ranks[self._rank]}: {text}"
        first = self._ask_store(lambda store: store.compare_set("failure", "", mine).decode())
        return f" The first to fail was {first}." if first and first != mine and first not in text else ""

    def _ask_store(self, question: Callable[[Store], Result]) -> Result | None:
        if (store := self._store) is not None:
            with contextlib.suppress(Exception):
                return call_with_timeout("store", lambda: question(store), _STORE_PATIENCE)
        return None
