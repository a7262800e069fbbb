"""Whether a group still works, and the explanation when it doesn't."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol, TypeVar

from torch.distributed import DistBackendError, Store

from accel_plugins.engine import switches
from accel_plugins.engine.stores import read_existing
from accel_plugins.engine.supervision.dump import dump
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.supervision.store_client import StoreClient, log
from accel_plugins.engine.threads import is_programs_thread

Result = TypeVar("Result")
#: The names of torch's ``ErrorType``.
Kind = Literal["SUCCESS", "TIMEOUT", "COMM_ERROR", "REMOTE_ERROR"]
# The store may have died with a peer, and an error is wanted more than its explanation.
_STORE_PATIENCE = 0.5
_START_AFRESH = "Destroy this group and make a new one."
#: The key that holds the sequence number of a collective that has timed out, or 0 for a message.
TIMED_OUT_IN = "timed out in"


class Mismatch(Exception):
    """The ranks' calls differ. If that is found before they run, the group is still in step."""


class Owner(Protocol):
    """What a group does when it stops, in this order."""

    def take_stock(self) -> None:
        """Note which calls have ended, before an abort ends the others."""

    def abort_transports(self) -> None: ...
    def fail_pending(self) -> None: ...


class Health:
    """The first failure is final: it stops the group, and every later call reports it.

    Whoever finds a failure tells this object, which has its ``owner`` stop. Nothing else stops a group.
    """

    def __init__(
        self, label: str, client: StoreClient, store: Store, rank: int, global_ranks: tuple[int, ...]
    ) -> None:
        self.label = label
        self.failure: str | None = None
        self.kind: Kind = "SUCCESS"
        #: In a forked child, where no thread would ever end what the parent has started.
        self.is_disowned = False
        #: The rank knows that the group has stopped, so it isn't absent for making no more calls.
        self.has_seen_failure = False
        #: The program has been given the failure, or has itself aborted the group.
        self.is_reported = False
        #: The program has said that it handles failures, so none ends the process.
        self.is_handled = False
        #: Calls that have ended were found to differ between the ranks.
        self.has_wrong_results = False
        self.owner: Owner | None = None
        #: The user's functions to call before a timeout or an error stops the group.
        self.abort_hooks: dict[int, Callable[[], None]] = {}
        self._cause: BaseException | None = None
        #: The group's part of the store, and the client whose connection that is on.
        self._store: tuple[Store, StoreClient] | None = store, client
        self._rank, self._global_ranks = rank, global_ranks
        #: Held while the group is being stopped.
        self.lock = threading.RLock()
        self._announced = 0
        self._stall_seconds = switches.stall_seconds()
        switches.lost_seconds()  # a wrong value is refused now, and not when a rank has died
        #: The last sequence numbers that were logged, of collectives and of messages.
        self._logged = {False: 0, True: 0}

    def error(self, record: Record | None = None) -> DistBackendError:
        """Return a new exception for the failure, as seen by the operation of ``record``."""
        text = self.failure or ""
        if record is not None and str(record) not in text:
            text = f"{record} failed: {text}"
        error = DistBackendError(f"{self.label}: {text}")
        error.__cause__ = self._cause
        return error

    def fail(
        self, what: str, record: Record | None, kind: Kind = "COMM_ERROR", cause: BaseException | None = None
    ) -> None:
        """Stop the group because of ``what``, which happened during the operation of ``record``."""
        with self._stopping():
            if self.kind != "SUCCESS" or self.failure is not None:
                return
            text = f"{record} {what}" if record else what
            self.has_seen_failure |= record is not None
            if kind == "TIMEOUT" and record:
                seq = 0 if record.call.is_p2p else record.seq
                self._ask_store(lambda store: store.compare_set(TIMED_OUT_IN, "", str(seq)))
            details = "" if isinstance(cause, ValueError) else self.absentees(record)
            details += self._share(text) + _where_to_look(" ")
            self.kind = kind
            try:
                for hook in list(self.abort_hooks.values()):
                    _call_hook(hook)
            finally:
                self._stop(f"{text}.{details} {_START_AFRESH}", kind, cause)

    def fail_with(self, error: BaseException, record: Record | None) -> BaseException:
        """Stop the group because an operation raised ``error``. Return what its caller should see."""
        if not isinstance(error, Exception):
            self.interrupt(record)
            return error
        if isinstance(error, Mismatch):
            self.has_wrong_results = True
            self.fail(str(error), None)
            return self.error(record)
        what = f"failed with {type(error).__name__}: {str(error).rstrip('.')}"
        kind: Kind = "REMOTE_ERROR" if isinstance(error, ConnectionError) else "COMM_ERROR"
        self.fail(what if record else f"the transport {what}", record, kind, _without_frames(error))
        return self.error(record)

    def fail_in_thread(self, error: BaseException) -> None:
        """Stop the group because one of the engine's threads has raised outside any operation."""
        if self.failure is None:
            self.fail(
                f"{threading.current_thread().name} raised {error!r}", None, cause=_without_frames(error)
            )
        else:
            log.error("%s: %s raised", self.label, threading.current_thread().name, exc_info=error)

    def note_report(self) -> None:
        """An error is on its way to the program, unless this thread runs a future's callback for it."""
        self.is_reported |= self.failure is not None and is_programs_thread()

    def interrupt(self, record: Record | None) -> None:
        """Stop the group because a signal's exception has left a call that is neither undone nor over."""
        self.is_reported |= is_programs_thread()
        self.stop(f"{record or 'a call'} was interrupted half way. {_START_AFRESH}", "COMM_ERROR")

    def stop(self, failure: str, kind: Kind, cause: BaseException | None = None) -> None:
        """Stop the group without looking for an explanation."""
        with self._stopping():
            self._stop(failure, kind, cause)

    def wait_for_stop(self) -> None:
        """Return once the thread that has stopped the group has started to abort it."""
        with self.lock:
            pass

    def release(self) -> None:
        """Let go of the store, since a file store is removed only with its last user."""
        if self._cause is not None:
            _without_frames(self._cause)  # a Communicator may have raised it again since
        self._store = self.owner = None
        self.abort_hooks = {}

    def mismatch_error(self, record: Record, mismatch: Mismatch) -> DistBackendError:
        return DistBackendError(
            f"{self.label}: mismatch in the collective with sequence number {record.seq}. "
            f"Nothing was sent. Make these calls agree:{mismatch}" + _where_to_look("\n")
        )

    def announce_wait(self, record: Record) -> None:
        """Tell the store, once, that this rank has long been inside a collective."""
        if record.seq != self._announced and self._has_waited(record, 1):
            self._announced = record.seq
            self.post(
                lambda: self._ask_store(lambda store: store.set(f"reached/{self._rank}", str(record.seq)))
            )

    def post(self, request: Callable[[], object]) -> bool:
        """Have the store's thread call a function soon. Return False if it can't."""
        return bool((store := self._store) and store[1].post(request))

    def has_stalled(self, record: Record) -> bool:
        is_late = bool(record.started) and time.monotonic() - record.started > self._stall_seconds
        return is_late and (record.call.is_p2p or self._has_waited(record, 2))

    def log_stalls(self, records: Sequence[Record]) -> None:
        """Log in one line those of these collectives, or of these messages, that have newly stalled."""
        stalled = [
            each for each in records if each.seq > self._logged[each.call.is_p2p] and self.has_stalled(each)
        ]
        if numbers := {each.seq for each in stalled}:
            first = min(stalled, key=lambda record: record.seq)
            self._logged[first.call.is_p2p] = max(numbers)
            text = f"{self.label}: {first} has not ended after {time.monotonic() - first.started:.0f} s"
            text += f", nor have {len(numbers) - 1} later ones." if len(numbers) > 1 else "."
            limit = f" It times out after {first.timeout:g} s."

            def warn() -> None:
                log.warning("%s%s%s", text, self.absentees(first), limit)

            if not self.post(warn):
                warn()

    def absentees(self, record: Record | None) -> str:
        """Return a sentence on the ranks that an operation has been waiting for, if they can be told."""
        if record is not None and (peer := record.call.peer) is not None and peer >= 0:
            return f" It was waiting for rank {self._global_ranks[peer]}."
        if record is None or not self._has_waited(record, 2):
            return ""
        keys = [f"reached/{rank}" for rank in range(len(self._global_ranks))]
        if (reached := self._ask_store(lambda store: read_existing(store, keys))) is None:
            return " The store is gone or too slow, so the missing ranks are unknown."
        late = [
            rank
            for rank, key in enumerate(keys)
            if int(reached.get(key, 0)) < record.seq and rank != self._rank
        ]
        absent = [self._global_ranks[rank] for rank in late]
        return f" Ranks that never arrived: {absent}." if absent else " Every rank had arrived."

    def peer_failure(self) -> str | None:
        """Return the failure that another rank has published, if any."""
        found = self._ask_store(lambda store: store.check(["failure"]) and store.get("failure").decode())
        return found or None

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        """Pending calls fail outside the lock: they wait for a thread that may be asking for it."""
        owner = None
        try:
            with self.lock:
                owner = self.owner if self.failure is None else None
                yield
        finally:
            if owner is not None and self.failure is not None:
                owner.fail_pending()

    def _stop(self, failure: str, kind: Kind, cause: BaseException | None) -> None:
        if self.failure is None:
            if owner := self.owner:
                owner.take_stock()
            self._cause, self.kind, self.failure = cause, kind, failure
            if owner:
                owner.abort_transports()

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
        if self._store is not None:
            store, client = self._store
            with contextlib.suppress(RuntimeError):
                return client.ask(lambda: question(store), _STORE_PATIENCE)
        return None


def unraised(error: BaseException) -> BaseException:
    """Return a copy of one of the engine's errors. One that has been raised holds its callers' frames."""
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    return copy


def _without_frames(error: BaseException) -> BaseException:
    """Keep the traceback of an exception, and of those that led to it, only as text."""
    if error.__traceback__ is not None:
        stack, error.__traceback__ = "".join(traceback.format_tb(error.__traceback__)), None
        vars(error).setdefault("__notes__", []).append(f"It was raised here:\n{stack}")
        for earlier in filter(None, (error.__cause__, error.__context__)):
            _without_frames(earlier)
    return error


def _where_to_look(separator: str) -> str:
    return f"{separator}Recent operations are in {path}." if (path := dump()) else ""


def _call_hook(hook: Callable[[], None]) -> None:
    try:
        hook()
    except Exception:
        log.exception("an abort hook raised")
